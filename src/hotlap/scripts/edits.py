"""A recipe as the few lines to change in the user's script."""

import ast
from collections.abc import Mapping

from hotlap.knobs.plain_code import code_parts
from hotlap.knobs.situation import Situation
from hotlap.pytorch.places import Place
from hotlap.recipe import Value, label
from hotlap.scripts.changes import changes_for
from hotlap.scripts.landmarks import Landmarks

_USE = "# Near the top. It applies the recipe to each model when that is first called:"


def use_lines(recipe: Mapping[str, Value], situation: Situation) -> list[str]:
    return ["import hotlap", f'hotlap.use("{label(recipe)}", mode="{situation.mode}")']


def script_edits(recipe: Mapping[str, Value], situation: Situation, found: Landmarks) -> str:
    changes, edits = changes_for(recipe, situation, found), []
    if changes is None:
        return "\n".join([_USE, *use_lines(recipe, situation), *_by_hand(recipe, situation), ""])
    if changes.process:
        imports = [f"import {name}" for name in changes.imports]
        edits.append(["# After the script's own settings:", *imports, *changes.process])
    if changes.options and found.framework:
        edits.append(_give(found.options, found.framework.name, changes.options))
    if changes.loader:
        edits.append(_give(found.loader, "the DataLoader", changes.loader))
    if changes.optimizer:
        whom = "each optimizer" if situation.optimizers > 1 else "the optimizer"
        edits.append(_give(found.optimizer, whom, changes.optimizer))
    if changes.after_optimizer:
        edits.append([*_about(found.optimizer, "after this statement"), *changes.after_optimizer])
    if changes.models:
        where = "before this statement" if found.start else "once the model is made"
        edits.append([*_about(found.start, where), *changes.models])
    for place in found.calls.values() if changes.around_calls else ():
        assert place
        statement = place.text if _parsed(place) else f"...  # the statement with: {place.text}"
        wrapped = [f"with {', '.join(changes.around_calls)}:", f"    {statement}"]
        edits.append([_about(place, "wrap the call, and take .float() of its output")[0], *wrapped])
    if changes.is_scaled:
        edits += _scaler_edits(situation.device, found)
    return "\n\n".join("\n".join(lines) for lines in edits) + "\n" if edits else ""


def _by_hand(recipe: Mapping[str, Value], situation: Situation) -> list[str]:
    """The advice of those knobs that can only describe how to do without hotlap."""
    parts = [(*each.process, *each.model) for each in code_parts(recipe, situation)]
    advice = [lines for lines in parts if lines and "by hand" in lines[0].lower()]
    return [line for lines in advice for line in ("", *lines)]


def _give(place: Place | None, whom: str, arguments: Mapping[str, str]) -> list[str]:
    listed = ", ".join(f"{key}={value}" for key, value in arguments.items())
    return _about(place, f"give {whom} {listed}")


def _scaler_edits(device: str, found: Landmarks) -> list[list[str]]:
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
    match _parsed(place):
        case [ast.Expr(ast.Call(ast.Attribute(owner, name), args, keywords))] if name == method:
            if not (text := ast.unparse(owner)).endswith("autograd"):
                return text, ", ".join(map(ast.unparse, [*args, *keywords]))
    return None


def _parsed(place: Place | None) -> list[ast.stmt]:
    """Empty if the line is only a part of a statement."""
    try:
        return [] if place is None or place.text.endswith(",") else ast.parse(place.text).body
    except SyntaxError:
        return []


def _about(place: Place | None, change: str) -> list[str]:
    if place is None:
        return [f"# {change[0].upper()}{change[1:]}"]
    return [f"# {place.file}, line {place.line}: {change}", f"#     {place.text}"]
