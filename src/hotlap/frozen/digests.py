"""Digests of tensors' contents, which cover every byte.

SHA-256 alone would take longer than all the rest of a cached step. So where integer matrix products
are fast, each block of bytes is first multiplied by a secret random matrix. Two different blocks
agree in one column of the product with a chance of at most 1/256, so in all 16 with 2^-128.
"""

import hashlib
import os
import time
from functools import cache

import torch

_BLOCK, _COLUMNS = 4096, 16
_FEWEST_BLOCKS = 32  # CUDA refuses a product with few rows


def row_digests(rows: torch.Tensor) -> list[bytes]:
    """One for each index of the first dimension, which doesn't depend on the other rows."""
    count = len(rows)
    data = rows.detach().contiguous().reshape(-1).view(torch.int8).view(count, -1)
    if data.shape[1] >= 4 * _BLOCK and (secret := _secret(data.device)) is not None:
        if spare := -data.shape[1] % _BLOCK:
            data = torch.nn.functional.pad(data, (0, spare))
        blocks = data.view(-1, _BLOCK)
        if (found := len(blocks)) < _FEWEST_BLOCKS:
            blocks = torch.nn.functional.pad(blocks, (0, 0, 0, _FEWEST_BLOCKS - found))
        data = torch._int_mm(blocks, secret)[:found].view(count, -1)
    # A copy, since memory that NumPy has seen can never be resized or watched again.
    return [hashlib.sha256(row).digest() for row in data.to("cpu", copy=True).numpy()]


def digest(tensor: torch.Tensor) -> bytes:
    return row_digests(tensor[None])[0] if tensor.numel() else b""


@cache
def _secret(device: torch.device) -> torch.Tensor | None:
    """None where the product is missing, slow, or saturates as it does on some CPUs."""
    noise = torch.frombuffer(bytearray(os.urandom(_BLOCK * 256)), dtype=torch.int8)
    secret = noise[: _BLOCK * _COLUMNS].view(_BLOCK, _COLUMNS).clone()
    blocks = torch.frombuffer(bytearray(os.urandom(_BLOCK * 256)), dtype=torch.int8).view(256, -1)
    blocks[0], blocks[1] = 127, -128
    expected = (blocks[:8].double() @ secret.double()).int()
    there, secret, times = blocks.to(device), secret.to(device), []
    try:
        for _ in range(3):
            began = time.perf_counter()
            found = torch._int_mm(there, secret).cpu()
            times.append(time.perf_counter() - began)
    except RuntimeError:
        return None
    began = time.perf_counter()
    hashlib.sha256(blocks.numpy().data).digest()
    is_faster = min(times) < time.perf_counter() - began
    return secret if is_faster and torch.equal(found[:8], expected) else None
