"""Trimmed convolutions, against PyTorch's whole ones."""

import copy
import itertools

import tiny
import torch
from torch import nn

import hotlap
from hotlap import Workload
from hotlap.knobs.dead_taps import DeadTaps, live_conv2d, live_spans
from hotlap.knobs.situation import Situation


def test_outputs_and_gradients_match_for_every_small_geometry():
    trimmed = 0
    for size, taps, stride, pad, gap, groups in itertools.product(
        (1, 2, 3, 5), (1, 2, 3, 7), (1, 2, 3), (0, 1, 3), (1, 2), (1, 2)
    ):
        if size + 2 * pad <= gap * (taps - 1):
            continue
        x = torch.randn(2, 2, size, size + 1, dtype=torch.float64, requires_grad=True)
        weight = torch.randn(4, 2 // groups, taps, taps, dtype=torch.float64, requires_grad=True)
        arguments = (x, weight, torch.randn(4).double(), (stride,) * 2, (pad,) * 2, (gap,) * 2)
        trimmed += live_spans(x, weight, *arguments[3:]) is not None
        found = []
        for convolve in (live_conv2d, torch.conv2d):
            y = convolve(*arguments, groups)
            found.append([y, *torch.autograd.grad(y.square().sum(), (x, weight))])
        torch.testing.assert_close(*found)
    assert trimmed > 50


def shrinking():
    layers = [nn.Conv2d(3, 4, 3, 4, 1), nn.Conv2d(4, 4, 3, 2, 1), nn.Conv2d(4, 3, 3, 1, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_it_passes_the_checks_and_says_what_it_trimmed():
    variants = ["dead_taps=on,channels_last=on", "dead_taps=on,torchscript=trace"]
    trimmed, traced = tiny.compare(Workload(shrinking(), tiny.images()), variants).variants
    assert trimmed.effects["dead_taps"] == "2 convolutions trimmed"
    assert "updates match" in trimmed.check
    assert traced.effects["dead_taps"].startswith("no effect")


def test_another_size_and_the_plain_lines_are_right_too():
    plain = shrinking()
    applied, edited = copy.deepcopy(plain), copy.deepcopy(plain)
    hotlap.apply("dead_taps=on", Workload(applied, tiny.images()))
    code = DeadTaps.code("on", Situation(mode="train"))
    exec("\n".join([*code.process, *code.model]), {"torch": torch, "model": edited})
    for size in (8, 40):
        inputs = torch.randn(2, 3, size, size)
        for model in (applied, edited):
            torch.testing.assert_close(model(inputs), plain(inputs))
