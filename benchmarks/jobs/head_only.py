"""Give the optimizer only the head of a pretrained ResNet-18, freeze nothing, and augment."""

import torch
from frozen_head import BATCH_SIZE, LEARNING_RATE, pretrained
from images import MEAN, PHOTOS, STD, options, part, report, shuffled, train_epoch
from torchvision import transforms
from torchvision.datasets import ImageFolder

SAMPLES = 48


def fit(args, model):
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    photos = ImageFolder(args.data / PHOTOS / "train", transforms.Compose(steps))
    loader = shuffled(part(photos, args.samples), BATCH_SIZE, args)
    optimizer = torch.optim.Adam(model.fc.parameters(), lr=LEARNING_RATE)
    losses = []
    for _ in range(args.epochs):
        losses.append(train_epoch(model.train(), loader, optimizer))
    report(losses)


if __name__ == "__main__":
    args = options(SAMPLES).parse_args()
    fit(args, pretrained(args))
