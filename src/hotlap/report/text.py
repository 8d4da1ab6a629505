"""Numbers with their units, and users' text made safe to show."""

import re

from hotlap.results.profile import PHASES, Phases
from hotlap.results.training import Score
from hotlap.stats.speedup import Speedup

GENERATED_DATA = "The data is generated. Times hold for data of its shape; accuracy does not."
# Control characters but tab and newline, lone surrogates, and overrides of the text's direction.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def significant(value: float) -> str:
    """About three digits, and never an exponent."""
    size = abs(value)
    return f"{value:,.{0 if size >= 99.95 else 1 if size >= 9.995 else 2}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if abs(seconds) >= scale:
            return f"{significant(seconds / scale)} {unit}"
    return f"{significant(seconds * 1e6)} µs" if seconds else "0"


def long_duration(seconds: float) -> str:
    """Of a whole job, whose estimate is good for two digits."""
    for unit, scale, least in (("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)):
        if (value := seconds / scale) >= least:
            return f"{value:,.{int(value < 9.95)}f} {unit}"
    return duration(seconds)


def trimmed(figure: str) -> str:
    """Without zeros after the point, for an axis, whose values are round."""
    return re.sub(r"(\.\d*[1-9])0+ |\.0+ ", r"\1 ", figure)


def round_duration(seconds: float) -> str:
    return trimmed(duration(seconds))


def memory_unit(size: int) -> tuple[str, int]:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next((unit for unit in units if size >= unit[1]), ("B", 1))


def memory(size: int | None) -> str:
    if size is None:
        return ""
    unit, scale = memory_unit(size)
    return f"{significant(size / scale) if scale > 1 else size} {unit}"


def ratio(speedup: Speedup | None) -> str:
    if speedup is None:
        return ""
    return f"{speedup.value:.2f}× ({speedup.low:.2f}–{speedup.high:.2f})"


def count(value: float) -> str:
    """With a metric prefix; empty for zero."""
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{significant(value / scale)} {prefix}"
    return f"{value:.0f}" if value else ""


def plural(number: float, thing: str) -> str:
    ending = "" if number == 1 else "es" if thing.endswith(("tch", "ss")) else "s"
    return f"{number:,.10g} {thing}{ending}"


def times(number: float) -> str:
    return "once" if number == 1 else plural(round(number, 2), "time")


def saving(share: float, at_most: bool = False) -> str:
    """Of a time. Close to the whole, a prediction's last digits mean nothing."""
    return "nearly all" if share > 0.95 else f"{'up to' if at_most else 'about'} {share:.0%}"


def spaced(recipe: str) -> str:
    """So that a long one reads as a list, and wraps between its settings."""
    return recipe.replace(",", ", ")


def sentences(*parts: str) -> str:
    return " ".join(part for part in parts if part)


def shape(sizes: list[int]) -> str:
    return "×".join(map(str, sizes)) or "scalar"


def layer_name(path: str) -> str:
    return path or "(model)"


def short_layer_name(path: str, parent: str | None) -> str:
    """For showing under its parent. An index keeps the name of its list."""
    own = layer_name(path).removeprefix(f"{parent}.")
    return ".".join(path.split(".")[-2:]) if own.isdigit() else own


def metric(name: str | None, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2%}" if name == "accuracy" else f"{value:.4g}"


def score(found: Score | None) -> str:
    return f"{metric(found.name, found.value)} ± {metric(found.name, found.error)}" if found else ""


def largest_phase(phases: Phases) -> tuple[str, float]:
    """Its name, and its share of the step."""
    name = max(PHASES, key=lambda phase: getattr(phases, phase))
    return name, getattr(phases, name) / phases.total


def largest_phase_sentence(subject: str, phases: Phases | None) -> str:
    if not phases or not phases.total:
        return ""
    name, share = largest_phase(phases)
    return f"{subject} spends {share:.0%} of its time in {name}."


def main_phases(phases: Phases | None) -> list[str]:
    """Data (with transfer), forward, backward and optimizer."""
    p = phases or Phases()
    return [
        duration(part or None) for part in (p.data + p.transfer, p.forward, p.backward, p.optimizer)
    ]
