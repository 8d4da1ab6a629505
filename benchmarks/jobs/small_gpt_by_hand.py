"""small_gpt.py with one projection for all heads, PyTorch's attention, and a fused optimizer."""

import torch
from common import DEVICE, options, report
from small_gpt import GPT, HEADS, LEARNING_RATE, STEPS, get_batch
from torch import nn
from torch.nn import functional as F


class FusedAttention(nn.Module):
    """It takes the weights of an `Attention`, so that both jobs start from the same ones."""

    def __init__(self, written_out):
        super().__init__()
        names, heads = ("query", "key", "value"), written_out.heads
        weights = [getattr(head, name).weight.detach() for name in names for head in heads]
        self.qkv = nn.Parameter(torch.cat(weights))
        self.projection, self.dropout = written_out.projection, written_out.dropout

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in F.linear(x, self.qkv).chunk(3, dim=-1)
        )
        dropout = self.dropout.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.dropout(self.projection(mixed.transpose(1, 2).flatten(2)))


args = options(STEPS).parse_args()
torch.manual_seed(args.seed)
model = GPT(args.dropout).to(DEVICE)
for block in model.blocks:
    block.attention = FusedAttention(block.attention)
optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
order, total = torch.Generator().manual_seed(args.seed), 0
for _ in range(args.steps):
    _, loss = model(*get_batch(order))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total += loss.item()
report(total / args.steps)
