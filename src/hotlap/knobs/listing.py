"""What `hotlap knobs` shows."""

from dataclasses import replace

import torch

from hotlap.knobs import registry
from hotlap.knobs.base import Knob
from hotlap.knobs.situation import Situation
from hotlap.recipe import MODES, Mode
from hotlap.results.knobs import KnobListing


def list_knobs(device: torch.device) -> list[KnobListing]:
    machine = replace(Situation.of_machine("train", device), workers=1)
    return [_listing(knob, machine) for _, knob in sorted(registry.all_knobs().items())]


def _listing(knob: type[Knob], machine: Situation) -> KnobListing:
    mode: Mode = "train" if "train" in knob.modes else "infer"
    values = [value for value in knob.choices or (1,) if not knob.is_off(value)]
    reasons = {value: knob.unavailable(value, replace(machine, mode=mode)) for value in values}
    return KnobListing(
        name=knob.name,
        summary=knob.summary,
        values=list(knob.choices) or [f"{knob.minimum} or more"],
        modes=[each for each in MODES if each in knob.modes],
        risk=knob.risk(values[0], mode),
        available=not all(reasons.values()),
        unavailable={str(value): reason for value, reason in reasons.items() if reason},
    )
