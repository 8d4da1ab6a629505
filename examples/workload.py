"""A workload of your own. The data here is generated.

hotlap tune examples/workload.py:workload
python examples/workload.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hotlap


def workload():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * 8 * 8, 1024),
        nn.ReLU(),
        nn.Linear(1024, 3),
    )
    images = torch.randn(2560, 3, 32, 32)
    labels = images.mean((2, 3)).argmax(1)
    return hotlap.Workload(
        model,
        DataLoader(TensorDataset(images[:2048], labels[:2048]), batch_size=32, shuffle=True),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
        val_data=TensorDataset(images[2048:], labels[2048:]),
    )


if __name__ == "__main__":
    job = workload()
    best = hotlap.tune(job, budget=60)
    print(best)

    fast = hotlap.apply(best.recipe, job)
    for epoch in range(3):
        losses = [fast.step(batch) for batch in fast.data]
        print(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}")
