"""A variant that goes wrong costs one row, and nothing outlives the run."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from torch.utils.data import DataLoader, Dataset

import hotlap
from hotlap import Workload
from hotlap.machine import limits
from hotlap.processes import launchers
from hotlap.trials import lanes


def misbehave(model, x):
    threads = torch.get_num_threads()
    if threads == 3:
        os.kill(os.getpid(), signal.SIGSEGV)
    if threads == 4:
        time.sleep(3600)
    if threads == 5:
        raise ValueError("no good")
    if threads == 6 and model.calls > 20:
        sys.exit(3)
    time.sleep(0.5 if threads == 7 else 0.005)


class DiesInWorkers(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            os._exit(1)
        return torch.ones(8), 0


def test_crashes_hangs_and_dead_loaders_cost_one_row_each():
    variants = [*(f"threads={n}" for n in (3, 4, 5, 6, 7)), "workers=1", "allocator=on"]
    workload = Workload(tiny.Before(misbehave), DiesInWorkers())
    before = set(psutil.Process().children(recursive=True))
    rows = tiny.compare(workload, variants, mode="infer", timeout=6).variants
    expected = ["Segmentation fault", "hung", "no good", "SystemExit: 3", "cut short", "worker"]
    for row, words in zip(rows, expected, strict=False):
        assert words in row.reason
        assert row.verdict == ("slower" if words == "cut short" else "failed")
    assert "test_compare_faults.py" in rows[2].reason
    assert rows[-1].speedup is not None
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_long_timeout_gives_the_baseline_more_time_to_start(monkeypatch):
    monkeypatch.setattr(lanes, "FIRST_CALL_SECONDS", 1e-3)
    workload = Workload(torch.nn.Linear(8, 2), tiny.vectors(64))
    assert tiny.compare(workload, "engine=tensorrt", mode="infer", timeout=300).baseline.seconds


def test_a_sweep_stops_where_memory_runs_out():
    def allocate(_, x):
        if len(x) > 48:
            raise torch.OutOfMemoryError("tried to allocate 2 GiB")

    workload = Workload(tiny.Before(allocate), tiny.vectors(512))
    result = tiny.compare(workload, sweep="batch_size=32,64,128,256").to_dict()
    verdicts = [row["verdict"] for row in result["variants"]]
    assert verdicts[1:] == ["failed", "unavailable", "unavailable"]
    assert result["sweeps"][0]["sweet_spot"] == 32
    assert result["sweeps"][0]["stopped"].startswith("batch_size=64: out of memory")


def test_a_worker_is_stopped_at_the_memory_cap():
    def hoard(_, x):
        held = []
        while len(x) > 32 and len(held) < 40:
            held.append(torch.ones(2**24))
            time.sleep(0.01)

    workload = Workload(tiny.Before(hoard), tiny.vectors(512))
    rows = tiny.compare(workload, sweep="batch_size=16,64", max_memory=1536 * 2**20).variants
    assert rows[0].speedup is not None
    assert rows[1].verdict == "failed"
    assert "out of memory" in rows[1].reason


def test_a_sweep_stops_at_the_size_of_the_data():
    workload = Workload(tiny.mlp(), DataLoader(tiny.vectors(100), 10))
    result = tiny.compare(workload, sweep="batch_size=64,128").to_dict()
    assert result["sweeps"][0]["sweet_spot"] == 64
    assert "only 100 samples" in result["sweeps"][0]["stopped"]


def test_the_callers_model_optimizer_rng_and_flags_are_untouched():
    torch.set_num_threads(1)
    model = tiny.convnet(0.5).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    workload = Workload(model, tiny.images(), optimizer=optimizer)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    rng = torch.get_rng_state()
    tiny.compare(workload, "channels_last=on,threads=2,fused_optimizer=on")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0, check_stride=True)
    assert torch.equal(torch.get_rng_state(), rng)
    assert (model.training, optimizer.state, torch.get_num_threads()) == (False, {}, 1)
    assert not list(Path().iterdir())


def test_spawned_workers_give_the_same_kind_of_result(monkeypatch):
    monkeypatch.setattr(launchers, "new_launcher", lambda *_: launchers.Spawner())
    (row,) = tiny.compare(Workload(tiny.mlp(), tiny.vectors()), "threads=2", mode="infer").variants
    assert row.speedup is not None


def test_an_unpicklable_workload_gets_advice():
    import threading

    model = tiny.mlp()
    model.lock = threading.Lock()
    with pytest.raises(hotlap.BadInput, match=r"file\.py:function"):
        tiny.compare(Workload(model, tiny.vectors()), "threads=2")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "700",
            "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 100",
        },
        {
            "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "600",
        },
    ],
)
def test_cgroup_limits_and_affinity_are_respected(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    assert limits.usable_cores(tmp_path) == 6
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (limits.usable_cores(tmp_path), limits.free_memory(tmp_path)) == (1, 400)


def test_the_baseline_has_its_time_even_if_no_variant_runs():
    workload = Workload(tiny.mlp(), tiny.vectors())
    result = tiny.compare(workload, [], sweep={"streams": "2,4"}).to_dict()
    assert [(row["name"], row["verdict"]) for row in result["variants"]] == [
        ("streams=2", "unavailable"),
        ("streams=4", "unavailable"),
    ]
    assert result["baseline"]["seconds"] > 0
