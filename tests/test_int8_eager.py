"""int8=eager: the kernel against whole-number arithmetic, and which layers get it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hotlap.knobs import registry
from hotlap.knobs.base import Context
from hotlap.knobs.settings import Settings
from hotlap.knobs.situation import Situation
from hotlap.quantized.products import RoundedWeight, why_no_kernel

pytestmark = pytest.mark.skipif(bool(why_no_kernel()), reason=f"needs {why_no_kernel()}")


def applied(model, tmp_path, **recipe):
    context = Context("infer", torch.device("cpu"), tmp_path, is_script=True)
    settings = Settings({"int8": "eager", **recipe}, context)
    settings.on_process()
    settings.on_model(model.eval())
    return settings


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("rows", [1, 5, 47, 48, 100, 250])
@pytest.mark.parametrize(("inner", "columns"), [(32, 64), (37, 33), (200, 150)])
def test_values_that_int8_can_hold_give_the_exact_product(rows, inner, columns):
    weight, x = torch.randint(-127, 128, (columns, inner)), torch.randint(-55, 201, (rows, inner))
    weight[:, 0], x[:, 1], x[:, 2] = 127, -55, 200
    weight, x = weight * torch.rand(columns, 1), x * (torch.rand(rows, 1) + 0.1)
    bias = torch.randn(columns) * 1000
    expected = F.linear(x.double(), weight.double(), bias.double())
    assert error(RoundedWeight(weight).linear(x, bias), expected) < 1e-5


def test_a_row_owes_nothing_to_the_rest_of_its_batch():
    weight, x = RoundedWeight(torch.randn(70, 40)), torch.randn(40, 9).t()
    x[1], x[2, 3], x[3, 39], x[4] = 1e6, torch.nan, torch.inf, 0
    found = weight.linear(x, None)
    assert found[0].equal(weight.linear(x[0], None))
    assert found[2:4].isnan().all()
    assert not found[4].any()


class Transposed(nn.Module):
    """As GPT-2 has its layers."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(48, 64)), nn.Parameter(torch.randn(64))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.mul_(-2),
        lambda weight: weight.data.copy_(torch.randn_like(weight)),
        lambda weight: weight.detach().numpy().fill(1),
        lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    ],
)
@pytest.mark.parametrize("make", [Transposed, lambda: nn.Linear(48, 64)])
@torch.no_grad()
def test_it_follows_the_weights(make, change, tmp_path):
    model, x = make(), torch.randn(20, 48)
    applied(model, tmp_path)
    for _ in range(2):
        assert 1e-4 < error(model(x), model.forward(x)) < 0.02
        change(model.weight)


def test_what_it_cannot_follow_stays_in_float(tmp_path):
    model, x = nn.Linear(48, 64), torch.randn(20, 48)
    array = model.weight.detach().numpy()
    settings = applied(model, tmp_path)
    with torch.no_grad():
        model(x)
        array *= 3
        assert model(x).equal(model.forward(x))
    assert "NumPy" in settings.read_back()["int8"]


def test_gradients_are_left_to_pytorch(tmp_path):
    model, x = nn.Linear(48, 64), torch.randn(20, 48)
    settings = applied(model, tmp_path)
    model(x).sum().backward()
    assert torch.allclose(model.weight.grad[0], x.sum(0), atol=1e-5)
    assert settings.read_back()["int8"].startswith("no effect: gradients are enabled")


@pytest.mark.parametrize("padding", ["pack", "group"])
@torch.inference_mode()
def test_it_goes_with_leaving_out_the_padding(padding, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    with torch.inference_mode(False):
        config = transformers.BertConfig(num_hidden_layers=2, initializer_range=0.2, **sizes)
        model = transformers.BertModel(config).eval()
    real = torch.arange(64) < torch.tensor([[64], [5], [9], [7], [3], [4]])
    batch = {"input_ids": torch.randint(1, 99, real.shape) * real, "attention_mask": real.long()}
    expected = model(**batch).last_hidden_state[real]
    settings = applied(model, tmp_path, padding=padding)
    for _ in range(3):
        found = model(**batch).last_hidden_state[real]
    assert 1e-3 < error(found, expected) < 0.1
    effects = settings.read_back()
    assert effects["padding"].startswith("left out")
    assert effects["int8"].startswith("100% of the linear layers")


def test_only_the_other_forms_need_an_engine():
    situation = Situation(mode="infer")
    assert registry.completed({"int8": "eager"}) == {"int8": "eager"}
    assert registry.completed({"int8": "dynamic"})["engine"] == "onnxruntime"
    assert registry.why_unavailable({"int8": "eager", "padding": "pack"}, situation) is None
    assert "compile" in registry.why_unavailable({"int8": "eager", "compile": "on"}, situation)
