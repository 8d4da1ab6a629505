"""Train a new head on a frozen ResNet-18. ../make_photos.py generates photos to try it on."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

parser = argparse.ArgumentParser()
parser.add_argument("photos", help="a folder with a folder for each class")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--pretrained", action="store_true", help="download the backbone's weights")
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
steps = [transforms.Resize(146), transforms.CenterCrop(128), transforms.ToTensor()]
photos = datasets.ImageFolder(args.photos, transforms.Compose(steps))
loader = DataLoader(photos, batch_size=8, shuffle=True)

model = models.resnet18(weights="DEFAULT" if args.pretrained else None).requires_grad_(False)
model.fc = nn.Linear(512, len(photos.classes))
model.to(device).eval()  # batch norm keeps its statistics
optimizer = torch.optim.Adam(model.fc.parameters(), lr=1e-3)

for epoch in range(1, args.epochs + 1):
    total = 0.0
    for images, labels in loader:
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}: loss {total / len(loader):.4f}")
