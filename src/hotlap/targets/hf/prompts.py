"""`--max-new-tokens`: each text is a prompt, and a step is a whole generation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hotlap.data.text_batches import Example
from hotlap.data.text_files import Text
from hotlap.errors import BadInput
from hotlap.targets.hf.examples import opening
from hotlap.targets.hf.tasks import Task
from hotlap.targets.spec import TargetSpec


def generating(most_tokens: int, pad_id: int) -> Callable[[Any, Any], Any]:
    """The step. All other options are the model's own."""
    return partial(_generate, max_new_tokens=most_tokens, pad_token_id=pad_id)


def _generate(model: Any, batch: Any, **options: Any) -> Any:
    return model.generate(**batch, **options)


def room_for_prompt(config: Any, task: Task, limit: int, spec: TargetSpec) -> int:
    """A causal model's new tokens share its positions with the prompt."""
    positions, new = getattr(config, "max_position_embeddings", None), spec.max_new_tokens or 0
    if not positions or positions < 0:
        return limit
    least = 1 if task is Task.SEQ2SEQ else limit if spec.input_shape else 2
    if least + new > positions:
        raise BadInput(
            f"--max-new-tokens: {spec.target} has {positions} positions, "
            f"which leaves room for {max(positions - least, 0)} new tokens"
        )
    return limit if task is Task.SEQ2SEQ else min(limit, int(positions) - new)


def tokenized(texts: Sequence[Text], tokenizer: Any, task: Task, limit: int) -> list[Example]:
    """A prompt that is to be continued loses its beginning if it is too long."""
    strings = [" ".join(filter(None, (text.text, text.second))) for text in texts]
    if task is Task.SEQ2SEQ:
        rows = tokenizer(strings, truncation=True, max_length=limit)["input_ids"]
    else:
        start = opening(tokenizer)
        whole = tokenizer(strings, add_special_tokens=False, verbose=False)["input_ids"]
        rows = [start + ids[len(start) - limit :] for ids in whole]
    return [{"input_ids": ids} for ids in rows if ids]


def without_answers(generated: list[Example], task: Task) -> list[Example]:
    """After its end token, a causal model would have nothing to continue."""
    end = -1 if task is Task.CAUSAL else None
    return [{"input_ids": example["input_ids"][:end]} for example in generated]
