"""Timing plain loops in turns, each in a process of its own. None of hotlap's code does it."""

import json
import math
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

BLOCK_SECONDS, WAKING_SECONDS = 0.08, 0.01
FEWEST_ROUNDS, MOST_ROUNDS, PATIENCE_SECONDS = 5, 25, 35


def wait_for_turn():
    """In a loop's process: go on only when the loops before it are ready."""
    sys.stdin.readline()


def serve(step, **facts):
    """In a loop's process: say `facts` once it is warm, then time a block for each line read."""
    for _ in range(2):
        step()
    print(f"ready {json.dumps(facts)}", flush=True)
    for line in filter(str.strip, sys.stdin):
        untimed, timed = map(int, line.split())
        for _ in range(untimed):
            step()
        start = time.perf_counter()
        for _ in range(timed):
            step()
        print(f"seconds {(time.perf_counter() - start) / timed}", flush=True)


class Loop:
    """Suspended between its blocks, so that it can't spin or prefetch."""

    def __init__(self, command, environment):
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            process_group=0,
        )
        self.facts = self._guess = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def wait_until_ready(self):
        if self.facts is None:
            print(file=self._process.stdin, flush=True)
            self.facts = self._answer("ready")

    def block(self):
        """Seconds a step."""
        guess = self._guess or math.inf
        os.killpg(self._process.pid, signal.SIGCONT)
        counts = int(WAKING_SECONDS / guess), max(1, round(BLOCK_SECONDS / guess))
        print(*counts, file=self._process.stdin, flush=True)
        self._guess = self._answer("seconds")
        return self._guess

    def _answer(self, word):
        for line in self._process.stdout:  # a library may print too
            if line.startswith(f"{word} "):
                os.killpg(self._process.pid, signal.SIGSTOP)
                return json.loads(line.removeprefix(word))
        raise RuntimeError(f"{self._process.args} ended")


def take_turns(loops):
    """For each loop by name: its facts, and its seconds a step in each round."""
    for loop in loops.values():
        loop.wait_until_ready()
    for loop in loops.values():
        if loop.block() < BLOCK_SECONDS / 10:  # one cold step says little about a fast loop
            loop.block()
    times, began = {name: [] for name in loops}, time.monotonic()
    for done in range(MOST_ROUNDS):
        if done >= FEWEST_ROUNDS and time.monotonic() - began > PATIENCE_SECONDS:
            break
        for name in random.sample(list(loops), len(loops)):
            times[name].append(loops[name].block())
    return {name: {**loop.facts, "seconds": times[name]} for name, loop in loops.items()}
