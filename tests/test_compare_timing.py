"""Planted delays, far above the noise, are measured as what they are."""

import time

import psutil
import pytest
import tiny
import torch
from torch.utils.data import DataLoader

from hotlap import Workload

pytestmark = pytest.mark.alone


def sleeping(seconds):
    return tiny.Before(lambda self, x: time.sleep(seconds(self, x)))


def test_a_planted_gain_is_measured_with_its_costs():
    def seconds(model, _):
        return (0.5 if model.calls == 1 else 0.01) if tiny.marked() else 0.04

    workload = Workload(sleeping(seconds), tiny.batches(tiny.vectors(1024)))
    result = tiny.compare(workload, ["threads=3", ""], mode="infer", pairs=2)
    fast, same = result.variants
    assert fast.verdict == "faster"
    assert fast.speedup.value == pytest.approx(4, rel=0.3)
    assert fast.speedup.low < fast.speedup.value < fast.speedup.high
    assert (fast.samples, len(fast.timings)) == (8, 2)
    assert fast.samples_per_second == pytest.approx(8 / fast.seconds)
    assert fast.latency.p50 == pytest.approx(0.01, rel=0.3)
    assert fast.latency.p99 is None
    assert fast.startup_seconds == pytest.approx(0.5, abs=0.3)
    assert 5 <= fast.payback_steps <= 30
    assert same.verdict in ("same", "unresolved"), same.reason
    assert same.speedup.value == pytest.approx(1, rel=0.3)


def test_slow_first_calls_are_start_up_and_not_speed():
    model = sleeping(lambda model, _: 0.3 if model.calls <= 5 else 0.01)
    result = tiny.compare(Workload(model, tiny.vectors(4096)), "threads=3", mode="infer")
    for row in (result.baseline, *result.variants):
        assert max(row.timings[0].steps) < 0.25
        assert row.startup_seconds == pytest.approx(1.45, abs=0.4)


def test_throughput_counts_the_samples_of_a_short_last_batch():
    data = DataLoader(tiny.vectors(18), 16)
    result = tiny.compare(Workload(sleeping(lambda *_: 0.02), data), "threads=3", mode="infer")
    assert result.baseline.samples == 9
    assert result.baseline.samples_per_second == pytest.approx(9 / 0.02, rel=0.25)


def test_prefetching_while_idle_does_not_flatter_a_slow_loader():
    workload = Workload(tiny.mlp(), DataLoader(tiny.SlowSamples(0.025), 1))
    result = tiny.compare(workload, ["workers=1", "workers=2,prefetch=4"], mode="infer")
    one, two = result.variants
    assert one.seconds == pytest.approx(0.025, rel=0.15)
    assert two.seconds == pytest.approx(0.0125, rel=0.15)


def test_every_other_worker_is_suspended_while_one_is_timed(tmp_path):
    """So nothing that an engine or a loader leaves spinning can slow the others."""
    log = tmp_path / "awake"

    def look_around(model, x):
        if model.calls > 20 and not tiny.marked():
            me = psutil.Process()
            others = [p for p in me.parent().children(recursive=True) if p != me]
            with log.open("a") as file:
                print(len(others), sum(p.status() != "stopped" for p in others), file=file)

    workload = Workload(tiny.Before(look_around), tiny.vectors())
    tiny.compare(workload, "threads=3,workers=2", mode="infer")
    seen = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
    awake = [count for others, count in seen if others == 3]
    assert len(awake) > 5
    assert sum(map(bool, awake)) <= len(awake) / 4  # a stop signal takes a moment to arrive


def test_a_sweep_names_the_smallest_size_near_the_best_throughput():
    model = sleeping(lambda _, x: max(0.02, len(x) * 0.00125) + max(0, len(x) - 16) * 0.001)
    workload = Workload(model, tiny.vectors(4096))
    result = tiny.compare(workload, sweep={"batch_size": [4, 16, 64]}).to_dict()
    assert [row["samples"] for row in result["variants"]] == [4, 16, 64]
    assert {row["risk"] for row in result["variants"]} == {"model-changing"}
    assert result["sweeps"][0]["sweet_spot"] == 16


def test_peak_memory_includes_a_temporary():
    model = tiny.Before(lambda _, x: x + 0 * torch.ones(2**25)[0] if tiny.marked() else x)
    result = tiny.compare(Workload(model, tiny.vectors()), "threads=3", mode="infer")
    extra = result.variants[0].peak_bytes - result.baseline.peak_bytes
    assert extra == pytest.approx(2**27, rel=0.25)
