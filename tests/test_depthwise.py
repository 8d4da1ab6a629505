"""The depthwise knob's gradients, against PyTorch's own."""

import copy
import itertools
from dataclasses import replace

import pytest
import tiny
import torch
from torch import nn

import hotlap
from hotlap import Workload
from hotlap.knobs.layers.depthwise import Depthwise, DepthwiseConv2d
from hotlap.knobs.plain_code import plain_code
from hotlap.knobs.situation import Situation


def gradients(y, *inputs):
    return [y, *torch.autograd.grad(y.float().square().sum(), inputs)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_match_for_every_geometry(layout):
    for kernel, stride, pad, gap in itertools.product(
        ((5, 5), (7, 2), (1, 4)), ((1, 1), (2, 3)), ((0, 0), (3, 1)), ((1, 1), (2, 1))
    ):
        x = torch.randn(2, 3, 14, 11).double().to(memory_format=layout).requires_grad_()
        conv = nn.Conv2d(3, 3, kernel, stride, pad, gap, groups=3).double()
        ours = DepthwiseConv2d.apply(x, conv.weight, conv.bias, stride, pad, gap)
        found = (gradients(y, x, conv.weight, conv.bias) for y in (ours, conv(x)))
        torch.testing.assert_close(*found)


def test_under_autocast_and_differentiated_twice():
    conv, x = nn.Conv2d(3, 3, 5, padding=2, groups=3, bias=False), torch.randn(2, 3, 6, 6)
    geometry = (conv.stride, conv.padding, conv.dilation)
    with torch.autocast("cpu", torch.bfloat16):
        ours = DepthwiseConv2d.apply(x, conv.weight, None, *geometry)
    (_, rounded), (_, exact) = gradients(ours, conv.weight), gradients(conv(x), conv.weight)
    assert (rounded - exact).norm() < 0.02 * exact.norm()
    inputs = (x.double().requires_grad_(), conv.double().weight, None, *geometry)
    assert torch.autograd.gradgradcheck(DepthwiseConv2d.apply, inputs, fast_mode=True)


def network(taps=5):
    layers = [nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, taps, padding=taps // 2, groups=4)]
    layers += [nn.Conv2d(4, 4, 3, 8, 1), nn.Conv2d(4, 4, taps, padding=taps // 2, groups=4)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3))


def test_it_passes_the_checks_alone_and_beside_dead_taps():
    variants = ["depthwise=on", "depthwise=on,dead_taps=on,channels_last=on"]
    alone, beside = tiny.compare(Workload(network(), tiny.images()), variants).variants
    assert alone.effects["depthwise"].startswith("2 convolutions")
    assert "updates match" in alone.check and "updates match" in beside.check


def test_the_plain_lines_train_as_the_model_does():
    plain, batches = network(), tiny.batches(tiny.images(), 2)
    edited = copy.deepcopy(plain)
    for model, recipe in ((plain, {"threads": 1}), (edited, {"depthwise": "on"})):
        names = {"model": model, "loader": batches, "loss_fn": nn.CrossEntropyLoss()}
        names["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
        exec(plain_code(recipe, Situation(mode="train")), names)
    assert "DepthwiseConv2d" in edited[:2](batches[0][0]).grad_fn.name()
    torch.testing.assert_close(edited.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("taps", "is_tried"), [(3, False), (5, True)])
def test_tune_tries_it_only_on_wide_kernels(taps, is_tried):
    runner = hotlap.apply("", Workload(network(taps), tiny.images()))._runner
    situation = replace(runner.situation, recording=tiny.recording_of(runner))
    assert bool(Depthwise.opportunities(situation)) == is_tried
