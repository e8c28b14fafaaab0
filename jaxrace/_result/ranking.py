"""Ranking runs that may have diverged: their scores, the best of them, and held-out costs."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from jaxrace._result import lookup, reshape, schema
from jaxrace._result.schema import (
    default_metric,
    default_metrics,
    per_run,
    progress_metrics,
    recorded,
    unfinished,
)
from jaxrace._values import counted, listing, to_python

# A loss that rises by this many times the problem's own scale is diverging, only slowly.
_BLOW_UP = 10.0
# Reading every early step would bring a result that is larger than memory in from disk.
_EARLY_STEPS_READ = 8
# A little above the quarter that a score tolerates, so that one ragged configuration among a few
# sound ones does not count as luck.
_LUCKY_FAILURE_SHARE = 1 / 3
_EVEN, _ODD = slice(0, None, 2), slice(1, None, 2)
_FOLDS = ((_EVEN, _ODD), (_ODD, _EVEN))

ConfigChoice = int | Iterable[int] | Mapping[str, Any] | None


def interquartile_mean(values: ArrayLike, axis: int = -1) -> np.ndarray:
    """The mean of what is left after dropping the lowest and the highest quarter.

    Of `n` values, `n // 4` are dropped at each end, so the result is infinite exactly when more
    than a quarter of them are. It is NaN if any value is, and is summed in float64.

    >>> float(interquartile_mean([1.0, 2.0, 4.0, np.inf]))
    3.0
    """
    ordered = _sorted_last(values, axis)
    count = ordered.shape[-1]
    middle = ordered[..., count // 4 : count - count // 4]
    low, high = middle[..., 0], middle[..., -1]
    with np.errstate(over="ignore", invalid="ignore"):
        mean = middle.mean(axis=-1, dtype=np.float64)
    # Clipping keeps the mean of equal values exact, and finite where their sum overflows.
    mean = np.where(np.isposinf(high), np.inf, np.clip(mean, low, high))
    return np.where(np.isnan(ordered[..., -1]), np.nan, mean)


def quantile(values: ArrayLike, q: ArrayLike, axis: int = -1) -> np.ndarray:
    """Quantiles as `numpy.quantile` interpolates them, except that infinities give no NaN.

    A quantile between a finite value and an infinite one is infinite. The axes of `q` come first.

    >>> quantile([1.0, 2.0, np.inf], [0.25, 0.5, 0.75]).tolist()
    [1.5, 2.0, inf]
    """
    q = np.asarray(q, np.float64)
    if not ((q >= 0) & (q <= 1)).all():
        raise ValueError(f"Quantiles must lie between 0 and 1, not {q}.")
    ordered = np.moveaxis(_sorted_last(values, axis), -1, 0)
    # Rounding error in the position must not give an infinite neighbour some weight.
    position = np.round(q * (len(ordered) - 1), 9)
    low = ordered[np.floor(position).astype(int)].astype(np.float64)
    high = ordered[np.ceil(position).astype(int)].astype(np.float64)
    weight = np.reshape(position % 1, q.shape + (1,) * (ordered.ndim - 1))
    with np.errstate(invalid="ignore"):
        between = np.where(np.isposinf(high), np.inf, (1 - weight) * low + weight * high)
    return np.where(np.isnan(ordered[-1]), np.nan, np.where(low == high, low, between))


def _sorted_last(values: ArrayLike, axis: int) -> np.ndarray:
    # NumPy's vectorised sort needs the axis to be contiguous.
    ordered = np.moveaxis(np.asarray(values), axis, -1).copy(order="C")
    if ordered.shape[-1] == 0:
        raise ValueError("There are no values to summarise.")
    ordered.sort()
    return ordered


class Outcomes(NamedTuple):
    """How runs ended, as (problem, config, seed) arrays in which lower is better."""

    cost: np.ndarray  # the ranking metric, negated if higher is better; inf after divergence
    diverged: np.ndarray
    tie_break: np.ndarray | None  # the default metric's cost, if another ranks

    def all_diverged(self) -> np.ndarray:
        """For each problem, whether every configuration lost over a quarter of its seeds."""
        return np.all(too_often(self.diverged), axis=1)

    def take(self, configs: Any = slice(None), seeds: slice = slice(None)) -> "Outcomes":
        part = np.s_[:, configs, seeds]
        tie_break = None if self.tie_break is None else self.tie_break[part]
        return Outcomes(self.cost[part], self.diverged[part], tie_break)


def sign(data: xr.Dataset, metric: str) -> int:
    """The factor that turns a metric into a cost, and back."""
    return -1 if data[metric].attrs["better"] == "higher" else 1


def distinct(metrics: np.ndarray) -> list[str]:
    """The names in the order in which they come. Nearly always all problems have the same."""
    return list(dict.fromkeys([str(metrics[0]), *metrics[metrics != metrics[0]].tolist()]))


def _costs(data: xr.Dataset, metrics: np.ndarray, step: int = -1) -> np.ndarray:
    """Each problem's own metric at one step, as (problem, config, seed) costs."""
    first, *others = distinct(metrics)
    cost = sign(data, first) * per_run(data, first, step)
    for name in others:
        is_own = (metrics == name)[:, None, None]
        cost = np.where(is_own, sign(data, name) * per_run(data, name, step), cost)
    return cost


def finished(
    data: xr.Dataset, among: np.ndarray | None = None, of: str = "this race"
) -> np.ndarray:
    """The positions of the configurations that can rank on some problem: all their seeds ended.

    It warns of any others, and raises ValueError if there are only those.
    """
    among = np.arange(data.sizes["config"]) if among is None else among
    if not (is_running := require_finished(data, among, of)).any():
        return among
    warnings.warn(
        f"{counted(int(is_running.sum()), 'unfinished configuration')} left out, of the "
        f"{is_running.size:,} in {of}.",
        stacklevel=_outside_jaxrace(),
    )
    return among[~is_running.all(axis=0)]


def require_finished(
    data: xr.Dataset, among: np.ndarray | slice = slice(None), of: str = "this race"
) -> np.ndarray:
    """Which (problem, config) pairs have an unfinished seed. Raises ValueError if all do."""
    is_running = np.any(unfinished(data)[:, among], axis=-1)
    if is_running.all():
        raise ValueError(
            f"No configuration of {of} has finished all its seeds, so none can be ranked. Load "
            "the checkpoint again later, or select steps that all runs have passed, as in "
            "`jaxrace.Result(result.data.sel(step=slice(0, 100)))`."
        )
    return is_running


def _outside_jaxrace() -> int:
    """The stack level of the user's call, for a warning from the caller of this."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    return 1 + sum(
        1 for _ in itertools.takewhile(lambda name: name.startswith("jaxrace."), modules)
    )


def curve_metric(data: xr.Dataset, metric: str | None) -> str:
    """The metric to show over steps for one problem: by default the one that ranks."""
    if metric is None:
        return default_metric(data)
    return lookup.metric_name(data, metric, curve=True)


def final_costs(data: xr.Dataset, metric: str | None) -> np.ndarray:
    """Each run's last value of a metric as a cost; NaN if it is unfinished or lacks the metric."""
    metrics = default_metrics(data) if metric is None else [lookup.ranking_metric(data, metric)]
    cost = _costs(data, np.asarray(metrics))
    if metric == "evaluations_to_target":  # Work that was not counted cannot win.
        cost = np.where(np.isnan(cost), np.inf, cost)
    # A run that reached the target and then diverged has a finite steps_to_target.
    cost = np.where((per_run(data, "diverged_at") >= 0) & ~np.isnan(cost), np.inf, cost)
    return np.where(unfinished(data), np.nan, cost) if "unfinished" in data else cost


def starting_costs(data: xr.Dataset, metric: str) -> np.ndarray:
    """What each (config, seed) of one problem would cost had it learned nothing."""
    if "step" not in data[metric].dims:
        spent = data[metric].values
        most = spent.max(where=np.isfinite(spent), initial=float(data["step"][-1]))
        return np.full(spent.shape, most)
    return sign(data, metric) * per_run(data, metric, 0)[0]


def outcomes(data: xr.Dataset, metric: str | None) -> Outcomes:
    is_test = metric is not None and lookup.metric_name(data, metric).startswith("test_")
    if is_test and metric not in default_metrics(data):
        raise ValueError(
            f"Choosing by {metric!r} would fit the test set and overstate the winner. Rank by a "
            f"validation metric, and read the test score with `table(metric={metric!r})`."
        )
    tie_break = None if metric is None else final_costs(data, None)
    return Outcomes(final_costs(data, metric), per_run(data, "diverged_at") >= 0, tie_break)


def score(data: xr.Dataset, metric: str | None = None) -> xr.DataArray:
    """The interquartile mean over seeds of each configuration's final metric.

    The default metric is the one that ranks. The score is the worst value (an infinity) once more
    than a quarter of the seeds have diverged, and NaN while any seed is unfinished.
    """
    data = reshape.as_of_last_step(data)
    finished(data)
    costs = interquartile_mean(final_costs(data, metric))
    metrics = default_metrics(data) if metric is None else np.array([metric])
    names = sorted(distinct(metrics))
    signs = np.select([metrics == name for name in names], [sign(data, name) for name in names])
    scores = signs[:, None] * costs
    template = data["diverged_at"].isel(seed=0, drop=True)
    return template.copy(data=scores.reshape(template.shape)).rename(" or ".join(names))


def order(
    cost: np.ndarray, diverged: np.ndarray, tie_break: np.ndarray | None = None
) -> np.ndarray:
    """Positions along the last axis, best first, with ties settled as in `choose`."""
    return np.lexsort([diverged, cost] if tie_break is None else [tie_break, diverged, cost])


def too_often(failed: np.ndarray) -> np.ndarray:
    """Whether more seeds, along the last axis, failed than an interquartile mean ignores."""
    return failed.mean(axis=-1) > 0.25


def choose(runs: Outcomes, allowed: np.ndarray | None = None) -> np.ndarray:
    """The best configuration of each problem, among those `allowed`.

    Ties go to the one that diverged less often, then by the default metric, then to the first.
    """
    keys = [interquartile_mean(runs.cost), runs.diverged.sum(axis=-1)]
    if runs.tie_break is not None:
        keys.append(interquartile_mean(runs.tie_break))
    leading = np.ones(keys[0].shape, bool) if allowed is None else allowed
    for key in keys:
        leading = leading & (key <= np.where(leading, key, np.inf).min(axis=1, keepdims=True))
    return leading.argmax(axis=1)


def pick(array: np.ndarray, configs: np.ndarray) -> np.ndarray:
    """One configuration of each problem from a (problem, config, ...) array."""
    return array[np.arange(len(array)), configs]


def blown_up(data: xr.Dataset) -> np.ndarray:
    """Runs whose loss, or other cost, ended far above where it began, even if still finite.

    The scale is the most that any run on the problem came down, which a constant added to the
    loss does not change. Where none came down, it is `_own_scale`.
    """
    metrics = progress_metrics(data)
    first, last = _costs(data, metrics, 0), _costs(data, metrics)
    with np.errstate(invalid="ignore", over="ignore"):
        rise = last - first
        scale = -rise.min(axis=(1, 2), keepdims=True, where=np.isfinite(rise), initial=0)
        if not scale.all():
            scale = np.where(scale > 0, scale, _own_scale(data, metrics, first))
        return rise / _BLOW_UP > scale


def _own_scale(data: xr.Dataset, metrics: np.ndarray, first: np.ndarray) -> np.ndarray:
    """How far each loss moved in the first half of its run, or the size of its start if less."""
    size = np.where(first == 0, 1, np.abs(first))
    steps = np.atleast_1d(data.get("step", 0))
    early = np.flatnonzero((steps > steps[0]) & (steps <= (steps[0] + steps[-1]) / 2))
    moved = np.zeros_like(size)
    for step in early[:: -1 - len(early) // _EARLY_STEPS_READ]:
        moved = np.fmax(moved, np.abs(_costs(data, metrics, step) - first))
    return np.where(moved > 0, np.minimum(moved, size), size)


def held_out_cost(runs: Outcomes, failed: np.ndarray, winner: np.ndarray) -> np.ndarray:
    """The cost of tuning, from seeds that took no part in the choice.

    Each half of the seeds chooses a configuration, which the other half scores. A half may pick
    a lucky configuration beyond the edge of stability, one that all the seeds together reject,
    and its failures would then be charged to a winner that never fails. So the halves choose only
    among configurations that fail no more often than the winner. That rule looks at held-out
    failures, and would hide them if surviving were mere luck: then it is not applied.
    """
    failures = failed.sum(axis=-1)
    allowed = (failures <= pick(failures, winner)[:, None]) | _survival_is_luck(failed)[:, None]
    held_out = [
        pick(runs.cost[..., scoring], choose(runs.take(seeds=choosing), allowed))
        for choosing, scoring in _FOLDS
    ]
    cost = interquartile_mean(np.concatenate(held_out, axis=-1))
    return np.where(np.isposinf(interquartile_mean(pick(runs.cost, winner))), np.inf, cost)


def _survival_is_luck(failed: np.ndarray) -> np.ndarray:
    """Whether the configurations that fail least on half the seeds fail often on the others."""
    survivors, shares = [], []
    for seen, unseen in _FOLDS:
        failures = failed[..., seen].sum(axis=-1)
        survivors.append(failures == failures.min(axis=1, keepdims=True))
        shares.append(failed[..., unseen].mean(axis=-1))
    return np.hstack(shares).mean(axis=1, where=np.hstack(survivors)) > _LUCKY_FAILURE_SHARE


def best_position(data: xr.Dataset, entry: str, metric: str | None) -> int:
    """The position of an entry's best configuration. Raises ValueError if none is sound."""
    positions = finished(data, lookup.entry_positions(data)[entry], repr(entry))
    runs = outcomes(data, metric).take(positions)
    winner = int(choose(runs)[0])
    if np.isposinf(interquartile_mean(runs.cost[0, winner])):
        if runs.all_diverged()[0]:
            raise ValueError(
                f"Every configuration of {entry!r} diverged on more than a quarter of the seeds, "
                "so none is best. Try smaller learning rates; `data.diverged_at` has the steps."
            )
        raise ValueError(
            f"No configuration of {entry!r} has a finite {metric or default_metric(data)} on three "
            "quarters of the seeds, so none is best. Try more steps, or rank by another metric."
        )
    return int(positions[winner])


def select(
    data: xr.Dataset,
    entries: str | Iterable[str] | None = None,
    config: ConfigChoice = None,
    metric: str | None = None,
) -> list[int]:
    """The positions of the configurations that a user asks to see.

    `config` is None for the best of each entry, a mapping of argument values for the best among
    those that match, or labels of the `config` dimension.
    """
    groups = lookup.entry_positions(data)
    if entries is not None:
        names = [entries] if isinstance(entries, str) else list(entries)
        if not names:
            raise ValueError(f"Name at least one entry: {listing(groups)}.")
        groups = {name: groups[lookup.entry_name(data, name)] for name in names}
    if isinstance(config, Mapping):
        groups = matching(data, groups, config)
    elif config is not None:
        labels: Any = config if np.iterable(config) and not isinstance(config, str) else [config]
        positions = [lookup.position(data, "config", item) for item in labels]
        owners = {str(data["entry"].values[position]) for position in positions}
        if not owners or not owners <= set(groups):
            raise ValueError(f"config={config!r} does not belong to {listing(groups)}.")
        return positions
    runs = outcomes(data, metric)
    return [_leader(data, runs, positions) for positions in groups.values()]


def _leader(data: xr.Dataset, runs: Outcomes, positions: np.ndarray) -> int:
    """The best finished configuration; while there is none, the best of those furthest along."""
    if "unfinished" in data:
        is_done = ~np.any(unfinished(data)[0, positions], axis=-1)
        if not is_done.any():
            has_begun = recorded(data, 0)[0, positions]
            positions = positions[has_begun.sum(axis=1) == has_begun.sum(axis=1).max()]
            seeds = np.flatnonzero(recorded(data, 0)[0, positions].all(axis=0))
            begun = data.isel(config=positions, seed=seeds)
            so_far = reshape.as_far_as_all_got(begun) if len(seeds) else None
            return int(positions[0 if so_far is None else choose(outcomes(so_far, None))[0]])
        positions = positions[is_done]
    return int(positions[choose(runs.take(positions))[0]])


def matching(
    data: xr.Dataset, groups: dict[str, np.ndarray], wanted: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Narrow each entry to the given values of the arguments that it has."""
    arguments = [str(name) for name in data["config"].coords if name not in ("config", "entry")]
    for argument, value in wanted.items():
        if argument not in arguments or data[argument].dims != ("config",):
            raise lookup.unknown("hyperparameter", argument, arguments)
        value, narrowed = to_python(value), {}
        for entry, positions in groups.items():
            values = pd.Series(schema.argument_values(data, argument, positions))
            matches = lookup.are_equal(values.to_numpy(), value)
            has_argument = (values.notna() & (values != "")).any()
            narrowed[entry] = positions[matches] if has_argument else positions
            if not len(narrowed[entry]):
                raise ValueError(
                    f"{entry!r} has no configuration with {argument}={value!r}. "
                    f"Its values are {listing(values.unique())}."
                )
        groups = narrowed
    return groups
