"""What happens when one of PyTorch's functions is called: it is deferred, or gets real tensors."""

from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hotlap.deferred import gradients
from hotlap.deferred.layout import NoRule
from hotlap.deferred.operands import RULES, STARTERS, functions_named, is_pending
from hotlap.deferred.rules import loss, per_token, views  # noqa: F401
from hotlap.deferred.tape import Tape, why_not_now
from hotlap.deferred.tensor import Deferred, deferred_in, made_real
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.calls import never_compile
from hotlap.pytorch.tensors import tensors_in

_KNOWN_TYPES = {torch.Tensor, nn.Parameter, Deferred}
# These don't look at the values.
_DESCRIBING = {
    *functions_named(
        "shape size dim ndim numel nelement __len__ dtype device layout is_cpu is_cuda is_mps "
        "is_xpu is_meta is_sparse is_nested is_quantized is_floating_point is_complex "
        "requires_grad stride is_contiguous element_size itemsize nbytes get_device ndimension"
    )
}
_MAKING_ALIKE = {
    *functions_named("new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like"),
    *functions_named("full_like empty_like"),
}
# These may reach more of a view's memory than it shows.
_REACHING_BEYOND = {
    *functions_named("as_strided _base untyped_storage storage data_ptr __setitem__ __dlpack__"),
    *functions_named("register_hook retain_grad grad_fn grad"),
    torch.autograd.grad,
    torch.autograd.backward,
}
_OF_GRADIENTS: dict[Any, Any] = {
    torch.Tensor.register_hook: gradients.register_hook,
    torch.Tensor.retain_grad: gradients.retain_grad,
    torch.autograd.grad: gradients.grad,
    torch.autograd.backward: gradients.backward,
}
_DEEPEST = 2
# A rule that is given what it doesn't expect leaves it to PyTorch, which may raise in turn.
_UNEXPECTED = (NoRule, RuntimeError, TypeError, ValueError, IndexError, AttributeError, KeyError)


class Deferring(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Deferred in types or func in STARTERS or func is F.multi_head_attention_forward:
            return dispatch(self._tape, func, types, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def dispatch(tape: Tape | None, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if get_eval_frame_callback():  # the user's own torch.compile would trace all that follows
        return _uncompiled(func, args, kwargs)
    with torch._C.DisableTorchFunction():
        if func in _DESCRIBING:
            return func(*map(_real_if_complete, args), **kwargs)
        found = _deferred_among(args, kwargs)
        tape = tape or max((each.tape for each in found), key=lambda tape: tape.number)
        if func in _MAKING_ALIKE and args and is_pending(args[0]):
            return func(_blank(args[0]), *made_real(args[1:]), **made_real(kwargs))
        if func in _OF_GRADIENTS and _asks_for_bypassed(func, args, kwargs):
            return _OF_GRADIENTS[func](*args, **kwargs)
        _limit_reach(tape, found)
        obstacle = why_not_now()
        may_defer = not (obstacle or tape.hazard) and _KNOWN_TYPES.issuperset(types)
        if may_defer and func is not F.multi_head_attention_forward:
            try:
                return _by_rule(tape, func, tuple(map(_real_if_complete, args)), dict(kwargs))
            except _UNEXPECTED as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
    if may_defer and func is F.multi_head_attention_forward:
        # Its own code, but for the test that sent it here.
        names = func.__globals__ | {"has_torch_function": lambda _: False}
        with Deferring(tape):
            return FunctionType(func.__code__, names, argdefs=func.__defaults__)(*args, **kwargs)
    return _on_real_tensors(tape, obstacle, func, args, kwargs)


def _on_real_tensors(tape: Tape, obstacle: str, func: Any, args: Any, kwargs: Any) -> Any:
    name, work, copies = _name_of(func), tape.done_work, list[torch.Tensor]()
    in_full = func in _REACHING_BEYOND or name == "__set__" or _writes(name, kwargs)
    given, named = made_real((args, kwargs), in_full, copies)
    if tape.done_work > work and not tape.obstacle and not copies:
        reader = obstacle or f"`{name.strip('_')}` in {'the model' if tape.is_open else 'the job'}"
        tape.obstacle = f"{reader} needs whole tensors"
    if in_full and args and isinstance(args[0], Deferred):  # its views keep their own shapes
        made_real(args[0].family.living())
    result = func(*given, **named)
    storages = {id(each.untyped_storage()) for each in copies}
    if copies and any(_storage_id(each) in storages for each in tensors_in(result)):
        given, named = made_real((args, kwargs), in_full=True)  # it is a view, so it needs no copy
        return func(*given, **named)
    return result


def _storage_id(tensor: torch.Tensor) -> int | None:
    return id(tensor.untyped_storage()) if has_plain_memory(tensor) else None


def _limit_reach(tape: Tape, operands: list[Deferred]) -> None:
    """A running sum, or a state that each call passes on, would tie all calls together."""
    for each in operands:
        if each.tape is not tape and each.is_pending:
            if each.tape.depth < _DEEPEST:
                tape.depth = max(tape.depth, each.tape.depth + 1)
            else:
                made_real(each)


def _by_rule(tape: Tape, func: Any, args: Any, kwargs: Any) -> Any:
    if not _writes(name := _name_of(func), kwargs):
        if func not in RULES or not (func in STARTERS or _deferred_among(args, kwargs)):
            raise NoRule
        return RULES[func](tape, func, *args, **kwargs)
    target = args[0]
    if not is_pending(target) or len(target.family.living()) > 1 or "out" in kwargs:
        raise NoRule
    if not target.ref.node.ambient.has_current_grad_mode():
        raise NoRule
    if "inplace" in kwargs:
        kwargs["inplace"] = False
    else:
        func = getattr(torch.Tensor, name.removeprefix("__i").strip("_"))
    if RULES[func] not in (per_token.elementwise, per_token.dropout):
        raise NoRule
    if (result := RULES[func](tape, func, *args, **kwargs)) is not target:
        if (result.shape, result.dtype) != (target.shape, target.dtype):
            raise NoRule
        target.become(result)
    return target


def _deferred_among(args: Any, kwargs: Any) -> list[Deferred]:
    values = (*args, *kwargs.values())
    if any(isinstance(each, list | tuple | dict) and each for each in values):
        return deferred_in(values)
    return [each for each in values if isinstance(each, Deferred)]


def _writes(name: str, kwargs: Any) -> bool:
    is_operator = name in ("__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__")
    is_method = name.endswith("_") and not name.endswith("__")
    return is_operator or is_method or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def _asks_for_bypassed(func: Any, args: Any, kwargs: Any) -> bool:
    if func is torch.autograd.backward:
        return any(map(gradients.is_bypassed, kwargs.get("inputs") or ()))
    return any(map(gradients.is_bypassed, args[1] if func is torch.autograd.grad else args[:1]))


def _real_if_complete(value: Any) -> Any:
    is_complete = isinstance(value, Deferred) and value.family.is_complete
    return value.real_tensor() if is_complete else value


def _blank(tensor: Deferred) -> torch.Tensor:
    return torch.empty_like(tensor.meta, device=tensor.device)


@torch.compiler.disable
def _uncompiled(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = made_real((args, kwargs), in_full=True)
    return func(*args, **kwargs)


@cache
def give_functions_real_tensors() -> None:
    """Custom autograd functions and `nn.Parameter` don't ask a tensor subclass what to do."""
    plain, plain_parameter = vars(torch.autograd.Function)["apply"], nn.Parameter.__new__

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Deferred) for each in (*args, *kwargs.values())):
            args, kwargs = made_real((args, kwargs), in_full=True)
        return plain.__get__(None, cls)(*args, **kwargs)

    def new_parameter(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        data = made_real(data) if isinstance(data, Deferred) else data
        return plain_parameter(cls, data, *args, **kwargs)

    never_compile(apply.__code__)
    nn.Parameter.__new__ = staticmethod(new_parameter)  # type: ignore[assignment, method-assign]
    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment, method-assign]


Deferred.dispatch = staticmethod(dispatch)
for _function in (dispatch, Deferred.__torch_function__, Deferring.__torch_function__):
    never_compile(_function.__code__)
