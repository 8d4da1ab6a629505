"""PyTorch's process-wide settings, as a value that can be carried to another process."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

# Each field's backend and operator. One that is "none" inherits, so the general ones come first.
_PRECISIONS = {
    "general_precision": ("generic", "all"),
    "cuda_precision": ("cuda", "all"),
    "matmul_precision": ("cuda", "matmul"),
    "conv_precision": ("cuda", "conv"),
    "rnn_precision": ("cuda", "rnn"),
    "cpu_matmul_precision": ("mkldnn", "matmul"),
}
# The public attribute `cudnn.rnn` shares its name with a module, which can take its place.
_get_precision = torch._C._get_fp32_precision_getter
_set_precision = torch._C._set_fp32_precision_setter


class TorchFlags(NamedTuple):
    threads: int
    general_precision: str
    cuda_precision: str
    matmul_precision: str
    conv_precision: str
    rnn_precision: str
    cpu_matmul_precision: str
    cudnn_benchmark: bool
    cudnn_deterministic: bool
    deterministic: tuple[bool, bool]
    default_dtype: torch.dtype

    @classmethod
    def current(cls) -> "TorchFlags":
        return cls(
            threads=torch.get_num_threads(),
            **{name: _get_precision(*key) for name, key in _PRECISIONS.items()},
            cudnn_benchmark=torch.backends.cudnn.benchmark,
            cudnn_deterministic=torch.backends.cudnn.deterministic,
            deterministic=(
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            default_dtype=torch.get_default_dtype(),
        )

    def install(self) -> None:
        """Set those that differ; setting even an equal value has side effects for some."""
        now = self.current()
        if self.threads != now.threads:
            torch.set_num_threads(self.threads)
        self._install_precisions(now)
        if self.cudnn_benchmark != now.cudnn_benchmark:
            torch.backends.cudnn.benchmark = self.cudnn_benchmark
        if self.cudnn_deterministic != now.cudnn_deterministic:
            torch.backends.cudnn.deterministic = self.cudnn_deterministic
        if self.deterministic != now.deterministic:
            enabled, warn_only = self.deterministic
            torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        if self.default_dtype != now.default_dtype:
            torch.set_default_dtype(self.default_dtype)

    def _install_precisions(self, now: "TorchFlags") -> None:
        # Set both spellings: PyTorch refuses to read the older one where they disagree.
        if self._matmul_level() != now._matmul_level():
            torch.set_float32_matmul_precision(self._matmul_level())
        if self.conv_precision != now.conv_precision:
            torch.backends.cudnn.allow_tf32 = self.conv_precision == "tf32"
        for name, key in _PRECISIONS.items():
            # Inheriting is tried first, so that a later general setting still reaches it.
            for value in ("none", getattr(self, name)):
                if _get_precision(*key) != getattr(self, name):
                    _set_precision(*key, value)

    def _matmul_level(self) -> str:
        if self.matmul_precision != "tf32":
            return "highest"
        return "medium" if self.cpu_matmul_precision == "bf16" else "high"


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
