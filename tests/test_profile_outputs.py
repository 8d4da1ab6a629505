"""Findings, files and viewers."""

import cProfile
import csv
import http.client
import itertools
import json
import pstats
import re
import shlex
import subprocess
import sys
import tracemalloc
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil
import pytest
import tiny
import torch
from fake_bench import recording
from test_cli import Page
from tiny import Function
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotlap
from hotlap import Workload
from hotlap.cli import main
from hotlap.cli.parser import parse_arguments
from hotlap.knobs.recording import Recording
from hotlap.knobs.situation import Situation
from hotlap.machine.peaks import machine_peaks
from hotlap.profiling import profiler
from hotlap.profiling.findings import Advisor
from hotlap.profiling.operator_times import OperatorClock
from hotlap.profiling.profiler import Profiler
from hotlap.profiling.roofline import limit_of
from hotlap.results.profile import Peaks, Phases
from hotlap.runners.runner import Runner

CPU = Situation(mode="train", cores=2, threads=2, batch_size=8, precisions={"cpu": {"bf16"}})


def found(situation=CPU, noise=0.02, **recorded):
    healthy = {"convolutions": 0, "others": 0, "tiny": 0, "calls": 0, "faults": 0, "half": 1}
    seen = recording(**healthy | recorded)
    seen = replace(seen, step=msgspec.structs.replace(seen.step, noise=noise))
    findings = Advisor("job.py:make", {}, replace(situation, recording=seen)).of_recording()
    return {finding.code: finding for finding in findings}


def test_what_promises_under_two_percent_is_not_shown():
    assert found(data=0.015, forward=0.33, backward=0.63, optimizer=0.025) == {}


def test_findings_are_ranked_by_gain_and_their_commands_parse():
    phases = {"data": 0.2, "forward": 0.1, "backward": 0.1, "optimizer": 0.6}
    findings = found(replace(CPU, threads=4, decoding_seconds=None), 0.3, faults=0.1, **phases)
    assert list(findings) == [
        "optimizer-heavy",
        "oversubscribed",
        "input-bound",
        "page-faults",
        "noisy-machine",
    ]
    timed = list(findings.values())[:4]
    assert [each.max_gain for each in timed] == pytest.approx([2.5, 2, 1.25, 1 / 0.9])
    assert all(1 < each.gain < each.max_gain for each in timed)
    for finding in findings.values():
        assert parse_arguments(shlex.split(finding.command)[1:]).variants


def test_bf16_is_advice_for_speed_only_where_the_hardware_gains_by_it():
    products = {"convolutions": 0.8, "others": 0.2, "forward": 1}
    top = next(iter(found(half=3, **products).values()))
    assert (top.code, top.recipe, top.share) == ("full-precision", "amp=bf16", pytest.approx(0.8))
    assert "amp=bf16 can change the results" in top.message
    assert "change the results" not in found(**products)["channels-first"].message
    assert "full-precision" not in found(half=0.9, **products)
    assert "full-precision" not in found(replace(CPU, precisions={}), half=3, **products)


def test_the_recording_gives_each_kind_of_operator_its_share(monkeypatch):
    def planted(_, function, args, kwargs):
        return function(*args, **kwargs), 30.0 if "convolution" in function.__name__ else 10.0

    monkeypatch.setattr(OperatorClock, "timed", planted)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh())
    runner = Runner(hotlap.Workload(model, torch.randn(2, 3, 8, 8)), {}, "infer", Path())
    times = tiny.recording_of(runner).operators
    seen = Recording(None, Phases(data=0.2, forward=0.8), replace(times, call_seconds=0))
    assert seen.share(lambda operator: operator.is_convolution) == pytest.approx(0.6)
    assert seen.share(lambda operator: operator.name == "tanh") == pytest.approx(0.2)


def test_subnormal_weights_and_reading_values_are_named():
    model = nn.Sequential(
        nn.Linear(8, 8),
        Function(lambda _, x: x * sum(value.item() for value in x.flatten())),
        nn.Linear(8, 3),
    )
    nn.init.constant_(model[2].weight, 1e-40)
    findings = tiny.profile(model, torch.randn(4, 8), "infer")["finding"]
    assert "subnormal" in findings["subnormals"]["message"]
    assert findings["subnormals"]["evidence"].endswith("go into 2")
    assert "1.item()" in findings["host-sync"]["evidence"]


def test_a_chain_of_tiny_layers_is_overhead_bound_and_nothing_else():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(50)))
    result = tiny.profile(model, torch.randn(2, 8), "infer", steps=200)
    assert result["roofline"]["step"]["bound"] == "overhead"
    assert result["finding"].keys() - {"noisy-machine", "hot-layer"} == {"overhead-bound"}


def test_the_roofline_names_the_tightest_limit():
    peaks = Peaks(flops_per_second=100, bytes_per_second=10, call_seconds=0.5)
    limits = [limit_of(4, *work, peaks) for work in ((200, 10, 1), (100, 30, 1), (100, 10, 8))]
    assert [(limit.bound, limit.share) for limit in limits] == [
        ("compute", 0.5),
        ("memory", 0.75),
        ("overhead", 1),
    ]


def test_peaks_are_cached_and_a_damaged_cache_is_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr("psutil.cpu_percent", lambda _: 0.0)  # a busy machine's are not kept
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "hotlap").mkdir()
    (tmp_path / "hotlap/peaks.json").write_text("{")
    first = machine_peaks(torch.device("cpu"), torch.float32)
    assert 1e8 < first.flops_per_second < 1e14
    assert machine_peaks(torch.device("cpu"), torch.float32) == first


NAMES = ['a"b\\c', "<script>alert(1)</script>", "=1+1", "层[bold]"]


def test_files_of_a_profile_with_awkward_names(capsys):
    model = nn.Sequential(OrderedDict((name, nn.Linear(8, 8)) for name in NAMES))
    workload = hotlap.Workload(model, torch.randn(4, 8))
    result = hotlap.profile(workload, steps=3, profile="cprofile", progress=False)
    run = result.save("run")
    html = (run / "report.html").read_text()
    page = Page(html)
    assert html.count("<script") == 1  # the page's own
    assert all(name in text for name in NAMES for text in (page.text, str(result)))
    with (run / "layers.csv").open(encoding="utf-8-sig") as file:
        assert [row["path"] for row in csv.DictReader(file)][1:5] == [*NAMES[:2], "'=1+1", NAMES[3]]

    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    spans = {(event.get("cat"), event["name"]): event for event in events}
    assert {(kind, name) for kind in ("forward", "backward") for name in NAMES} <= spans.keys()
    nested = [spans["phase", "forward"], spans["forward", NAMES[3]], spans["cpu_op", "aten::addmm"]]
    for outer, inner in itertools.pairwise(nested):
        assert (
            outer["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]
        )

    operators = {row["name"]: row for row in result.to_dict()["operators"]}
    assert operators["aten::addmm"]["calls"] == 4
    assert (
        operators["aten::addmm"]["layers"].keys()
        == operators["aten::mm"]["layers"].keys()
        == {*NAMES}
    )
    assert "aten::addmm" in (run / "operators.txt").read_text()
    assert any(name == "backward" for _, _, name in pstats.Stats(str(run / "profile.prof")).stats)


def test_the_command_line_and_its_bad_input(capfd):
    Path("job.py").write_text("import tiny\ndef bare(): return tiny.mlp()")
    command = ["profile", "job.py:bare", "--mode", "infer", "--input-shape"]
    assert main([*command, "4,8", "--steps", "2000", "--json", "--out", "run"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["kind"], result["step"]["count"]) == ("profile", 2000)
    assert Path("run/trace.json").stat().st_size < 200_000
    (finding,) = (each for each in result["findings"] if each["code"] == "overhead-bound")
    assert finding["command"].startswith(
        "hotlap compare job.py:bare --mode infer --input-shape 4,8 "
    )
    for wrong in (["4,9"], ["4,8", "--steps", "0"], ["4,8", "--profile", "cprofil"]):
        assert main([*command, *wrong]) == 2
    assert "Did you mean 'cprofile'" in capfd.readouterr().err
    assert main(["view", "job.py"]) == main(["view", "missing.prof"]) == 2


def checkpointed(reentrant):
    def run(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=reentrant)

    model = Function(run, first=nn.Linear(8, 256), block=nn.Sequential(nn.Tanh(), nn.Tanh()))
    return hotlap.Workload(model, torch.randn(1024, 8))


@pytest.mark.parametrize("reentrant", [False, True])
def test_memory_stays_flat_over_many_steps(tmp_path, reentrant):
    profiler = Profiler(Runner(checkpointed(reentrant), {}, "train", tmp_path), {}, 0, tmp_path)
    profiler.warm_up()
    tracemalloc.start()
    try:
        levels = []
        for steps in (150, 550):
            profiler.time_steps(steps, steps, 0)
            levels.append((tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss))
    finally:
        tracemalloc.stop()
    assert levels[1][0] - levels[0][0] < 400_000  # keeping each step's log would take 1.5 MB
    assert levels[1][1] - levels[0][1] < 100 * 2**20  # and its activations, 800 MiB


def get(port, path, host="127.0.0.1"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path, headers={"Host": host})
    response = connection.getresponse()
    return response.status, response.read()


@pytest.mark.parametrize("name", ["trace.json", "report.html", "profile.prof"])
def test_viewers_serve_the_file_on_loopback_only(name):
    Path("other.txt").write_text("private")
    Path(name).write_text("{}")
    options = ["--port", "0"]
    if name.endswith(".prof"):
        pytest.importorskip("snakeviz")
        cProfile.run("sorted(range(9))", name)
    command = [sys.executable, "-m", "hotlap", "view", name, "--no-browser", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            address = next(
                filter(
                    None,
                    (re.search(r"http://127.0.0.1:(\d+)(/\S+)", line) for line in viewer.stdout),
                )
            )
            port, path = int(address[1]), address[2]
            status, body = get(port, path)
            sockets = psutil.Process(viewer.pid).net_connections()
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            assert status == 200
            if name.endswith(".prof"):
                assert b"sorted" in body
            else:
                assert body == b"{}"
                assert get(port, "/other.txt")[0] == get(port, path, "elsewhere.test")[0] == 404
        finally:
            viewer.kill()


@pytest.mark.parametrize(("drift", "margins"), [(0, [0.1]), (1, [0.1, 2.0]), (9, [0.1, 2.0])])
def test_kernels_that_a_drifting_gpu_clock_loses_are_captured_again(
    drift, margins, monkeypatch, tmp_path
):
    """The trace gets a launch, and also its kernel if the window's margin covers the drift."""
    tried, plain_capture = [], profiler.capture

    def capture(*arguments, margin):
        tried.append(margin)
        found = plain_capture(*arguments)
        event = {"ph": "X", "ts": found.start + 1, "dur": 1, "args": {"correlation": 7}}
        launch = event | {"cat": "cuda_runtime", "name": "cudaLaunchKernel"}
        kernel = event | {"cat": "kernel", "name": "gemm"}
        found.trace["traceEvents"] += [launch, kernel] if margin > drift else [launch]
        return found

    monkeypatch.setattr(profiler, "capture", capture)
    runner = Runner(Workload(tiny.mlp(), tiny.vectors()), {}, "train", tmp_path)
    passes = profiler.Profiler(runner, {}, 0, tmp_path)
    passes.warm_up()
    passes.count()
    passes.capture_operators(tmp_path)
    assert tried == margins
    assert [row.name for row in passes._operators if row.kernel] == ["gemm"] * (drift < 2)
    assert ("lost some GPU kernels" in "".join(passes._notes())) == (drift > 2)
