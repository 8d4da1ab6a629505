"""Reading weights as people save them, without running any code from the file."""

import argparse
import difflib
import re
import warnings
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load as load_safetensors
from torch import nn

from hotlap.errors import BadInput, first_few, missing_file, one_line
from hotlap.targets.chainer import ChainerState, is_npz, read_chainer

_NESTING_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_EXTRA_STATE = "_extra_state"  # of a module, which may be anything
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")


def load_weights(model: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise missing_file("weights file", path)
    expected = model.state_dict()
    content = _read(path)
    state = _renamed(_unnested(content, path), expected)
    if isinstance(content, ChainerState) and len(state.keys() & expected.keys()) > len(state) / 2:
        # Chainer saves links that are never called, and ignores such extras when it loads.
        state = {key: tensor for key, tensor in state.items() if key in expected}
    # safetensors files hold a tied weight under only one of its names.
    loaded = {_identity(expected[key]) for key in state if key in expected}
    missing = [
        key
        for key, tensor in expected.items()
        if key not in state
        and _identity(tensor) not in loaded
        and not key.endswith("num_batches_tracked")
    ]
    if problems := _mismatches(state, expected, missing):
        raise BadInput(f"{path} doesn't fit this model: {'; '.join(problems)}")
    model.load_state_dict(state, strict=False)


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is a Git LFS pointer, not the weights: run git lfs pull")
        # Its length comes first, and may spell anything. A zip or a pickle has no brace there.
        if start[8:9] == b"{":
            return load_safetensors(path.read_bytes())
        if is_npz(path):
            return read_chainer(path)
        with (
            path.open("rb") as file,
            torch.serialization.safe_globals(_harmless_types()),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except BadInput:
        raise
    except Exception as error:
        if pickled := re.search(r"GLOBAL (\S+)", str(error)):
            raise BadInput(
                f"{path} holds a pickled {pickled[1]}, and loading that could run any code. "
                "Save the weights alone: torch.save(model.state_dict(), path)"
            ) from None
        cause = type(error).__name__ if "weights_only" in str(error) else one_line(error)
        raise BadInput(
            f"{path} is damaged, or not safetensors, a torch checkpoint or a Chainer file ({cause})"
        ) from None


def _harmless_types() -> list[Any]:
    """What training scripts commonly save beside the weights: arguments and NumPy scores."""
    builders = (np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0])
    spellings = [
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
        for builder in builders
        for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?bBhiIlefd"}
    return [argparse.Namespace, PosixPath, np.ndarray, np.dtype, *dtypes, *spellings]


def _unnested(content: Any, path: Path) -> dict[str, torch.Tensor]:
    if not isinstance(content, Mapping):
        raise BadInput(f"{path} holds a {type(content).__name__}, not a state_dict")
    for key in _NESTING_KEYS:
        if isinstance(content.get(key), Mapping):
            return _unnested(content[key], path)
    state = {
        str(key): value
        for key, value in content.items()
        if isinstance(value, torch.Tensor) or str(key).endswith(_EXTRA_STATE)
    }
    if not state:
        keys = ", ".join(map(str, list(content)[:8])) or "none"
        raise BadInput(f"no weights in {path}, at the top or under state_dict. Its keys: {keys}")
    return state


def _renamed(
    state: dict[str, torch.Tensor], expected: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """Match keys whatever wrappers (DataParallel, compile, Lightning) either side had."""

    def bare(key: str) -> str:
        key = key.replace("._orig_mod.", ".")
        while key.startswith(_WRAPPER_PREFIXES):
            key = key.partition(".")[2]
        return key

    by_bare_name = {bare(key): key for key in expected}
    return {
        key if key in expected else by_bare_name.get(bare(key), bare(key)): tensor
        for key, tensor in state.items()
    }


def _identity(tensor: Any) -> object:
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.shape


def _mismatches(
    state: Mapping[str, torch.Tensor], expected: Mapping[str, Any], missing: list[str]
) -> list[str]:
    unexpected = [key for key in state if key not in expected]
    reshaped = [
        f"{key} ({tuple(tensor.shape)} in the file, {tuple(expected[key].shape)} in the model)"
        for key, tensor in state.items()
        if key in expected
        and not key.endswith(_EXTRA_STATE)
        and not nn.parameter.is_lazy(expected[key])
        and tensor.shape != expected[key].shape
    ]
    found = {"the file lacks": missing, "the model has no": unexpected, "wrong shape:": reshaped}
    problems = [f"{what} {first_few(keys)}" for what, keys in found.items() if keys]
    if unexpected and (nearest := difflib.get_close_matches(unexpected[0], missing, n=1)):
        problems.append(f"the nearest name to {unexpected[0]} is {nearest[0]}")
    return problems
