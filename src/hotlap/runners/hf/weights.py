"""Every tensor of a model in one safetensors file, and the model made again from it.

`from_pretrained` is not used: it may cast weights, compute buffers anew, and look for adapters and
kernels on the hub.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from hotlap.errors import BadInput, HotlapError, missing_file, one_line
from hotlap.results.models import Pretrained
from hotlap.runners.hf.description import class_named

WEIGHTS = "model.safetensors"


def save_weights(model: nn.Module, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    first_names: dict[object, str] = {}
    tied = {}
    for name, tensor in _tensors(model):
        place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if (first := first_names.setdefault(place, name)) == name:
            tensors[name] = tensor.detach().contiguous()
        else:
            tied[name] = first
    save_file(tensors, path, {"format": "pt", "tied": json.dumps(tied)})


def load_model(pretrained: Pretrained, config: Any, path: Path, device: torch.device) -> Any:
    """In evaluation mode, and without gradients for its weights."""
    kind = class_named(pretrained.model_class, "modeling_utils.PreTrainedModel")
    if not path.is_file():
        raise missing_file("model file", path)
    try:
        with torch.inference_mode(False):
            with torch.device("meta"):
                model = kind(config)
            _fill(model, path, device)
        if pretrained.generation_config:
            fields = json.loads(pretrained.generation_config)
            model.generation_config = type(model.generation_config).from_dict(fields)
    except (HotlapError, MemoryError):
        raise
    except Exception as error:
        raise BadInput(f"{path} can't be loaded: {one_line(error)}") from None
    return model.eval()


def _fill(model: nn.Module, path: Path, device: torch.device) -> None:
    with safe_open(path, "pt", str(device)) as file:
        found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tied = json.loads((file.metadata() or {}).get("tied", "{}"))
    wanted = dict(_tensors(model))
    if odd := wanted.keys() ^ {*found, *tied}:
        raise BadInput(f"{path} doesn't fit transformers' {type(model).__name__}, at {min(odd)}")
    parameters: dict[str, nn.Parameter] = {}
    for name, empty in wanted.items():
        tensor = found[first := tied.get(name, name)]
        if isinstance(empty, nn.Parameter):
            tensor = parameters.setdefault(first, nn.Parameter(tensor, requires_grad=False))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


def _tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)
