"""What torchrun tells a process about its place. It needs no torch."""

import os


def is_a_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank_and_size() -> tuple[int, int]:
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_a_rank() else (0, 1)
