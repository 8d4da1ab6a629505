"""Capturing kernels as a CUDA graph, and leaving the process usable when that fails."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from unittest import mock

import torch

from hotlap.basics.collection import without_collection

# The allocator of pinned memory goes on referring to a graph whose capture CUDA gave up.
_VOIDED: list[torch.cuda.CUDAGraph] = []


class Graph:
    """The kernels that `work` launches. They don't run until they are replayed."""

    def __init__(
        self, work: Callable[[], Any], device: torch.device, after: "Graph | None" = None
    ) -> None:
        """A graph that always runs `after` another shares its memory."""
        self._pool: Any = after._pool if after else torch.cuda.graph_pool_handle()
        self._graph, self._device = torch.cuda.CUDAGraph(), device
        # Collecting an earlier graph would void the capture.
        with on_capture_stream(device), without_collection(), _own_workspace():
            # A loader's thread may pin memory meanwhile, which the default mode forbids.
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with _refusing_to_wait():
                    self.result = work()
            except BaseException:
                self._abandon()
                raise
            self._graph.capture_end()

    def replay(self) -> None:
        self._graph.replay()

    def _abandon(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the graph is empty
            try:
                self._graph.capture_end()
            except RuntimeError:
                # CUDA gave the capture up. Until they are told, the allocator goes on serving its
                # pool, and the random generator refuses to draw.
                _VOIDED.append(self._graph)
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                _VOIDED.append(empty := torch.cuda.CUDAGraph())
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """The default stream can't be captured, and libraries set up each stream at its first use."""
    _hand_over(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            yield
    finally:
        _hand_over(device)


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Libraries such as transformers skip their looks at tensor values during a capture."""
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
        yield


def generator(device: torch.device) -> torch.Generator:
    """A replay draws from it what the plain code would have."""
    return torch.cuda.default_generators[device.index]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _hand_over(device: torch.device) -> None:
    """Neither stream can use memory that the allocator keeps for the other."""
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A wait for the GPU then raises at its line, before CUDA sees it and voids the capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _own_workspace() -> Iterator[None]:
    """cuBLAS's must be in the graph's own memory: freeing any graph frees that of its stream."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
