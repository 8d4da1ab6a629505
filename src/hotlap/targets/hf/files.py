"""The folder that holds a model: the user's own, or one that is downloaded from the hub."""

import importlib.util
import os
from contextlib import suppress
from pathlib import Path

from hotlap.basics.files import exists, expanded
from hotlap.errors import BadInput, HotlapError, missing_file, not_installed, one_line

_TOKENIZER = ("tokenizer.json", "vocab.*", "*.model", "*.spm")
_SETTINGS = ("config.json", "*_config.json", "*tokens*.json", "merges.txt", *_TOKENIZER)
# In order of preference. A repository often holds the same weights in several formats.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise BadInput(not_installed("transformers", "hf"))


def model_folder(name: str) -> Path:
    """A folder of that name comes before the hub."""
    path = expanded(name)
    if not name:
        raise BadInput("hf: needs a model's name or folder, such as hf:distilbert/distilgpt2")
    if not exists(path):
        if name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
            raise missing_file("model folder", path)
        path = _downloaded(name)
    if not (path / "config.json").is_file():
        raise BadInput(f"{name} has no config.json: give the folder that save_pretrained wrote")
    if not _holds(path, _WEIGHTS):
        raise BadInput(f"{name} has no weights: expected model.safetensors or pytorch_model.bin")
    return path


def has_tokenizer(folder: Path) -> bool:
    """transformers may make an empty one without a word."""
    return _holds(folder, _TOKENIZER)


def _holds(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _downloaded(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

    def fetch(weights: str, offline: bool) -> Path:
        patterns = [*_SETTINGS, weights]
        found = snapshot_download(
            name, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=offline
        )
        return Path(found)

    for weights in _WEIGHTS:  # every worker comes here, and only the first needs the network
        with suppress(OSError, ValueError):
            folder = fetch(weights, offline=True)
            if _is_whole(folder) and has_tokenizer(folder):
                return folder
    try:
        for weights in _WEIGHTS:
            if _holds(folder := fetch(weights, offline=False), _WEIGHTS):
                break
    except (HFValidationError, RepositoryNotFoundError):
        raise BadInput(
            f"{name} is neither a folder nor a model on huggingface.co that you have access to. "
            "A private or gated model needs `hf auth login`"
        ) from None
    except Exception as error:
        raise HotlapError(
            f"{name} is not a folder, and can't be downloaded from huggingface.co "
            f"({one_line(error)})"
        ) from None
    return folder


def _is_whole(folder: Path) -> bool:
    """A download may have been interrupted between the files of its weights."""
    shards = [*folder.glob("model-*-of-*.safetensors")] or [*folder.glob("pytorch_model-*-of-*")]
    if shards:
        has_weights = len(shards) == int(shards[0].stem.rpartition("-")[2])
    else:
        has_weights = _holds(folder, ("model.safetensors", "pytorch_model.bin"))
    return has_weights and (folder / "config.json").is_file()
