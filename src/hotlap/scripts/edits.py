"""A recipe as the few lines to change in the user's script."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass

from hotlap.knobs import registry
from hotlap.knobs.plain_code import code_parts
from hotlap.knobs.situation import Situation
from hotlap.pytorch.places import Place
from hotlap.recipe import Value, label
from hotlap.scripts.held_loop import HeldLoop

# Putting another model in the place of the script's would change its class and its outputs.
_USE = """\
# Near the top. It takes each model at its first call, and leaves to PyTorch what it can't do:
import hotlap
hotlap.use("{recipe}", mode="{mode}")
"""


@dataclass(frozen=True)
class Landmarks:
    """Each is None where a framework does it for the script."""

    loader: Place | None
    optimizer: Place | None
    calls: dict[str, Place | None]
    backwards: tuple[Place | None, ...] = ()
    updates: tuple[Place | None, ...] = ()


def landmarks_of(runner: HeldLoop) -> Landmarks:
    finder = runner.finder
    source = finder.feed.training
    loader = finder.places.get(f"loader {id(source.dataset)}") if source else None
    calls = {name: finder.places.get(f"call {name}") for name in finder.roots}
    backwards, updates = tuple(finder.backward_places), tuple(finder.update_places)
    return Landmarks(loader, finder.places.get("optimizer"), calls, backwards, updates)


def script_edits(recipe: Mapping[str, Value], situation: Situation, found: Landmarks) -> str:
    if any(knob.needs_hotlap for knob in registry.switched_on(recipe)):
        return _USE.format(recipe=label(recipe), mode=situation.mode)
    parts, edits = code_parts(recipe, situation), []
    if process := [line for part in parts for line in part.process]:
        imports = sorted({name for part in parts for name in part.imports})
        edits.append(["# Near the top:", *(f"import {name}" for name in imports), *process])
    if loader := {key: value for part in parts for key, value in part.loader.items()}:
        listed = ", ".join(f"{key}={value}" for key, value in loader.items())
        edits.append(_about(found.loader, f"give the DataLoader {listed}"))
    if model := [line for part in parts for line in part.model]:
        # In place, so that the keys of its checkpoints stay as they are.
        model = [
            re.sub(r"model = torch.compile\(model(, )?", "model.compile(", line) for line in model
        ]
        named = [re.sub(r"\bmodel(?=\.)", name, line) for name in found.calls for line in model]
        edits.append(["# Once the model is made, before its optimizer:", *named])
    for arguments in filter(None, (part.optimizer_arguments for part in parts)):
        edits.append(_about(found.optimizer, f"give the optimizer {arguments}"))
    for around in filter(None, (part.around_forward for part in parts)):
        for name, place in found.calls.items():
            wrapped = [f"with {around}:", f"    {place.text if place else f'output = {name}(...)'}"]
            edits.append(
                [_about(place, "wrap the call, and take .float() of its output")[0], *wrapped]
            )
    if any(part.scaled for part in parts):
        edits += _scaler_edits(situation.device, found)
    return "\n\n".join("\n".join(lines) for lines in edits) + "\n" if edits else ""


def _scaler_edits(device: str, found: Landmarks) -> list[list[str]]:
    if not any(found.updates):
        return [_about(None, "train in fp16 mixed precision, which brings its GradScaler")]
    edits = [["# Before the loop:", f'scaler = torch.amp.GradScaler("{device}")']]
    for place in found.backwards:
        loss, arguments = _method_call(place, "backward") or ("loss", "")
        edits.append(
            [*_about(place, "scale the loss"), f"scaler.scale({loss}).backward({arguments})"]
        )
    for place in found.updates:
        optimizer, arguments = _method_call(place, "step") or ("optimizer", "")
        edits.append(
            [
                *_about(place, "step through the scaler"),
                *(["# It takes no closure: call that yourself first."] if arguments else []),
                f"# Call scaler.unscale_({optimizer}) before you clip or read its gradients.",
                f"scaler.step({optimizer})",
            ]
        )
    edits[-1].append("scaler.update()  # once in each iteration, after its last step")
    return edits


def _method_call(place: Place | None, method: str) -> tuple[str, str] | None:
    """The object and the arguments, if the line is just one call of that method."""
    try:
        call = ast.parse(place.text if place else "", mode="eval").body
    except SyntaxError:
        return None
    match call:
        case ast.Call(ast.Attribute(owner, name), args, keywords) if name == method:
            if not (text := ast.unparse(owner)).endswith("autograd"):
                return text, ", ".join(map(ast.unparse, [*args, *keywords]))
    return None


def _about(place: Place | None, change: str) -> list[str]:
    if place is None:
        return [f"# Through your framework's options: {change}"]
    return [f"# {place.file}, line {place.line}: {change}", f"#     {place.text}"]
