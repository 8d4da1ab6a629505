"""Predicting a recipe's speed from the opportunities, and from every trial so far.

It is Bayesian linear regression: the log of the speed is a sum of terms, one for each setting and
one for each pair of settings. The opportunities give the prior.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from hotlap.knobs import registry
from hotlap.knobs.opportunities import Opportunity
from hotlap.search.candidates import Settings
from hotlap.stats.speedup import BAND, Speedup

# Standard deviations of the prior: a floor, and a share of the gain that was promised.
_SETTING_DOUBT, _PAIR_DOUBT = (0.06, 0.5), (0.03, 0.25)
# How much of the smaller gain is lost where two settings relieve the same bottleneck.
_OVERLAP = 0.8
# What the terms can't express.
_MISFIT = 0.03
_NORMAL = NormalDist()


class Gains:
    def __init__(self, opportunities: Sequence[Opportunity]) -> None:
        settings = list(dict.fromkeys(s for each in opportunities for s in each.settings.items()))
        self._terms = {term: index for index, term in enumerate(_terms(settings))}
        self._mean, doubts = np.zeros((2, len(self._terms)))
        promised: dict[object, Opportunity] = {}
        for each in sorted(opportunities, key=lambda each: len(each.settings)):
            # What its other settings don't explain goes to a new one, or else to their pairing.
            new = [s for s in each.settings.items() if s not in promised][-1:]
            term: frozenset[object] = frozenset(new or list(each.settings.items())[-2:])
            self._mean[self._terms[term]] += math.log(each.gain) - self.expected(each.settings, {})
            promised |= dict.fromkeys(new, each)
        for term, index in self._terms.items():
            smaller = min(abs(self._mean[self._terms[frozenset([s])]]) for s in term)
            floor, share = _SETTING_DOUBT if len(term) == 1 else _PAIR_DOUBT
            doubts[index] = floor + share * smaller
            found = [promised[s].bottleneck for s in term if s in promised]
            codes = [each.code for each in found if each]
            if len(codes) == 2 and codes[0] == codes[1] and not self._mean[index]:
                self._mean[index] = -_OVERLAP * smaller
            elif len(codes) == 2 and _cache_takes_its_work([promised[s] for s in term]):
                self._mean[index] = self._mean[index] or -smaller
        self._covariance = np.diag(doubts**2)

    def expected(self, recipe: Settings, over: Settings) -> float:
        """The log of the speed-up."""
        indices, signs = self._difference(recipe, over)
        return float(self._mean[indices] @ signs)

    def improvement(self, recipe: Settings, over: Settings, handicap: float = 0.0) -> float:
        """The expected improvement: the mean of that log, with no gain counted as zero."""
        indices, signs = self._difference(recipe, over)
        mean = float(self._mean[indices] @ signs) - handicap - BAND
        variance = float(signs @ self._covariance[np.ix_(indices, indices)] @ signs)
        spread = math.sqrt(max(variance, 1e-12))
        return mean * _NORMAL.cdf(mean / spread) + spread * _NORMAL.pdf(mean / spread)

    def learn(self, recipe: Settings, over: Settings, measured: Speedup) -> None:
        indices, signs = self._difference(recipe, over)
        shared = self._covariance[:, indices] @ signs
        variance = shared[indices] @ signs + (measured.log_margin / 2) ** 2 + _MISFIT**2
        self._mean += shared * (math.log(measured.value) - self.expected(recipe, over)) / variance
        self._covariance -= np.outer(shared, shared) / variance

    def _difference(
        self, recipe: Settings, over: Settings
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        ours, theirs = (self._terms.keys() & _terms(each.items()) for each in (recipe, over))
        added, gone = (
            sorted(map(self._terms.__getitem__, t)) for t in (ours - theirs, theirs - ours)
        )
        return np.array(added + gone, np.intp), np.array([1.0] * len(added) + [-1.0] * len(gone))


def _cache_takes_its_work(pair: Sequence[Opportunity]) -> bool:
    """Shares that add up to more than the step are of the same work, which a cache does once."""
    one, other = (each.bottleneck for each in pair if each.bottleneck)
    overlap = one.share + other.share > 1 or one.within == other.code or other.within == one.code
    return overlap and sum(registry.fills_cache(each.settings) for each in pair) == 1


def _terms(settings: Iterable[object]) -> list[frozenset[object]]:
    listed = list(settings)
    return [frozenset(some) for size in (1, 2) for some in itertools.combinations(listed, size)]
