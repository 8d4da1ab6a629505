"""hotlap on a GPU, against plain scripts and hand tuning. It writes the tables in docs/gpus.md.

make bench-gpu OPTIONS="resnet50 bert", or python benchmarks/gpu/main.py [CASE...]

Each finished search and case is kept in --work, so the same command goes on after an
interruption. The tables show every case that is kept, and rewriting them needs no GPU.
"""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for what the benchmarks share

import measuring
import tables
from cases import CASES, Case, Settings
from recording import kept, publish

from hotlap import recipe
from hotlap.errors import BadInput

PAGE = Path(__file__).resolve().parents[2] / "docs" / "gpus.md"


def parse(words: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    add("--budget", type=int, default=240, help="seconds for each search (240)")
    add("--together", action="store_true", help="run all searches and compilations at once")
    add("--set", metavar="RECIPE", help="run hotlap with this recipe, and don't search")
    add("--device", default="cuda", help="cuda, cuda:N or cpu")
    add("--small", action="store_true", help="tiny sizes, to see that it all works")
    add("--rounds", type=int, default=5, help="turns for each variant (5)")
    add("--patience", type=float, default=150, help="seconds for a variant to get warm (150)")
    add("--work", type=Path, help="runs/bench-gpu, or with --small runs/bench-gpu-small")
    add("--page", type=Path, default=PAGE)
    args = parser.parse_intermixed_args(words)
    if set(args.cases) - set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    if args.rounds < 2:
        parser.error("an interval needs --rounds 2 or more")
    try:
        given = None if args.set is None else dict(recipe.parse(args.set))
    except BadInput as error:
        parser.error(str(error))
    work = (args.work or Path("runs/bench-gpu" + "-small" * args.small)).absolute()
    return args, Settings(
        work, args.device, args.small, args.budget, args.rounds, args.patience, given
    )


def file_of(name: str, settings: Settings) -> Path:
    return settings.work / f"{name}.json"


def write_tables(settings: Settings, page: Path) -> dict[str, str]:
    files = [file_of(name, settings) for name in CASES]
    cases = [json.loads(file.read_text()) for file in files if file.exists()]
    sections = tables.sections(cases) if cases else {}  # with none, the page keeps its figures
    for name, text in sections.items():
        if not (page.exists() and publish(page, name, text)):
            measuring.say(f"{page} has no markers for the table of {name}")
    return sections


def run(
    cases: Sequence[Case], args: argparse.Namespace, settings: Settings, machine: dict[str, Any]
) -> None:
    cold = measuring.prepare(cases, settings, args.together)
    for case in cases:
        measured = measuring.measure(case, settings, cold) | {"machine": machine}
        kept(file_of(case.name, settings), measured.copy)
        write_tables(settings, args.page)


def main(words: Sequence[str] | None = None) -> int:
    args, settings = parse(words)
    missing = []
    for name in dict.fromkeys(args.cases or CASES):
        if file_of(name, settings).exists():
            measuring.say(f"{name} is kept in {file_of(name, settings)}")
        else:
            missing.append(CASES[name])
    machine = measuring.machine(settings.device) if missing else None
    if machine:
        for cases in [missing] if args.together else [[case] for case in missing]:
            run(cases, args, settings, machine)
    sections = write_tables(settings, args.page)
    print("\n".join(sections.values()))
    if missing and not machine:
        measuring.say(f"There is no GPU to measure {', '.join(case.name for case in missing)} on")
        return 1 if args.cases or not sections else 0
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scripts are ended too
    sys.exit(main())
