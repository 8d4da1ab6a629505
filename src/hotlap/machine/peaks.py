"""The most that a device can do, measured briefly and cached."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import psutil
import torch
from torch import nn
from torch.nn import functional as F

from hotlap.basics.files import cache_folder, write_text
from hotlap.machine import devices, limits
from hotlap.machine.flags import seeded
from hotlap.results.profile import Peaks

_SECONDS_EACH = 0.3
_BUSY_PERCENT = 60


def machine_peaks(device: torch.device, dtype: torch.dtype) -> Peaks:
    path = cache_folder() / "peaks.json"
    threads = f"{torch.get_num_threads()} of {limits.usable_cores()}"
    precision = f"{dtype} {torch.backends.cuda.matmul.fp32_precision}"
    key = f"{devices.device_name(device)}, {threads}, {precision}, torch {torch.__version__}"
    try:
        known = msgspec.json.decode(path.read_bytes(), type=dict[str, Peaks])
    except (OSError, msgspec.MsgspecError):
        known = {}
    if key not in known:
        was_busy = psutil.cpu_percent(0.1) > _BUSY_PERCENT
        with torch.no_grad(), seeded(0):  # under `watch` this is the user's process
            known[key] = _measure(device, dtype)
        if was_busy:  # too low, and not to be remembered
            return known[key]
        with suppress(OSError):  # without a cache it is measured each time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, msgspec.json.encode(known).decode())
    return known[key]


def fastest(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    """The shortest of at least two runs, and as many more as fit in `seconds`."""
    best, end = float("inf"), time.perf_counter() + seconds
    for attempt in range(10_000):
        devices.synchronize(device)
        start = time.perf_counter()
        if attempt > 1 and start > end:
            break
        work()
        devices.synchronize(device)
        best = min(best, time.perf_counter() - start)
    return best


def call_seconds(device: torch.device, seconds: float) -> float:
    """What calling a tiny layer takes."""
    with seeded(0):
        small = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
    small, pixels = small.to(device).eval(), torch.ones(2, 4, 4, 4, device=device)
    return fastest(lambda: [small(pixels) for _ in range(20)], device, seconds) / (20 * len(small))


def _measure(device: torch.device, dtype: torch.dtype) -> Peaks:
    timed = partial(fastest, device=device, seconds=_SECONDS_EACH)

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, device=device, dtype=dtype)

    scale = 1 if device.type == "cpu" else 8
    side = 768 * scale
    matrix = ones(side, side)
    # Convolutions use other kernels, which on some processors come nearer to the limit.
    images = ones(4 * scale**2, 128, 32, 32).to(memory_format=torch.channels_last)
    kernel = ones(128, 128, 3, 3).to(memory_format=torch.channels_last)
    flops = max(
        2 * side**3 / timed(lambda: matrix @ matrix),
        2 * images.numel() * 128 * 9 / timed(lambda: F.conv2d(images, kernel, padding=1)),
    )
    source, target = (torch.ones(2**25, device=device) for _ in range(2))  # far beyond the caches
    bandwidth = 2 * source.nbytes / timed(lambda: target.copy_(source))
    call = call_seconds(device, _SECONDS_EACH)
    return Peaks(flops_per_second=flops, bytes_per_second=bandwidth, call_seconds=call)
