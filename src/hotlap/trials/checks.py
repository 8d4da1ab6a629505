"""Whether a variant still computes what the baseline does. Each check raises Rejected if not."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

import torch

from hotlap.data.batches import count_samples
from hotlap.errors import Rejected
from hotlap.knobs import registry
from hotlap.knobs.base import Role
from hotlap.pytorch.closeness import (
    LOOSE_OUTPUT_BOUND,
    OUTPUT_BOUND,
    distance,
    least_exact_bound,
    output_error,
    percent,
    pooled,
    size,
    worst_gap,
)
from hotlap.pytorch.tensors import holds_any
from hotlap.recipe import Value
from hotlap.report.text import plural
from hotlap.runners.runner import Runner
from hotlap.trials.layout_rounding import layout_rounding
from hotlap.trials.observation import Named, Observed, observe, set_weights, weights_of
from hotlap.trials.reference import (
    CHECKED_BATCHES,
    OnStep,
    Recorded,
    Reference,
    Rounding,
    kept_weights,
)
from hotlap.trials.sketches import Keep, whole
from hotlap.unread.idle import SKIPPED

# An exact knob may be this many times as far from the baseline as that is from float64.
_ROUNDING_MARGIN = 20
# And this many times as far as channels_last moves PyTorch's norms, on that very batch.
_LAYOUT_MARGIN = 2
_WITHOUT_FLOAT64 = 1e-3
# A single ReLU that rounds to the other side of zero moves a gradient by about a percent.
_GRADIENT_FLOOR = 0.02
_UPDATE_ERROR = 1e-3

# A larger output shows each channel's scale in one batch.
_MOST_POOLED_VALUES = 2**20

_LOOSEST_OUTPUT_BOUND = 0.75
_BF16_OVER_FP32 = 2**16
_LOSS_BOUND = 0.05
_MOST_SKIPPED_UPDATES = 24


def check_exact(
    runner: Runner, reference: Reference, on_step: OnStep, recipe: Mapping[str, Value]
) -> str:
    """Outputs, and in training gradients and the update, each time from identical weights."""
    summary = _check_batches(runner, reference, on_step, recipe)
    if any(knob.fills_cache and knob.role is Role.KERNELS for knob in registry.switched_on(recipe)):
        reference.restore(runner)  # only now is there anything in the model's cache
        summary = (
            f"{_check_batches(runner, reference, lambda *_: None, recipe)}, also when repeated"
        )
    return summary


def _check_batches(
    runner: Runner, reference: Reference, on_step: OnStep, recipe: Mapping[str, Value]
) -> str:
    worst, strays = 0.0, []
    before, keep = reference.start().weights, reference.keep
    counts = {name: weight.numel() for name, weight in runner.model.named_parameters()}
    for index in range(CHECKED_BATCHES):
        expected = reference.step(index)
        # With the same gradients, an update that differs is the optimizer's doing. With its own,
        # Adam would turn rounding noise around zero into whole steps.
        seen = observe(runner, expected.batch, index, reference.whole_gradients(index), keep=keep)
        on_step(seen.seconds, count_samples(expected.batch))
        expected.seen = _without_skipped(expected.seen, runner)
        allowed = exact_bound(reference, expected.seen.outputs)
        excess, message = _worst_gradient(seen, expected.seen, counts, reference.rounding)
        if excess > 1 or output_error(seen.outputs, expected.seen.outputs) > allowed:
            weights = before if keep is whole or not index else weights_of(runner.model)
            layout = layout_rounding(runner, weights, expected.batch, index, recipe, keep)
            allowed += _LAYOUT_MARGIN * layout.outputs
            excess, message = _worst_gradient(
                seen, expected.seen, counts, reference.rounding, layout
            )
        worst = max(worst, require_outputs(seen.outputs, expected.seen.outputs, allowed, index))
        if runner.mode == "train":
            strays += [message] if excess > 1 else []
            if len(strays) > 1 or excess > 10:
                raise Rejected(strays[-1])
            if keep is not whole and not index:
                before = kept_weights(runner.model, before, keep)
            _require_update(runner, before, expected, allowed, keep)
            before = expected.weights_after
            # A sketch fits no weight, so that one goes on from the update that has just passed.
            set_weights(runner.model, before)
    if not (expected.seen.gradients if runner.mode == "train" else expected.seen.outputs):
        return "nothing was compared: the output holds no tensor"
    what = "outputs, gradients and updates" if runner.mode == "train" else "outputs"
    return f"{what} match on {CHECKED_BATCHES} batches (output error {worst:.1e})"


def check_approximate(
    runner: Runner, reference: Reference, on_step: OnStep, tolerance: float, has_metric: bool
) -> str:
    first = reference.step(0).seen
    if not (first.gradients if runner.mode == "train" else first.outputs):
        raise Rejected("the output holds no tensor, so its error can't be measured")
    if runner.mode == "train":
        return _check_short_run(runner, reference, on_step, max(_LOSS_BOUND, tolerance))
    bound = max(LOOSE_OUTPUT_BOUND if has_metric else OUTPUT_BOUND, tolerance)
    ours, theirs = [], []
    for index in range(CHECKED_BATCHES):
        expected = reference.step(index)
        seen = observe(runner, expected.batch, index)
        on_step(seen.seconds, count_samples(expected.batch))
        ours.append(seen.outputs)
        theirs.append(expected.seen.outputs)
    worst = max(require_outputs(ours[i], theirs[i], bound, i) for i in range(CHECKED_BATCHES))
    if (together := pooled(theirs)) and sum(t.numel() for t in together) <= _MOST_POOLED_VALUES:
        where = f"the first {CHECKED_BATCHES} batches"
        worst = max(worst, _require_outputs(pooled(ours) or [], together, where, bound))
    return f"output error {worst:.2%} (bound {bound:.0%})"


def check_changed(runner: Runner, reference: Reference, on_step: OnStep) -> str:
    """Another model can't be held to the baseline's outputs, only to giving numbers at all."""
    for index in range(CHECKED_BATCHES):
        batch = reference.step(index).batch
        seen = observe(runner, batch, index, gradients=False)
        on_step(seen.seconds, count_samples(batch))
        if reference.finite and any(output.isnan().any() for output in seen.outputs):
            raise Rejected(f"some outputs are NaN on batch {index + 1}")
    return "a changed model, so its outputs were not compared"


def exact_bound(reference: Reference, outputs: list[torch.Tensor]) -> float:
    rounding = reference.rounding
    measured = _ROUNDING_MARGIN * rounding.outputs if rounding else _WITHOUT_FLOAT64
    return max(measured, least_exact_bound(outputs))


def require_outputs(
    ours: list[torch.Tensor], expected: list[torch.Tensor], allowed: float, index: int
) -> float:
    return _require_outputs(ours, expected, f"batch {index + 1}", allowed)


def _require_outputs(
    ours: list[torch.Tensor], expected: list[torch.Tensor], where: str, allowed: float
) -> float:
    gap = worst_gap(ours, expected)
    if gap.error > allowed:
        raise Rejected(f"on {where}, {gap.described(allowed)}")
    return gap.error


def _without_skipped(seen: Observed, runner: Runner) -> Observed:
    """A gradient may be missing only if it was skipped on purpose, and no update needs it."""
    excused = {
        name
        for name, weight in runner.model.named_parameters()
        if weight in SKIPPED and runner.optimizer and not holds_any(runner.optimizer, [weight])
    }
    return replace(seen, gradients={n: g for n, g in seen.gradients.items() if n not in excused})


def _worst_gradient(
    seen: Observed,
    baseline: Observed,
    counts: Mapping[str, int],
    rounding: Rounding | None,
    layout: Rounding | None = None,
) -> tuple[float, str]:
    """The largest error as a multiple of what is allowed, and its description."""
    ours, expected = seen.gradients, baseline.gradients
    by_rounding, by_layout = (each.gradients if each else {} for each in (rounding, layout))
    sizes = {name: size(gradient) for name, gradient in expected.items()}
    counts = {name: counts.get(name, gradient.numel()) for name, gradient in expected.items()}
    typical = math.sqrt(sum(value**2 for value in sizes.values()) / max(sum(counts.values()), 1))
    worst = (0.0, "")
    for name, gradient in expected.items():
        if not gradient.isfinite().all():  # an update that the GradScaler skipped
            continue
        gap = distance(ours.get(name, torch.zeros_like(gradient)), gradient)
        # The last term is for gradients that are truly zero, such as a bias's before batch norm.
        allowed = (
            _ROUNDING_MARGIN / 2 * by_rounding.get(name, 0.0)
            + _LAYOUT_MARGIN * by_layout.get(name, 0.0)
            + _GRADIENT_FLOOR * sizes[name]
            + 1e-3 * typical * math.sqrt(counts[name])
        )
        share = percent(gap / max(sizes[name], 1e-30))
        worst = max(worst, (gap / max(allowed, 1e-30), f"the gradient of {name} is off by {share}"))
    return worst


def _require_update(
    runner: Runner, before: Named, expected: Recorded, allowed: float, keep: Keep
) -> None:
    if runner.needs_closure:  # it takes many inner steps, on gradients of its own
        return
    parameters = dict(runner.model.named_parameters())
    for name, ours in weights_of(runner.model).items():
        after = expected.weights_after.get(name)
        if after is None:
            continue
        gap = distance(keep(ours) if name in parameters else ours, after)
        if name in parameters:
            change = distance(after, before[name])
            bound = _UPDATE_ERROR * change + 4 * torch.finfo(ours.dtype).eps * size(after)
            if gap > bound:
                share = percent(gap / max(change, 1e-30))
                raise Rejected(f"the update of {name} is off by {share}")
        elif gap > 10 * allowed * max(size(after), 1e-3):
            share = percent(gap / max(size(after), 1e-30))
            raise Rejected(f"after a step, the buffer {name} is off by {share}")


def _check_short_run(runner: Runner, reference: Reference, on_step: OnStep, bound: float) -> str:
    ours, theirs, error = [], [], 0.0
    for index in range(reference.steps):
        expected = reference.step(index)
        seen = _observe_update(runner, expected, index, on_step, reference.keep)
        if index == 0:
            # A deep untrained network magnifies any rounding, and the baseline shows by how much.
            magnified = reference.rounding.outputs * _BF16_OVER_FP32 if reference.rounding else 0.0
            loose = max(LOOSE_OUTPUT_BOUND, bound, min(magnified, _LOOSEST_OUTPUT_BOUND))
            error = require_outputs(seen.outputs, expected.seen.outputs, loose, index)
            _require_gradient_size(
                *(_without_skipped(s, runner).gradients for s in (seen, expected.seen))
            )
        if math.isfinite(expected.seen.loss or 0.0):
            if not math.isfinite(seen.loss or 0.0):
                raise Rejected(f"the loss is {seen.loss} at step {index + 1}")
            ours.append(seen.loss or 0.0)
            theirs.append(expected.seen.loss or 0.0)
    if not theirs:
        raise Rejected("the baseline's own loss isn't finite, so there is nothing to track")
    drift = abs(fmean(ours) - fmean(theirs)) / max(fmean(map(abs, theirs)), 1e-12)
    summary = f"mean loss over {plural(len(ours), 'step')} is {drift:.2%} from the baseline's"
    if drift > bound:
        raise Rejected(f"{summary} (allowed: {bound:.0%})")
    return f"{summary} (bound {bound:.0%}); output error {error:.2%}"


def _observe_update(
    runner: Runner, expected: Recorded, index: int, on_step: OnStep, keep: Keep
) -> Observed:
    """Repeats the batch while a GradScaler is skipping updates to find its scale."""
    for _ in range(_MOST_SKIPPED_UPDATES):
        scale = runner.context.scaler.get_scale()
        seen = observe(runner, expected.batch, index, gradients=index == 0, keep=keep)
        on_step(seen.seconds, count_samples(expected.batch))
        if runner.context.scaler.get_scale() >= scale or not math.isfinite(seen.loss or 0.0):
            return seen
    raise Rejected("the gradients overflow fp16 at every loss scale")


def _require_gradient_size(ours: Named, expected: Named) -> None:
    """Directions can't be compared: in a deep untrained network any rounding changes them."""
    if not all(gradient.isfinite().all() for gradient in expected.values()):
        return
    if not all(gradient.isfinite().all() for gradient in ours.values()):
        raise Rejected("some gradients are NaN or infinite")
    found, wanted = (math.hypot(*map(size, named.values())) for named in (ours, expected))
    if wanted and not 0.5 <= found / wanted <= 2:
        raise Rejected(f"the gradients are {found / wanted:.2g} times the size of the baseline's")
