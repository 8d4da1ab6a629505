"""Train a small GPT on characters, from scratch. Attention is written out, a module to a head."""

import corpus
import torch
from common import DEVICE, options, report
from torch import nn
from torch.nn import functional as F

STEPS, BATCH_SIZE, LEARNING_RATE = 60, 4, 3e-4
POSITIONS, WIDTH, HEADS, LAYERS = 512, 256, 4, 4

text = " ".join(corpus.sentences())
codes = {character: code for code, character in enumerate(sorted(set(text)))}
data = torch.tensor([codes[character] for character in text])


def get_batch(generator):
    starts = torch.randint(len(data) - POSITIONS, (BATCH_SIZE,), generator=generator)
    x = torch.stack([data[start : start + POSITIONS] for start in starts])
    y = torch.stack([data[start + 1 : start + POSITIONS + 1] for start in starts])
    return x.to(DEVICE), y.to(DEVICE)


class Head(nn.Module):
    def __init__(self, size, dropout):
        super().__init__()
        self.query = nn.Linear(WIDTH, size, bias=False)
        self.key = nn.Linear(WIDTH, size, bias=False)
        self.value = nn.Linear(WIDTH, size, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("tril", torch.tril(torch.ones(POSITIONS, POSITIONS)))

    def forward(self, x):
        length = x.shape[1]
        q, k, v = self.query(x), self.key(x), self.value(x)
        weights = q @ k.transpose(-2, -1) * k.shape[-1] ** -0.5
        weights = weights.masked_fill(self.tril[:length, :length] == 0, float("-inf"))
        return self.dropout(F.softmax(weights, dim=-1)) @ v


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.heads = nn.ModuleList(Head(WIDTH // HEADS, dropout) for _ in range(HEADS))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.projection(torch.cat([head(x) for head in self.heads], dim=-1)))


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention(dropout)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(dropout)
        )

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.tokens = nn.Embedding(len(codes), WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, len(codes))

    def forward(self, tokens, targets):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=DEVICE))
        logits = self.head(self.norm(self.blocks(x)))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main():
    args = options(STEPS).parse_args()
    torch.manual_seed(args.seed)
    model = GPT(args.dropout).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    order, total = torch.Generator().manual_seed(args.seed), 0
    for _ in range(args.steps):
        _, loss = model(*get_batch(order))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    report(total / args.steps)


if __name__ == "__main__":
    main()
