"""TF32, whichever of PyTorch's spellings the job used before."""

import pytest
import torch

from hotlap.knobs.base import Context
from hotlap.knobs.layers.precision import Tf32
from hotlap.knobs.situation import Situation
from hotlap.machine.flags import TorchFlags, flags_kept

OWN_LINES = [
    "pass",
    'torch.backends.fp32_precision = "tf32"',
    'torch.backends.fp32_precision = "ieee"',
    'torch.backends.cudnn.fp32_precision = "tf32"',
    'torch.backends.cudnn.conv.fp32_precision = "ieee"',
    'torch.set_float32_matmul_precision("medium")',
    "torch.backends.cuda.matmul.allow_tf32 = True",
]


def in_tf32():
    read = torch._C._get_fp32_precision_getter
    return [read("cuda", operator) == "tf32" for operator in ("matmul", "conv", "rnn")]


def older_getters():
    backends = torch.backends
    level = torch.get_float32_matmul_precision()
    return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, level


def turn_off(folder):
    knob = Tf32("off", Context("train", torch.device("cuda"), folder))
    knob.on_process()
    return knob


@pytest.mark.parametrize("own", OWN_LINES)
def test_off_reaches_every_operator_and_is_undone(own, tmp_path):
    exec(own)
    before, was_in_tf32 = TorchFlags.current(), in_tf32()
    plain = "\n".join(Tf32.code("off", Situation(mode="train")).process)
    for apply in (lambda: turn_off(tmp_path), lambda: exec(plain)):
        with flags_kept():
            apply()
            assert not any(in_tf32())
            assert older_getters() == (False, False, "highest")
        assert (TorchFlags.current(), in_tf32()) == (before, was_in_tf32)


def test_flags_are_carried_to_a_process_that_had_others(tmp_path):
    with flags_kept():
        torch.set_float32_matmul_precision("medium")
        medium = TorchFlags.current()
        turn_off(tmp_path)
        off = TorchFlags.current()
    torch.backends.fp32_precision = "tf32"
    off.install()
    assert (in_tf32(), older_getters()) == ([False] * 3, (False, False, "highest"))
    medium.install()
    assert (in_tf32(), older_getters()) == ([True] * 3, (True, True, "medium"))


def test_off_has_an_effect_where_only_rnns_were_in_tf32(tmp_path):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert turn_off(tmp_path).read_back() == "matrix products: ieee; convolutions: ieee"
    assert turn_off(tmp_path).read_back() == "no effect: it was already off"


@pytest.mark.gpu
def test_off_gives_convolutions_all_their_bits(tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    images, weight = torch.randn(16, 64, 32, 32).cuda(), torch.randn(64, 64, 3, 3).cuda()
    exact = torch.conv2d(images.double(), weight.double())

    def error():
        return float((torch.conv2d(images, weight) - exact).norm() / exact.norm())

    torch.backends.fp32_precision = "tf32"
    assert error() > 1e-4
    turn_off(tmp_path)
    assert error() < 2e-5
