"""Knobs on the process: threads and the allocator."""

import torch

from hotlap.knobs.base import NO_EFFECT, Candidate, Code, Knob
from hotlap.knobs.situation import Situation
from hotlap.machine import limits, memory
from hotlap.recipe import Value


class Threads(Knob):
    name = "threads"
    summary = "Threads that one operator may use"
    choices = ()
    order = 10

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        if situation.device != "cpu":
            return []
        cores = situation.cores
        counts = {cores, cores // 2, cores // 4, cores - situation.workers, 1}
        oversubscribed = situation.threads > cores
        return [
            Candidate(count, 2.0 if oversubscribed and count == cores else 1.02)
            for count in sorted(counts - {situation.threads}, reverse=True)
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
        crowded = f", on only {cores} cores" if threads > cores else ""
        return f"{threads} instead of {self._before}{crowded}"


class Allocator(Knob):
    name = "allocator"
    summary = "Keep freed memory, instead of faulting it in again at every step"
    is_wasted_on_engines = True
    order = 10

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if memory.has_glibc() else "allocator needs Linux with glibc"

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        return [Candidate("on", 1.15)] if situation.device == "cpu" else []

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
