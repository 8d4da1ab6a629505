"""Keeping a Hugging Face model's weights, where transformers makes the same model of them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from hotlap.data.batches import Call
from hotlap.errors import HotlapError, Rejected, one_line
from hotlap.generation import hooks
from hotlap.machine import devices
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import calling, rehearsing
from hotlap.pytorch.closeness import least_exact_bound, worst_gap
from hotlap.pytorch.tensors import on_copies, snapshot, tensors_in
from hotlap.results.models import Artifact
from hotlap.runners.hf.description import config_in, config_of, describe
from hotlap.runners.hf.weights import WEIGHTS, load_model, save_weights
from hotlap.runners.hf.whole import load_whole
from hotlap.runners.runner import Runner
from hotlap.runners.stored_recipe import NOT_STORED

# What a model computes in its own code, on some of the user's data.
Probe = Callable[[Any], list[torch.Tensor]]
_PROBED_TOKENS = 3


def with_weights(artifact: Artifact, model: nn.Module, call: Call, folder: Path) -> Artifact:
    """Add the weights to a model's file, if they are of use, for what the file can't do."""
    pretrained, path = artifact.pretrained, folder / WEIGHTS
    if not (pretrained and pretrained.model_class):
        return artifact
    try:
        save_weights(model, path)
        loaded = load_model(pretrained, config_of(pretrained), path, devices.device_of(model))
        _require_same(loaded, model, forward_probe(call))
    except Exception:  # the file itself is right without them
        path.unlink(missing_ok=True)
        return artifact
    return replace(artifact, pretrained=replace(pretrained, weights=WEIGHTS))


def save_whole(runner: Runner, model: nn.Module, probe: Probe, folder: Path) -> Artifact:
    """`model` is the runner's, or the part of it that generates."""
    pretrained, path = describe(model), folder / WEIGHTS
    if not (pretrained and pretrained.model_class):
        raise HotlapError(f"{type(model).__name__} is not one of transformers' own classes")
    recipe = {k: v for k, v in runner.context.recipe.items() if k not in NOT_STORED}
    artifact = Artifact(
        file=WEIGHTS,
        kind="safetensors",
        device=str(runner.device),
        recipe=recipe,
        pretrained=pretrained,
    )
    try:
        save_weights(model, path)
        _require_same(load_whole(artifact, folder), model, probe)
    except Exception as error:
        path.unlink(missing_ok=True)
        raise HotlapError(
            str(error) if isinstance(error, HotlapError) else one_line(error)
        ) from None
    return artifact


def returns_cache(model: nn.Module, call: Call) -> bool:
    """As a language model does unless it is told not to. No exported graph can."""
    if config_in(model) is None:
        return False
    with torch.no_grad(), rehearsing(model):
        output = on_copies(model._call_impl, *call)
    return hasattr(getattr(output, "past_key_values", None), "get_seq_length")


def forward_probe(call: Call) -> Probe:
    return lambda model: list(tensors_in(on_copies(model._call_impl, *call)))


class _Enough(Exception):
    pass


def generation_probe(call: Call) -> Probe:
    """The logits of a generation's first tokens."""

    def logits(model: Any) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []

        def noting(*args: Any, **kwargs: Any) -> Any:
            output = model._call_impl(*args, **kwargs)
            found.append(snapshot(output[0]))
            if len(found) == _PROBED_TOKENS:
                raise _Enough
            return output

        with suppress(_Enough), hooks.untuned(model), calling(model, noting):
            found += tensors_in(on_copies(model.generate, *call))
        return found

    return logits


def _require_same(loaded: nn.Module, model: nn.Module, probe: Probe) -> None:
    """The user may have changed the model's layers, or given them hooks."""
    outputs = []
    for each in (loaded, model):
        with seeded(0), torch.no_grad(), rehearsing(each):
            outputs.append(snapshot(probe(each)))
    allowed = least_exact_bound(outputs[1])
    if (gap := worst_gap(*outputs)).error > allowed:
        name = type(model).__name__
        raise Rejected(f"transformers' own {name} is another model: {gap.described(allowed)}")
