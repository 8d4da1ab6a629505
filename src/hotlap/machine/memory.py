"""This process's host memory: its peak, and glibc's allocator."""

import ctypes
import gc
import platform
import random
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
# From the smallest that Python takes from the C library, to below the size that glibc maps apart.
_SHUFFLED_BITS, _MOST_SHUFFLED_BLOCKS = (9, 16), 300


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> bool:
    """Stop glibc from handing big blocks back to the kernel. Returns whether it agreed."""
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, 2**31 - 1))


def reset_peak_resident() -> None:
    gc.collect()
    if has_glibc():
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_resident() -> int:
    """Peak resident bytes since the reset, plus what child processes (loaders) hold alone."""
    process = psutil.Process()
    try:
        found = re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    except OSError:
        found = None
    info = process.memory_info()
    peak = int(found[1]) * 1024 if found else getattr(info, "peak_wset", info.rss)
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            peak += child.memory_full_info().uss
    return peak


def kernel_costs() -> tuple[int, float]:
    """This process's page faults and seconds in the kernel so far; zeros on Windows."""
    if sys.platform == "win32":
        return 0, 0.0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt, usage.ru_stime


def is_out_of_memory(error: BaseException) -> bool:
    signs = r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc|failed to alloc"
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or re.search(signs, str(error), re.IGNORECASE) is not None
    )


def shuffle_heap() -> list[bytearray]:
    """Leave holes of random sizes in the heap, between blocks that the caller must keep.

    How often a step gives memory back and faults it in again depends on where small blocks happen
    to lie. Forks of one process would repeat that chance, and pass it off as a recipe's effect.
    """
    chance = random.Random()
    count = chance.randrange(_MOST_SHUFFLED_BLOCKS)
    blocks = [bytearray(int(2 ** chance.uniform(*_SHUFFLED_BITS))) for _ in range(count)]
    chance.shuffle(blocks)
    return blocks[: chance.randint(count // 2, count)]
