"""The call that stands in for a module's own: a converted form wherever that is right.

In a workload's trial hotlap owns the loop, and nothing changes under the model. In a script or a
real run anything may, so there the call is guarded.
"""

import threading
import time
from collections import Counter
from itertools import chain
from typing import Any

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.model_state import ModelState
from hotlap.engines.shelf import digest
from hotlap.engines.signature import WrongCall, outline
from hotlap.errors import HotlapError, Rejected, one_line
from hotlap.knobs.base import Role
from hotlap.knobs.execution.forms import Converter, Form, NotYet, largest_parts, size_of
from hotlap.knobs.execution.watched_call import mismatch, watched_call
from hotlap.pytorch.calls import UNTUNED, Forward, get_call, is_compiled_module, set_call
from hotlap.pytorch.tensors import tensors_in

_MOST_FORMS, _MOST_PARTS, _MOST_KINDS = 4, 32, 32
# Other arguments get a form of their own once they have come this often.
_REPEATS = 3
# After this many changes, a model is converted only when PyTorch has taken as long as that did.
_PROMPT_CHANGES = 2
# In place of PyTorch's output for a call, which must be made no more than once.
_NOT_MADE = object()


class StandIn:
    def __init__(
        self, knob: Converter, module: nn.Module, forward: Forward, root: nn.Module | None = None
    ) -> None:
        self._knob, self._module, self._forward = knob, module, forward
        self._context = context = knob.context
        self._root = module if root is None else root
        self._path = next(name for name, part in self._root.named_modules() if part is module)
        self._name = type(self._root).__name__
        self._trains = context.mode == "train"
        self._is_guarded = context.is_script or context.is_real
        self._expects_autocast = "amp" in context.recipe and knob.role is not Role.ENGINE
        self._forms: list[Form] = []
        self._state: ModelState | None = None
        self._digest, self._key = "", self._path
        self._is_retired = self._has_had_effect = self._is_doubted = False
        self._others: Counter[object] = Counter()
        self._changes = 0
        self._converting_seconds = self._comparing_seconds = self._waited = 0.0
        self._converting = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_retired:
            return self._forward(*args, **kwargs)
        # Conversion fixes the mode, so validation in a training loop runs the model itself.
        if getattr(self._module, "training", False) != self._trains:  # frozen TorchScript has none
            reason = "" if self._trains else "it is in training mode"
            return self._plainly(reason, args, kwargs)
        if self._is_guarded and (reason := self._why_not_now(args, kwargs)):
            return self._plainly(reason, args, kwargs)
        reason = ""
        for form in self._forms:
            try:
                tensors = form.inputs(args, kwargs)
            except WrongCall as error:
                reason = str(error)
                continue
            if self._state and (reason := self._state.weights.obstacle(form.plain_seconds)):
                return self._plainly(reason, args, kwargs)
            if self._has_other_weights():
                break
            return self._run(form, tensors, args, kwargs)
        with self._converting:
            return self._meet(reason, Call(args, kwargs))

    def _why_not_now(self, args: Any, kwargs: Any) -> str:
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            return "it is being traced"
        if torch.is_grad_enabled() and not self._trains:
            # Whoever calls `apply` for inference has said that the weights need no gradients.
            weights = self._module.parameters() if self._context.is_script else ()
            if any(t.requires_grad for t in chain(tensors_in((args, kwargs)), weights)):
                return "gradients are enabled (call it under torch.no_grad())"
        if torch._C._is_any_autocast_enabled() and not self._expects_autocast:
            return "it is called under autocast"
        if self._state is None or not self._state.holds():
            self._look_again()
        assert self._state
        return "it has hooks" if self._forms and self._state.has_hooks() else ""

    def _has_other_weights(self) -> bool:
        """Not asked of every call, since the answer may take reading them."""
        return bool(self._state and self._state.weights.change() and self._look_again())

    def _look_again(self) -> bool:
        """Returns whether the model is another than the one that was converted."""
        self._state, self._waited = ModelState(self._module, weights=not self._trains), 0.0
        self._is_doubted = True
        if not self._forms:
            return False
        # A form that trains holds the very tensors, so equal ones won't do.
        if not self._trains and self._state.digest() == self._digest:
            self._state.watch_all_weights()
            return False
        self._forms, self._changes = [], self._changes + 1
        self._others.clear()
        self._knob.note(
            f"converts {self._name} again, as its weights or attributes have changed. "
            "While they keep changing it runs in PyTorch"
        )
        return True

    def _plainly(self, reason: str, args: Any, kwargs: Any) -> Any:
        if reason:
            self._knob.note(f"leaves calls of {self._name} to PyTorch where {reason}")
        return self._forward(*args, **kwargs)

    def _unfit(self, reason: str, args: Any, kwargs: Any) -> Any:
        if self._is_guarded:
            self._knob.note(f"leaves calls of {self._name} to PyTorch that differ from the first")
        else:  # the file that is saved would refuse them
            fault = f"found that some calls differ from the first, and ran eager: {reason}"
            self._knob.note(fault, is_fault=True)
        return self._forward(*args, **kwargs)

    def _run(self, form: Form, tensors: Any, args: Any, kwargs: Any, made: Any = _NOT_MADE) -> Any:
        preparations, began = form.preparations, time.perf_counter()
        try:
            output = form.run(tensors, args, kwargs)
        except NotYet:
            self._context.is_preparing = True
            return self._forward(*args, **kwargs) if made is _NOT_MADE else made
        except WrongCall as error:
            return self._unfit(str(error), args, kwargs) if made is _NOT_MADE else made
        except Exception as error:
            return self._failed(form, error, args, kwargs, made)
        seconds = time.perf_counter() - began
        if is_new := form.preparations != preparations:
            self._knob.preparations += 1
            self._converting_seconds, seconds = max(self._converting_seconds, seconds), 0.0
        if self._is_guarded and not self._trains:
            outputs = [output] if type(output) is torch.Tensor else list(tensors_in(output))
            if form.checks.is_due(tensors, outputs, seconds) or is_new or self._is_doubted:
                output = self._compared(form, tensors, output, Call(args, kwargs), made)
        form.has_run = self._knob.has_run = True
        return output

    def _compared(self, form: Form, tensors: Any, output: Any, call: Call, made: Any) -> Any:
        began = time.perf_counter()
        self._knob.preparations += 1  # so that a trial times this step apart
        expected = self._forward(*call.args, **call.kwargs) if made is _NOT_MADE else made
        if made is _NOT_MADE and self._look_again():  # at every byte of the weights
            return expected
        self._is_doubted = False
        if problem := mismatch(output, expected, self._knob):
            sizes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
            self._retire(Rejected(f"on inputs of size {sizes} {problem}"))
            return expected
        seconds = (
            time.perf_counter() - began + (0 if made is _NOT_MADE else self._comparing_seconds)
        )
        form.checks.passed(tensors, list(tensors_in(output)), seconds)
        return output

    def _failed(self, form: Form, error: Exception, args: Any, kwargs: Any, made: Any) -> Any:
        if self._is_guarded and made is _NOT_MADE:
            made = self._forward(*args, **kwargs)  # which raises if the input is at fault
        if form.has_run or isinstance(error, Rejected):
            self._retire(error)
            return made
        return self._refuse(error, Call(args, kwargs), made)

    def _retire(self, error: Exception) -> None:
        name = ".".join(filter(None, [self._name, self._path]))
        # A fault too, in case the script catches the error.
        self._knob.note(f"hands {name} back to PyTorch: {_reason(error)}", is_fault=True)
        if not self._context.is_real:
            raise error
        self._is_retired, self._forms, self._state = True, [], None

    def _meet(self, reason: str, call: Call) -> Any:
        """A call that no form takes."""
        args, kwargs, began = *call, time.perf_counter()
        if self._forms and not self._deserves_form(call):
            return self._unfit(reason, args, kwargs)
        self._has_other_weights()
        is_changing = not self._forms and self._changes > _PROMPT_CHANGES
        if is_changing and self._waited < self._converting_seconds:
            output = self._forward(*args, **kwargs)
            self._waited += time.perf_counter() - began
            return output
        if self._state is None:
            return self._convert(call, call, _NOT_MADE)
        if objection := self._objection(call):
            return self._leave_to_parts(objection, call, _NOT_MADE)
        self._state.watch_all_weights()
        self._digest = self._state.digest()
        self._key = digest([self._digest, self._path, outline(call)])
        if refusal := self._knob.refused.get(self._key):
            return self._leave_to_parts(refusal, call, _NOT_MADE)
        if not self._trains and (form := self._knob.kept.get(self._key)):
            form.follow(self._module)
            self._forms, self._is_doubted = [*self._forms, form], not form.has_run
            return self._run(form, form.inputs(args, kwargs), args, kwargs)
        began = time.perf_counter()
        given, made, effect = watched_call(self._forward, call, self._state, self._trains)
        self._comparing_seconds = time.perf_counter() - began
        effect = effect or self._state.weights.obstacle(self._comparing_seconds)
        # Its next calls will run otherwise, so a trial has not seen it yet.
        self._context.is_preparing |= bool(effect) or self._trains
        if not effect:
            return self._convert(call, given, made)
        if self._has_had_effect:
            return self._leave_to_parts(effect, call, made)
        self._has_had_effect = True  # it may only have filled a cache
        return made

    def _convert(self, call: Call, given: Call, made: Any) -> Any:
        began = time.perf_counter()
        try:
            output = None if made is _NOT_MADE else made
            form = self._knob.convert(self._module, given, output, self._key)
        except HotlapError as error:
            return self._refuse(error, call, made)
        form.path, form.parameters = self._path, size_of(self._module)
        form.plain_seconds = self._comparing_seconds
        tensors = form.inputs(*call)
        self._forms.append(form)
        self._knob.add(self._key, form)
        self._knob.preparations += 1
        self._converting_seconds = time.perf_counter() - began
        return made if self._trains and self._state else self._run(form, tensors, *call, made)

    def _deserves_form(self, call: Call) -> bool:
        if not self._is_guarded or len(self._forms) == _MOST_FORMS or self._objection(call):
            return False
        kind = outline(call)
        if len(self._others) > _MOST_KINDS:  # an argument that counts, say
            self._others.clear()
        self._others[kind] += 1
        return self._others[kind] == _REPEATS

    def _objection(self, call: Call) -> str:
        if self._context.is_script and any(map(_is_compiled, self._module.modules())):
            return "the script has compiled it"
        try:
            outline(call)
        except WrongCall as error:
            return str(error)
        assert self._state
        if not self._state.is_watchable:
            return "it holds tensors of a special kind, such as sparse or sharded ones"
        return "it has hooks" if self._state.has_hooks() else ""

    def _refuse(self, error: Exception, call: Call, made: Any) -> Any:
        """Converting failed. A workload that has nothing else to convert ends with the error."""
        self._forms = [form for form in self._forms if form.has_run]
        if not (self._path or self._context.is_script or self._knob.has_run or self._parts()):
            raise error
        self._knob.refused[self._key] = _reason(error)
        self._context.is_preparing = True
        return self._leave_to_parts(_reason(error), call, made)

    def _parts(self) -> list[nn.Module]:
        if _is_compiled(self._module):
            return []
        taken = sum(hasattr(get_call(part), UNTUNED) for part in self._root.modules())
        return largest_parts(self._module, self._root)[: max(0, _MOST_PARTS - taken)]

    def _leave_to_parts(self, reason: str, call: Call, made: Any) -> Any:
        """Each part is converted at its own first call, or else its parts are."""
        if self._forms:  # which still take their own calls
            self._knob.note(f"leaves some calls of {self._name} to PyTorch: {reason}")
        else:
            parts, self._is_retired, self._state = self._parts(), True, None
            if not self._path:
                whole = " as a whole" if parts else ""
                self._knob.note(f"can't convert {self._name}{whole}: {reason}")
            for part in parts:
                if not hasattr(own := get_call(part), UNTUNED):
                    set_call(part, stand_in := StandIn(self._knob, part, own, self._root))
                    setattr(stand_in, UNTUNED, own)
        return self._forward(*call.args, **call.kwargs) if made is _NOT_MADE else made


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or is_compiled_module(module)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, HotlapError) else one_line(error)
