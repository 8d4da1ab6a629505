"""All that training changes, as plain tensors and containers; and its file."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save as safetensors_bytes

from hotlap.basics.files import replacing
from hotlap.errors import BadInput, HotlapError, one_line
from hotlap.pytorch.tensors import map_tensors
from hotlap.runners.runner import Runner

CHECKPOINT = "checkpoint.pt"
WEIGHTS = "model.safetensors"
FORMAT = 1


def state_of(runner: Runner) -> dict[str, Any]:
    """A copy on the CPU, in the ordinary layout, so that it suits the untuned model."""
    assert runner.optimizer

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        dense = torch.contiguous_format if tensor.layout == torch.strided else torch.preserve_format
        return tensor.detach().to("cpu", copy=True, memory_format=dense)

    parts = {"model": runner.model, "optimizer": runner.optimizer, "scaler": runner.context.scaler}
    return {name: map_tensors(plain, part.state_dict()) for name, part in parts.items()}  # type: ignore[attr-defined]


def restore(runner: Runner, state: dict[str, Any]) -> None:
    assert runner.optimizer
    runner.model.load_state_dict(state["model"])
    runner.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
    if state["scaler"]:
        runner.context.scaler.load_state_dict(state["scaler"])


@contextmanager
def undone(runner: Runner) -> Iterator[None]:
    """Steps in the block leave no mark on the training."""
    before = state_of(runner)
    try:
        yield
    finally:
        restore(runner, before)


def write_checkpoint(folder: Path, content: dict[str, Any]) -> None:
    try:
        with replacing(folder / CHECKPOINT) as partial, partial.open("wb") as file:
            torch.save({"format": FORMAT, **content}, file)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise HotlapError(f"can't write {folder / CHECKPOINT} ({one_line(cause)})") from None


def write_weights(folder: Path, weights: dict[str, Any]) -> None:
    tensors = {name: value for name, value in weights.items() if isinstance(value, torch.Tensor)}
    with replacing(folder / WEIGHTS) as partial:
        partial.write_bytes(safetensors_bytes(tensors))


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version, _ = content["format"], content["result"]
    except Exception as error:
        raise BadInput(
            f"{path} is damaged, or is not a checkpoint of hotlap train ({type(error).__name__})"
        ) from None
    if version > FORMAT:
        raise BadInput(f"{path} has format {version}, from a newer hotlap. Upgrade to read it.")
    return content
