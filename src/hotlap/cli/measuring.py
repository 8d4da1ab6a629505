"""The commands that run a workload: one call down, and its result on the screen."""

import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.basics.files import expanded
from hotlap.cli.consoles import console
from hotlap.cli.options import KNOB_FLAGS, check_knob_names
from hotlap.errors import BadInput, HotlapError, one_line, user_traceback
from hotlap.processes.child import end_with_parent
from hotlap.processes.torchrun import is_a_rank, rank_and_size
from hotlap.processes.workers import WORKER_MODULES, Workers
from hotlap.report import outputs, terminal
from hotlap.report.progress import Progress
from hotlap.results import folder as folders
from hotlap.results.schema import Export, Profile, Training, Tuning
from hotlap.results.training import Plan
from hotlap.scripts.as_python import python_words
from hotlap.targets.spec import TargetSpec

if TYPE_CHECKING:
    from hotlap.api.result import Result


def run_folder(arguments: Namespace) -> Path | None:
    if arguments.command == "run" or (getattr(arguments, "resume", False) and not arguments.out):
        return None
    return Path(arguments.out or folders.fresh_name(arguments.command, arguments.target))


def run_and_show(arguments: Namespace, began: float) -> None:
    given: dict[str, Any] = {f.name: getattr(arguments, f.name, None) for f in fields(TargetSpec)}
    spec = TargetSpec(**given)
    if not getattr(arguments, "resume", False):  # its checkpoint's options count too
        spec.require_files()
    check_knob_names(arguments)
    out = run_folder(arguments)
    if is_a_rank():
        end_with_parent()
    budget = arguments.budget if arguments.command == "tune" else None
    try:
        with Progress(rank_and_size()[0] == 0, budget) as progress, ExitStack() as stack:
            workers = None
            if arguments.command != "train":  # their server imports torch while this process does
                preloaded = [*WORKER_MODULES, *spec.slow_imports()]
                workers = stack.enter_context(Workers(preloaded, arguments.max_memory))
            result = _measure(arguments, spec, out, progress, began, workers)
    except (KeyboardInterrupt, HotlapError) as error:
        if out and not isinstance(error, BadInput) and Path(out, folders.RESULT).exists():
            console(stderr=True).print(terminal.plain(f"What was measured is in {out}"))
        raise
    if result is None or result.folder is None:
        return
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=1))
    else:
        terminal.show(outputs.document_of(result._record), console())
    _say_where(result, arguments, expanded(out or result.folder))
    if (gate := getattr(result._record, "gate", None)) and gate.tripped:
        raise HotlapError(f"the gate at {100 * gate.fail_above:g}% tripped")


def _measure(
    arguments: Namespace,
    spec: TargetSpec,
    out: Path | None,
    progress: Progress,
    began: float,
    workers: Workers | None,
) -> "Result | None":
    # These import torch, which takes seconds: by now the progress display is up.
    from hotlap.api.commands import run_compare, run_profile, run_tune
    from hotlap.api.exporting import run_export
    from hotlap.api.run import Request
    from hotlap.api.training import run_train

    request = Request(
        spec,
        recipe=_base_recipe(arguments),
        out=out,
        timeout=arguments.timeout,
        max_memory=arguments.max_memory,
        progress=progress,
        began=began,
        workers=workers,
    )
    if arguments.command == "profile":
        return run_profile(request, arguments.steps, arguments.profile)
    if arguments.command == "train":
        changes = {name: getattr(arguments, name) for name in Plan.__struct_fields__}
        with (
            _users_errors_explained(),
            redirect_stdout(sys.stderr if arguments.json else sys.stdout),
        ):
            return run_train(request, changes, arguments.resume, arguments.profile)
    if arguments.command == "export":
        if spec.mode == "train":
            raise BadInput("export saves a model for inference, so --mode train doesn't apply")
        return run_export(request, arguments.format, arguments.unfused, arguments.tolerance)
    budget, tolerance = arguments.budget, arguments.tolerance
    if arguments.command == "tune":
        exact, skip, allow = arguments.exact, arguments.skip, arguments.allow
        return run_tune(request, budget, tolerance, exact, skip, allow, arguments.steps)
    if arguments.schedule and arguments.epochs is None:
        progress.warn("--schedule does nothing without --epochs")
    plan = None
    if arguments.epochs is not None:
        plan = Plan(epochs=arguments.epochs, schedule=arguments.schedule or "constant")
    variants, sweeps = arguments.variants, arguments.sweep
    against = None
    if arguments.against:
        against = Request(replace(spec, target=arguments.against), progress=progress)
    return run_compare(
        request,
        variants,
        sweeps,
        arguments.pairs,
        budget,
        tolerance,
        plan,
        against,
        arguments.fail_above,
    )


def _base_recipe(arguments: Namespace) -> dict[str, object]:
    """The recipe file, then --set, then the flags that stand for knobs."""
    from hotlap.knobs.registry import resolve
    from hotlap.machine import devices

    flags = {knob: getattr(arguments, f"knob_{knob}") for knob, _ in KNOB_FLAGS.values()}
    if flags["amp"] in ("auto", "on", "true"):
        device = devices.present_device(arguments.device) or devices.default_device()
        bf16 = device.type == "cpu" or "bf16" in devices.native_precisions(device)
        flags["amp"] = "bf16" if bf16 else "fp16"
    given = {knob: value for knob, value in flags.items() if value is not None}
    layers = [resolve(source) for source in (arguments.recipe, *arguments.set, given) if source]
    return {name: value for layer in layers for name, value in layer.items()}


@contextmanager
def _users_errors_explained() -> Iterator[None]:
    """Training runs the user's code in this process, where a worker would have done this."""
    try:
        yield
    except HotlapError:
        raise
    except Exception as error:
        raise HotlapError(f"{one_line(error)}\n\n{user_traceback(error)}".rstrip()) from None


def _say_where(result: "Result", arguments: Namespace, out: Path) -> None:
    record, lines = result._record, [f"Report: {out / outputs.REPORT}"]
    if isinstance(record, Profile | Training | Export):
        for path in (out / name for name in record.made_files()):
            viewable = path.suffix in (".json", ".prof")
            lines.append(
                f"Open:   hotlap view {shlex.quote(str(path))}" if viewable else f"Saved:  {path}"
            )
    has_recipe = isinstance(record, Tuning) and record.best and record.best.recipe
    if has_recipe and record.job.script:
        words = [*python_words(arguments.target), "--recipe", str(out / outputs.RECIPE)]
        words += ["--", *arguments.arguments] if arguments.arguments else []
        lines.append(f"Run:    hotlap run {shlex.join(words)}")
    elif has_recipe:
        recipe = str(out / outputs.RECIPE)
        lines.append(f"Recipe: hotlap.apply({json.dumps(recipe, ensure_ascii=False)}, workload)")
    if getattr(record, "artifact", None) or getattr(record, "models", None):
        lines.append(f"Model:  hotlap.load({json.dumps(str(out), ensure_ascii=False)})")
    console(stderr=arguments.json).print(terminal.plain("\n".join(lines)), soft_wrap=True)
