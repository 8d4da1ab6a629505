"""What the unchanged model makes of tokens that were chosen by other means.

`generate` prepares the call as usual. In place of each decoding, one pass over the given tokens
then shows what the model would have chosen at each of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hotlap.errors import Rejected
from hotlap.generation import hooks
from hotlap.generation.caches import CACHE_NAMES
from hotlap.generation.facts import sequences_of
from hotlap.generation.hooks import Decoding, Generation
from hotlap.pytorch.closeness import largest_value
from hotlap.pytorch.tensors import map_tensors

_OF_ONE_PASS = {*CACHE_NAMES, "cache_position", "streamer", "synced_gpus"}
_LEAST_TIE = 1e-3


@dataclass(frozen=True)
class Forced:
    """Log probabilities with a row for each sequence and a column for each new token."""

    chosen: torch.Tensor
    best: torch.Tensor
    # The mean and variance that `chosen` would have if the model had sampled it.
    expected: torch.Tensor
    variance: torch.Tensor
    # False for the padding after a sequence's end.
    real: torch.Tensor
    # Two tokens that are closer than this can change places by rounding alone.
    tie: float
    has_beams: bool
    length_penalty: float
    samples: bool

    @property
    def regret(self) -> torch.Tensor:
        """How far each real token was behind the model's own choice."""
        return (self.best - self.chosen)[self.real]

    @property
    def beam_scores(self) -> torch.Tensor:
        return self.chosen.where(self.real, 0).sum(1) / self.real.sum(1) ** self.length_penalty

    @property
    def beam_ties(self) -> torch.Tensor:
        """How far rounding can move each of those. The tokens' errors add up at random."""
        return self.tie * self.real.sum(1) ** (0.5 - self.length_penalty)


def force(generation: Generation, results: Sequence[Any]) -> list[Forced]:
    """`results` are what the generation's decodings gave, in order."""
    found: list[Forced] = []
    if not results:
        raise Rejected("a text differs, and the model decodes in a way that hotlap can't follow")

    def decode(decoding: Decoding, _: Callable[[Decoding], Any]) -> Any:
        if len(found) == len(results):
            raise Rejected("it decodes fewer stretches of the input than the baseline")
        result = results[len(found)]
        found.append(_forced(decoding, sequences_of(result).to(decoding.input_ids.device)))
        return result

    model: Any = generation.model
    with hooks.untuned(model), hooks.all_decoding_by(model, decode):
        model.generate(*generation.args, **generation.kwargs)
    return found


def _forced(decoding: Decoding, sequences: torch.Tensor) -> Forced:
    config, length = decoding.config, decoding.input_ids.shape[1]
    has_beams, rows = decoding.kind == "beams", torch.arange(len(sequences))
    if has_beams:
        rows = rows // config.num_return_sequences * config.num_beams
    if not torch.equal(sequences[:, :length], decoding.input_ids[rows]):
        raise Rejected("its text doesn't begin with the prompt")
    logits = _logits(decoding, sequences, rows)
    columns, finished = [], torch.zeros(len(rows), dtype=torch.bool, device=sequences.device)
    for at, scores in enumerate(logits.unbind(1), start=length):
        if finished.all():
            raise Rejected("its text goes on after the place where the baseline would stop")
        scores = scores.to(sequences.device, torch.float32, copy=True)
        if not has_beams:
            scores = decoding.processors(sequences[:, :at], scores)
        elif (_is_banned(decoding, sequences[:, : at + 1], scores) & ~finished).any():
            raise Rejected("its text has a token that the options ban there")
        columns.append((*_summary(scores.log_softmax(1), sequences[:, at]), ~finished))
        finished = finished | decoding.stopping(sequences[:, : at + 1], None)
    if not finished.all():
        raise Rejected("its text ends before the place where the baseline would stop")
    chosen, best, expected, variance, real = (torch.stack(c, 1) for c in zip(*columns, strict=True))
    tie = _LEAST_TIE + 2 * torch.finfo(logits.dtype).eps * largest_value(logits)
    penalty, samples = config.length_penalty, bool(config.do_sample)
    return Forced(chosen, best, expected, variance, real, tie, has_beams, penalty, samples)


def _is_banned(decoding: Decoding, sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Each sequence's last token. The processors are made for all of a prompt's beams."""
    beams, returned = decoding.config.num_beams, decoding.config.num_return_sequences
    banned = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    for rank in range(returned) if decoding.processors else ():
        ids, given = (t[rank::returned].repeat_interleave(beams, 0) for t in (sequences, scores))
        allowed = decoding.processors(ids[:, :-1], given).gather(1, ids[:, -1:])
        banned[rank::returned] = allowed[::beams, 0].isneginf()
    return banned


def _summary(scores: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    chances = scores.exp()
    finite = scores.where(chances > 0, 0)  # the square of a masked score would overflow
    mean = (chances * finite).sum(1)
    variance = (chances * finite**2).sum(1) - mean**2
    return scores.gather(1, tokens[:, None])[:, 0], scores.amax(1), mean, variance


def _logits(decoding: Decoding, sequences: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    model, (count, length) = decoding.model, decoding.input_ids.shape
    new, ids = sequences.shape[1] - length, sequences[:, :-1]
    given = {name: each for name, each in decoding.kwargs.items() if name not in _OF_ONE_PASS}
    given = map_tensors(lambda t: t[rows] if t.ndim and len(t) == count else t, given)
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    if (mask := given.get(f"{prefix}attention_mask")) is not None:
        given[f"{prefix}attention_mask"] = torch.cat([mask, mask.new_ones(len(ids), new - 1)], 1)
    if (positions := given.get("position_ids")) is not None:
        later = positions[..., -1:] + torch.arange(1, new, device=positions.device)
        given["position_ids"] = torch.cat([positions, later], -1)
    if "logits_to_keep" in given:
        given["logits_to_keep"] = new
    if not prefix and (embedded := given.get("inputs_embeds")) is not None:
        later = model.get_input_embeddings()(ids[:, length:])
        given["inputs_embeds"] = torch.cat([embedded, later], 1)
    given |= {"use_cache": False, "is_first_iteration": True}
    inputs = model.prepare_inputs_for_generation(ids, **given)
    logits: torch.Tensor = model(**inputs).logits[:, -new:]
    return logits
