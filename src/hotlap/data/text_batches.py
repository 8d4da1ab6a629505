"""From tokenized texts to padded batches, as the usual collators make them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hotlap.data.batches import LABELS

Example = dict[str, Any]
IGNORED = -100
# BERT's: this share of the tokens is predicted; of those, 80% are masked and 10% replaced.
_PREDICTED, _MASKED, _REPLACED = 0.15, 0.8, 0.1


@dataclass(frozen=True)
class Masking:
    mask_id: int
    vocabulary: int
    special_ids: tuple[int, ...]

    def __call__(self, batch: dict[str, torch.Tensor]) -> None:
        ids = batch["input_ids"]
        is_special = torch.isin(ids, torch.tensor(self.special_ids, dtype=ids.dtype))
        draws = torch.rand(ids.shape).masked_fill(is_special | (batch["attention_mask"] == 0), 1)
        chosen = draws < _PREDICTED
        chosen.view(-1)[draws.argmin()] = True  # with none, the loss would be NaN
        how = torch.rand(ids.shape)
        others = torch.randint(self.vocabulary, ids.shape).where(how < _MASKED + _REPLACED, ids)
        batch[LABELS] = ids.where(chosen, IGNORED)
        batch["input_ids"] = others.masked_fill(how < _MASKED, self.mask_id).where(chosen, ids)


@dataclass(frozen=True)
class Collator:
    """Pads to the batch's longest text, or the inputs to `length`."""

    pad_id: int
    length: int | None = None
    masking: Masking | None = None
    # Of an encoder-decoder, whose labels have a length of their own.
    decoder_start_id: int | None = None
    # Without labels in the call, the decoder must be given its inputs.
    feeds_decoder: bool = False
    # For scoring a causal model, whose own loss moves the labels by one.
    shifts_labels: bool = False
    # For prompts that a causal model continues.
    pads_left: bool = False

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Any:
        def column(key: str) -> list[Any]:
            return [example[key] for example in examples]

        ids = column("input_ids")
        batch = {
            "input_ids": _padded(ids, self.pad_id, self.length, self.pads_left),
            "attention_mask": _padded([[1] * len(r) for r in ids], 0, self.length, self.pads_left),
        }
        if "token_type_ids" in examples[0]:
            batch["token_type_ids"] = _padded(column("token_type_ids"), 0, self.length)
        if isinstance(examples[0].get(LABELS), list):
            length = self.length if self.decoder_start_id is None else None
            batch[LABELS] = _padded(column(LABELS), IGNORED, length)
        elif LABELS in examples[0]:
            batch[LABELS] = torch.tensor(column(LABELS))
        if self.masking:
            self.masking(batch)
        if self.feeds_decoder:
            moved = [[self.decoder_start_id, *row[:-1]] for row in column(LABELS)]
            batch["decoder_input_ids"] = _padded(moved, self.pad_id, None)
        if self.shifts_labels:
            following = torch.nn.functional.pad(batch.pop(LABELS)[:, 1:], (0, 1), value=IGNORED)
            return batch, following
        return batch


class Examples(torch.utils.data.Dataset[Example]):
    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]


def _padded(
    rows: Sequence[list[Any]], filler: int, length: int | None, left: bool = False
) -> torch.Tensor:
    length = length or max(map(len, rows))
    if left:
        return torch.tensor([[filler] * (length - len(row)) + row for row in rows])
    return torch.tensor([row + [filler] * (length - len(row)) for row in rows])
