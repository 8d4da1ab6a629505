"""The batched input pipeline."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from hotlap.data.batched import BatchedImages, already_batched
from hotlap.data.fetching.dataset import with_batching
from hotlap.data.fetching.shared import Tally
from hotlap.data.fetching.transforms import INDEXED, TRANSFORMED, Batching
from hotlap.data.fetching.trying import check_fetching
from hotlap.data.images import ImageDataset
from hotlap.data.loaders.streams import has_indices
from hotlap.data.sources import reconfigured
from hotlap.errors import Rejected
from hotlap.knobs.base import NO_EFFECT, Code, Context, Knob
from hotlap.knobs.opportunities import Opportunity, relieving, waiting_for_data
from hotlap.knobs.situation import Situation
from hotlap.machine.flags import seeded
from hotlap.recipe import Mode, Value
from hotlap.results.schema import Risk

_COMPARED_IMAGES = 16
_WORTH_SAVING = 0.018
_DRAWS = 256
_STANDARD_ERRORS = 6


class Pipeline(Knob):
    name = "pipeline"
    summary = "Crop, flip, normalise or index whole batches instead of each sample"
    choices = ("per-image", "batched")
    order = 24  # after the settings that decide where a batch is made
    why_no_opportunity = "the step hardly waits for data that could be prepared in batches"

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._images: BatchedImages | None = None
        self._batching = Batching(Tally(lambda message: context.on_fall_back(self.name, message)))
        self._first: DataLoader[Any] | None = None
        self._device = torch.device("cpu")

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "same distribution"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if situation.has_loader else "pipeline needs a DataLoader or a Dataset"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        waiting = waiting_for_data(situation)
        part = situation.savings.batching if situation.decoding_seconds is None else 0.9
        # A small part of the step may be a large one of what the cache leaves.
        left = 1 - situation.savings.cache * waiting.share
        is_worth_it = part * waiting.share > _WORTH_SAVING * left
        found = relieving({cls.name: "batched"}, waiting, part)
        return [replace(found, outlasts_cache=situation.decoding_seconds is None)] * is_worth_it

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return situation.decoding_seconds or 0.0

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        advice = (
            "# For pipeline=batched by hand, keep any images decoded, as one uint8 tensor,",
            "# and crop, flip and normalise each batch at once instead of each image.",
            "# Index a TensorDataset's tensors with a whole batch's indices.",
        )
        return Code(process=advice)

    def on_model(self, model: nn.Module) -> None:
        context = self.context
        is_moved_by_script = context.is_script and context.recipe.get("copy_ahead") != "on"
        self._batching.waits_for_gpu = is_moved_by_script and context.device.type == "cuda"

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        if not (isinstance(loader, DataLoader) and has_indices(loader)):
            return loader
        if not loader._auto_collation:
            return loader
        # A script moves its own batches, and may first use them on the CPU.
        in_step = not (loader.num_workers or loader.pin_memory or self.context.is_script)
        is_collated = loader.collate_fn is default_collate
        self._device = self.context.device if in_step and is_collated else torch.device("cpu")
        if type(loader.dataset) is ImageDataset and is_collated:
            self._images = BatchedImages(loader.dataset, self._device)
            return reconfigured(loader, dataset=self._images, collate_fn=already_batched)
        if self.context.recipe.get("copy_ahead") == "on":  # which pins them
            self._device = torch.device("cpu")
        if self._first is None:
            self._first = loader
        return with_batching(loader, self._batching, self._device)

    def check(self) -> str:
        if self._images is not None:
            return self._check_own_images(self._images)
        if problem := self._batching.tally.problem:
            raise Rejected(f"it {problem}")
        return "" if self._first is None else check_fetching(self._first, caches=False)

    def _check_own_images(self, batched: BatchedImages) -> str:
        ours, theirs = copy.copy(batched), copy.copy(batched.source)
        ours.source, augmented = theirs, theirs.augment

        def both(indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
            images, labels = ours.__getitems__(indices)
            expected, expected_labels = zip(*(theirs[index] for index in indices), strict=True)
            if labels.tolist() != list(expected_labels):
                raise Rejected("the batched pipeline gives other labels")
            return images.cpu(), torch.stack(expected)

        theirs.augment = False
        images, expected = both(list(range(0, len(ours), max(1, len(ours) // _COMPARED_IMAGES))))
        if not (largest := float((images - expected).abs().max())) <= ours.rounding:  # or NaN
            raise Rejected(f"without augmentation, batched images differ by {largest:.2g}")
        if augmented:
            theirs.augment = True
            with seeded(0):  # the mean brightness in a coarse grid moves with crops and flips
                grids = [torch.nn.functional.adaptive_avg_pool2d(x, 4) for x in both([0] * _DRAWS)]
            error = ((grids[0].var(0) + grids[1].var(0)) / _DRAWS).sqrt()
            gap = (grids[0].mean(0) - grids[1].mean(0)).abs()
            if not (gap <= _STANDARD_ERRORS * error + ours.rounding).all():
                raise Rejected("with augmentation, batched images have other statistics")
        return "images equal without augmentation" + (", and alike with it" if augmented else "")

    def read_back(self) -> str:
        tally = self._batching.tally
        if tally.problem:
            return f"{NO_EFFECT}it {tally.problem}"
        if self._images is not None or tally[TRANSFORMED]:
            is_moved = self._batching.waits_for_gpu
            return "whole batches" + ("" if is_moved else f", on {self._device}")
        if tally[INDEXED]:
            return "tensors are indexed once for each batch"
        return (
            f"{NO_EFFECT}no TensorDataset was read, and no transform ended in a way that it knows"
        )
