"""A PIL image whose pixels aren't made until they are needed.

It answers a few questions that change nothing. At any other touch it turns into the real image, so
code that draws on it, or reads its EXIF data, gets what it always got.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageMode, ImageOps

# A method's name, its arguments and its keyword arguments.
Operation = tuple[str, tuple[Any, ...], dict[str, Any]]

UPRIGHT = "exif_transpose"
_ANSWERED = frozenset(
    "__class__ __enter__ __exit__ __array_interface__ size width height mode getbands "  # noqa: SIM905
    "convert resize crop transpose rotate transform".split()
)
# NumPy asks for these first.
_ABSENT = frozenset(("__array_struct__",))


class Pixels(Protocol):
    size: tuple[int, int]
    mode: str

    def after(self, operation: Operation) -> Image.Image:
        """What this method of the image returns."""

    def array(self) -> np.ndarray:
        """Rows, columns and any channels. Nothing ever writes to it."""

    def real(self) -> Image.Image:
        """An image to hand over for good."""


def _deferred(name: str) -> Callable[..., Any]:
    def method(self: "Unread", *args: Any, **kwargs: Any) -> Any:
        if type(self) is not Unread:  # it became real after the method was looked up
            return getattr(self, name)(*args, **kwargs)
        return _pixels(self).after((name, args, kwargs))

    return method


class Unread(Image.Image):
    def __init__(self, pixels: Pixels) -> None:
        object.__setattr__(self, "pixels", pixels)

    def __getattribute__(self, name: str) -> Any:
        if name in _ANSWERED or name in _ABSENT:
            return object.__getattribute__(self, name)
        return getattr(_made_real(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_made_real(self), name, value)

    def __eq__(self, other: object) -> bool:
        return bool(_made_real(self) == _made_real(other))

    __hash__ = None  # type: ignore[assignment]

    def __exit__(self, *error: object) -> None:
        """It holds no file."""

    @property
    def size(self) -> tuple[int, int]:
        return _pixels(self).size

    @property
    def mode(self) -> str:
        return _pixels(self).mode

    @property
    def __array_interface__(self) -> dict[str, Any]:
        array = _pixels(self).array()
        shape, kind = array.shape, array.dtype.str
        return {"version": 3, "shape": shape, "typestr": kind, "data": array.tobytes()}

    def getbands(self) -> tuple[str, ...]:
        return ImageMode.getmode(self.mode).bands

    convert, resize, crop = _deferred("convert"), _deferred("resize"), _deferred("crop")
    transpose, rotate = _deferred("transpose"), _deferred("rotate")
    transform = _deferred("transform")


def array_of(image: Image.Image) -> np.ndarray:
    """Its pixels as they are now, to be read only."""
    return _pixels(image).array() if type(image) is Unread else np.asarray(image)


def applied(image: Image.Image, operation: Operation) -> Image.Image:
    name, args, kwargs = operation
    if name == UPRIGHT:
        return ImageOps.exif_transpose(image)
    result: Image.Image = getattr(image, name)(*args, **kwargs)
    return result


def upright(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For `ImageOps.exif_transpose`, which would otherwise need the real image."""
    if len(args) == 1 and not kwargs and type(args[0]) is Unread:
        return _pixels(args[0]).after((UPRIGHT, (), {}))
    return original(*args, **kwargs)


def _pixels(image: Image.Image) -> Pixels:
    pixels: Pixels = object.__getattribute__(image, "pixels")
    return pixels


def _made_real(image: Any) -> Any:
    if type(image) is Unread:
        real = _pixels(image).real()
        object.__setattr__(image, "__dict__", vars(real))
        object.__setattr__(image, "__class__", type(real))
    return image


class _FromArray:
    mode = "RGB"

    def __init__(self, array: np.ndarray, make: Callable[..., Image.Image]) -> None:
        self._array, self._make, self.size = array, make, (array.shape[1], array.shape[0])

    def after(self, operation: Operation) -> Image.Image:
        return applied(self.real(), operation)

    def array(self) -> np.ndarray:
        return self._array

    def real(self) -> Image.Image:
        return self._make(self._array)


def from_array(original: Callable[..., Image.Image], *args: Any, **kwargs: Any) -> Image.Image:
    """For `Image.fromarray`: CIFAR's bytes would go into PIL only to come out again."""
    array = args[0] if len(args) == 1 and not kwargs else None
    if type(array) is np.ndarray and array.dtype == np.uint8 and array.shape[2:] == (3,):
        return Unread(_FromArray(array.copy("K"), original))
    return original(*args, **kwargs)
