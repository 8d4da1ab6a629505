"""The caches of keys and values that `generate` makes, as far as they are of a plain kind."""

from collections.abc import Mapping
from typing import Any

# The argument has had both names.
CACHE_NAMES = ("cache", "past_key_values")
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def cache_in(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def halves_of(cache: Any) -> tuple[Any, ...]:
    """That of self-attention, and then that of cross-attention if there is one."""
    if _kind(cache) == "EncoderDecoderCache":
        return cache.self_attention_cache, cache.cross_attention_cache
    return (cache,)


def is_plain(cache: Any) -> bool:
    """Its layers hold keys and values with a row for each sequence, and never write into them."""
    return all(
        _kind(half) == "DynamicCache"
        and not half.offloading
        and all(_kind(layer) in _PLAIN_LAYERS for layer in half.layers)
        for half in halves_of(cache)
    )


def _kind(thing: object) -> str:
    kind = type(thing)
    return kind.__name__ if kind.__module__ == "transformers.cache_utils" else ""
