"""Train an image classifier from random weights, on generated images."""

import argparse
from contextlib import nullcontext

import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

CLASSES, POOL = 10, 256


class Images(Dataset):
    """A pattern for each class, under noise. Some labels are wrong, so the loss has a floor."""

    def __init__(self, samples: int, side: int) -> None:
        patterns = F.interpolate(torch.rand(CLASSES, 3, 4, 4) * 64, size=side).byte()
        classes = torch.arange(POOL) % CLASSES
        self.pool = patterns[classes] + torch.randint(192, (POOL, 3, side, side), dtype=torch.uint8)
        true = classes[torch.arange(samples) % POOL]
        self.labels = torch.where(
            torch.rand(samples) < 0.2, torch.randint_like(true, CLASSES), true
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pool[index % POOL], int(self.labels[index])


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(out)) + self.shortcut(x))


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [16, 16, 16, 16, 32, 32, 32, 64, 64, 64]
        self.conv = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn = nn.BatchNorm2d(16)
        self.blocks = nn.Sequential(*map(Block, widths, widths[1:]))
        self.fc = nn.Linear(64, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.blocks(F.relu(self.bn(self.conv(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50", help="resnet20, or one of torchvision's")
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--log-every", type=int, default=15)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--by-hand", choices=["eager", "default", "reduce-overhead"])
    args = parser.parse_args()
    device, by_hand = torch.device(args.device), bool(args.by_hand)
    if args.threads:
        torch.set_num_threads(args.threads)

    torch.manual_seed(0)
    loader = DataLoader(
        Images(args.steps * args.batch_size, args.side),
        batch_size=args.batch_size,
        shuffle=True,
        num_workers=args.workers,
        pin_memory=device.type == "cuda",
    )
    if args.model == "resnet20":
        model = ResNet20().to(device)
    else:
        model = torchvision.models.get_model(args.model, num_classes=CLASSES).to(device)
    if by_hand:
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        model = model.to(memory_format=torch.channels_last)
        if args.by_hand != "eager":
            model = torch.compile(model, mode=args.by_hand)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=by_hand or None)
    criterion = nn.CrossEntropyLoss()
    mean = torch.tensor([0.485, 0.456, 0.406], device=device).view(1, 3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225], device=device).view(1, 3, 1, 1)

    model.train()
    running_loss = 0.0
    for step, (images, labels) in enumerate(loader, 1):
        images = images.to(device, non_blocking=by_hand)
        labels = labels.to(device, non_blocking=by_hand)
        if by_hand:
            images = images.contiguous(memory_format=torch.channels_last)
        images = (images.float() / 255 - mean) / std
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16) if by_hand else nullcontext():
            loss = criterion(model(images), labels)
        loss.backward()
        optimizer.step()
        running_loss += loss.item()
        if step % args.log_every == 0:
            print(f"step {step} loss {running_loss / args.log_every:.4f}", flush=True)
            running_loss = 0.0


if __name__ == "__main__":
    main()
