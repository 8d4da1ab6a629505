"""A log of the calls that a job makes to its models from outside, and of each `generate`.

It costs a few microseconds a token, too little to change the step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from hotlap.generation import hooks
from hotlap.generation.batching import Sample, sample_of
from hotlap.generation.cache_sizes import cache_bytes
from hotlap.generation.hooks import Decoding, Generation
from hotlap.generation.loops import CACHED, GROWN, Follower, Link
from hotlap.profiling.sites import Site
from hotlap.pytorch.calls import Forward, calling, get_call
from hotlap.runners.stepper import Stepper


@dataclass
class LoggedCall:
    # None for a whole decoding in which no model was called, as under an engine.
    site: Site | None
    link: Link | None
    # Positions among the stamps.
    start: int
    end: int = 0


@dataclass
class LoggedStep:
    calls: list[LoggedCall] = field(default_factory=list)
    # The start and the end of each `generate`.
    spans: list[tuple[int, int]] = field(default_factory=list)


class GenerationLog:
    """With `surveys` it also sizes the cache and keeps a sample, which takes time."""

    def __init__(self, runner: Stepper, sites: Sequence[Site], surveys: bool = False) -> None:
        self._runner, self._sites, self._surveys = runner, sites, surveys
        self.stamps: list[Any] = []
        self.steps: list[LoggedStep] = []
        self.cache_bytes = 0
        self.sample: Sample | None = None
        self._follower, self._is_inside = Follower(), False
        # The one that is running, and how often it has called its model.
        self._decoding: Decoding | None = None
        self._rounds = 0

    @contextmanager
    def logging(self) -> Iterator[None]:
        with ExitStack() as stack:
            for site in self._sites:
                for module in (site.module, *_hidden_encoders(site)):
                    stack.enter_context(calling(module, self._logged(site, get_call(module))))
            stack.enter_context(hooks.observing(self._generate))
            stack.enter_context(self._runner.before_steps(lambda: self.steps.append(LoggedStep())))
            yield

    def _stamp(self) -> int:
        self.stamps.append(self._runner.timer.stamp())
        return len(self.stamps) - 1

    def _logged(self, site: Site, inner: Forward) -> Forward:
        module, follower = site.module, self._follower

        def logged(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._is_inside:
                return inner(*args, **kwargs)
            carried = follower.carried(module, args, kwargs) if self._surveys else []
            is_followed = self._surveys or not hooks.is_generating()
            link = follower.link(module, args, kwargs) if is_followed else None
            link = self._link_in_generate(site) if hooks.is_generating() else link
            self.steps[-1].calls.append(call := LoggedCall(site, link, self._stamp()))
            self._is_inside = True
            try:
                output = inner(*args, **kwargs)
            finally:
                self._is_inside, call.end = False, self._stamp()
            if is_followed:
                follower.returned(module, output)
            if self._surveys and link and link.kind == CACHED:
                self.cache_bytes = max(self.cache_bytes, cache_bytes(module, carried))
            return output

        return logged

    def _link_in_generate(self, site: Site) -> Link | None:
        if not (decoding := self._decoding) or site.module is not decoding.model:
            return None
        first, self._rounds = _first_link(decoding), self._rounds + 1
        if self._rounds == 1:
            return first
        if decoding.kwargs.get("use_cache", True):
            return Link(CACHED, first.rows, 1)
        return Link(GROWN, first.rows, first.length + self._rounds - 1)

    def _generate(self, generation: Generation, run: Callable[[], Any]) -> Any:
        step = self.steps[-1]
        if self._surveys and not step.spans:
            self.sample = sample_of(generation)
        if self._is_inside:  # the `forward` that calls `generate` is no call of the model
            self._is_inside = False
            step.calls.pop()
        start = self._stamp()
        try:
            with hooks.decoding_by(generation.model, self._decode):
                return run()
        finally:
            step.spans.append((start, self._stamp()))

    def _decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        start, self._decoding, self._rounds = self._stamp(), decoding, 0
        try:
            return run(decoding)
        finally:
            self._decoding = None
            if not self._rounds:
                whole = LoggedCall(None, _first_link(decoding), start, self._stamp())
                self.steps[-1].calls.append(whole)


def _hidden_encoders(site: Site) -> list[nn.Module]:
    """A recipe may make the model one block, whose encoder `generate` still calls by itself."""
    models: list[Any] = list(hooks.generators_in(site.module).values()) if site.by_recipe else []
    return [model.get_encoder() for model in models if model.config.is_encoder_decoder]


def _first_link(decoding: Decoding) -> Link:
    config, (rows, length) = decoding.config, decoding.input_ids.shape
    return Link("", rows // max(config.num_beams, config.num_return_sequences), length)
