"""The operators that are known to treat each sample alone, and along which dimensions.

Any other operator ends the frozen part, so an omission here costs speed and never a result.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch


class Use(NamedTuple):
    # By their names in the operator's schema, with the defaults filled in.
    arguments: dict[str, Any]
    tensors: Sequence[torch.Tensor]
    # One of the tensors, and the dimension that has its samples.
    lead: int
    dim: int

    @property
    def rank(self) -> int:
        return self.tensors[self.lead].ndim


# The samples' dimension in each tensor (None for one that all share), and in the first result.
Dims = tuple[list[int | None], int] | None
Rule = Callable[[Use], Dims]

# The operators that can begin a frozen part, with the position of their data among their tensors.
STARTS = {"convolution": 0, "mm": 0, "addmm": 1, "embedding": 1}


def _broadcast(tensor: torch.Tensor, from_end: int) -> int | None:
    dim = tensor.ndim - from_end
    return dim if dim >= 0 and tensor.shape[dim] > 1 else None


def _pointwise(use: Use) -> Dims:
    from_end = use.rank - use.dim
    dims = [_broadcast(tensor, from_end) for tensor in use.tensors]
    return dims, max(tensor.ndim for tensor in use.tensors) - from_end


def _first_alone(use: Use, holds: bool) -> Dims:
    return ([use.dim, *[None] * (len(use.tensors) - 1)], use.dim) if holds else None


def _batched(use: Use) -> Dims:
    return _first_alone(use, use.dim == 0 and not use.arguments.get("training"))


def _pooling(use: Use) -> Dims:
    return _first_alone(use, use.dim == 0 and use.rank > 2)


def _over_last(argument: str, entries_for_each: int) -> Rule:
    return lambda use: _first_alone(
        use, use.dim < use.rank - len(use.arguments[argument]) // entries_for_each
    )


def _named_dims(use: Use) -> list[int]:
    named = use.arguments.get("dim", use.arguments.get("dims"))
    return [dim % use.rank for dim in ([named] if isinstance(named, int) else named or ())]


def _along(use: Use) -> Dims:
    dims = _named_dims(use)
    return _first_alone(use, bool(dims) and use.dim not in dims)


def _reduction(use: Use) -> Dims:
    if not (found := _along(use)):
        return None
    gone = 0 if use.arguments.get("keepdim") else sum(dim < use.dim for dim in _named_dims(use))
    return found[0], use.dim - gone


def _joining(use: Use) -> Dims:
    dims = [use.dim if tensor.numel() else None for tensor in use.tensors]
    return None if use.dim in _named_dims(use) else (dims, use.dim)


def _attention(use: Use) -> Dims:
    masks = [_broadcast(mask, 4) for mask in use.tensors[3:]]
    return ([0, 0, 0, *masks], 0) if use.rank == 4 and not use.arguments["dropout_p"] else None


def _encoder_layer(use: Use) -> Dims:
    found = _batched(use)
    if found and use.arguments["mask"] is not None and use.arguments["mask_type"] in (1, 2):
        found[0][-1] = 0
    elif use.arguments["mask"] is not None:
        return None
    return found


_GROUPS: list[tuple[Rule, str]] = [
    (_pointwise, "clone _to_copy gelu silu mish hardswish hardsigmoid hardtanh leaky_relu elu"),
    (_pointwise, "softplus masked_fill where _prelu_kernel"),
    (_batched, "convolution mm native_group_norm native_batch_norm cudnn_batch_norm"),
    (_batched, "_native_batch_norm_legit_no_training"),
    (_pooling, "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d"),
    (_pooling, "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d"),
    (_pooling, "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d"),
    (_pooling, "reflection_pad2d replication_pad2d"),
    (_over_last("normalized_shape", 1), "native_layer_norm _fused_rms_norm"),
    (_over_last("pad", 2), "constant_pad_nd"),
    (_along, "_softmax _safe_softmax _log_softmax cumsum roll flip"),
    (_reduction, "mean sum amax amin max min var std linalg_vector_norm"),
    (_joining, "cat"),
    (_attention, "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention"),
    (_attention, "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"),
    (_encoder_layer, "_transformer_encoder_layer_fwd"),
    (lambda use: ([_broadcast(use.tensors[0], 2), 0, None], 0), "addmm"),
    (lambda use: ([1, None], 1) if use.dim == 1 else ([0, 0], 0), "bmm"),
    (lambda use: ([None, use.dim], use.dim), "embedding"),
]
_RULES = {name: rule for rule, names in _GROUPS for name in names.split()}


class Traits(NamedTuple):
    name: str
    rule: Rule | None
    is_view: bool
    # It is made of other operators, and arrives whole only in inference mode.
    is_composite: bool
    is_random: bool
    # The names of the arguments that it writes to.
    written: tuple[str, ...]


@cache
def traits_of(operator: Any) -> Traits:
    name, is_aten = operator._schema.name.partition("::")[2], operator.namespace == "aten"
    arguments = operator._schema.arguments
    written = tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name
    rule = _pointwise if torch.Tag.pointwise in operator.tags else _RULES.get(name.rstrip("_"))
    if is_random or not is_aten or (written and (written != ("self",) or rule is not _pointwise)):
        rule = None

    def has_kernel(key: str) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))

    is_composite = is_aten and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    is_view = is_aten and (operator.is_view or name == "_unsafe_view")
    return Traits(name, rule, is_view, is_composite, is_random, written)


def multiplications(name: str, tensors: Sequence[torch.Tensor]) -> int:
    """Roughly, for each element of the result."""
    if name == "convolution":
        return tensors[1].shape[1:].numel()
    if name in ("mm", "addmm", "bmm"):
        return tensors[-1].shape[-2]
    if name == "_transformer_encoder_layer_fwd":
        return 12 * tensors[0].shape[-1]
    return 0


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        each.name: args[place] if place < len(args) else kwargs.get(each.name, each.default_value)
        for place, each in enumerate(operator._schema.arguments)
    }


def tensors_among(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found
