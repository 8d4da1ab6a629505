"""PyTorch's process-wide settings, as a value that can be carried to another process."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch


class TorchFlags(NamedTuple):
    threads: int
    matmul_precision: str
    conv_precision: str
    cudnn_benchmark: bool
    cudnn_deterministic: bool
    deterministic: tuple[bool, bool]
    default_dtype: torch.dtype

    @classmethod
    def current(cls) -> "TorchFlags":
        return cls(
            torch.get_num_threads(),
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.deterministic,
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            torch.get_default_dtype(),
        )

    def install(self) -> None:
        """Set those that differ; setting even an equal value has side effects for some."""
        now = self.current()
        if self.threads != now.threads:
            torch.set_num_threads(self.threads)
        if self.matmul_precision != now.matmul_precision:
            # Set both spellings: PyTorch refuses to read the older one where they disagree.
            torch.backends.cuda.matmul.allow_tf32 = self.matmul_precision == "tf32"
            torch.backends.cuda.matmul.fp32_precision = self.matmul_precision
        if self.conv_precision != now.conv_precision:
            torch.backends.cudnn.allow_tf32 = self.conv_precision == "tf32"
        if self.cudnn_benchmark != now.cudnn_benchmark:
            torch.backends.cudnn.benchmark = self.cudnn_benchmark
        if self.cudnn_deterministic != now.cudnn_deterministic:
            torch.backends.cudnn.deterministic = self.cudnn_deterministic
        if self.deterministic != now.deterministic:
            enabled, warn_only = self.deterministic
            torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        if self.default_dtype != now.default_dtype:
            torch.set_default_dtype(self.default_dtype)


@contextmanager
def flags_kept() -> Iterator[None]:
    before = TorchFlags.current()
    try:
        yield
    finally:
        before.install()


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every generator for the block, and give each its state back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            seed_everything(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
