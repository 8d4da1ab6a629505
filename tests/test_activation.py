import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hotlap
from hotlap.errors import Unavailable
from hotlap.knobs.plain_code import plain_code
from hotlap.knobs.situation import Situation
from hotlap.targets import resnet

SCALE = 1.0


def by_definition(x):
    return torch.where(x > 3, x, torch.where(x < -3, -1 / x**2, x * (13 * x + 42) / 81))


EXPECTED = {name: getattr(F, name) for name in ("gelu", "relu", "hardswish", "silu")}
EXPECTED |= dict.fromkeys(["fastswish", "fastswish-autograd", "fastswish-custom"], by_definition)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)


class Direct(Base):
    """Seven activations, each spelled differently."""

    def __init__(self):
        super().__init__()
        self.module, self.overwrites, self.held = nn.ELU(), nn.ReLU(inplace=True), F.gelu

    def forward(self, x):
        x = self.held(self.module(self.linear(x)) * 3) - 1
        self.overwrites(x)
        x = x - 1
        F.relu(x, inplace=True)
        return self.rest(torch.relu(x - 1) * 9)

    def rest(self, x):
        return torch.nn.functional.leaky_relu(F.gelu(x, approximate="tanh") - 1, 0.2)

    def written_with(self, new, x):
        x = new(new(new(new(self.linear(x)) * 3) - 1) - 1)
        return new(new(new(x - 1) * 9) - 1)


def helper(x):
    return F.silu(x)


class Parent(Base):
    def forward(self, x):
        return F.relu(self.linear(x))


class Indirect(Parent):
    def forward(self, x):
        x = (super().forward(x) * 3).relu() - 1
        x.relu_()
        return helper(x)

    def written_with(self, new, x):
        return new(new(new(new(self.linear(x)) * 3) - 1))


class Held(Base):
    def __init__(self):
        super().__init__()
        self.some = [partial(F.leaky_relu, negative_slope=0.3), lambda x: F.elu(x) * 2]

    def forward(self, x):
        return self.some[1](self.some[0](self.linear(x))) * SCALE


class Scaled(Base):
    def forward(self, x):
        return F.relu(self.linear(x)) * SCALE


class Unusual(Base):
    shared = staticmethod(F.gelu)

    def __init__(self):
        super().__init__()
        self.bound = self.first

    def first(self, x):
        return hotlap.nn.fastswish(x).relu()

    def forward(self, x):
        return self.shared(self.bound(x))


class HSigmoid(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU6()

    def forward(self, x):
        return self.relu(x + 3) / 6


@pytest.fixture
def x():
    return 6 * torch.randn(5, 8)


def swap(model, recipe, x, mode="infer"):
    recipe = recipe if "=" in recipe else f"activation={recipe}"
    return hotlap.apply(recipe, hotlap.Workload(model, [x]), mode=mode)


def effect(applied):
    return applied._runner.settings.read_back()["activation"]


@pytest.mark.parametrize("kind", [Direct, Indirect])
@pytest.mark.parametrize("choice", EXPECTED)
def test_outputs_and_gradients_are_those_of_a_model_written_that_way(choice, kind, x):
    model, bystander = kind(), kind()
    before, keys = bystander(x), list(model.state_dict())
    swap(model, choice, x, "train")
    found, expected = model(x), model.written_with(EXPECTED[choice], x)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(y.mean(), model.linear.weight) for y in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert list(model.state_dict()) == keys
    assert torch.equal(bystander(x), before)


def scripted(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


ROUTES = {
    "deepcopy": lambda model, x: copy.deepcopy(model),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "trace": lambda model, x: torch.jit.trace(model, x * 0),
    "export": lambda model, x: torch.export.export(model, (x * 0,)).module(),
    "script": scripted,
}


@pytest.mark.parametrize("kind", [Direct, Indirect])
@pytest.mark.parametrize("route", ROUTES)
def test_the_swap_survives(route, kind, x):
    torch.compiler.reset()
    model = kind()
    if (route, kind) == ("script", Indirect):
        with pytest.raises(Unavailable, match=r"Indirect\.forward with its old activation"):
            scripted(swap(model, "gelu", x).model, x)
        return
    ROUTES[route](model, x)(x)  # whatever this caches must not be reused
    for choice in ("gelu", "fastswish"):
        swap(model, choice, x)
        expected = model.written_with(EXPECTED[choice], x)
        torch.testing.assert_close(ROUTES[route](model, x)(x), expected)


def test_an_engine_runs_the_swapped_model(x):
    pytest.importorskip("onnxruntime")
    model = nn.Sequential(Direct(), Indirect())
    found = swap(model, "activation=fastswish,engine=onnxruntime", x).step(x)
    expected = model[1].written_with(by_definition, model[0].written_with(by_definition, x))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_second_recipe_replaces_the_first_also_in_a_copy(x):
    model = Direct()
    before = model(x)
    assert effect(swap(model, "silu", x)) == "7 swapped (modules: 2, attributes: 1, calls: 4)"
    model = copy.deepcopy(model)
    assert effect(swap(model, "hardswish", x)).startswith("7 swapped")
    torch.testing.assert_close(model(x), model.written_with(F.hardswish, x))
    swap(model, "off", x)
    assert type(model) is Direct
    assert torch.equal(model(x), before)


def test_the_built_in_resnet(monkeypatch):
    model, images = resnet.ResNet20(10, resnet.padded).eval(), torch.randn(2, 3, 8, 8)
    with monkeypatch.context() as patch:
        patch.setattr(F, "relu", F.silu)
        expected = model(images)
    applied = swap(model, "activation=silu,torchscript=script", images)
    assert effect(applied) == "19 swapped (calls: 19)"
    torch.testing.assert_close(applied.step(images), expected, rtol=1e-4, atol=1e-4)


def test_partials_lambdas_and_globals_that_change_later(x, monkeypatch):
    held, scaled = swap(Held(), "silu", x).model, swap(Scaled(), "silu", x).model
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    torch.testing.assert_close(held(x), F.silu(F.silu(held.linear(x))) * 10)
    torch.testing.assert_close(scaled(x), F.silu(scaled.linear(x)) * 5)


def test_class_attributes_and_bound_methods(x):
    found = swap(Unusual(), "silu", x).step(x)
    torch.testing.assert_close(found, F.silu(F.silu(F.silu(x))))


def test_a_scripted_model_is_refused(x):
    with pytest.raises(Unavailable, match="TorchScript"):
        swap(torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.ReLU())), "gelu", x)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", ["relu", nn.ReLU()])
@pytest.mark.parametrize("choice", ["gelu", "fastswish"])
def test_transformers_fast_paths_and_copies(choice, first):
    def build(activation):
        return nn.Transformer(8, 2, 1, 1, 16, activation=activation, batch_first=True).eval()

    model, expected, x = build(first), build(EXPECTED[choice]), torch.randn(2, 4, 8)
    expected.load_state_dict(model.state_dict())
    swap(model, choice, x)
    padding = torch.tensor([[False] * 4, [False, False, True, True]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.no_grad():
        torch.testing.assert_close(copy.deepcopy(model)(x, x, **masks), expected(x, x, **masks))


def test_the_modules_of_timm_and_transformers(x):
    layers = pytest.importorskip("timm.layers")
    theirs = pytest.importorskip("transformers.activations").ACT2FN
    modules = [theirs[name] for name in ("gelu", "gelu_new", "gelu_pytorch_tanh", "silu", "mish")]
    modules += [layers.create_act_layer(name) for name in ("gelu_tanh", "quick_gelu", "hard_mish")]
    for module in modules:
        torch.testing.assert_close(swap(nn.Sequential(module), "relu", x).step(x), x.relu())


def test_hooks_on_an_activation_stay(x):
    model, outputs = Direct(), []
    model.module.register_forward_hook(lambda _, __, output: outputs.append(output))
    swap(model, "silu", x).step(x)
    torch.testing.assert_close(outputs, [F.silu(model.linear(x))])


def test_gates_are_not_activations(x):
    model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.Tanh(), nn.PReLU(), HSigmoid())
    with pytest.raises(Unavailable, match="no activation to swap"):
        swap(model, "gelu", x)


@pytest.mark.parametrize("choice", ["gelu", "fastswish"])
def test_the_plain_code_does_the_same(choice, x):
    model = Direct()
    names = {"model": model, "loader": [(x, None)]}
    exec(plain_code({"activation": choice}, Situation(mode="infer")), names)
    torch.testing.assert_close(names["output"], model.written_with(EXPECTED[choice], x))
