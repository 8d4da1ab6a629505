"""Hearing of the ways in which Python reaches a tensor's memory without calling an operator.

A torch function mode would hear of them too, but it makes `nn.Transformer*` leave their fused path,
which gives other values at padded positions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_READING = ("tolist", "__repr__")
# Copying, pickling, `np.asarray` and Triton's kernels all go through one of these.
_SHARING = ("numpy", "data_ptr", "untyped_storage", "__dlpack__", "apply_", "map_")


@contextmanager
def reporting_raw_access(tell: Callable[[torch.Tensor, bool], None]) -> Iterator[None]:
    """`tell(tensor, may_write)` is called before each."""

    def reporting(method: Callable[..., Any], may_write: bool) -> Callable[..., Any]:
        def reported(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            for each in (tensor, *args):
                if isinstance(each, torch.Tensor):
                    tell(each, may_write)
            return method(tensor, *args, **kwargs)

        return reported

    own = {name: vars(torch.Tensor).get(name) for name in (*_READING, *_SHARING)}
    try:
        for name in own:
            setattr(torch.Tensor, name, reporting(getattr(torch.Tensor, name), name in _SHARING))
        yield
    finally:
        for name, method in own.items():
            if method:
                setattr(torch.Tensor, name, method)
            elif name in vars(torch.Tensor):
                delattr(torch.Tensor, name)
