"""Intervals over seeds that rest on ranks, and so hold with heavy tails and infinities."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrace._result.ranking import quantile

# The least and greatest of five values hold the median 93.75% of the time. That passes for 95%.
FEWEST_SEEDS = 5
_MOST_EXACT_SEEDS = 200
_MOST_PAIRS = 2_000_000


class Estimate(NamedTuple):
    """A value and its interval, which is unbounded if the seeds are too few for one."""

    value: float
    low: float
    high: float


def median_interval(values: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The median, between two order statistics that hold it whatever the distribution.

    Five values give their whole range for 95%, though it covers 93.75%.

    >>> median_interval([1.0, 2.0, 3.0, 4.0, 5.0, np.inf])
    Estimate(value=3.5, low=1.0, high=inf)
    """
    from scipy.special import bdtr

    ordered = np.sort(_sample(values))
    count = len(ordered)
    rank = int((bdtr(np.arange(count), count, 0.5) <= tail(confidence)).sum())
    if count >= FEWEST_SEEDS and confidence <= 0.95:
        rank = max(rank, 1)
    return _between_ranks(ordered, rank)


def paired_difference(a: ArrayLike, b: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The typical `a - b` over pairs, with the interval of Wilcoxon's signed-rank test.

    The value is Hodges and Lehmann's: the median of the averages of every two differences. Two
    runs that both diverged tie. If `a` and `b` are alike but for chance, the interval leaves out
    zero at most `1 - confidence` of the time, whatever their distribution.

    >>> paired_difference([3, 5, 4, 6, 9, 7], [1, 2, 3, 4, 5, 6])
    Estimate(value=2.0, low=1.0, high=4.0)
    """
    a, b = _sample(a), _sample(b)
    if len(a) != len(b):
        raise ValueError(f"Pairs need as many of a as of b, not {len(a)} and {len(b)}.")
    halves, count = difference(a, b) / 2, len(a)
    pairs, rank = count * (count + 1) // 2, _signed_rank(count, tail(confidence))
    if pairs <= _MOST_PAIRS:
        first, second = np.triu_indices(count)
    else:
        first, second = np.random.default_rng(0).integers(count, size=(2, _MOST_PAIRS))
        rank = rank * _MOST_PAIRS // pairs
    return _between_ranks(np.sort(difference(halves[first], -halves[second])), rank)


def seeds_needed(confidence: float) -> int:
    """The fewest pairs for which `paired_difference` has a bounded interval."""
    return math.ceil(-math.log2(tail(confidence)))


def difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a - b`, in which equal infinities tie."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(a == b, 0.0, a - b)


def tail(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, not {confidence!r}.")
    return (1 - confidence) / 2


@functools.lru_cache(maxsize=256)
def _signed_rank(count: int, chance: float) -> int:
    """How many of the signed-rank statistic's lowest values have at most this chance together."""
    pairs = count * (count + 1) // 2
    if count > _MOST_EXACT_SEEDS:
        from scipy.special import ndtri

        return max(0, int(pairs / 2 + ndtri(chance) * math.sqrt(pairs * (2 * count + 1) / 12)))
    # SciPy tests with this distribution, but does not offer its quantiles.
    mass = np.zeros(pairs + 1)
    mass[0] = 1.0
    for rank in range(1, count + 1):
        mass[rank:] = mass[rank:] + mass[:-rank]
        mass /= 2
    return int((mass.cumsum() <= chance).sum())


def _between_ranks(ordered: np.ndarray, rank: int) -> Estimate:
    low, high = (ordered[rank - 1], ordered[-rank]) if rank else (-np.inf, np.inf)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    return Estimate(float(quantile(middle, 0.5)), float(low), float(high))


def _sample(values: ArrayLike) -> np.ndarray:
    sample = np.asarray(values, np.float64)
    if sample.ndim != 1 or not len(sample):
        raise ValueError(f"One value for each seed is needed, not an array of {sample.shape}.")
    if np.isnan(sample).any():
        raise ValueError("A value is NaN. Give a run that diverged the worst value, an infinity.")
    return sample
