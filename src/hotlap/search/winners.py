"""The recipe that last won for this model on this machine, which the next search tries first."""

import hashlib
from contextlib import suppress
from pathlib import Path

from hotlap import recipe as recipes
from hotlap.basics.files import cache_folder, write_text
from hotlap.errors import BadInput
from hotlap.knobs import registry
from hotlap.results.schema import Tuning
from hotlap.search.candidates import Settings


def winner_file(record: Tuning, architecture: str) -> Path:
    here = record.environment
    key = repr([here.cpu, here.cores, here.device_name, record.job.mode, architecture])
    return cache_folder() / "winners" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.toml"


def recall(file: Path) -> Settings:
    with suppress(BadInput):  # there is none, or it is from another version
        return registry.resolve(file)
    return {}


def remember(file: Path, recipe: Settings, mode: recipes.Mode) -> None:
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, recipes.to_toml(recipe, mode))
