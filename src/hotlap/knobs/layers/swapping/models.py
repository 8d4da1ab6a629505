"""Swapping the activations of a whole model, and putting them back."""

import inspect
from collections import Counter
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.nn import functional as F

from hotlap.knobs.layers.swapping import stand_ins
from hotlap.knobs.layers.swapping.bytecode import calls_in
from hotlap.knobs.layers.swapping.functions import original_class, swapped_class, swapped_function

# Kept on each module that was changed, so that a copy of the model can be restored too.
_CHILDREN, _ATTRIBUTES = "_children_before_swap", "_attributes_before_swap"


def swap(model: nn.Module, choice: str) -> Counter[str]:
    """Replace any earlier swap with this one. Returns how many of each kind it changed."""
    restore(model)
    counts: Counter[str] = Counter()
    for module in list(_holders(model, set())):
        counts["modules"] += _swap_children(module, choice)
        counts["attributes"] += _swap_attributes(module, choice)
        cls, calls = swapped_class(original_class(module), choice)
        _set_class(module, cls)
        counts["calls"] += calls
        _align_transformer(module, choice)
    return +counts


def restore(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in vars(module).pop(_CHILDREN, {}).items():
            module._modules[name] = child.train(module.training)
        for name, value in vars(module).pop(_ATTRIBUTES, {}).items():
            vars(module)[name] = value
            if value is None:
                del vars(module)[name]
        _set_class(module, original_class(module))


def _holders(module: nn.Module, seen: set[int]) -> Iterator[nn.Module]:
    if id(module) in seen or stand_ins.is_gate(type(module).__name__):
        return
    seen.add(id(module))
    yield module
    for child in module.children():
        if not stand_ins.is_activation(child):
            yield from _holders(child, seen)


def _swap_children(module: nn.Module, choice: str) -> int:
    olds = {
        n: m for n, m in module._modules.items() if m is not None and stand_ins.is_activation(m)
    }
    for name, old in olds.items():
        new = stand_ins.module_for(choice, bool(getattr(old, "inplace", False)))
        # The same dictionaries, so that the handles of the user's hooks keep working.
        hooks = vars(new).keys() & {key for key in vars(old) if "hook" in key}
        vars(new).update({key: vars(old)[key] for key in hooks}, training=old.training)
        vars(module).setdefault(_CHILDREN, {})[name] = old
        module._modules[name] = new
    return len(olds)


def _swap_attributes(module: nn.Module, choice: str) -> int:
    count = 0
    for name, old in list(vars(module).items()):
        if name != "_compiled_call_impl" and (new := _stand_in(old, choice)) is not old:
            _set(module, name, new)
            count += 1
    return count


def _stand_in(value: Any, choice: str) -> Any:
    """The value itself if it holds no activation."""
    if callable(value) and stand_ins.is_activation_function(value):
        return stand_ins.FUNCTIONS[choice][value]
    if inspect.isfunction(value) and (calls := calls_in(value)).count:
        return swapped_function(value, calls, choice)
    if inspect.ismethod(value) and (new := _stand_in(value.__func__, choice)) is not value.__func__:
        return MethodType(new, value.__self__)
    if isinstance(value, partial) and (new := _stand_in(value.func, choice)) is not value.func:
        return partial(new, *value.args, **value.keywords)
    if type(value) in (list, tuple) and any(map(callable, value)):
        items = [_stand_in(item, choice) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(items)
    return value


def _align_transformer(module: nn.Module, choice: str) -> None:
    """PyTorch's fused encoder goes by a flag that was set from the first activation."""
    fused = {"relu": 1, "gelu": 2}.get(choice, 0)
    if isinstance(module, nn.TransformerEncoderLayer) and module.activation_relu_or_gelu:
        _set(module, "activation_relu_or_gelu", fused)
    if isinstance(module, nn.TransformerEncoder) and not fused:
        _set(module, "use_nested_tensor", False)
    # When copied, a decoder layer falls back to F.relu unless it has this plain attribute.
    swapped = vars(module).get(_CHILDREN, {})
    if isinstance(module, nn.TransformerDecoderLayer) and "activation" in swapped:
        _set(module, "activation", stand_ins.FUNCTIONS[choice][F.relu])


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    if type(module) is not cls:
        object.__setattr__(module, "__class__", cls)


def _set(module: nn.Module, name: str, value: object) -> None:
    vars(module).setdefault(_ATTRIBUTES, {})[name] = vars(module).get(name)
    vars(module)[name] = value
