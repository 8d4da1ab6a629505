"""What the benchmarks share: keeping measurements, and writing them into a page."""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from scipy import stats

Timed = Mapping[str, Any]  # its "seconds" are those of a step, in each round


def kept(file: Path, measure: Callable[[], Any]) -> Any:
    """What the file holds, after measuring it if there is none."""
    if not file.exists():
        partial = file.with_suffix(".partial")  # half a file would pass for a finished one
        partial.write_text(json.dumps(measure()))
        partial.replace(file)
    return json.loads(file.read_text())


def publish(page: Path, name: str, text: str) -> bool:
    """Put it between the page's two comments of that name. False if it has none."""
    pattern = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    written, places = pattern.subn(lambda _: f"{text}\n", page.read_text("utf-8"))
    page.write_text(written, "utf-8")
    return places > 0


def ratio(slower: Timed, faster: Timed) -> tuple[float, ...]:
    """The geometric mean over rounds of one loop's time over another's, and its 95% interval."""
    logs = [math.log(a / b) for a, b in zip(slower["seconds"], faster["seconds"], strict=True)]
    mean, reach = statistics.mean(logs), stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return tuple(math.exp(mean + shift) for shift in (0, -reach, reach))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def milliseconds(loop: Timed) -> str:
    value = 1000 * statistics.median(loop["seconds"])
    return f"{value:,.{1 if value < 100 else 0}f} ms"


def interval(figures: Sequence[float]) -> str:
    return "{:.2f}× ({:.2f}–{:.2f})".format(*figures)


def mean(figures: Sequence[float]) -> str:
    return f"**{statistics.geometric_mean(figures):.2f}×**" if figures else "not measured"


def knobs(recipe: Mapping[str, object]) -> str:
    named = (name if value == "on" else f"{name}={value}" for name, value in recipe.items())
    return ", ".join(f"`{each}`" for each in named) or "none"
