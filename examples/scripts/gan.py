"""A GAN with two optimizers, on generated points along a circle."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--iterations", type=int, default=5000)
args = parser.parse_args()

torch.manual_seed(0)
angles = 2 * torch.pi * torch.rand(64 * args.iterations)
loader = DataLoader(torch.stack([angles.cos(), angles.sin()], 1), batch_size=64)

generator = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 2))
critic = nn.Sequential(nn.Linear(2, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4, betas=(0.5, 0.999))

for iteration, real in enumerate(loader):
    fake = generator(torch.randn(len(real), 8))

    critic_optimizer.zero_grad()
    F.softplus(-critic(real)).mean().backward()
    F.softplus(critic(fake.detach())).mean().backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    loss = F.softplus(-critic(fake)).mean()
    loss.backward()
    generator_optimizer.step()

    if iteration % 500 == 0:
        print(f"{iteration}: loss {loss.item():.6f}, radius {fake.norm(dim=1).mean():.3f}")
