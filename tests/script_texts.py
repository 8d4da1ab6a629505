"""Scripts for tests to write, each with effects planted far above the noise."""

import textwrap
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples" / "scripts"

_START = """
import os, sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(4096, 8), torch.randint(3, (4096,)))
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
criterion = nn.CrossEntropyLoss()

def first(count):
    return TensorDataset(*data[:count])

def update(x, y):
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()
    return loss
"""


def script(body, name="train.py"):
    Path(name).write_text(_START + textwrap.dedent(body))
    return name
