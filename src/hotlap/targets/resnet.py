"""ResNet-20 for CIFAR (He et al., 2015, section 4.2)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

# Makes a block's shortcut from its input channels, output channels and stride.
Shortcut = Callable[[int, int, int], nn.Module]

_CHAINER_EPS = 2e-5


class PadShortcut(nn.Module):
    """Takes every second pixel, and fills the new channels with zeros."""

    def __init__(self, extra_channels: int) -> None:
        super().__init__()
        self.each_side = extra_channels // 2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.each_side, self.each_side))


def padded(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Identity() if stride == 1 else PadShortcut(outputs - inputs)


def projected(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1:
        return nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = shortcut(inputs, outputs, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return F.relu(y + self.shortcut(x))


class PlainBlock(nn.Module):
    """Has a shortcut only where the stride is 2."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs, _CHAINER_EPS)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs, _CHAINER_EPS)
        self.conv3 = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 else None
        self.bn3 = nn.BatchNorm2d(outputs, _CHAINER_EPS) if stride > 1 else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.conv3 is not None and self.bn3 is not None:
            y = y + self.bn3(self.conv3(x))
        return F.relu(y)


class PlainResNet20(nn.Module):
    """Named as in Chainer, so that files saved there load as they are."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(16, _CHAINER_EPS)
        self.res3, self.res4, self.res5 = _stages(PlainBlock)
        self.fc7 = nn.Linear(64, classes)
        _initialize(self)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.res5(self.res4(self.res3(F.relu(self.bn2(self.conv1(x))))))
        return self.fc7(F.adaptive_avg_pool2d(x, 1).reshape(-1, 64))


class ResNet20(nn.Module):
    def __init__(self, classes: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = _stages(partial(Block, shortcut=shortcut))
        self.linear = nn.Linear(64, classes)
        _initialize(self)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))


def _stages(block: Callable[[int, int, int], nn.Module]) -> list[nn.Sequential]:
    return [
        nn.Sequential(block(inputs, width, stride), block(width, width, 1), block(width, width, 1))
        for inputs, width, stride in ((16, 16, 1), (16, 32, 2), (32, 64, 2))
    ]


def _initialize(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
