"""Running a Compose so that its crops, flips and arithmetic are left for the whole batch."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image

from hotlap.data.fetching.patches import Place
from hotlap.data.fetching.pending import Draft, Pending, stacks_channels_last
from hotlap.data.fetching.rules import CONVERSIONS, V1, V2, Rule, rules_of
from hotlap.data.fetching.shared import Tally
from hotlap.data.fetching.unread import array_of, from_array

# Counts in the tally.
TRANSFORMED, INDEXED = 0, 1
# Each process also runs torchvision's own code for its first samples, and then now and again.
_FIRST_CHECKS, _CHECK_EVERY = 4, 1000


class Batching:
    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        # Those of the batch that is being fetched.
        self.made: list[Pending] = []
        self._rules: dict[type, Rule] = {}
        self._composes: list[type] = []
        self._uses: Counter[object] = Counter()
        self._layouts: dict[object, tuple[bool, bool]] = {}
        self._is_checking = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Batching, (self.tally,)

    def patches(self) -> dict[Place, Callable[..., Any]]:
        modules = tuple(name for name in (V1, V2) if name in sys.modules)
        is_usual = torch.get_default_dtype() is torch.float32
        if self.tally.problem or not (modules and is_usual):
            return {}
        self._rules, first = rules_of(modules), sys.modules[V1]
        self._composes = [sys.modules[name].Compose for name in modules]
        found: dict[Place, Callable[..., Any]] = {
            (Image, "fromarray"): from_array,
            (first.Compose, "__call__"): self._compose,
            (first.ToTensor, "__call__"): self._alone,
        }
        if V2 in modules:
            found[sys.modules[V2].Compose, "forward"] = self._compose
        return found

    def _compose(self, original: Any, compose: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or type(compose.transforms) not in (list, tuple):
            return original(compose, *args, **kwargs)
        stages, (sample,) = self._flattened(compose.transforms), args
        start, stop = self._known_stretch(stages)
        # What follows needs each sample's pixels, so only the batched end of a Compose waits.
        sample = self._as_given(stages[:start], sample)
        if _is_bytes(sample) and start < stop:
            sample = self._drafted(stages[start:stop], sample, is_last=stop == len(stages))
            start = stop
        return self._as_given(stages[start:], sample)

    def _flattened(self, stages: Sequence[Any]) -> list[Any]:
        flat = []
        for stage in stages:
            is_nested = type(stage) in self._composes and not _is_altered(stage)
            flat += self._flattened(stage.transforms) if is_nested else [stage]
        return flat

    def _alone(self, original: Any, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_checking or len(args) != 1 or type(stage) not in self._rules:
            return original(stage, *args, **kwargs)
        if not _is_bytes(args[0]):
            return original(stage, *args, **kwargs)
        return self._drafted([stage], args[0], is_last=True)

    def _as_given(self, stages: Sequence[Any], sample: Any) -> Any:
        for stage in stages:
            sample = stage(sample)
        return sample

    def _untouched(self, stages: Sequence[Any], sample: Any) -> Any:
        self._is_checking = True
        try:
            return self._as_given(stages, sample)
        finally:
            self._is_checking = False

    def _known_stretch(self, stages: Sequence[Any]) -> tuple[int, int]:
        """The first run of known stages in which an image becomes a tensor."""
        start, converts = 0, False
        for index, stage in enumerate(stages):
            rule = self._rules.get(type(stage))
            if rule and not _is_altered(stage):
                converts = converts or rule in CONVERSIONS
            elif converts:
                return start, index
            else:
                start = index + 1
        return (start, len(stages)) if converts else (0, 0)

    def _drafted(self, stages: Sequence[Any], image: Image.Image, is_last: bool) -> Any:
        if self.tally.problem:
            return self._untouched(stages, image)
        key = (image.mode, *map(type, stages))
        uses = self._uses[key]
        self._uses[key] = uses + 1
        is_checked = uses < _FIRST_CHECKS or not uses % _CHECK_EVERY
        before = torch.get_rng_state() if is_checked else None
        draft, done = Draft(array_of(image)), 0
        for stage in stages:
            if draft.erased or not self._rules[type(stage)](draft, stage):
                break
            done += 1
        if before is not None:
            expected = self._checked(stages[:done], image, draft, before, key)
            if self.tally.problem:
                return self._as_given(stages[done:], expected)
        if draft.kind is None:
            return self._as_given(stages[done:], _as_image(draft) if done else image)
        draft.layout = self._layouts.get(key, draft.layout)
        if done < len(stages) or not is_last:
            return self._as_given(stages[done:], draft.tensor())
        self.made.append(pending := Pending.of(draft))
        return pending

    def _checked(
        self, stages: Sequence[Any], image: Any, draft: Draft, before: torch.Tensor, key: object
    ) -> Any:
        """What torchvision itself makes of the image, from the same state of the generator."""
        after = torch.get_rng_state()
        torch.set_rng_state(before)
        expected = self._untouched(stages, image)
        if draft.kind is None:
            is_same = _as_image(draft).tobytes() == expected.tobytes()
        else:
            found = draft.tensor()
            is_same = type(found) is type(expected) and found.dtype == expected.dtype
            is_same = is_same and torch.equal(found, expected)
            self._layouts[key] = (
                not expected.is_contiguous() and expected.stride(0) == 1,
                stacks_channels_last(expected),
            )
        if not (is_same and torch.equal(after, torch.get_rng_state())):
            names = ", ".join(type(stage).__name__ for stage in stages)
            self.tally.give_way(f"gives way to torchvision, whose {names} gave another result")
        return expected


def _is_bytes(sample: object) -> bool:
    return isinstance(sample, Image.Image) and sample.mode in ("RGB", "L") and all(sample.size)


def _is_altered(stage: object) -> bool:
    own = vars(stage)
    hooks = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(hooks) or "forward" in own or "get_params" in own or "make_params" in own


def _as_image(draft: Draft) -> Image.Image:
    pixels = draft.tensor().permute(1, 2, 0).contiguous().numpy().tobytes()
    return Image.frombytes(
        "L" if draft.channels == 1 else "RGB", (draft.width, draft.height), pixels
    )
