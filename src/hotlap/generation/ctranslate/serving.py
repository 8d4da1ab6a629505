"""One generation in CTranslate2. Whatever the engine refuses goes on in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hotlap.generation import hooks
from hotlap.generation.ctranslate.decoders import Decoder, Hypothesis, Speech
from hotlap.generation.ctranslate.requests import Refused, Request
from hotlap.generation.hooks import Decoding, Generation
from hotlap.generation.wrapping import wrapping
from hotlap.pytorch.calls import Forward

_ENCODER_ARGUMENTS = {"input_ids", "input_features", "attention_mask", "return_dict"}
# With these, `generate` hands the encoder's output to code that is not the model's.
_OTHER_READERS = ("assistant_model", "custom_generate", "return_dict_in_generate")


class Serving:
    """`decoder()` and `request_for` raise Refused, and `on_result` is told why, or else ""."""

    def __init__(
        self,
        generation: Generation,
        decoder: Callable[[], Decoder],
        request_for: Callable[[Decoding], Request],
        on_result: Callable[[str], None],
    ) -> None:
        self._generation, self._decoder = generation, decoder
        self._request_for, self._on_result = request_for, on_result
        # For text: the encoder's call, which is put off in the hope that the engine will make it.
        self._postponed: tuple[Forward, dict[str, Any]] | None = None
        # For speech: the last features, and what the engine's encoder made of them.
        self._encoded: tuple[torch.Tensor, torch.Tensor] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        model: Any = self._generation.model
        has_readers = any(self._generation.kwargs.get(name) for name in _OTHER_READERS)
        with ExitStack() as stack:
            stack.enter_context(hooks.decoding_by(model, self._decode))
            if model.config.is_encoder_decoder and not has_readers:
                stack.enter_context(wrapping(model.get_encoder(), self._encode, takes_args=True))
                stack.enter_context(wrapping(model, self._call, takes_args=True))
            yield

    def _encode(self, encode: Forward, kwargs: dict[str, Any], *args: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        model: Any = self._generation.model
        given = {name: v for name, v in kwargs.items() if v is not None and v is not False}
        features = args[0] if args else given.get("input_features")
        if not given.keys() <= _ENCODER_ARGUMENTS or self._postponed or model.training:
            return encode(*args, **kwargs)
        if model.config.model_type == "whisper" and features is not None:
            hidden = self._speech_states(features)
        elif not args and "input_ids" in given:
            self._postponed = encode, kwargs
            shape = *given["input_ids"].shape, model.config.hidden_size
            hidden = torch.full((), torch.nan, dtype=model.dtype).expand(shape)
        else:
            hidden = None
        if hidden is None:
            return encode(*args, **kwargs)
        return BaseModelOutput(last_hidden_state=hidden)  # type: ignore[arg-type]

    def _speech_states(self, features: torch.Tensor) -> torch.Tensor | None:
        """Detecting the language asks for the same again."""
        config: Any = self._generation.model.config
        if features.shape[1:] != (config.num_mel_bins, 2 * config.max_source_positions):
            return None  # for PyTorch to explain
        if not (self._encoded and torch.equal(self._encoded[0], features)):
            try:
                decoder = self._decoder()
            except Refused:
                return None
            assert isinstance(decoder, Speech)
            self._encoded = features.clone(), decoder.encode(features).to(features.dtype)
        return self._encoded[1]

    def _call(self, call: Forward, kwargs: dict[str, Any], *args: Any) -> Any:
        self._catch_up(kwargs)
        return call(*args, **kwargs)

    def _catch_up(self, kwargs: dict[str, Any]) -> None:
        """PyTorch is about to read the encoder's output after all."""
        if self._postponed and (outputs := kwargs.get("encoder_outputs")) is not None:
            (encode, given), self._postponed = self._postponed, None
            hidden = encode(**given).last_hidden_state
            copies = len(outputs.last_hidden_state) // len(hidden)
            outputs["last_hidden_state"] = hidden.repeat_interleave(copies, 0)

    def _decode(self, decoding: Decoding, plain: Callable[[Decoding], Any]) -> Any:
        try:
            request = self._request_for(decoding)
            source, watcher = self._source(decoding, request), _Watcher(request, decoding)
            found = self._decoder().decode(request, source, watcher if request.is_watched else None)
        except Refused as refusal:
            self._on_result(str(refusal))
            self._catch_up(decoding.kwargs)
            return plain(decoding)
        self._postponed = None
        watcher.end()
        self._on_result("")
        return _sequences(decoding, request, found)

    def _source(self, decoding: Decoding, request: Request) -> Any:
        if not decoding.model.config.is_encoder_decoder:
            return None
        if decoding.model.config.model_type == "whisper":
            return decoding.kwargs["encoder_outputs"][0][:: request.beams]
        if self._postponed is None:
            raise Refused("CTranslate2 can't honour other input for the encoder than tokens")
        given = self._postponed[1]
        ids, mask = given["input_ids"], given.get("attention_mask")
        real = torch.ones_like(ids).bool() if mask is None else mask.bool()
        if not (real[:, 0].all() and (real[:, 1:] <= real[:, :-1]).all()):
            raise Refused("CTranslate2 can't honour padding on the left of an encoder's input")
        limit = getattr(decoding.model.config, "max_position_embeddings", None)
        if limit and ids.shape[1] > limit:
            raise Refused("CTranslate2 can't honour more tokens than the model has positions")
        copies = len(request.prompts) // len(ids)
        rows = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        return [row for row in rows for _ in range(copies)]


class _Watcher:
    """Gives each token of one sequence to the streamer and the criteria, in the engine's thread."""

    def __init__(self, request: Request, decoding: Decoding) -> None:
        self._request, self._ids = request, decoding.input_ids
        self._error: BaseException | None = None

    def __call__(self, token: int) -> bool:
        self._ids = torch.cat([self._ids, torch.tensor([[token]])], 1)
        try:
            if self._request.streamer is not None:
                self._request.streamer.put(torch.tensor([token]))
            return any([bool(each(self._ids, None)) for each in self._request.criteria])  # noqa: C419
        except BaseException as error:
            self._error = error
            return True

    def end(self) -> None:
        if self._error:
            raise self._error
        if self._request.streamer is not None:
            self._request.streamer.end()


def _sequences(decoding: Decoding, request: Request, found: list[Hypothesis]) -> torch.Tensor:
    """As transformers lays them out: the prompt with its padding, the new tokens, more padding."""
    rows, pad = [each.tokens for each in found], decoding.config._pad_token_tensor
    pad = request.end_tokens[0] if pad is None else int(pad)
    if decoding.kind == "beams":
        pad = pad or request.end_tokens[0]
    if request.forced_last is not None:
        rows = [
            [*r[:-1], request.forced_last] if len(r) == request.most_tokens else r for r in rows
        ]
    longest = max(map(len, rows))
    new = torch.tensor([row + [pad] * (longest - len(row)) for row in rows])
    prompts = decoding.input_ids[:: request.beams].repeat_interleave(request.returned_beams, 0)
    return torch.cat([prompts, new], 1)
