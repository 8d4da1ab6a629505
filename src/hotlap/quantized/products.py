"""A weight in int8, and its product with rows of floats, in the C kernel."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch.nn import functional as F

from hotlap.nn.building import load_library

# As in kernel.c.
_LANES, _COLUMNS, _BLOCK = 16, 64, 48
# A smaller product is done before another thread has woken.
_WORK_FOR_THREADS = 2**18
# Longer sums could overflow 32 bits.
LONGEST_SUM = 2**31 // (255 * 127)


@cache
def why_no_kernel() -> str | None:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    has_vnni = capabilities.get("avx512_vnni")
    if not (has_vnni and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return "a processor with AVX-512 VNNI"
    try:
        _library()
    except OSError as error:
        return f"a C compiler ({error})"
    return None


class RoundedWeight:
    """Each output's weights have a scale of their own, and so has each row of an input. So a row's
    result doesn't depend on the rest of its batch."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._columns, self._inner = weight.shape
        with torch.no_grad(), torch._C.DisableTorchFunction():
            padded = F.pad(weight, (0, -self._inner % _LANES, 0, -self._columns % _COLUMNS))
            self._depth = padded.shape[1]
            self._scales = padded.abs().amax(1).clamp_min(1e-30) / 127
            whole = padded.div_(self._scales[:, None]).round_()
            self._sums = whole.sum(1)
            panels = whole.to(torch.int8).reshape(-1, _COLUMNS, self._depth // 4, 4)
            self._panels = panels.transpose(1, 2).contiguous()

    def linear(self, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Both are fp32 on the CPU, and fit the weight."""
        input, bias = input.contiguous(), None if bias is None else bias.contiguous()
        rows, out = input.numel() // self._inner, input.new_empty(*input.shape[:-1], self._columns)
        is_large = rows * self._inner * self._columns >= _WORK_FOR_THREADS
        threads = torch.get_num_threads() if is_large else 1
        scratch = input.new_empty(threads * _BLOCK * self._depth, dtype=torch.uint8)
        tensors = input, self._panels, self._scales, self._sums, bias, out, scratch
        addresses = (None if each is None else each.data_ptr() for each in tensors)
        _library().linear(*addresses, rows, self._inner, self._columns, self._depth, threads)
        return out


@cache
def _library() -> ctypes.CDLL:
    library = load_library(Path(__file__).with_name("kernel.c"), "int8", ("-mavx512vnni",))
    library.linear.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_int64] * 5
    library.linear.restype = None
    return library
