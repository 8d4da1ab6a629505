"""Devices: which exist, what they can do, and how they are synchronised and asked for memory."""

import itertools
import platform
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

from hotlap.errors import BadInput, unknown
from hotlap.machine import memory

_TYPES = ("cpu", "cuda", "mps", "xpu")
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def parse_device(name: str) -> torch.device:
    # torch raises for a leading zero, and keeps the index in one byte.
    if not re.fullmatch(rf"({'|'.join(_TYPES)})(:[1-9]?[0-9])?", name):
        raise unknown("device", name, (*_TYPES, "cuda:0"))
    return torch.device(name)


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def device_of(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def device_counts() -> dict[str, int]:
    accelerator = default_device()
    if accelerator.type == "cpu":
        return {"cpu": 1}
    return {"cpu": 1, accelerator.type: torch.accelerator.device_count()}


def why_absent(device: torch.device, counts: dict[str, int]) -> str | None:
    count = counts.get(device.type, 0)
    if (device.index or 0) < count:
        return None
    if count:
        devices = "device" if count == 1 else "devices"
        return f"there is no {device}: this machine has {count} {device.type} {devices}"
    return f"no {device.type.upper()} device is available"


def present_device(name: str | None) -> torch.device | None:
    """The device that a --device option names, if one is named."""
    device = parse_device(name) if name else None
    if device and (absent := why_absent(device, device_counts())):
        raise BadInput(f"--device {device}: {absent}")
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return cpu_name()
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_features() -> list[str]:
    if hasattr(torch.cpu, "get_capabilities"):
        return sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    return sorted((_cpuinfo("flags") or _cpuinfo("Features")).split())


def native_precisions(device: torch.device) -> frozenset[str]:
    """Which of bf16, fp16 and tf32 the hardware computes in, as opposed to emulating them."""
    if device.type == "cuda":
        ampere = torch.cuda.get_device_capability(device) >= (8, 0)
        return frozenset({"fp16", "bf16", "tf32"} if ampere else {"fp16"})
    if device.type != "cpu":
        return frozenset({"fp16", "bf16"})
    flags = set(cpu_features())
    needs = {"bf16": {"avx512_bf16", "amx_bf16", "bf16"}, "fp16": {"avx512_fp16", "amx_fp16"}}
    return frozenset(precision for precision, any_of in needs.items() if flags & any_of)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def rng_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return b"".join(state.numpy().tobytes() for state in states)


def reset_peak_memory(device: torch.device) -> None:
    memory.reset_peak_resident()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """On CUDA that of tensors, plus what engines hold; elsewhere of the process and its loaders."""
    if device.type == "cuda":
        with_graphs = torch.cuda.memory_allocated(device) + _kept_for_graphs(device)
        tensors = max(torch.cuda.max_memory_allocated(device), with_graphs)
        return tensors + ForeignMemory.total(device)
    return memory.peak_resident()


class ForeignMemory:
    """What an engine holds on a GPU outside PyTorch's allocator, for as long as this object lives.

    In a container the driver often has no figure for one process, so this goes by how far the
    whole device's free memory falls while the engine works. Suspended workers don't change that.
    """

    _live: ClassVar[weakref.WeakSet["ForeignMemory"]] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        self._device, self._bytes = device, 0
        if device.type == "cuda":
            self._index = _cuda_index(device)
            self._live.add(self)

    @classmethod
    def total(cls, device: torch.device) -> int:
        return sum(each._bytes for each in cls._live if each._index == _cuda_index(device))

    @contextmanager
    def counting(self) -> Iterator[None]:
        """For a block in which the engine may allocate. It asks the driver, so it is not free."""
        before = self._not_foreign()
        yield
        # Engines keep what they take, so a rise in free memory is another program's doing.
        self._bytes += max(before - self._not_foreign(), 0)

    def _not_foreign(self) -> int:
        if self._device.type != "cuda":
            return 0
        free, _ = torch.cuda.mem_get_info(self._index)
        return free + torch.cuda.memory_reserved(self._index)


def _cuda_index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def _kept_for_graphs(device: torch.device) -> int:
    """A CUDA graph's replay allocates nothing: it works in a private pool that counts as free."""
    if torch.cuda.get_allocator_backend() != "native":  # the others give no snapshot
        return 0
    index = _cuda_index(device)
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == index and any(segment["segment_pool_id"])
    )


def _cpuinfo(key: str) -> str:
    try:
        found = re.search(rf"^{key}\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        return ""
    return found[1].strip() if found else ""
