"""The models and data that every entrant gets. It doesn't import hotlap."""

import json
import os
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torchvision import transforms
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
TRAINING_FILES = [f"data_batch_{n}" for n in range(1, 6)]
_VARIABLE = "BENCH_CASE"


class Cifar10(torch.utils.data.Dataset):
    """As torchvision's, which insists on the checksums of the full set."""

    def __init__(self, folder, names, transform):
        parts = [pickle.loads(Path(folder, name).read_bytes(), encoding="latin1") for name in names]
        pixels = np.concatenate([part["data"] for part in parts])
        self.images = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        self.labels = [label for part in parts for label in part["labels"]]
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def _conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3)
        self.shortcut = nn.Sequential(*(_conv(inputs, outputs, 1, 2) if stride > 1 else ()))

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.shortcut(x))


class ResNet20(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = _conv(3, 16, 3)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(before, width), Block(width, width), Block(width, width))
            for before, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))


@dataclass(frozen=True)
class Case:
    name: str
    batch_size: int
    data: str
    # Where its runs and files go.
    folder: str
    weights: str | None = None

    @classmethod
    def given(cls):
        return cls(**json.loads(os.environ[_VARIABLE]))

    def environment(self):
        """For a child process, which has caches of this case's own, empty at first."""
        return os.environ | {
            _VARIABLE: json.dumps(asdict(self)),
            "XDG_CACHE_HOME": f"{self.folder}/cache",
            "TORCHINDUCTOR_CACHE_DIR": f"{self.folder}/inductor",
            "ORT_DISABLE_TELEMETRY": "1",
            "OPENVINO_TELEMETRY_OPTOUT": "1",
        }

    @property
    def side(self):
        return 224 if self.name == "convnext" else 32

    def model(self):
        if self.name == "convnext":
            stages = [(96, 192, 2), (192, 384, 2), (384, 768, 5), (768, None, 2)]
            model = ConvNeXt([CNBlockConfig(*stage) for stage in stages], num_classes=10)
        elif self.name == "resnet20":
            model = ResNet20()
        else:
            model = torchvision.models.get_model(self.name, num_classes=10)
        if self.weights:
            from safetensors.torch import load_file

            model.load_state_dict(load_file(self.weights))
        return model

    def usual_loader(self):
        steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        steps += [transforms.Resize(self.side)] if self.side != 32 else []
        steps += [transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
        images = Cifar10(self.data, TRAINING_FILES, transforms.Compose(steps))
        return torch.utils.data.DataLoader(images, self.batch_size, shuffle=True)

    def training_batches(self):
        return self._in_memory(TRAINING_FILES[0], 1024 if self.side == 32 else 128, self.batch_size)

    def held_out_batches(self, batch_size):
        return self._in_memory("test_batch", 2048 if self.side == 32 else 128, batch_size)

    def _in_memory(self, file, count, batch_size):
        images = Cifar10(self.data, [file], None)
        pixels = torch.from_numpy(np.ascontiguousarray(images.images[:count].transpose(0, 3, 1, 2)))
        pixels = transforms.functional.normalize(pixels / 255, MEAN, DEVIATION)
        pixels = transforms.functional.resize(pixels, self.side)
        labels = torch.tensor(images.labels[:count])
        return list(zip(pixels.split(batch_size), labels.split(batch_size), strict=True))
