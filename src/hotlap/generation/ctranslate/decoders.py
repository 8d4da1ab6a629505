"""CTranslate2's three kinds of model, each taking a request and giving the new tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hotlap.generation.ctranslate.requests import Refused, Request

# Told each token as it is made. It returns True to stop there.
OnToken = Callable[[int], bool] | None

_PROBE_PROMPT, _PROBE_TOKENS = 24, 4


class Hypothesis(NamedTuple):
    # With the end token, if it came to one.
    tokens: list[int]
    score: float


def vocabulary_of(model: Any) -> list[str]:
    names = list(map(str, range(len(model.get_output_embeddings().weight))))
    if model.config.model_type == "whisper":  # the engine looks these up
        options = model.generation_config
        names[model.config.eos_token_id] = "<|endoftext|>"
        names[options.decoder_start_token_id] = "<|startoftranscript|>"
        names[options.no_timestamps_token_id] = "<|notimestamps|>"
    return names


def open_decoder(model: Any, folder: Path) -> "Decoder":
    if model.config.model_type == "whisper":
        return Speech(model, folder)
    return (Translator if model.config.is_encoder_decoder else Decoder)(model, folder)


class Decoder:
    """For a model that continues its prompt."""

    _probes = 3

    def __init__(self, model: Any, folder: Path) -> None:
        import ctranslate2

        self._library = ctranslate2
        self._engine = self._kind()(str(folder), intra_threads=torch.get_num_threads())
        self._is_seeded = False

    def decode(self, request: Request, source: Any, on_token: OnToken) -> list[Hypothesis]:
        """`source` is what an encoder-decoder reads, with a row for each prompt."""
        lengths = list(map(len, request.prompts))
        # It counts the rest of a longer prompt as new tokens.
        if (request.fewest_tokens or request.beams > 1) and len(set(lengths)) > 1:
            raise Refused("CTranslate2 can't honour these options for prompts of several lengths")
        # With no token to read ahead, it returns the other prompts as if it had made them.
        if min(lengths) == 1 < max(lengths):
            raise Refused("CTranslate2 can't honour a prompt of one token beside longer ones")
        results = self._engine.generate_batch(
            list(map(_names, request.prompts)),
            include_prompt_in_result=False,
            max_length=request.most_tokens + max(lengths) - min(lengths),
            min_length=request.fewest_tokens,
            **self._text_options(request, on_token),
        )
        return [
            Hypothesis(tokens[: request.most_tokens], score)
            for result in results
            for tokens, score in _scored(result.sequences_ids, result.scores)
        ]

    def error_against(self, model: Any) -> float:
        """In the mean log probability of a few tokens that it makes of random input."""
        draws = torch.Generator().manual_seed(0)
        return max(self._error_on_one(model, draws) for _ in range(self._probes))

    def _error_on_one(self, model: Any, draws: torch.Generator) -> float:
        size = len(model.get_output_embeddings().weight)
        ids = torch.randint(size, (1, _PROBE_PROMPT), generator=draws)
        prompt, source, inputs = self._probe_inputs(model, ids, draws)
        request = Request([prompt], _PROBE_TOKENS, [size - 1], length_penalty=0, is_scored=True)
        ((tokens, score),) = self.decode(request, source, None)
        name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        logits = model.forward(**inputs, **{name: torch.tensor([prompt + tokens[:-1]])}).logits
        chances = logits[0, -len(tokens) :].log_softmax(1)
        return abs(float(chances[range(len(tokens)), tokens].sum()) - score) / len(tokens)

    def _probe_inputs(
        self, model: Any, ids: torch.Tensor, draws: torch.Generator
    ) -> tuple[list[int], Any, dict[str, Any]]:
        return ids[0].tolist(), None, {}

    def _kind(self) -> Any:
        return self._library.Generator

    def _options(self, request: Request) -> dict[str, Any]:
        if request.samples and not self._is_seeded:  # the engine heeds only its first seed
            self._library.set_random_seed(int(torch.randint(2**31, ())))
            self._is_seeded = True
        return {
            "beam_size": request.beams,
            "num_hypotheses": request.returned_beams,
            "length_penalty": request.length_penalty,
            "no_repeat_ngram_size": request.no_repeat_ngram_size,
            "return_scores": request.is_scored,
            "sampling_topk": request.top_k if request.samples else 1,
            "sampling_temperature": request.temperature,
        }

    def _text_options(self, request: Request, on_token: OnToken) -> dict[str, Any]:
        return self._options(request) | {
            "end_token": request.end_tokens,
            "return_end_token": True,
            "suppress_sequences": [[str(token)] for token in request.suppressed],
            "sampling_topp": request.top_p,
            "callback": (lambda step: on_token(step.token_id)) if on_token else None,
        }


class Translator(Decoder):
    """For an encoder-decoder of text."""

    def decode(self, request: Request, source: Any, on_token: OnToken) -> list[Hypothesis]:
        first = [] if request.forced_first is None else [request.forced_first]
        given = len(request.prompts[0]) - 1
        if (given or first) and (request.is_watched or request.returned_beams > 1):
            raise Refused("CTranslate2 can't honour these options after forced tokens")
        results = self._engine.translate_batch(
            list(map(_names, source)),
            [_names(prompt + first) for prompt in request.prompts],
            max_input_length=0,
            max_decoding_length=given + request.most_tokens,
            min_decoding_length=given + request.fewest_tokens,
            **self._text_options(request, on_token),
        )
        return [
            Hypothesis(list(map(int, names[given:])), score)
            for result in results
            for names, score in _scored(result.hypotheses, result.scores)
        ]

    def _probe_inputs(
        self, model: Any, ids: torch.Tensor, draws: torch.Generator
    ) -> tuple[list[int], Any, dict[str, Any]]:
        return [model.generation_config.decoder_start_token_id], ids.tolist(), {"input_ids": ids}

    def _kind(self) -> Any:
        return self._library.Translator


class Speech(Decoder):
    """For Whisper. Its `source` is the encoder's output."""

    _probes = 1  # its encoder is slow

    def __init__(self, model: Any, folder: Path) -> None:
        super().__init__(model, folder)
        options = model.generation_config
        self._task = options.decoder_start_token_id, options.no_timestamps_token_id
        self._end = model.config.eos_token_id
        self._suppressed_at_first = list(options.begin_suppress_tokens or [])

    def encode(self, features: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.array(self._engine.encode(self._view(features))))

    def decode(self, request: Request, source: Any, on_token: OnToken) -> list[Hypothesis]:
        start, no_timestamps = self._task
        if request.is_watched or any((p[0], p[-1]) != self._task for p in request.prompts):
            raise Refused("CTranslate2 can't honour timestamps, a prompt or a streamer for Whisper")
        is_usual = request.suppressed_at_first in ([], self._suppressed_at_first)
        is_task = all(start <= token <= no_timestamps for p in request.prompts for token in p)
        if not (is_usual and is_task and (request.is_scored or request.end_tokens == [self._end])):
            raise Refused("CTranslate2 can't honour other special tokens than the model's")
        # It makes at most half of max_length.
        longest = max(2 * request.most_tokens, request.most_tokens + len(request.prompts[0]))
        results = self._engine.generate(
            self._view(source),
            request.prompts,
            max_length=longest,
            suppress_blank=bool(request.suppressed_at_first),
            suppress_tokens=request.suppressed,
            **self._options(request),
        )
        return [
            Hypothesis([*tokens, self._end][: request.most_tokens], score)
            for result in results
            for tokens, score in _scored(result.sequences_ids, result.scores)
        ]

    def _probe_inputs(
        self, model: Any, ids: torch.Tensor, draws: torch.Generator
    ) -> tuple[list[int], Any, dict[str, Any]]:
        shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
        features = torch.randn(shape, generator=draws) / 2
        return list(self._task), self.encode(features), {"input_features": features}

    def _kind(self) -> Any:
        return self._library.models.Whisper

    def _view(self, tensor: torch.Tensor) -> Any:
        return self._library.StorageView.from_array(tensor.detach().float().contiguous().numpy())


def _names(tokens: list[int]) -> list[str]:
    return list(map(str, tokens))


def _scored(sequences: list[Any], scores: list[float]) -> list[tuple[Any, float]]:
    return list(zip(sequences, scores or [0.0] * len(sequences), strict=True))
