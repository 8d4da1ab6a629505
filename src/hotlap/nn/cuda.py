"""The Triton kernels. Importing this needs Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


# The kernels' `count` is not annotated `int`, which Triton would narrow to 32 bits.
@triton.jit
def forward_kernel(x: tl.tensor, out: tl.tensor, count: tl.tensor, block: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    v = tl.load(x + at, mask=at < count, other=0)
    if v.dtype != tl.float64:
        v = v.to(tl.float32)
    # One division serves both branches.
    below = tl.where(v < -3, -1, v * (13 * v + 42)) / tl.where(v < -3, v * v, 81)
    tl.store(out + at, tl.where(v > 3, v, below), mask=at < count)


@triton.jit
def backward_kernel(
    x: tl.tensor, upstream: tl.tensor, out: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    v = tl.load(x + at, mask=at < count, other=0)
    if v.dtype != tl.float64:
        v = v.to(tl.float32)
    below = tl.where(v < -3, 2, 26 * v + 42) / tl.where(v < -3, v * v * v, 81)
    arriving = tl.load(upstream + at, mask=at < count, other=0).to(v.dtype)
    tl.store(out + at, tl.where(v > 3, 1, below) * arriving, mask=at < count)


def launch(x: torch.Tensor, upstream: torch.Tensor | None, out: torch.Tensor) -> None:
    """Write the value, or the gradient given `upstream`. All are dense, and laid out alike."""
    count = x.numel()
    grid = ((count + BLOCK - 1) // BLOCK,)
    with torch.cuda.device_of(x):  # Triton launches on the current device, not the tensor's
        if upstream is None:
            forward_kernel[grid](x, out, count, block=BLOCK)
        else:
            backward_kernel[grid](x, upstream, out, count, block=BLOCK)
