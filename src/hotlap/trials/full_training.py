"""`compare --epochs`: each variant trained to the end from the same seed, in its own process."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

from hotlap.recipe import Value
from hotlap.results.training import Epoch, Plan, Trained
from hotlap.runners.runner import Runner
from hotlap.targets.packing import PackedJob
from hotlap.training.trainer import Trainer
from hotlap.trials.reference import Reference


class FullTraining:
    def __init__(
        self,
        packed: PackedJob,
        recipe: Mapping[str, Value],
        scratch: Path,
        reference: Reference,
        plan: Plan,
    ) -> None:
        runner = Runner(packed.open(), recipe, "train", scratch)
        reference.restore(runner)
        self._trainer = Trainer(runner, plan, packed.spec.seed)
        self._epochs: list[Epoch] = []

    def run_epoch(self) -> Trained:
        """One more epoch, and the figures so far."""
        self._epochs.append(self._trainer.run_epoch(len(self._epochs)))
        seconds = [epoch.seconds for epoch in self._epochs]
        return Trained(
            epochs=self._epochs,
            epoch_seconds=median(seconds[1:] or seconds),  # the first also starts up
            total_seconds=sum(seconds),
            score=self._trainer.last_score,
        )
