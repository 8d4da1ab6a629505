"""The workload of `hf:NAME`, with the loaders and the optimizer that people usually write."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from hotlap.data.batches import LABELS
from hotlap.data.recognize import GENERATED
from hotlap.data.text_batches import Collator, Example, Examples, Masking
from hotlap.data.text_files import Label, Text, read_texts
from hotlap.errors import BadInput
from hotlap.targets.hf import examples, loading, prompts
from hotlap.targets.hf.files import model_folder, require_transformers
from hotlap.targets.hf.tasks import Task, choose_task, number_classes
from hotlap.targets.spec import HF, TargetSpec
from hotlap.workload import Origin, Workload

LEARNING_RATE = 5e-5
# Scores for the whole vocabulary at each position take far more memory than one for each text.
_BATCH_SIZE, _LANGUAGE_BATCH_SIZE = 32, 8
_LONGEST = 512
_GENERATED_TEXTS = 2048
_MOST_HELD_OUT = 2000


def check_options(spec: TargetSpec) -> None:
    require_transformers()
    spec.refuse("image_size", "normalize", reason=f"{spec.target} reads text")
    if spec.pretrained:
        raise BadInput(f"--pretrained doesn't apply: {spec.target} always has its own weights")
    if spec.mode != "infer":
        spec.refuse("max_new_tokens", reason="generating needs --mode infer")
    if spec.input_shape and (len(spec.input_shape) != 2 or spec.input_shape[1] < 4):
        raise BadInput(
            "--input-shape for text is the batch size and a length of 4 or more, such as 32,128"
        )


def fetch(spec: TargetSpec) -> tuple[Path, list[Text] | None]:
    """The model's folder, and the texts unless they are generated. It may download the model."""
    texts = None if spec.data is None or spec.data == GENERATED else read_texts(spec.data)
    return model_folder(spec.target.removeprefix(HF)), texts


def hf_workload(spec: TargetSpec) -> Workload:
    folder, texts = fetch(spec)
    config = loading.load_config(folder, spec.target)
    tokenizer = loading.load_tokenizer(folder, spec.target)
    if texts and tokenizer is None:
        raise BadInput(f"{spec.target} has no tokenizer: save one there, or leave --data out")
    task = choose_task(config, texts, spec)
    if task not in (Task.CAUSAL, Task.SEQ2SEQ):
        spec.refuse("max_new_tokens", reason=f"the task is {task}, which generates nothing")
    if not task.predicts_labels:
        spec.refuse("num_classes", reason=f"{spec.data} has no labels")
        if spec.freeze_backbone:
            raise BadInput(f"--freeze-backbone is for classification, and the task is {task}")
    classes, numbers = number_classes(config, texts, spec) if task is Task.CLASSES else ([], {})
    collate = _collator(config, tokenizer, task, spec)
    config.pad_token_id = collate.pad_id  # a decoder's classifier finds the last token by it
    model, is_untrained = loading.load_model(folder, spec.target, config, task, classes)

    limit = _length_limit(config, tokenizer, spec)
    if spec.max_new_tokens:
        limit = prompts.room_for_prompt(config, task, limit, spec)
        collate = Collator(collate.pad_id, collate.length, pads_left=task is Task.CAUSAL)
    if texts and spec.max_new_tokens:
        own, held_out = prompts.tokenized(_split(texts, False, spec)[0], tokenizer, task, limit), []
    elif texts:
        is_scored = task.predicts_tokens or (task is Task.CLASSES and bool(numbers))
        own, held_out = (
            _examples(part, tokenizer, task, limit, numbers)
            for part in _split(texts, is_scored, spec)
        )
    else:
        own, held_out = _generated(config, tokenizer, task, limit, len(classes), spec), []
        own = prompts.without_answers(own, task) if spec.max_new_tokens else own
    if not own:
        raise BadInput(f"{spec.data} has no text with tokens to work on")

    size, trains = _batch_size(task, len(own), spec), spec.mode == "train"
    scoring = replace(collate, shifts_labels=task is Task.CAUSAL)
    workload = Workload(
        model,
        DataLoader(Examples(own), size, shuffle=trains, collate_fn=collate),
        optimizer=partial(torch.optim.AdamW, lr=LEARNING_RATE),
        val_data=DataLoader(Examples(held_out), size, collate_fn=scoring) if held_out else None,
        step=prompts.generating(spec.max_new_tokens, collate.pad_id)
        if spec.max_new_tokens
        else None,
    )
    source = Path(str(spec.data)).name if texts else "generated tokens"
    head = ", with a new head" if is_untrained and not spec.weights else ""
    new = f", generating up to {spec.max_new_tokens:,} tokens" if spec.max_new_tokens else ""
    name = f"{source} ({len(own):,} texts; {task}{head}{new})"
    workload._origin = Origin(spec.target, name, texts is None, classes=classes)
    return workload


def _split(texts: list[Text], is_scored: bool, spec: TargetSpec) -> tuple[list[Text], list[Text]]:
    """A tenth is held out. Both parts keep the file's order."""
    order = random.Random(spec.seed).sample(range(len(texts)), len(texts))
    held = min(len(texts) // 10, _MOST_HELD_OUT) if is_scored else 0
    own, held_out = (sorted(part[: spec.subset]) for part in (order[held:], order[:held]))
    return [texts[row] for row in own], [texts[row] for row in held_out]


def _examples(
    texts: Sequence[Text], tokenizer: Any, task: Task, limit: int, numbers: dict[Label | None, int]
) -> list[Example]:
    made = examples.tokenized(texts, tokenizer, task, limit) if texts else []
    for example, text in zip(made, texts, strict=True):
        if task.predicts_labels and text.label is not None:
            example[LABELS] = numbers[text.label] if numbers else float(text.label)
    return [example for example in made if examples.is_usable(example, task)]


def _generated(
    config: Any, tokenizer: Any, task: Task, limit: int, classes: int, spec: TargetSpec
) -> list[Example]:
    special = _special_ids(config, tokenizer)
    words = torch.arange(config.vocab_size)
    words = words[~torch.isin(words, torch.tensor(special, dtype=words.dtype))]
    end = _first_id((config, "eos"), (tokenizer, "sep"))
    count = min(spec.subset or _GENERATED_TEXTS, _GENERATED_TEXTS)
    count = max(count, spec.batch_size or 0, *(spec.input_shape or ())[:1])
    return examples.generated(count, words, [] if end is None else [end], task, limit, classes)


def _collator(config: Any, tokenizer: Any, task: Task, spec: TargetSpec) -> Collator:
    pad_id = _first_id((tokenizer, "pad"), (config, "pad"), (tokenizer, "eos"), (config, "eos"))
    collate = Collator(pad_id or 0, spec.input_shape[1] if spec.input_shape else None)
    if task is Task.SEQ2SEQ:
        start = _first_id((config, "decoder_start"), (config, "bos"))
        config.decoder_start_token_id = start = collate.pad_id if start is None else start
        return replace(collate, decoder_start_id=start, feeds_decoder=spec.mode == "infer")
    if task is Task.MASKED:
        mask_id = config.vocab_size - 1 if tokenizer is None else tokenizer.mask_token_id
        if mask_id is None:
            raise BadInput(f"the tokenizer of {spec.target} has no mask token")
        special = _special_ids(config, tokenizer)
        return replace(collate, masking=Masking(mask_id, config.vocab_size, special))
    return collate


def _first_id(*places: tuple[Any, str]) -> int | None:
    found = (getattr(owner, f"{kind}_token_id", None) for owner, kind in places)
    ids = (each[0] if each and isinstance(each, list) else each for each in found)
    return next((each for each in ids if isinstance(each, int) and each >= 0), None)


def _special_ids(config: Any, tokenizer: Any) -> tuple[int, ...]:
    own = [_first_id((config, kind)) for kind in ("pad", "bos", "eos")]
    return tuple({*getattr(tokenizer, "all_special_ids", ()), *own} - {None})  # type: ignore[arg-type]


def _length_limit(config: Any, tokenizer: Any, spec: TargetSpec) -> int:
    limits = [
        getattr(config, "max_position_embeddings", 0),
        getattr(tokenizer, "model_max_length", 0),
    ]
    most = min((int(limit) for limit in limits if limit and limit > 0), default=None)
    if not spec.input_shape:
        return min(most or _LONGEST, _LONGEST)
    if most and spec.input_shape[1] > most:
        raise BadInput(f"--input-shape: {spec.target} takes at most {most} positions")
    return spec.input_shape[1]


def _batch_size(task: Task, count: int, spec: TargetSpec) -> int:
    given = spec.batch_size or (spec.input_shape[0] if spec.input_shape else None)
    if given and given > count:
        raise BadInput(f"the batch size is {given}, but the data has only {count} texts to use")
    return given or min(_LANGUAGE_BATCH_SIZE if task.predicts_tokens else _BATCH_SIZE, count)
