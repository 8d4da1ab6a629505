"""The largest job that hotlap takes. Each limit is far above real use; docs/limits.md has them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hotlap.errors import BadInput

T = TypeVar("T")


@dataclass(frozen=True)
class Limit:
    most: int
    what: str

    def check(self, count: int) -> None:
        if count > self.most:
            raise BadInput(f"{count:,} is more than the limit of {self.most:,} {self.what}")

    def check_file(self, path: Path) -> None:
        self.check(path.stat().st_size)

    def listed(self, items: Iterable[T]) -> list[T]:
        """As `list`, but it never reads far past the limit."""
        found = list(itertools.islice(items, self.most + 1))
        if len(found) > self.most:
            raise BadInput(f"there are more than the limit of {self.most:,} {self.what}")
        return found


RECIPE_BYTES = Limit(10**6, "bytes in a recipe file")
STUDY_BYTES = Limit(10**7, "bytes in a study file")
RESULT_BYTES = Limit(10**9, "bytes in a result.json")
VARIANTS = Limit(200, "variants, sweeps included")
PAIRS = Limit(100_000, "pairs (--pairs)")
STEPS = Limit(1_000_000, "profiled steps (--steps)")
MODULES = Limit(250_000, "modules in a profiled model")
STUDY_STEPS = Limit(1_000, "steps in a study")
