"""An executor with a fake clock, whose true step times are known."""

import math
import random
from types import SimpleNamespace

from hotlap.knobs import registry
from hotlap.processes.workers import OutOfTime
from hotlap.runners.stepper import Steps
from hotlap.trials.entry import Entry, Stopped


def gaussian_noise(rng, spread=0.08):
    while True:
        yield math.exp(rng.gauss(0, spread))


class FakeBench:
    """`step_seconds_of(recipe)` is the truth. Each process gets a random offset on top of it."""

    tolerance = 0.01
    evaluation = landmarks = None
    checks_accuracy = False

    def __init__(self, step_seconds_of, seed, noise=None, offset=0.02, situation=None, room=99):
        self.rng = random.Random(seed)
        self.truth, self.offset, self.room = step_seconds_of, offset, room
        self.noise = noise or gaussian_noise(self.rng)
        self.clock, self.deadline = 0.0, math.inf
        self.offsets, self.opened, self.most_open = {}, [], 0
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
        seconds = 30.0 if "compile" in entry.recipe and not entry.check else 0.5
        self.spend(seconds)
        self.truth(entry.recipe)  # may raise Stopped
        entry.check = "checked"
        entry.opening_seconds.append(seconds)
        self.offsets[entry] = math.exp(self.rng.gauss(0, self.offset))
        self.opened.append(entry.recipe)
        self.most_open = max(self.most_open, len(self.offsets))

    def run_block(self, entry):
        seconds = self.truth(entry.recipe) * self.offsets[entry] * next(self.noise)
        self.spend(seconds)
        return Steps(seconds, 1, 0.0, [seconds])

    def inspect(self, entry):
        pass

    def judge(self, entry):
        pass

    def close(self, entry):
        self.offsets.pop(entry, None)
