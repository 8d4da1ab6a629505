"""Dropout on the CPU with the same distribution, from fewer random bits."""

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from hotlap.errors import Rejected
from hotlap.knobs.base import Code
from hotlap.knobs.layers import cheap_dropout as kernels
from hotlap.knobs.layers.eager_rewrite import EagerRewrite, replacing_code
from hotlap.knobs.layers.rewriting import Rewrite, Rewrites
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.recording import Operator
from hotlap.knobs.situation import Situation
from hotlap.recipe import Mode, Value
from hotlap.results.schema import Risk

_SMALLEST_SHARE = 0.02
_CHECKED_RATES = (0.1, 0.5)
_CHECKED_VALUES = 4 * kernels.CHUNK
# Within one 64-bit draw, from one to the next, and from one chunk to the next.
_CHECKED_DISTANCES = (1, 2, 3, 4, kernels.CHUNK)
_MOST_DEVIATIONS = 6


class Dropout(EagerRewrite):
    name = "dropout"
    summary = "Draw dropout's masks from fewer random bits, in attention too"
    choices = ("off", "cheap")
    modes = ("train",)
    why_no_opportunity = "it is for jobs that spend time on drawing dropout's masks, on the CPU"

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "same distribution"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        share = situation.recording.share(_is_large_draw)
        found = Bottleneck(
            "dropout-draws",
            "PyTorch draws dropout's random numbers slowly on the CPU. Draw fewer bits for each.",
            f"drawing the masks takes {share:.0%} of the step",
            share,
        )
        suits = share >= _SMALLEST_SHARE and situation.device == "cpu"
        return [relieving({cls.name: "cheap"}, found, 0.9)] if suits else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        swaps = {
            "torch.nn.functional.dropout": "cheap_dropout",
            "torch.nn.functional.scaled_dot_product_attention": "cheap_attention",
        }
        return replacing_code(kernels, swaps)

    def on_process(self) -> None:
        super().on_process()
        self._places: set[str] = set()

    def rewrites(self) -> Rewrites:
        attention = partial(self._noting, "attention", kernels.cheap_attention)
        return {
            F.dropout: partial(self._noting, "dropout", kernels.cheap_dropout),
            F.scaled_dot_product_attention: attention,
        }

    def is_needed(self) -> bool:
        return not self.context.matching_draws

    def check(self) -> str:
        """The replayed steps ran with the baseline's masks, so these are tested by themselves."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            ones = torch.ones(_CHECKED_VALUES, dtype=torch.float32, device="cpu")
            for p in _CHECKED_RATES:
                _require_dropout(kernels.draw_mask(ones, p), kernels.draw_mask(ones, p), p)
        return "dropout's masks have the right rate and mean, and are independent"

    def read_back(self) -> str:
        if self._places:
            return f"16-bit draws in {' and '.join(sorted(self._places))}"
        if self.context.matching_draws:
            return "the baseline's draws, for checking"
        return self.no_effect("no large tensor met dropout outside a checkpoint")

    def _noting(self, place: str, rewrite: Rewrite, /, *args: Any, **kwargs: Any) -> Any:
        if (found := rewrite(*args, **kwargs)) is not None:
            self._places.add(place)
        return found


def _is_large_draw(operator: Operator) -> bool:
    return operator.name == "bernoulli_" and math.prod(operator.output) >= kernels.FEWEST_VALUES


def _require_dropout(mask: torch.Tensor, next_mask: torch.Tensor, p: float) -> None:
    # Each value has mean 0 and variance 1 if the masks are right, and so has a product of two.
    kept, next_kept = (
        ((each != 0).double() - (1 - p)) / math.sqrt(p * (1 - p)) for each in (mask, next_mask)
    )
    samples = {
        "keep the wrong share of values": kept,
        "change the mean": (mask.double() - 1) / math.sqrt(p / (1 - p)),
        "depend on the call before": kept * next_kept,
    }
    for distance in _CHECKED_DISTANCES:
        samples[f"tie values that are {distance} apart"] = kept[distance:] * kept[:-distance]
    for fault, values in samples.items():
        if not abs(float(values.sum())) <= _MOST_DEVIATIONS * math.sqrt(len(values)):
            raise Rejected(f"dropout's masks {fault}, at p={p}")
