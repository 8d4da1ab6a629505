"""torch.compile, for real. Each of these takes seconds, so they are few."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn
from torch.utils.data import DataLoader

import hotlap
from hotlap import Workload
from hotlap.knobs.plain_code import plain_code
from hotlap.knobs.situation import Situation


def test_training_with_dropout_and_a_short_last_batch():
    model = nn.Sequential(nn.Linear(8, 3), nn.Dropout(0.3))
    workload = Workload(model, DataLoader(tiny.vectors(8 * 20 + 3), 8))
    (row,) = tiny.compare(workload, "compile=on").variants
    assert row.speedup is not None, row.reason
    assert re.fullmatch(
        r"graphs: 2, graph breaks: 0, generated kernels: [1-9]", row.effects["compile"]
    )
    assert row.recompile_seconds > 10 * max(row.timings[0].steps)
    assert row.startup_seconds > 10 * row.seconds


def test_a_repeated_block_is_compiled_once_and_keeps_its_own_weights():
    def block():
        return tiny.Function(lambda self, x: x + self.inner(x).tanh(), inner=nn.Linear(8, 8))

    model, inputs = nn.Sequential(nn.Linear(8, 8), block(), block(), block()), torch.randn(2, 8)
    expected = model(inputs).detach()
    fast = hotlap.apply("compile=blocks", Workload(model, inputs), mode="infer")
    torch.testing.assert_close(fast.step(inputs), expected)
    assert fast._runner.settings.read_back()["compile"].startswith("graphs: 1, graph breaks: 0")


def test_inference_through_the_cpp_wrapper_and_its_plain_lines():
    workload = Workload(nn.Tanh(), torch.randn(1, 8))
    (row,) = tiny.compare(workload, "compile=cpp-wrapper", mode="infer").variants
    assert row.check.startswith("outputs match"), row.reason
    assert row.effects["compile"].startswith("graphs: 1, graph breaks: 0")
    code = plain_code(row.recipe, Situation(mode="infer"))
    assert 'torch.compile(model, options={"cpp_wrapper": True})' in code


def test_frozen_weights_give_way_when_the_job_edits_them_also_after_a_graph_break():
    def forward(self, x):
        torch._dynamo.graph_break()
        return x @ self.weight.tanh()  # which freezing computes once

    model, inputs = (
        tiny.Function(forward, weight=nn.Parameter(torch.randn(8, 3))),
        torch.randn(2, 8),
    )
    fast = hotlap.apply("compile=on", Workload(model, inputs), mode="infer")
    for _ in range(2):
        fast.step(inputs)
        model.load_state_dict(model.state_dict())
    assert "not frozen" not in fast._runner.settings.read_back()["compile"]
    with pytest.warns(UserWarning, match="without frozen weights: `weight` has changed") as said:
        for row in range(2):
            model.weight.data[row] = 0
            torch.testing.assert_close(fast.step(inputs), inputs @ model.weight.tanh())
    assert sum("frozen" in str(each.message) for each in said) == 1


def test_without_a_compiler_the_cause_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (row,) = tiny.compare(Workload(tiny.mlp(), tiny.vectors()), "compile=on").variants
    assert row.verdict == "unavailable"
    assert "C++ compiler" in row.reason


# The first time, it gets as far as a linker that has just opened its output.
KILLED_LINKER = """#!/bin/sh
for word; do
    case $word in
        *.main.so) [ -e "$0.killed" ] || {{ touch "$0.killed" "$word"; kill -9 0; }};;
    esac
done
exec {compiler} "$@"
"""


def test_a_worker_killed_while_linking_leaves_the_cache_usable(monkeypatch):
    compiler = Path("bin", "g++").absolute()
    compiler.parent.mkdir()
    compiler.write_text(KILLED_LINKER.format(compiler=shutil.which("g++")))
    compiler.chmod(0o755)
    monkeypatch.setenv("PATH", str(compiler.parent), prepend=os.pathsep)
    monkeypatch.delenv("CXX", raising=False)
    never_compiled_before = nn.LeakyReLU(time.time() % 1)
    workload = Workload(never_compiled_before, torch.randn(1, 8))
    tiny.compare(workload, "compile=on", mode="infer")
    assert Path("bin", "g++.killed").exists()
    (row,) = tiny.compare(workload, "compile=on", mode="infer").variants
    assert row.speedup is not None, row.reason


class NeverTheSame(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.word = nn.Linear(8, 3), ""

    def forward(self, x):
        self.word += "x"
        return self.linear(x) if len(self.word) else x


def limited():
    torch._dynamo.config.recompile_limit = 2
    return Workload(NeverTheSame(), tiny.vectors())


def test_passing_the_recompile_limit_is_a_failure_and_not_a_time():
    (row,) = tiny.compare("test_compile:limited", "compile=on", mode="infer").variants
    assert (row.verdict, row.speedup, row.seconds) == ("failed", None, None)
    assert "recompile limit" in row.reason


def test_running_eager_is_never_shown_as_compiled():
    model = tiny.mlp()
    model.forward = torch.compiler.disable(model.forward)
    fast = hotlap.apply("compile=on", Workload(model, tiny.vectors()), mode="infer")
    fast.step(next(iter(fast.data)))
    with pytest.raises(hotlap.HotlapError, match="ran eager"):
        fast._runner.settings.read_back()
