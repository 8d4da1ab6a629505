"""An executor with a fake clock, whose true step times are known."""

import math
import random
from types import SimpleNamespace
from typing import ClassVar

from hotlap.knobs import registry
from hotlap.knobs.recording import Operator, OperatorTimes, Recording
from hotlap.processes.workers import OutOfTime
from hotlap.results.profile import Phases, Step
from hotlap.runners.stepper import Steps
from hotlap.trials.entry import Entry, Stopped


def recording(convolutions=0.6, others=0.25, calls=0.03, tiny=0.1, faults=0.1, half=2.5, **phases):
    """Of a step of 1 s. The operators' figures are in proportion to each other."""
    phases = Phases(**phases or {"data": 0.01, "forward": 0.3, "backward": 0.54, "optimizer": 0.15})
    maps, weight = (8, 4, 32, 32), (4, 4, 3, 3)
    seconds = {
        Operator("convolution", (maps, weight), maps, is_product=True): convolutions,
        Operator("convolution", ((8, 4, 2, 2), weight), (8, 4, 2, 2), is_product=True): tiny,
        Operator("relu", (maps,), maps): others,
    }
    step = Step(
        seconds=1, samples=8, count=9, noise=0.02, page_faults=1e5 * faults, kernel_seconds=faults
    )
    return Recording(step, phases, OperatorTimes(seconds, 100, calls / 100, {"bf16": half}))


def gaussian_noise(rng, spread=0.08):
    while True:
        yield math.exp(rng.gauss(0, spread))


class FakeBench:
    """`step_seconds_of(recipe)` is the truth. Each process gets a random offset on top of it."""

    # Seconds that a setting takes to start: the first time, and with its cache filled.
    preparing: ClassVar = {"compile": (30.0, 5.0)}
    tolerance = 0.01
    evaluation = landmarks = recorded = None
    checks_accuracy, scorings = False, 0

    def __init__(self, step_seconds_of, seed, noise=None, offset=0.02, situation=None, room=99):
        self.rng = random.Random(seed)
        self.truth, self.offset, self.room = step_seconds_of, offset, room
        self.noise = noise or gaussian_noise(self.rng)
        self.clock, self.deadline = 0.0, math.inf
        self.offsets, self.opened, self.most_open = {}, [], 0
        self.prepared = []
        self.baseline = Entry("baseline", {})
        self.description = SimpleNamespace(situation=situation)
        self.step_seconds = step_seconds_of({})

    def now(self):
        return self.clock

    def spend(self, seconds):
        self.clock += seconds
        if self.clock > self.deadline:
            self.clock = max(self.deadline, self.clock - seconds)
            raise OutOfTime

    def risks(self, entry):
        return registry.risks(entry.recipe, {}, "train")

    def has_room(self):
        return True

    def is_open(self, entry):
        return entry in self.offsets

    def open(self, entry):
        if len(self.offsets) >= self.room:
            raise Stopped("failed", "out of memory", out_of_memory=True)
        is_cached = entry.recipe in self.prepared
        startup = sum(self.preparing.get(name, (0, 0))[is_cached] for name in entry.recipe)
        self.spend(0.3 + startup)
        step = self.truth(entry.recipe)  # may raise Stopped
        steps = 2 if entry.check or entry is self.baseline else 5
        self.spend(steps * step)
        seconds = 0.3 + startup + steps * step
        self.prepared.append(dict(entry.recipe))
        entry.first_steps.append((startup + steps * step, steps))
        entry.check = "checked"
        entry.opening_seconds.append(seconds)
        self.offsets[entry] = math.exp(self.rng.gauss(0, self.offset))
        self.opened.append(dict(entry.recipe))
        self.most_open = max(self.most_open, len(self.offsets))

    def run_block(self, entry):
        seconds = self.truth(entry.recipe) * self.offsets[entry] * next(self.noise)
        self.spend(seconds)
        return Steps(seconds, 1, each=[seconds])

    def inspect(self, entry):
        pass

    def verify(self, entry):
        pass

    def judge(self, entry):
        pass

    def first_check_seconds(self):
        return 0.0

    def judging_seconds(self, entry):
        return 0.0

    def validation_timing_seconds(self):
        return 0.0

    def time_validation(self, entries):
        pass

    def score_baseline(self):
        pass

    def close(self, entry):
        self.offsets.pop(entry, None)
