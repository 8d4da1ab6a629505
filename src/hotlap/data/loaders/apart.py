"""Reading data in a throwaway process, so that the data set and all generators stay as they are."""

import multiprocessing
import time
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from hotlap.data.loaders import open_files
from hotlap.errors import HotlapError, one_line

T = TypeVar("T")

_HUNG_SECONDS = 300.0
_POLL_SECONDS = 0.2


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` in a copy of this process. Its errors come back as HotlapError."""
    if multiprocessing.current_process().daemon:
        raise HotlapError("a daemon process can't have workers")
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    context: Any = multiprocessing.get_context(method)
    ours, theirs = context.Pipe(duplex=False)
    files = open_files.readable_files()
    process = context.Process(target=_serve, args=(theirs, files, function, arguments))
    with ours, theirs:
        process.start()
        try:
            answer = _wait(ours, process)
        finally:
            process.kill()
            process.join()
    if isinstance(answer, HotlapError):
        raise answer
    result: T = answer
    return result


def _wait(connection: Connection, process: Any) -> Any:
    deadline = time.monotonic() + _HUNG_SECONDS
    while not connection.poll(_POLL_SECONDS):
        if not process.is_alive() and not connection.poll():
            raise HotlapError(f"a worker died while loading (exit code {process.exitcode})")
        if time.monotonic() > deadline:
            raise HotlapError("a worker hung while loading")
    return connection.recv()


def _serve(
    connection: Connection,
    files: Mapping[int, open_files.OpenFile],
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
    warnings.simplefilter("ignore")
    open_files.discard_output()
    open_files.reopen(files, read_only=True)
    try:
        answer = function(*arguments)
    except HotlapError as error:
        answer = error
    except BaseException as error:
        answer = HotlapError(f"loading failed in a worker: {one_line(error)}")
    for worker in multiprocessing.active_children():
        worker.kill()
    connection.send(answer)
