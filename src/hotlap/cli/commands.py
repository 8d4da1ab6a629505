"""From parsed arguments to one call down, and from its result to the screen."""

import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console

from hotlap.cli.viewers import view
from hotlap.report import outputs, terminal
from hotlap.report.progress import Progress
from hotlap.results import folder as folders
from hotlap.results.schema import Profile, Tuning
from hotlap.targets.spec import TargetSpec

if TYPE_CHECKING:
    from hotlap.api.result import Result

_PIPE_WIDTH = 120


def run(arguments: Namespace, began: float) -> None:
    if arguments.command == "knobs":
        _knobs(arguments)
    elif arguments.command == "view":
        view(Path(arguments.file).expanduser(), arguments.port, not arguments.no_browser)
    else:
        _run_and_show(arguments, began)


def _run_and_show(arguments: Namespace, began: float) -> None:
    spec = TargetSpec(
        **{field.name: getattr(arguments, field.name) for field in fields(TargetSpec)}
    )
    out = Path(arguments.out or folders.fresh_name(arguments.command, spec.target)).expanduser()
    try:
        with Progress(budget=arguments.budget if arguments.command == "tune" else None) as say:
            result = _measure(arguments, spec, out, say, began)
    except KeyboardInterrupt:
        if (out / folders.RESULT).exists():
            _console(stderr=True).print(terminal.plain(f"What was measured is in {out}"))
        raise
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=1))
    else:
        terminal.show(outputs.document_of(result._record), _console())
    _say_where(result, out, _console(stderr=arguments.json))


def _measure(
    arguments: Namespace, spec: TargetSpec, out: Path, say: Callable[[str], None], began: float
) -> "Result":
    # These import torch, which takes seconds: by now the progress display is up.
    from hotlap.api.commands import run_compare, run_profile, run_tune
    from hotlap.api.run import Request
    from hotlap.knobs.registry import resolve

    layers = [resolve(source) for source in (arguments.recipe, *arguments.set) if source]
    request = Request(
        spec,
        recipe={name: value for layer in layers for name, value in layer.items()},
        out=out,
        timeout=arguments.timeout,
        max_memory=arguments.max_memory,
        say=say,
        began=began,
    )
    if arguments.command == "profile":
        return run_profile(request, arguments.steps, arguments.profile)
    budget, tolerance = arguments.budget, arguments.tolerance
    if arguments.command == "tune":
        return run_tune(
            request, budget, tolerance, arguments.exact, arguments.skip, arguments.allow
        )
    return run_compare(
        request, arguments.variants, arguments.sweep, arguments.pairs, budget, tolerance
    )


def _say_where(result: "Result", out: Path, console: Console) -> None:
    record, lines = result._record, [f"Report: {out / outputs.REPORT}"]
    if isinstance(record, Profile):
        lines += [f"Open:   hotlap view {shlex.quote(str(out / name))}" for name in record.files]
    if isinstance(record, Tuning):
        recipe = str(out / outputs.RECIPE)
        lines.append(f"Recipe: hotlap.apply({json.dumps(recipe, ensure_ascii=False)}, workload)")
        if record.artifact:
            lines.append(f"Model:  hotlap.load({json.dumps(str(out), ensure_ascii=False)})")
    console.print(terminal.plain("\n".join(lines)), soft_wrap=True)


def _knobs(arguments: Namespace) -> None:
    from hotlap.knobs.listing import list_knobs
    from hotlap.machine import devices

    knobs = list_knobs(devices.present_device(arguments.device) or devices.default_device())
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(knobs), indent=1))
    else:
        terminal.show_knobs(knobs, _console())


def _console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, width=None if stream.isatty() else _PIPE_WIDTH)
