"""The life of a run that measures in workers: its request, its folder and its workers."""

import math
import os
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace

from hotlap.api.keeping import Keeper, keeping, writing_to
from hotlap.api.result import Result
from hotlap.basics.files import expanded, replacing
from hotlap.errors import BadInput, flag, unknown
from hotlap.knobs.registry import resolve
from hotlap.processes.hangs import FIRST_CALL_SECONDS
from hotlap.processes.preloading import in_libraries
from hotlap.processes.workers import WORKER_MODULES, Workers
from hotlap.recipe import Recipe, RecipeLike, label
from hotlap.report.progress import Progress
from hotlap.results.schema import AnyRecord
from hotlap.runners.ranks import Team
from hotlap.scripts.as_python import python_words
from hotlap.scripts.containment import WARNINGS, best_level
from hotlap.scripts.probe import find_mode
from hotlap.targets.build import check_target, fetch_target
from hotlap.targets.packing import PackedJob, pack
from hotlap.targets.spec import TargetSpec
from hotlap.workload import Workload

PROFILERS = ("torch", "cprofile")


@dataclass
class Request:
    """What every measuring command is given."""

    spec: TargetSpec
    workload: Workload | None = None
    recipe: RecipeLike | None = None
    out: str | os.PathLike[str] | None = None
    timeout: float | None = None
    max_memory: int | None = None
    progress: Progress = field(default_factory=lambda: Progress(enabled=False))
    began: float = field(default_factory=time.monotonic)
    # Where the caller has started them already. The run closes them.
    workers: Workers | None = None

    def base_recipe(self) -> Recipe:
        return resolve(self.recipe or {})

    def preloaded(self) -> list[str]:
        parts = self.workload.model.modules() if self.workload else []
        libraries = in_libraries(type(part).__module__ for part in parts)
        return [*WORKER_MODULES, *self.spec.slow_imports(), *libraries]

    def as_typed(self) -> str:
        """The target and its options as words of a command, for suggesting another."""
        spec = self.spec
        words = [spec.target if self.workload is None else "FILE.py:FUNCTION"]
        words = python_words(spec.target) if spec.is_script else words
        for option in fields(spec)[1:-1]:
            if (value := getattr(spec, option.name)) != option.default:
                typed = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
                words += [flag(option.name), *([] if value is True else [typed])]
        if recipe := self.base_recipe():
            words += ["--set", label(recipe)]
        return shlex.join([*words, *(["--", *spec.arguments] if spec.arguments else [])])


class Run:
    def __init__(self, workers: Workers, request: Request, keeper: Keeper) -> None:
        self.workers, self._keeper = workers, keeper
        # Where workers write models and traces, so that a half-written one is never in the run.
        self.staging = workers.scratch / "made"
        self.staging.mkdir()
        self.packed = self.packed_job_of(request)

    def packed_job_of(self, request: Request, finding_mode: bool = True) -> PackedJob:
        """For a script, this finds out how it can be contained, and whether it trains."""
        scratch, limit = self.workers.scratch, request.timeout or FIRST_CALL_SECONDS
        packed = pack(request.spec, request.workload, scratch)
        if request.workload or not request.spec.is_script:
            return packed
        level = best_level(self.workers, limit)
        if warning := WARNINGS.get(level):
            self._keeper.warn(warning)
        packed = replace(packed, containment=level)
        if request.spec.mode == "train" and finding_mode and Team.of_this_process().size == 1:
            request.progress("Looking at what the script does")
            mode = self.workers.once(limit, find_mode, packed, scratch)
            request.spec = replace(request.spec, mode=mode)
        return replace(packed, spec=request.spec)

    def keep(self, record: AnyRecord) -> None:
        self._collect(record)
        self._keeper.keep(record)

    def finish(self, record: AnyRecord) -> Result:
        self._collect(record)
        return self._keeper.finish(record)

    def _collect(self, record: AnyRecord) -> None:
        """Before the record names its files, since the scratch folder goes when the run ends."""
        for name in record.made_files():
            if (self.staging / name).exists():
                folder = self._keeper.folder
                with writing_to(folder), replacing(folder / name) as partial:
                    shutil.move(self.staging / name, partial)


def check_profiler(profiler: str | None) -> None:
    if profiler not in (None, *PROFILERS):
        raise unknown("profiler", profiler, PROFILERS)


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < 1:
        raise BadInput(f"--tolerance is a fraction, such as 0.01 or 1%, not {tolerance}")


def prepare_target(request: Request) -> None:
    """Refuse a wrong target, and download and unpack its data once, outside any budget."""
    if request.timeout is not None and not request.timeout > 0:
        raise BadInput(f"--timeout must be above zero, not {request.timeout}")
    if request.workload is None:
        check_target(request.spec)
        began = time.monotonic()
        fetch_target(request.spec, request.progress.bar)
        request.began += time.monotonic() - began


@contextmanager
def running(request: Request, budget: float = math.inf) -> Iterator[Run]:
    prepare_target(request)
    leads = Team.of_this_process().leads
    out = expanded(request.out).absolute() if request.out is not None and leads else None
    with (
        keeping(out, request.began, request.progress) as keeper,
        request.workers or Workers(request.preloaded(), request.max_memory) as workers,
    ):
        workers.deadline, workers.warn = request.began + budget, request.progress.warn
        workers.stillness_is_a_hang = not request.timeout and Team.of_this_process().size == 1
        yield Run(workers, request, keeper)
