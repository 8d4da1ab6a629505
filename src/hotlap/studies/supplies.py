"""Doing without data or pretrained weights that are not at hand, and saying so."""

from collections.abc import Sequence

from hotlap.data.downloads import SOURCES, cached_path
from hotlap.data.recognize import GENERATED
from hotlap.errors import BadInput, HotlapError
from hotlap.machine.flags import seeded
from hotlap.report.progress import Progress
from hotlap.studies.keys import Settings
from hotlap.targets import models

_IMAGENET_CLASSES = 1000


def settle_data(steps: Sequence[Settings]) -> list[str]:
    """A file's data set is used if it was downloaded before. Only `--data` downloads one."""
    notes = []
    for name, source in SOURCES.items():
        users = [step for step in steps if step.get("data") == name]
        if users and not cached_path(source.url).is_file():
            for step in users:
                step["data"] = GENERATED
            notes.append(
                f"{name} is not at hand, so generated data stands in. "
                f"--data {name} downloads it, and --data PATH reads your copy."
            )
    return notes


def settle_pretrained(steps: Sequence[Settings], say: Progress) -> list[str]:
    """Fetch them once, before any step; failing that, the steps start from random weights."""
    notes, users = [], [step for step in steps if step.get("pretrained")]
    for target in dict.fromkeys(step["target"] for step in users):
        if not models.is_builtin(target):
            raise BadInput("pretrained is for built-in targets; give your own model weights")
        say(f"Fetching the pretrained weights of {target}")
        try:
            with seeded(0):
                models.make_classifier(target, _IMAGENET_CLASSES, pretrained=True)
        except BadInput:
            raise
        except HotlapError as error:
            for step in users:
                step["pretrained"] &= step["target"] != target
            notes.append(
                f"{target} is not pretrained here, and starts from random weights: {error}. "
                "Times hold; accuracy does not."
            )
    return notes
