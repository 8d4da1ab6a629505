"""Ordinary users, loaders that don't fork, Windows, and what a kill leaves behind."""

import ctypes
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from torch.utils.data import DataLoader, Dataset

from hotlap import Workload
from hotlap.basics.temporary import TemporaryFolder
from hotlap.cli import torchrun
from hotlap.processes import launchers
from hotlap.processes.workers import WorkerFailed, Workers
from hotlap.scripts import containment
from hotlap.targets.packing import pack
from hotlap.targets.spec import TargetSpec

TEAM, COLLEAGUE, NOBODY = 54321, 54322, 65534
_PR_SET_DUMPABLE = 4


@pytest.fixture
def cluster(request):
    """A group's project, and the user's folders below root's. No account has these numbers."""
    user, top = request.param, Path(tempfile.mkdtemp())
    top.chmod(0o755)
    for parent in ("data/users", "data/runs"):
        (top / parent).mkdir(parents=True)
    for name in ("project", "data/users/me", "data/runs/me", "home", "scratch"):
        group = TEAM if name == "project" else user
        for path in (top / name, top / name / "out", top / name / "out/old"):
            path.mkdir()
            os.chown(path, user, group)
            path.chmod(0o2775)
            for file, owner in (("mine", user), ("theirs", COLLEAGUE), ("model", user)):
                (path / file).write_text("kept")
                os.chown(path / file, owner, TEAM)
                (path / file).chmod(0o664)
    yield user, top
    shutil.rmtree(top)


def contained_as(user, top, level):
    # Python itself may be where this user can't read, so these make their imports now.
    import torch._inductor.runtime.cache_dir_utils

    torch.save(torch.ones(1), top / "scratch/model")
    torch.load(top / "scratch/model")
    safetensors.torch.save({"x": torch.ones(1)})
    np.save(top / "scratch/array", np.ones(1))
    os.environ.update(HOME=str(top / "home"), XDG_CACHE_HOME=str(top / "home/.cache"), USER="me")
    tempfile.tempdir = str(top / "scratch")
    os.chdir(top / "project")
    os.setgroups([TEAM])
    os.setgid(user)
    os.setuid(user)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1)  # as a process that the user started is
    named = [f"--out={top}/data/runs/me/out/new"]
    containment.contain(level, top / "scratch", top / "project", named)
    return top


def write_in_python(_, out):
    torch.save(torch.ones(2), out / "model")
    assert torch.load(out / "model").sum() == 2
    for name in ("mine", "theirs"):
        with open(out / name, "a") as file:  # noqa: PTH123
            file.write(" and more")
        assert (out / name).read_text() == "kept and more"
    (out / "new/deeper").mkdir(parents=True)
    np.save(out / "new/array.npy", np.ones(1))
    safetensors.torch.save_file({"x": torch.ones(1)}, out.parent / "model")
    (out.parent / "mine").replace(out / "moved")
    assert (out / "moved").read_text() == "kept"
    shutil.rmtree(out / "old")
    assert not (out / "old").exists()


def write_in_other_programs(_, out):
    command = "echo more >> theirs && grep -q keptmore theirs && rm -r old && mkdir new"
    subprocess.run(command, shell=True, cwd=out, check=True)
    sqlite3.connect(out / "new.db").execute("create table t (x)")


@pytest.mark.skipif(sys.platform != "linux" or os.getuid(), reason="needs root, to become others")
@pytest.mark.parametrize("cluster", [12345, NOBODY], indirect=True)
@pytest.mark.parametrize("level", containment.LEVELS)
def test_an_ordinary_user_can_write_wherever_they_could_and_nothing_changes(cluster, level):
    user, top = cluster

    def everything():
        paths = [path for name in ("project", "data") for path in (top / name).rglob("*")]
        return {
            path: (path.stat().st_ctime_ns, path.is_file() and path.read_text()) for path in paths
        }

    before, me = everything(), top / "data/users/me"
    with Workers() as workers:
        try:
            worker = workers.start(60, contained_as, user, top, level)
        except WorkerFailed as error:
            if not any(words in error.reason for words in ("unshare: ", "syscall: ", "Landlock")):
                raise
            pytest.skip(f"this system doesn't allow an ordinary user {level}")
        for out in (Path("out"), me / "out", top / "home/out"):
            worker.call(60, write_in_python, out)
        if level == containment.OVERLAY:
            worker = workers.start(60, contained_as, user, top, level)
            for out in (Path("out"), top / "data/runs/me/out"):
                worker.call(60, write_in_other_programs, out)
    assert everything() == before


def first_batch_and_method(packed):
    batch = next(iter(packed.open().data))
    return type(batch).__name__, batch.inputs.tolist(), batch.method


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_classes_from_main_reach_loader_workers_however_those_start(method, monkeypatch):
    main = {"__name__": "__main__", "torch": torch, "Dataset": Dataset, "namedtuple": namedtuple}
    source = """
import multiprocessing
Batch = namedtuple("Batch", "inputs method")
SCALE = 3

class Multiples(Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return SCALE * index

def collate(samples):
    return Batch(torch.tensor(samples), multiprocessing.get_start_method())
"""
    exec(source, main)
    loader = DataLoader(main["Multiples"](), 2, num_workers=1, collate_fn=main["collate"])
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    with Workers() as workers:
        packed = pack(TargetSpec("job"), Workload(tiny.mlp(), loader), workers.scratch)
        assert workers.once(120, first_batch_and_method, packed) == ("Batch", [0, 3], method)


def test_in_a_windows_venv_the_socket_is_shared_with_python_itself(monkeypatch):
    started, shared = [], []

    def start(command, **options):
        started.append((command[0], options["env"]["__PYVENV_LAUNCHER__"]))
        return SimpleNamespace(pid=7, stdin=Path(os.devnull).open("wb"))

    windows = SimpleNamespace(
        platform="win32", executable="venv.exe", _base_executable="real.exe", path=[]
    )
    monkeypatch.setattr(launchers, "sys", windows)
    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
    launchers.Spawner().start(SimpleNamespace(share=lambda pid: shared.append(pid) or b""))
    assert (started, shared) == ([("real.exe", "venv.exe")], [7])


@pytest.mark.parametrize(("system", "name"), [("linux", "lo"), ("darwin", "lo0"), ("win32", None)])
def test_ranks_are_given_only_an_interface_that_the_system_has(system, name, monkeypatch):
    from torch.distributed import run

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torchrun, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(run, "run", lambda _: None)
    torchrun.run_ranks(2, [])
    assert os.environ.get("GLOO_SOCKET_IFNAME") == name


def test_openvino_is_imported_without_its_telemetry_package():
    """The stand-in is a release that has no opt-out."""
    pytest.importorskip("openvino")
    Path("openvino_telemetry.py").write_text("raise SystemExit('telemetry was loaded')")
    code = "from hotlap.engines.openvino_runtime import _core; _core()"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""
    plain = subprocess.run([sys.executable, "-c", "import openvino"], capture_output=True)
    assert b"telemetry was loaded" in plain.stderr


def test_the_folder_of_a_killed_process_goes_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    code = (
        "from hotlap.basics.temporary import *; kept = TemporaryFolder(); print(kept.path); input()"
    )
    Path("hotlap-of-the-user").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as process:
        theirs, ours = Path(process.stdout.readline().strip()), TemporaryFolder()
        assert theirs.exists()
        process.kill()
    with TemporaryFolder():
        assert not theirs.exists() and ours.path.exists()
    del ours
    assert [path.name for path in Path().iterdir()] == ["hotlap-of-the-user"]


def litter():
    lock = multiprocessing.get_context("spawn").Lock()
    litter.kept = lock
    return tempfile.mkdtemp(), f"/dev/shm/sem.{lock._semlock.name[1:]}", tempfile.gettempdir()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows semaphores as files")
def test_a_workers_temporary_files_and_semaphores_go_with_the_run():
    with Workers() as workers:
        worker = workers.start(60, litter)
        *left, usual = worker.call(60, tuple)
        assert all(map(os.path.exists, left))
    assert not any(map(os.path.exists, left))
    assert usual == tempfile.gettempdir()
