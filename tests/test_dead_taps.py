"""Convolutions on tiny maps, against PyTorch's usual ones."""

import copy
import itertools
from pathlib import Path

import onnx
import pytest
import tiny
import torch
from torch import nn

import hotlap
from hotlap import Workload
from hotlap.engines.tiny_maps import with_matrix_products
from hotlap.knobs.layers.dead_taps import DeadTaps
from hotlap.knobs.layers.tiny_convolutions import cheaper_conv2d, live_conv2d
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
        trimmed += cheaper_conv2d(*arguments, groups) is not None
        found = []
        for convolve in (live_conv2d, torch.conv2d):
            y = convolve(*arguments, groups)
            found.append([y, *torch.autograd.grad(y.square().sum(), (x, weight))])
        torch.testing.assert_close(*found)
    assert trimmed > 50


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("size", "taps", "stride"), [(2, 3, 1), (4, 1, 1), (7, 1, 2), (1, 1, 1)])
def test_matrix_products_match_and_keep_the_layout(size, taps, stride, layout):
    conv = nn.Conv2d(3, 5, taps, stride, taps // 2).double()
    x = torch.randn(8, 3, size, size).double().to(memory_format=layout).requires_grad_()
    ours = cheaper_conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, 1)
    found = [
        [y, *torch.autograd.grad(y.square().sum(), (x, conv.weight, conv.bias))]
        for y in (ours, conv(x))
    ]
    torch.testing.assert_close(*found)
    assert ours.is_contiguous(memory_format=layout)


class Residual(nn.Module):
    """From 8 px down to 1, with every kind of convolution that a ResNet has there."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide = nn.Conv2d(3, 4, 3, 4, 1), nn.Conv2d(4, 4, 3, 1, 1)
        self.point, self.grouped = (
            nn.Conv2d(4, 4, 1, bias=False),
            nn.Conv2d(4, 4, 3, 1, 1, groups=2),
        )
        self.down, self.short = nn.Conv2d(4, 6, 3, 2, 1), nn.Conv2d(4, 6, 1, 2)
        self.last = nn.Conv2d(6, 3, 3, 1, 1)

    def forward(self, x):
        x = self.stem(x)
        x = self.grouped(self.point(self.wide(x).relu()) + x)
        return self.last((self.down(x) + self.short(x)).relu())


def test_an_onnx_file_is_rewritten_exactly_for_any_batch():
    model, path = Residual().eval(), Path("model.onnx")
    example, shapes = (torch.randn(4, 3, 8, 8),), ({0: torch.export.Dim("batch")},)
    torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False).save(path)
    for batch_size, convolutions_left in ((8, 2), (1, 4)):
        rewritten, count = with_matrix_products(path, batch_size)
        left = [node.op_type for node in onnx.load(rewritten).graph.node].count("Conv")
        assert (left, count) == (convolutions_left, 7 - convolutions_left)
        for run, size in itertools.product((tiny.in_onnx_runtime, tiny.in_openvino), (1, 5)):
            x = torch.randn(size, 3, 8, 8)
            torch.testing.assert_close(torch.from_numpy(run(rewritten, x)), model(x))


def test_an_engine_with_rewritten_convolutions_is_right_at_another_size():
    plain = Residual().eval()
    workload = Workload(copy.deepcopy(plain), tiny.batches(tiny.images()))
    fast = hotlap.apply("engine=onnxruntime,dead_taps=on", workload)
    for size in (8, 20):
        x = torch.randn(8, 3, size, size)
        torch.testing.assert_close(fast.step(x), plain(x))
        if size == 8:
            assert fast._runner.settings.read_back()["dead_taps"].startswith("5 convolutions")


def shrinking():
    layers = [nn.Conv2d(3, 4, 3, 4, 1), nn.Conv2d(4, 4, 3, 2, 1), nn.Conv2d(4, 3, 3, 1, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_it_passes_the_checks_and_says_what_it_trimmed():
    variants = ["dead_taps=on,channels_last=on", "dead_taps=on,torchscript=trace"]
    trimmed, traced = tiny.compare(Workload(shrinking(), tiny.images()), variants).variants
    assert trimmed.effects["dead_taps"].startswith("2 convolutions trimmed")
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


def test_tune_tries_it_only_where_a_map_is_tiny():
    large = tiny.tune(Workload(tiny.convnet(), tiny.images()), ["dead_taps"]).to_dict()
    assert "tiny feature maps" in large["untried"]["dead_taps"]
    small = tiny.tune(Workload(shrinking(), tiny.images()), ["dead_taps"], budget=20).to_dict()
    assert "dead_taps" not in small["untried"]
    tried = [row for row in small["variants"] if row["recipe"] == {"dead_taps": "on"}]
    assert tried and all(row["speedup"] for row in tried), small["variants"]
