"""Keeping a trial of a script from changing the user's files, or reporting to their trackers."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hotlap.basics.files import cache_folder, expanded
from hotlap.processes.leftovers import leave_temporary_files_alone
from hotlap.processes.workers import WorkerFailed, Workers
from hotlap.scripts.containment import landlock, overlay, shadow

OVERLAY, LANDLOCK, PYTHON = "overlay", "landlock", "python"
LEVELS = (OVERLAY, LANDLOCK, PYTHON) if sys.platform == "linux" else (PYTHON,)
WARNINGS = {
    LANDLOCK: (
        "This system allows no overlay, so the script's writes are redirected only where Python "
        "makes them. The kernel refuses the others (h5py, sqlite, shell commands), which may make "
        "the script fail. Changes of permissions and file times are not contained."
    ),
    PYTHON: (
        "This system can't contain the script in the kernel. Writes through Python's open, os, "
        "shutil, pathlib, torch.save and safetensors are redirected. Writes from C libraries "
        "(h5py, sqlite, OpenCV) and from other programs are NOT contained, and reach your files."
    ),
}
_TRACKERS_OFF = {
    "HOTLAP_TRIAL": "1",
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def best_level(workers: Workers, timeout: float) -> str:
    """The first that works here, tried in a worker."""
    for level in LEVELS[:-1]:
        with suppress(WorkerFailed):
            workers.once(timeout, contain, level, workers.scratch, Path.cwd())
            return level
    return PYTHON


def contain(level: str, scratch: Path, project: Path, arguments: Sequence[str] = ()) -> None:
    """For the rest of this process, and its children. It must not have started a thread yet."""
    leave_temporary_files_alone()  # they are contained like the rest
    own = Path(tempfile.mkdtemp(prefix="script-", dir=scratch))
    os.environ.update(_TRACKERS_OFF, MLFLOW_TRACKING_URI=f"sqlite:///{own / 'mlflow.db'}")
    writable = [scratch.resolve(), *_compiler_caches()]
    if level == OVERLAY:
        likely = [project.resolve(), Path.cwd(), Path.home().resolve(), *_folders_in(arguments)]
        overlay.enter(own, writable, likely)
        return
    tempfile.tempdir = os.environ["TMPDIR"] = str(own)
    if level == LANDLOCK:
        landlock.allow_writes_only_in([*writable, Path("/dev"), Path("/proc")])
    shadow.redirect_writes(own / "shadow", [*writable, Path("/dev"), Path("/proc")])


def _folders_in(arguments: Sequence[str]) -> list[Path]:
    """For each path among them, the nearest folder that exists."""
    found = []
    for word in (each.rpartition("=")[2] for each in arguments if os.sep in each):
        with suppress(OSError, RuntimeError):
            path = expanded(word).resolve()
            found.append(next(filter(Path.is_dir, (path, *path.parents))))
    return found


def _compiler_caches() -> list[Path]:
    """These stay real, so that each process needn't compile anew."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    triton = os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton"
    wanted, found = [default_cache_dir(), triton, cache_folder()], []
    with suppress(OSError):  # it makes the folder
        wanted.append(cache_dir())
    for folder in dict.fromkeys(map(Path, wanted)):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            found.append(folder.resolve())
    return found
