"""A recipe as changes to a script: what each is, and at which of its landmarks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from hotlap.knobs import registry
from hotlap.knobs.plain_code import code_parts
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.scripts.direct_calls import DIRECT_CALL
from hotlap.scripts.landmarks import Landmarks


@dataclass
class Changes:
    imports: list[str]
    process: list[str]
    models: list[str] = field(default_factory=list)
    after_optimizer: list[str] = field(default_factory=list)
    # Keyword arguments, as source text: of the script's own calls, and of its framework.
    loader: dict[str, str] = field(default_factory=dict)
    optimizer: dict[str, str] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)
    # Context managers for the models' calls, and whether the loss needs a GradScaler.
    around_calls: list[str] = field(default_factory=list)
    is_scaled: bool = False


def changes_for(
    recipe: Mapping[str, Value], situation: Situation, found: Landmarks
) -> Changes | None:
    """None if a setting has no plain form, or the script has no line to put it at."""
    if any(knob.needs_hotlap for knob in registry.switched_on(recipe)):
        return None
    parts, framework = code_parts(recipe, situation), found.framework
    changes = Changes(
        imports=sorted({name for part in parts for name in part.imports}),
        process=[line for part in parts for line in part.process],
    )
    # For each change that the script has no line for.
    options: list[dict[str, str]] = []
    loader = {key: str(value) for part in parts for key, value in part.loader.items()}
    if found.loader:
        changes.loader = loader
    elif loader:
        options.append(framework.loader_options(loader) if framework else {})
    for part in parts:
        if part.optimizer_arguments:
            key, _, value = part.optimizer_arguments.partition("=")
            if found.optimizer:
                changes.optimizer[key] = value
            elif framework:
                options.append(framework.optimizer_options(situation.optimizer, {key: value}))
            else:
                return None
        elif part.optimizer:
            if not (found.optimizer and (lines := _for_each_model(part.optimizer, found))):
                return None
            changes.after_optimizer += lines
        if part.model:
            if any(place and DIRECT_CALL.search(place.text) for place in found.calls.values()):
                return None  # such a call goes past hooks and `compile`
            if not (lines := _for_each_model(part.model, found)):
                return None
            changes.models += lines
        if part.around_forward and framework:
            is_fused = situation.is_fused or recipe.get("fused_optimizer") == "on"
            options.append(framework.amp_options(str(recipe["amp"]), situation.device, is_fused))
        elif part.around_forward:
            if not all(found.calls.values()) or (part.scaled and not any(found.updates)):
                return None
            changes.around_calls.append(part.around_forward)
            changes.is_scaled |= part.scaled
    changes.options = {key: value for each in options for key, value in each.items()}
    return changes if all(options) else None


def _for_each_model(lines: tuple[str, ...], found: Landmarks) -> list[str]:
    names = found.models or (list(found.calls) if all(found.calls.values()) else [])
    # In place, so that the keys of its checkpoints stay as they are.
    text = re.sub(r"model = torch.compile\(model(, )?", "model.compile(", "\n".join(lines))
    return [line for name in names for line in re.sub(r"\bmodel(?=\.)", name, text).split("\n")]
