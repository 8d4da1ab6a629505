"""Timing a command from outside, from the start of Python to its exit."""

import compileall
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path
from statistics import median

import psutil
from recording import kept

JOBS = Path(__file__).resolve().parent / "jobs"
HOTLAP = [sys.executable, "-m", "hotlap"]
SECONDS_BETWEEN_LOOKS = 0.5
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class Failed(Exception):
    pass


def say(text):
    print(text, file=sys.stderr, flush=True)


def cold_caches(folder):
    """Downloaded models stay where they are."""
    usual = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    models = os.environ.get("HF_HOME", usual / "huggingface")
    caches = {"HF_HOME": models, "XDG_CACHE_HOME": folder, "TORCHINDUCTOR_CACHE_DIR": folder / "i"}
    return os.environ | {name: str(path) for name, path in caches.items()}


def cached_bytes(pid):
    """hotlap's cache is in files in memory, which count for no process's resident size."""
    links = (each for each in Path(f"/proc/{pid}/fd").glob("*") if each.is_symlink())
    files = (each.stat() for each in links if "memfd:hotlap" in str(each.readlink()))
    # One that is mapped is open twice.
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())


def watch_memory(pid, ended, sizes, caches):
    """What the process holds, with what its children (loaders, compilers) hold alone."""
    while not ended.wait(SECONDS_BETWEEN_LOOKS):
        with suppress(psutil.Error, OSError):
            root = psutil.Process(pid)
            children = sum(each.memory_full_info().uss for each in root.children(recursive=True))
            caches.append(cached_bytes(pid))
            sizes.append(root.memory_info().rss + children + caches[-1])


def measure(command, log, online=False, cold=False):
    """One run's seconds, peak resident bytes, and what it printed."""
    command, ended, sizes, caches = list(map(str, command)), threading.Event(), [], [0]
    environment = cold_caches(log.parent / "caches") if cold else dict(os.environ)
    environment |= {} if online else {"HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        began = time.monotonic()
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        threading.Thread(target=watch_memory, args=(process.pid, ended, sizes, caches)).start()
        try:
            _, status, usage = os.wait4(process.pid, 0)  # its peak misses nothing between looks
        except BaseException:
            process.terminate()
            raise
        finally:
            ended.set()
        seconds = time.monotonic() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise Failed(f"exit code {process.returncode}, see {log}")
    return {
        "command": command,
        "seconds": seconds,
        "peak_bytes": max([usage.ru_maxrss * _MAXRSS_BYTES, *sizes]),
        "cache_bytes": max(caches),
        "printed": log.read_text(errors="replace"),
    }


def kept_run(folder, name, command, **options):
    def afresh():
        say(f"{folder.name}: {name}")
        return measure(command, folder / f"{name}.log", **options)

    return kept(folder / f"{name}.json", afresh)


def in_turns(folder, variants, rounds):
    """Each variant's runs. Every round starts with another, so that none is always first."""
    names, runs = list(variants), {name: [] for name in variants}
    for done in range(rounds):
        first = done % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(kept_run(folder, f"round-{done + 1}-{name}", variants[name]))
    return runs


def speedup(slower, faster):
    """The median over rounds, with the range."""
    ratios = [a["seconds"] / b["seconds"] for a, b in zip(slower, faster, strict=True)]
    return median(ratios), min(ratios), max(ratios)


def printed_after(words, run):
    return re.search(rf"^{words} (.*)", run["printed"], re.MULTILINE)[1]


def _describe_hardware():
    import torch

    from hotlap.machine.environment import describe_environment

    found = describe_environment(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    gpu = "" if found.device == "cpu" else f"{found.device_name}; "
    return (
        f"{gpu}{found.cpu}, {found.cores} cores, {found.memory_bytes / 2**30:.0f} GiB; "
        f"Python {found.python}, torch {found.packages['torch']}, "
        f"transformers {metadata.version('transformers')}"
    )


def hardware():
    """Asked in another process: a job's peak memory starts from that of its parent."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(_describe_hardware).result()


def compile_hotlap():
    """As pip does when it installs a wheel. A checkout's source might be compiled at every run."""
    compileall.compile_dir(Path(util.find_spec("hotlap").origin).parent, quiet=1)


def positive(word):
    if int(word) < 1:
        raise ValueError(word)
    return int(word)
