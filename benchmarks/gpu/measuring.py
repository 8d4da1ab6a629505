"""Cases from start to end: search and fill the compile cache, then time the variants."""

import json
import os
import platform
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from cases import TUNED, Case, Settings, hotlap, rivals, ways_by_hand
from recording import kept
from searching import Search
from turns import Script, take_turns

from hotlap.recipe import label

_OVERRUN_SECONDS = 30
_BEGAN = time.monotonic()


def say(message: str) -> None:
    print(f"[{time.monotonic() - _BEGAN:4.0f} s] {message}", file=sys.stderr, flush=True)


def machine(device: str) -> dict[str, Any] | None:
    """None where there is no such device."""
    import torch  # only here: rewriting the tables has no need of it

    if device != "cpu" and not torch.cuda.is_available():
        return None
    versions = {"Python": platform.python_version()}
    for package in ("torch", "torchvision", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(device),
        "cores": len(os.sched_getaffinity(0)),
        "versions": versions,
    }


def prepare(cases: Sequence[Case], settings: Settings, together: bool) -> set[tuple[str, str]]:
    """Returns the cases' variants whose first run didn't finish, so that their cache is cold."""
    first_runs = {}
    for case in cases:
        (settings.work / case.name).mkdir(parents=True, exist_ok=True)
        commands = rivals(case, settings)
        first_runs |= {(case.name, way): commands[way] for way in ways_by_hand(case, settings)}
        if settings.given is not None or _search_file(case, settings).exists():
            first_runs[case.name, TUNED] = _tuned(case, settings)  # no search will compile it
    searched = [case for case in cases if (case.name, TUNED) not in first_runs]
    if together:
        return _side_by_side(first_runs, searched, settings)
    cold = _side_by_side(first_runs, [], settings)
    for case in searched:
        _side_by_side({}, [case], settings)
    return cold


def measure(case: Case, settings: Settings, cold: set[tuple[str, str]]) -> dict[str, Any]:
    say(f"Timing {case.name}")
    commands, search = rivals(case, settings), _search(case, settings)
    if "failure" not in search:
        commands[TUNED] = _tuned(case, settings)
    variants = take_turns(commands, settings.work / case.name, settings.rounds, settings.patience)
    variants.setdefault(TUNED, search)
    for name, variant in variants.items():
        if "failure" in variant:
            say(
                "\n    ".join(
                    [f"{case.name}, {name}: {variant['failure']}", *variant["stderr"][-5:]]
                )
            )
    return {
        "name": case.name,
        "small": settings.small,
        "search": search,
        "by_hand": ways_by_hand(case, settings),
        "cold": [name for name in variants if (case.name, name) in cold],
        "variants": variants,
    }


def _side_by_side(
    first_runs: dict[tuple[str, str], list[str]], searched: Sequence[Case], settings: Settings
) -> set[tuple[str, str]]:
    limit = settings.budget + _OVERRUN_SECONDS
    deadline = time.monotonic() + (max(limit, settings.patience) if first_runs else limit)
    facts = {"budget": settings.budget, "together": len(first_runs) + len(searched) > 1}
    searches, scripts, cold = {}, {}, set()
    with ExitStack() as stack:
        for case in searched:
            say(f"Tuning {case.name}")
            searches[case] = Search(case, settings)
            stack.callback(searches[case].close)
        for (name, way), command in first_runs.items():
            scripts[name, way] = Script(command, settings.work / name / f"{way}-first.log")
            stack.callback(scripts[name, way].close)
        while searches or scripts:
            time.sleep(0.2)
            is_late = time.monotonic() > deadline
            for key in [key for key in scripts if is_late or not scripts[key].is_running()]:
                script = scripts.pop(key)
                script.wait_until_warm(0)
                script.close()  # at once, since the searches need its memory
                cold |= {key} if script.failure else set()
                say(f"{', '.join(key)}: the first run {'failed' if script.failure else 'is done'}")
            for case in [case for case in searches if is_late or not searches[case].is_running()]:
                search = searches.pop(case)
                search.close()
                _keep_search(case, settings, search.found() | facts)
    return cold


def _keep_search(case: Case, settings: Settings, search: dict[str, Any]) -> None:
    """A failure has another file, so that it doesn't keep the next run from searching."""
    if "failure" in search:
        _failure_file(case, settings).write_text(json.dumps(search))
        say(f"{case.name}: {search['failure']}")
    else:
        kept(_search_file(case, settings), lambda: search)
        say(f"{case.name}: {label(search['recipe'])} ({search['reason']})")


def _search(case: Case, settings: Settings) -> dict[str, Any]:
    if settings.given is not None:
        return {"recipe": settings.given, "given": True}
    file = _search_file(case, settings)
    return json.loads((file if file.exists() else _failure_file(case, settings)).read_text())


def _search_file(case: Case, settings: Settings) -> Path:
    return settings.work / case.name / "search.json"


def _failure_file(case: Case, settings: Settings) -> Path:
    return settings.work / case.name / "failed-search.json"


def _tuned(case: Case, settings: Settings) -> list[str]:
    if settings.given is not None:
        return hotlap(case, settings, "run", "--set", label(settings.given))
    return hotlap(case, settings, "run", "--recipe", settings.work / case.name / "tune")
