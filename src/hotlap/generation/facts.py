"""What a job's generations are like, for the knobs to find their opportunities in."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from hotlap.generation import hooks
from hotlap.generation.beams import copies_in
from hotlap.generation.ctranslate.requests import Refused, request_for
from hotlap.generation.encoding import encoding_once
from hotlap.generation.hooks import Decoding, Generation
from hotlap.machine import devices
from hotlap.pytorch.tensors import count_values

# About how many tokens of a prompt cost as much as one new token.
PROMPT_TOKENS_FOR_ONE = 16
# And how many frames of audio as much as one token of a prompt.
_FRAMES_FOR_A_TOKEN = 4


@dataclass(frozen=True)
class Generating:
    """Of one decoding."""

    is_encoder_decoder: bool
    dtype: torch.dtype
    prompts: int
    beams: int
    samples: bool
    prompt_tokens: int
    new_tokens: int
    # Why CTranslate2 can't give the same tokens, and why it can't decode this at all.
    engine_differs: str
    engine_refuses: str
    # The beams or sampled sequences that each prompt has.
    copies: int = 1
    # The share of the generation's time that went on encoding the same input again.
    encodes_again: float = 0.0


@contextmanager
def noting(found: list[Generating]) -> Iterator[None]:
    """Add to `found` each decoding that is made within the block."""
    began, repeated = time.perf_counter(), 0.0

    def decode(decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        differs, refuses = (_refusal(decoding, is_exact) for is_exact in (True, False))
        result = run(decoding)
        config, (rows, length) = decoding.config, decoding.input_ids.shape
        found.append(
            Generating(
                is_encoder_decoder=decoding.model.config.is_encoder_decoder,
                dtype=decoding.model.dtype,
                prompts=rows // copies_in(decoding),
                beams=config.num_beams,
                samples=bool(config.do_sample),
                prompt_tokens=length,
                new_tokens=sequences_of(result).shape[1] - length,
                engine_differs=differs,
                engine_refuses=refuses,
                copies=copies_in(decoding),
                encodes_again=repeated / (time.perf_counter() - began),
            )
        )
        return result

    def observe(generation: Generation, run: Callable[[], Any]) -> Any:
        nonlocal began, repeated
        began, repeated = time.perf_counter(), 0.0

        def time_repeat(encode: Callable[[], Any]) -> Any:
            nonlocal repeated
            start, output = time.perf_counter(), encode()
            devices.synchronize(devices.device_of(generation.model))
            repeated += time.perf_counter() - start
            return output

        with (
            hooks.all_decoding_by(generation.model, decode),
            encoding_once(generation.model, time_repeat, only_counts=True),
        ):
            return run()

    with hooks.observing(observe):
        yield


def sequences_of(result: Any) -> torch.Tensor:
    """The tokens in what `generate` or a decoding returned."""
    return result if isinstance(result, torch.Tensor) else result["sequences"]


def prompt_of(generation: Generation) -> torch.Tensor | None:
    names = "inputs", getattr(generation.model, "main_input_name", ""), "input_ids"
    given = [*generation.args[:1], *map(generation.kwargs.get, names)]
    return next((each for each in given if isinstance(each, torch.Tensor)), None)


def work_of(generation: Generation, result: Any) -> int:
    """In new tokens. Dividing by it lets steps with long and short texts be compared."""
    prompt, made = prompt_of(generation), sequences_of(result).numel()
    read = count_values(prompt)
    if prompt is not None and prompt.is_floating_point():
        read = len(prompt) * prompt.shape[-1] // _FRAMES_FOR_A_TOKEN
    elif not generation.model.config.is_encoder_decoder:  # type: ignore[union-attr]
        made -= read
    return max(1, made + read // PROMPT_TOKENS_FOR_ONE)


def work_of_call(rows: int, length: int) -> int:
    """The same of one call in a loop, which is given `length` tokens for each text."""
    return rows + rows * length // PROMPT_TOKENS_FOR_ONE


def _refusal(decoding: Decoding, is_exact: bool) -> str:
    try:
        request_for(decoding, is_exact)
    except Refused as refusal:
        return str(refusal)
    return ""
