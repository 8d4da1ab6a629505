"""Guessing a text's next tokens from what followed the same words before."""

from collections.abc import Iterable, Iterator

_LONGEST_KEY, _LONGEST_MATCH = 4, 12
# How many guesses the assumed rates are worth, and how many recent ones a rate remembers.
_FIRST_WEIGHT, _MEMORY = 4, 64


class HitRates:
    """How often a guess was right, by the number of tokens that had matched before it."""

    def __init__(self) -> None:
        self._rates = [length / (length + 2) for length in range(_LONGEST_MATCH + 1)]
        self._weights = [_FIRST_WEIGHT] * len(self._rates)

    def of(self, matched: int) -> float:
        return self._rates[min(matched, _LONGEST_MATCH)]

    def note(self, matched: int, is_hit: bool) -> None:
        weight = self._weights[matched] = min(self._weights[matched] + 1, _MEMORY)
        self._rates[matched] += (is_hit - self._rates[matched]) / weight


class Lookup:
    """It scores its guess at every token, so the rates stay current while nothing is drafted."""

    def __init__(self, prompt: Iterable[int], rates: HitRates) -> None:
        self._tokens: list[int] = []
        self._rates = rates
        # For each short run of tokens: the place after its latest occurrence.
        self._after: dict[tuple[int, ...], int] = {}
        self._source = self._matched = 0
        for token in prompt:
            self._index(token)

    def append(self, token: int) -> None:
        is_hit = bool(self._matched) and self._tokens[self._source] == token
        if self._matched:
            self._rates.note(self._matched, is_hit)
        source, matched = self._index(token)
        if is_hit and self._matched >= matched:
            source, matched = self._source + 1, min(self._matched + 1, _LONGEST_MATCH)
        self._source, self._matched = source, matched

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Without end, each with its chance of being right if those before it are."""
        period = len(self._tokens) - self._source
        ahead = 0
        while self._matched:
            yield self._tokens[self._source + ahead % period], self._rates.of(self._matched + ahead)
            ahead += 1

    def _index(self, token: int) -> tuple[int, int]:
        """Gives the place after the longest earlier match of the text's end, and its length."""
        self._tokens.append(token)
        found, end = (0, 0), len(self._tokens)
        for length in range(1, min(_LONGEST_KEY, end) + 1):
            key = tuple(self._tokens[-length:])
            if key in self._after:
                found = self._after[key], length
            self._after[key] = end
        return found
