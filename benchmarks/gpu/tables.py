"""The measurements as Markdown."""

import textwrap
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

from cases import CASES, ONE_THREAD, PLAIN, TRAINING, TUNED
from recording import interval, knobs, mean, milliseconds, ratio, table

Measured = dict[str, Any]
_NOTHING = "–"
_SPEEDS = ["Job", "Plain step", "By hand", "hotlap", "hotlap over the better by hand"]


def sections(cases: Sequence[Measured]) -> dict[str, str]:
    """By the names of their markers."""
    parts = {
        "training": (_training, [case for case in cases if case["name"] in TRAINING]),
        "others": (_others, [case for case in cases if case["name"] not in TRAINING]),
        "recipes": (_recipes, cases),
    }
    return {name: write(of) if of else "Not measured.\n" for name, (write, of) in parts.items()}


def _training(cases: Sequence[Measured]) -> str:
    ratios = [
        [
            _ratio(case, *pair)
            for pair in ((PLAIN, TUNED), (PLAIN, _better(case)), (_better(case), TUNED))
        ]
        for case in cases
    ]
    whole = [row for row in ratios if all(row)]  # so that all three means are of the same jobs
    ours, by_hand, lead = (mean([row[column][0] for row in whole]) for column in range(3))
    jobs = "the" if len(whole) == len(TRAINING) else f"{len(whole)} of the"
    summary = (
        f"In geometric mean over {jobs} {len(TRAINING)} jobs, hotlap is {ours} as fast as plain, "
        f"the better by hand is {by_hand} as fast as plain, and hotlap is {lead} as fast as the "
        "better by hand."
    )
    return table(_SPEEDS, map(_speeds, cases)) + _notes(cases, summary if whole else "")


def _others(cases: Sequence[Measured]) -> str:
    tables = []
    if rows := [_speeds(case) for case in cases if ONE_THREAD not in case["variants"]]:
        tables.append(table(_SPEEDS, rows))
    if rows := [_against_one_thread(case) for case in cases if ONE_THREAD in case["variants"]]:
        header = ["Job", "One CPU thread", "Plain step", "Plain over one thread"]
        tables.append(table([*header, "hotlap over one thread", "hotlap over plain"], rows))
    return "\n".join(tables) + _notes(cases, "")


def _recipes(cases: Sequence[Measured]) -> str:
    rows = [[_title(case), _recipe(case), _startups(case), _results(case)] for case in cases]
    three = "plain / by hand / hotlap"
    header = ["Job", "hotlap's recipe", f"Start-up: {three}", f"Loss: {three}"]
    return table(header, rows) + _paragraph(
        "By hand is the better of its variants. Start-up lasts from a process's start to its "
        "second line, beside the case's other variants, and with a warm compile cache unless it "
        "says cold. The loss is the mean of the steps since the line before."
    )


def _speeds(case: Measured) -> list[str]:
    by_hand = ", ".join(f"{_gain(case, PLAIN, way)} ({way})" for way in case["by_hand"])
    lead = _ratio(case, _better(case), TUNED)
    ours = _gain(case, PLAIN, TUNED, "**")
    return [_title(case), _step(case, PLAIN), by_hand, ours, interval(lead) if lead else _NOTHING]


def _against_one_thread(case: Measured) -> list[str]:
    gain = _ratio(case, PLAIN, TUNED)
    return [
        _title(case),
        _step(case, ONE_THREAD),
        _step(case, PLAIN),
        _gain(case, ONE_THREAD, PLAIN),
        _gain(case, ONE_THREAD, TUNED, "**"),
        interval(gain) if gain else _NOTHING,
    ]


def _recipe(case: Measured) -> str:
    search = case["search"]
    if "failure" in search:
        return search["failure"]
    if search.get("given"):
        return f"{knobs(search['recipe'])} (given, not found)"
    return f"{knobs(search['recipe'])} (budget {search['budget']} s)"


def _startups(case: Measured) -> str:
    def startup(name: str) -> str:
        return f"{case['variants'][name]['startup']:.0f} s" + " (cold)" * (name in case["cold"])

    return _three(case, startup)


def _results(case: Measured) -> str:
    """At the last line that they all reached."""
    names = [name for name in (PLAIN, _better(case), TUNED) if _timed(case, name)]
    lines = {name: case["variants"][name]["lines"] for name in names}
    if PLAIN not in lines:
        return _NOTHING
    count = min(map(len, lines.values()))
    if CASES[case["name"]].mode == "infer":
        same = {
            name: sum(lines[name][i] == lines[PLAIN][i] for i in range(count)) for name in names
        }
        return f"No loss. Of {count} replies, {_three(case, same.get)} have plain's tokens"
    losses = _three(case, lambda name: f"{lines[name][count - 1][1]:.3f}")
    return f"{losses} at step {lines[PLAIN][count - 1][0]}"


def _notes(cases: Sequence[Measured], summary: str) -> str:
    notes = [summary, "Speed-ups are over plain, and intervals are 95%."]
    notes.append("Weights are random and data is generated.")
    for machine in dict.fromkeys(map(_machine, cases)):
        notes.append(
            f"Measured{_which(cases, lambda c, m=machine: _machine(c) == m)} on {machine}."
        )
    for applies, note in (
        (
            lambda case: case["search"].get("together"),
            "The searches{} shared the machine with other searches or compilations; "
            "the timed turns did not.",
        ),
        (lambda case: case["search"].get("given"), "hotlap's recipe{} was given, not found."),
        (lambda case: case["small"], "The small form{} has tiny sizes, and says nothing of speed."),
    ):
        if any(map(applies, cases)):
            notes.append(note.format(_which(cases, applies)))
    return _paragraph(" ".join(notes).strip())


def _which(cases: Sequence[Measured], applies: Callable[[Measured], object]) -> str:
    names = [case["name"] for case in cases if applies(case)]
    return "" if len(names) == len(cases) else f" for {', '.join(names)}"


def _machine(case: Measured) -> str:
    machine = case["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['gpu'] or 'a CPU'} with {machine['cores']} cores ({versions})"


def _paragraph(text: str) -> str:
    return f"\n{textwrap.fill(text, 100, break_on_hyphens=False)}\n"


def _title(case: Measured) -> str:
    return f"{case['name']}, small form" if case["small"] else CASES[case["name"]].title


def _timed(case: Measured, name: str | None) -> bool:
    return "seconds" in case["variants"].get(name, {})


def _better(case: Measured) -> str | None:
    ways = [way for way in case["by_hand"] if _timed(case, way)]
    return min(ways, key=lambda way: geometric_mean(case["variants"][way]["seconds"]), default=None)


def _three(case: Measured, cell: Callable[[str], object]) -> str:
    names = PLAIN, _better(case), TUNED
    return " / ".join(str(cell(name)) if _timed(case, name) else _NOTHING for name in names)


def _ratio(case: Measured, slower: str | None, faster: str | None) -> tuple[float, ...] | None:
    if _timed(case, slower) and _timed(case, faster):
        return ratio(case["variants"][slower], case["variants"][faster])
    return None


def _step(case: Measured, name: str) -> str:
    variant = case["variants"][name]
    return variant.get("failure") or milliseconds(variant)


def _gain(case: Measured, slower: str, faster: str, stress: str = "") -> str:
    if gain := _ratio(case, slower, faster):
        return f"{stress}{gain[0]:.2f}×{stress}"
    return _step(case, faster)  # its failure, or its own time where the other has none
