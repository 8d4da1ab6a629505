"""The built-in targets: an image classifier on CIFAR-10 or on generated images."""

import importlib.metadata
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from hotlap.data.cifar import read_cifar10
from hotlap.data.generated import generated_images
from hotlap.data.images import ImageData, ImageDataset, parse_normalization
from hotlap.errors import BadInput, one_line, unknown
from hotlap.targets import resnet
from hotlap.targets.spec import TargetSpec
from hotlap.workload import Origin, Workload

TORCHVISION = "torchvision:"
_BATCH_SIZE = 128
_HELD_OUT_PIXELS = 250 * 32 * 32


def _torchvision_model(name: str, classes: int) -> nn.Module:
    try:
        from torchvision import models
    except Exception as error:
        try:
            found = f"torchvision {importlib.metadata.version('torchvision')} can't be imported"
        except importlib.metadata.PackageNotFoundError:
            found = "torchvision is not installed"
        raise BadInput(
            f"{name} needs torchvision, but {found} beside torch {torch.__version__} "
            f"({one_line(error)}). The two must be builds for each other: reinstall them together."
        ) from None
    if name not in models.list_models(models):
        raise unknown("torchvision classifier", name, models.list_models(models))
    # With auxiliary heads these two return several outputs in training.
    plain = {"aux_logits": False, "init_weights": True}
    extra = plain if name in ("googlenet", "inception_v3") else {}
    model: nn.Module = models.get_model(name, weights=None, num_classes=classes, **extra)
    return model


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "resnet20": partial(resnet.ResNet20, shortcut=resnet.projected),
    "resnet20-pad": partial(resnet.ResNet20, shortcut=resnet.padded),
    "resnet20-plain": resnet.PlainResNet20,
    "resnet18": partial(_torchvision_model, "resnet18"),
    "resnet50": partial(_torchvision_model, "resnet50"),
}


def is_builtin(target: str) -> bool:
    return target in MODELS or target.startswith(TORCHVISION)


def builtin_workload(spec: TargetSpec) -> Workload:
    if spec.input_shape:
        raise BadInput(f"{spec.target} takes --image-size and --batch-size, not --input-shape")
    images = read_images(spec)
    classes = spec.num_classes or images.classes
    if spec.target in MODELS:
        model = MODELS[spec.target](classes)
    else:
        model = _torchvision_model(spec.target.removeprefix(TORCHVISION), classes)
    return image_workload(model, images, spec)


def read_images(spec: TargetSpec) -> ImageData:
    if spec.data in (None, "generated"):
        return generated_images(min(spec.num_classes or 10, 1000))
    images = read_cifar10(Path(str(spec.data)).expanduser())
    if spec.num_classes and spec.num_classes < images.classes:
        raise BadInput(f"--num-classes {spec.num_classes}, but the data has {images.classes}")
    return images


def image_workload(model: nn.Module, images: ImageData, spec: TargetSpec) -> Workload:
    """`model` with the loaders that people usually write. Inference is not augmented."""
    fixed_size = getattr(model, "image_size", None)  # as vision transformers have
    size = spec.image_size or (fixed_size if isinstance(fixed_size, int) else None)
    size = size or images.train.images.shape[1]
    normalization = parse_normalization(spec.normalize or "cifar10")
    training = spec.mode == "train"
    batch_size = spec.batch_size or min(_BATCH_SIZE, len(images.train.labels))
    if batch_size > len(images.train.labels):
        raise BadInput(
            f"--batch-size {batch_size}, but the data has only {len(images.train.labels)} samples"
        )
    train = ImageDataset(images.train, size, normalization, augment=training)
    held_out = ImageDataset(images.held_out, size, normalization, augment=False)
    workload = Workload(
        model,
        DataLoader(train, batch_size, shuffle=training),
        val_data=DataLoader(held_out, max(batch_size, _HELD_OUT_PIXELS // size**2)),
    )
    shape_option = f"{batch_size}×3×{size}×{size} (see --image-size and --batch-size)"
    workload._origin = Origin(spec.target, images.name, images.generated, shape_option)
    return workload
