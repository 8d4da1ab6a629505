"""A call in PyTorch, watched for what a converted form would miss, and compared with the form's."""

from typing import Any

import torch

from hotlap.data.batches import Call
from hotlap.engines.model_state import ModelState
from hotlap.engines.signature import WrongCall, outline
from hotlap.knobs.execution.forms import Converter
from hotlap.machine import devices
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.closeness import LOOSE_OUTPUT_BOUND, distance, output_error
from hotlap.pytorch.tensors import map_tensors, snapshot, tensors_in

# On CUDA, PyTorch's own convolutions round to TF32.
_ROUNDING_ON_CPU, _ROUNDING = 1e-3, 1e-2
_ROUNDING_STEPS = 16


def watched_call(
    forward: Forward, call: Call, state: ModelState, trains: bool
) -> tuple[Call, Any, str]:
    """The call as it was given, its output, and what else it did, if anything."""
    with torch.inference_mode(False):
        given = map_tensors(lambda tensor: tensor.detach().clone(), call)
    device = next((tensor.device for tensor in tensors_in(call)), torch.device("cpu"))
    before = devices.rng_state(device)
    output = forward(*call.args, **call.kwargs)
    effect = ""
    if not state.holds() or state.weights.change():
        effect = "a call changes its attributes or buffers"
    elif not trains and devices.rng_state(device) != before:
        effect = "it draws random numbers"
    elif not _are_equal(call, given):
        effect = "it changes its arguments in place"
    elif next(tensors_in(output), None) is None:
        effect = "it returns no tensor"
    return given, output, effect


def mismatch(ours: Any, expected: Any, knob: Converter) -> str:
    """How a form's output differs from PyTorch's, if by more than the recipe may."""
    found, wanted = list(tensors_in(ours)), list(tensors_in(expected))
    if type(ours) is not type(expected) or _kinds(found) != _kinds(wanted):
        return "its outputs have other types or shapes than PyTorch's"
    eps = max((torch.finfo(t.dtype).eps for t in wanted if t.is_floating_point()), default=0.0)
    rounding = _ROUNDING_ON_CPU if all(tensor.is_cpu for tensor in wanted) else _ROUNDING
    bound = max(rounding, _ROUNDING_STEPS * eps)
    if knob.is_approximate:
        bound = max(LOOSE_OUTPUT_BOUND, knob.context.tolerance)
    error = output_error(snapshot(found), snapshot(wanted))
    if error <= bound:
        return ""
    return f"its outputs differ from PyTorch's by {error:.2%} (allowed: {bound:.1%})"


def _kinds(tensors: list[torch.Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def _are_equal(call: Call, given: Call) -> bool:
    try:
        if outline(call) != outline(given):
            return False
    except WrongCall:
        return False
    pairs = zip(tensors_in(snapshot(call)), tensors_in(snapshot(given)), strict=True)
    return not any(distance(now, before) for now, before in pairs)
