"""Workloads for tests that run the command line. FAULT in the environment plants a fault."""

import os
import signal
import time

import tiny
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hotlap

RANK = int(os.environ.get("RANK", 0))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Jittered(Dataset):
    def __init__(self):
        self.data = tiny.images(24)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image, label = self.data[index]
        return image + torch.rand(()), label


def random_everywhere():
    """Shuffling, augmentation and dropout; 3 steps an epoch."""
    fault, saves, real_save = os.environ.get("FAULT"), [], torch.save

    def act(model, _):
        if fault == "killed in a step" and model.calls == 6:
            die()

    def half_save(content, file):
        if saves:
            file.write(b"half")
            file.flush()
            die()
        saves.append(real_save(content, file))

    if fault == "killed while saving":
        torch.save = half_save
    return hotlap.Workload(
        tiny.Before(act, tiny.convnet(0.3)), DataLoader(Jittered(), 8, shuffle=True)
    )


def uneven():
    """37 samples, so that the last step of two ranks is lopsided. One layer is never used."""
    fault = os.environ.get("FAULT")

    def act(model, _):
        if RANK == 1 and fault == "slow":
            time.sleep(0.1)
        if RANK == 1 and fault == "dead" and model.calls == 4:
            die()

    model = tiny.Before(act)
    model.unused = nn.Linear(1, 1)
    data = DataLoader(tiny.vectors(37), 8, shuffle=True)
    return hotlap.Workload(model, data, val_data=DataLoader(tiny.vectors(21), 4))
