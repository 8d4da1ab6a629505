"""A script as a runner, inside a contained worker. One that ends too soon is run again."""

import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from greenlet import greenlet

from hotlap.basics.patching import replace
from hotlap.errors import BadInput, HotlapError
from hotlap.machine.flags import TorchFlags, seed_everything
from hotlap.processes.child import last_words
from hotlap.recipe import Value
from hotlap.report.text import plural
from hotlap.runners.ranks import Team
from hotlap.runners.stepper import OutOfSteps, Steps
from hotlap.scripts.applier import Applier
from hotlap.scripts.as_python import python_words, run_as_main
from hotlap.scripts.containment import contain
from hotlap.scripts.guesses import Guesses
from hotlap.scripts.hand_loops import Loop
from hotlap.scripts.held_loop import HeldLoop
from hotlap.scripts.step_finder import StepFinder
from hotlap.targets.packing import PackedJob
from hotlap.workload import Origin

_MOST_RUNS = 500
_WARM_STEPS = 2
_MOST_PREPARING_STEPS = 2000
_USAGE_ERROR = 2
_SPAWNS = BadInput(
    "the script trains in processes that it starts itself, where hotlap can't follow. "
    "Run it as one process, or with --nproc if it supports torchrun"
)


class ScriptRunner(HeldLoop):
    """It is never unwound, only killed, so that none of its `finally` blocks runs half-way."""

    def __init__(
        self,
        packed: PackedJob,
        recipe: Mapping[str, Value],
        scratch: Path,
        matching_draws: bool = False,
    ) -> None:
        self._spec, self._folder = packed.spec, Path.cwd()
        self._team = Team.of_this_process()
        project = Path(python_words(self._spec.target)[0]).parent
        contain(packed.containment, scratch, project, self._spec.arguments)
        packed.flags.install()
        super().__init__(Applier(recipe, self._spec.mode, scratch, self._refuse, matching_draws))
        self.applier.context.tolerance = packed.tolerance
        self.origin = Origin(
            self._spec.target, "the script's own data", arguments=self._spec.arguments
        )
        self.guesses = Guesses(self._spec.batch_dim, self._spec.no_grad_calls)
        self.runs = 0
        self.confines = False
        self._flags: TorchFlags | None = None
        self._is_unbroken = False
        self._token_loop = Loop()

    def start(self) -> None:
        """Run it until a model is about to be called for its first step."""
        self.runs += 1
        if self.runs > _MOST_RUNS:
            raise HotlapError(self._too_short(f"it has been run {_MOST_RUNS} times"))
        if self.runs > 1 and self._team.size > 1:
            raise HotlapError(self._too_short("ranks can't run it again"))
        self.applier.context.ends_preparing |= self.runs > 1
        os.chdir(self._folder)
        seed_everything(self._spec.seed)
        self.finder = StepFinder(self.applier, self, self.guesses)
        self.finder.loops.loop = self._token_loop
        if self.confines:
            self.finder.confine = lambda source: source.confinement.of(source.loader)
        self._loop = greenlet(self._run_script)
        if self._resume() is None:
            raise (
                HotlapError(self._why_no_step()) if self.runs > 1 else BadInput(self._why_no_step())
            )
        self.refresh()
        if self._team.size > 1 and self.device.type == "cuda":
            # NCCL sends objects from the current GPU, which a script may leave at 0 on every rank.
            torch.cuda.set_device(self.device)
        # Run again, the script's own settings would otherwise come after the recipe's.
        self._flags = self._flags or TorchFlags.current()
        self._flags.install()

    def advance(self, count: int, phases: bool | None = None) -> Steps:
        if self._is_unbroken:
            return self._advance_with_ranks(count, phases)
        total = Steps()
        while len(total.each) < count:
            room = self.make_room(int(min(count - len(total.each), self.longest_block())))
            try:
                total.extend(self._advance_with_ranks(room, phases))
            except OutOfSteps:  # the partial block is dropped
                if not self.length:
                    raise BadInput(self._why_no_step()) from None
        if total.each and self.applier.context.is_preparing:
            seconds = self._prepare()
            total.seconds, total.each[-1] = total.seconds + seconds, total.each[-1] + seconds
        return total

    def _prepare(self) -> float:
        """Take the steps that a knob needs to see first, such as those that calibrate int8."""
        context, began = self.applier.context, time.perf_counter()
        last_run = self.runs + 1
        for _ in range(_MOST_PREPARING_STEPS):
            if not context.is_preparing or self.runs > last_run:
                break
            context.is_preparing = False
            try:
                self._advance_with_ranks(self.make_room(1), False)
            except OutOfSteps:
                context.is_preparing = True
        context.is_preparing = False
        return time.perf_counter() - began

    @contextmanager
    def unbroken(self) -> Iterator[None]:
        self._is_unbroken = True
        try:
            yield
        finally:
            self._is_unbroken = False

    def make_room(self, count: int) -> int:
        if self.length is None:
            return count
        count = min(count, self.length)
        if self._loop.dead or self.finder.steps + count > self.length:
            while not self._loop.dead:
                self._resume()
            self.start()
            for _ in range(min(self._warm_steps, self.length - count)):
                self._resume()
            self.refresh()
        return count

    def longest_block(self) -> float:
        return max(1, self.length - self._warm_steps) if self.length else math.inf

    @property
    def _warm_steps(self) -> int:
        return 1 if self.generates else _WARM_STEPS  # a generation is many calls

    def follow(self) -> None:
        """As a rank other than the first: take the steps that the first takes, until it is done."""
        super().advance(1)
        while count := self._team.from_leader(0):
            super().advance(count)

    def dismiss(self) -> None:
        self._team.from_leader(0)
        self._team = Team()

    def _advance_with_ranks(self, count: int, phases: bool | None) -> Steps:
        if self._team.size > 1 and self._team.leads and count:
            if not self.finder.steps:
                steps = super().advance(1, phases)
                steps.extend(self._advance_with_ranks(count - 1, phases))
                return steps
            self._team.from_leader(count)
        return super().advance(count, phases)

    def _run_script(self) -> None:
        threads = os.environ.get("OMP_NUM_THREADS")
        with ExitStack() as stack:
            self.finder.attach(stack)
            stack.enter_context(_obeying_thread_variable(threads))
            for name in ("spawn", "start_processes"):
                replace(stack, torch.multiprocessing, name, lambda *_, **__: self._refuse(_SPAWNS))
            try:
                run_as_main(self._spec.target, self._spec.arguments)
            except SystemExit as exit_:
                if exit_.code:
                    raise self._exited(exit_.code) from None
            self.finder.finish()
        self.length = self.finder.steps

    def _refuse(self, error: HotlapError) -> None:
        self._driver.throw(error)

    def _exited(self, code: Any) -> HotlapError:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        said = last_words(count=3) if isinstance(code, int) else [str(code)]
        steps = self.finder.steps
        message = f"the script exited with code {code if isinstance(code, int) else 1}"
        kind = BadInput if code == _USAGE_ERROR and not steps else HotlapError
        return kind("\n".join([f"{message} after {plural(steps, 'step')}", *said]))

    def _too_short(self, problem: str) -> str:
        return (
            f"the script ends after {plural(self.length or 0, 'step')}, which is too few to "
            f"measure, and {problem}. Give it more epochs or data through its own options, "
            "after --"
        )

    def _why_no_step(self) -> str:
        target = self._spec.target
        if self.runs > 1:
            return self._too_short("run again it takes none (does it resume from its own files?)")
        if self.finder.backward_passes:
            return (
                f"{target} trains, but hotlap sees no call of a model in its steps. "
                "Compute the output as model(x) or model.forward(x)"
            )
        if self.finder.calls:
            return f"{target} calls a model, but never trains it. Did you mean --mode infer?"
        message = f"{target} never calls a model (a torch.nn.Module that has parameters)"
        if torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            return f"{message} outside torch.compile. Compile the model instead of the whole step"
        return f"{message}. If it only defines a workload, name the function: {target}:FUNCTION"


@contextmanager
def _obeying_thread_variable(before: str | None) -> Iterator[None]:
    """torch is loaded already, so it would miss a script's setting this before its import."""
    plain = type(os.environ).__setitem__

    def set_variable(environ: Any, name: str, value: str) -> None:
        plain(environ, name, value)
        if name == "OMP_NUM_THREADS" and value.isdigit() and value != before:
            main = vars(sys.modules["__main__"]).values()
            if not any(each is torch for each in main):
                torch.set_num_threads(int(value))

    with ExitStack() as stack:
        replace(stack, type(os.environ), "__setitem__", set_variable)
        yield
