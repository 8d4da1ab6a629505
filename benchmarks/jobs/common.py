"""What the training jobs share: their options, their order of samples, and their last line."""

import argparse
from itertools import chain, islice, repeat

import torch
from torch.utils.data import DataLoader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def options(steps):
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def batches(rows, batch_size, collate, args):
    """One for each step. The order has its own generator, so dropout's draws can't change it."""
    order = torch.Generator().manual_seed(args.seed)
    loader = DataLoader(rows, batch_size, shuffle=True, collate_fn=collate, generator=order)
    return islice(chain.from_iterable(repeat(loader)), args.steps)


def on_device(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def report(mean_loss):
    print(f"mean loss {mean_loss:.6f}")
