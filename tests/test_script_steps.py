"""Finding the steps, phases and models of unmodified scripts, and of a watched loop."""

import json
import runpy
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from script_texts import EXAMPLES, script
from torch.utils.data import DataLoader

import hotlap
from hotlap.cli import main
from hotlap.scripts.applier import Applier
from hotlap.scripts.guesses import Guesses
from hotlap.scripts.step_finder import StepFinder


def profile(target, steps=None, **options):
    torch.set_num_threads(1)
    result = hotlap.profile(str(target), steps=steps, progress=False, **options).to_dict()
    return result | {"layer": {layer["path"]: layer for layer in result["layers"]}}


def test_gradient_accumulation_with_a_short_last_group():
    result = profile(
        script("""
        loader = DataLoader(first(32 * 5 + 16), 8)
        for number, (x, y) in enumerate(loader, 1):
            criterion(model(x), y).backward()
            if number % 4 == 0 or number == len(loader):
                optimizer.step()
                optimizer.zero_grad()
        """)
    )
    assert (result["job"]["batch_size"], result["step"]["count"]) == (32, 6)
    assert 24 <= result["step"]["samples"] <= 32
    assert result["totals"]["forward_flops"] == 2 * 32 * (8 * 16 + 16 * 3)


def test_a_gan_of_ten_iterations_has_ten_steps():
    result = profile(f"{EXAMPLES / 'gan.py'} -- --iterations 10")
    assert (result["step"]["count"], result["step"]["samples"]) == (10, 64)
    assert [result["layer"][name]["calls"] for name in ("generator", "critic")] == [1, 3]
    assert result["layer"]["generator.0"]["backward_seconds"] > 0


@pytest.mark.alone
def test_a_closure_is_not_charged_to_the_optimizer():
    result = profile(
        script("""
        model[0].register_forward_hook(lambda *_: time.sleep(0.02))
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        for x, y in DataLoader(data, 8):
            def closure():
                optimizer.zero_grad()
                loss = criterion(model(x), y)
                loss.backward()
                return loss
            optimizer.step(closure)
        """),
        steps=3,
    )
    assert result["phases"]["forward"] > 0.02 > result["phases"]["optimizer"]
    assert result["step"]["samples"] == 8


DIRECT = """
class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 3))
    def forward(self, x):
        return x @ self.weight
class Net(Base):
    def forward(self, x):
        return super().forward(x).relu()
    def fit(self, x, y):
        optimizer.zero_grad()
        criterion(self.forward(x) + self.forward(x), y).backward()
        optimizer.step()
net = Net()
optimizer = torch.optim.SGD(net.parameters())
with torch.no_grad():
    assert torch.equal(net(data[:4][0]), torch.compile(net, backend="eager")(data[:4][0]))
for x, y in DataLoader(first(64), 8):
    net.fit(x, y)
"""


def test_a_model_that_trains_through_its_own_forward_is_profiled():
    result = profile(script(DIRECT), steps=3)
    assert (result["step"]["samples"], result["layer"][""]["calls"]) == (8, 2)
    assert result["totals"]["forward_flops"] == 2 * 2 * 8 * 8 * 3


def attached(target, recipe=None, **answers):
    """Runs a script in this process. Gives its variables, its steps and hotlap's notes."""
    steps = []
    listener = mock.Mock(ended=steps.append, called=lambda *given: given[-1]())
    applier = Applier(recipe or {}, "train", Path(), pytest.fail)
    finder = StepFinder(applier, listener, Guesses(**answers))
    with ExitStack() as stack:
        finder.attach(stack)
        names = runpy.run_path(str(Path(target).absolute()))
    return names, steps, " ".join(finder.guesses.notes)


def test_a_recipe_reaches_a_direct_call_but_adds_no_hook_or_wrapper_to_it():
    body = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(8, 3))
        def forward(self, x):
            return torch.relu(x) @ self.weight
    net, hooked, wrapped, x, seen = Net(), Net(), Net(), data[:8][0], []
    assert torch.equal(torch.jit.script(wrapped).forward(x), x.relu() @ wrapped.weight)
    hooked.register_forward_hook(lambda *_: seen.append("hook"))
    wrapped.forward = lambda x: seen.append("wrapper") or Net.forward(wrapped, x)
    for each in (net, hooked, wrapped):
        seen.append(each.forward(x).sub(x.relu() @ each.weight).any().item())
    """
    names, _, _ = attached(script(body), {"amp": "bf16"})
    assert names["seen"] == [True, False, "wrapper", False]
    assert not hasattr(torch.nn.Sequential.forward, "__wrapped__")


SEQUENCES = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4), nn.GRU(4, 6)
    def forward(self, x, state=None):
        return self.rnn(self.embed({}), state)[0]
net = Net()
net(torch.ones(35, 20).long(), {}).sum().backward()
optimizer.step()
"""


@pytest.mark.parametrize(
    ("inputs", "state", "answers", "samples", "flag"),
    [
        ("x", "torch.zeros(1, 20, 6)", {}, 20, ""),
        ("x.t()", "torch.zeros(1, 35, 6)", {}, 35, ""),
        ("x", "None", {}, 20, "--batch-dim 0."),
        ("x.t()", "None", {}, 35, "--batch-dim 1."),
        ("x", "None", {"batch_dim": 0}, 35, ""),
    ],
)
def test_the_batch_of_a_sequence_is_found_or_said_to_be_a_guess(
    inputs, state, answers, samples, flag
):
    _, (step,), notes = attached(script(SEQUENCES.format(inputs, state)), **answers)
    assert (step.samples, notes.rpartition("pass ")[2]) == (samples, flag)


@pytest.mark.parametrize(
    ("name", "answers", "is_validation", "flag"),
    [
        ("x_test", {}, True, "--no-grad-calls step."),
        ("latest", {}, False, "--no-grad-calls validation."),
        ("latest", {"no_grad_calls": "validation"}, True, ""),
    ],
)
def test_lbfgs_counts_its_samples_once_and_a_test_pass_needs_no_eval(
    name, answers, is_validation, flag
):
    body = f"""
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5)
    def closure():
        optimizer.zero_grad()
        loss = criterion(model(data[:97][0]), data[:97][1])
        loss.backward()
        return loss
    def train_and_evaluate({name}):
        for _ in range(2):
            optimizer.step(closure)
            with torch.no_grad():
                model({name})
    train_and_evaluate(data[:3][0])
    """
    _, steps, notes = attached(script(body), **answers)
    assert (steps[0].samples, steps[1].validation_seconds > 0) == (97, is_validation)
    assert steps[1].samples == 97
    assert notes.rpartition("pass ")[2] == flag


def test_updates_that_a_grad_scaler_skips_are_steps_too():
    result = profile(
        script("""
        scaler = torch.amp.GradScaler("cpu")
        for number, (x, y) in enumerate(DataLoader(first(48), 8)):
            optimizer.zero_grad()
            scaler.scale(criterion(model(x), y) * (torch.inf if number in (1, 3) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        """)
    )
    assert (result["step"]["count"], result["step"]["samples"]) == (6, 8)


@pytest.mark.alone
def test_slow_validation_has_its_own_bucket():
    result = profile(
        script("""
        class Slow(Dataset):
            def __len__(self): return 2
            def __getitem__(self, index):
                time.sleep(0.05)
                return data[index]
        for number, (x, y) in enumerate(DataLoader(data, 8), 1):
            time.sleep(0.004)
            update(x, y)
            if number % 5 == 0:
                with torch.no_grad():
                    for x, y in DataLoader(Slow(), 1):
                        model(x)
        """),
        steps=15,
    )
    assert result["validation_seconds"] > 0.012
    assert result["step"]["seconds"] < result["validation_seconds"]
    assert result["phases"]["data"] < 0.004
    assert (result["step"]["samples"], result["layer"]["0"]["calls"]) == (8, 1)


def test_weights_updated_by_hand_beside_a_frozen_teacher():
    result = profile(
        script("""
        del optimizer
        teacher = nn.Linear(8, 3).eval()
        for _ in range(20):
            x = torch.randn(5, 8)
            with torch.no_grad():
                wanted = teacher(x)
            (model(x) - wanted).square().mean().backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None
        """)
    )
    assert (result["job"]["mode"], result["step"]["count"]) == ("train", 20)
    assert (result["step"]["samples"], result["layer"]["teacher"]["calls"]) == (5, 1)


def test_a_frozen_backbone_that_comes_first_is_part_of_the_step():
    result = profile(
        script("""
        backbone = nn.Linear(8, 8).eval()
        for x, y in DataLoader(data, 8):
            with torch.no_grad():
                features = backbone(x)
            update(features, y)
            torch.save(model, "whole.pt")
        """),
        steps=3,
    )
    assert (result["validation_seconds"], result["layer"]["backbone"]["calls"]) == (0, 1)
    assert result["phases"]["data"] > 0


@pytest.mark.parametrize(
    ("example", "mode", "samples", "layer"),
    [
        ("no_loader.py", "train", 16, "head"),
        ("inference.py", "infer", 4, "features.0"),
        ("lightning_autoencoder.py", "train", 32, "decoder.2"),
        ("hugging_face_trainer.py", "train", 16, "classifier"),
    ],
)
def test_the_examples_are_profiled_and_leave_nothing(example, mode, samples, layer):
    result = profile(EXAMPLES / example, steps=3)
    assert (result["job"]["mode"], result["step"]["samples"]) == (mode, samples)
    assert result["layer"][layer]["forward_flops"] > 0
    assert (result["layer"][layer]["backward_seconds"] > 0) == (mode == "train")
    assert result["operators"]
    assert result["memory"]["parameters"] > 0
    assert not list(Path().iterdir())


@pytest.mark.parametrize("steps", [1, 3])
def test_a_script_that_ends_at_once_is_still_measured(steps):
    result = profile(script(f"for x, y in DataLoader(first({8 * steps}), 8): update(x, y)"))
    assert result["step"]["count"] == steps
    assert ("ends after 1 step," if steps == 1 else "ends after 3 steps,") in " ".join(
        result["notes"]
    )


@pytest.mark.parametrize(
    ("body", "options", "code", "said"),
    [
        ("pass", [], 2, "never calls a model"),
        ("update(*data[:8]); 1 / 0", [], 1, 'train.py", line 22'),
        ("update(*data[:8]); print('why'); sys.exit(3)", [], 1, "code 3 after 1 step\nwhy"),
        ("import argparse; argparse.ArgumentParser().parse_args()", ["--", "-x"], 2, "ments: -x"),
        ("", ["--batch-size", "8"], 2, "--batch-size doesn't apply to a script"),
        ("", ["--momentum", "1"], 2, "after two dashes: train.py -- --momentum"),
    ],
)
def test_a_script_that_cannot_be_measured_gets_its_cause(body, options, code, said, capsys):
    assert main(["profile", script(body), *options]) == code
    assert said in capsys.readouterr().err


def test_a_module_gets_its_arguments_and_its_classes_reach_loader_workers(capsys):
    Path("package").mkdir()
    script(
        """
        class Own(TensorDataset):
            pass
        assert (__name__, __package__, sys.argv[1:]) == ("__main__", "package", ["--mode", "x y"])
        import pickle
        for x, y in DataLoader(pickle.loads(pickle.dumps(Own(*data[:]))), 8, num_workers=1):
            update(x, y)
        """,
        "package/train.py",
    )
    assert (
        main(["profile", "-m", "package.train", "--steps=3", "--json", "--", "--mode", "x y"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["job"]["target"] == "-m package.train"


def test_a_ddp_script_is_profiled_and_run_under_torchrun():
    def under_torchrun(command, *more):
        words = [command, str(EXAMPLES / "ddp.py"), "--nproc", "2", *more]
        return subprocess.check_output([sys.executable, "-m", "hotlap", *words], text=True)

    result = json.loads(under_torchrun("profile", "--steps", "3", "--json"))
    assert [rank["waiting_seconds"] > 0 for rank in result["ranks"]["ranks"]] == [True, True]
    assert (result["step"]["samples"], Path("ddp.pt").exists()) == (16, False)
    assert "epoch 0" in under_torchrun("run", "--set", "fused_optimizer=on", "--", "--epochs", "1")
    assert "0.weight" in torch.load("ddp.pt")


def own_loop(model, optimizer, steps):
    torch.manual_seed(1)
    losses = []
    for x, y in DataLoader(tiny.images(8 * steps), 8, shuffle=True):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(x), y))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def test_watch_profiles_a_loop_and_changes_nothing_in_it(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "empty")  # so it measures the machine's peaks too

    def made():
        torch.manual_seed(0)
        model = tiny.convnet(dropout=0.2)
        return model, torch.optim.Adam(model.parameters())

    plain, watched, call = made(), made(), torch.nn.Module.__call__
    expected, after = own_loop(*plain, 20), torch.rand(1)
    with hotlap.watch() as w:
        assert own_loop(*watched, 20) == expected
    assert (torch.rand(1), torch.nn.Module.__call__) == (after, call)
    result = w.to_dict()
    layer = {layer["path"]: layer for layer in result["layers"]}["0"]
    assert (layer["forward_flops"], layer["backward_seconds"] > 0) == (2 * 8 * 4 * 64 * 27, True)
    assert result["phases"]["optimizer"] > 0
    assert (w.save("run") / "trace.json").exists()


def test_watch_says_why_it_has_no_profile_and_lets_errors_through():
    model = tiny.mlp().eval()
    with pytest.raises(ZeroDivisionError), hotlap.watch() as w, torch.inference_mode():
        for divisor in (2, 1, 0):
            model(torch.ones(1, 8) * (1 / divisor))
    with pytest.raises(hotlap.HotlapError, match="ended too soon"):
        w.to_dict()
    assert "forward" not in vars(model[0])
    with hotlap.watch() as w:
        for _ in range(15):
            with torch.inference_mode():
                model(torch.ones(1, 8))
    assert w.to_dict()["totals"]["forward_flops"] == 2 * (8 * 16 + 16 * 3)
