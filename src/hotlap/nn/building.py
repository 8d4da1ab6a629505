"""Building a C kernel with the system's compiler, once for each kind of CPU."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from hotlap.basics.files import cache_folder
from hotlap.basics.temporary import TemporaryFolder

_SOURCE = Path(__file__).with_name("kernel.c")
_HEADER = Path(__file__).with_name("openmp.h")
_FLAGS = ("-O3", "-shared", "-fPIC", "-fopenmp-simd", "-fno-trapping-math")
# Named, not -march=native, so that the flags say which CPUs can share a cached library.
_INSTRUCTIONS = {
    "AVX2": ("-mavx2", "-mfma"),
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma"),
}


def load_library(
    source: Path = _SOURCE, name: str = "fastswish", flags: tuple[str, ...] = ()
) -> ctypes.CDLL:
    """It runs on torch's own threads. Raises OSError with the reason if it can't be built."""
    library = _cached_or_built(source, name, flags)
    library.use_openmp.argtypes, library.use_openmp.restype = [ctypes.c_void_p] * 3, None
    with suppress(OSError, AttributeError):  # a torch without OpenMP: one thread
        runtime = ctypes.CDLL(torch._C.__file__)  # look-ups also search what it links to
        library.use_openmp(
            runtime.GOMP_parallel, runtime.omp_get_thread_num, runtime.omp_get_num_threads
        )
    return library


def _cached_or_built(source: Path, name: str, flags: tuple[str, ...]) -> ctypes.CDLL:
    flags = (*_FLAGS, *_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ()), *flags)
    text = source.read_bytes() + _HEADER.read_bytes()
    identity = (text, flags, platform.system(), platform.machine())
    name = f"{name}-{_digest(repr(identity).encode())}"
    with suppress(OSError, RuntimeError):  # RuntimeError: there is no home folder
        for cached in cache_folder().glob(f"kernels/{name}-*.so"):
            # Loading a truncated library would kill the process, so its name has its checksum.
            if cached.stem == f"{name}-{_digest(cached.read_bytes())}":
                return ctypes.CDLL(str(cached))
    with TemporaryFolder() as scratch:
        built = Path(scratch, "kernel.so")
        _compile(source, flags, built)
        try:
            return ctypes.CDLL(str(_keep(built.read_bytes(), name)))
        except (OSError, RuntimeError):  # a read-only cache costs a build in each process
            return ctypes.CDLL(str(built))


def _compile(source: Path, flags: tuple[str, ...], output: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", ""))
    compiler = compiler or [name for name in ("cc", "gcc", "clang") if shutil.which(name)][:1]
    if not compiler:
        raise OSError("no C compiler was found")
    command = [*compiler, *flags, str(source), "-o", str(output)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise OSError(f"{compiler[0]} failed: {done.stderr.strip()[:300]}")


def _keep(library: bytes, name: str) -> Path:
    folder = cache_folder() / "kernels"
    folder.mkdir(parents=True, exist_ok=True)
    # Not files.replacing: threads, and containers that share a cache, can have the same pid.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as private:
        partial = Path(private, name)
        partial.write_bytes(library)
        return partial.replace(folder / f"{name}-{_digest(library)}.so")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
