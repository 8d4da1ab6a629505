"""Plain loops, one to a process, which run a block of steps whenever they are asked.

Only the `applied` and `loaded` loops import hotlap. The rest is what a user would write.
"""

import ctypes
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms


class Cifar10(torch.utils.data.Dataset):
    """As torchvision's, which insists on the checksums of the full set."""

    def __init__(self, folder, names, transform):
        parts = [pickle.loads((folder / name).read_bytes(), encoding="latin1") for name in names]
        pixels = np.concatenate([part["data"] for part in parts])
        self.images = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        self.labels = [label for part in parts for label in part["labels"]]
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def forever(loader):
    while True:
        yield from loader


def augmented_cifar10(data):
    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
        ]
    )
    return Cifar10(data, [f"data_batch_{n}" for n in range(1, 6)], transform)


def training_step(kind, data, run):
    loader = torch.utils.data.DataLoader(augmented_cifar10(data), batch_size=64, shuffle=True)
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.Adam(model.parameters(), fused=kind == "by-hand" or None)
    if kind == "by-hand":
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
    if kind == "applied":
        import hotlap

        fast = hotlap.apply(
            run / "recipe.toml", hotlap.Workload(model, loader, optimizer=optimizer)
        )
        model, loader, optimizer = fast.model, fast.data, fast.optimizer
    batches = forever(loader)

    def step():
        images, labels = next(batches)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def inference_step(kind, data, run, weights):
    import hotlap

    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    dataset = Cifar10(data, ["test_batch"], transforms.Compose([transforms.ToTensor(), normalize]))
    if kind == "loaded":
        model = hotlap.load(run)
    else:
        model = hotlap.load_workload("resnet20-pad", weights=weights).model.eval()
    with torch.inference_mode():
        scoring = torch.utils.data.DataLoader(dataset, batch_size=1 if kind == "loaded" else 250)
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in scoring)
    print(f"{kind}: accuracy {right / len(dataset):.2%}", file=sys.stderr)
    batches = forever(torch.utils.data.DataLoader(dataset, batch_size=1))
    return torch.inference_mode()(lambda: model(next(batches)[0]))


def main():
    mode, kind, *paths = sys.argv[1:]
    step = (training_step if mode == "train" else inference_step)(kind, *map(Path, paths))
    for line in sys.stdin:
        count, start = int(line), time.perf_counter()
        for _ in range(count):
            step()
        print((time.perf_counter() - start) / count, flush=True)


if __name__ == "__main__":
    main()
