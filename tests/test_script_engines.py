"""Engines and TorchScript inside a user's own code, and what guards them there."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from script_texts import script
from torch import nn

import hotlap
from hotlap import Workload
from hotlap.engines import int8_search, onnx_export, onnx_files
from hotlap.engines.spot_checks import SpotChecks
from hotlap.knobs.execution.exported import Exported
from hotlap.knobs.registry import resolve
from hotlap.knobs.situation import Situation
from hotlap.pytorch import weight_watch
from hotlap.scripts.applier import Applier
from hotlap.scripts.attachment import Attachment
from hotlap.scripts.edits import script_edits
from hotlap.scripts.landmarks import Landmarks

X = torch.randn(8, 8)
# The guards are the same for every backend, and this one converts in milliseconds.
TRACE = "torchscript=trace"


@pytest.fixture
def use(tmp_path_factory):
    """As `hotlap.use`, until the test ends or it is used again. Returns what hotlap says."""
    with ExitStack() as stack:

        def attach(recipe):
            stack.close()
            said, scratch = [], tmp_path_factory.mktemp("scratch")
            applier = Applier(resolve(recipe), "infer", scratch, pytest.fail)
            applier.context.is_real = True
            applier.context.on_fall_back = lambda name, message: said.append(message)
            Attachment(applier).attach(stack)
            stack.enter_context(torch.no_grad())
            return said

        yield attach


RAN = []


class Noted(nn.Sequential):
    """Its calls in PyTorch can be counted."""

    def forward(self, x):
        RAN.append(id(self))
        return super().forward(x)


def noted():
    return Noted(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)).eval()


def share_in_pytorch(module, call):
    RAN.clear()
    for _ in range(10):
        call()
    return RAN.count(id(module)) / 10


def plainly(model, *args, **kwargs):
    """A copy has none of hotlap's calls, and a thread of its own is not attached."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy.deepcopy(model), *args, **kwargs).result()


@dataclass
class Output:
    logits: torch.Tensor
    more: tuple


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.size = nn.Embedding(10, 8), nn.Linear(8, 3), 10

    def forward(self, ids, mask=None, scale=1):
        RAN.append(id(self))
        hidden = self.table(ids) if mask is None else self.table(ids) * mask[..., None]
        return Output(self.head(hidden.sum(1)) * scale, (hidden, {"first": hidden[:, 0]}))


def test_several_models_keep_their_classes_and_outputs_at_any_size(use):
    text, first, second = Text().eval(), noted(), noted()
    said = use("engine=onnxruntime")
    for size, length in ((4, 5), (4, 9), (4, 7), (1, 3)):
        ids, mask = torch.randint(10, (size, length)), torch.rand(size, length)
        found, expected = text(ids, mask=mask), plainly(text, ids, mask=mask)
        assert type(found) is Output
        torch.testing.assert_close(vars(found), vars(expected))
        for model in (first, second):
            torch.testing.assert_close(model(X[:size]), plainly(model, X[:size]))
    assert (type(text), text.size, said) == (Text, 10, [])
    assert share_in_pytorch(text, lambda: text(ids, mask=mask)) < 0.5
    assert share_in_pytorch(second, lambda: second(X)) < 0.5
    assert list(Path().iterdir()) == []

    torch.testing.assert_close(text(ids, mask=mask, scale=2).logits, 2 * expected.logits)
    torch.testing.assert_close(text(ids).logits, plainly(text, ids).logits)
    assert said == ["leaves calls of Text to PyTorch that differ from the first"]
    with pytest.raises(IndexError):
        text(ids + 10, mask=mask)


def test_gradients_training_and_hooks_get_pytorch_and_only_while_they_last(use):
    model, seen = noted(), []
    said = use(TRACE)
    model(X)
    with torch.enable_grad():
        model(X).sum().backward()
    assert model[0].weight.grad is not None
    with model[0].register_forward_hook(lambda *given: seen.append(given[-1])):
        model(X)
    assert len(seen) == 1
    with torch.autocast("cpu"):
        assert model(X).dtype == torch.bfloat16
    assert share_in_pytorch(model, lambda: model(X)) < 0.5
    expected = plainly(copy.deepcopy(model).train(), X)
    torch.testing.assert_close(model.train()(X), expected)
    torch.testing.assert_close(model.eval()(X), plainly(model, X))
    for words, message in zip(
        ("gradients", "hooks", "autocast", "training", "again"), said, strict=True
    ):
        assert words in message


class Scaled(Noted):
    def __init__(self):
        super().__init__(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Linear(300, 3))
        self.scale = 1.0

    def forward(self, x):
        return super().forward(x.to(self[0].weight.dtype)) * self.scale


CHANGES = {
    "checkpoint": lambda model: model.load_state_dict(Scaled().state_dict()),
    "assigned": lambda model: model.load_state_dict(Scaled().state_dict(), assign=True),
    "one weight": lambda model: model[0].weight[0, 0].add_(5),
    "data in place": lambda model: model[0].weight.data.mul_(2),
    "one row of data": lambda model: model[0].weight.data[3].fill_(5),
    "data replaced": lambda model: setattr(model[2].weight, "data", torch.randn(3, 300)),
    "buffer": lambda model: setattr(model[1], "running_mean", torch.ones(300)),
    "submodule": lambda model: model.__setitem__(2, nn.Linear(300, 5)),
    "appended": lambda model: model.append(nn.Tanh()),
    "double": lambda model: model.double(),
    "mode of a part": lambda model: model[1].train(),
    "forward": lambda model: setattr(model, "forward", torch.tanh),
    "forward of a layer": lambda model: setattr(model[1], "forward", torch.tanh),
    "attribute": lambda model: setattr(model, "scale", 3.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_very_next_call_follows_a_change_of_the_model(change, use):
    model = Scaled().eval()
    said = use(TRACE)
    for _ in range(3):
        model(X)
    change(model)
    for _ in range(3):
        expected = plainly(model, X)
        torch.testing.assert_close(model(X), expected)
    assert "again" in said[0]


def test_the_very_next_call_follows_a_patch_of_a_layers_class(use, monkeypatch):
    model = noted()
    use(TRACE)
    assert share_in_pytorch(model, lambda: model(X)) < 1
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x.tanh())
    torch.testing.assert_close(model(X), plainly(model, X))


def test_a_model_that_the_script_has_frozen_is_left_alone(use):
    frozen = torch.jit.freeze(torch.jit.script(model := tiny.mlp().eval()))
    said = use("engine=onnxruntime")
    torch.testing.assert_close(frozen(X), plainly(model, X))
    assert "the script has compiled it" in said[0]


def wide():
    """Too large for its weights to be read at every call."""
    return Noted(nn.Linear(8, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 3)).eval()


def assert_follows_edit(model, weight):
    """An engine adds its 2,048 products in another order, which is far less than the edit does."""
    before = plainly(model, X)
    weight.data[3, 5] = 1000
    after = plainly(model, X)
    assert (after - before).abs().max() > 1
    torch.testing.assert_close(model(X), after, rtol=1e-4, atol=1e-4)


def test_an_engine_follows_an_edit_of_one_weight_through_a_view_of_the_job(use):
    model = wide()
    views = model.state_dict()
    said = use("engine=onnxruntime")
    assert share_in_pytorch(model, lambda: model(X)) < 0.5
    assert_follows_edit(model, views["1.weight"])
    assert share_in_pytorch(model, lambda: model(X)) < 0.5
    assert ["again" in message for message in said] == [True]


def test_an_engine_runs_and_guards_weights_that_are_mapped_from_safetensors(use):
    save_file(wide().state_dict(), "wide.safetensors")
    model = wide()
    model.load_state_dict(load_file("wide.safetensors"), assign=True)
    said = use("engine=onnxruntime")
    assert share_in_pytorch(model, lambda: model(X)) < 0.5
    assert said == []
    assert_follows_edit(model, model[1].weight)


def test_large_weights_that_numpy_can_write_are_left_to_pytorch(use, monkeypatch):
    monkeypatch.setattr(weight_watch, "_READ_BYTES_PER_SECOND", 0)
    model = wide()
    said = use(TRACE)
    model(X)
    array = model[1].weight.detach().numpy()
    for row in range(3):
        torch.testing.assert_close(model(X), plainly(model, X))
        array[row] = 1
    assert "`1.weight` may share its memory with NumPy" in said[-1]


def test_apply_exports_another_checkpoint_but_not_the_same_one(recwarn):
    model = noted()
    fast = hotlap.apply("engine=onnxruntime", Workload(model, X))
    fast.step(X)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    fast.step(X)
    assert not [each for each in recwarn if "hotlap" in str(each.message)]
    model.load_state_dict(noted().state_dict())
    with pytest.warns(UserWarning, match="converts Noted again"):
        torch.testing.assert_close(fast.step(X), plainly(model, X))
    assert share_in_pytorch(model, lambda: fast.step(X)) < 0.5


def test_on_a_mismatch_pytorch_answers_and_takes_over(use):
    def wrong_when_large(self, x):
        return self.inner(x if torch.jit.is_tracing() else x.clamp(-20, 20))

    model = tiny.Function(wrong_when_large, inner=noted()).eval()
    said = use(TRACE)
    model(X)
    assert said == []
    for x in (100 * X, 100 * X, X):
        torch.testing.assert_close(model(x), plainly(model, x))
    assert len(said) == 1
    assert "back to PyTorch: on inputs of size [8, 8] its outputs differ" in said[0]
    assert share_in_pytorch(model.inner, lambda: model(X)) == 1


def test_comparisons_get_rarer_and_cost_under_one_percent():
    checks, compared = SpotChecks(is_scheduled=True), []
    for call in range(20_000):
        if checks.is_due([X], [X], seconds=1):
            checks.passed([X], [X], seconds=3)
            compared.append(call)
    gaps = torch.tensor(compared).diff()
    assert 5 < len(compared) < 0.01 * 20_000 / 3
    assert gaps[-1] > 5 * gaps[1] > 5 * 300
    assert checks.is_due([X[:7]], [X], 1), "a new shape, once that has been earned"
    fresh = SpotChecks(is_scheduled=True)
    fresh.passed([X], [X], seconds=3)
    unusual = [X.repeat(2, 1), X * 10, X / 10, X.log()]
    assert [fresh.is_due([x], [X], 1) for x in (X, X[:7], *unusual)] == [False] * 2 + [True] * 4


def keeps_features(self, x):
    self.features = self.body(x)
    return self.features + 1


SIDE_EFFECTS = {
    "changes its attributes": keeps_features,
    "draws random numbers": lambda self, x: self.body(x) + torch.rand(1),
    "changes its arguments": lambda self, x: self.body(x.mul_(0.5)),
    "reads a tensor's value": lambda self, x: self.body(x) * (2 if x.sum() > 0 else 3),
}


@pytest.mark.parametrize("reason", SIDE_EFFECTS)
def test_a_model_that_cannot_be_converted_has_its_largest_parts_converted(reason, use):
    def job(model):
        torch.manual_seed(1)
        seen = []
        for _ in range(6):
            x = torch.randn(8, 8)
            seen.append([model(x), x, getattr(model, "features", x)])
        return seen

    model = tiny.Function(SIDE_EFFECTS[reason], body=noted()).eval()
    model.features = X
    with torch.no_grad():
        expected = job(copy.deepcopy(model))
    said = use(TRACE)
    torch.testing.assert_close(job(model), expected)
    assert "can't convert Function as a whole" in said[0]
    assert reason in said[0]
    assert share_in_pytorch(model.body, lambda: model(X.clone())) < 0.5


def test_a_workload_runs_in_parts_too_but_has_no_file():
    model = tiny.Function(SIDE_EFFECTS["reads a tensor's value"], body=noted())
    best = tiny.tune(Workload(model, X), [], mode="infer", recipe=TRACE, out="run").to_dict()
    assert "runs body" in best["baseline"]["effects"]["torchscript"]
    assert best["artifact"] is None
    assert "can't convert Function as a whole" in best["notes"][-1]


def test_int8_calibrates_on_the_first_calls_and_the_next_run_reuses_that(use, monkeypatch):
    made = []
    for owner, name in ((onnx_export, "_write"), (int8_search, "_Search")):
        make = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, make=make: made.append(1) or make(*a))
    plain, batches = noted(), torch.randn(5, 256, 8)

    def errors(scale=1):
        model = copy.deepcopy(plain)
        assert use("int8=static") == []
        pairs = [(model(x * scale), plainly(model, x * scale)) for x in batches]
        return [float((found - expected).norm() / expected.norm()) for found, expected in pairs]

    first = errors()
    assert first[:2] == [0, 0]
    assert all(0 < error < 0.05 for error in first[2:])
    again = errors()
    assert (again[0] > 0, again[2:], len(made)) == (True, first[2:], 2)
    assert errors(scale=20)[0] == 0, "such inputs are not what it was calibrated for"


CLASSIFY = """
model = nn.Sequential(nn.Linear(8, 3, bias=False), nn.Identity()).eval()
model[0].weight.data = torch.eye(3, 8)
inputs = torch.randn(3000, 8)
right = 0
with torch.inference_mode():
    for x, y in DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), 64):
        right += int((model(x).argmax(1) == y).sum())
print(right)
"""


def test_onnx_runtime_fuses_a_scripts_attention(use, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()
    opened, open_file = [], Exported._open
    monkeypatch.setattr(Exported, "_open", lambda *args: opened.append(args[1]) or open_file(*args))
    said = use("engine=onnxruntime")
    for lengths in ([9, 4, 7], [11, 3]):
        mask = (torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(99, mask.shape)
        torch.testing.assert_close(model(ids, mask)[0], plainly(model, ids, mask)[0])
    (path,) = opened
    assert any("Attention" in node.op_type for node in onnx_files.read_graph(path).node)
    assert not said


def test_a_scripts_int8_search_ends_when_its_time_is_up(use, monkeypatch):
    tries, attempt = [], int8_search._Search._try
    monkeypatch.setattr(int8_search._Search, "_try", lambda *a: tries.append(1) or attempt(*a))
    monkeypatch.setattr("hotlap.knobs.execution.exported._SEARCH_SECONDS_IN_A_SCRIPT", -1)
    model = nn.Linear(24, 40).eval()
    use("int8=dynamic")
    for _ in range(2):
        model(torch.randn(768, 24))
    assert len(tries) == 1


def test_a_short_script_is_compared_in_an_engine_and_held_to_its_labels():
    variants = ["engine=onnxruntime,split=16", "int8=static"]
    exact, quantized = tiny.compare(script(CLASSIFY), variants, mode="infer").variants
    assert exact.speedup and quantized.speedup, (exact.reason, quantized.reason)
    assert exact.effects["split"] == "a batch runs as 4 pieces"
    assert quantized.effects["int8"].startswith("1 of 1 kernels are integer")
    assert 0.98 < quantized.metric < 1
    assert "against 1.0000" in quantized.check
    assert "of the script's labelled samples" in quantized.check


def test_a_script_that_needs_gradients_or_has_no_activation_is_told_so():
    target = script(CLASSIFY.replace("torch.inference_mode()", "torch.enable_grad()"))
    traced, swapped = tiny.compare(target, [TRACE, "activation=silu"], mode="infer").variants
    assert (traced.verdict, swapped.verdict) == ("unavailable", "unavailable")
    assert "torch.no_grad()" in traced.reason
    assert "no activation to swap" in swapped.reason


def test_run_infers_the_mode_and_leaves_no_file():
    target = script(CLASSIFY)
    command = [sys.executable, "-m", "hotlap", "run", target, "--set", "engine=onnxruntime"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    said = [line for line in done.stderr.splitlines() if line.startswith("hotlap")]
    assert (done.stdout, said) == ("3000\n", ["hotlap: running with engine=onnxruntime"])
    assert [path.name for path in Path().iterdir()] == [target]


def test_the_lines_for_a_script_apply_the_whole_recipe(monkeypatch):
    used, recipe = [], {"int8": "static", "threads": 2}
    monkeypatch.setattr(hotlap, "use", lambda text, mode: used.append((resolve(text), mode)))
    exec(script_edits(recipe, Situation(mode="infer"), Landmarks(None, None, {"model": None})))
    assert used == [(recipe, "infer")]


def test_the_lines_for_a_script_say_how_to_cache_by_hand():
    found = Landmarks(None, None, {"model": None})
    lines = script_edits({"frozen": "cached", "cache": "on"}, Situation(mode="train"), found)
    assert "run the frozen layers once" in lines and "each sample once" in lines


def test_torchscript_trains_a_scripts_own_model():
    body = "for _ in range(99):\n    for x, y in DataLoader(data, 8): update(x, y)"
    (row,) = tiny.compare(script(body), TRACE).variants
    assert "gradients and updates match" in row.check, row.reason
    assert row.effects == {"torchscript": "traced"}
