"""The description of hardware and software that goes into every result."""

import importlib.metadata
import platform
from contextlib import suppress

import psutil
import torch

from hotlap.machine import devices, limits
from hotlap.results.schema import Environment
from hotlap.version import __version__

# `tensorrt` only requires one of the others, which may be installed without it.
_TENSORRT = ("tensorrt", "tensorrt-cu11", "tensorrt-cu12", "tensorrt-cu13")
_ENGINES = ("onnxruntime", "onnxruntime-gpu", "openvino", *_TENSORRT)
_PACKAGES = ("torchvision", "triton", "onnx", "onnxscript", *_ENGINES)


def package_versions() -> dict[str, str]:
    """Of the installed packages that export, compile or run a model."""
    packages = {"torch": str(torch.__version__)}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return packages


def describe_environment(device: torch.device) -> Environment:
    return Environment(
        hotlap=__version__,
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cpu=devices.cpu_name(),
        cores=limits.usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
        device=str(device),
        device_name=devices.device_name(device),
        threads=torch.get_num_threads(),
        packages=package_versions(),
    )
