"""The modules of a model that a profile can see being called."""

from dataclasses import dataclass

import torch
from torch import nn

from hotlap.knobs.settings import is_tuned
from hotlap.pytorch.calls import is_compiled_module
from hotlap.runners.stepper import Stepper


@dataclass(eq=False)
class Site:
    """A module that can be called."""

    path: str
    module: nn.Module
    parent: "Site | None"
    block: str | None
    # Whether it is the recipe that makes it a block.
    by_recipe: bool = False


def find_sites(runner: Stepper) -> list[Site]:
    """Every module once, parents first. A compiled or scripted one stands for all that it holds."""
    hiding = (k.name for k in runner.settings.knobs if k.role.is_backend or k.hides_layers)
    backend = next(hiding, None)
    sites, seen = [], set()
    pending: list[tuple[str, nn.Module, Site | None]] = [("", runner.model, None)]
    while pending:
        path, module, parent = pending.pop()
        if module in seen:
            continue
        seen.add(module)
        by_recipe = bool(backend) and is_tuned(module)
        site = Site(path, module, parent, backend if by_recipe else _block_kind(module), by_recipe)
        sites.append(site)
        if not site.block:
            children = [
                (f"{path}.{n}" if parent else n, m, site) for n, m in module.named_children()
            ]
            pending += reversed(children)
    return sites


def follow_model(sites: list[Site], model: nn.Module) -> None:
    """A script that was run again has new modules at the same paths."""
    if sites[0].module is not model:
        modules = dict(model.named_modules())
        for site in sites:
            site.module = modules.get(site.path, site.module)


def _block_kind(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "torchscript"
    return "compile" if is_compiled_module(module) else None
