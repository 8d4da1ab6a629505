"""Comparing, tuning and running unmodified scripts, without harm; and `--against`."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from script_texts import EXAMPLES, script

from hotlap.cli import main
from hotlap.cli.parser import parse_arguments
from hotlap.processes.workers import Workers
from hotlap.recipe import to_toml
from hotlap.scripts import containment

IMAGES = """
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Flatten(),
                      nn.Linear(144, 3))
optimizer = torch.optim.Adam(model.parameters())
class Noisy(Dataset):
    def __len__(self): return 400
    def __getitem__(self, index): return torch.randn(3, 8, 8), index % 3
loader = DataLoader(Noisy(), 8, shuffle=True)
"""
LOOP = "for _ in range(10_000):\n    for x, y in loader: update(x, y)\n"


def test_variants_of_a_script_are_checked_against_it():
    variants = [
        "workers=1,channels_last=on,fused_optimizer=on",
        "amp=bf16",
        "int8=static",
    ]
    exact, half, quantized = tiny.compare(script(IMAGES + LOOP), variants).variants
    assert "outputs, gradients and updates match" in exact.check
    assert "same samples and labels in the first" in exact.check
    assert "other random draws that vary as much" in exact.check
    assert "loader" not in half.check
    assert exact.effects == {
        "workers": "1 process",
        "fused_optimizer": "fused kernel",
        "channels_last": "feature maps converted",
    }
    assert "mean loss over 12 steps" in half.check
    assert quantized.verdict == "unavailable"


def test_a_variant_that_computes_something_else_is_rejected():
    wrong = "model[0].register_forward_hook(lambda m, i, o: o * torch.get_num_threads())\n"
    body = wrong + "loader = DataLoader(data, 8)\n" + LOOP
    (row,) = tiny.compare(script(body), "threads=3").variants
    assert (row.verdict, "outputs differ" in row.reason) == ("rejected", True)


def test_a_scheduler_and_an_unused_optimizer_dont_spoil_the_check():
    target = script("""
    later = torch.optim.LBFGS(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 50, 1))
    for x, y in DataLoader(data, 1):
        update(x, y)
        scheduler.step()
    """)
    (row,) = tiny.compare(target, "fused_optimizer=on").variants
    assert "updates match" in row.check, row.reason


def test_a_short_gan_is_compared_by_running_it_again():
    (row,) = tiny.compare(
        f"{EXAMPLES / 'gan.py'} -- --iterations 60", "fused_optimizer=on"
    ).variants
    assert (row.samples, row.effects) == (64, {"fused_optimizer": "fused kernel"}), row.reason
    assert "updates match" in row.check


@pytest.mark.alone
def test_tune_finds_a_gain_says_what_to_change_and_harms_nothing():
    Path("best.pt").write_text("the user's own")
    Path("log.txt").write_text("one line\n")
    target = script("""
    assert os.environ["WANDB_MODE"] == "disabled"
    for x, y in DataLoader(data, 8):
        time.sleep(0.002 if optimizer._optimizer_step_pre_hooks else 0.02)
        update(x, y)
        torch.save(model.state_dict(), "best.pt")
        print("step", file=open("log.txt", "a"))
    """)
    best = tiny.tune(target, ["fused_optimizer"])
    assert best.recipe == {"fused_optimizer": "on"}
    assert "train.py, line 10: give the optimizer fused=True" in best.to_dict()["best"]["code"]
    assert "lr=0.1, fused=True)" in (best.save("run") / "changes.patch").read_text()
    assert (Path("best.pt").read_text(), Path("log.txt").read_text()) == (
        "the user's own",
        "one line\n",
    )


WRITES_IN_PYTHON = """
import glob, pathlib, shutil, tempfile, numpy, safetensors.torch as st
elsewhere = pathlib.Path(sys.argv[1])
open("kept.txt", "a").write("more")
assert open("kept.txt").read() == "keptmore"
torch.save(model.state_dict(), "model.pt")
model.load_state_dict(torch.load("model.pt"))
st.save_file(model.state_dict(), "model.safetensors")
torch.jit.script(model).save("scripted.pt")
numpy.save(elsewhere / "array.npy", numpy.ones(3))
numpy.savetxt("second.txt", numpy.ones(3))
os.makedirs("new/deeper")
pathlib.Path("new/deeper/a").write_text("a")
os.replace("new/deeper/a", elsewhere / "kept.txt")
assert (elsewhere / "kept.txt").read_text() == "a"
shutil.copy("kept.txt", "new")
assert sorted(glob.glob("new/*")) == ["new/deeper", "new/kept.txt"]
try:
    os.rmdir("old")
except OSError:
    pass
assert os.path.exists("old/kept.txt")
shutil.rmtree("old")
os.remove("kept.txt")
assert not os.path.exists("old/kept.txt") and "kept.txt" not in os.listdir()
with tempfile.TemporaryDirectory() as folder:
    open(os.path.join(folder, "a"), "w").close()
"""
WRITES_ELSEWHERE = """
import sqlite3
worked = os.system("echo changed > old.db.txt && rm second.txt") == 0
try:
    sqlite3.connect("new.db").execute("create table t (x)")
except sqlite3.Error:
    worked = False
assert worked == (sys.argv[2] == "overlay")
"""


@pytest.mark.parametrize("level", containment.LEVELS)
def test_no_kind_of_write_reaches_the_users_files(level, monkeypatch, tmp_path_factory, capsys):
    monkeypatch.setattr(containment, "LEVELS", (level, containment.PYTHON))
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    Path("old").mkdir()
    for path in ("kept.txt", "second.txt", "old/kept.txt", elsewhere / "kept.txt"):
        Path(path).write_text("kept")
    others = "" if level == containment.PYTHON else WRITES_ELSEWHERE
    script(WRITES_IN_PYTHON + others + "loader = DataLoader(data, 8)\n" + LOOP)

    def everything():
        paths = [*Path().rglob("*"), *elsewhere.rglob("*")]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before, out = everything(), tmp_path_factory.mktemp("run")
    with Workers() as workers:
        if containment.best_level(workers, 60) != level:
            pytest.skip(f"this system doesn't allow {level}")
    code = main(["profile", "train.py", "--steps=1", f"--out={out}", "--", str(elsewhere), level])
    said = capsys.readouterr().err
    assert code == 0, said
    assert everything() == before
    assert ("NOT contained" in said) == (level == containment.PYTHON)


def run(*words):
    command = [sys.executable, "-m", "hotlap", "run", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_scripted_class_still_finds_the_scripts_names():
    body = """
    from torch.nn import functional as F

    @torch.jit.script
    class Rectifier:
        def __init__(self):
            pass

        def apply(self, x):
            return F.relu(x)

    @torch.jit.script
    def total(x):
        return Rectifier().apply(x).sum()

    print(total(torch.tensor([-1.0, 2.0])).item())
    """
    done = run(script(body), "--set", "allocator=on")
    assert done.stdout.split() == ["2.0"], done.stderr


def test_run_is_python_but_for_the_recipe():
    Path("folder").mkdir()
    target = script(
        IMAGES
        + "print([update(x, y).item().hex() for x, y in loader], sys.argv, sys.path, __file__)\n"
        + "print(sorted(globals()), 'WANDB_MODE' in os.environ, __spec__)\nsys.exit(3)",
        "folder/train.py",
    )
    plain = subprocess.run([sys.executable, target, "-a"], capture_output=True, text=True)
    assert plain.returncode == 3
    for recipe in ([], ["--set", "allocator=on"]):
        ours = run(target, *recipe, "--", "-a")
        assert (ours.returncode, ours.stdout) == (3, plain.stdout), ours.stderr


def test_run_applies_a_recipe_leaves_the_scripts_own_alone_and_saves_plain_files():
    Path("recipe.toml").write_text(
        'channels_last = "on"\nfused_optimizer = "on"\nworkers = 1\namp = "bf16"\npin_memory = "on"'
    )
    ending = """
    in_worker = lambda: int(torch.utils.data.get_worker_info() is not None)
    Noisy.__getitem__ = lambda *_: (torch.randn(3, 8, 8), in_worker())
    for x, y in loader:
        with torch.autocast("cpu", torch.float16):
            assert model(x).dtype == torch.float16 and y.all()
        update(x, y)
    assert model[0].weight.is_contiguous()
    from safetensors.torch import save_file
    save_file(model.state_dict(), "model.safetensors")
    torch.save({"model": model, "optimizer": optimizer, "state": optimizer.state_dict()}, "all.pt")
    torch.jit.script(model).save("scripted.pt")
    raise ValueError("the end")
    """
    done = run(script(IMAGES + textwrap.dedent(ending)), "--recipe", "recipe.toml")
    assert (done.returncode, "ValueError: the end" in done.stderr) == (1, True), done.stderr
    assert "amp is left alone: the script sets it up itself" in done.stderr
    assert "scripts/launch.py" not in done.stderr
    assert b"hotlap" not in Path("all.pt").read_bytes()
    saved, inputs = torch.load("all.pt", weights_only=False), torch.randn(2, 3, 8, 8)
    assert not saved["state"]["param_groups"][0]["fused"]
    assert torch.equal(load_file("model.safetensors")["0.weight"], saved["model"][0].weight)
    torch.testing.assert_close(
        torch.jit.load("scripted.pt").eval()(inputs), saved["model"].eval()(inputs)
    )


def test_the_cifar_example_trains_under_a_recipe():
    recipe = "fused_optimizer=on,allocator=on"
    done = run(EXAMPLES / "cifar.py", "--set", recipe, "--", "--epochs=1", "--generated=64")
    assert "epoch 1: loss" in done.stdout, done.stderr
    assert "no effect" not in done.stderr
    assert "fc.weight" in torch.load("checkpoints/best.pt")["net"]


@pytest.mark.gpu
def test_the_cuda_knobs_apply_to_a_script():
    variants = ["amp=bf16,channels_last=on,fused_optimizer=on", "workers=2,pin_memory=on"]
    variants += ["tf32=on,cudnn_autotune=on"]
    for row in tiny.compare(str(EXAMPLES / "cifar.py"), variants).variants:
        assert row.speedup is not None, f"{row.name}: {row.reason}"
        assert not any("no effect" in effect for effect in row.effects.values())


JOB = """
import time, torch, hotlap
class Sleepy(torch.nn.Linear):
    def forward(self, x):
        time.sleep({})
        return super().forward(x)
def workload():
    return hotlap.Workload(Sleepy(8, {}), [torch.randn(4, 8)])
"""


@pytest.mark.parametrize(("old", "new", "code"), [("a", "b", 1), ("b", "a", 0)])
def test_the_gate_trips_on_a_slowdown_only(old, new, code, capsys):
    for name, seconds, outputs in (("a", 0.004, 3), ("b", 0.02, 5)):
        Path(name).mkdir()
        Path(name, "job.py").write_text(JOB.format(seconds, outputs))
    words = f"compare {old}/job.py:workload --against {new}/job.py:workload --fail-above 5%"
    assert main([*words.split(), "--pairs", "1", "--json"]) == code
    result = json.loads(capsys.readouterr().out)
    assert result["variants"][0]["verdict"] == ("slower" if code else "faster")
    assert result["gate"] == {"fail_above": 0.05, "tripped": bool(code)}


def test_two_scripts_are_compared_and_one_that_fails_trips_the_gate():
    loop = "for x, y in DataLoader(data, 8):\n    time.sleep({})\n    update(x, y)"
    old, new = script(loop.format(0.02), "old.py"), script(loop.format(0.004), "new.py")
    assert tiny.compare(old, against=new).variants[0].verdict == "faster"
    broken = tiny.compare(old, against=script("1 / 0", "broken.py"), fail_above=0.05)
    assert (broken.variants[0].verdict, broken.gate.tripped) == ("failed", True)


FUSED_OR_NOT = """
for x, y in DataLoader(first(64), 8): update(x, y)
print("fused" if optimizer._optimizer_step_pre_hooks else "plain")
"""


def test_one_line_applies_a_recipe_as_run_does():
    body = """
import hotlap
try:
    hotlap.use("fused_optimiser=on")
except hotlap.BadInput as error:
    print("Did you mean" in str(error))
for recipe in ("fused_optimizer=on", "fused_optimizer=on", "threads=1"):
    hotlap.use(recipe)
"""
    command = [sys.executable, script(body + FUSED_OR_NOT)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "fused"], done.stderr
    assert done.stderr.splitlines() == [
        "hotlap: running with fused_optimizer=on",
        "hotlap: threads=1 is not applied: this process already has fused_optimizer=on",
    ]


def test_run_tunes_once_for_each_job(monkeypatch):
    """`tune` and the script are stood in for: what is tested is which gets started, and how."""
    searches, runs = [], []

    def tune(command, **_):
        searches.append(command)
        (out := Path(command[command.index("--out") + 1])).mkdir(parents=True)
        (out / "recipe.toml").write_text(to_toml({"threads": len(searches)}, "infer"))
        return popen([sys.executable, "-c", ""])

    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", tune)
    monkeypatch.setattr(os, "execv", lambda _, command: runs.append(json.loads(command[3])[1:]))
    Path("layers.py").write_text("WIDTH = 1")
    words = ["run", script("import layers"), "--tune", "--exact", "--", "--lr"]
    for rate, width in (("1", 1), ("1", 1), ("2", 1), ("1", 2), ("1", 1)):
        Path("layers.py").write_text(f"WIDTH = {width}")
        assert main([*words, rate]) == 0
    assert runs == [[{"threads": count}, "infer"] for count in (1, 1, 2, 3, 1)]
    assert parse_arguments(searches[1][3:]).arguments == ("--lr", "2")
    assert parse_arguments(searches[1][3:]).exact
    assert main(["run", "train.py", "--exact"]) == main([*words[:3], "--nproc", "2"]) == 2
