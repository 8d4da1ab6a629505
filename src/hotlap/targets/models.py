"""The built-in image classifiers, and their pretrained weights."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from safetensors.torch import load_file
from torch import nn

from hotlap.data.images import NORMALIZATIONS, Triple
from hotlap.errors import BadInput, HotlapError, not_installed, one_line, unknown
from hotlap.targets import resnet

TORCHVISION, TIMM = "torchvision:", "timm:"
# timm's weights for these have the names and shapes of torchvision's models.
_ON_THE_HUB = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


@dataclass(frozen=True)
class Classifier:
    model: nn.Module
    normalization: tuple[Triple, Triple] | None = None
    image_size: int | None = None  # where only one size works


def _convnext(classes: int) -> nn.Module:
    """ConvNeXt-Tiny's widths with fewer blocks."""
    convnext = _torchvision("convnext").convnext
    stages = [(96, 192, 2), (192, 384, 2), (384, 768, 5), (768, None, 2)]
    blocks = [convnext.CNBlockConfig(*stage) for stage in stages]
    model: nn.Module = convnext.ConvNeXt(blocks, num_classes=classes)
    return model


_OWN: dict[str, Callable[[int], nn.Module]] = {
    "resnet20": partial(resnet.ResNet20, shortcut=resnet.projected),
    "resnet20-pad": partial(resnet.ResNet20, shortcut=resnet.padded),
    "resnet20-plain": resnet.PlainResNet20,
    "convnext": _convnext,
}
NAMES = [*_OWN, "resnet18", "resnet50"]


def is_builtin(target: str) -> bool:
    return target in NAMES or target.startswith((TORCHVISION, TIMM))


def make_classifier(target: str, classes: int, pretrained: bool) -> Classifier:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if target.startswith(TIMM):
        return _from_timm(target.removeprefix(TIMM), classes, pretrained)
    name = target.removeprefix(TORCHVISION)
    if pretrained and name not in _ON_THE_HUB:
        raise BadInput(
            f"--pretrained works with {', '.join(_ON_THE_HUB)} and timm:NAME, not {name}"
        )
    if target in _OWN:
        return Classifier(_OWN[target](classes))
    models = _torchvision(name)
    if name not in models.list_models(models):
        raise unknown("torchvision classifier", name, models.list_models(models))
    # With auxiliary heads these two return several outputs in training.
    plain = {"aux_logits": False, "init_weights": True}
    extra = plain if name in ("googlenet", "inception_v3") else {}
    model = models.get_model(name, weights=None, num_classes=classes, **extra)
    if not pretrained:
        return Classifier(model, image_size=getattr(model, "image_size", None))
    weights = load_file(_from_hub(f"timm/{name}.a1_in1k"))
    if classes != len(weights["fc.bias"]):
        weights |= {f"fc.{key}": tensor for key, tensor in model.fc.state_dict().items()}
    model.load_state_dict(weights)
    return Classifier(model, NORMALIZATIONS["imagenet"])


def freeze_backbone(model: nn.Module) -> None:
    """Leave only the head to train. Batch norm keeps its statistics too."""
    owners = [m for m in model.modules() if next(m.parameters(recurse=False), None) is not None]
    if not owners:
        raise BadInput("--freeze-backbone needs a model with parameters")
    find_head = getattr(model, "get_classifier", lambda: owners[-1])
    head = find_head()
    head = nn.ModuleList(head) if isinstance(head, tuple) else head  # a distilled model has two
    model.train().requires_grad_(False)
    head.requires_grad_(True)
    for module in set(model.modules()) - set(head.modules()):
        if getattr(module, "track_running_stats", False):
            module.training = False


def _torchvision(needed_by: str) -> ModuleType:
    try:
        from torchvision import models
    except Exception as error:
        try:
            found = f"torchvision {importlib.metadata.version('torchvision')} can't be imported"
        except importlib.metadata.PackageNotFoundError:
            found = "torchvision is not installed"
        raise BadInput(
            f"{needed_by} needs torchvision, but {found} beside torch {torch.__version__} "
            f"({one_line(error)}). The two must be builds for each other: reinstall them together."
        ) from None
    module: ModuleType = models
    return module


def _from_timm(name: str, classes: int, pretrained: bool) -> Classifier:
    if importlib.util.find_spec("timm") is None:
        raise BadInput(not_installed("timm", "timm"))
    _torchvision("timm")
    import timm

    if not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=classes)
    except Exception as error:
        raise HotlapError(f"timm can't make {name}: {one_line(error)}") from None
    config = vars(model)["pretrained_cfg"]
    return Classifier(
        model,
        (config["mean"], config["std"]) if pretrained else None,
        config["input_size"][-1] if config.get("fixed_input_size") else None,
    )


def _from_hub(repository: str) -> str:
    from huggingface_hub import hf_hub_download

    with suppress(OSError):  # every worker comes here, and only the first needs the network
        return hf_hub_download(repository, "model.safetensors", local_files_only=True)
    try:
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        raise HotlapError(
            f"can't download {repository} from huggingface.co ({one_line(error)})"
        ) from None
