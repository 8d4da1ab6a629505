"""Standing in for a library's functions, only in this thread and only while samples are fetched."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

Place = tuple[Any, str]
# Each is given the original function, and then its arguments.
Patches = Mapping[Place, Callable[..., Any]]

_thread = threading.local()


@contextmanager
def patched(patches: Patches) -> Iterator[None]:
    outer = getattr(_thread, "patches", {})
    installed = []
    _thread.patches = patches
    try:
        for place in patches:
            original = vars(place[0])[place[1]]
            if not hasattr(original, "_stands_in"):  # or another fetch is under way
                installed.append((*place, original))
                setattr(*place, _stand_in(place, original))
        yield
    finally:
        _thread.patches = outer
        for owner, name, original in installed:
            setattr(owner, name, original)


def _stand_in(place: Place, original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        ours = getattr(_thread, "patches", {}).get(place)
        return ours(original, *args, **kwargs) if ours else original(*args, **kwargs)

    call._stands_in = True  # type: ignore[attr-defined]
    return call
