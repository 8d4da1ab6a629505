"""A character model on generated text, with batches cut from one tensor and no DataLoader."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=2000)
args = parser.parse_args()

torch.manual_seed(0)
text = torch.randint(1, 4, (20_000,)).cumsum(0) % 32


def get_batch():
    starts = torch.randint(len(text) - 33, (16, 1))
    window = text[starts + torch.arange(33)]
    return window[:, :-1], window[:, 1:]


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 64)
        self.block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.head = nn.Linear(64, 32)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.block(self.embed(tokens), mask, is_causal=True))


model = CharModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(args.steps):
    if step % 200 == 0:
        model.eval()
        with torch.no_grad():
            x, y = get_batch()
            print(f"{step}: held-out loss {F.cross_entropy(model(x).mT, y):.6f}")
        model.train()
    x, y = get_batch()
    loss = F.cross_entropy(model(x).mT, y)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
