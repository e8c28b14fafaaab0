"""How much an entry's score owes to its tuning."""

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._result import lookup, ranking, reshape, schema
from jaxrace._result.lookup import ProblemChoice
from jaxrace._result.ranking import interquartile_mean
from jaxrace._result.schema import default_metric

# Choosing on fewer seeds than half of this would understate what tuning gives.
_FEWEST_TO_SPLIT = 8


def expected_best(
    data: xr.Dataset, metric: str | None = None, *, problem: ProblemChoice = None
) -> pd.DataFrame:
    """The score to expect from the best of so many configurations, drawn at random.

    There is a row for each number of trials and a column for each entry. A configuration that ends
    worse than it began scores as it began. If all met eight seeds, half of those choose and the
    others score, so that the curve gains nothing from luck. Otherwise, as in a tuning, it ends at
    the winner's score on the seeds that chose it. The trials of an adaptive search are no random
    draws, so its curve is the best so far, in the order in which they were made.

    Args:
        data: The Dataset of a `Result` or of a `Tuning`.
        metric: What to rank by; by default the metric that ranks `data`.
        problem: Which problem, if there are several.
    """
    data, metric, shared, starts = shared_costs(data, metric, problem)
    costs, curves = ranking.final_costs(data, metric)[0], {}
    for entry, positions in lookup.entry_positions(data).items():
        if shared.shape[1] >= _FEWEST_TO_SPLIT:
            scores = [interquartile_mean(shared[positions, half::2]) for half in (0, 1)]
        else:
            scores = [_best_known(costs[positions])]
        capped = [np.minimum(score, interquartile_mean(starts[positions])) for score in scores]
        folds = zip(scores, reversed(capped), strict=True)
        curve = np.mean([_expected_first(choosing, scoring) for choosing, scoring in folds], axis=0)
        if entry in schema.adaptive_entries(data):
            curve = np.minimum.accumulate(np.mean(capped, axis=0))
        curves[entry] = pd.Series(ranking.sign(data, metric) * curve, range(1, len(curve) + 1))
    return pd.DataFrame(curves).rename_axis(index="trials", columns="entry")


def near_best(
    data: xr.Dataset,
    metric: str | None = None,
    *,
    rtol: float = 0.1,
    atol: float = 0.0,
    problem: ProblemChoice = None,
) -> pd.DataFrame:
    """The values of each numeric argument at which an entry can score nearly its best.

    A configuration is near if its score is within `atol + rtol * abs(best)` of its entry's best.
    There is a row for each entry and argument. `low` and `high` span the near configurations,
    `decades` is that span in powers of ten, `share` is how many of all are near, and `at_edge`
    says that the span reaches an end of the values tried, and so may be wider.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must be at least 0, not {rtol!r} and {atol!r}.")
    data, metric, costs, _ = shared_costs(data, metric, problem)
    swept, rows = schema.swept_arguments(data), []
    for entry, positions in lookup.entry_positions(data).items():
        scores = interquartile_mean(costs[positions])
        best = scores.min()
        near = (
            scores <= best + atol + rtol * abs(best) if np.isfinite(best) else np.isneginf(scores)
        )
        for name in swept[entry]:
            if data[name].dtype.kind != "f" or data[name].ndim > 1:
                continue
            values = pd.Series(data[name].values[positions])
            if values.nunique() > 1:
                low, high = values[near].min(), values[near].max()
                decades = np.log10(high / low) if low > 0 else np.nan
                at_edge = bool(low == values.min() or high == values.max())
                rows.append((entry, name, low, high, decades, near.mean(), at_edge))
    columns = ["entry", "argument", "low", "high", "decades", "share", "at_edge"]
    return pd.DataFrame(rows, columns=columns).set_index(columns[:2])


def shared_costs(
    data: xr.Dataset, metric: str | None, problem: ProblemChoice
) -> tuple[xr.Dataset, str, np.ndarray, np.ndarray]:
    """One problem's data, the metric, and its last and first costs on the seeds that all met."""
    if not isinstance(data, xr.Dataset):
        raise TypeError(
            "The Dataset of a race or a tuning is needed, such as result.data or "
            f"study.tuning.data, not a {type(data).__name__}."
        )
    data = lookup.one_problem(reshape.as_of_last_step(data), problem)
    if "unfinished" in data:
        data = data.isel(config=ranking.finished(data))
    metric = metric or data.attrs.get("metric") or default_metric(data)
    costs = ranking.outcomes(data, metric).cost[0]
    shared = ~np.isnan(costs).any(axis=0)
    if not shared.any():
        raise ValueError("Not every trial ran to the end. Tune without cut_short=True.")
    shared[1:] &= not data.attrs.get("deterministic")
    return data, metric, costs[:, shared], ranking.starting_costs(data, metric)[:, shared]


def _best_known(costs: np.ndarray) -> np.ndarray:
    """Scores on the seeds that each trial met. One that was dropped cannot beat the finalists."""
    met, scores = (~np.isnan(costs)).sum(axis=1), np.empty(len(costs))
    for count in np.unique(met):
        scores[met == count] = interquartile_mean(costs[met == count, :count])
    return np.maximum(scores, scores[met == met.max()].min())


def _expected_first(choosing: np.ndarray, scoring: np.ndarray) -> np.ndarray:
    """For each k, the mean over all sets of k trials of `scoring` where `choosing` is least."""
    _, tie, size = np.unique(choosing, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(tie, scoring) / size, size)
    count = len(ordered)
    chances, means = np.full(count, 1 / count), np.empty(count)
    for k in range(1, count + 1):
        # The trial with `worse` others behind it wins in C(worse, k - 1) of the C(count, k) sets.
        chances = chances[: np.count_nonzero(chances > 1e-18)]  # or the work grows as count²
        means[k - 1] = chances @ ordered[: len(chances)]
        worse = count - 1 - np.arange(len(chances))
        chances = chances * (worse - k + 1) * (k + 1) / (k * max(count - k, 1))
    return means
