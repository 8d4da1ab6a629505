"""The faster of PyTorch's two libraries for each large matrix product on the CPU."""

import statistics

import torch
from torch.nn import functional as F

from hotlap.knobs.base import NO_EFFECT, Code
from hotlap.knobs.layers import fastest_products
from hotlap.knobs.layers.eager_rewrite import EagerRewrite, replacing_code
from hotlap.knobs.layers.fastest_products import TURNS, Contest, Products, has_onednn, is_large
from hotlap.knobs.layers.rewriting import Rewrites
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.recording import Operator
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.report.text import plural

_SMALLEST_SPEEDUP = 1.2
# After so many calls with nothing won and nothing timed, only one in so many is looked at.
_QUIET_CALLS, _LOOKING_PERIOD = 8, 31


class Matmul(EagerRewrite):
    name = "matmul"
    summary = "Time the default BLAS against oneDNN, and run each large product in the faster"
    choices = ("off", "fastest")
    why_no_opportunity = "it is for large fp32 products on a CPU where oneDNN beats the default"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        speedups = situation.recording.operators.onednn_speedups.values()
        if situation.device != "cpu" or max(speedups, default=1.0) < _SMALLEST_SPEEDUP:
            return []
        share = situation.recording.share(_is_large_product)
        found = Bottleneck(
            "slower-blas",
            "On this processor, oneDNN multiplies matrices faster than PyTorch's default library.",
            f"large products take {share:.0%} of the step; "
            f"a heavy one ran at {max(speedups):.1f}× the speed in oneDNN",
            share,
        )
        saved = statistics.fmean(1 - 1 / max(each, 1.0) for each in speedups)
        return [relieving({cls.name: "fastest"}, found, saved)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        swaps = {"torch.nn.functional.linear": "products.linear", "torch.addmm": "products.addmm"}
        return replacing_code(fastest_products, swaps, "products = Products()")

    def on_process(self) -> None:
        super().on_process()
        self.products = Products()
        self._calls = self._last_busy_call = self._turns = 0

    def rewrites(self) -> Rewrites:
        return {F.linear: self.products.linear, torch.addmm: self.products.addmm}

    def is_needed(self) -> bool:
        self._calls += 1
        if self.products.turns > self._turns or any(each.is_won for each in self._contests()):
            self._last_busy_call, self._turns = self._calls, self.products.turns
        quiet = self._calls - self._last_busy_call
        return quiet <= _QUIET_CALLS or quiet % _LOOKING_PERIOD == 0

    def read_back(self) -> str:
        timed = self._contests()
        if won := [contest.speedup for contest in timed if contest.is_won]:
            speed = f"at {statistics.median(won):.1f}× the speed"
            return f"{len(won)} of {len(timed)} kinds of product run in oneDNN, {speed}"
        if self._calls < 2 * TURNS and not all(contest.is_over for contest in timed):
            return f"still timing {plural(len(timed), 'kind')} of product"
        if timed:
            return f"{NO_EFFECT}oneDNN was no faster for {plural(len(timed), 'kind')} of product"
        if not has_onednn():
            return self.no_effect("this build of PyTorch has no linear layer from oneDNN")
        return self.no_effect("no large fp32 product ran in a linear layer")

    def _contests(self) -> list[Contest]:
        layers = list(self.products.contests.values())  # another thread may add to them
        return [contest for layer in layers for contest in layer if contest.turns]


def _is_large_product(operator: Operator) -> bool:
    return bool((sizes := operator.matrix_sizes) and is_large(*sizes))
