"""A recipe as plain PyTorch, for use without hotlap."""

from collections.abc import Mapping

from hotlap.knobs import registry
from hotlap.knobs.base import Code
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value


def code_parts(recipe: Mapping[str, Value], situation: Situation) -> list[Code]:
    recipe, situation = registry.completed(recipe), registry.under(recipe, situation)
    idle = [*registry.inert(recipe), *registry.delegated(recipe)]
    # Backends go last: they convert the model as the other knobs left it.
    knobs = sorted(registry.all_knobs().values(), key=lambda knob: knob.role.is_backend)
    return [
        knob.code(recipe[knob.name], situation)
        for knob in knobs
        if knob.name in recipe
        and (knob.needs_for(recipe[knob.name]) or knob.name not in idle)
        and knob.acts(recipe[knob.name])
    ]


def plain_code(recipe: Mapping[str, Value], situation: Situation) -> str:
    """A script in terms of the user's `model`, `loader`, `optimizer` and `loss_fn`."""
    parts, situation = code_parts(recipe, situation), registry.under(recipe, situation)
    if not parts:
        return ""
    setup = [line for part in parts for line in part.process]
    if loader := {key: value for part in parts for key, value in part.loader.items()}:
        arguments: dict[str, object] = {"batch_size": situation.batch_size}
        arguments |= {"shuffle": True} if situation.mode == "train" else {}
        listed = ", ".join(f"{key}={value}" for key, value in (arguments | loader).items())
        setup.append(f"loader = torch.utils.data.DataLoader(loader.dataset, {listed})")
    if situation.mode == "infer":
        setup.append("model.eval()")
    setup += [line for part in parts for line in part.model]
    setup += [line for part in parts for line in part.optimizer]
    imports = sorted({"torch", *(name for part in parts for name in part.imports)})
    sections = [[f"import {name}" for name in imports], setup, _loop(parts, situation)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _loop(parts: list[Code], situation: Situation) -> list[str]:
    body = [line for part in parts for line in part.inputs]
    around = [part.around_forward for part in parts if part.around_forward]
    if situation.device != "cpu":
        body.append(f'inputs, target = (t.to("{situation.device}") for t in (inputs, target))')
    before = []
    if situation.mode == "infer":
        body += [f"with {', '.join(['torch.inference_mode()', *around])}:"]
        body += ["    output = model(inputs)"]
    else:
        forward = ["output = model(inputs)"]
        if around:
            forward = [f"with {', '.join(around)}:", f"    {forward[0]}", "output = output.float()"]
        body += ["optimizer.zero_grad()", *forward, "loss = loss_fn(output, target)"]
        if any(part.scaled for part in parts):
            before = [f'scaler = torch.amp.GradScaler("{situation.device}")']
            body += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
        else:
            body += ["loss.backward()", "optimizer.step()"]
    return [*before, "for inputs, target in loader:", *(f"    {line}" for line in body)]
