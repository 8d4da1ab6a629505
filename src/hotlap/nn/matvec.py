"""A linear layer for a few rows on the CPU, where PyTorch's kernels are bound by more than memory.

The weights may be stored in fewer bits. The inputs and the sums stay in fp32.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hotlap.nn.building import load_library

# Beyond this many, arithmetic takes longer than reading, and PyTorch's kernels are as good.
MOST_ROWS = 16
_IN_A_WORD = {torch.float32: 1, torch.bfloat16: 2, torch.int8: 4}
# Unlike `data_ptr`, it doesn't count as writing to a tensor that is marked copy-on-write.
_address = torch._C._data_address  # type: ignore[attr-defined]


class Matrix:
    """`weight` has a row for each output, and is read where it lies if it is contiguous."""

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
    ) -> None:
        """Raises OSError if the kernel can't be built."""
        self.weight, self._kernel = weight.contiguous(), kernel()
        self._offset = self.weight.storage_offset() * weight.element_size()
        self._columns, self._inner = weight.shape
        self._parts = _IN_A_WORD[weight.dtype]
        self._vectors = [
            each if each is None else each.detach().to(torch.float32, copy=True)
            for each in (scales, bias)
        ]
        self._scales, self._bias = (None if v is None else v.data_ptr() for v in self._vectors)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        *batch, inner = values.shape
        if inner != self._inner or values.dtype is not torch.float32 or not values.is_cpu:
            raise ValueError(f"expected rows of {self._inner} fp32 values on the CPU")
        values = values.contiguous()
        output = values.new_empty((*batch, self._columns))
        has_run = self._kernel(
            _address(self.weight) + self._offset,
            self._scales,
            self._bias,
            values.data_ptr(),
            output.data_ptr(),
            values.numel() // inner,
            inner,
            self._columns,
            self._parts,
            torch.get_num_threads(),
        )
        if not has_run:
            raise MemoryError
        return output


@cache
def why_no_kernel() -> str:
    try:
        kernel()
    except OSError as error:
        return f"its kernel can't be built: {error}"
    return ""


@cache
def kernel() -> Any:
    function = load_library(Path(__file__).with_suffix(".c"), "matvec").matvec
    function.argtypes = [*[ctypes.c_void_p] * 5, *[ctypes.c_int64] * 3, *[ctypes.c_int] * 2]
    return function
