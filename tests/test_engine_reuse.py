"""Running a batch in pieces, and reusing what an earlier run exported."""

import copy
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn

import hotlap
from hotlap import HotlapError, Workload
from hotlap.engines import onnx_export, openvino_runtime, shelf
from hotlap.engines.fingerprint import fingerprint
from hotlap.knobs.plain_code import plain_code
from hotlap.knobs.registry import resolve
from hotlap.knobs.situation import Situation


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_pieces_give_the_whole_batchs_outputs_and_so_do_the_plain_lines(engine, monkeypatch):
    plain, batches = tiny.mlp().eval(), tiny.batches(tiny.vectors())
    recipe = f"engine={engine},streams=2,split=3"
    fast = hotlap.apply(recipe, Workload(copy.deepcopy(plain), batches))
    for size in (8, 7, 1):
        x = torch.randn(size, 8)
        torch.testing.assert_close(fast.step(x), plain(x))
    assert fast._runner.settings.read_back()["split"] == "a batch runs as 3 pieces"

    suffix = ".onnx" if engine == "onnxruntime" else ".xml"
    fast._runner.settings.backend.sessions[-1].save(Path(f"model{suffix}"))
    code = plain_code(resolve(recipe), Situation(mode="infer", batch_size=8, cores=2, threads=2))
    names, threads = {"model": tiny.mlp(), "loader": batches}, set(threading.enumerate())
    # A Core of their own would be freed during some later test.
    core = openvino_runtime._core()
    monkeypatch.setattr("openvino.Core", lambda: core)
    exec(code, names)
    assert "x.split(3)" in code
    for size in (4, 1, 11):
        x = torch.randn(size, 8)
        torch.testing.assert_close(names["model"](x), plain(x))
    torch.testing.assert_close(names["output"], plain(batches[-1][0]))  # not overwritten since
    if engine == "openvino":  # whose bindings can fail when Python threads call them at once
        assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("batch_size", [2, 20_000])  # which OpenVINO copies, and which it shares
def test_calls_from_many_threads_keep_their_own_inputs_and_outputs(engine, batch_size):
    plain, inputs = tiny.mlp().eval(), torch.randn(12, batch_size, 8)
    fast = hotlap.apply(f"engine={engine}", Workload(copy.deepcopy(plain), inputs[0]))
    given = inputs.clone()
    fast.step(given[0])
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(fast.model, given))
    torch.testing.assert_close(torch.stack(outputs), plain(inputs))
    assert torch.equal(given, inputs)


def test_a_signal_is_still_handled_after_openvino_models_are_freed():
    script = """
import gc, signal, sys, torch, hotlap
signal.signal(signal.SIGINT, lambda *_: print("handled"))
models = [hotlap.load(sys.argv[1]) for _ in range(2)]
outputs = [model(torch.ones(2, 8)) for model in models]
while models:
    del models[0]
    gc.collect()
signal.raise_signal(signal.SIGINT)
"""
    file = Path(__file__).parent / "formats/1/export/model.xml"
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True) == "handled\n"


def test_a_model_that_mixes_its_samples_is_not_split():
    centred = tiny.Function(lambda m, x: m.inner(x - x.mean(0)), inner=tiny.mlp())
    workload = Workload(centred, tiny.batches(tiny.vectors()))
    (row,) = tiny.compare(workload, "split=2", mode="infer").variants
    assert row.verdict == "rejected"

    summed = tiny.Function(lambda m, x: m.inner(x).sum(0), inner=nn.Linear(8, 3))
    with pytest.raises(HotlapError, match="an output has no row for each sample"):
        hotlap.apply("split=2", Workload(summed, torch.randn(8, 8))).step(torch.randn(8, 8))


def test_a_second_run_exports_nothing_unless_a_weight_has_changed(monkeypatch):
    written, write = [], onnx_export._write
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr(onnx_export, "_write", lambda *given: written.append(write(*given)))
    plain = tiny.mlp().eval()

    def exports():
        x = torch.randn(4, 8)
        fast = hotlap.apply("engine=onnxruntime", Workload(copy.deepcopy(plain), x))
        torch.testing.assert_close(fast.step(x), plain(x))
        return len(written)

    assert [exports(), exports()] == [1, 1]
    plain[2].bias.data += 1
    assert exports() == 2


def test_a_fingerprint_follows_settings_and_code_but_not_inputs():
    def of(model):
        return fingerprint(model, [torch.randn(2, 8)])

    assert of(nn.LeakyReLU(0.1)) == of(nn.LeakyReLU(0.1)) is not None
    assert of(nn.LeakyReLU(0.1)) != of(nn.LeakyReLU(0.2))
    # The same operators at this size, and others at another.
    one = tiny.Function(lambda _, x: x.relu() if len(x) < 5 else x.tanh())
    other = tiny.Function(lambda _, x: x.relu() if len(x) < 5 else x.sin())
    assert of(one) != of(other)


def test_a_fingerprint_leaves_out_what_the_first_call_imports(monkeypatch):
    Path("imported_late.py").write_text("def scale():\n    return 2\n\nSCALE = scale()\n")
    monkeypatch.syspath_prepend(Path.cwd())
    model = tiny.Function(lambda _, x: x * __import__("imported_late").SCALE)
    first, second = (fingerprint(model, [torch.randn(2, 8)]) for _ in range(2))
    assert first == second is not None


def test_a_fingerprint_leaves_out_what_the_garbage_collector_runs():
    model, threshold = nn.ReLU(), gc.get_threshold()
    expected = fingerprint(model, [torch.randn(2, 8)])
    gc.callbacks.append(lambda *_: None)
    gc.set_threshold(1)
    try:
        assert fingerprint(model, [torch.randn(2, 8)]) == expected is not None
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.pop()
    assert gc.isenabled()


def test_the_shelf_drops_what_is_damaged_or_oldest_and_may_be_read_only(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    monkeypatch.setattr(shelf, "MOST_BYTES", 25)
    made, runs = [], iter(range(99))

    def provide(key):
        def make(folder):
            made.append(key)
            (folder / "model").write_text(key * 10)

        folder = Path(f"run-{next(runs)}")
        shelf.provide(folder, lambda: key, make)
        assert (folder / "model").read_text() == key * 10

    for key in "aa":
        provide(key)
    (kept,) = Path("cache").rglob("model")
    kept.write_text("damaged")
    provide("a")
    for key in "bcd":
        provide(key)
    assert len(list(Path("cache").rglob("model"))) == 2
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file/cache")
    provide("d")
    assert made == list("aabcdd")
