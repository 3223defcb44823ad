"""Metrics for each prompt, and what their mean says of other prompts like them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np

_RESAMPLES = 10_000


def best_of(values: Sequence[float], k: int) -> float:
    """The mean, over all ways to take k of them, of the highest. Of 0s and 1s it is the unbiased pass@k."""
    ways = math.comb(len(values), k)
    return sum(math.comb(below, k - 1) / ways * value for below, value in enumerate(sorted(values)))


def majority(values: Sequence[float], votes: Sequence[Hashable | None]) -> float:
    """The value of the commonest answer. A tie gives the mean of the tied, and None casts no vote."""
    by_answer = defaultdict[Hashable, list[float]](list)
    for value, vote in zip(values, votes, strict=True):
        if vote is not None:
            by_answer[vote].append(value)
    most = max(map(len, by_answer.values()), default=0)
    return float(np.mean([each for each in by_answer.values() if len(each) == most] or values))


def interval(values: Sequence[float], confidence: float, bounds: tuple[float, float] | None = None) -> list[float]:
    """A percentile bootstrap over prompts. Where all agree it has no width, so Wilson's takes over within `bounds`."""
    array = np.asarray(values, dtype=float)
    if bounds and np.ptp(array) == 0:
        square = NormalDist().inv_cdf((1 + confidence) / 2) ** 2
        return [float(array[0] + (bound - array[0]) * square / (len(array) + square)) for bound in bounds]
    distinct, counts = np.unique(array, return_counts=True)
    rng = np.random.default_rng(0)
    means = [rng.multinomial(len(array), counts / len(array), 100) @ distinct for _ in range(_RESAMPLES // 100)]
    return (np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2]) / len(array)).tolist()


def p_value(differences: Sequence[float]) -> float:
    """Two-sided: how often the mean is as far from 0 when each prompt's two sides are swapped at random."""
    sizes, counts = np.unique(np.abs(differences), return_counts=True)
    rng, observed = np.random.default_rng(0), abs(sum(differences))
    sums = [(2 * rng.binomial(counts, 0.5, (100, len(counts))) - counts) @ sizes for _ in range(_RESAMPLES // 100)]
    return float((1 + (np.abs(sums) >= observed - 1e-9).sum()) / (1 + _RESAMPLES))
