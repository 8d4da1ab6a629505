"""The token ids and labels of each text, for a task; or generated ones."""

from collections.abc import Sequence
from typing import Any

import torch

from hotlap.data.batches import LABELS
from hotlap.data.text_batches import IGNORED, Example
from hotlap.data.text_files import Text
from hotlap.targets.hf.tasks import Task

# Lengths are log-normal, as those of sentences and short messages roughly are.
_USUAL_LENGTH, _SPREAD, _LONGEST = 32, 0.5, 128


def tokenized(texts: Sequence[Text], tokenizer: Any, task: Task, limit: int) -> list[Example]:
    """Without the labels of classification and regression."""
    firsts = [text.text for text in texts]
    seconds = [text.second or text.completion or "" for text in texts]
    cut = {"truncation": True, "max_length": limit}
    if task is Task.CAUSAL:
        return _continuations(texts, tokenizer, limit)
    if task is Task.SEQ2SEQ:
        # With nothing else to write, the model is asked for the text itself.
        targets = seconds if any(seconds) else firsts
        encoded = tokenizer(firsts, text_target=targets, return_token_type_ids=False, **cut)
    else:
        encoded = tokenizer(firsts, seconds if any(seconds) else None, **cut)
    keys = [key for key in ("input_ids", "token_type_ids", LABELS) if key in encoded]
    return [{key: encoded[key][row] for key in keys} for row in range(len(texts))]


def _continuations(texts: Sequence[Text], tokenizer: Any, limit: int) -> list[Example]:
    def ids_of(strings: list[str]) -> list[list[int]]:
        found: list[list[int]] = tokenizer(strings, add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        return found

    start = opening(tokenizer)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if texts[0].completion is None:
        whole = ids_of([" ".join(filter(None, (t.text, t.second))) for t in texts])
        rows = [(start + ids + end)[:limit] for ids in whole]
        return [{"input_ids": ids, LABELS: ids} for ids in rows]
    examples = []
    prompts, completions = ids_of([t.text for t in texts]), ids_of(list(map(_spaced, texts)))
    for prompt, completion in zip(prompts, completions, strict=True):
        # A long prompt loses its beginning, so that something is left to learn from.
        room = limit - len(start)
        completion = (completion + end)[: max(room - len(prompt), room // 2)]
        prompt = start + prompt[max(len(prompt) + len(completion) - room, 0) :]
        labels = [IGNORED] * len(prompt) + completion
        examples.append({"input_ids": prompt + completion, LABELS: labels})
    return examples


def opening(tokenizer: Any) -> list[int]:
    """The token that it puts before a text, if it does."""
    begins = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    return [tokenizer.bos_token_id] if begins else []


def _spaced(text: Text) -> str:
    completion = text.completion or ""
    touches = text.text[-1:].strip() and completion[:1].strip()
    return " " + completion if touches else completion


def is_usable(example: Example, task: Task) -> bool:
    """A text may have no tokens, or none to predict, which would make the loss NaN."""
    if task is Task.CAUSAL:
        return any(label != IGNORED for label in example[LABELS][1:])
    return bool(example["input_ids"]) and example.get(LABELS) != []


def generated(
    count: int, words: torch.Tensor, end: list[int], task: Task, limit: int, classes: int
) -> list[Example]:
    """Random `words`, each text followed by `end`."""

    def text() -> list[int]:
        length = round(_USUAL_LENGTH * float(torch.randn(()).mul(_SPREAD).exp()))
        length = max(2, min(length, _LONGEST, limit))
        ids: list[int] = words[torch.randint(len(words), (length - len(end),))].tolist()
        return ids + end

    def example() -> Example:
        ids = text()
        if task in (Task.CAUSAL, Task.SEQ2SEQ):
            return {"input_ids": ids, LABELS: ids if task is Task.CAUSAL else text()}
        if task.predicts_labels:
            label = torch.randint(classes, ()) if classes else torch.rand(())
            return {"input_ids": ids, LABELS: label.item()}
        return {"input_ids": ids}

    return [example() for _ in range(count)]
