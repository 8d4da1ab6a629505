"""The public functions that run a workload. All but `train` work on copies, in other processes."""

import os
from collections.abc import Iterable, Mapping, Sequence

from hotlap.api.commands import run_compare, run_profile, run_tune
from hotlap.api.exporting import run_export
from hotlap.api.result import Result
from hotlap.api.run import Request
from hotlap.api.training import run_train
from hotlap.basics import defaults, size_limits
from hotlap.errors import BadInput
from hotlap.recipe import Mode, RecipeLike
from hotlap.report.progress import Progress
from hotlap.results.training import Plan
from hotlap.runners.ranks import Team
from hotlap.targets.spec import TargetSpec, split_arguments
from hotlap.workload import Workload


def profile(
    workload: Workload | str,
    *,
    mode: Mode = "train",
    steps: int | None = None,
    profile: str | None = None,
    recipe: RecipeLike | None = None,
    timeout: float | None = None,
    max_memory: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result | None:
    """Show where a step's time and memory go: by phase, by layer and by operator.

    Args:
        steps: How many steps to average over. By default, as many as fit in a few seconds.
        profile: "cprofile" also writes a `.prof` file. torch.profiler's trace is always written.
        recipe: Settings to profile under.

    The other arguments are those of `compare`. Under torchrun, ranks other than 0 get None.
    """
    with Progress(progress) as say:
        request = _request(workload, mode, seed, say, recipe, out, timeout, max_memory)
        return run_profile(request, steps, profile)


def compare(
    workload: Workload | str,
    variants: Sequence[RecipeLike] | RecipeLike = (),
    *,
    mode: Mode = "train",
    sweep: str | Mapping[str, Iterable[object]] | None = None,
    recipe: RecipeLike | None = None,
    against: Workload | str | None = None,
    fail_above: float | None = None,
    epochs: int | None = None,
    schedule: str = "constant",
    pairs: int = defaults.PAIRS,
    budget: float = defaults.COMPARE_BUDGET,
    tolerance: float = defaults.TOLERANCE,
    timeout: float | None = None,
    max_memory: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result:
    """Time each variant against the baseline, and check that it gives the same results.

    Args:
        workload: A `Workload`, or a target as on the command line, such as "file.py:function"
            or the script "train.py -- --lr 0.1".
        variants: Recipes: dicts, "knob=value[,knob=value]" strings, or paths of recipe files.
        sweep: More variants, as "batch_size=16,32,64" or {"batch_size": [16, 32, 64]}.
        recipe: Settings for the baseline. Variants apply on top of them.
        against: Another version of the workload, which becomes the first variant.
        fail_above: A slowdown such as 0.05. The result's `gate` says if a larger one is shown.
        epochs: Also train each from the same seed, under `schedule`, and give its final metric.
        pairs: How many times to measure in fresh processes.
        budget: Seconds after which no further pair is started. The first always finishes.
        tolerance: How far an approximate knob may move the held-out metric, relative to it.
        timeout: Seconds after which a silent worker counts as hung. By default it is estimated.
        max_memory: Bytes that all workers together may hold, if less than what is free.
        out: A run folder, written as results arrive. Without it nothing is written.
    """
    if isinstance(variants, str | Mapping | os.PathLike):
        variants = [variants]
    if isinstance(sweep, Mapping):
        bounded = {
            knob: size_limits.VARIANTS.listed([values] if isinstance(values, str) else values)
            for knob, values in sweep.items()
        }
        sweeps = [f"{knob}={','.join(map(str, values))}" for knob, values in bounded.items()]
    else:
        sweeps = [sweep] if sweep else []
    with Progress(progress) as say:
        request = _request(workload, mode, seed, say, recipe, out, timeout, max_memory)
        plan = None if epochs is None else Plan(epochs=epochs, schedule=schedule)
        other = None if against is None else _request(against, mode, seed, say)
        return run_compare(
            request, variants, sweeps, pairs, budget, tolerance, plan, other, fail_above
        )


def tune(
    workload: Workload | str,
    *,
    mode: Mode = "train",
    budget: float = defaults.TUNE_BUDGET,
    exact: bool = False,
    skip: Iterable[str] = (),
    allow: Iterable[str] = (),
    steps: int | None = None,
    recipe: RecipeLike | None = None,
    tolerance: float = defaults.TOLERANCE,
    timeout: float | None = None,
    max_memory: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result:
    """Find the fastest recipe that passes its checks, within `budget` seconds.

    Args:
        exact: Leave out the approximate knobs, such as amp.
        skip: Knobs not to try.
        allow: Knobs that change the job itself and may be tried anyway, such as batch_size.
        steps: The whole job's steps, within which a recipe must pay back its start-up. A script's
            are read from its loops where that can be done.

    The other arguments are those of `compare`.
    """
    with Progress(progress) as say:
        request = _request(workload, mode, seed, say, recipe, out, timeout, max_memory)
        return run_tune(request, budget, tolerance, exact, skip, allow, steps)


def train(
    workload: Workload | str,
    *,
    epochs: int | None = None,
    recipe: RecipeLike | None = None,
    schedule: str | None = None,
    target_accuracy: float | None = None,
    dry_run: bool = False,
    qat: bool | None = None,
    profile: str | None = None,
    resume: bool | str | os.PathLike[str] = False,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result | None:
    """Train to the end. This is the real thing: it changes the model, and the process's settings.

    Args:
        epochs: By default one, or as many as the resumed run was given.
        schedule: "constant" (the default), "cosine", "onecycle" or "step".
        target_accuracy: Report how long it takes to reach this fraction.
        dry_run: Do two steps, and save no checkpoint.
        qat: Fine-tune with fake quantization, and save float, post-training and QAT ONNX files.
        profile: "torch" or "cprofile", to profile a few steps first.
        resume: A run folder to go on with; or True, to go on with `out` if it has a checkpoint.
        out: A run folder, which gets a checkpoint after each epoch.

    Under torchrun the ranks train together, and all but rank 0 get None.
    """
    changes = {"epochs": epochs, "schedule": schedule, "target_accuracy": target_accuracy}
    with Progress(progress and Team.of_this_process().leads) as say:
        request = _request(workload, "train", seed, say, recipe, out)
        return run_train(request, changes | {"dry_run": dry_run, "qat": qat}, resume, profile)


def export(
    workload: Workload | str,
    formats: Sequence[str] | str = (),
    *,
    unfused: bool = False,
    recipe: RecipeLike | None = None,
    tolerance: float = defaults.TOLERANCE,
    timeout: float | None = None,
    max_memory: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result:
    """Save the model for inference. Each file is loaded again and checked before it is kept.

    Args:
        formats: Any of "onnx", "pt2", "torchscript", "openvino" and "tensorrt". By default that of
            the recipe's engine, or ONNX.
        unfused: Keep batch norm and dropout as ONNX nodes, for reading the graph.
        recipe: Settings such as "int8=static".

    The other arguments are those of `compare`.
    """
    with Progress(progress) as say:
        request = _request(workload, "infer", seed, say, recipe, out, timeout, max_memory)
        listed = [formats] if isinstance(formats, str) else formats
        return run_export(request, listed, unfused, tolerance)


def _request(
    workload: Workload | str,
    mode: Mode,
    seed: int,
    say: Progress,
    recipe: RecipeLike | None = None,
    out: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    max_memory: int | None = None,
) -> Request:
    if isinstance(workload, str):
        target, arguments = split_arguments(workload)
        spec, given = TargetSpec(target, mode, seed=seed, arguments=arguments), None
    elif isinstance(workload, Workload):
        spec, given = TargetSpec(workload._origin.target, mode, seed=seed), workload
    else:
        raise BadInput(
            f"expected a hotlap.Workload(model, data) or a target, not {type(workload).__name__}"
        )
    return Request(spec, given, recipe, out, timeout, max_memory, say)
