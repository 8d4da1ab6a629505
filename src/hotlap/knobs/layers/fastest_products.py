"""Linear layers whose three matrix products each run in the faster of two libraries.

The job's own first products are the measurements: they go to the libraries in turns, so nothing is
computed twice, and the caches are as cold as they will be later.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from hotlap.knobs.layers.eager_calls import is_eager, is_plain

# Of each library. A lead of oneDNN's must last longer, as a busy machine can fake a short one.
TURNS, MOST_TURNS = 4, 12
# oneDNN must need less than this part of the default's time, or noise would often choose it.
MARGIN = 0.9
# When oneDNN's turns have lost this many seconds, new shapes stay with the default.
MOST_LOST_SECONDS = 1.0
# oneDNN's cache holds 1,024 kernels for all shapes together.
REMEMBERED_ROW_COUNTS = 32


def is_large(rows: int, inner: int, columns: int) -> bool:
    return min(rows, inner, columns) >= 16 and rows * inner * columns >= 2**23


def onednn_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if not weight.t().is_contiguous():  # with gaps, it falls back on a very slow kernel
        weight = weight.contiguous()
    bias = bias if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


@functools.cache
def has_onednn() -> bool:
    """The operator is private, so see that this build has it, and that it is right."""
    x = torch.arange(256, dtype=torch.float32, device="cpu").view(16, 16) % 7
    try:
        with torch.autocast("cpu", enabled=False):
            return all(onednn_linear(x, w, x[0]).equal(x @ w.t() + x[0]) for w in (x, x.t()))
    except (AttributeError, RuntimeError):
        return False


class Contest:
    """Between the libraries, for one product at similar row counts. Times are for one row."""

    def __init__(self) -> None:
        self.turns, self.is_over = 0, False
        # oneDNN builds a kernel for each new row count, so a first call is timed apart.
        self.default = self.first = self.again = math.inf
        self.built: set[int] = set()
        self.recent: dict[int, None] = {}
        self.calls = self.new_calls = 0

    def count(self, rows: int) -> None:
        self.calls += 1
        self.new_calls += rows not in self.recent
        self.recent[rows] = None
        if len(self.recent) > REMEMBERED_ROW_COUNTS:
            del self.recent[next(iter(self.recent))]

    def note(self, in_onednn: bool, rows: int, seconds: float) -> None:
        if not in_onednn:
            self.default = min(self.default, seconds / rows)
        elif rows in self.built:
            self.again = min(self.again, seconds / rows)
        else:
            self.first = min(self.first, seconds / rows)
            self.built.add(rows)
        self.turns += 1
        is_hopeless = self.turns >= 4 and min(self.first, self.again) > 1.5 * self.default
        self.is_over = is_hopeless or self.turns >= 2 * (MOST_TURNS if self.is_won else TURNS)

    @property
    def speedup(self) -> float:
        """Of oneDNN, if new row counts keep coming as often as they did."""
        new = self.new_calls / self.calls
        return self.default / (new * self.first + (1 - new) * min(self.first, self.again))

    @property
    def is_won(self) -> bool:
        return self.turns >= 2 * TURNS and self.speedup * MARGIN > 1


class Products:
    """Its `linear` and `addmm` return None where PyTorch's own are as good."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.lost_seconds, self.turns = clock, 0.0, 0
        # For each kind of layer: forward, the input's gradient and the weight's.
        self.contests: dict[object, tuple[Contest, Contest, Contest]] = {}

    def addmm(self, *args: Any, **options: Any) -> Any:
        if options or len(args) != 3 or not all(map(is_plain, args)):
            return None
        bias, x, weight = args
        return self.linear(x, weight.t(), bias) if x.ndim == weight.ndim == 2 else None

    def linear(self, input: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
        if options or not (is_eager() and self.suits(input, weight, bias)):
            return None
        rows = input.numel() // weight.shape[1]
        layout = weight.shape, weight.stride(), input.is_contiguous(), bias is None
        kind = int(2 * math.log2(rows)), layout, torch.get_num_threads()
        if kind not in self.contests:
            self.contests[kind] = Contest(), Contest(), Contest()
        contests, learns = self.contests[kind], torch.is_grad_enabled()
        wanted = True, learns and input.requires_grad, learns and weight.requires_grad
        needed = [contest for contest, is_wanted in zip(contests, wanted, strict=True) if is_wanted]
        for contest in needed:
            contest.count(rows)
        if not any(contest.is_won or self.is_open(contest) for contest in needed):
            return None
        y = FastestLinear.apply(input.flatten(0, -2), weight, bias, self, contests)
        return y if input.ndim == 2 else y.unflatten(0, input.shape[:-1])

    def suits(self, x: Any, weight: Any, bias: Any) -> bool:
        tensors = (x, weight) if bias is None else (x, weight, bias)
        return (
            all(is_plain(each) and each.dtype == torch.float32 for each in tensors)
            and x.ndim >= weight.ndim == 2
            and x.shape[-1] == weight.shape[1]
            and is_large(math.prod(x.shape[:-1]), *weight.shape)
            and (bias is None or bias.shape == weight.shape[:1])
            and not torch.is_autocast_enabled("cpu")
            # A choice by the clock rounds differently from run to run.
            and not torch.are_deterministic_algorithms_enabled()
            and torch._C._get_mkldnn_enabled()
            and has_onednn()
        )

    def is_open(self, contest: Contest) -> bool:
        return not contest.is_over and (contest.turns > 0 or self.lost_seconds < MOST_LOST_SECONDS)

    def multiply(self, contest: Contest, rows: int, *operands: Any) -> Any:
        """As F.linear does."""
        if not self.is_open(contest):
            return (onednn_linear if contest.is_won else torch._C._nn.linear)(*operands)
        in_onednn = contest.turns % 2 == 1
        start = self.clock()
        result = (onednn_linear if in_onednn else torch._C._nn.linear)(*operands)
        seconds = self.clock() - start
        contest.note(in_onednn, rows, seconds)
        self.turns += 1
        if in_onednn:  # what it gains elsewhere pays for more turns
            self.lost_seconds += seconds - rows * contest.default
        return result


class FastestLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, products: Any, contests: Any) -> Any:
        wanted = ctx.needs_input_grad
        # No more than PyTorch saves, or a later edit in place would be an error.
        ctx.save_for_backward(x if wanted[1] else None, weight if wanted[0] else None)
        ctx.products, ctx.contests, ctx.is_transposed = products, contests, weight.stride(1) != 1
        return products.multiply(contests[0], len(x), x, weight, bias)

    @staticmethod
    def backward(ctx: Any, of_y: Any) -> Any:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        # oneDNN's operator has no derivative, and no rule for a batch of gradients.
        is_batched = torch._C._functorch.is_legacy_batchedtensor(of_y)
        is_usual = is_eager() and is_plain(of_y) and not (torch.is_grad_enabled() or is_batched)

        def multiply(index: int, left: Any, right: Any) -> Any:
            if not is_usual:
                return left.mm(right)
            return ctx.products.multiply(ctx.contests[index], len(of_y), left, right.t())

        of_x = multiply(1, of_y, weight) if wanted[0] else None
        of_weight = None
        if wanted[1]:  # in the weight's own layout, which saves a copy
            is_transposed = ctx.is_transposed
            of_weight = multiply(2, x.t(), of_y).t() if is_transposed else multiply(2, of_y.t(), x)
        return of_x, of_weight, of_y.sum(0) if wanted[2] else None, None, None
