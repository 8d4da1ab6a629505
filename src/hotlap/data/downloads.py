"""The data sets that can be fetched by name."""

import hashlib
import http.client
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hotlap.basics.files import cache_folder, replacing
from hotlap.errors import HotlapError

# Told what is going on, how much of it is done, and the whole if that is known.
OnProgress = Callable[[str, int, int | None], None]


class Source(NamedTuple):
    url: str
    md5: str  # the only checksum that their makers publish


SOURCES = {
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
    ),
    "cifar100": Source(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
    ),
    "tiny-imagenet": Source(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"
    ),
}


def cached_path(url: str) -> Path:
    return cache_folder() / "downloads" / url.rpartition("/")[2]


def downloaded(name: str, on_progress: OnProgress | None) -> Path:
    url, expected = SOURCES[name]
    path = cached_path(url)
    if path.is_file():
        with path.open("rb") as file:
            if hashlib.file_digest(file, _md5).hexdigest() != expected:
                raise HotlapError(f"{path} has the wrong checksum. Delete it to download it again.")
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            digest = _md5()
            with urllib.request.urlopen(url, timeout=30) as response, partial.open("wb") as out:
                total = response.length
                while chunk := response.read(2**20):
                    out.write(chunk)
                    digest.update(chunk)
                    if on_progress:
                        on_progress(f"Downloading {path.name}", out.tell(), total)
            if digest.hexdigest() != expected:
                raise OSError("what arrived has the wrong checksum")
    except (OSError, http.client.HTTPException) as error:
        raise HotlapError(
            f"can't download {url} ({getattr(error, 'reason', error)}). "
            f"Fetch it another way and put it at {path}, or give its path to --data."
        ) from None
    return path


def _md5() -> "hashlib._Hash":
    return hashlib.md5(usedforsecurity=False)
