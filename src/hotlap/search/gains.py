"""Predicting a recipe's speed from the opportunities, and from every trial so far.

It is Bayesian linear regression: the log of the speed is a sum of terms, one for each setting and
one for each pair of settings. The opportunities give the prior.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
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
# The first epoch's share of a job, and the most that one setting may save of what caches leave.
_FIRST_EPOCH, _MOST_OF_THE_REST = 0.1, 0.3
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
        with_caches = _with_caches(promised)
        for term, index in self._terms.items():
            smaller = min(abs(self._mean[self._terms[frozenset([s])]]) for s in term)
            floor, share = _SETTING_DOUBT if len(term) == 1 else _PAIR_DOUBT
            doubts[index] = floor + share * smaller
            found = [promised[s].bottleneck for s in term if s in promised]
            codes = [each.code for each in found if each]
            if len(codes) == 2 and codes[0] == codes[1] and not self._mean[index]:
                self._mean[index] = -_OVERLAP * smaller
            elif term in with_caches and not self._mean[index]:
                setting, gain = with_caches[term]
                self._mean[index] = gain - self._mean[self._terms[frozenset([setting])]]
                doubts[index] = max(doubts[index], _SETTING_DOUBT[1] * gain)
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


def _with_caches(
    promised: Mapping[object, Opportunity],
) -> dict[frozenset[object], tuple[object, float]]:
    """For each setting and the largest cache: the log of what it gains once all caches are on.

    Caches leave a small part of the job, so what was a sliver of the step may be much of the rest.
    """
    caches = {s: e for s, e in promised.items() if registry.fills_cache(e.settings)}
    if not caches:
        return {}
    largest = max(caches, key=lambda setting: caches[setting].gain)
    left = max(1 - sum(1 - 1 / each.gain for each in caches.values()), _FIRST_EPOCH)
    found = {}
    for setting, each in promised.items():
        saved = 1 - 1 / each.gain
        if setting in caches:
            share = saved / (left + saved)
        else:
            share = saved * min(_uncached(each, cache) for cache in caches.values()) / left
            share = min(share, max(saved, _MOST_OF_THE_REST))
        if setting != largest and each.bottleneck:
            found[frozenset([setting, largest])] = setting, -math.log(1 - share)
    return found


def _uncached(found: Opportunity, cache: Opportunity) -> float:
    """The part of its saving that is still to be had with the cache."""
    own, cached = found.bottleneck, cache.bottleneck
    if not (own and cached):
        return 1.0
    if cached.within == own.code:
        return float(found.outlasts_cache)
    # Shares that add up to more than the step are of the same work, which is done once.
    return _FIRST_EPOCH if own.share + cached.share > 1 else 1.0


def _terms(settings: Iterable[object]) -> list[frozenset[object]]:
    listed = list(settings)
    return [frozenset(some) for size in (1, 2) for some in itertools.combinations(listed, size)]
