"""Decoding and resizing each image once.

A record is found by the bytes of the image's file, and is used only if the very same methods are
called on it with the same arguments. So it can't be stale, and guessing wrongly where the fixed
part of a pipeline ends costs only time.
"""

import io
import os
import pickle
import random
import time
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile

from hotlap.data.fetching.ahead import FORMATS, Ahead, Decoded, Habit
from hotlap.data.fetching.contents import Content, content_of, digest_of
from hotlap.data.fetching.store import FOUND, Store
from hotlap.data.fetching.unread import UPRIGHT, Operation, Unread, applied

_CHANNELS = {"L": (), "RGB": (3,), "RGBA": (4,)}
_KEPT_METHODS = ("convert", "resize", "crop", UPRIGHT)


class _Step(NamedTuple):
    # Empty for opening the file.
    call: str
    size: tuple[int, int]
    mode: str


class _Record(NamedTuple):
    steps: tuple[_Step, ...]
    info: dict[Any, Any]
    # It replaced one with other steps, so these may vary in a way that can't be seen.
    is_second: bool
    pixels: bytes | memoryview

    def packed(self) -> bytes:
        head = pickle.dumps(([tuple(step) for step in self.steps], self.info, self.is_second))
        return b"".join((len(head).to_bytes(4, "little"), head, self.pixels))

    @classmethod
    def unpacked(cls, packed: bytes) -> "_Record":
        view, end = memoryview(packed), 4 + int.from_bytes(packed[:4], "little")
        steps, info, is_second = pickle.loads(view[4:end])
        return cls(tuple(map(_Step._make, steps)), info, is_second, view[end:])


class _File:
    """One call of `Image.open`."""

    def __init__(self, content: Content, name: str, opener: Any, store: Store, key: bytes) -> None:
        self._content, self._name, self._opener = content, name, opener
        self.store, self._key = store, key
        packed = store.get(key)
        self.record = _Record.unpacked(packed) if packed else None
        self.is_loaded = False
        self._draws, self._began = None, 0
        self._decoded: Decoded | None = None
        self._habit: Habit | None = None

    def first_opened(self, ahead: Ahead) -> Image.Image:
        self._habit, self._decoded = ahead.habit, ahead.take(self._content, self._opener)
        if self._decoded is None:
            return self.opened()
        self._draws = _random_states()
        self._began = time.perf_counter_ns() - self._decoded.nanoseconds
        return self._decoded.images[0]

    def applied(self, image: Image.Image, operation: Operation) -> Image.Image:
        """What a thread has computed is handed out once, since the data set may draw on it."""
        found = self._decoded
        is_next = found and found.operations and found.images[0] is image
        if not (found and is_next and repr(found.operations[0]) == repr(operation)):
            return applied(image, operation)
        del found.operations[0], found.images[0]
        return found.images[0]

    def opened(self) -> Image.Image:
        self._draws, self._began = _random_states(), time.perf_counter_ns()
        image: Any = self._opener(io.BytesIO(self._content.read()))
        image.filename = self._name
        return image  # type: ignore[no-any-return]

    def has_drawn(self) -> bool:
        return self._draws != _random_states()

    def keep(
        self, steps: tuple[_Step, ...], operations: tuple[Operation, ...], image: Image.Image
    ) -> None:
        self._decoded = None
        if self._habit:
            self._habit.latest = steps[0].size, operations
        if image.mode in _CHANNELS and not self.store.is_full:
            image.load()
            cost = time.perf_counter_ns() - self._began
            self.record = _Record(steps, dict(image.info), bool(self.record), image.tobytes())
            self.store.put(self._key, self.record.packed(), cost)


class _Derived:
    """An image that some calls made from a file. It has been computed, or is on a record's way."""

    def __init__(
        self,
        file: _File,
        steps: tuple[_Step, ...],
        operations: tuple[Operation, ...],
        image: Image.Image | None,
    ) -> None:
        self._file, self._steps, self._operations, self._image = file, steps, operations, image
        _, self.size, self.mode = steps[-1]

    def after(self, operation: Operation) -> Image.Image:
        file, depth, call = self._file, len(self._steps), _described(operation)
        file.is_loaded, record = True, file.record
        operations = (*self._operations, operation)
        if record and record.steps[:depth] == self._steps:
            if len(record.steps) == depth:
                return applied(self._finished(), operation)
            if record.steps[depth].call == call:
                return Unread(_Derived(file, record.steps[: depth + 1], operations, None))
        image = self._computed()
        if not call or file.has_drawn() or (record and record.is_second):
            return applied(self._finished(), operation)
        # Not deferred, so that a broken file raises where the user's code expects it.
        image = file.applied(image, operation)
        steps = (*self._steps, _Step(call, image.size, image.mode))
        return Unread(_Derived(file, steps, operations, image))

    def array(self) -> np.ndarray:
        self._file.is_loaded = True
        if self._image is None and (record := self._own_record()):
            shape = (self.size[1], self.size[0], *_CHANNELS[self.mode])
            return np.frombuffer(record.pixels, np.uint8).reshape(shape)
        return np.asarray(self._finished())

    def real(self) -> Image.Image:
        if self._operations:
            return self._finished()
        image = self._file.opened()  # with its format, its EXIF data and its other frames
        if self._file.is_loaded:  # or thumbnail() would decode it in another way
            image.load()
        return image

    def _own_record(self) -> _Record | None:
        record = self._file.record
        if record is None or record.steps != self._steps:
            return None
        self._file.store.tally.add(FOUND, self._image is None)
        return record

    def _finished(self) -> Image.Image:
        """The fixed part ends here."""
        if not (record := self._own_record()):
            self._file.keep(self._steps, self._operations, self._computed())
        elif self._image is None:
            self._image = Image.frombytes(self.mode, self.size, record.pixels)  # type: ignore[arg-type]
            self._image.info = dict(record.info)
        return self._computed()

    def _computed(self) -> Image.Image:
        if self._image is None:
            image = self._file.opened()
            for operation in self._operations:
                image = applied(image, operation)
            self._image = image
        return self._image


def open_image(
    store: Store,
    shelf: bytes,
    ahead: Ahead,
    original: Callable[..., Image.Image],
    *args: Any,
    **kwargs: Any,
) -> Image.Image:
    """For `Image.open`. Pipelines that treat one file differently each have a `shelf`."""
    content = content_of(args[0], store) if len(args) == 1 and not kwargs else None
    if content is None:
        return original(*args, **kwargs)
    settings = repr((ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)).encode()
    name = os.fspath(args[0]) if isinstance(args[0], str | PurePath) else ""
    file = _File(content, name, original, store, digest_of(shelf + settings + content.digest))
    if file.record:
        return Unread(_Derived(file, file.record.steps[:1], (), None))
    if not store.is_full:
        try:
            image = file.first_opened(ahead)
        except Exception:  # the original's error names the file
            return original(*args)
        if image.format in FORMATS:
            return Unread(_Derived(file, (_Step("", image.size, image.mode),), (), image))
    return original(*args)


def _described(operation: Operation) -> str:
    """Empty unless the text says all that there is to say about it."""
    name, args, kwargs = operation
    is_kept = name in _KEPT_METHODS and _is_plain(args) and _is_plain(tuple(kwargs.values()))
    return repr(operation) if is_kept else ""


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, Image.Resampling)


def _random_states() -> Any:
    return torch.default_generator.get_state().numpy().tobytes(), random.getstate()
