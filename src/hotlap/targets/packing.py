"""Handing a workload to worker processes: as a spec to build, or as a copy of the caller's."""

import io
import multiprocessing
import pickle
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from hotlap.basics.defaults import TOLERANCE
from hotlap.errors import BadInput, HotlapError, one_line
from hotlap.machine.disk import full_scratch
from hotlap.machine.flags import TorchFlags, seed_everything
from hotlap.processes.main_definitions import send_by_value
from hotlap.pytorch.calls import get_call, is_compiled
from hotlap.targets.build import build_workload, with_options
from hotlap.targets.spec import TargetSpec
from hotlap.workload import Workload


@dataclass(frozen=True)
class PackedJob:
    spec: TargetSpec
    flags: TorchFlags
    file: Path | None = None
    tolerance: float = TOLERANCE
    # For a script: how its writes are kept from the user's files.
    containment: str = ""
    # How the caller's own loaders would start their workers, if it has chosen.
    start_method: str | None = None

    def open(self) -> Workload:
        """In a worker: the workload, under the caller's torch settings."""
        self.flags.install()
        if self.file is None:
            workload = build_workload(self.spec)
        else:
            multiprocessing.set_start_method(self.start_method, force=True)
            send_by_value()
            # This run wrote the file, in a folder that only this user can write to.
            workload = with_options(torch.load(self.file, weights_only=False), self.spec)
        seed_everything(self.spec.seed)
        return workload


def pack(spec: TargetSpec, workload: Workload | None, scratch: Path) -> PackedJob:
    if workload is None:
        return PackedJob(spec, TorchFlags.current())
    file = scratch / f"workload-{id(workload)}.pt"
    by_value = types.ModuleType("by_value")
    vars(by_value).update(vars(cloudpickle), Pickler=_Pickler)
    try:
        if isinstance(workload.optimizer, torch.optim.Optimizer) and any(
            isinstance(module, torch.jit.ScriptModule) for module in workload.model.modules()
        ):
            raise pickle.PicklingError("an optimizer instance can't follow a scripted module")
        torch.save(workload, file, pickle_module=by_value, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        if advice := full_scratch(scratch, str(error)):
            raise HotlapError(f"the workload can't be copied for the workers. {advice}") from None
        if isinstance(error, OSError):
            raise
        raise BadInput(
            f"the workload can't be copied to a worker process ({one_line(error)}). Build it in "
            "a function and pass 'file.py:function', so that each process makes its own."
        ) from None
    start_method = multiprocessing.get_start_method(allow_none=True)
    return PackedJob(spec, TorchFlags.current(), file, start_method=start_method)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle copies classes from `__main__` and notebooks; this adds what torch lacks."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            buffer = io.BytesIO()
            torch.jit.save(value, buffer)
            return _load_scripted, (buffer.getvalue(),)
        if isinstance(value, torch.nn.Module) and is_compiled(get_call(value)):
            raise pickle.PicklingError("a copy would lose the effect of module.compile()")
        if isinstance(value, torch.optim.Optimizer):
            # All of it, where torch keeps only the state; but not a scheduler's patch of `step`.
            return (
                object.__new__,
                (type(value),),
                {k: v for k, v in vars(value).items() if k != "step"},
            )
        if isinstance(value, torch.utils.data.DataLoader):
            # Without the running iterator that persistent workers leave in it.
            return object.__new__, (type(value),), {**vars(value), "_iterator": None}
        if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            return object.__new__, (type(value),), dict(vars(value))
        return super().reducer_override(value)


def _load_scripted(content: bytes) -> Any:
    return torch.jit.load(io.BytesIO(content))
