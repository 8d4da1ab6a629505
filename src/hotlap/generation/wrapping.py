"""Getting between `generate` and its model, while other threads may use the model too."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hotlap.pytorch.calls import SLOT, Forward, set_call

_LOCK = threading.Lock()


class _Wrapper:
    def __init__(self, model: nn.Module, around: Callable[..., Any], takes_args: bool) -> None:
        self.before = vars(model).get(SLOT)
        self.thread: int | None = threading.get_ident()
        self._inner: Forward = self.before or model._call_impl
        self._around, self._takes_args = around, takes_args

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (args and not self._takes_args) or self.thread != threading.get_ident():
            return self._inner(*args, **kwargs)
        return self._around(self._inner, kwargs, *args)


@contextmanager
def wrapping(
    model: nn.Module, around: Callable[..., Any], takes_args: bool = False
) -> Iterator[None]:
    """This thread's `model(**inputs)` goes through `around(replaced_call, inputs, *args)`."""
    with _LOCK:
        set_call(model, wrapper := _Wrapper(model, around, takes_args))
    try:
        yield
    finally:
        with _LOCK:
            wrapper.thread = None
            while isinstance(top := vars(model).get(SLOT), _Wrapper) and top.thread is None:
                set_call(model, top.before)
