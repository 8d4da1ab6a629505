"""A script's persistent workers end when the script ends them, whatever copy of its loader runs."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from own_data import Own, assert_identical
from torch.utils.data import DataLoader

from hotlap.scripts.applier import Applier
from hotlap.scripts.attachment import Attachment


def stages():
    torch.manual_seed(0)
    dataset = Own(range(4), lambda n: n + torch.rand(1))
    loader = DataLoader(dataset, 2, shuffle=True, num_workers=1, persistent_workers=True)
    found = [list(loader)]
    dataset.read = lambda n: -n - torch.rand(1)
    found.append(list(loader))  # the workers still have the old one
    loader._iterator = None  # as Lightning does after each `fit`
    return loader, [*found, list(loader), list(loader)]


@pytest.mark.parametrize("recipe", [{"cache": "on"}, {"pipeline": "batched"}])
def test_a_new_transform_arrives_when_the_script_restarts_its_workers(recipe):
    with ExitStack() as stack:
        Attachment(Applier(recipe, "train", Path(), pytest.fail)).attach(stack)
        loader, found = stages()
    assert_identical(found, stages()[1])
    assert loader._iterator is None
