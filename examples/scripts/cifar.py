"""ResNet-18 on CIFAR-10, with validation and checkpoints. Without --data, on generated images."""

import argparse
import time
from pathlib import Path

import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a folder with train/ and test/, each with a folder per class")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--generated", type=int, default=2048, help="how many images to generate")
parser.add_argument("--out", type=Path, default=Path("checkpoints"))
args = parser.parse_args()

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"

plain = [
    transforms.ToTensor(),
    transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
]
augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]


def dataset(split, steps):
    transform = transforms.Compose(steps)
    if args.data:
        return torchvision.datasets.ImageFolder(Path(args.data, split), transform)
    count = args.generated if split == "train" else args.generated // 4
    return torchvision.datasets.FakeData(count, (3, 32, 32), 10, transform)


train_loader = DataLoader(dataset("train", augment + plain), args.batch_size, shuffle=True)
test_loader = DataLoader(dataset("test", plain), 250)

net = torchvision.models.resnet18(num_classes=10).to(device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(net.parameters(), lr=args.lr)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(train_loader))


def train():
    net.train()
    total = 0.0
    for images, labels in train_loader:
        images, labels = images.to(device), labels.to(device)
        optimizer.zero_grad()
        outputs = net(images)
        loss = criterion(outputs, labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        total += loss.item()
    return total / len(train_loader)


@torch.no_grad()
def test():
    net.eval()
    right = 0
    for images, labels in test_loader:
        right += (net(images.to(device)).argmax(1).cpu() == labels).sum().item()
    return right / len(test_loader.dataset)


def main():
    args.out.mkdir(exist_ok=True)
    best = -1.0
    for epoch in range(1, args.epochs + 1):
        began = time.perf_counter()
        loss = train()
        seconds = time.perf_counter() - began
        accuracy = test()
        line = (
            f"epoch {epoch}: loss {loss:.6f}, accuracy {accuracy:.4f}, trained in {seconds:.1f} s"
        )
        print(line, flush=True)
        with (args.out / "log.txt").open("a") as log:
            print(line, file=log)
        if accuracy > best:
            best = accuracy
            state = {"net": net.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, args.out / "best.pt")


if __name__ == "__main__":
    main()
