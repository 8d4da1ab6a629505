"""Running a Compose so that its crops, flips and arithmetic are left for the whole batch."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from hotlap.data.fetching.drafts import Draft, Plan
from hotlap.data.fetching.patches import Place
from hotlap.data.fetching.pending import Pending, stacks_channels_last
from hotlap.data.fetching.rules import V1, V2, plan_of, rules_of
from hotlap.data.fetching.shared import Tally
from hotlap.data.fetching.unread import array_of, from_array

# Counts in the tally.
TRANSFORMED, INDEXED = 0, 1
# Each process also runs torchvision's own code for its first samples, and then now and again.
_FIRST_CHECKS, _CHECK_EVERY = 4, 1000
_CHANNELS = {"RGB": 3, "L": 1}


class Batching:
    """What lasts from batch to batch, by the form of an image and the kinds of its transforms."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        # A script moves its own batches, which are then finished where they go.
        self.waits_for_gpu = False
        self.uses: Counter[object] = Counter()
        self.layouts: dict[object, tuple[bool, bool]] = {}


class _Form(NamedTuple):
    """Of an image of bytes."""

    channels: int
    height: int
    width: int
    # The class of tensor, or None for a PIL image.
    kind: type[torch.Tensor] | None = None
    has_channels_last: bool = False


def _form_of(image: Any) -> _Form | None:
    if isinstance(image, Image.Image):
        channels, (width, height) = _CHANNELS.get(image.mode), image.size
        return _Form(channels, height, width) if channels else None
    tagged = getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
    if type(image) not in (torch.Tensor, tagged):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        if image.dtype is torch.uint8 and image.ndim == 3 and image.is_cpu and len(image) in (1, 3):
            channels, height, width = image.shape
            return _Form(channels, height, width, type(image), image.stride(0) == 1)
    return None


def _pixels_of(image: Any) -> np.ndarray:
    """A tensor may be written to before its batch is finished, so it is copied."""
    if isinstance(image, Image.Image):
        return array_of(image)
    return np.from_dlpack(image.as_subclass(torch.Tensor)).transpose(1, 2, 0).copy("K")


class _Stages:
    """A transform as a flat list, for as long as none of its settings changes."""

    def __init__(self, transform: Any, modules: tuple[str, ...]) -> None:
        self._transform = transform  # so that its id stays its own
        self._composes = [sys.modules[name].Compose for name in modules]
        self._rules = rules_of(modules)
        self._settings: list[dict[str, Any]] = []
        is_compose = type(transform) not in self._rules
        stages = self._flattened(transform) if is_compose else [transform]
        known = [type(stage) in self._rules and not _is_altered(stage) for stage in stages]
        # Only the known end can wait for the batch: any other stage needs each sample's pixels.
        start = len(stages) - known[::-1].index(False) if not all(known) else 0
        self.head, self.end = stages[:start], stages[start:]
        self._settings += map(vars, self.end)
        self._before = [{key: _copied(each) for key, each in x.items()} for x in self._settings]
        self._plans: dict[object, Plan | None] = {}
        self.kinds = tuple(map(type, self.end))

    def are_unchanged(self) -> bool:
        try:
            return self._settings == self._before
        except (RuntimeError, ValueError):  # an array was replaced
            return False

    def plan(self, form: _Form) -> Plan | None:
        if form not in self._plans:
            empty = Plan(form.channels, form.height, form.width, kind=form.kind)
            self._plans[form] = plan_of(self.end, empty, self._rules)
        return self._plans[form]

    def _flattened(self, compose: Any) -> list[Any]:
        self._settings.append(vars(compose))
        flat = []
        for stage in compose.transforms:
            is_nested = type(stage) in self._composes and not _is_altered(stage)
            flat += self._flattened(stage) if is_nested and _is_listed(stage) else [stage]
        return flat


class Fetch:
    """The transforms' calls for one batch."""

    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self._modules = tuple(name for name in (V1, V2) if name in sys.modules)
        self._stages: dict[int, _Stages] = {}
        self._is_inside = False
        self.made: list[Pending] = []

    def patches(self) -> dict[Place, Callable[..., Any]]:
        is_usual = torch.get_default_dtype() is torch.float32
        if self._batching.tally.problem or not (self._modules and is_usual):
            return {}
        found: dict[Place, Callable[..., Any]] = {
            (Image, "fromarray"): from_array,
            (sys.modules[V1].Compose, "__call__"): self._call,
            (sys.modules[V1].ToTensor, "__call__"): self._call,
        }
        if V2 in self._modules:
            found[sys.modules[V2].Compose, "forward"] = self._call
        return found

    def _call(self, original: Any, transform: Any, /, *args: Any, **kwargs: Any) -> Any:
        stages = self._stages.get(id(transform))
        if self._is_inside or len(args) != 1 or kwargs:
            return original(transform, *args, **kwargs)
        if stages is None or not stages.are_unchanged():
            if not (type(transform) is sys.modules[V1].ToTensor or _is_listed(transform)):
                return original(transform, *args)
            stages = self._stages[id(transform)] = _Stages(transform, self._modules)
        image = self._as_given(stages.head, args[0]) if stages.head else args[0]
        form = _form_of(image)
        if form and (plan := stages.plan(form)) and not self._batching.tally.problem:
            key = (form.channels, form.kind, form.has_channels_last, stages.kinds)
            return self._drafted(stages, plan, image, key)
        return self._as_given(stages.end, image)

    def _as_given(self, stages: Sequence[Any], sample: Any) -> Any:
        self._is_inside = True
        try:
            for stage in stages:
                sample = stage(sample)
        finally:
            self._is_inside = False
        return sample

    def _drafted(self, stages: _Stages, plan: Plan, image: Any, key: object) -> Any:
        batching = self._batching
        uses = batching.uses[key]
        batching.uses[key] = uses + 1
        is_checked = uses < _FIRST_CHECKS or not uses % _CHECK_EVERY
        before = torch.get_rng_state() if is_checked else None
        draft = Draft(plan, _pixels_of(image))
        if before is not None:
            after = torch.get_rng_state()
            torch.set_rng_state(before)
            expected = self._as_given(stages.end, image)
            if not (_is_same(draft.tensor(), expected) and after.equal(torch.get_rng_state())):
                names = ", ".join(kind.__name__ for kind in stages.kinds)
                batching.tally.give_way(f"gives way to torchvision: {names} gave another result")
                return expected
            is_last = not expected.is_contiguous() and expected.stride(0) == 1
            batching.layouts[key] = is_last, stacks_channels_last(expected)
        plan.layout = batching.layouts.get(key, plan.layout)
        self.made.append(pending := Pending.of(draft))
        return pending


def _is_same(found: torch.Tensor, expected: Any) -> bool:
    return type(found) is type(expected) and found.dtype == expected.dtype and found.equal(expected)


def _is_listed(compose: object) -> bool:
    return type(vars(compose).get("transforms")) in (list, tuple)


def _is_altered(stage: object) -> bool:
    own = vars(stage)
    hooks = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(hooks) or not own.keys().isdisjoint(("forward", "get_params", "make_params"))


def _copied(setting: Any) -> Any:
    return setting.copy() if isinstance(setting, list | dict) else setting
