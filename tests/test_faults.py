"""Whatever stops a run, what it had measured is kept, and nothing else is left or changed."""

import errno
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from script_texts import script

import hotlap
from hotlap import HotlapError, Workload
from hotlap.api import commands, neighbours
from hotlap.cli import main
from hotlap.processes.workers import Worker, Workers
from hotlap.report import outputs
from hotlap.report.progress import Progress
from hotlap.results import folder as folders
from hotlap.search.costs import Costs
from hotlap.trials import race

JOB = """
import subprocess, time
import hotlap, tiny, torch

def plain():
    return hotlap.Workload(tiny.mlp(), tiny.vectors())

def tunable():
    def dawdle(_, x):
        time.sleep(0.001 if x.is_contiguous(memory_format=torch.channels_last) else 0.02)
    return hotlap.Workload(tiny.Before(dawdle, tiny.convnet()), tiny.batches(tiny.images(), 16))

def with_a_helper():
    # It ignores the SIGHUP that the kernel sends to a stopped group of orphans.
    subprocess.Popen(["nohup", "sleep", "600"])
    return plain()

def with_a_daemon():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    return plain()
"""
COMPARE = "compare job.py:plain threads=2 --pairs 2"
OTHER_KNOBS = ",".join(name for name in tiny.all_knobs() if name != "channels_last")
TUNE = f"tune job.py:tunable --mode infer --skip {OTHER_KNOBS}"
SECOND_PAIR = "2 of 2"


@pytest.fixture(autouse=True)
def nothing_is_left(isolated, tmp_path_factory, monkeypatch):
    """Gives the folder that holds the scratch folders."""
    Path("job.py").write_text(JOB)
    torch.set_num_threads(1)
    monkeypatch.setattr(race, "Rule", partial(race.Rule, most_rounds=2))
    monkeypatch.setattr(Costs, "rule", race.Rule(most_rounds=4, steers=True))
    monkeypatch.setattr(commands, "TIMING_SECONDS", 0.0)
    temporary = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    before = descendants()
    yield temporary
    assert descendants() <= before
    assert not list(temporary.glob("hotlap-????????"))
    assert not list(Path().glob("run/.*"))


def descendants():
    """But for this process's own children, such as the shared fork server."""
    return {each for child in psutil.Process().children() for each in child.children(True)}


@pytest.fixture
def plant(monkeypatch):
    """Run `fault(worker)` once: before the first call of `at` that follows the message `after`."""
    pending = []

    def plant(after, at, fault):
        said, bar, request = [], Progress.bar, Worker.request

        def listening(self, activity, *counts):
            said.append(activity)
            bar(self, activity, *counts)

        def faulty(self, timeout, message):
            if pending and message[0].__name__ == at and any(after in each for each in said):
                pending.pop()(self)
            return request(self, timeout, message)

        pending.append(fault)
        monkeypatch.setattr(Progress, "bar", listening)
        monkeypatch.setattr(Worker, "request", faulty)

    yield plant
    assert not pending, "the run never got to the fault"


def run(command):
    return main([*command.split(), "--out", "run"])


def saved():
    return json.loads(Path("run/result.json").read_text())


def pairs_saved():
    (row,) = saved()["variants"]
    return len(row["timings"])


def terminate(_=None):
    """The command line takes this as it takes Ctrl-C."""
    signal.raise_signal(signal.SIGTERM)


def sending(number):
    return lambda worker: os.kill(worker.pid, number)


def assert_all_end(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    give_up = time.monotonic() + 30
    while not all(map(is_gone, processes)):
        assert time.monotonic() < give_up, [each for each in processes if not is_gone(each)]
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("command", "after", "at", "kept", "files"),
    [
        (COMPARE, "Starting the baseline", "find_pace", None, []),
        (COMPARE, "checking", "check", "baseline", ["report.html"]),
        (COMPARE, SECOND_PAIR, "run_block", "variants", ["variants.csv"]),
        (TUNE, "Measuring the winner again", "run_block", "variants", ["variants.csv"]),
        (
            "export job.py:plain --format torchscript,pt2",
            "pt2",
            "add_to",
            "models",
            ["model.torchscript.pt"],
        ),
    ],
    ids=["baseline", "checking", "timing", "confirming", "export"],
)
def test_an_interruption_keeps_what_was_finished(plant, capsys, command, after, at, kept, files):
    plant(after, at, terminate)
    assert run(command) == 130
    assert ("What was measured is in run" in capsys.readouterr().err) == bool(kept)
    if kept:
        assert saved()["status"] == "interrupted" and saved()[kept]
        assert all(Path("run", name).exists() for name in files)
    else:
        assert not Path("run").exists()


def test_an_interrupted_script_keeps_its_profile_and_trace_and_changes_nothing(monkeypatch):
    Path("best.pt").write_text("the user's own")
    target = script("""
    open("best.pt", "w").close()
    for x, y in DataLoader(data, 8):
        update(x, y)
    """)
    # Torch makes this folder whenever it is asked for its name.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("best.pt/cache").absolute()))

    def once_it_has_saved(_, activity, done, total):
        if done:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "bar", once_it_has_saved)
    with pytest.raises(KeyboardInterrupt):
        hotlap.profile(target, steps=100_000, out="run")
    assert (saved()["status"], saved()["files"]) == ("interrupted", ["trace.json"])
    assert json.loads(Path("run/trace.json").read_text())["traceEvents"]
    assert Path("best.pt").read_text() == "the user's own"


def test_a_second_interruption_waits_for_the_record(plant, monkeypatch):
    def impatient(record, to_json=folders.to_json):
        if record.status == "interrupted":
            terminate()
        return to_json(record)

    monkeypatch.setattr(folders, "to_json", impatient)
    plant("checking", "check", terminate)
    assert run(COMPARE) == 130
    assert saved()["status"] == "interrupted"


def test_a_run_that_is_interrupted_in_its_last_report_stays_complete(monkeypatch):
    monkeypatch.setattr(outputs, "_write_pictures", lambda *_: terminate())
    assert run("train job.py:plain") == 130
    assert saved()["status"] == "complete"


@pytest.mark.parametrize(
    ("sent", "code", "status"),
    [(signal.SIGINT, 130, "interrupted"), (signal.SIGKILL, -9, "running")],
)
def test_a_stopped_command_leaves_no_process(nothing_is_left, sent, code, status):
    """Its caches can't be written either, which must stop nothing."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TMPDIR": str(nothing_is_left),
        "XDG_CACHE_HOME": "job.py/cache",
        "TORCHINDUCTOR_CACHE_DIR": "job.py/inductor",
    }
    command = "compare job.py:with_a_daemon workers=2 --pairs 1000 --budget 1h --out run"
    with Path("log").open("w") as log:
        words = [sys.executable, "-m", "hotlap", *command.split()]
        process = subprocess.Popen(words, env=environment, stderr=log)
    family, daemons = [], []
    try:
        # The server, two trials and two loader workers.
        while len(family) - len(daemons) < 5:
            assert process.poll() is None, Path("log").read_text()
            time.sleep(0.05)
            if Path("run/result.json").exists() and saved()["variants"]:
                with suppress(psutil.NoSuchProcess):  # a pair has just ended
                    found = psutil.Process(process.pid).children(recursive=True)
                    family, daemons = found, [each for each in found if each.name() == "sleep"]
        process.send_signal(sent)
        assert process.wait(60) == code
    finally:
        process.kill()
    assert daemons
    assert_all_end(family)
    assert (saved()["status"], saved()["variants"][0]["name"]) == (status, "workers=2")
    assert "TORCHINDUCTOR_CACHE_DIR is job.py/inductor" in Path("log").read_text()
    with folders.claimed(Path("run"), [], resuming=True, kind="compare"):
        pass  # the claim of a killed run is void


# A pair starts the baseline first, so that is who gets these calls.
@pytest.mark.parametrize(("number", "at"), [(signal.SIGKILL, "Trial"), (signal.SIGTERM, "warm_up")])
def test_a_killed_baseline_is_started_again(plant, number, at):
    plant(SECOND_PAIR, at, sending(number))
    assert run(COMPARE) == 0
    assert pairs_saved() == 2


def test_a_baseline_that_crashes_ends_the_run_and_keeps_its_rows(plant, capsys):
    plant(SECOND_PAIR, "warm_up", sending(signal.SIGUSR1))
    assert run(COMPARE) == 1
    said = capsys.readouterr().err
    assert "the process died" in said and "What was measured is in run" in said
    assert (saved()["status"], pairs_saved()) == ("failed", 1)


def test_a_killed_fork_server_is_started_again(plant):
    family = []

    def kill_the_server(worker):
        server = psutil.Process(worker.pid).parent()
        family.extend(server.children(recursive=True))
        server.kill()
        assert_all_end([server])

    plant(SECOND_PAIR, "run_block", kill_the_server)
    assert run(COMPARE.replace("plain", "with_a_helper")) == 0
    assert pairs_saved() == 2
    assert len(family) == 4
    assert_all_end(family)


def test_a_worker_killed_while_saving_costs_the_model_and_not_the_recipe(plant):
    plant("Saving the model", "save", sending(signal.SIGKILL))
    assert run(TUNE) == 0
    assert 'channels_last = "on"' in Path("run/recipe.toml").read_text()
    with pytest.raises(hotlap.BadInput, match=r"No model file was saved .*Killed"):
        hotlap.load("run")


def test_a_profile_that_runs_out_of_memory_says_so(plant, capsys):
    plant("Counting", "count", sending(signal.SIGKILL))
    assert run("profile job.py:plain") == 1
    assert "as when memory runs out" in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_full_run_folder_is_named_and_keeps_the_last_good_result(plant, monkeypatch, capsys):
    before, write_bytes = [], Path.write_bytes

    def half(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(_):
        before.append(saved())
        monkeypatch.setattr(Path, "write_bytes", half)

    plant(SECOND_PAIR, "run_block", fill)
    assert run(COMPARE) == 1
    place = Path("run/result.json").absolute()
    assert f"can't write {place}: No space left on device" in capsys.readouterr().err
    assert [saved()] == before and pairs_saved() == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("file", ["workload-{}.pt", "reference/start.pt"])
def test_a_full_scratch_folder_is_named(nothing_is_left, monkeypatch, file):
    workload = Workload(tiny.mlp(), tiny.vectors())

    def with_a_full_file(workers):
        path = workers.scratch / file.format(id(workload))
        path.parent.mkdir(exist_ok=True)
        path.symlink_to("/dev/full")
        return workers

    monkeypatch.setattr(Workers, "__enter__", with_a_full_file)
    with pytest.raises(HotlapError, match=r"disk is full.*TMPDIR") as raised:
        tiny.compare(workload, "threads=2")
    assert str(nothing_is_left) in str(raised.value) and raised.value.exit_code == 1


def test_two_runs_at_once_share_no_folder_and_both_say_so(plant, capsys):
    def others(_):
        assert run("train job.py:plain") == 2
        assert "another run is writing to" in capsys.readouterr().err
        assert main(["train", "job.py:plain", "--out", "other"]) == 0

    plant("Counting", "count", others)
    assert run("profile job.py:plain --steps 5") == 0
    assert capsys.readouterr().err.count("warning: Another hotlap run") == 2
    assert neighbours.NOTE in saved()["notes"]
    assert neighbours.NOTE in folders.read_record(Path("other")).notes
    assert main(["train", "job.py:plain", "--out", "alone"]) == 0
    assert neighbours.NOTE not in folders.read_record(Path("alone")).notes


def test_runs_that_start_in_the_same_second_get_different_folders(monkeypatch):
    moment = datetime.now()
    monkeypatch.setattr(folders, "datetime", SimpleNamespace(now=lambda: moment))
    first = folders.fresh_name("tune", "resnet20")
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", os.getppid)
        assert folders.fresh_name("tune", "resnet20") != first


def test_a_profile_needs_no_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "job.py/cache")
    assert run("profile job.py:plain --steps 5") == 0
    assert saved()["roofline"]["peaks"]["flops_per_second"] > 0
