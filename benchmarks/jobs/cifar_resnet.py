"""Train a ResNet on torchvision's CIFAR-10, with crops and flips, for part of an epoch."""

import torch
import torch.nn.functional as F
import torchvision
from images import DEVICE, options, part, report, shuffled, train_epoch
from torch import nn
from torchvision import transforms

SAMPLES, BATCH_SIZE = 10_000, 128
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)


class Cifar(torchvision.datasets.CIFAR10):
    """Without the checksums, so that a part of the data set in the same layout will do."""

    meta = torchvision.datasets.CIFAR10.meta | {"md5": None}

    def _check_integrity(self):
        return True


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.added = outputs - inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.added:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added))
        return F.relu(out + x)


def resnet(args):
    torch.manual_seed(args.seed)
    if args.depth != 20:
        return torchvision.models.get_model(f"resnet{args.depth}", num_classes=10).to(DEVICE)
    widths = [16] * 4 + [32] * 3 + [64] * 3
    stem = [nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).to(DEVICE)


def parse():
    parser = options(SAMPLES, epochs=1)
    parser.add_argument("--depth", type=int, choices=[18, 20, 50], default=20)
    return parser.parse_args()


def main():
    args = parse()
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    images = part(Cifar(args.data, transform=transforms.Compose(steps)), args.samples)
    model, loader = resnet(args), shuffled(images, BATCH_SIZE, args)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
    losses = []
    for _ in range(args.epochs):
        losses.append(train_epoch(model, loader, optimizer))
    report(losses)


if __name__ == "__main__":
    main()
