"""Choosing among configurations, and scoring the choice without the winner's curse."""

import itertools
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxrace._results import lookup, reshape
from jaxrace._results.schema import (
    default_metric,
    default_metrics,
    per_run,
    progress_metrics,
    unfinished,
)
from jaxrace._values import counted
from jaxrace.stats._robust import interquartile_mean

# A loss that rises by this many times the problem's own scale is diverging, only slowly.
_BLOW_UP = 10.0
# Reading every early step would bring a result that is larger than memory in from disk.
_EARLY_STEPS_READ = 8
# A little above the quarter that a score tolerates, so that one ragged configuration among a few
# sound ones does not count as luck.
_LUCKY_FAILURE_SHARE = 1 / 3
_EVEN, _ODD = slice(0, None, 2), slice(1, None, 2)
_FOLDS = ((_EVEN, _ODD), (_ODD, _EVEN))


class Outcomes(NamedTuple):
    """How runs ended, as (problem, config, seed) arrays in which lower is better."""

    cost: np.ndarray  # the ranking metric, negated if higher is better; inf after divergence
    diverged: np.ndarray
    tie_break: (
        np.ndarray | None
    )  # the default metric's cost, if that is not the ranking metric already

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


def _costs(data: xr.Dataset, metrics: np.ndarray, step: int = -1) -> np.ndarray:
    """Each problem's own metric at one step, as (problem, config, seed) costs."""
    first, *others = np.unique(metrics)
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
    names = default_metrics(data).tolist() if metric is None else [metric]
    signs = {name: sign(data, name) for name in sorted(set(names))}
    scores = np.array([[signs[name]] for name in names]) * costs
    template = data["diverged_at"].isel(seed=0, drop=True)
    return template.copy(data=scores.reshape(template.shape)).rename(" or ".join(signs))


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
