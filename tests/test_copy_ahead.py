"""Batches that are copied to the GPU ahead of time give the loop what it would have had."""

import copy
import io
from contextlib import ExitStack

import pytest
import tiny
import torch
from torch.utils.data import DataLoader

import hotlap
from hotlap.data.copying_ahead import Copy, with_copy
from hotlap.scripts.applier import Applier
from hotlap.scripts.attachment import Attachment


class CopyOnMeta:
    """Stands in for a copy on the GPU, and counts how often it is handed over."""

    device, taken = torch.device("meta"), 0

    def take(self):
        self.taken += 1
        return torch.empty(2, 3, device="meta")

    def wait(self):
        pass


def test_moving_a_tensor_hands_over_its_copy_once():
    tensor = with_copy(torch.ones(2, 3), ahead := CopyOnMeta())
    assert (len(tensor), tensor.shape, tensor.size(1), tensor.device.type) == (2, (2, 3), 3, "cpu")
    moved = tensor.to("meta", torch.float16)
    assert (moved.device.type, moved.dtype, ahead.taken) == ("meta", torch.float16, 1)
    tensor.to("meta")
    assert (ahead.taken, type(tensor), vars(tensor)) == (1, torch.Tensor, {})


def test_a_change_through_a_view_that_went_unseen_drops_the_copy():
    tensor = with_copy(torch.ones(2, 3), ahead := CopyOnMeta())
    tensor.as_subclass(torch.Tensor).mul_(2)
    tensor.to("meta")
    assert ahead.taken == 0


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


USES = {
    "in place": lambda x: x.mul_(2),
    "data": lambda x: x.data.mul_(2),
    "numpy": lambda x: torch.from_numpy(x.numpy().__imul__(2)),
    "item": lambda x: x.__setitem__(0, 5) or x,
    "out": lambda x: torch.add(torch.ones(x.shape), 1, out=x),
    "in a list": lambda x: torch.cat([x, x]),
    "to another dtype": lambda x: x.to(torch.float64),
    "saved": saved_and_loaded,
    "deep copy": copy.deepcopy,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_other_use_leaves_a_plain_tensor_without_its_copy(use):
    tensor = with_copy(torch.ones(2, 3), ahead := CopyOnMeta())
    result = use(tensor)
    assert type(result) is type(tensor) is torch.Tensor
    assert torch.equal(result, use(torch.ones(2, 3)))
    tensor.to("meta")
    assert ahead.taken == 0


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_a_script_gets_the_same_batches(workers, tmp_path):
    dataset = tiny.images(256)

    def loop():
        torch.manual_seed(0)
        busy, seen = torch.randn(4096, 4096, device="cuda"), []
        for index, (x, y) in enumerate(DataLoader(dataset, 8, shuffle=True, num_workers=workers)):
            if index % 4 == 0:
                x.numpy()[0] = 7
            busy @ busy  # so that the copies overtake the work that reads earlier ones
            seen += [x.cuda() + 1, y.to("cuda:0", non_blocking=True) + 1, y + 1]
            x.zero_()
        return seen

    expected, before = loop(), Copy.used
    with ExitStack() as stack:
        Attachment(Applier({"copy_ahead": "on"}, "train", tmp_path, pytest.fail)).attach(stack)
        torch.testing.assert_close(loop(), expected, rtol=0, atol=0)
    assert Copy.used - before == 24 + 32


@pytest.mark.gpu
def test_a_workload_gets_the_same_batches():
    dataset = tiny.images()
    workload = hotlap.Workload(tiny.convnet().cuda(), DataLoader(dataset, 8, num_workers=1))
    applied = hotlap.apply("copy_ahead=on", workload, mode="infer")
    outputs = torch.cat([applied.step(batch) for batch in applied.data])
    torch.testing.assert_close(outputs, workload.model(dataset[:][0].cuda()), rtol=0, atol=1e-3)
    assert "no effect" not in applied._runner.settings.read_back()["copy_ahead"]
