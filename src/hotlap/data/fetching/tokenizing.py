"""Tokenizing each text once. A record is found by the arguments and the tokenizer's state."""

import hashlib
import io
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from hotlap.data.fetching.patches import Place
from hotlap.data.fetching.store import FOUND, Store

_BASE = "transformers.tokenization_utils_base"
_CALLS = ("__call__", "encode", "encode_plus")
_PARTS = ("normalizer", "pre_tokenizer", "post_processor")
_MODEL_SETTINGS = (
    *("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "max_input_chars_per_word"),
    *("fuse_unk", "byte_fallback", "ignore_merges"),
)
_PLAIN = (type(None), bool, int, float, str)


class Tokenizing:
    def __init__(self, store: Store) -> None:
        self._store = store
        # By tokenizer: its vocabulary's outline, and a digest of all of it.
        self._vocabularies: weakref.WeakKeyDictionary[Any, tuple[Any, bytes]]
        self._vocabularies = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizing, (self._store,)

    def patches(self) -> dict[Place, Callable[..., Any]]:
        """Of Hugging Face's tokenizers, if the job has imported them."""
        base = getattr(sys.modules.get(_BASE), "PreTrainedTokenizerBase", object)
        calls = [name for name in _CALLS if name in vars(base)]
        return {(base, name): partial(self._call, name) for name in calls}

    def _call(
        self, name: str, original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        key = self._key(tokenizer, (name, args, kwargs))
        if key and (record := self._store.get(key)):
            self._store.tally.add(FOUND)
            return pickle.loads(record)
        began = time.perf_counter_ns()
        result = original(tokenizer, *args, **kwargs)
        cost, buffer = time.perf_counter_ns() - began, io.BytesIO()
        # A call that changes the tokenizer, as to another language, must be made every time.
        if key and not self._store.is_full and key == self._key(tokenizer, (name, args, kwargs)):
            _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(result)
            self._store.put(key, buffer.getvalue(), cost)
        return result

    def _key(self, tokenizer: Any, arguments: Any) -> bytes | None:
        """None where the result may depend on more than can be seen."""
        backend = vars(tokenizer).get("_tokenizer")
        is_stock = type(tokenizer).__module__.startswith("transformers.")
        if not (is_stock and hasattr(backend, "to_str") and _is_plain(arguments)):
            return None
        model = backend.model
        if getattr(model, "dropout", None) or getattr(model, "alpha", None):  # they sample
            return None
        if any(callable(each) for each in vars(tokenizer).values() if each is not backend):
            return None
        try:
            parts = [part and part.__getstate__() for part in map(backend.__getattribute__, _PARTS)]
        except Exception:  # a part that is written in Python
            return None
        settings = [(name, each) for name, each in vars(tokenizer).items() if type(each) in _PLAIN]
        padding = tokenizer.pad_token_id, tokenizer.model_input_names
        state = repr((type(tokenizer), parts, settings, padding, arguments))
        vocabulary = self._vocabulary(tokenizer, backend)
        return hashlib.sha1(vocabulary + state.encode(), usedforsecurity=False).digest()

    def _vocabulary(self, tokenizer: Any, backend: Any) -> bytes:
        model = backend.model
        outline = (
            *(backend, type(model), backend.get_vocab_size(False)),
            repr(backend.get_added_tokens_decoder()),
            [getattr(model, name, None) for name in _MODEL_SETTINGS],
        )
        known = self._vocabularies.get(tokenizer)
        if known is None or known[0] != outline:
            digest = hashlib.sha1(model.__getstate__(), usedforsecurity=False)
            digest.update(repr(sorted(backend.get_added_tokens_decoder().items())).encode())
            known = self._vocabularies[tokenizer] = outline, digest.digest()
        return known[1]


class _Pickler(pickle.Pickler):
    def reducer_override(self, found: Any) -> Any:
        # A tensor's own way takes longer than tokenizing.
        if type(found) is torch.Tensor and found.is_cpu:
            return torch.tensor, (found.numpy(),)
        if type(found) is getattr(sys.modules[_BASE], "BatchEncoding", None):
            attributes = dict(vars(found))
            return _rebuilt, (type(found), pickle.dumps(attributes.pop("_encodings")), attributes)
        return NotImplemented


class _Encodings(Sequence[Any]):
    """What `word_ids()` and the like read. It is slow to unpack, and seldom wanted."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    @cached_property
    def _unpacked(self) -> Any:
        return pickle.loads(self._packed)

    def __getitem__(self, index: Any) -> Any:
        return self._unpacked[index]

    def __len__(self) -> int:
        return len(self._unpacked)


def _rebuilt(kind: type, encodings: bytes, attributes: dict[str, Any]) -> Any:
    unpacked = None if encodings == pickle.dumps(None) else _Encodings(encodings)
    vars(found := kind()).update(attributes, _encodings=unpacked)
    return found


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return type(value) in _PLAIN
