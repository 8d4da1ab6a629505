"""`hotlap study`."""

from argparse import Namespace

from hotlap.basics.files import expanded
from hotlap.cli.consoles import console
from hotlap.errors import HotlapError
from hotlap.report import outputs, terminal
from hotlap.report.progress import Progress
from hotlap.report.study import study_document
from hotlap.results import folder as folders


def study(arguments: Namespace, began: float) -> None:
    with Progress() as say:
        # These import torch, which takes seconds: by now the progress display is up.
        from hotlap.studies.planning import Options, plan_study
        from hotlap.studies.reading import find_study, read_study
        from hotlap.studies.resuming import default_folder
        from hotlap.studies.running import run_study

        options = Options(arguments.full, arguments.data, arguments.weights, arguments.device)
        record = plan_study(read_study(find_study(arguments.study)), options, say)
        out = expanded(arguments.out) if arguments.out else default_folder(record)
        for note in record.notes:
            say.line(note)
        try:
            run_study(record, out, say, began)
        except KeyboardInterrupt:
            say.line(f"What was measured is in {out}. The same command goes on from there.")
            raise
    if arguments.json:
        print(folders.to_json(record), end="")
    else:
        terminal.show(study_document(record), console())
    where = terminal.plain(f"Report: {out / outputs.REPORT}")
    console(stderr=arguments.json).print(where, soft_wrap=True)
    if failed := [repr(step.name) for step in record.steps if step.status == "failed"]:
        raise HotlapError(
            f"{', '.join(failed)} failed. With --out {out}, only that is tried again."
        )
