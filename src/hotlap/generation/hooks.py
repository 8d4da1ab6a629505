"""Getting between a job and Hugging Face's `generate`, without importing transformers.

A *generation* is one outermost call of `generate`. It prepares its inputs and options, and then
makes one *decoding*, which is the loop over tokens. Whisper makes one for each stretch of audio.
The classes are patched for good, and behave as before for a model that nobody asked about.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch import nn

from hotlap.basics.importing import when_imported
from hotlap.pytorch.calls import Forward, calling

_MIXIN_MODULE = "transformers.generation.utils"
_DECODING_METHODS = {"_sample": "tokens", "_beam_search": "beams", "_assisted_decoding": "drafts"}


@dataclass(frozen=True)
class Generation:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Decoding:
    """With beams or several sequences for a prompt, each of its rows is there that many times."""

    # "tokens" for greedy decoding and sampling, "beams", or "drafts" with an assistant.
    kind: str
    model: Any
    # The prompt, or for an encoder-decoder the decoder's first tokens.
    input_ids: torch.Tensor
    processors: Any
    stopping: Any
    config: Any
    # The model's other arguments, and the `streamer` if there is one.
    kwargs: dict[str, Any]


# Each is given what comes next, and returns what that does, or the same by other means.
Observer: TypeAlias = Callable[[Generation, Callable[[], Any]], Any]
Decoder: TypeAlias = Callable[[Decoding, Callable[[Decoding], Any]], Any]
Tuning: TypeAlias = Callable[[Generation], AbstractContextManager[Any]]

_OBSERVERS: list[Observer] = []
_TUNINGS: weakref.WeakKeyDictionary[nn.Module, Sequence[Tuning]] = weakref.WeakKeyDictionary()


class _Running(threading.local):
    def __init__(self) -> None:
        self.models: list[nn.Module] = []
        self.decoders: list[tuple[nn.Module, Decoder]] = []


_RUNNING = _Running()


@functools.cache
def install() -> None:
    when_imported(_MIXIN_MODULE, _patch)


def generators_in(model: nn.Module) -> dict[str, nn.Module]:
    """The parts that have Hugging Face's `generate`, by name. The model itself is ""."""
    mixin = getattr(sys.modules.get(_MIXIN_MODULE), "GenerationMixin", ())
    return {name: part for name, part in model.named_modules() if isinstance(part, mixin)}


def is_generating() -> bool:
    return bool(_RUNNING.models)


def tune(model: nn.Module, tunings: Sequence[Tuning]) -> None:
    """From now on, each of the model's generations runs within these. They mustn't hold it."""
    if tunings:
        install()
    _TUNINGS[model] = tunings


def tunings_of(model: nn.Module) -> Sequence[Tuning]:
    return _TUNINGS.get(model, ())


@contextmanager
def untuned(model: nn.Module) -> Iterator[None]:
    """The model and its parts are without a recipe, in their generations and their calls."""
    with ExitStack() as stack:
        for part in generators_in(model).values():
            stack.callback(_TUNINGS.__setitem__, part, _TUNINGS.pop(part, ()))
            stack.enter_context(calling(part, None))
        yield


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Every generation that begins within the block goes through `observer`."""
    install()
    _OBSERVERS.append(observer)
    try:
        yield
    finally:
        _OBSERVERS.remove(observer)


@contextmanager
def decoding_by(model: nn.Module, decoder: Decoder) -> Iterator[None]:
    """This thread's decodings go through `decoder`, after those of enclosing blocks."""
    install()
    _RUNNING.decoders.append((model, decoder))
    try:
        yield
    finally:
        _RUNNING.decoders.pop()


@contextmanager
def all_decoding_by(model: nn.Module, decoder: Decoder) -> Iterator[None]:
    """Also those of its parts, to which a model such as BLIP leaves the decoding."""
    with ExitStack() as stack:
        for part in generators_in(model).values():
            stack.enter_context(decoding_by(part, decoder))
        yield


def enter(generation: Generation, run: Callable[[], Any]) -> Any:
    """A script's attachment replaces this, to find the model before it runs."""
    return run()


def _patch(module: ModuleType) -> None:
    mixin = module.GenerationMixin
    for name, kind in _DECODING_METHODS.items():
        setattr(mixin, name, _decoding_method(getattr(mixin, name), kind))

    def wrap_generate(kind: type[Any]) -> None:
        if "generate" in vars(kind):
            kind.generate = _generate_method(kind.generate)
        for child in kind.__subclasses__():
            wrap_generate(child)

    def on_subclass(kind: type[Any], /, **options: Any) -> None:
        super(mixin, kind).__init_subclass__(**options)
        wrap_generate(kind)

    wrap_generate(mixin)
    mixin.__init_subclass__ = classmethod(on_subclass)


def _generate_method(plain: Forward) -> Forward:
    @functools.wraps(plain)
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, nn.Module) or any(each is model for each in _RUNNING.models):
            return plain(model, *args, **kwargs)
        generation = Generation(model, args, kwargs)
        if is_generating():
            return _tuned(plain, generation)
        return enter(generation, lambda: _observed(plain, generation))

    return generate


def _observed(plain: Forward, generation: Generation) -> Any:
    run = functools.partial(_tuned, plain, generation)
    for observer in reversed(_OBSERVERS):
        run = functools.partial(observer, generation, run)
    return run()


def _tuned(plain: Forward, generation: Generation) -> Any:
    with ExitStack() as stack:
        _RUNNING.models.append(generation.model)
        stack.callback(_RUNNING.models.pop)
        for tuning in _TUNINGS.get(generation.model, ()):
            stack.enter_context(tuning(generation))
        return plain(generation.model, *generation.args, **generation.kwargs)


def _decoding_method(plain: Forward, kind: str) -> Forward:
    def decode_plainly(given: Decoding) -> Any:
        options = given.processors, given.stopping, given.config
        return plain(given.model, given.input_ids, *options, **given.kwargs)

    @functools.wraps(plain)
    def decode(
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        run = decode_plainly
        for owner, decoder in reversed(_RUNNING.decoders):
            if owner is model:
                run = _followed_by(decoder, run)
        options = logits_processor, stopping_criteria, generation_config
        return run(Decoding(kind, model, input_ids, *options, kwargs))

    return decode


def _followed_by(decoder: Decoder, rest: Callable[[Decoding], Any]) -> Any:
    return lambda decoding: decoder(decoding, rest)
