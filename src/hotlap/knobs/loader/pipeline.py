"""The batched input pipeline."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from hotlap.data.batched import BatchedImages, already_batched
from hotlap.data.images import ImageDataset
from hotlap.data.sources import reconfigured
from hotlap.errors import Rejected, Unavailable
from hotlap.knobs.base import Code, Knob
from hotlap.knobs.opportunities import (
    Opportunity,
    relieving,
    waiting_for_data,
)
from hotlap.knobs.situation import Situation
from hotlap.machine.flags import seeded
from hotlap.recipe import Mode, Value
from hotlap.results.schema import Risk

_COMPARED_IMAGES = 16
_DRAWS = 256
_STANDARD_ERRORS = 6


class Pipeline(Knob):
    name = "pipeline"
    summary = "Crop, flip, resize and normalise whole batches of bytes, decoded once"
    choices = ("per-image", "batched")
    order = 24  # after the settings that decide where a batch is made
    why_no_opportunity = "the step hardly waits for data"

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "same distribution"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.decoding_seconds is None:
            return "pipeline needs images that hotlap loads itself, as with --data"
        return None

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        waiting = waiting_for_data(situation)
        return [relieving({cls.name: "batched"}, waiting, 0.9)] if waiting.share > 0.02 else []

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return situation.decoding_seconds or 0.0

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        advice = (
            "# pipeline=batched has no short form: keep the images decoded, as one uint8 tensor,",
            "# and crop, flip and normalise each batch at once instead of each image.",
        )
        return Code(process=advice)

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        assert isinstance(loader, DataLoader) and isinstance(loader.dataset, ImageDataset)
        if type(loader.dataset) is not ImageDataset or loader.collate_fn is not default_collate:
            raise Unavailable("pipeline would leave out your own data set class or collate_fn")
        in_step = not (loader.num_workers or loader.pin_memory)
        self._device = self.context.device if in_step else torch.device("cpu")
        self._images = BatchedImages(loader.dataset, self._device)
        return reconfigured(loader, dataset=self._images, collate_fn=already_batched)

    def check(self) -> str:
        ours, theirs = copy.copy(self._images), copy.copy(self._images.source)
        ours.source, augmented = theirs, theirs.augment

        def both(indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
            images, labels = ours.__getitems__(indices)
            expected, expected_labels = zip(*(theirs[index] for index in indices), strict=True)
            if labels.tolist() != list(expected_labels):
                raise Rejected("the batched pipeline gives other labels")
            return images.cpu(), torch.stack(expected)

        theirs.augment = False
        images, expected = both(list(range(0, len(ours), max(1, len(ours) // _COMPARED_IMAGES))))
        if (largest := float((images - expected).abs().max())) > ours.rounding:
            raise Rejected(f"without augmentation, batched images differ by {largest:.2g}")
        if augmented:
            theirs.augment = True
            with seeded(0):  # the mean brightness in a coarse grid moves with crops and flips
                grids = [torch.nn.functional.adaptive_avg_pool2d(x, 4) for x in both([0] * _DRAWS)]
            error = ((grids[0].var(0) + grids[1].var(0)) / _DRAWS).sqrt()
            gap = (grids[0].mean(0) - grids[1].mean(0)).abs()
            if (gap > _STANDARD_ERRORS * error + ours.rounding).any():
                raise Rejected("with augmentation, batched images have other statistics")
        return "images equal without augmentation" + (", and alike with it" if augmented else "")

    def read_back(self) -> str:
        return f"whole batches, on {self._device}"
