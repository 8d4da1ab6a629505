"""From parsed arguments to the command that they name.

Each imports only its own code, since what `run` imports is added to the user's job.
"""

import json
from argparse import Namespace

from hotlap.basics.files import expanded
from hotlap.errors import BadInput
from hotlap.machine.disk import drop_unwritable_compile_cache
from hotlap.processes.torchrun import is_a_rank


def run(arguments: Namespace, began: float) -> None:
    imports_torch = arguments.command not in ("view", "report", "diff")
    if imports_torch and (warning := drop_unwritable_compile_cache()):
        from hotlap.report.progress import Progress

        Progress(enabled=False).warn(warning)
    if arguments.command == "knobs":
        _knobs(arguments)
    elif arguments.command == "view":
        from hotlap.cli.viewers import view

        view(expanded(arguments.file), arguments.port, not arguments.no_browser)
    elif arguments.command in ("report", "diff"):
        from hotlap.cli import saved_runs

        (saved_runs.report if arguments.command == "report" else saved_runs.diff)(arguments)
    elif arguments.command == "study":
        from hotlap.cli.studies import study

        study(arguments, began)
    elif getattr(arguments, "nproc", 1) != 1 and not is_a_rank():
        _start_ranks(arguments)
    elif arguments.command == "run":
        from hotlap.cli.scripts import run_script

        run_script(arguments)
    else:
        from hotlap.cli.measuring import run_and_show

        run_and_show(arguments, began)


def _start_ranks(arguments: Namespace) -> None:
    from hotlap.cli.measuring import run_folder
    from hotlap.cli.torchrun import run_ranks

    if arguments.nproc < 1:
        raise BadInput(f"--nproc must be at least 1, not {arguments.nproc}")
    if getattr(arguments, "tune", False):
        raise BadInput("tune measures one process, so --tune can't go with --nproc")
    out = ["--out", str(folder)] if (folder := run_folder(arguments)) else []
    own = ["--", *arguments.arguments] if arguments.arguments else []
    run_ranks(arguments.nproc, [*arguments.argv, *out, *own])


def _knobs(arguments: Namespace) -> None:
    import msgspec

    from hotlap.cli.consoles import console
    from hotlap.knobs.listing import list_knobs
    from hotlap.machine import devices
    from hotlap.report import terminal
    from hotlap.report.knobs import knobs_table

    knobs = list_knobs(devices.present_device(arguments.device) or devices.default_device())
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(knobs), indent=1))
    else:
        console().print(terminal.renderable(knobs_table(knobs)))
