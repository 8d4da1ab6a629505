"""Classify generated images one batch at a time, and write the answers to a file."""

import argparse
from pathlib import Path

import torch
import torchvision

parser = argparse.ArgumentParser()
parser.add_argument("--batches", type=int, default=500)
args = parser.parse_args()

torch.manual_seed(0)
model = torchvision.models.squeezenet1_1(num_classes=10).eval()

answers = []
for _ in range(args.batches):
    images = torch.rand(4, 3, 64, 64)
    with torch.inference_mode():
        answers += model(images).argmax(1).tolist()

Path("answers.txt").write_text("\n".join(map(str, answers)))
