"""What TorchScript and the engines share: each model is converted at its first call."""

import weakref
from typing import Any

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.signature import Signature
from hotlap.errors import HotlapError, Unavailable, first_few
from hotlap.knobs import registry
from hotlap.knobs.base import NEVER_CALLED, NO_EFFECT, Context, Knob, Role
from hotlap.knobs.execution.forms import Form
from hotlap.knobs.execution.stand_in import StandIn
from hotlap.pytorch.calls import Forward


class Converted(Knob):
    order = 60
    role = Role.BACKEND
    needs_hotlap = True

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self.is_approximate = "approximate" in registry.risks(context.recipe, {}, context.mode)
        self.has_run, self.preparations = False, 0
        # Why some calls ran in PyTorch, and whether that leaves a trial with nothing to show.
        self._notes: dict[str, bool] = {}
        self._forms: weakref.WeakValueDictionary[str, Form] = weakref.WeakValueDictionary()
        # A trial may run a script again and again. A real run must be able to free its models.
        self.kept: dict[str, Form] = {}
        self.refused: dict[str, str] = {}

    def convert(self, model: nn.Module, call: Call, output: Any, key: str) -> Form:
        """`output` is that of `call`, if it was made. `key` is the same in each process."""
        raise NotImplementedError

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        return StandIn(self, model, forward)

    def add(self, key: str, form: Form) -> None:
        self._forms[key] = form
        if not self.context.is_real:
            self.kept[key] = form

    def note(self, message: str, is_fault: bool = False) -> None:
        if self.context.is_real:
            self.say(message)
        self._notes[message] = is_fault

    @property
    def forms(self) -> list[Form]:
        """Those that have run, the largest first."""
        found = (form for form in self._forms.values() if form.has_run)
        return sorted(found, key=lambda form: -form.parameters)

    @property
    def whole(self) -> Form:
        """The one that can be saved as a file."""
        if whole := next((form for form in self.forms if not form.path), None):
            return whole
        raise HotlapError(f"{self.name} {next(iter(self._notes), 'was never called')}")

    @property
    def signature(self) -> Signature | None:
        return self.whole.signature

    @property
    def converted(self) -> torch.jit.ScriptModule | None:
        return self.whole.scripted

    def compilations(self) -> int:
        return self.preparations

    def read_back(self) -> str:
        notes = list(self._notes)
        faults = [note for note in notes if self._notes[note]]
        if faults and not self.context.is_real:  # which has said so already
            raise HotlapError(f"{self.name} {faults[0]}")
        if not self.has_run:
            if notes and not self.context.is_real:
                error = Unavailable if self.context.is_script else HotlapError
                raise error(f"{self.name} {'; it '.join(notes[:2])}")
            if self.context.is_preparing and not notes:
                return f"{NO_EFFECT}the job ended before it had seen enough calls"
            return f"{NO_EFFECT}it {notes[0]}" if notes else NEVER_CALLED
        described = [form.described() for form in self.forms[:1]] or ["converted"]
        if parts := [form.path for form in self.forms if form.path]:
            described.append(f"runs {first_few(list(dict.fromkeys(parts)))}")
        return "; ".join([*described, *notes[:3]])
