"""What the baseline computes on a few batches, stored for the variants to be checked against."""

import copy
import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.utils import serialization

from hotlap.pytorch.closeness import distance, output_error
from hotlap.pytorch.tensors import map_tensors, snapshot, tensors_in
from hotlap.runners.runner import Runner
from hotlap.scripts.replay import record_step, replaying
from hotlap.scripts.scoring import ScoredCall
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.trials.observation import (
    Named,
    Observed,
    observe,
    observe_gradients_once,
    set_weights,
    twin_of,
    weights_of,
)
from hotlap.trials.sketches import Keep, is_large, sketch, whole
from hotlap.trials.texts import RecordedGeneration

CHECKED_BATCHES = 3
SHORT_RUN_STEPS = 12
SHORT_RUN_SECONDS = 6.0
_MOST_RECORDED_BYTES = 2**30

# Told the seconds and samples of each step that is run.
OnStep = Callable[[float, int], None]


@dataclass
class Recorded:
    batch: Any
    seen: Observed
    weights_after: Named = field(default_factory=dict)


@dataclass
class Rounding:
    """How far the baseline is from the same step in float64."""

    outputs: float  # relative
    gradients: dict[str, float]  # absolute, for each parameter

    @classmethod
    def between(cls, seen: Observed, expected: Observed) -> "Rounding":
        shared = seen.gradients.keys() & expected.gradients.keys()
        gaps = {name: distance(seen.gradients[name], expected.gradients[name]) for name in shared}
        finite = {name: gap for name, gap in gaps.items() if math.isfinite(gap)}
        return cls(output_error(seen.outputs, expected.outputs), finite)


@dataclass
class Start:
    weights: Named
    optimizer_state: dict[str, Any] | None

    def restore(self, runner: Runner) -> None:
        set_weights(runner.model, self.weights)
        if runner.optimizer and self.optimizer_state:
            runner.optimizer.load_state_dict(copy.deepcopy(self.optimizer_state))


@dataclass(frozen=True)
class Reference:
    """A handle on the stored steps, small enough to pass between processes."""

    folder: Path
    steps: int
    draws_random: bool
    finite: bool
    rounding: Rounding | None
    # How many steps a script takes before it has shown all the models that these steps call.
    script_steps: int = 0
    generates: bool = False
    # What the steps hold of their gradients, and of the parameters that they leave.
    keep: Keep = whole

    def start(self) -> Start:
        start: Start = _read(self.folder / "start.pt", "cpu")
        return start

    def whole_gradients(self, index: int) -> Named:
        if self.keep is whole:
            return self.step(index).seen.gradients
        file = self.folder / f"gradients-{index}.pt"
        return _read(file, "cpu") if file.exists() else {}

    def step(self, index: int) -> Recorded:
        recorded: Recorded = _read(self.folder / f"step-{index}.pt")
        return recorded

    def keep_scored_calls(self, calls: list[ScoredCall]) -> None:
        _write(calls, self.folder / "scored-calls.pt")

    def scored_calls(self) -> list[ScoredCall]:
        calls: list[ScoredCall] = _read(self.folder / "scored-calls.pt")
        return calls

    def keep_generations(self, generations: list[RecordedGeneration]) -> None:
        _write(generations, self.folder / "generations.pt")

    def generations(self) -> list[RecordedGeneration]:
        generations: list[RecordedGeneration] = _read(self.folder / "generations.pt")
        return generations

    def restore(self, runner: Runner) -> None:
        """Put the runner where the baseline began."""
        self.start().restore(runner)


def record(
    runner: Runner,
    folder: Path,
    short_run: bool,
    float64: bool,
    on_step: OnStep,
    most_steps: int = SHORT_RUN_STEPS,
) -> Reference:
    """Run the baseline's first steps. `short_run` adds the steps that a loss is tracked over."""
    folder.mkdir(exist_ok=True)
    training = runner.mode == "train"
    _write(_start_of(runner), folder / "start.pt")
    # An optimizer that takes a closure makes its own gradients, so only its weights can be set.
    keep = sketch if training and is_large(runner.model) and not runner.needs_closure else whole
    random, finite, rounding, steps = False, True, None, 0
    most, spent = most_steps if training and short_run else CHECKED_BATCHES, 0.0
    while steps < CHECKED_BATCHES or (steps < most and spent < SHORT_RUN_SECONDS):
        in_full = steps < CHECKED_BATCHES
        asked = time.perf_counter()
        batch = runner.next_batch()
        waited = time.perf_counter() - asked
        batch = snapshot(batch)
        # First, so that the copy is gone before the optimizer makes its state.
        exact = _in_float64(runner, batch, folder, keep) if float64 and not steps else None
        store = partial(_write, path=folder / f"gradients-{steps}.pt")
        seen = observe(runner, batch, steps, None, in_full, keep, store if keep is sketch else None)
        on_step(waited + seen.seconds, runner.count_samples(batch))
        spent += seen.seconds if steps else 0.0  # the first may compile
        if exact:
            rounding = _rounding(exact, seen)
        random |= seen.drew_random
        finite &= math.isfinite(seen.loss or 0) and not any(t.isnan().any() for t in seen.outputs)
        recorded = Recorded(batch, seen if in_full else Observed(loss=seen.loss))
        if training and in_full:
            recorded.weights_after = kept_weights(runner.model, weights_of(runner.model), keep)
        _write(recorded, folder / f"step-{steps}.pt")
        steps += 1
    return Reference(folder, steps, random, finite, rounding, keep=keep)


def kept_weights(model: nn.Module, weights: Named, keep: Keep) -> Named:
    """Buffers are always whole."""
    parameters = dict(model.named_parameters())
    return {name: (keep if name in parameters else whole)(each) for name, each in weights.items()}


def record_script(
    script: ScriptRunner,
    folder: Path,
    short_run: bool,
    float64: bool,
    advance: Callable[[], object],
) -> Reference:
    """Record what the script gives its models, and then replay that from the same weights."""
    first = record_step(script, advance)
    folder.mkdir(exist_ok=True)
    early = folder / "early.pt"

    def keep_weights() -> None:
        _write(_start_of(replaying(script, [], folder.parent)).weights, early)

    keep_weights()
    found = len(script.finder.roots), len(script.optimizers)
    steps, script_steps, began = [first], 1, time.monotonic()
    most = SHORT_RUN_STEPS if script.mode == "train" and short_run else CHECKED_BATCHES
    while len(steps) < CHECKED_BATCHES or (
        len(steps) < most and time.monotonic() - began < SHORT_RUN_SECONDS
    ):
        if sum(tensor.nbytes for tensor in tensors_in(steps)) > _MOST_RECORDED_BYTES:
            break
        steps.append(record_step(script, advance))
        if found != (found := (len(script.finder.roots), len(script.optimizers))):
            keep_weights()
            script_steps = len(steps)
    runner = replaying(script, steps, folder.parent)
    # The optimizer stays as it is now, since a warm-up may have begun at a rate of zero.
    replace(_start_of(runner), weights=_read(early, "cpu")).restore(runner)
    early.unlink()
    reference = record(runner, folder, short_run, float64, lambda *_: None, len(steps))
    reference.restore(runner)
    return replace(reference, script_steps=script_steps)


def _start_of(runner: Runner) -> Start:
    """It shares the runner's tensors."""
    state = runner.optimizer.state_dict() if runner.optimizer else None
    weights, types = weights_of(runner.model), dict[int, torch.dtype]()
    for name, each in weights.items():  # torch.save refuses one memory that is seen as two types
        is_plain = type(each) is torch.Tensor and each.layout is torch.strided
        if (
            is_plain
            and types.setdefault(each.untyped_storage().data_ptr(), each.dtype) != each.dtype
        ):
            weights[name] = each.clone()
    return Start(weights, state)


def _in_float64(runner: Runner, batch: Any, scratch: Path, keep: Keep) -> Observed | None:
    runner.model.zero_grad()
    try:
        twin = twin_of(runner, scratch, float64=True)
        exact = observe_gradients_once(twin, map_tensors(_to_float64, batch), keep)
    except Exception:  # not every model or device runs in float64
        return None
    if is_large(runner.model):
        del twin
        gc.collect()  # a runner refers to itself
    return exact


def _rounding(exact: Observed, seen: Observed) -> Rounding | None:
    found = Rounding.between(seen, exact)
    # Some random draws depend on the dtype, and then the difference isn't rounding.
    if not math.isfinite(found.outputs) or (seen.drew_random and found.outputs > 0.02):
        return None
    return found


def _to_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _write(content: object, path: Path) -> None:
    with serialization.config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
        torch.save(content, path, pickle_module=cloudpickle)


def _read(path: Path, device: str | None = None) -> Any:
    # The baseline's worker wrote this, in a folder that only this user can write to.
    return torch.load(path, device, weights_only=False, mmap=True)
