"""Tokens as text, for the report."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_MOST_CHARACTERS = 400


def reader_for(model: nn.Module) -> Callable[[torch.Tensor], str]:
    """By the job's own tokenizer, which `generate` is never given. Without one, the numbers."""
    kind = getattr(sys.modules.get("transformers"), "PreTrainedTokenizerBase", ())
    alive: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), kind)]
    named = [each for each in alive if each.name_or_path == getattr(model, "name_or_path", None)]

    def read(tokens: torch.Tensor) -> str:
        if named or len(alive) == 1:
            text = str((named or alive)[0].decode(tokens.tolist(), skip_special_tokens=True))
        else:
            text = " ".join(map(str, tokens.tolist()))
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"

    return read
