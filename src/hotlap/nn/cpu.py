"""Calling the C kernel, on torch's own threads."""

import ctypes
from functools import cache

import torch

from hotlap.nn.building import load_library

_LOOPS = {
    torch.float32: "loop_float32",
    torch.float64: "loop_float64",
    torch.bfloat16: "loop_bfloat16",
}
_GRAIN = 32768  # below this torch's own pointwise operators use one thread too


def launch(x: torch.Tensor, upstream: torch.Tensor | None, out: torch.Tensor) -> None:
    """Write the value, or the gradient given `upstream`. All are dense, and laid out alike."""
    if x.dtype == torch.float16:  # compilers don't vectorise its conversions, and torch does
        wide = x.float()
        launch(wide, None if upstream is None else upstream.float(), wide)
        out.copy_(wide)
        return
    library, count = _library(), x.numel()
    library.run(
        getattr(library, _LOOPS[x.dtype]),
        x.data_ptr(),
        None if upstream is None else upstream.data_ptr(),
        out.data_ptr(),
        count,
        torch.get_num_threads() if count > _GRAIN else 1,
    )


@cache
def _library() -> ctypes.CDLL:
    library, pointer = load_library(), ctypes.c_void_p
    library.run.argtypes = [pointer, pointer, pointer, pointer, ctypes.c_int64, ctypes.c_int]
    library.run.restype = None
    return library
