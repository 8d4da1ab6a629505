"""Whole commands on a CUDA GPU. Each worker starts CUDA anew, so the work is spread over tests."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import pytest
import tiny
import torch
from safetensors.torch import load_file
from script_texts import EXAMPLES, script
from torch import nn
from torch.utils.data import DataLoader

import hotlap
from hotlap import Workload
from hotlap.cli import main
from hotlap.data import downloads
from hotlap.engines.runtimes import RUNTIMES
from hotlap.machine import devices
from hotlap.report.progress import Progress
from hotlap.studies.planning import Options, plan_study
from hotlap.studies.reading import find_study, read_study
from hotlap.studies.running import run_study
from hotlap.trials import lanes, race
from hotlap.trials.race import Rule

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
GRAPHS = "compile=reduce-overhead"
QUIET = Progress(enabled=False)

CONVNET = f"""
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(),
                      nn.Linear(144, 3)).to("{DEVICE}")
optimizer = torch.optim.Adam(model.parameters(), 0.01)
images = torch.randn(64, 3, 8, 8)
loader = DataLoader(TensorDataset(images, images.mean((2, 3)).argmax(1)), 8, shuffle=True)
def epoch():
    return sum(update(x.to("{DEVICE}"), y.to("{DEVICE}")).item() for x, y in loader)
"""
TRAINING = CONVNET + "for _ in range(10_000): epoch()"
GAN = f"""
generator = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).to("{DEVICE}")
critic = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1)).to("{DEVICE}")
del optimizer
one, other = (torch.optim.Adam(each.parameters()) for each in (critic, generator))
for _ in range(10_000):
    fake = generator(torch.randn(32, 8, device="{DEVICE}"))
    one.zero_grad()
    critic(torch.ones_like(fake)).mean().neg().backward()
    critic(fake.detach()).mean().backward()
    one.step()
    other.zero_grad()
    critic(fake).mean().neg().backward()
    other.step()
"""
JOB = """
from torch import nn

def net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(144, 10))
"""


@pytest.fixture(autouse=True)
def short_and_offline(monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(downloads, "downloaded", lambda name, _: pytest.fail(f"fetched {name}"))
    monkeypatch.setattr(race, "Rule", lambda: Rule(fewest_rounds=2, most_rounds=2))
    monkeypatch.setattr(lanes, "BLOCK_SECONDS", 0.001)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    torch.set_num_threads(1)


def python(*words):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_text())


def ran_on_the_gpu(result):
    return result["environment"]["device"].startswith(DEVICE)


def measured(result):
    """The rows by name, once each is known to have passed its check and been timed."""
    rows = {row["name"]: row for row in result["variants"]}
    assert rows
    assert {name: row["reason"] for name, row in rows.items() if not row["speedup"]} == {}
    assert all(row["check"] and row["peak_bytes"] for row in rows.values())
    effects = [effect for row in rows.values() for effect in row["effects"].items()]
    assert [effect for effect in effects if "no effect" in effect[1]] == []
    return rows


def short_study(name, only=None, keep=lambda variant: True, **smaller):
    """The results of a shipped study's steps, by name, with a tiny model unless target is None."""
    Path("job.py").write_text(JOB)
    study = plan_study(read_study(find_study(name)), Options(device=DEVICE), QUIET)
    if only:
        study.steps, study.tables = [step for step in study.steps if step.name in only], []
    sizes = {"target": f"{Path('job.py').absolute()}:net", "image_size": 8, "subset": 32}
    smaller = {"epochs": 1, **smaller}
    for step in study.steps:
        step.settings |= sizes if "target" not in smaller else {}
        step.settings |= {k: v for k, v in smaller.items() if v and k in step.settings}
        step.settings["batch_size"] = min(step.settings["batch_size"], 16)
        if "variants" in step.settings:
            step.settings["variants"] = list(filter(keep, step.settings["variants"]))
    run_study(study, Path("out"), QUIET, time.monotonic())
    assert {step.name: step.reason for step in study.steps if step.status != "complete"} == {}
    assert "generated data stands in" in Path("out/report.html").read_text()
    return {step["name"]: step["result"] for step in result_in("out")["steps"]}


# Slow and quick tests alternate, since xdist hands them out in order.


def test_the_hardware_study():
    steps = short_study("hardware", sweep=["batch_size=16,32"])
    assert len(measured(steps["In turns"])) == 3
    for row in measured(steps["Batch sizes"]).values():
        assert row["trained"]["epochs"][0]["samples"] == 32
    assert steps["GPU, AMP"]["effects"]["amp"] == "ran in fp16"
    for name in ("GPU, fp32", "GPU, AMP", "Batch sizes"):
        assert ran_on_the_gpu(steps[name])
    for name in ("GPU, fp32", "GPU, AMP"):
        assert any(operator["kernel"] for operator in steps[name]["operators"])


def test_the_peak_memory_includes_what_a_cuda_graph_works_in():
    device, graph = torch.device(DEVICE), torch.cuda.CUDAGraph()
    x = torch.ones(2**24, device=device)
    (x + 1).sum()
    with torch.cuda.graph(graph):
        (x + 1).sum()
    devices.reset_peak_memory(device)
    graph.replay()
    assert devices.peak_memory(device) >= torch.cuda.memory_allocated() + x.nbytes


def test_the_activations_study_trains_compiled_and_in_half_precision():
    step = "Compile and AMP"
    result = short_study("activations", [step], lambda variant: "amp" in variant)[step]
    half, both = measured(result).values()
    assert half["trained"]["score"] and both["trained"]["score"]
    assert both["effects"]["compile"].startswith("graphs: ")
    assert ran_on_the_gpu(result)


def test_a_script_runs_under_a_recipe():
    watching = """
torch.set_float32_matmul_precision("medium")
seen = set()
model[0].register_forward_hook(lambda m, i, out: seen.add(f"{out.device.type} {out.dtype}"))
losses = [epoch() for _ in range(10)]
print(losses[-1] < losses[0] / 2, *seen, torch.get_float32_matmul_precision())
torch.save(model.state_dict(), "weights.pt")
"""
    if "bf16" not in devices.native_precisions(torch.device(DEVICE)):
        pytest.skip("needs bf16")
    recipe = "amp=bf16,fused_optimizer=on,channels_last=on,pin_memory=on,tf32=on"
    done = python("-m", "hotlap", "run", script(CONVNET + watching), "--set", recipe)
    assert done.stdout.split() == ["True", DEVICE, "torch.bfloat16", "medium"]
    assert torch.load("weights.pt")["0.weight"].dtype == torch.float32
    assert [line for line in done.stderr.splitlines() if line.startswith("hotlap: ")][1:] == [
        "hotlap: tf32 had no effect: it was already on"
    ]


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_compiled_models_pass_their_checks(mode):
    data = DataLoader(tiny.images(), 8)
    workload = Workload(tiny.convnet().to(DEVICE), data, val_data=DataLoader(tiny.images(20), 8))
    result = tiny.compare(workload, ["compile=on", GRAPHS], mode=mode).to_dict()
    what = "outputs, gradients and updates" if mode == "train" else "outputs"
    for row in measured(result).values():
        assert row["check"].startswith(f"{what} match")
        if mode == "infer":  # one sample of the 20 may be a near tie
            assert row["metric"] == pytest.approx(result["baseline"]["metric"], abs=0.051)
    assert ran_on_the_gpu(result)


def test_max_autotune_passes_its_check():
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64)).to(DEVICE)
    workload = Workload(model, [torch.randn(64, 256) for _ in range(3)])
    result = tiny.compare(workload, "compile=max-autotune", mode="infer").to_dict()
    (row,) = measured(result).values()
    assert row["check"].startswith("outputs match")
    assert ran_on_the_gpu(result)


def test_the_layers_study():
    result = short_study("layers", target=None, steps=3)["One image"]
    assert [call["type"] for call in result["calls"]].count("Conv2d") == 21
    convolutions = [layer for layer in result["layers"] if layer["type"] == "Conv2d"]
    assert min(layer["forward_seconds"] for layer in convolutions) > 0
    assert ran_on_the_gpu(result)


def test_the_activations_study_trains_each_activation():
    result = short_study("activations", ["Trained"], subset=64)["Trained"]
    rows = measured(result)
    assert len(rows) == 3
    for row in rows.values():
        assert row["trained"]["score"]
        assert [each["batch_size"] for each in row["inference"]] == [1, 64], result["notes"]
    assert "no kernel" not in rows["activation=fastswish"]["effects"]["activation"]
    assert ran_on_the_gpu(result)


def test_a_script_with_several_backward_passes_is_profiled():
    """The generator's nodes are made before two backward passes that run in another thread."""
    result = hotlap.profile(script(GAN), steps=3, progress=False).to_dict()
    layers = {layer["path"]: layer for layer in result["layers"]}
    assert layers["generator.0"]["backward_flops"] == 2 * 32 * 8 * 16
    assert layers["generator.2"]["backward_flops"] == 2 * 2 * 32 * 16 * 2
    assert layers["generator.2"]["backward_seconds"] > 0
    assert min(result["phases"][name] for name in ("forward", "backward", "optimizer")) > 0
    assert result["memory"]["optimizer_state"] > 0
    kernels = [operator for operator in result["operators"] if operator["kernel"]]
    assert any("generator.2" in kernel["layers"] for kernel in kernels), kernels
    assert ran_on_the_gpu(result)


def test_the_activations_study_times_inference():
    def keep(variant):
        return "compile" not in variant or variant.get("activation") == "fastswish"

    steps = short_study("activations", ["Batch 1", "Batch 64"], keep)
    assert [len(measured(result)) for result in steps.values()] == [4, 4]
    assert all(map(ran_on_the_gpu, steps.values()))


def test_a_ddp_script_is_profiled_on_nccl():
    ranks = min(torch.cuda.device_count(), 2) or 1
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port} -m hotlap"
    profile = ["profile", EXAMPLES / "ddp.py", "--steps", "3", "--out", "out"]
    python("-m", "torch.distributed.run", *torchrun.split(), *profile)
    result = result_in("out")
    assert (result["step"]["samples"], Path("ddp.pt").exists()) == (16, False)
    if ranks > 1:
        assert result["ranks"]["backend"] == "nccl"
    assert ran_on_the_gpu(result)  # where the script chooses NCCL


def test_variants_of_a_script_pass_their_checks():
    half = ["amp=bf16"] if "bf16" in devices.native_precisions(torch.device(DEVICE)) else []
    result = tiny.compare(script(TRAINING), ["fused_optimizer=on", GRAPHS, *half]).to_dict()
    fused, graphed, *approximate = measured(result).values()
    assert fused["effects"] == {"fused_optimizer": "fused kernel"}
    for row in (fused, graphed):
        assert row["check"].startswith("outputs, gradients and updates match")
    assert all(row["check"].startswith("mean loss over") for row in approximate)
    assert ran_on_the_gpu(result)


def test_graphs_and_early_copies_pass_their_checks():
    variants = ["cuda_graph=on", "copy_ahead=on"]
    workload = Workload(tiny.convnet(0.2).to(DEVICE), DataLoader(tiny.images(256), 8))
    for job, effect in ((workload, "the whole step is one"), (script(TRAINING), "a graph each")):
        graphed, copied = measured(tiny.compare(job, variants).to_dict()).values()
        assert graphed["effects"]["cuda_graph"].startswith(effect)
        for row in (graphed, copied):
            assert row["check"].startswith("outputs, gradients and updates match")


def test_a_step_that_is_one_graph_is_profiled():
    data = DataLoader(tiny.images(256), 8)
    result = tiny.profile(tiny.convnet().to(DEVICE), data, recipe="cuda_graph=on")
    assert result["effects"]["cuda_graph"].startswith("the whole step is one graph")
    assert result["layer"]["0"]["backward_seconds"] > 0


def test_two_ranks_match_one_process_with_the_doubled_batch():
    command = f"train jobs:uneven --device {DEVICE} --epochs 2 --optimizer sgd --batch-size"
    assert main(f"{command} 16 --out one".split()) == 0
    python("-m", "hotlap", *f"{command} 8 --nproc 2 --out two".split())
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("one", "two"))
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)
    result = result_in("two")
    assert result["ranks"]["backend"] == ("nccl" if torch.cuda.device_count() > 1 else "gloo")
    assert ran_on_the_gpu(result)


def test_the_activations_study_deploys():
    for package in ("onnx", "onnxscript", "onnxruntime"):
        pytest.importorskip(package)
    steps = short_study("activations", ["Model to deploy", "ONNX", "Engines"])
    assert Path("out/steps/onnx/model.onnx").is_file()
    engines = steps["Engines"]
    for row in engines["variants"]:
        engine = row["recipe"]["engine"]
        lacks_int8 = engine == "onnxruntime" and "int8" in row["recipe"]
        if not (RUNTIMES[engine].why_unavailable(DEVICE) or lacks_int8):
            assert row["speedup"], f"{row['name']}: {row['reason']}"
    assert ran_on_the_gpu(engines) and ran_on_the_gpu(steps["Model to deploy"])


class OwnLoss(nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()


def test_training_keeps_the_losses_that_a_cuda_graph_gives():
    def epochs(recipe):
        torch.manual_seed(0)
        workload = Workload(OwnLoss(8, 3).to(DEVICE), [torch.randn(4, 8) for _ in range(12)])
        result = hotlap.train(workload, epochs=2, recipe=recipe, progress=False).to_dict()
        return [epoch["loss"] for epoch in result["epochs"]]

    assert epochs(GRAPHS) == pytest.approx(epochs(None), rel=1e-3)
    counted = torch._dynamo.utils.counters["inductor"]
    assert "cudagraph_recorded_non_static_inputs" in counted, "no graph was recorded"


def test_the_transfer_study():
    steps = short_study("transfer")
    rows = measured(steps["Speed-ups"])
    assert len(rows) == 4
    assert all(row["phases"]["backward"] > 0 for row in rows.values())
    assert steps["Fine-tuning"]["score"]["samples"] > 0
    assert all(map(ran_on_the_gpu, steps.values()))


def test_the_activations_study_compares_the_forms_of_fastswish():
    result = short_study("activations", ["FastSwish forms"])["FastSwish forms"]
    assert len(measured(result)) == 3
    assert ran_on_the_gpu(result)


def pause(model, inputs):
    time.sleep(0.02)  # no operator, so a trace is far faster


@pytest.mark.parametrize(
    ("only", "recipe", "kind"),
    [(["torchscript"], None, "torchscript"), ([], "amp=fp16,channels_last=on", "pt2")],
)
def test_a_tuned_model_loads_and_matches(only, recipe, kind):
    model = tiny.Before(pause, tiny.convnet()).to(DEVICE).eval()
    workload = Workload(model, tiny.batches(tiny.images(), 2))
    result = tiny.tune(workload, only, mode="infer", recipe=recipe, out="run").to_dict()
    assert result["artifact"], result["notes"]
    assert result["artifact"]["kind"] == kind, result["best"]["reason"]
    inputs = torch.randn(7, 3, 8, 8)
    with torch.no_grad():
        expected = model(inputs.to(DEVICE))
    torch.testing.assert_close(hotlap.load("run")(inputs), expected, rtol=0, atol=5e-3)


def test_onnx_runtime_is_exact_on_cuda():
    pytest.importorskip("onnxscript")
    if reason := RUNTIMES["onnxruntime"].why_unavailable(DEVICE):
        pytest.skip(reason)
    workload = Workload(nn.Linear(512, 512).to(DEVICE), [torch.randn(64, 512)])
    result = tiny.compare(workload, "engine=onnxruntime", mode="infer").to_dict()
    (row,) = measured(result).values()
    assert row["effects"]["engine"].startswith("CUDAExecutionProvider")
