"""Tensor memory over one step, from the profiler's record of every allocation and release."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from hotlap.profiling.capture import Capture
from hotlap.pytorch.tensors import tensors_in
from hotlap.results.profile import Memory
from hotlap.runners.stepper import LOADING, VALIDATION, Stepper

_TIMELINE_POINTS = 400


@dataclass
class _Block:
    size: int
    made: float
    freed: float = math.inf


def memory_profile(capture: Capture, runner: Stepper, process_bytes: int) -> Memory:
    """Of the captured step with the highest peak, since one of them may have a short batch."""
    blocks, ends = (
        _blocks(capture, runner.device),
        [*capture.step_starts[2:], len(capture.times) - 1],
    )
    steps = list(map(range, capture.step_starts[1:], ends))
    usual = [s for s in steps if VALIDATION not in capture.reading.phases[s.start : s.stop]]
    profiles = (_step_memory(capture, runner, blocks, s, process_bytes) for s in usual or steps)
    return max(profiles, key=lambda memory: memory.peak)


def _step_memory(
    capture: Capture, runner: Stepper, blocks: list[_Block], step: range, process_bytes: int
) -> Memory:
    model, device = runner.model, runner.device
    parameters = _held_bytes(itertools.chain(model.parameters(), model.buffers()), device)
    state = [list(optimizer.state.values()) for optimizer in runner.optimizers]
    optimizer_state = _held_bytes(tensors_in(state), device)
    start, end = capture.times[step.start], capture.times[step.stop]
    blocks = [block for block in blocks if block.freed > start and block.made <= end]

    changes = [(max(block.made, start), block.size) for block in blocks]
    changes += [(block.freed, -block.size) for block in blocks if block.freed <= end]
    changes.sort(key=lambda change: (change[0], -change[1]))
    levels = [0, *itertools.accumulate(size for _, size in changes)]
    moments = [start, *(moment for moment, _ in changes)]
    peak_at = moments[levels.index(max(levels))]
    kinds: Counter[str] = Counter()
    for block in blocks:
        if block.made <= peak_at <= block.freed:
            kinds[_kind(block, capture, runner.mode == "train")] += block.size

    held = parameters + optimizer_state
    highest: dict[int, tuple[int, float]] = {}  # within each slice of the step
    for moment, level in zip(moments, levels, strict=True):
        part = int((moment - start) / (end - start) * _TIMELINE_POINTS)
        highest[part] = max(highest.get(part, (0, moment)), (held + level, moment))
    phases = itertools.groupby(step, key=lambda position: capture.reading.phases[position])
    return Memory(
        parameters=parameters,
        gradients=kinds["gradients"],
        optimizer_state=optimizer_state,
        activations=kinds["activations"],
        temporaries=kinds["temporaries"],
        process_bytes=process_bytes,
        timeline=[((moment - start) / 1e6, level) for level, moment in highest.values()],
        phase_starts=[
            ((capture.times[next(positions)] - start) / 1e6, phase)
            for phase, positions in phases
            if phase != "profiler"
        ],
    )


def _blocks(capture: Capture, device: torch.device) -> list[_Block]:
    blocks, live = [], {}
    for event in capture.events:
        details = event.get("args", {})
        if event["name"] != "[memory]" or (details["Device Type"] == 0) != (device.type == "cpu"):
            continue
        if details["Bytes"] > 0:
            live[details["Addr"]] = _Block(details["Bytes"], event["ts"])
            blocks.append(live[details["Addr"]])
        elif details["Addr"] in live:  # else it was allocated before the capture
            live.pop(details["Addr"]).freed = event["ts"]
    return blocks


def _kind(block: _Block, capture: Capture, training: bool) -> str:
    """A block's kind follows from when it was made and how long it lived."""
    born, died = capture.position_at(block.made), capture.position_at(block.freed)
    made_in, freed_in = capture.reading.phases[born], capture.reading.phases[died]
    if made_in == "backward":
        return "temporaries" if freed_in == "backward" else "gradients"
    if made_in in ("data", LOADING, "transfer"):
        return "temporaries" if freed_in == made_in and died == born else "activations"
    outlived = freed_in != "forward" if training else died > born
    return "activations" if made_in == "forward" and outlived else "temporaries"


def _held_bytes(tensors: Iterable[torch.Tensor], device: torch.device) -> int:
    here = (t for t in tensors if t.device.type == device.type and t.layout == torch.strided)
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in here}.values()
    )
