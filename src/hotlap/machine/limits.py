"""How many cores and how much memory this process may really use, in a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """The smallest of the machine's cores, the affinity mask and any cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [float(cores or 1)]
    for group in _cgroups("cpu", root):
        fields = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(fields) == 2 and fields[0].isdigit():
            quotas.append(int(fields[0]) / int(fields[1]))
    return max(1, math.floor(min(quotas)))


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be allocated without swapping or passing a cgroup's limit."""
    host = psutil.virtual_memory()
    free = [host.available]
    for group in _cgroups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if not limit or not limit[0].isdigit() or int(limit[0]) >= host.total:
            continue
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes") or ["0"]
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        reclaimable = int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
        free.append(int(limit[0]) - int(used[0]) + reclaimable)
    return max(0, min(free))


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, for cgroup versions 1 and 2."""
    for line in _words(root / "proc/self/cgroup"):
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = Path(path.lstrip("/"))
        yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
