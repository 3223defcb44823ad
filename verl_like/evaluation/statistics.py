"""The statistics of an evaluation: pass@k and majority voting for one prompt, and intervals and tests over prompts."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np

_NUM_RESAMPLES = 10_000
_RESAMPLES_PER_CHUNK = 100  # Bounds the memory, where there are many distinct values.
_NUM_CHUNKS = _NUM_RESAMPLES // _RESAMPLES_PER_CHUNK


def estimate_best_of_k(values: Sequence[float], k: int) -> float:
    """Return the mean, over all subsets of k values, of the highest. For 0s and 1s this is the unbiased pass@k."""
    num_subsets = math.comb(len(values), k)
    # A value is the highest in the subsets whose other k - 1 members all come before it in sorted order.
    return sum(math.comb(num_below, k - 1) / num_subsets * value for num_below, value in enumerate(sorted(values)))


def score_majority_vote(values: Sequence[float], answers: Sequence[Hashable | None]) -> float:
    """Return the mean value of the samples that give the most common final answer (self-consistency).

    A tie gives the mean over the tied answers. None casts no vote, and with no votes all samples count.
    """
    values_by_answer = defaultdict[Hashable, list[float]](list)
    for value, answer in zip(values, answers, strict=True):
        if answer is not None:
            values_by_answer[answer].append(value)
    max_votes = max(map(len, values_by_answer.values()), default=0)
    winners = [group for group in values_by_answer.values() if len(group) == max_votes]
    return float(np.mean(winners or values))


def compute_confidence_interval(
    values: Sequence[float], confidence: float, bounds: tuple[float, float] | None = None
) -> list[float]:
    """Return `[low, high]` for the mean of one value per prompt, by a percentile bootstrap.

    If all values are equal, the bootstrap's interval has no width. Given the `bounds` that a value can take, the
    Wilson score interval is then used.
    """
    array = np.asarray(values, dtype=float)
    size = len(array)
    if bounds and np.ptp(array) == 0:
        z_squared = NormalDist().inv_cdf((1 + confidence) / 2) ** 2
        return [float(array[0] + (bound - array[0]) * z_squared / (size + z_squared)) for bound in bounds]
    # Resampling with replacement is a multinomial draw of how often each distinct value comes up.
    distinct, counts = np.unique(array, return_counts=True)
    rng = np.random.default_rng(0)
    sums = [rng.multinomial(size, counts / size, _RESAMPLES_PER_CHUNK) @ distinct for _ in range(_NUM_CHUNKS)]
    return (np.quantile(sums, [(1 - confidence) / 2, (1 + confidence) / 2]) / size).tolist()


def compute_p_value(differences: Sequence[float]) -> float:
    """Return the two-sided p-value of a paired permutation test, from one difference per prompt.

    It is how often the mean is at least as far from 0 when each difference gets a random sign.
    """
    magnitudes, counts = np.unique(np.abs(differences), return_counts=True)
    observed = abs(sum(differences))
    rng = np.random.default_rng(0)
    sums = []
    for _ in range(_NUM_CHUNKS):
        num_positive = rng.binomial(counts, 0.5, (_RESAMPLES_PER_CHUNK, len(counts)))
        sums.append((2 * num_positive - counts) @ magnitudes)
    num_as_extreme = (np.abs(sums) >= observed - 1e-9).sum()
    return float((1 + num_as_extreme) / (1 + _NUM_RESAMPLES))
