"""Writing down each of PyTorch's functions that a step calls, while it really runs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hotlap.generation.replay.growing import extended
from hotlap.generation.replay.products import Products, suits
from hotlap.generation.replay.program import Program
from hotlap.generation.replay.sizes import Size
from hotlap.graphs.blame import Blocked
from hotlap.graphs.python_state import PLAIN_VALUES
from hotlap.graphs.watching import address
from hotlap.pytorch.tensors import tensors_in

_CONSTANTS = (*PLAIN_VALUES, type(...), torch.memory_format, torch.layout)
# These follow from the inputs' own dtypes, devices and ranks, for which a program is made.
_SETTLED = {"dtype", "device", "ndim", "dim", "is_floating_point", "is_cuda", "requires_grad"}
# Where one of these returns the very tensor that it was given, it always will.
_IDLE = {torch.Tensor.to, torch.Tensor.float, torch.Tensor.type_as, F.dropout}
_IN_PLACE = {"__setitem__", "__set__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "and", "or")
}


class Tracer(TorchFunctionMode):
    """`owned` has the addresses of the model's tensors, which the program may refer to."""

    def __init__(self, owned: Collection[int], products: Products) -> None:
        super().__init__()
        self.program = Program()
        self.inputs: list[str] = []
        # Kept here too, since the model's code may catch the exception.
        self.obstacle = ""
        self._owned, self._given = owned, set[int]()
        # Each tensor is kept, so that no other gets its id.
        self._names: dict[int, tuple[str, torch.Tensor]] = {}
        self._products, self._is_paused = products, False

    def given(self, value: torch.Tensor | int) -> Any:
        """What the step gets in place of its next input."""
        if isinstance(value, int):
            self.inputs.append(name := self.program.variable())
            return Size(self.program, name, value)
        self._given.add(address(value))
        self.inputs.append(self._name(alias := value.as_subclass(type(value))))
        return alias

    def text(self, value: Any) -> str:
        """An expression for the value, at this point of the program."""
        if type(value) is Size:
            return value.name
        if isinstance(value, torch.Tensor):
            if id(value) in self._names:
                return self._names[id(value)][0]
            if address(value) not in self._owned:
                self._block("uses a tensor whose owner hotlap can't find")
        elif isinstance(value, tuple | list):
            items = "".join(f"{self.text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        elif isinstance(value, slice):
            return f"slice{self.text((value.start, value.stop, value.step))}"
        elif not isinstance(value, _CONSTANTS):
            self._block(f"passes a {type(value).__name__} to one of PyTorch's functions")
        return self.program.constant(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused or (func is torch._C._set_grad_enabled and not args[0]):
            return func(*args, **kwargs or {})
        return self.call(func, args, kwargs or {})

    def call(
        self, func: Any, args: Any, kwargs: dict[str, Any], run: Callable[..., Any] | None = None
    ) -> Any:
        """Note one call of `func`, which `run` stands in for now, and nothing that it calls."""
        name = getattr(func, "__name__", "")
        if is_attribute := name == "__get__":
            name = func.__self__.__name__
        with self._paused():
            self._check(name, args, kwargs)
            result = (run or func)(*_values(args), **{k: _values(v) for k, v in kwargs.items()})
            if name in _SETTLED or (func in _IDLE and result is args[0]):
                return result
            if is_attribute:
                return self._noted(f"{self.text(args[0])}.{name}", name, result)
            func = self._cheaper(func, args, kwargs)
            given = [*map(self.text, args)]
            given += (f"{key}={self.text(value)}" for key, value in kwargs.items())
            return self._noted(f"{self.program.constant(func)}({', '.join(given)})", name, result)

    def _cheaper(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.linear and not kwargs and suits(*args[:2]):
            return self._products.linear
        is_pair = func is torch.cat and len(args) == 1 and len(args[0]) == 2
        if is_pair and kwargs == {"dim": -2} and address(args[0][0]) in self._given:
            return extended
        return func

    def _noted(self, expression: str, name: str, result: Any) -> Any:
        program = self.program
        if isinstance(result, torch.Tensor):
            program.call(expression, [target := self._name(result)])
            if "squeeze" in name.split("_"):
                program.require(f"{target}.ndim == {result.ndim}")
        elif isinstance(result, torch.Size):
            shape = program.number(expression)
            names = [program.number(f"{shape}[{at}]") for at in range(len(result))]
            return torch.Size(map(Size, [program] * len(names), names, result))  # type: ignore[arg-type]
        elif name in ("size", "numel"):
            return Size(program, program.number(expression), result)
        elif isinstance(result, tuple | list) and list(tensors_in(result)):
            program.call(expression, [self._name(each) for each in result], unpacks=True)
        elif result is None:
            program.call(expression, [])
        else:  # the model's code has read a value, and may do anything with it
            program.call(expression, [target := program.variable()])
            program.require(f"{target} == {self.text(result)}")
        return result

    def _check(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """A replay must be free to stop halfway, so it may write only into what it has made."""
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            self._block("runs with gradients or autocast")
        writes = (
            name in _IN_PLACE or kwargs.get("inplace") or (name.endswith("_") and "__" not in name)
        )
        for tensor in tensors_in((args[:1] if writes else (), kwargs.get("out"))):
            if address(tensor) in self._given or address(tensor) in self._owned:
                self._block("writes into its inputs or the model's tensors")

    def _name(self, tensor: torch.Tensor) -> str:
        self._names[id(tensor)] = (name := self.program.variable()), tensor
        return name

    def _block(self, deed: str) -> None:
        self.obstacle = self.obstacle or f"the step {deed}"
        raise Blocked(self.obstacle)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False


def _values(given: Any) -> Any:
    if type(given) is Size:
        return given.value
    if isinstance(given, slice):
        return slice(*_values((given.start, given.stop, given.step)))
    if isinstance(given, tuple | list):
        return (list if isinstance(given, list) else tuple)(map(_values, given))
    return given
