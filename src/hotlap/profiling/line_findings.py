"""Advice on the script's own lines, where no knob can change them without changing results."""

from collections.abc import Iterator

from hotlap.errors import first_few
from hotlap.knobs.opportunities import Bottleneck
from hotlap.results.schema import Profile
from hotlap.runners.stepper import LOADING

_LEAST_SHARE = 0.05
_ADVICE = {
    "data": "The script makes its batches in the loop. Prepare them once, or in loader workers.",
    "tokenising": "The script tokenises in the loop. Tokenise the texts once, before it.",
    "logging": "Logging takes much of the step. Log every few dozen steps.",
    "saving": "Saving takes much of the job. Save less often.",
    "validation": "Validation takes much of the job. Validate less often, or on fewer samples.",
    "other": "The script's own lines take much of the step, outside the model.",
}


def slow_lines(profile: Profile) -> Iterator[Bottleneck]:
    for kind, message in _ADVICE.items():
        # A DataLoader has findings of its own.
        lines = [
            e for e in profile.lines if e.kind == kind and (kind, e.phase) != ("data", LOADING)
        ]
        share = min(sum(line.share for line in lines), 1.0)
        if share >= _LEAST_SHARE:
            places = first_few([f"{line.file}:{line.line}" for line in lines])
            evidence = f"{share:.0%} of the time is spent in {places}"
            yield Bottleneck(f"script-{kind}", message, evidence, share)
