"""Weights saved by Chainer's `save_npz`, under PyTorch's names."""

import zipfile
from pathlib import Path

import numpy as np
import torch

_NAMES = {
    "W": "weight",
    "b": "bias",
    "gamma": "weight",
    "beta": "bias",
    "avg_mean": "running_mean",
    "avg_var": "running_var",
    "N": "num_batches_tracked",
}
_IN_SNAPSHOT = "updater/model:main/"
_IN_CLASSIFIER = "predictor/"


class ChainerState(dict[str, torch.Tensor]):
    """A state_dict that may hold layers which the model never calls."""


def is_npz(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def read_chainer(path: Path) -> ChainerState:
    """Read a model, a Classifier around one, or a trainer's snapshot. Array layouts are alike."""
    state = ChainerState()
    with np.load(path, allow_pickle=False) as arrays:
        keys = [key for key in arrays.files if key.startswith(_IN_SNAPSHOT)] or arrays.files
        for key in keys:
            *links, name = key.removeprefix(_IN_SNAPSHOT).removeprefix(_IN_CLASSIFIER).split("/")
            try:
                array = arrays[key]
            except ValueError:  # a link that was never initialised is saved as a pickled None
                continue
            state[".".join([*links, _NAMES.get(name, name)])] = torch.from_numpy(array)
    return state
