"""A data set's own random generators, which PyTorch doesn't seed in its workers."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SEEDS = 2**62


def is_generator(found: object) -> bool:
    return isinstance(found, _KINDS)


def is_private(generator: Any) -> bool:
    """Whether it is none of the global ones, and has a state."""
    seeded_by_torch = (random.random.__self__, np.random.mtrand._rand, torch.default_generator)  # type: ignore[attr-defined]
    return generator not in seeded_by_torch and not isinstance(generator, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator)


def draw_seed(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return int(torch.randint(_SEEDS, (), generator=generator, device=generator.device))
    if isinstance(generator, random.Random):
        return generator.randrange(_SEEDS)
    return int.from_bytes(generator.bytes(8), "little")


def reseed(generator: Any, entropy: Sequence[int]) -> None:
    """In place, so that all who hold it see the change."""
    seed = int(np.random.SeedSequence(list(entropy)).generate_state(1, np.uint64)[0])
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.set_state(type(generator._bit_generator)(seed).state)
