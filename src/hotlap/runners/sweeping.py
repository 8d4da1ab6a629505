"""Sweeping a workload's data, before an engine or a file is handed back."""

import copy
import itertools
import random
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from hotlap.data import sources
from hotlap.data.batches import Call
from hotlap.knobs import registry
from hotlap.knobs.base import Context
from hotlap.knobs.settings import is_tuned
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import Forward, calling, rehearsing
from hotlap.pytorch.closeness import LOOSE_OUTPUT_BOUND, OUTPUT_BOUND, rounding_bound
from hotlap.pytorch.extremes import Case, Scan, scan
from hotlap.pytorch.sweep import Coverage, sweep
from hotlap.pytorch.tensors import map_tensors
from hotlap.runners.runner import Runner

# Of a step that calls the model in a loop: its first calls, and its last.
_FIRST_CALLS = 3


def allowed_error(context: Context, has_metric: bool, tolerance: float) -> float:
    """How far a recipe's outputs may be from those of the model's own code."""
    if "approximate" not in registry.risks(context.recipe, {}, "infer"):
        return rounding_bound(context.device)
    # The worst batch strays further than a typical one, which int8's search aims by.
    return max(LOOSE_OUTPUT_BOUND if has_metric else 2 * OUTPUT_BOUND, tolerance)


def scan_data(runner: Runner, seconds: float) -> Scan:
    """Each case's inputs are the calls of the model for one batch."""
    with seeded(0), torch.no_grad(), rehearsing(runner.model):
        streams = [_cases(runner, name, source) for name, source in _sources(runner).items()]
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*streams))
        return scan(filter(None, in_turns), seconds)


def batches_in_data(runner: Runner) -> int | None:
    lengths = list(map(sources.epoch_length, _sources(runner).values()))
    return None if None in lengths else sum(filter(None, lengths))


def sweep_calls(
    model: nn.Module, converted: Forward, found: Scan, allowed: float, seconds: float
) -> Coverage:
    """Holds `converted` to the model's own code, on cases whose inputs are lists of calls."""

    def ours(calls: list[Call]) -> list[Any]:
        return [converted(*call.args, **call.kwargs) for call in calls]

    def plain(calls: list[Call]) -> list[Any]:
        with ExitStack() as untuned:
            for module in tuned:
                untuned.enter_context(calling(module, None))
            return [model._call_impl(*call.args, **call.kwargs) for call in calls]

    tuned = list(filter(is_tuned, model.modules()))
    with seeded(0), torch.no_grad(), rehearsing(model):
        return sweep(found, ours, plain, allowed, seconds)


def _sources(runner: Runner) -> dict[str, Iterable[Any]]:
    found, workload = {"data": runner.data}, runner.workload
    if workload.val_data is not None and workload.val_data is not workload.data:
        found["val_data"] = sources.as_batches(workload.val_data, shuffle=False)
    return found


def _cases(runner: Runner, name: str, source: Iterable[Any]) -> Iterator[Case]:
    for index, batch in _spread_out(source):
        if calls := _calls_for(runner, batch):
            yield Case(f"batch {index + 1} of {name}", calls)


def _calls_for(runner: Runner, batch: Any) -> list[Call]:
    """The model runs only for a step of the user's, which may need its outputs to go on."""
    calls: list[Call] = []

    def noting(*args: Any, **kwargs: Any) -> Any:
        if not runner.workload.step:
            return calls.append(Call(args, kwargs))
        calls[_FIRST_CALLS:] = [map_tensors(torch.clone, Call(args, kwargs))]
        return runner.model._call_impl(*args, **kwargs)

    try:
        with calling(runner.model, noting):
            own = map_tensors(torch.clone, batch) if runner.workload.step else batch
            runner.infer(runner.transfer(own))
    except Exception:  # held-out data needn't suit the step
        return []
    return calls


def _spread_out(source: Iterable[Any]) -> Iterable[tuple[int, Any]]:
    """The very batches, with their indices, but in an order in which a few stand for all."""
    if isinstance(source, sources.Replayable):  # reading on would use them up
        source = source.head()
    if isinstance(source, list | tuple):
        return ((index, source[index]) for index in _ends_first(len(source)))
    source = sources.for_one_pass(source, mixed=False)
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return enumerate(source)
    batcher = source.batch_sampler
    if type(batcher) is not BatchSampler or not isinstance(batcher.sampler, Sized):
        return enumerate(source)
    batcher = copy.copy(batcher)
    if (generator := getattr(batcher.sampler, "generator", None)) is not None:
        batcher.sampler = copy.copy(batcher.sampler)
        vars(batcher.sampler)["generator"] = generator.clone_state()  # training may follow
    indices = list(batcher)
    order = _ends_first(len(indices))
    reordered = [indices[index] for index in order]
    loader = sources.reconfigured(source, batch_sampler=reordered, generator=None)
    return zip(order, loader, strict=False)


def _ends_first(count: int) -> list[int]:
    """Data is often sorted by length, and the last batch is often short."""
    middle = list(range(1, count - 1))
    random.Random(0).shuffle(middle)
    return [*sorted({0, count - 1}), *middle] if count else []
