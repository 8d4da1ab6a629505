"""`train`, against plain loops and against runs that were never interrupted."""

import copy
import errno
import json
import math
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from test_apply import train as plain_epoch
from torch import nn
from torch.utils.data import DataLoader

import hotlap
from hotlap import HotlapError, Workload
from hotlap.cli import main
from hotlap.training.trainer import Trainer

FORMAT_1 = Path(__file__).parent / "formats" / "1"


def run(command, fault="", launcher=()):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "FAULT": fault}
    words = [sys.executable, *launcher, "-m", "hotlap", *command.split()]
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=240)


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_text())


def assert_same_weights(one, other, **tolerance):
    weights = (load_file(Path(folder, "model.safetensors")) for folder in (one, other))
    torch.testing.assert_close(*weights, **(tolerance or {"rtol": 0, "atol": 0}))


def test_it_trains_as_a_plain_loop_with_a_scheduler_does():
    batches, held_out, plain = tiny.batches(tiny.vectors(60)), tiny.vectors(50), tiny.mlp()
    workload = Workload(
        copy.deepcopy(plain),
        batches,
        optimizer=lambda p: torch.optim.SGD(p, 0.5),
        val_data=held_out,
    )

    def accuracy():
        return (plain(held_out.tensors[0]).argmax(1) == held_out.tensors[1]).double().mean().item()

    optimizer, accuracies = torch.optim.SGD(plain.parameters(), 0.5), [accuracy()]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(batches))
    for _ in range(3):
        loss = 0.0
        for inputs, target in batches:
            loss += nn.functional.cross_entropy(plain(inputs), target, reduction="sum").item() / 60
            plain_epoch(plain, optimizer, [(inputs, target)])
            scheduler.step()
        accuracies.append(accuracy())
    result = hotlap.train(
        workload, epochs=3, schedule="cosine", target_accuracy=accuracies[1], progress=False
    ).to_dict()
    torch.testing.assert_close(workload.model.state_dict(), plain.state_dict())
    epochs = result["epochs"]
    assert [result["initial"]["value"], *(e["metric"] for e in epochs)] == pytest.approx(accuracies)
    assert (result["metric"], epochs[-1]["loss"]) == pytest.approx((accuracies[-1], loss))
    assert [(epoch["samples"], epoch["steps"]) for epoch in epochs] == [(60, 8)] * 3
    assert result["seconds_to_target"] == epochs[0]["seconds"]
    error = 1.96 * math.sqrt(accuracies[-1] * (1 - accuracies[-1]) / 50)
    assert result["score"]["error"] == pytest.approx(error)


@pytest.mark.parametrize(
    "recipe", ["channels_last=on,fused_optimizer=on,amp=fp16", "torchscript=script,workers=1"]
)
def test_checkpoints_load_into_the_plain_model(recipe):
    workload = Workload(tiny.convnet(), tiny.images(), val_data=tiny.images())
    hotlap.train(workload, epochs=2, recipe=recipe, out="run", progress=False)
    checkpoint = torch.load("run/checkpoint.pt", weights_only=True)
    for weights in (checkpoint["model"], load_file("run/model.safetensors")):
        plain = tiny.convnet()
        plain.load_state_dict(weights)
        torch.testing.assert_close(plain.state_dict(), workload.model.state_dict())
    torch.optim.Adam(plain.parameters()).load_state_dict(checkpoint["optimizer"])
    assert ("scale" in checkpoint["scaler"]) == ("fp16" in recipe)


@pytest.mark.parametrize(
    ("fault", "options"), [("killed in a step", "--num-workers 2"), ("killed while saving", "")]
)
def test_a_killed_run_resumes_to_the_same_weights(capsys, fault, options):
    command = f"train jobs:random_everywhere --epochs 3 --schedule onecycle --lr 0.01 {options}"
    assert main(f"{command} --out whole".split()) == 0
    assert run(f"{command} --out cut", fault).returncode == -9
    assert len(result_in("cut")["epochs"]) == 1
    assert main(["train", "jobs:random_everywhere", "--resume", "cut", "--lr", "0.5"]) == 2
    assert "--lr was 0.01" in capsys.readouterr().err
    assert main(["train", "jobs:random_everywhere", "--resume", "cut"]) == 0
    assert_same_weights("whole", "cut")
    losses = [[epoch["loss"] for epoch in result_in(name)["epochs"]] for name in ("whole", "cut")]
    assert losses[0] == losses[1]
    assert {path.name for path in Path("cut").iterdir()} == {
        path.name for path in Path("whole").iterdir()
    }


def test_a_schedule_leaves_the_optimizers_rate_as_it_was():
    model = tiny.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    workload = Workload(model, tiny.vectors(), optimizer=optimizer)
    (epoch,) = hotlap.train(workload, schedule="cosine", progress=False).to_dict()["epochs"]
    assert epoch["learning_rate"] < 0.06
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_a_run_stopped_between_its_profile_and_its_first_epoch_resumes(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    workload = Workload(tiny.mlp(), tiny.vectors())
    options = {"profile": "cprofile", "out": "run", "resume": True, "progress": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "score", interrupt)
        hotlap.train(workload, **options)
    assert len(hotlap.train(workload, **options).to_dict()["epochs"]) == 1


def test_a_checkpoint_stored_in_format_1_still_resumes():
    shutil.copytree(FORMAT_1 / "train", "run")
    workload = Workload(nn.Linear(8, 3), tiny.vectors())
    result = hotlap.train(workload, epochs=2, resume="run", progress=False).to_dict()
    assert result["epochs"][0] == result_in(FORMAT_1 / "train")["epochs"][0]
    assert torch.load("run/checkpoint.pt")["optimizer"]["state"][0]["step"] == 4


def test_a_loss_gone_nan_leaves_the_last_good_checkpoint():
    model = tiny.Before(lambda self, x: x * torch.nan if self.calls == 4 else x)
    with pytest.raises(HotlapError, match=r"nan at step 2 of epoch 2.*last good checkpoint"):
        hotlap.train(Workload(model, tiny.vectors()), epochs=3, out="run", progress=False)
    assert all(
        tensor.isfinite().all() for tensor in torch.load("run/checkpoint.pt")["model"].values()
    )
    assert (result_in("run")["status"], len(result_in("run")["epochs"])) == ("failed", 1)


def test_a_full_disk_leaves_the_last_good_checkpoint(monkeypatch):
    workload = Workload(tiny.mlp(), tiny.vectors())
    hotlap.train(workload, out="run", progress=False)
    before = Path("run/checkpoint.pt").read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(HotlapError, match="No space left on device"):
        hotlap.train(workload, epochs=2, resume="run", progress=False)
    assert Path("run/checkpoint.pt").read_bytes() == before
    assert not list(Path("run").glob(".*"))


def test_the_everyday_flags_a_dry_run_and_a_profile(capsys):
    flags = "--amp resnet20 --pin-memory --cudnn-autotuner --num-workers 1 --threads 1 --n-epochs 9"
    command = (
        f"train {flags} --batch-size 4 --device cpu --dry-run --profile torch --json --out run"
    )
    assert main(command.split()) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["recipe"] == {"threads": 1, "workers": 1, "amp": "bf16"}
    assert [(epoch["steps"], epoch["samples"]) for epoch in result["epochs"]] == [(2, 8)]
    assert sum("without a CUDA GPU" in note for note in result["notes"]) == 2
    assert result["files"] == ["trace.json"]
    assert "aten::convolution" in Path("run/operators.txt").read_text()
    assert not Path("run/checkpoint.pt").exists()


@pytest.mark.parametrize("profiler", ["torch", "cprofile"])
def test_profiling_does_not_change_the_training(profiler):
    command = "train jobs:random_everywhere --out"
    assert (
        main(f"{command} plain".split())
        == main(f"{command} profiled --profile {profiler}".split())
        == 0
    )
    assert_same_weights("plain", "profiled")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--schedule cosin", "Did you mean 'cosine'"),
        ("--optimizer adamm", "Did you mean 'adam'"),
        ("--epochs 0", "at least 1"),
        ("--resume nowhere", "not found"),
        ("--resume", "needs the run's folder"),
        ("--data cifar-1", "Did you mean 'cifar10'"),
        ("--pretrained", "timm:NAME"),
    ],
)
def test_bad_input(capsys, options, said):
    assert main(["train", "resnet20", *options.split()]) == 2
    assert said in capsys.readouterr().err


def test_compare_trains_each_variant_from_the_same_seed():
    data = DataLoader(tiny.vectors(256), 16, shuffle=True)
    workload = Workload(
        tiny.mlp(), data, optimizer=lambda p: torch.optim.SGD(p, 0.3), val_data=tiny.vectors(400)
    )
    result = tiny.compare(workload, ["threads=2", "batch_size=128"], epochs=2)
    same, larger = result.variants
    alone = hotlap.train(workload, epochs=2, progress=False).to_dict()
    assert result.baseline.metric == same.metric == alone["metric"] > larger.metric
    assert larger.trained.total_seconds == sum(epoch.seconds for epoch in larger.trained.epochs)
    assert f"{larger.metric:.2%} ± " in str(result)


def test_a_frozen_backbone_stays_as_it_is():
    workload = hotlap.load_workload("resnet20", subset=16, batch_size=8, freeze_backbone=True)
    before = copy.deepcopy(workload.model.state_dict())
    hotlap.train(workload, epochs=2, progress=False)
    changed = [
        key for key, value in workload.model.state_dict().items() if not value.equal(before[key])
    ]
    assert changed == ["linear.weight", "linear.bias"]


def test_convnext_and_timm_models():
    convnext = hotlap.load_workload(
        "convnext", num_classes=200, image_size=224, batch_size=1, device="cpu"
    )
    assert sum(p.numel() for p in convnext.model.parameters()) == pytest.approx(18e6, rel=0.02)
    assert convnext.model(next(iter(convnext.data))[0]).shape == (1, 200)
    pytest.importorskip("timm")
    assert hotlap.load_workload("timm:resnet10t").model.get_classifier().out_features == 10
    with pytest.raises(hotlap.BadInput, match="Did you mean"):
        hotlap.load_workload("timm:resnet10tt")


def test_pretrained_weights_get_a_new_head_and_their_own_normalisation(monkeypatch):
    from safetensors.torch import save_file
    from torchvision import models

    published = models.resnet18()
    save_file(published.state_dict(), "hub.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "hub.safetensors")
    workload = hotlap.load_workload("resnet18", pretrained=True, seed=5, device="cpu")
    assert torch.equal(workload.model.layer4[1].conv2.weight, published.layer4[1].conv2.weight)
    assert workload.model.fc.out_features == 10
    assert workload.data.dataset.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.parametrize("batch_size", [8, 9])
def test_two_ranks_match_one_process_with_the_doubled_batch(batch_size):
    """At 8 the last step has one rank's batch only; at 9 that batch has one sample."""
    command = "train jobs:uneven --epochs 2 --optimizer sgd --schedule cosine --json"
    assert main(f"{command} --batch-size {2 * batch_size} --out one".split()) == 0
    done = run(
        f"{command} --batch-size {batch_size} --nproc 2 --out two",
        "slow" if batch_size == 8 else "",
    )
    assert done.returncode == 0, done.stderr
    assert_same_weights("one", "two", rtol=1e-5, atol=1e-6)
    one, two = result_in("one"), json.loads(done.stdout)
    for ours, theirs in zip(two["epochs"], one["epochs"], strict=True):
        assert (ours["samples"], ours["loss"]) == (37, pytest.approx(theirs["loss"]))
    assert two["score"] == pytest.approx(one["score"])
    assert two["score"]["samples"] == 21
    if batch_size == 8:
        assert two["ranks"]["straggler"] == 1
        assert two["ranks"]["ranks"][0]["waiting_seconds"] == pytest.approx(0.1, rel=0.5)
        assert two["ranks"]["scaling_efficiency"] < 0.5


def test_a_dead_rank_ends_the_job_with_an_error():
    done = run("train jobs:uneven --epochs 50 --nproc 2 --out run", "dead")
    assert done.returncode == 1
    assert "rank 1 was killed by signal 9" in done.stderr
    assert "Traceback" not in done.stderr


def test_profile_under_torchrun_names_the_slow_rank(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    done = run("profile jobs:uneven --steps 5 --out run", "slow", torchrun.split())
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Rank 1 is the straggler") == 1
    assert result_in("run")["ranks"]["ranks"][1]["phases"]["forward"] == pytest.approx(0.1, rel=0.3)
