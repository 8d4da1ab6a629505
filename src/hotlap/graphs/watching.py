"""Watching one ordinary call, for what a graph would leave out of it.

A replay launches the same kernels on the same memory, and runs no Python at all.
"""

import inspect
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hotlap.graphs.blame import WAITS, blaming, is_tool, is_wrapper
from hotlap.machine import cuda_graphs
from hotlap.pytorch.tensors import tensors_in

_READS_VALUES = "reads a tensor's values into Python"
_RUNS_IN_BACKWARD = "adds a hook that runs Python in the backward pass"
_DEEDS_OF_FUNCTIONS = {
    "Tensor.register_hook": _RUNS_IN_BACKWARD,
    "BackwardHook.__init__": _RUNS_IN_BACKWARD,
    "DistributedDataParallel.forward": "runs on several GPUs",
    "DataParallel.forward": "runs on several GPUs",
    **dict.fromkeys(("synchronize", "Stream.synchronize", "Event.synchronize"), WAITS),
}
_DEEDS_OF_BUILTINS = {
    "print": "prints",
    "urandom": "seeds a new random generator",
    "TextIOWrapper.write": "writes to a file",
    "Tensor.tolist": _READS_VALUES,
    "Tensor.numpy": _READS_VALUES,
    "Tensor.retain_grad": "keeps a gradient that only the backward pass has",
}
# The parts of PyTorch that read the settings of modules and optimizers.
_READING_SETTINGS = ("torch.nn.", "torch.optim.", "torch.ao.", "torch.amp.")
# Batch norm writes these without saying so.
_RUNNING_STATISTICS = ("running_mean", "running_var")

# Unlike `data_ptr`, it doesn't count as writing to a weight that is being watched.
storage_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def address(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor."""
    return storage_address(tensor) if tensor.layout == torch.strided else 0


class Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.blockers: list[str] = []
        # The functions that ran, each with its globals.
        self.code: dict[CodeType, dict[str, Any]] = {}
        # By address, of the tensors that were there before: a complaint at the line that first
        # used each, and which of them were changed.
        self.borrowed: dict[int, str] = {}
        self.written: set[int] = set()
        self._device, self._made = device, {0}
        self._recomputes: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        generator = cuda_graphs.generator(self._device)
        random_state = generator.get_state()
        with (
            torch.compiler.set_stance("force_eager"),
            torch.autograd.set_multithreading_enabled(False),
            cuda_graphs.as_if_capturing(),
            self,
            self.watching_python(),
        ):
            yield
        # Checkpointing winds the generator back to draw the same again, which a replay can't do.
        if self._recomputes and not torch.equal(random_state, generator.get_state()):
            self.blockers.append(self._recomputes)

    @contextmanager
    def watching_python(self) -> Iterator[None]:
        """Only which code runs and what it does, and not its operators."""
        numpy_state = pickle.dumps(np.random.get_state())
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
        if numpy_state != pickle.dumps(np.random.get_state()):
            self.blockers.append("the step draws random numbers from NumPy")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        try:
            self._note(func, args, kwargs, result)
        except Exception:  # the call is a real one, and must go on
            self._block("runs an operator, or uses a kind of tensor, that hotlap can't follow")
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        given, made = list(tensors_in((args, kwargs))), list(tensors_in(result))
        if deed := self._deed(func, given, made, kwargs):
            self._block(deed)
        if func is not torch.ops.aten.lift_fresh.default:  # which is how torch.tensor() arrives
            for found in set(map(address, given)) - self._made - self.borrowed.keys():
                self.borrowed[found] = _here("uses a tensor whose owner hotlap can't find")
        for position, formal in enumerate(func._schema.arguments):
            if formal.is_write or formal.name in _RUNNING_STATISTICS:
                actual = args[position] if position < len(args) else kwargs.get(formal.name)
                self.written.update(map(address, tensors_in(actual)))
        self._made.update(each for each in map(address, made) if each not in self.borrowed)

    def _deed(
        self, func: Any, given: list[torch.Tensor], made: list[torch.Tensor], kwargs: Any
    ) -> str | None:
        on_device = [tensor.device.type == self._device.type for tensor in (*given, *made)]
        if not any(on_device):
            is_random = torch.Tag.nondeterministic_seeded in func.tags
            return "draws random numbers on the CPU" if is_random else None
        if torch.Tag.data_dependent_output in func.tags:
            return _READS_VALUES
        if torch.Tag.dynamic_output_shape in func.tags and not kwargs.get("output_size"):
            by_mask = any(index.dtype == torch.bool for index in given[1:])
            if by_mask or func is not torch.ops.aten.index.Tensor:
                return "makes a tensor whose shape depends on the data"
        if func.__name__.startswith(("_to_copy", "copy_")) and not all(on_device):
            return "copies between the CPU and the GPU"
        return None

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        module = frame.f_globals.get("__name__")
        if event == "call":
            name = frame.f_code.co_qualname
            if not (is_tool(module) or is_wrapper(module)) or str(module).startswith(
                _READING_SETTINGS
            ):
                self.code[frame.f_code] = frame.f_globals
            if name in _DEEDS_OF_FUNCTIONS and is_tool(module):
                self._block(_DEEDS_OF_FUNCTIONS[name])
            elif (module, name) == ("torch.utils.checkpoint", "checkpoint"):
                self._recomputes = _here("recomputes activations, in a model that has dropout")
            elif name == "Function.apply":  # its backward may run only after this call
                backward = inspect.unwrap(frame.f_locals["cls"].backward)
                if inspect.isfunction(backward):
                    self.code[backward.__code__] = backward.__globals__
        elif event == "c_call":
            name = callee.__qualname__.replace("TensorBase.", "Tensor.")
            name = name.replace("Parameter.", "Tensor.")
            if name in _DEEDS_OF_BUILTINS and module != "warnings":
                self._block(_DEEDS_OF_BUILTINS[name])
            elif isinstance(callee.__self__, random.Random):
                self._block("draws random numbers in Python")
            elif callee.__module__ == "time" and not (is_tool(module) or is_wrapper(module)):
                self._block("reads the clock, or sleeps")

    def _block(self, deed: str) -> None:
        if (blocker := _here(deed)) not in self.blockers:
            self.blockers.append(blocker)


def _here(deed: str) -> str:
    return blaming(traceback.walk_stack(sys._getframe()), deed)
