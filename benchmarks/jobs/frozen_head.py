"""Train a new head on a frozen, pretrained ResNet-18, from a folder of photos."""

import timm
import torch
from images import CLASSES, DEVICE, MEAN, PHOTOS, STD, options, part, report, shuffled, train_epoch
from torchvision import transforms
from torchvision.datasets import ImageFolder

NAME, SAMPLES, BATCH_SIZE, LEARNING_RATE = "resnet18.a1_in1k", 112, 16, 1e-3


def pretrained(args):
    torch.manual_seed(args.seed)
    return timm.create_model(NAME, pretrained=True, num_classes=CLASSES).to(DEVICE)


def photos(args):
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    return part(ImageFolder(args.data / PHOTOS / "train", transform), args.samples)


def main():
    args = options(SAMPLES).parse_args()
    model = pretrained(args).eval()  # batch norm keeps its statistics
    model.requires_grad_(False)
    model.fc.requires_grad_(True)
    optimizer = torch.optim.Adam(model.fc.parameters(), lr=LEARNING_RATE)
    loader = shuffled(photos(args), BATCH_SIZE, args)
    losses = []
    for _ in range(args.epochs):
        losses.append(train_epoch(model, loader, optimizer))
    report(losses)


if __name__ == "__main__":
    main()
