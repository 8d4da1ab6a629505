"""The entry points of new interpreters: the fork server, and a spawned worker.

The fork server imports torch once, so that a worker starts in milliseconds. It must never run a
tensor operation: a child forked after one can hang in OpenMP. It also outlives a killed
coordinator, and then ends every worker and removes the scratch folders.
"""

import ctypes
import gc
import os
import pkgutil
import shutil
import signal
import socket
import sys
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import psutil

from hotlap.processes.leftovers import remove_semaphores
from hotlap.processes.preloading import in_libraries, own_import_seconds

_PRELOADED = ("torch", "torch._dynamo", "torchvision", "hotlap.processes.child")
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_PR_SET_CHILD_SUBREAPER = 36


def run_fork_server(descriptor: int, preloaded: list[str], scratch: str) -> None:
    control = Connection(descriptor)
    if sys.platform == "linux":
        # Orphaned loader workers then become this process's children, and can be waited for.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    workers: set[int] = set()
    try:
        gc.disable()  # as under `hotlap run`, whose imports these also stand for
        _preload([*_PRELOADED, *preloaded])
        gc.freeze()  # so that collections in the workers don't copy these shared pages
        gc.enable()
        control.send("ready")
        while True:
            pid = control.recv()
            if pid is None:
                pid = _fork(control, recv_handle(control))
                workers.add(pid)
                control.send(pid)
            else:
                workers.discard(pid)
                control.send(_end(pid))
    except (EOFError, OSError):
        pass
    finally:
        for pid in workers:
            _end(pid)
        for stray in psutil.Process().children(recursive=True):  # they left their worker's group
            with suppress(psutil.Error):
                stray.kill()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def run_spawned_worker(descriptor: int | None) -> None:
    from hotlap.processes.child import serve

    if descriptor is None:  # Windows passes a socket by sharing it
        descriptor = socket.fromshare(sys.stdin.buffer.read()).detach()  # type: ignore[attr-defined]
    serve(Connection(descriptor))


def _preload(names: list[str]) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # it is read at import
    for name in names:
        began = time.process_time()
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            # A library may start a GPU's driver, after which no worker could use it.
            if not (in_libraries([name]) and _has_gpu()):
                pkgutil.resolve_name(name)
        if name.startswith("hotlap."):
            own_import_seconds.append(time.process_time() - began)


def _has_gpu() -> bool:
    return any(map(os.path.exists, _GPU_DEVICES))


def _fork(control: Connection, descriptor: int) -> int:
    from hotlap.processes.child import serve

    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    # A group, not a session: the kernel ends a stopped group whose parent is gone.
    with suppress(OSError):
        os.setpgid(pid, 0)
    if pid == 0:
        control.close()
        serve(Connection(descriptor))
    os.close(descriptor)
    return pid


def _end(pid: int) -> int:
    """Kill a worker's whole group, wait for it, and return the worker's exit code."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    remove_semaphores(pid)
    return os.waitstatus_to_exitcode(status)
