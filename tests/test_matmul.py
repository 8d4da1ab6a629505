"""The matmul knob: its results against float64, and its choices on a fake clock."""

import copy
from dataclasses import replace

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import hotlap
from hotlap.knobs import registry
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.layers import fastest_products
from hotlap.knobs.layers.fastest_products import MOST_TURNS, TURNS, has_onednn
from hotlap.knobs.layers.matmul import Matmul
from hotlap.knobs.plain_code import plain_code
from hotlap.knobs.situation import Situation
from hotlap.profiling import operator_times

pytestmark = pytest.mark.skipif(not has_onednn(), reason="this build of PyTorch has no oneDNN")

ROWS, INNER, COLUMNS = 200, 192, 256


class Machine:
    """The real libraries, with made-up times. A product takes the default a millisecond."""

    def __init__(self, monkeypatch):
        self.now, self.ran, self.built = 0.0, [], set()
        self.onednn_ms, self.building_ms = lambda x: 0.5, 0.0
        onednn = fastest_products.onednn_linear

        def counted(x, weight, bias=None):
            shape = (*x.shape, len(weight))
            self.now += self.onednn_ms(x) - 1 + self.building_ms * (shape not in self.built)
            self.built.add(shape)
            self.ran.append(shape)
            return onednn(x, weight, bias)

        monkeypatch.setattr(fastest_products, "onednn_linear", counted)

    def clock(self):
        self.now += 1
        return self.now / 1000

    def tuned(self, model, backend=None):
        self.knob = Matmul("fastest", Context("train", torch.device("cpu"), None, backend=backend))
        self.knob.on_process()
        self.knob.products.clock = self.clock
        return self.knob.around_forward(model, model)

    def ran_in(self, work, after=0):
        for _ in range(after):
            work()
        self.ran.clear()
        work()
        return list(self.ran)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_like_float64(ours, function, tensors, **options):
    def results(function, tensors):
        y = function(*tensors)
        found = torch.autograd.grad(y.square().sum(), tensors, **options)
        if options:
            found = torch.autograd.grad(sum(each.square().sum() for each in found), tensors)
        return y, *found

    exact = results(function, [each.detach().double().requires_grad_() for each in tensors])
    for _ in range(2):  # a turn for each library
        for found, wanted in zip(results(ours, tensors), exact, strict=True):
            assert (found - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize(
    "function",
    [
        F.linear,
        lambda x, w, b: F.linear(input=x, weight=w) + b,
        lambda x, w, b: F.linear(x.view(2, -1, INNER).transpose(0, 1), w, b).relu_(),
        lambda x, w, b: F.linear(
            x.repeat(1, 2)[:, ::2], w.repeat(1, 2)[:, ::2], b[:1].expand_as(b)
        ),
        lambda x, w, b: torch.addmm(b, x, w.t().contiguous()).relu_(),
    ],
    ids=["linear", "keywords", "three dimensions", "gaps", "addmm"],
)
def test_outputs_and_gradients_are_right(machine, function):
    tensors = leaves((ROWS, INNER), (COLUMNS, INNER), COLUMNS)
    assert_like_float64(machine.tuned(Calling(function)), function, tensors)
    assert len(machine.ran) == 3


def test_second_derivatives_and_batches_of_gradients_are_right(machine):
    ours, tensors = (
        machine.tuned(Calling(F.linear)),
        leaves((ROWS, INNER), (COLUMNS, INNER), COLUMNS),
    )
    assert_like_float64(ours, F.linear, tensors, create_graph=True)
    several = torch.randn(2, ROWS, COLUMNS)
    for _ in range(2):
        (found,) = torch.autograd.grad(ours(*tensors), tensors[0], several, is_grads_batched=True)
        torch.testing.assert_close(found, several @ tensors[1], atol=1e-3, rtol=1e-4)


def test_a_frozen_layers_input_may_be_edited_afterwards(machine):
    layer, (x,) = nn.Linear(INNER, COLUMNS).requires_grad_(False), leaves((ROWS, INNER))
    y = machine.tuned(layer)(hidden := x * 1)
    hidden.zero_()
    y.sum().backward()
    torch.testing.assert_close(x.grad[0], layer.weight.sum(0))


def test_each_of_the_three_products_has_its_own_winner(machine):
    machine.onednn_ms = lambda x: 1.3 if x.shape[1] == ROWS else 0.5  # the weight's gradient
    ours, (x,) = machine.tuned(nn.Linear(INNER, COLUMNS)), leaves((ROWS, INNER))
    ran = machine.ran_in(lambda: ours(x).sum().backward(), after=2 * MOST_TURNS)
    assert ran == [(ROWS, INNER, COLUMNS), (ROWS, COLUMNS, INNER)]
    assert machine.knob.read_back().startswith("2 of 3 kinds of product run in oneDNN")


@pytest.mark.parametrize(("layers", "is_won"), [(1, False), (8, True)])
def test_building_a_kernel_for_each_row_count_must_pay(machine, layers, is_won):
    machine.building_ms = 0.8
    layer = nn.Linear(INNER, COLUMNS)
    ours = machine.tuned(Calling(lambda x: [layer(x) for _ in range(layers)]))
    with torch.no_grad():
        for rows in range(ROWS, ROWS + 9):
            ran = machine.ran_in(lambda rows=rows: ours(torch.ones(rows, INNER)))
    assert len(ran) == layers * is_won
    assert len(machine.knob.products.contests) == 1


def test_a_lucky_start_is_not_enough(machine):
    ours, x = machine.tuned(nn.Linear(INNER, COLUMNS)), torch.ones(ROWS, INNER)
    machine.onednn_ms = lambda x: 1.2
    delays = iter([0.0, 0.005, 0.005, 0.005] * TURNS)  # the default's first turns are held up
    machine.knob.products.clock = lambda: machine.clock() + next(delays, 0.0)
    with torch.no_grad():
        assert not machine.ran_in(lambda: ours(x), after=2 * TURNS + 1)
    assert machine.knob.read_back().startswith(NO_EFFECT)


def test_where_the_default_wins_it_steps_out_of_the_way(machine):
    machine.onednn_ms = lambda x: 0.95
    layer, x = nn.Linear(INNER, COLUMNS), torch.ones(ROWS, INNER)
    ours = machine.tuned(Calling(lambda: (layer(x), torch.overrides.has_torch_function((x,)))))
    for _ in range(20):
        y, is_in_mode = ours()
        y.sum().backward()
    assert len(machine.ran) == 2 * TURNS
    assert y.grad_fn.name() == "AddmmBackward0" and not is_in_mode
    assert machine.knob.read_back().startswith(NO_EFFECT)


def test_timing_stops_when_it_has_cost_a_second(machine):
    machine.onednn_ms = lambda x: 600
    ours = machine.tuned(nn.Linear(INNER, COLUMNS))
    with torch.no_grad():
        assert not machine.ran_in(lambda: ours(torch.ones(ROWS, INNER)), after=4)
        assert not machine.ran_in(lambda: ours(torch.ones(2 * ROWS, INNER)), after=1)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x[:8], w),
        lambda x, w: F.linear(x.double(), w.double()),
        lambda x, w: F.linear(x.as_subclass(Subclass), w),
        lambda x, w: F.linear(x, w, w[0, 0]),
        lambda x, w: torch.addmm(w[:, 0], x, w.t(), alpha=2),
        torch.autocast("cpu")(F.linear),
        torch.func.grad(lambda x, w: F.linear(x, w).sum()),
        lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False),
    ],
    ids=["small", "float64", "subclass", "one bias", "alpha", "autocast", "func", "checkpoint"],
)
def test_what_it_leaves_alone(machine, function):
    ours, tensors = machine.tuned(Calling(function)), leaves((ROWS, INNER), (COLUMNS, INNER))
    assert ours(*tensors).equal(function(*tensors))
    assert machine.knob.products.turns == 0


def test_it_leaves_backends_gpus_and_builds_without_onednn_alone(machine, monkeypatch):
    layer = nn.Linear(INNER, COLUMNS)
    assert machine.tuned(layer, backend="compile") is layer
    assert machine.knob.read_back().startswith(NO_EFFECT)
    assert registry.why_unavailable({"matmul": "fastest"}, Situation(mode="infer", device="cuda"))
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(fastest_products, "has_onednn", has_onednn.__wrapped__)
    machine.tuned(layer)(torch.ones(ROWS, INNER))
    assert machine.knob.products.turns == 0


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_encoder_keeps_its_values_at_padded_positions(machine):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 4, 8)
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        assert not machine.tuned(encoder)(x, src_key_padding_mask=padding)[padding].any()


def test_the_mode_works_when_it_is_entered_later(machine):
    (mode,) = machine.tuned(Calling(torch.overrides._get_current_function_mode_stack))()
    x, weight = torch.ones(ROWS, INNER), torch.ones(COLUMNS, INNER)
    with mode:
        assert machine.ran_in(lambda: F.linear(x, weight), after=1)


def test_the_plain_lines_train_as_the_model_does(monkeypatch):
    monkeypatch.setattr(F, "linear", F.linear)  # to have them back afterwards
    monkeypatch.setattr(torch, "addmm", torch.addmm)
    plain, batches = nn.Linear(INNER, COLUMNS), [(torch.randn(ROWS, INNER), torch.arange(ROWS))] * 3
    edited = copy.deepcopy(plain)
    for model, recipe in ((plain, {"threads": 1}), (edited, {"matmul": "fastest"})):
        names = {"model": model, "loader": batches, "loss_fn": nn.CrossEntropyLoss()}
        names["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
        exec(plain_code(recipe, Situation(mode="train")), names)
    assert names["products"].turns == 6
    torch.testing.assert_close(edited.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("onednn_seconds", "is_tried"), [(1.0, False), (0.6, True)])
def test_tune_tries_it_only_where_onednn_was_faster(monkeypatch, onednn_seconds, is_tried):
    def fastest(work, device, seconds):
        work()
        return onednn_seconds if getattr(work, "func", 0) is operator_times.onednn_linear else 1.0

    monkeypatch.setattr(operator_times, "fastest", fastest)
    batches = [(torch.randn(ROWS, INNER), torch.arange(ROWS))]
    runner = hotlap.apply("", hotlap.Workload(nn.Linear(INNER, COLUMNS), batches))._runner
    situation = replace(runner.situation, recording=tiny.recording_of(runner))
    assert bool(Matmul.opportunities(situation)) == is_tried
