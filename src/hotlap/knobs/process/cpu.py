"""Knobs on the process: threads and the allocator."""

import torch

from hotlap.knobs.base import NO_EFFECT, Code, Knob
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.machine import limits, memory
from hotlap.recipe import Value
from hotlap.report import text
from hotlap.report.text import plural

_FEWEST_FAULTS = 1000


class Threads(Knob):
    name = "threads"
    summary = "Threads that one operator may use"
    choices = ()
    order = 10

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        if situation.device != "cpu":
            return []
        cores, threads = situation.cores, situation.threads
        loading = situation.workers if situation.recording.phase_share("data") > 0.1 else 0
        fitting = max(1, min(threads, cores - loading))
        crowded = Bottleneck(
            "oversubscribed",
            "More threads and workers want to run than there are cores, so they wait on "
            "each other.",
            f"{plural(threads, 'thread')} and {plural(situation.workers, 'worker')} "
            f"on {plural(cores, 'usable core')}",
            max(0.0, 1 - cores / (threads + loading)),
        )
        counts = {fitting, cores, cores // 2, cores // 4, cores - situation.workers, 1}
        return [
            relieving({cls.name: count}, crowded, 0.5 if count == fitting else 0.0)
            for count in sorted(counts - {threads}, reverse=True)
            if count >= 1
        ]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(process=(f"torch.set_num_threads({value})",))

    def on_process(self) -> None:
        self._before = torch.get_num_threads()
        self.context.threads = self.value
        if self.value != self._before:
            torch.set_num_threads(self.value)

    def read_back(self) -> str:
        threads, cores = torch.get_num_threads(), limits.usable_cores()
        if threads == self._before:
            return f"{NO_EFFECT}PyTorch was already using {threads}"
        crowded = f", on only {plural(cores, 'core')}" if threads > cores else ""
        return f"{threads} instead of {self._before}{crowded}"


class Allocator(Knob):
    name = "allocator"
    summary = "Keep freed memory, instead of faulting it in again at every step"
    order = 10

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if memory.has_glibc() else "allocator needs Linux with glibc"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        if situation.device != "cpu":
            return []
        if not (step := situation.recording.step) or step.page_faults < _FEWEST_FAULTS:
            return [Opportunity({cls.name: "on"})]
        found = Bottleneck(
            "page-faults",
            "Freed tensors go back to the system, and are faulted in again at every step.",
            f"{step.page_faults:,.0f} page faults and {text.duration(step.kernel_seconds)} "
            "in the kernel a step",
            # Threads take their faults side by side, so this much at most is on the step's path.
            min(step.kernel_seconds / step.seconds, 0.9),
        )
        return [relieving({cls.name: "on"}, found, 0.6)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        lines = (
            "ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX: big tensors come from the heap",
            "ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD: which never shrinks",
        )
        return Code(imports=("ctypes",), process=lines)

    def on_process(self) -> None:
        self._accepted = memory.keep_freed_memory()

    def read_back(self) -> str:
        return "glibc keeps freed memory" if self._accepted else f"{NO_EFFECT}mallopt refused"
