"""Classify generated images with a pretrained ResNet-18."""

import timm
import torch


def pretrained():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def batches():
    """Smooth, as photographs are."""
    coarse = torch.randn(8, 16, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    return [torch.nn.functional.interpolate(each, 224, mode="bicubic") for each in coarse]


if __name__ == "__main__":
    model, images, total = pretrained(), batches(), 0
    with torch.no_grad():
        for _ in range(16):
            for batch in images:
                total += int(model(batch).argmax(1).sum())
    print(f"the classes add up to {total}")
