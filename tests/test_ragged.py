"""Packed attention in inference, against attention written out in float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hotlap.deferred import ragged
from hotlap.deferred.calls import DeferredCalls, Setup
from hotlap.deferred.tape import Savings

LENGTHS = torch.tensor([[50], [1], [17], [16], [33], [0]])
PLACES = torch.arange(50)
BEFORE = PLACES[:, None] >= PLACES


class Attending(nn.Module):
    def __init__(self, width, key_heads):
        super().__init__()
        self.width, self.sizes = width, [4 * width, key_heads * width, key_heads * width]
        self.layer = nn.Linear(8, sum(self.sizes))

    def heads(self, x):
        parts = self.layer(x).split(self.sizes, -1)
        return [each.unflatten(-1, (-1, self.width)).transpose(1, 2) for each in parts]

    def forward(self, x, mask):
        found = F.scaled_dot_product_attention(*self.heads(x), mask, enable_gqa=True)
        return found.transpose(1, 2).flatten(2)

    def written_out(self, x, mask):
        heads = (each.double().repeat_interleave(4 // each.shape[1], 1) for each in self.heads(x))
        query, key, value = heads
        scores = (query @ key.mT / self.width**0.5).masked_fill(~mask, -torch.inf)
        return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2).float()


@pytest.mark.parametrize(("width", "key_heads"), [(16, 4), (48, 2)])
@pytest.mark.parametrize(
    ("real", "allowed", "is_for_kernel"),
    [
        (PLACES < LENGTHS, True, True),
        (PLACES < LENGTHS, BEFORE, True),
        (PLACES.flip(0) < LENGTHS, BEFORE, True),
        (PLACES < LENGTHS, (PLACES[:, None] - PLACES).abs() < 5, False),
    ],
    ids=["padded", "causal", "padded on the left", "in a window"],
)
@torch.no_grad()
def test_each_query_sees_its_own_keys(real, allowed, is_for_kernel, width, key_heads, monkeypatch):
    calls, attend = [], ragged.attend
    monkeypatch.setattr(ragged, "attend", lambda *args: calls.append(1) or attend(*args))
    # Large values give scores that are hundreds apart.
    model, x = Attending(width, key_heads), torch.randn(6, 50, 8) * torch.rand(6, 50, 1) * 9
    mask = real[:, None, None] & allowed
    found = DeferredCalls(model, model, Setup(Savings(padding=True)))(x, mask)[real]
    torch.testing.assert_close(found, model.written_out(x, mask)[real], rtol=1e-4, atol=1e-4)
    assert bool(calls) == bool(is_for_kernel and ragged.kernel())
