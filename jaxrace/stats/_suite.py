"""Statistics across problems, with intervals over each problem's seeds."""

from collections.abc import Callable, Hashable

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from jaxrace._result import lookup
from jaxrace._result.ranking import interquartile_mean, quantile
from jaxrace.stats._intervals import FEWEST_SEEDS, Estimate, tail

_DIMS = ("entry", "problem", "seed")
_RESAMPLES = 2000
_VALUES_AT_ONCE = 4_000_000


def performance_profile(scores: ArrayLike) -> pd.DataFrame:
    """The share of the problems on which each entry is within a ratio of the best entry.

    There is a column for each entry, and a row for each ratio at which some share rises.

    Args:
        scores: A DataArray over `problem`, `entry` and `seed`, or an array with those axes. Scores
            are positive costs such as steps to a target, infinite for a run that failed. An
            entry's cost on a problem is its median over seeds.
    """
    entries, costs = _positive_costs(scores)
    ratios = _ratios(quantile(costs, 0.5))
    rises = np.union1d(1.0, ratios[np.isfinite(ratios)])
    shares = (ratios <= rises[:, None, None]).mean(axis=-1)
    return pd.DataFrame(shares, pd.Index(rises, name="ratio"), entries)


def profile_score(
    scores: ArrayLike, *, max_ratio: float = 4.0, confidence: float = 0.95, seed: int = 0
) -> pd.DataFrame:
    """The mean height of each entry's performance profile between the ratios 1 and `max_ratio`.

    It is 1 for an entry that is best on every problem. Rows are entries, best first.
    """
    if not 1 < max_ratio < np.inf:
        raise ValueError(f"max_ratio must be finite and above 1, not {max_ratio!r}.")
    entries, costs = _positive_costs(scores)

    def area(costs: np.ndarray) -> np.ndarray:
        ratios = _ratios(quantile(costs, 0.5))
        return np.maximum((max_ratio - ratios) / (max_ratio - 1), 0).mean(axis=-1)

    return _table("score", entries, _bootstrap(area, costs, scores, confidence, seed), False)


def suite_iqm(
    scores: ArrayLike, *, relative: bool = True, confidence: float = 0.95, seed: int = 0
) -> pd.DataFrame:
    """The interquartile mean of each entry's runs on all problems. Rows are entries, best first.

    Args:
        scores: As for `performance_profile`.
        relative: Whether to divide each run's cost by the best entry's median on that problem.
            Pass False for scores that already share a scale, such as accuracies.
        confidence: Of the interval.
        seed: For the resampling.
    """
    entries, costs = _positive_costs(scores) if relative else _costs(scores)

    def centre(costs: np.ndarray) -> np.ndarray:
        if relative:
            costs = _divide(costs, quantile(costs, 0.5).min(axis=-2)[..., None, :, None])
        return interquartile_mean(costs.reshape(*costs.shape[:-2], -1))

    estimates = _bootstrap(centre, costs, scores, confidence, seed)
    if _is_higher_better(scores):
        return _table("iqm", entries, -estimates[[0, 2, 1]], False)
    return _table("iqm", entries, estimates, True)


def probability_of_improvement(
    scores: ArrayLike, a: Hashable, b: Hashable, *, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The chance that a run of `a` beats an unrelated run of `b`, averaged over the problems.

    A tie counts as half. Scores need not be positive, nor on one scale.
    """
    from scipy.stats import rankdata

    entries, costs = _costs(scores)
    for name in (a, b):
        if name not in entries:
            raise lookup.unknown("entry", name, list(entries))

    def chance(pair: np.ndarray) -> np.ndarray:
        count = pair.shape[-1]
        ranks = rankdata(np.concatenate([pair[..., 0, :, :], pair[..., 1, :, :]], -1), axis=-1)
        return ((ranks[..., count:].mean(axis=-1) - (count + 1) / 2) / count).mean(axis=-1)

    pair = costs[[entries.get_loc(a), entries.get_loc(b)]]
    return Estimate(*_bootstrap(chance, pair, scores, confidence, seed).tolist())


def seed_ranks(costs: np.ndarray) -> np.ndarray:
    """From (problem, entry, seed) costs: each entry's rank on each seed, averaged over problems.

    The nth seeds of all problems make one sample, whether or not the problems share their seeds.
    """
    from scipy.stats import rankdata

    return rankdata(costs, axis=1).mean(axis=0)


def mean_rank(ranks: np.ndarray, entries: pd.Index, is_random: bool) -> pd.DataFrame:
    """The mean of each entry's `seed_ranks`, and Student's 95% interval. Rows are best first."""
    from scipy.special import stdtrit

    mean, seeds, margin = ranks.mean(axis=1), ranks.shape[1], np.nan
    if is_random and seeds >= FEWEST_SEEDS:
        margin = stdtrit(seeds - 1, 1 - tail(0.95)) * ranks.std(axis=1, ddof=1) / np.sqrt(seeds)
    estimates = np.clip([mean, mean - margin, mean + margin], 1, len(entries))
    return _table("mean_rank", entries, estimates, True)


def _bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray],
    costs: np.ndarray,
    scores: ArrayLike,
    confidence: float,
    seed: int,
) -> np.ndarray:
    """A statistic of (..., entry, problem, seed) costs, and the two ends of its interval."""
    from scipy.special import ndtr, stdtrit

    value, (_, problems, seeds), chance = statistic(costs), costs.shape, tail(confidence)
    if seeds < FEWEST_SEEDS or getattr(scores, "attrs", {}).get("deterministic"):
        return np.stack([value, np.full_like(value, np.nan), np.full_like(value, np.nan)])
    # Entries keep their seeds together, as they met the same noise.
    drawn = np.random.default_rng(seed).integers(seeds, size=(_RESAMPLES, problems, seeds))
    batches = np.array_split(drawn, min(_RESAMPLES, 1 + _RESAMPLES * costs.size // _VALUES_AT_ONCE))
    rows = np.arange(problems)[:, None]
    resampled = np.concatenate([statistic(costs[:, rows, i].swapaxes(0, 1)) for i in batches])
    # Plain percentiles are too narrow with few seeds. These are as wide as Student's interval.
    chance = ndtr(np.sqrt(seeds / (seeds - 1)) * stdtrit(seeds - 1, chance))
    low, high = quantile(resampled, [chance, 1 - chance], axis=0)
    return np.stack([value, np.minimum(low, value), np.maximum(high, value)])


def _table(name: str, entries: pd.Index, estimates: np.ndarray, ascending: bool) -> pd.DataFrame:
    table = pd.DataFrame(estimates.T, entries, [name, "low", "high"])
    return table.sort_values(name, ascending=ascending, kind="stable")


def _ratios(costs: np.ndarray) -> np.ndarray:
    """Each (..., entry, problem) cost over the least on its problem."""
    return _divide(costs, costs.min(axis=-2, keepdims=True))


def _divide(costs: np.ndarray, best: np.ndarray) -> np.ndarray:
    """A failure stays infinite though all failed, and a cost of zero ties with another."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratios = np.where((costs == best) | np.isinf(best), 1.0, costs / best)
    return np.where(np.isinf(costs), np.inf, ratios)


def _is_higher_better(scores: ArrayLike) -> bool:
    return getattr(scores, "attrs", {}).get("better") == "higher"


def _costs(scores: ArrayLike) -> tuple[pd.Index, np.ndarray]:
    """The entries, and an (entry, problem, seed) array in which lower is better."""
    if not isinstance(scores, xr.DataArray) and np.ndim(scores) == 3:
        scores = xr.DataArray(scores, dims=("problem", "entry", "seed"))
    if not isinstance(scores, xr.DataArray) or set(scores.dims) != set(_DIMS) or not scores.size:
        raise ValueError(
            "Scores over problem, entry and seed are needed: `suite.scores()` from "
            "`compare` on several problems, or an array with those three axes."
        )
    costs = scores.transpose(*_DIMS).values.astype(np.float64)
    if np.isnan(costs).any():
        raise ValueError("A score is NaN. Give a run that failed the worst value, an infinity.")
    entries = pd.Index(scores["entry"].values, name="entry")
    return entries, -costs if _is_higher_better(scores) else costs


def _positive_costs(scores: ArrayLike) -> tuple[pd.Index, np.ndarray]:
    entries, costs = _costs(scores)
    if _is_higher_better(scores) or (costs < 0).any():
        raise ValueError(
            "Ratios need costs that are not negative and for which lower is better, such as "
            "steps_to_target. Use probability_of_improvement, or suite_iqm(relative=False)."
        )
    return entries, costs
