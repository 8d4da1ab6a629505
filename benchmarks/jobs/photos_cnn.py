"""Train a small CNN on 640×480 JPEGs, with crops and flips, and validate after each epoch."""

import torch
from images import (
    CLASSES,
    DEVICE,
    MEAN,
    PHOTOS,
    STD,
    accuracy,
    options,
    part,
    report,
    shuffled,
    train_epoch,
)
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

SAMPLES, BATCH_SIZE, LEARNING_RATE = 768, 32, 1e-3
RESIZE = transforms.Resize(72)
TO_TENSOR = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
AUGMENT = [transforms.RandomCrop(64), transforms.RandomHorizontalFlip(), *TO_TENSOR]
CENTRE = [transforms.CenterCrop(64), *TO_TENSOR]


def small_cnn(args):
    torch.manual_seed(args.seed)
    layers = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)]
    return nn.Sequential(*layers, *head).to(DEVICE)


def photos(args, split, steps):
    return part(ImageFolder(args.data / PHOTOS / split, transforms.Compose(steps)), args.samples)


def fit(args, training, held_out):
    model = small_cnn(args)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    loader, validation = shuffled(training, BATCH_SIZE, args), DataLoader(held_out, BATCH_SIZE)
    losses = []
    for _ in range(args.epochs):
        losses.append(train_epoch(model.train(), loader, optimizer))
        score = accuracy(model, validation)
    report(losses, score)


if __name__ == "__main__":
    args = options(SAMPLES).parse_args()
    fit(args, photos(args, "train", [RESIZE, *AUGMENT]), photos(args, "val", [RESIZE, *CENTRE]))
