"""The cases, and the command of each variant."""

import sys
from dataclasses import dataclass
from pathlib import Path

JOBS = Path(__file__).resolve().with_name("jobs")
HOTLAP = [sys.executable, "-m", "hotlap"]
PLAIN, TUNED, ONE_THREAD = "plain", "hotlap", "one-thread"
_COMPILED = ("default", "reduce-overhead")
_SMALL_IMAGES = "--side 32 --batch-size 4 --workers 1 --log-every 3"


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    job: Path
    arguments: str
    small_arguments: str  # they come last, and so replace the others
    by_hand: tuple[str, ...] = _COMPILED
    mode: str = "train"
    against_one_thread: bool = False


@dataclass(frozen=True)
class Settings:
    work: Path
    device: str
    small: bool
    budget: int
    rounds: int
    patience: float
    given: dict[str, str | int] | None  # a recipe, in place of the search


# On an H100 a plain line takes about half a second, and more batches than the loader prefetches.
CASES = {
    case.name: case
    for case in (
        Case(
            "resnet50",
            "ResNet-50, batch 64, 224 px",
            JOBS / "classify.py",
            "--model resnet50 --log-every 15",
            _SMALL_IMAGES,
        ),
        Case(
            "convnext",
            "ConvNeXt-T, batch 64, 224 px",
            JOBS / "classify.py",
            "--model convnext_tiny --log-every 10",
            _SMALL_IMAGES,
        ),
        Case(
            "resnet20",
            "ResNet-20, batch 32, 32 px",
            JOBS / "classify.py",
            "--model resnet20 --side 32 --batch-size 32 --workers 2 --log-every 80",
            _SMALL_IMAGES,
        ),
        Case(
            "bert",
            "BERT-base, batch 32, padded to 128",
            JOBS / "finetune.py",
            "--log-every 10",
            "--tiny --batch-size 4 --log-every 3",
        ),
        Case(
            "gpt2",
            "GPT-2 small, a greedy token at batch 1",
            JOBS / "generate.py",
            "--new-tokens 64",
            "--tiny --new-tokens 6",
            by_hand=("bf16", "static-cache"),
            mode="infer",
        ),
        Case(
            "resnet18",
            "ResNet-18, batch 128, 32 px",
            JOBS / "classify.py",
            "--model resnet18 --side 32 --batch-size 128 --workers 4 --log-every 80",
            _SMALL_IMAGES,
            by_hand=(),
            against_one_thread=True,
        ),
    )
}
TRAINING = ("resnet50", "convnext", "resnet20", "bert")


def rivals(case: Case, settings: Settings) -> dict[str, list[str]]:
    """The commands of the variants that have no hotlap in them."""
    plain = [sys.executable, str(case.job), *_arguments(case, settings)]
    commands = {PLAIN: plain}
    commands |= {way: [*plain, "--by-hand", way] for way in ways_by_hand(case, settings)}
    if case.against_one_thread:
        alone = ["--device", "cpu", "--threads", "1", "--workers", "0", "--log-every", "1"]
        commands[ONE_THREAD] = [*plain, *alone]
    return commands


def ways_by_hand(case: Case, settings: Settings) -> tuple[str, ...]:
    if settings.small and settings.device == "cpu" and case.by_hand == _COMPILED:
        return ("eager",)  # compiling would take longer than all the rest
    return case.by_hand


def hotlap(case: Case, settings: Settings, verb: str, *options: object) -> list[str]:
    words = [verb, str(case.job), "--mode", case.mode, *map(str, options)]
    return [*HOTLAP, *words, "--", *_arguments(case, settings)]


def _arguments(case: Case, settings: Settings) -> list[str]:
    small = case.small_arguments.split() if settings.small else []
    return [*case.arguments.split(), *small, "--device", settings.device]
