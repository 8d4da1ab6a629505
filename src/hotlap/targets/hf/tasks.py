"""Choosing what a model is to do, from its config and from the data."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from hotlap.data.text_files import Label, Text
from hotlap.errors import BadInput
from hotlap.targets.spec import TargetSpec


class Task(StrEnum):
    CAUSAL = "causal language model"
    MASKED = "masked language model"
    SEQ2SEQ = "sequence to sequence"
    CLASSES = "classification"
    SCORES = "regression"
    EMBEDDINGS = "embeddings"
    # Such as tagging or extracting answers, which no key of the data gives labels for.
    OWN_HEAD = "the model's own head"

    @property
    def predicts_tokens(self) -> bool:
        return self in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ)

    @property
    def predicts_labels(self) -> bool:
        return self in (Task.CLASSES, Task.SCORES)


def choose_task(config: Any, texts: Sequence[Text] | None, spec: TargetSpec) -> Task:
    """`texts` is None where the data is generated. Inference adds no untrained head unasked."""
    own, trains = _own_task(config), spec.mode == "train"
    if texts and texts[0].label is not None:
        if trains or own.predicts_labels or spec.weights or spec.num_classes:
            is_scored = own is Task.SCORES or any(isinstance(t.label, float) for t in texts)
            is_scored &= not isinstance(texts[0].label, str) and not spec.num_classes
            return Task.SCORES if is_scored else Task.CLASSES
    elif not texts and spec.num_classes:
        return Task.CLASSES
    if not trains or own.predicts_tokens:
        return own
    if not texts:
        return own if own.predicts_labels else Task.CLASSES
    if own is not Task.EMBEDDINGS or (task := _language_task(config)) is None:
        raise BadInput(
            f"training {spec.target} needs labels: give JSON Lines such as "
            '{"text": "...", "label": 1}, or use --mode infer'
        )
    return task


def number_classes(
    config: Any, texts: Sequence[Text] | None, spec: TargetSpec
) -> tuple[list[str], dict[Label | None, int]]:
    """The head's classes, and each label's number. A head that fits the labels is kept."""
    own = [str(name) for _, name in sorted(config.id2label.items())]
    own = own if _own_task(config) is Task.CLASSES else []
    labels: list[Any] = sorted({text.label for text in texts or () if text.label is not None})
    lowered = [name.lower() for name in own]
    if any(isinstance(label, float) for label in labels):
        raise BadInput(f"--num-classes doesn't apply: the labels of {spec.data} are not whole")
    if all(label in range(len(own)) for label in labels):
        names, numbers = own or ["0", "1"], {label: label for label in labels}
    elif all(str(label).lower() in lowered for label in labels):
        names, numbers = own, {label: lowered.index(str(label).lower()) for label in labels}
    elif own and spec.mode == "infer" and not (spec.weights or spec.num_classes):
        odd = next(t for t in texts or () if t.label not in (*own, *range(len(own))))
        raise BadInput(
            f"{spec.data}, line {odd.line}: {spec.target} has no class {odd.label!r}. "
            f"Its classes are {', '.join(own[:20])}, or their numbers from 0"
        )
    else:
        names, numbers = list(map(str, labels)), {label: n for n, label in enumerate(labels)}
    count, needed = spec.num_classes or len(names), max(numbers.values(), default=0) + 1
    if count < needed:
        raise BadInput(f"--num-classes {count}, but the data has {needed}")
    if count < 2:
        raise BadInput("classification needs two classes or more, and there is only one")
    return [*names, *map(str, range(len(names), count))][:count], numbers


def _own_task(config: Any) -> Task:
    """What the saved weights are for."""
    head = (config.architectures or [""])[0]
    if head.endswith("ForSequenceClassification"):
        return Task.SCORES if config.num_labels == 1 else Task.CLASSES
    if head.endswith(("ForCausalLM", "LMHeadModel")):
        return Task.CAUSAL
    if head.endswith(("ForMaskedLM", "ForPreTraining")) and not is_encoder_decoder(config):
        return Task.MASKED
    if head.endswith(("ForTokenClassification", "ForQuestionAnswering")):
        return Task.OWN_HEAD
    if is_encoder_decoder(config) and not head.endswith("EncoderModel"):
        return Task.SEQ2SEQ
    return Task.EMBEDDINGS


def is_encoder_decoder(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False))


def _language_task(config: Any) -> Task | None:
    """How a model without a head can learn from plain text."""
    import transformers

    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return Task.MASKED
    return Task.CAUSAL if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None
