"""The blocks that a model repeats, such as a transformer's layers."""

from collections import defaultdict

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def repeated_blocks(model: nn.Module) -> list[list[nn.Module]]:
    """The outermost groups of siblings that have one class, and weights of the same sizes."""
    alike: defaultdict[object, list[nn.Module]] = defaultdict(list)
    for child in model.children():
        alike[type(child), *(weight.numel() for weight in child.parameters())].append(child)
    groups = []
    for siblings in alike.values():
        first = siblings[0]
        # Dynamo shares the code of a `forward` that a class defines, which a container lacks.
        is_block = any(map(_has_weights, first.children())) and not isinstance(first, _CONTAINERS)
        if len(siblings) > 1 and is_block:
            groups.append(siblings)
        else:
            groups += [group for sibling in siblings for group in repeated_blocks(sibling)]
    return groups


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
