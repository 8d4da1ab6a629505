"""The built-in workload: an image classifier, with the loaders that people usually write."""

from torch.utils.data import DataLoader

from hotlap.data.generated import generated_images
from hotlap.data.images import ImageData, ImageDataset, parse_normalization
from hotlap.data.recognize import GENERATED, read_data
from hotlap.errors import BadInput
from hotlap.targets.models import Classifier, make_classifier
from hotlap.targets.spec import TargetSpec
from hotlap.workload import Origin, Workload

_BATCH_SIZE = 128
_HELD_OUT_PIXELS = 250 * 32 * 32


def builtin_workload(spec: TargetSpec) -> Workload:
    if spec.input_shape:
        raise BadInput(f"{spec.target} takes --image-size and --batch-size, not --input-shape")
    images = read_images(spec)
    classes = spec.num_classes or len(images.classes)
    return image_workload(make_classifier(spec.target, classes, spec.pretrained), images, spec)


def read_images(spec: TargetSpec) -> ImageData:
    if spec.data is None or spec.data == GENERATED:
        images = generated_images(min(spec.num_classes or 10, 1000))
    else:
        images = read_data(spec.data, spec.image_size, spec.seed)
        if spec.num_classes and spec.num_classes < len(images.classes):
            raise BadInput(
                f"--num-classes {spec.num_classes}, but the data has {len(images.classes)}"
            )
    return images.subset(spec.subset, spec.seed) if spec.subset else images


def image_workload(classifier: Classifier, images: ImageData, spec: TargetSpec) -> Workload:
    """Inference is not augmented."""
    size = spec.image_size or classifier.image_size or images.train.images.shape[1]
    normalization = parse_normalization(spec.normalize or "cifar10")
    if classifier.normalization and not spec.normalize:
        normalization = classifier.normalization
    training, count = spec.mode == "train", len(images.train.labels)
    batch_size = spec.batch_size or min(_BATCH_SIZE, count)
    if batch_size > count:
        raise BadInput(f"--batch-size {batch_size}, but the data has only {count} samples")
    train = ImageDataset(images.train, size, normalization, augment=training)
    held_out = ImageDataset(images.held_out, size, normalization, augment=False)
    lone_last = training and batch_size > 1 and count % batch_size == 1  # batch norm would fail
    workload = Workload(
        classifier.model,
        DataLoader(train, batch_size, shuffle=training, drop_last=lone_last),
        val_data=DataLoader(held_out, max(batch_size, _HELD_OUT_PIXELS // size**2)),
    )
    name = f"{images.name} ({count:,} training images)"
    shape_option = f"{batch_size}×3×{size}×{size} (see --image-size and --batch-size)"
    workload._origin = Origin(spec.target, name, images.generated, shape_option, images.classes)
    return workload
