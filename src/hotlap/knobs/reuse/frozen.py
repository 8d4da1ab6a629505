"""Computing the frozen part of a model once for each sample."""

import copy
import weakref
from collections import deque
from typing import Any

import torch
from torch import nn

from hotlap.errors import Rejected
from hotlap.frozen.cached_model import CachedModel
from hotlap.frozen.store import Store, memory_limit
from hotlap.knobs.base import NO_EFFECT, Code, Role
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.reuse.eager_only import NEEDS_EAGER, EagerOnly, unless_compiling
from hotlap.knobs.situation import Situation
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import Forward, rehearsing
from hotlap.pytorch.closeness import least_exact_bound, worst_gap
from hotlap.pytorch.tensors import map_tensors, snapshot, tensors_in
from hotlap.recipe import Value

_LEAST_SHARE = 0.05
# Of the frozen part's time, over a job of ten epochs.
_SAVED = 0.85
_LEAST_BOUND = 1e-3
_ADVICE = """\
# By hand, run the frozen layers once, in eval mode, and train the rest on what they gave:
#     with torch.no_grad():
#         pairs = [(backbone(inputs), target) for inputs, target in loader]
#     features = torch.utils.data.TensorDataset(*map(torch.cat, zip(*pairs)))
#     loader = torch.utils.data.DataLoader(features, loader.batch_size, shuffle=True)
#     model = head"""


class Frozen(EagerOnly):
    name = "frozen"
    summary = "Compute the frozen part of a model once for each sample"
    choices = ("off", "cached")
    order = 45
    role = Role.KERNELS
    fills_cache = True
    needs_hotlap = True  # by hand it takes another loop, which `code` can only describe
    why_no_opportunity = "no large part of the model is frozen and sees the same inputs again"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        recording = situation.recording
        waste = recording.operators.waste
        share = waste.frozen * recording.phase_share("forward")
        found = Bottleneck(
            "frozen-layers",
            "Frozen layers compute the same values for each sample in every epoch. "
            "Compute them once.",
            f"they take {share:.0%} of the step",
            share,
        )
        suits = share >= _LEAST_SHARE and waste.do_inputs_repeat
        return [relieving({cls.name: "cached"}, found, _SAVED)] if suits else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(model=tuple(_ADVICE.splitlines()))

    def on_process(self) -> None:
        self._store = Store(memory_limit())
        self._models: weakref.WeakSet[CachedModel] = weakref.WeakSet()
        # In a trial: each model's latest calls, for `check`.
        self._calls: weakref.WeakKeyDictionary[CachedModel, deque[Any]]
        self._calls = weakref.WeakKeyDictionary()
        self._obstacle = "no part of the model is frozen and treats each sample alone"

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        if not self.runs_eagerly(model):
            self._obstacle = NEEDS_EAGER
            return forward
        cached = CachedModel(forward, model, self._store, self.give_way)
        self._models.add(cached)
        calls = self._calls[cached] = deque(maxlen=2)

        def cached_forward(*args: Any, **kwargs: Any) -> Any:
            if not self.context.is_real:
                calls.append((args, kwargs))
            return cached(*args, **kwargs)

        return unless_compiling(cached_forward, forward)

    def check(self) -> str:
        """A replayed batch has the same samples in the same places, which hides any mixing."""
        errors = [
            error
            for cached, calls in list(self._calls.items())
            if cached.hits + cached.misses
            and (error := _error_when_mixed(cached, calls)) is not None
        ]
        if not errors:
            return ""
        return f"cached values match in a batch of other neighbours (error {max(errors):.1e})"

    def cached_share(self, growth: float, samples: float) -> float:
        """A batch is served only if all its samples are kept, which shuffling makes rare."""
        store = self._store
        return float(not store.is_full and store.bytes * growth <= store.limit)

    def read_back(self) -> str:
        hits = sum(each.hits for each in self._models)
        calls = hits + sum(each.misses for each in self._models)
        if any(each.has_given_up for each in self._models) and not len(self._store):
            return f"{NO_EFFECT}the cache filled up, and few batches were all in it"
        if not calls:
            return NO_EFFECT + self._obstacle
        return (
            f"{len(self._store):,} results kept in {self._store.bytes / 2**20:.1f} MiB; "
            f"{hits:,} of {calls:,} calls skipped their frozen part"
        )


def _error_when_mixed(cached: CachedModel, calls: deque[Any]) -> float | None:
    """Against the model's own code, on a batch made of known samples in new places."""
    if not calls:
        return None
    first, last = calls[0], calls[-1]
    shapes = [[tensor.shape for tensor in tensors_in(call)] for call in (first, last)]
    if shapes[0] != shapes[1]:
        first = last
    count = next((shape[0] for shape in shapes[1] if shape), 0)
    others = tensors_in(first)

    def mixed(tensor: torch.Tensor) -> torch.Tensor:
        other = next(others)
        if not tensor.ndim or len(tensor) != count:
            return tensor
        batch = torch.cat([tensor[count // 2 :], other[: count // 2]])
        return torch.empty_like(tensor).copy_(batch)

    def outputs(forward: Forward, call: Any) -> list[torch.Tensor]:
        args, kwargs = copy.deepcopy(map_tensors(torch.Tensor.detach, call))
        with rehearsing(cached.model), seeded(0):
            return list(tensors_in(snapshot(forward(*args, **kwargs))))

    try:
        with torch.no_grad():
            batch = map_tensors(mixed, last)
        expected = outputs(cached.forward, batch)
    except Exception:  # the model's arguments don't all have the samples first
        return None
    for call in (first, last):
        outputs(cached, call)
    hits = cached.hits
    gap = worst_gap(outputs(cached, batch), expected)
    allowed = max(_LEAST_BOUND, least_exact_bound(expected))
    if gap.error > allowed:
        raise Rejected(f"with cached values in another order, {gap.described(allowed)}")
    return gap.error if cached.hits > hits else None


def prevented(situation: Situation) -> Bottleneck | None:
    """Frozen layers that could be computed once, if the job were a little different."""
    recording = situation.recording
    waste = recording.operators.waste
    obstacles = [*waste.obstacles]
    share = waste.blocked * recording.phase_share("forward")
    if not waste.do_inputs_repeat:
        obstacles.insert(0, "random augmentation")
        share += waste.frozen * recording.phase_share("forward")
    if share < _LEAST_SHARE or not obstacles:
        return None
    changes = ["drop the augmentation"] * (not waste.do_inputs_repeat)
    changes += ["call .eval() on the frozen layers"] * bool(waste.obstacles)
    return Bottleneck(
        "frozen-layers-vary",
        f"Frozen layers can't be computed just once, because of {' and '.join(obstacles)}. "
        f"If you {' and '.join(changes)}, which changes what is learned, frozen=cached skips them "
        "after the first epoch.",
        f"they take {share:.0%} of the step",
        share,
    )
