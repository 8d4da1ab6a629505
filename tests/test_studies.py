"""Studies: their files, the four shipped ones at tiny sizes, resuming, and the report."""

import codecs
import csv
import json
import os
import pstats
import re
import shutil
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import load_file

from hotlap.cli import main
from hotlap.data import downloads
from hotlap.errors import BadInput
from hotlap.knobs import registry
from hotlap.machine import devices, limits
from hotlap.report import terminal
from hotlap.report.progress import Progress
from hotlap.report.study import study_document, write_study
from hotlap.results.folder import read_record
from hotlap.results.study import Summary
from hotlap.studies import running
from hotlap.studies.planning import Options, plan_study
from hotlap.studies.reading import SHIPPED, find_study, read_study
from hotlap.trials import lanes, race
from hotlap.trials.race import Rule

STORED = Path(__file__).parent / "formats" / "1" / "study"
QUIET = Progress(enabled=False)
JOB = """
import os, signal
from pathlib import Path
from torch import nn

def net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(144, 10))

def fragile():
    model, steps = net(), []

    def count(module, _):
        steps.extend([1] * module.training)
        if len(steps) == 3 and Path("crash").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    model.register_forward_pre_hook(count)
    return model
"""
TINY = 'target = "job.py:net"\ndata = "generated"\nimage_size = 8\nsubset = 32\nbatch_size = 16\n'


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """No GPU, no bf16, no downloads, and the fewest rounds that give an interval."""
    monkeypatch.setattr(devices, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(devices, "native_precisions", lambda _: frozenset())
    monkeypatch.setattr(downloads, "downloaded", lambda name, _: pytest.fail(f"fetched {name}"))
    monkeypatch.setattr(race, "Rule", lambda: Rule(fewest_rounds=2, most_rounds=2))
    monkeypatch.setattr(lanes, "BLOCK_SECONDS", 0.001)
    torch.set_num_threads(1)
    Path("job.py").write_text(JOB)


def saved(text, name="mine.toml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def planned(text, **options):
    study = plan_study(read_study(Path(saved(text))), Options(**options), QUIET)
    return {step.name: step.settings for step in study.steps}


def steps_in(folder="out"):
    return {s["name"]: s for s in json.loads(Path(folder, "result.json").read_text())["steps"]}


def statuses(folder="out"):
    return [step["status"] for step in steps_in(folder).values()]


def verdicts(step):
    return {row["name"]: row["verdict"] for row in step["result"]["variants"]}


def timed(step):
    return [row["name"] for row in step["result"]["variants"] if row["speedup"]]


def summary_rows():
    with Path("out/summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def smoke(name, **smaller):
    """Run a shipped study's own steps, with smaller sizes and (unless None) a tiny model."""
    study = plan_study(read_study(find_study(name)), Options(), QUIET)
    sizes = {"target": f"{Path('job.py').absolute()}:net", "image_size": 8, "subset": 32}
    for step in study.steps:
        step.settings |= {k: v for k, v in sizes.items() if smaller.get(k, v) is not None}
        step.settings |= {k: v for k, v in smaller.items() if v and k in step.settings}
        step.settings["batch_size"] = min(step.settings["batch_size"], 16)
    running.run_study(study, Path("out"), QUIET, time.monotonic())
    assert [step.reason for step in study.steps if step.status == "failed"] == []
    shown = terminal.to_text(study_document(read_record(Path("out"))))
    page = Path("out/report.html").read_text()
    for said in ("quick sizes", "generated data stands in"):
        assert said in page
    return steps_in(), re.sub(r" +", " ", shown), page


def test_transfer(monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    steps, shown, page = smoke("transfer", epochs=1)
    assert "resnet50 is not pretrained here" in page
    assert timed(steps["Speed-ups"]) == ["torchscript=script"]
    assert list(verdicts(steps["Speed-ups"]).values()).count("unavailable") == 3
    assert "Variant Data Forward Backward Optimizer Other Total" in shown
    trained = steps["Fine-tuning"]["result"]
    assert trained["optimizer"] == "Adam"
    for score in (trained["initial"], trained["score"]):
        assert f"{score['value']:.2%} †" in shown
    assert "too short to rank" in page
    assert re.search(r"held-out accuracy of \S+ ± \S+ †", page)
    folder = Path("out/steps/fine-tuning")
    assert "0.weight" in torch.load(folder / "checkpoint.pt")["model"]
    assert pstats.Stats(str(folder / "profile.prof")).total_calls
    assert "profile.prof" in page and "checkpoint.pt" in page


def test_layers():
    steps, shown, page = smoke("layers", target=None, image_size=None, subset=None, steps=3)
    result = steps["One image"]["result"]
    assert (result["job"]["mode"], result["step"]["samples"]) == ("infer", 1)
    # The stem, two in each of nine blocks, and two shortcuts.
    assert [call["type"] for call in result["calls"]].count("Conv2d") == 21
    assert "One image: By type" in shown and "One image: Hot calls" in shown
    assert "One image: All calls" in page
    assert any("call" in path.name for path in Path("out/charts").iterdir())
    assert "†" not in shown


def test_hardware():
    steps, shown, page = smoke("hardware", epochs=1, sweep=["batch_size=16,32"])
    assert statuses() == ["complete"] * 2 + ["unavailable"] * 2 + ["complete"] * 2
    assert steps["CPU, all threads"]["result"]["recipe"]["threads"] == limits.usable_cores()
    assert steps["Batch sizes"]["result"]["baseline"]["recipe"]["amp"] == "off"
    assert list(verdicts(steps["In turns"]).values()).count("unavailable") == 2
    assert "GPU, AMP unavailable" in shown
    for name in ("trace.json", "operators.txt", "model.safetensors"):
        assert Path("out/steps/cpu-one-thread", name).stat().st_size
    rows = [row for row in summary_rows() if not row["status"]]
    assert [row["variant"] for row in rows] == ["", "", "batch_size=16", "batch_size=32"]
    epochs = [steps[row["step"]]["result"]["epochs"][0] for row in rows[:2]]
    epochs += [row["trained"]["epochs"][0] for row in steps["Batch sizes"]["result"]["variants"]]
    for row, epoch in zip(rows, epochs, strict=True):
        gain = epochs[0]["seconds"] / epoch["seconds"]
        assert float(row["speedup_over_first"]) == pytest.approx(gain)
        assert (epoch["samples"], int(row["peak_bytes"])) == (32, epoch["peak_bytes"])
        assert f"{epoch['metric']:.2%}" in shown
        assert row is rows[0] or f"{gain:.2f}× (" in shown
    best = max(epochs[0]["seconds"] / epoch["seconds"] for epoch in epochs)
    assert (f"{best:.2f}× (" in page and "drift between separate runs" in page) == (best > 1)


def test_activations(monkeypatch):
    """Compiling and the engines would take minutes, and have tests of their own."""
    real = registry.why_unavailable

    def slow_ones_too(recipe, situation):
        slow = recipe.keys() & {"compile", "engine"}
        return "left out of this test" if slow else real(recipe, situation)

    monkeypatch.setattr(registry, "why_unavailable", slow_ones_too)
    steps, shown, _ = smoke("activations", epochs=1)
    assert set(statuses()) == {"complete"}
    assert len(verdicts(steps["Compile and AMP"])) == 3
    others = [f"activation={name}" for name in ("hardswish", "relu", "fastswish")]
    for name in ("Batch 1", "Batch 64", "Trained"):
        assert timed(steps[name]) == others
    for row in steps["Trained"]["result"]["variants"]:
        assert re.search(rf"{row['name']} .*×.*×.* {row['metric']:.2%} ± \S+ †", shown)
    assert "activation=relu,compile=on unavailable unavailable" in shown
    forms = [row for row in summary_rows() if row["step"] == "FastSwish forms"]
    assert len(forms) == 4 and all(int(row["peak_bytes"]) for row in forms)
    assert "engine=tensorrt,int8=static unavailable" in shown
    served = steps["Engines"]["result"]["baseline"]["metric"]
    assert served == pytest.approx(steps["Model to deploy"]["result"]["metric"])
    assert "Saved model.onnx" in shown
    trained = load_file("out/steps/model-to-deploy/model.safetensors")["0.weight"]
    exported = onnx.load("out/steps/onnx/model.onnx").graph.initializer
    assert any(onnx.numpy_helper.to_array(each).tolist() == trained.tolist() for each in exported)


def test_the_full_sizes_of_the_shipped_studies(monkeypatch):
    def steps(name, **options):
        options = Options(data="generated", weights="job.py", **options)
        study = plan_study(read_study(SHIPPED / f"{name}.toml"), options, QUIET)
        assert study.quick != options.full
        assert not (options.full and any(step.too_short_to_rank for step in study.steps))
        return {step.name: step.settings for step in study.steps}

    assert steps("transfer", full=True)["Fine-tuning"]["epochs"] == 20
    assert steps("layers", full=True)["One image"]["steps"] == 10_000
    assert steps("hardware")["Batch sizes"]["sweep"] == ["batch_size=16,32,64,128,256,512"]
    for full, sizes in ((True, (224, 128)), (False, (64, 32))):
        training = steps("activations", full=full)["Compile and AMP"]
        assert (training["image_size"], training["batch_size"]) == sizes
    assert all(each["device"] == "cuda" for each in training["variants"] if "amp" in each)
    monkeypatch.setattr(devices, "native_precisions", lambda _: frozenset({"bf16"}))
    assert {"amp": "bf16"} in steps("activations")["Compile and AMP"]["variants"]


PLAIN = """about = "café"
target = "resnet20-plain"
batch_size = 8
freeze_backbone = true
set = { channels_last = "on" }

[[step]]
name = "a"
run = "compare"
variants = ["fused_optimizer=on"]
sweep = "batch_size=2,4"
"""
TYPED = """About = "café"
Target = "ResNet20_Plain"
Batch-Size = "8"
freeze-backbone = "On"
[SET]
Channels-Last = true

[Step]
Name = "a"
RUN = "Compare"
variants = [{ Fused-Optimizer = true }]
sweep = { batch-size = [2, 4] }
"""


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        codecs.BOM_UTF8 + PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.encode("utf-16"),
        PLAIN.encode("cp1252"),
        TYPED,
    ],
    ids=["plain", "BOM and CRLF", "UTF-16", "Windows-1252", "other spellings"],
)
def test_files_as_people_save_them(content):
    assert planned(content)["a"] == {
        "target": "resnet20-plain",
        "batch_size": 8,
        "freeze_backbone": True,
        "set": {"channels_last": "on"},
        "variants": [{"fused_optimizer": "on"}],
        "sweep": ["batch_size=2,4"],
    }
    assert read_study(Path("mine.toml")).about == "café"


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ('run = "train"\nepoks = 2', "step 2: unknown key 'epoks'. Did you mean 'epochs'?"),
        ('run = "trian"', "step 2: run: unknown kind of step 'trian'. Did you mean 'train'?"),
        ('name = "b"', "step 2: run: this key is missing"),
        ('run = "train"\nname = "First"', "an earlier step is called 'First' too"),
        ('run = "train"\nname = ".."', "needs a letter or a digit"),
        ('run = "train"\nsteps = 3', "steps is for profile steps, not for train"),
        ('run = "train"\namp = "bf16"', 'amp is a knob: write set = "amp=..."'),
        ('run = "train"\nepochs = 0', "epochs: expected a whole number from 1, not 0"),
        ('run = "train"\nepochs = true', "epochs: expected a whole number"),
        ('run = "train"\nlr = nan', "lr: expected a number"),
        ('run = "train"\nlr = 1\nLR = 2', "lr is set twice"),
        ('run = "train"\nquick.schedule = "cosin"', "quick: schedule: unknown schedule 'cosin'"),
        ('run = "train"\nweights_from = "frist"', "weights_from: unknown earlier train step"),
        ('run = "train"\nweights_from = "train"', "weights_from: unknown earlier train step"),
        ('run = "train"\nweights = "none.pt"', "weights file not found"),
        ('run = "train"\ndata = "cifar1O"', "data: unknown data set or folder 'cifar1o'. Did"),
        ('run = "train"\ndata = "no/such"', "data: data not found"),
        ('run = "train"\ntarget = "resnet2O"', "Did you mean 'resnet20'?"),
        ('run = "train"\nbatch_size = 64', "more than the subset has"),
        ('run = "train"\npretrained = true', "pretrained is for built-in targets"),
        ('run = "compare"', "needs variants"),
        ('run = "compare"\nvariants = ["chanels_last=on"]', "Did you mean 'channels_last'?"),
        ('run = "compare"\nsweep = "amp=bf17"', "sweep: unknown value for amp: 'bf17'"),
        ('run = "compare"\nsweep = "amp=off"\nepochs = 1\nmode = "infer"', "trains each variant"),
        ('run = "train"\n[quick]\nsubst = 1', "quick: unknown key 'subst'. Did you mean 'subset'?"),
        ('run = "train"\n[[steps]]', "write [[step]], not [[steps]]"),
        ('run = "train"\n[[table]]\nsteps = ["frist"]', "table 1: steps: unknown compare or train"),
        ('run = "train"\ndata = "C:\\Users\\me"', "Write paths with /"),
        ("run = train", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(ending, said, capsys):
    text = f'{TINY}[[step]]\nname = "first"\nrun = "train"\n[[step]]\n{ending}\n'
    assert main(["study", saved(text), "--full", "--out", "out"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("hotlap: error: mine.toml: ") and said in error
    assert not Path("out").exists()


def test_an_unknown_study_suggests_the_nearest(capsys):
    assert main(["study", "hardwear"]) == 2
    assert "Did you mean 'hardware'?" in capsys.readouterr().err


def test_which_setting_wins():
    text = """target = "resnet20"
        batch_size = 8
        epochs = 9
        set = "threads=1,workers=1"
        data = "cifar10"
        quick = { batch_size = 4, epochs = 2 }
        [[step]]
        run = "train"
        set = "workers=2"
        without_gpu.lr = 0.5
        [[step]]
        run = "compare"
        sweep = "threads=all"
        batch_size = 3
        data = "generated"
    """
    quick, full = planned(text, data="job.py"), planned(text, full=True)
    assert quick["train"] == {
        "target": "resnet20",
        "batch_size": 4,
        "epochs": 2,
        "lr": 0.5,
        "data": str(Path("job.py").absolute()),
        "set": {"threads": 1, "workers": 2},
    }
    assert (full["train"]["batch_size"], full["train"]["epochs"]) == (8, 9)
    assert (quick["compare"]["batch_size"], quick["compare"]["data"]) == (3, "generated")
    assert "epochs" not in quick["compare"]


def test_paths_start_from_the_file():
    home = Path("elsewhere").absolute()
    (home / "images").mkdir(parents=True)
    shutil.copy("job.py", home / "own.py")
    (home / "fast.toml").write_text("channels-last = true")
    text = 'target = "own.py:net"\ndata = "images"\nset = "fast.toml"\n[[step]]\nrun = "profile"'
    (step,) = plan_study(read_study(Path(saved(text, home / "s.toml"))), Options(), QUIET).steps
    assert step.settings["target"] == f"{home}/own.py:net"
    assert step.settings["data"] == f"{home}/images"
    assert step.settings["set"] == {"channels_last": "on"}


def test_a_data_set_is_downloaded_only_when_asked_for(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    text = 'target = "resnet20"\ndata = "CIFAR-10"\n[[step]]\nrun = "profile"'
    assert planned(text)["profile"]["data"] == "generated"
    archive = tmp_path / "hotlap" / "downloads" / "cifar-10-python.tar.gz"

    def download(name, _):
        archive.parent.mkdir(parents=True)
        archive.touch()
        return tmp_path

    monkeypatch.setattr(downloads, "downloaded", download)
    assert planned(text, data="cifar10")["profile"]["data"] == "cifar10"
    assert planned(text)["profile"]["data"] == "cifar10"  # now that it is at hand


CHAIN = f"""{TINY}
[[step]]
name = "first"
run = "train"
epochs = 2

[[step]]
name = "second"
run = "train"
weights_from = "First"
"""


def interrupt(monkeypatch, name):
    """Ctrl-C as the named step begins. Gives the list of the steps that are started."""
    started, run_step = [], running.run_step

    def watched(step, *rest):
        started.append(step.name)
        if started.count(name) == 1 and step.name == name:
            raise KeyboardInterrupt
        run_step(step, *rest)

    monkeypatch.setattr(running, "run_step", watched)
    return started


def test_the_same_command_goes_on_after_an_interruption_or_a_kill(monkeypatch, capsys):
    started = interrupt(monkeypatch, "second")
    assert main(["study", saved(CHAIN)]) == 130
    (folder,) = Path("runs").iterdir()
    assert statuses(folder) == ["complete", "interrupted"]
    assert "has not finished" in (folder / "report.html").read_text()
    capsys.readouterr()
    assert main(["study", "mine.toml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((folder / "result.json").read_text())
    assert started == ["first", "second", "second"]
    first, second = (step["result"] for step in steps_in(folder).values())
    assert second["initial"]["value"] == first["score"]["value"] != first["initial"]["value"]
    # As a kill leaves it: the study's last save is missing, and its claim is stale.
    record = read_record(folder)
    record.status = record.steps[1].status = "running"
    record.steps[1].result = None
    write_study(folder, record)
    (folder / ".hotlap-running").write_text(f"{os.getpid()} 0 True")
    assert main(["study", "mine.toml"]) == 0
    assert len(started) == 3 and statuses(folder) == ["complete"] * 2


def test_a_copied_project_resumes_but_not_on_other_data(monkeypatch, capsys):
    for name in ("project/data.npz", "elsewhere.npz"):
        Path(name).parent.mkdir(exist_ok=True)
        np.savez(name, x=np.zeros((40, 8, 8, 3), np.uint8), y=np.arange(40) % 10)
    saved(JOB, "project/job.py")
    saved(CHAIN.replace('"generated"', '"data.npz"'), "project/mine.toml")
    started = interrupt(monkeypatch, "second")
    monkeypatch.chdir("project")
    assert main(["study", "mine.toml"]) == 130
    monkeypatch.chdir(shutil.copytree(Path.cwd(), Path.cwd().parent / "copy"))
    (folder,) = Path("runs").iterdir()
    assert main(["study", "mine.toml", "--data", "../elsewhere.npz", "--out", str(folder)]) == 2
    assert "data was" in capsys.readouterr().err
    assert main(["study", "mine.toml"]) == 0
    assert (started, statuses(folder)) == (["first", "second", "second"], ["complete"] * 2)


@pytest.mark.parametrize(
    ("gain", "said"),
    [
        (1.2, "No run is shown to be faster than a; b has 1.20× (0.91–1.58)"),
        (2, "b, over a by 2.00×"),
    ],
)
def test_a_headline_over_separate_runs_allows_for_drift(gain, said):
    study = read_record(STORED)
    first = study.steps[0]
    epochs = [replace(each, seconds=each.seconds / gain) for each in first.result.epochs]
    faster = replace(first, name="b", result=replace(first.result, epochs=epochs))
    study.steps, study.tables = (
        [replace(first, name="a"), faster],
        [Summary(title="", steps=["a", "b"])],
    )
    assert said in study_document(study).answer


def test_changes_are_noticed_and_nothing_is_overwritten(monkeypatch, capsys):
    assert main(["study", saved(CHAIN), "--out", "out"]) == 0
    before, started = Path("out/result.json").read_bytes(), interrupt(monkeypatch, None)

    def refusal(file, *options):
        assert main(["study", file, *options, "--out", "out"]) == 2
        assert Path("out/result.json").read_bytes() == before
        return capsys.readouterr().err

    assert "epochs was 2, and is now 3" in refusal(saved(CHAIN.replace("= 2", "= 3")))
    assert 'device was not set, and is now "cpu"' in refusal(saved(CHAIN), "--device", "cpu")
    assert "holds the study mine" in refusal(saved(CHAIN, "other.toml"))
    saved(JOB + "# edited", "job.py")
    assert "the target file has other contents" in refusal("mine.toml")
    saved(JOB, "job.py")
    Path("out/steps/first").rename("aside")
    assert "used weights that 'first' must train again" in refusal("mine.toml")
    Path("aside").rename("out/steps/first")
    own = Path("out/steps/first/result.json")
    stored = own.read_bytes()
    own.write_bytes(b"\xff" + stored)
    assert "damaged" in refusal("mine.toml")
    own.write_bytes(stored)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(devices, "cpu_name", lambda: "another processor")
        assert "would mix the two" in refusal("mine.toml")
    assert main(["study", "mine.toml", "--out", "out/steps/first"]) == 2
    assert main(["study", saved(CHAIN + '[[step]]\nrun = "train"'), "--out", "out"]) == 0
    assert started == ["train"]


def test_a_crash_costs_its_step_which_then_goes_on_from_its_checkpoint(capsys):
    text = CHAIN.replace('"first"\n', '"first"\ntarget = "job.py:fragile"\n')
    text += '[[step]]\nname = "undisturbed"\nrun = "train"\nepochs = 2'
    Path("crash").touch()
    assert main(["study", saved(text), "--out", "out"]) == 1
    assert statuses() == ["failed", "unavailable", "complete"]
    shown = capsys.readouterr().out
    assert "the process died" in shown and "needs the weights of 'first'" in shown
    Path("crash").unlink()
    assert main(["study", saved("lr = 0.5\n" + text), "--out", "out"]) == 2
    assert "It left a checkpoint" in capsys.readouterr().err
    saved(text)
    assert main(["study", "mine.toml", "--out", "out"]) == 0
    assert "Resumed after epoch 1." in steps_in()["first"]["result"]["notes"]
    both = (load_file(f"out/steps/{name}/model.safetensors") for name in ("first", "undisturbed"))
    torch.testing.assert_close(*both, rtol=0, atol=0)


def test_a_failed_step_can_be_mended():
    text = f'{TINY}[[step]]\nrun = "train"\nlr = 1e30\noptimizer = "sgd"\nepochs = 3'
    assert main(["study", saved(text), "--out", "out"]) == 1
    assert "diverged" in steps_in()["train"]["reason"]
    assert main(["study", saved(text.replace("1e30", "0.01")), "--out", "out"]) == 0


def test_users_text_stays_text(capsys):
    name = "=<script>../[bold]x|y\\u001b[2J"
    text = f'about = "{name}"\n{TINY}[[step]]\nname = "{name}"\nrun = "train"\n'
    text += f'[[table]]\ntitle = "{name}"\nsteps = "{name}"'
    assert main(["study", saved(text), "--out", "out"]) == 0
    shown = capsys.readouterr()
    assert "=<script>../[bold]x|y\\x1b[2J" in shown.out and "\x1b[2J" not in shown.out + shown.err
    assert [path.name for path in Path("out/steps").iterdir()] == ["script-bold-x-y-2j"]
    assert "=&lt;script&gt;../" in Path("out/report.html").read_text()
    for file in ("report.html", "summary.md"):
        assert "=<script>" not in Path("out", file).read_text()
    assert summary_rows()[0]["step"].startswith("'=")


def test_a_stored_study_is_drawn_from_its_result_alone():
    Path("out").mkdir()
    write_study(Path("out"), read_record(STORED))
    content = json.loads((STORED / "result.json").read_text())
    assert (content["format"], content["kind"]) == (1, "study")
    page = Path("out/report.html").read_text()
    assert f"{content['steps'][0]['result']['metric']:.2%} †" in page
    assert "no CUDA device is available" in page
    assert Image.open(next(Path("out/charts").iterdir())).format == "PNG"
    saved(json.dumps(content | {"format": 2}), "out/result.json")
    with pytest.raises(BadInput, match="newer hotlap"):
        read_record(Path("out"))
