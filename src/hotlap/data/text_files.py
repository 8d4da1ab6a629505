"""Reading a file of texts: one on each line, or JSON Lines with the usual keys."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from hotlap.basics.files import expanded, read_text
from hotlap.errors import BadInput, first_few, missing_file

Label = int | float | str

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_LABELS = ("label", "labels", "class", "category", "sentiment", "score")
_TEXTS = ("text", "sentence", "content", "review", "document", "prompt", "question", "input")
# What the model reads, and what it should write.
_COMPLETIONS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
    ("input", "target"),
    ("source", "target"),
    ("question", "answer"),
    ("text", "summary"),
    ("document", "summary"),
    ("article", "highlights"),
)
# Two texts that are read together.
_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "passage"),
)


class Text(NamedTuple):
    line: int
    text: str
    second: str | None = None
    completion: str | None = None
    label: Label | None = None


def read_texts(file: str | os.PathLike[str]) -> list[Text]:
    path = expanded(file)
    if not path.exists():
        raise missing_file("data", path)
    wanted = "give a text file with one text on each line, or JSON Lines"
    if path.is_dir() or path.suffix.lower() in _TABLES:
        raise BadInput(f"{path} is a {'folder' if path.is_dir() else 'table'}: {wanted}")
    try:
        content = read_text(path)
    except OSError as error:
        raise BadInput(f"can't read {path}: {error.strerror}") from None
    if "\0" in content:
        raise BadInput(f"{path} is not text: {wanted}")
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = [(n, line.strip()) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    if not lines:
        raise BadInput(f"{path} holds no text")
    if path.suffix.lower() not in _JSON and not lines[0][1].startswith('{"'):
        return [Text(number, line) for number, line in lines]
    texts: list[Text] = []
    for number, line in lines:
        try:
            texts.append(_parsed(number, line))
            _require_alike(texts[0], texts[-1])
        except BadInput as error:
            raise BadInput(f"{path}, line {number}: {error}") from None
    return texts


def _parsed(number: int, line: str) -> Text:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", "it is too large")
        raise BadInput(f"this is not JSON ({why}). Each line must hold one whole object") from None
    if isinstance(row, str):
        row = {"text": row}
    if not isinstance(row, dict):
        raise BadInput('each line must hold one object, such as {"text": "...", "label": 1}')
    row = {key.strip().lower(): value for key, value in row.items() if value is not None}
    row |= _unnested(row)
    label = next((_label(key, row[key]) for key in _LABELS if key in row), None)
    for first, second in _PAIRS:
        if first in row and second in row:
            return Text(number, _string(row, first), _string(row, second), label=label)
    for first, second in _COMPLETIONS:
        if first in row and second in row:
            prompt = _string(row, first)
            if first == "instruction" and row.get("input"):
                prompt += "\n" + _string(row, "input")
            return Text(number, prompt, completion=_string(row, second), label=label)
    if key := next((key for key in _TEXTS if key in row), None):
        return Text(number, _string(row, key), label=label)
    raise BadInput(
        f"no text among its keys ({first_few(list(row)) or 'none'}). "
        'Expected "text", with or without "label", or "prompt" and "completion"'
    )


def _unnested(row: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(languages := row.get("translation"), dict) and len(languages) == 2:
        return dict(zip(("source", "target"), languages.values(), strict=True))
    if "messages" not in row:
        return {}
    try:
        *before, last = row["messages"]
        turns = [message["role"] + ": " + message["content"] for message in before]
        return {"prompt": "\n".join([*turns, last["role"] + ":"]), "completion": last["content"]}
    except (TypeError, KeyError, ValueError):
        raise BadInput('"messages" must be a list of objects with "role" and "content"') from None


def _string(row: Mapping[str, Any], key: str) -> str:
    value = row[key]
    if not isinstance(value, str):
        raise BadInput(f'"{key}" must be a string, not {json.dumps(value)[:40]}')
    return value.encode(errors="replace").decode()  # half of an emoji would stop the tokenizer


def _label(key: str, value: Any) -> Label:
    if isinstance(value, str) and value.strip():
        return int(value) if value.strip().isdecimal() else value.strip()
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return int(value) if value == int(value) else value
    raise BadInput(f'"{key}" must be one number or name, not {json.dumps(value)[:40]}')


def _require_alike(first: Text, text: Text) -> None:
    for field, name in (("label", "label"), ("completion", "completion"), ("second", "text pair")):
        has = getattr(text, field) is not None
        if has != (getattr(first, field) is not None):
            ours, theirs = ("a", "none") if has else ("no", "one")
            raise BadInput(f"it has {ours} {name}, but line {first.line} has {theirs}")
    if isinstance(text.label, str) != isinstance(first.label, str):
        raise BadInput(
            f"its label is {text.label!r}, but that of line {first.line} is {first.label!r}. "
            "Use names throughout, or numbers"
        )
