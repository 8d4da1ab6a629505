"""Images that stay in their files until they are asked for."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from statistics import median_low

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from hotlap.basics.files import cache_folder, replacing, stamp
from hotlap.errors import BadInput, one_line

_SAMPLED = 16
# Raised when a file comes to be decoded differently, so that older caches aren't used.
_DECODING_VERSION = 2


class ImageFiles:
    """Indexed like an array of samples × side × side × RGB. Each image is cut to its centre."""

    def __init__(self, paths: Sequence[str], side: int) -> None:
        self.paths, self.side = paths, side
        self.shape = (len(paths), side, side, 3)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        image = _decode(self.paths[index], self.side)
        if image.size != (self.side, self.side):
            image = ImageOps.fit(image, (self.side, self.side), Image.Resampling.BILINEAR)
        return np.asarray(image)

    def take(self, indices: Sequence[int] | NDArray[np.int64], axis: int = 0) -> "ImageFiles":
        """As an array's, along the samples."""
        return ImageFiles([self.paths[index] for index in indices], self.side)

    def decoding_seconds(self) -> float:
        """A guess at how long `decoded` will take."""
        if self._cache_file.exists():
            return 0.0
        start, count = time.perf_counter(), min(len(self), _SAMPLED)
        for index in range(count):
            self[index]
        return (time.perf_counter() - start) / count * len(self)

    def decoded(self) -> NDArray[np.uint8]:
        """All of them as samples × RGB × side × side, mapped from a cache if one can be kept."""
        shape, path = (len(self), 3, self.side, self.side), self._cache_file
        with suppress(OSError, ValueError, EOFError):
            return np.load(path, mmap_mode="r")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Written as a stream: through a mapping, a full disk would kill the process.
            with replacing(path) as partial, partial.open("wb") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                for index in range(len(self)):
                    file.write(self[index].transpose(2, 0, 1).tobytes())
            return np.load(path, mmap_mode="r")
        except OSError:
            planes = np.empty(shape, np.uint8)
            for index in range(len(self)):
                planes[index] = self[index].transpose(2, 0, 1)
            return planes

    @cached_property
    def _cache_file(self) -> Path:
        digest = hashlib.sha256(f"{_DECODING_VERSION} {self.side}".encode())
        for path in self.paths:
            digest.update(stamp(path))
        return cache_folder() / "decoded" / f"{digest.hexdigest()[:24]}.npy"


def usual_side(paths: Sequence[str]) -> int:
    sampled = paths[:: max(1, len(paths) // _SAMPLED)]
    return median_low(min(_decode(path).size) for path in sampled)


def _decode(path: str, side: int | None = None) -> Image.Image:
    try:
        with Image.open(path) as file:
            if side:
                file.draft(None, (2 * side, 2 * side))  # a large JPEG decodes at a smaller scale
            image = ImageOps.exif_transpose(file)
        image = _in_8_bits(image, file.format, path)
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    except BadInput:
        raise
    except UnidentifiedImageError:
        raise BadInput(
            f"the image {path} is broken, or of a kind that Pillow {PIL.__version__} can't read, "
            "such as a colour TIFF of floats, or AVIF before Pillow 11.3"
        ) from None
    except Exception as error:
        raise BadInput(f"the image {path} is broken ({one_line(error)})") from None


def _in_8_bits(image: Image.Image, file_format: str | None, path: str) -> Image.Image:
    """Pillow would clip deeper pixels to black or white. Their scale is never guessed."""
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PPM", "PNG")):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode not in ("I", "F"):
        return image
    pixels = np.asarray(image)
    low, high = pixels.min(), pixels.max()
    if image.mode == "F" and low >= 0 and high <= 1:
        return Image.fromarray(np.rint(pixels * 255).astype(np.uint8))
    kind = "floats" if image.mode == "F" else "signed or 32-bit whole numbers"
    raise BadInput(
        f"the image {path} holds {kind} from {low:g} to {high:g}, so which value is white is "
        "unknown. Save it with 8 or 16 unsigned bits, or as floats from 0 to 1"
    )
