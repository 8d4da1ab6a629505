"""An estimate of the whole job's time, from what trials measured of its parts."""

from collections.abc import Sequence
from statistics import median

from hotlap.results.schema import WholeJob
from hotlap.runners.stepper import Steps
from hotlap.trials.entry import Entry


def estimate(
    entry: Entry, baseline: Entry, blocks: Sequence[Steps], per_sample: float
) -> WholeJob | None:
    """`per_sample` is the mean over the job. Only a cache is worth assuming a length for."""
    length, filled = baseline.length, [block for block in blocks if block.first_epoch_seconds]
    if length is None or not (length.steps or (filled and length.epoch_steps)):
        return None
    steps = length.steps or length.epochs * (length.epoch_steps or 0)
    training = steps * length.batch_size * per_sample
    first = later = training / length.epochs
    if filled:
        first *= median(block.first_epoch_seconds / block.seconds for block in filled)
        later *= median(block.later_epoch_seconds / block.seconds for block in filled)
    validation = None
    if found := entry.validation or baseline.validation:
        validation = found.first + max(0, round(length.epochs) - 1) * found.later
    if not validation and (seen := sum(block.validation_seconds for block in blocks)):
        validation = steps * seen / sum(len(block.each) for block in blocks)
    setup = median(entry.setup_seconds or [0.0]) + entry.startup_seconds(per_sample, -1)
    return WholeJob(
        seconds=setup + training + (validation or 0.0),
        epochs=length.epochs,
        epochs_assumed=not length.steps,
        setup_seconds=setup,
        first_epoch_seconds=first,
        later_epoch_seconds=later if length.epochs > 1 else None,
        validation_seconds=validation,
        cached_share=filled[-1].cached_samples / filled[-1].samples if filled else None,
    )
