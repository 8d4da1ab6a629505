"""Decoding the rest of a batch on other cores, while its first samples are being fetched.

All of it is a guess. An image is used only for a file with the very same bytes, and a resized one
only for the very same calls. So a wrong guess costs an idle core some time, and nothing else.
"""

import io
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from hotlap.data.fetching.contents import LARGEST_FILE, Content
from hotlap.data.fetching.next_files import files_after
from hotlap.data.fetching.unread import Operation, applied

# Those whose size and mode are settled when they are opened.
FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP", "PPM")
# Each thread is this many images ahead, which bounds their memory.
_LEAD = 2
# Below this, handing an image to a thread takes about as long as decoding it.
_FEWEST_PIXELS = 128 * 128


class Habit:
    """What the data set did to the last image that was kept."""

    def __init__(self) -> None:
        self.latest: tuple[tuple[int, int], tuple[Operation, ...]] | None = None

    def operations(self, size: tuple[int, int]) -> list[Operation]:
        """An image of another size would be resized or cropped with other numbers."""
        known, operations = self.latest or (size, ())
        return list(takewhile(lambda each: size == known or each[0] == "convert", operations))


class Decoded(NamedTuple):
    content: bytes
    # The file's image, and then the result of each operation in turn.
    images: list[Image.Image]
    operations: list[Operation]
    nanoseconds: int


class Ahead:
    """For one batch. No thread starts before a file is missing from the cache."""

    def __init__(self, dataset: Any, indices: Sequence[Any], habit: Habit) -> None:
        self._dataset, self._indices, self.habit = dataset, indices, habit
        # A loader's worker has one thread, and a rank has its share.
        self._threads = torch.get_num_threads()
        self._pool: ThreadPoolExecutor | None = None
        self._waiting: deque[str] = deque()
        self._begun: dict[str, Future[Decoded | None]] = {}

    def take(self, content: Content, opener: Callable[..., Image.Image]) -> Decoded | None:
        if not content.name or self._threads < 2 or len(self._indices) < 2:
            return None
        if self._pool is None:
            if not self.habit.latest or math.prod(self.habit.latest[0]) < _FEWEST_PIXELS:
                return None
            self._pool = ThreadPoolExecutor(self._threads, "hotlap-decoding")
            self._waiting += files_after(content.name, self._dataset, self._indices)
        future = self._pass_over(content.name)
        while self._waiting and len(self._begun) < _LEAD * self._threads:
            path = self._waiting.popleft()
            self._begun[path] = self._pool.submit(_decoded, path, opener, self.habit)
        found = future.result() if future else None
        return found if found and found.content == content.read() else None

    def close(self) -> None:
        """No thread outlives its batch, so the job may fork at any time."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _pass_over(self, path: str) -> Future[Decoded | None] | None:
        """Those before it were in the cache after all."""
        if path not in self._begun and path not in self._waiting:
            return None
        for earlier in list(self._begun):
            future = self._begun.pop(earlier)
            if earlier == path:
                return future
            future.cancel()
        while self._waiting.popleft() != path:
            pass
        return None


def _decoded(path: str, opener: Callable[..., Image.Image], habit: Habit) -> Decoded | None:
    began = time.perf_counter_ns()
    try:
        if not 0 < Path(path).stat().st_size <= LARGEST_FILE:
            return None
        content = Path(path).read_bytes()
        images = [opener(io.BytesIO(content))]
        if images[0].format not in FORMATS:
            return None
        images[0].load()
        for operation in (operations := habit.operations(images[0].size)):
            images.append(applied(images[-1], operation))
    except Exception:  # the data set's own call will raise it, where its code expects that
        return None
    return Decoded(content, images, operations, time.perf_counter_ns() - began)
