"""The best few logits exactly, without reading the whole output layer in fp32.

An int8 copy gives every logit to within a bound. Only the tokens whose upper bound reaches the
lower bound of the best ones are computed in fp32. The others keep their estimates, which are
too low to be chosen.
"""

import torch
from torch.nn import functional as F

from hotlap.generation.hooks import Decoding
from hotlap.nn.matvec import Matrix

# A piece of this many rows stays in the processor's cache while it is rounded.
_PIECE = 256
# Of the vocabulary: the most tokens that may be asked for, and the most that are worth gathering.
_MOST_WANTED, _MOST_CANDIDATES = 1 / 100, 1 / 8
_KEEP_ORDER = (
    "TemperatureLogitsWarper",
    "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor",
)


class Screen:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, typical: torch.Tensor):
        """Hidden states share much of `typical`'s direction, so the error along it is taken out."""
        self._weight, self._bias = weight, bias
        self._direction = F.normalize(typical, dim=0)
        small = weight.new_empty(weight.shape, dtype=torch.int8)
        scales, self._errors, self._along = weight.new_empty(3, len(weight))
        for start in range(0, len(weight), _PIECE):
            rows = slice(start, start + _PIECE)
            scales[rows] = (weight[rows].abs().amax(1) / 127).clamp_(min=1e-30)
            small[rows] = rounded = (weight[rows] / scales[rows, None]).round_()
            error = weight[rows] - rounded.mul_(scales[rows, None])
            self._errors[rows], self._along[rows] = error.norm(dim=1), error @ self._direction
        self._estimate = Matrix(small, bias, scales)
        # The most that rounding can add to a sum, for each unit of the hidden state's length.
        eps, inner = torch.finfo(torch.float32).eps, weight.shape[1]
        self._rounding = inner * eps * float(weight.norm(dim=1).max())
        self._bias_rounding = 0.0 if bias is None else 2 * eps * float(bias.abs().max())

    def logits(self, hidden: torch.Tensor, wanted: int) -> torch.Tensor | None:
        """With the `wanted` highest of each row exact. None where too many tokens are close."""
        rows = hidden.reshape(-1, hidden.shape[-1])
        along = rows @ self._direction
        across = torch.addr(rows, along, self._direction, alpha=-1).norm(dim=1, keepdim=True)
        logits = self._estimate(rows).addr_(along, self._along)
        lower = torch.addcmul(logits, across, self._errors, value=-1)
        least = lower.amax(1, keepdim=True) if wanted == 1 else lower.topk(wanted).values[:, -1:]
        least -= 2 * (rows.norm(dim=1, keepdim=True) * self._rounding + self._bias_rounding)
        upper = torch.addcmul(logits, across, self._errors, out=lower)
        (candidates,) = (upper.sub_(least).amax(0) >= 0).nonzero(as_tuple=True)
        is_few = wanted <= len(candidates) <= _MOST_CANDIDATES * len(self._weight)
        if not (is_few and least.isfinite().all()):
            return None
        bias = None if self._bias is None else self._bias[candidates]
        exact = F.linear(rows, self._weight.index_select(0, candidates), bias)
        return logits.index_copy_(1, candidates, exact).view(*hidden.shape[:-1], -1)


def logits_wanted(decoding: Decoding, vocabulary: int) -> int:
    """How many of the highest logits can bear on the choice of a token, or 0 if any may."""
    config = decoding.config
    if decoding.kind != "tokens" or config.output_scores or config.output_logits:
        return 0
    # Tokens that a processor may push down, to make way for others.
    lowered = in_text = 0
    chosen_from = 0 if config.do_sample else 1
    for processor in decoding.processors:
        kind = type(processor)
        name = kind.__name__ if kind.__module__.startswith("transformers.") else ""
        if name == "TopKLogitsWarper" and config.do_sample:
            chosen_from = processor.top_k
            break
        if name in ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"):
            lowered += processor.eos_token_id.numel()
        elif name == "SuppressTokensLogitsProcessor":
            lowered += len(processor.suppress_tokens)
        elif name == "SuppressTokensAtBeginLogitsProcessor":
            lowered += len(processor.begin_suppress_tokens)
        elif name == "NoRepeatNGramLogitsProcessor" or (
            name == "RepetitionPenaltyLogitsProcessor" and processor.penalty >= 1
        ):
            in_text = config.max_length
        elif name not in _KEEP_ORDER:
            return 0
    wanted = chosen_from + lowered + in_text
    return wanted if chosen_from and wanted <= _MOST_WANTED * vocabulary else 0
