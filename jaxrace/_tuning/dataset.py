"""The Dataset of a tuning, which docs/comparing.md describes, and reading it back."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._result.schema import TO_TARGET, run_coordinates, storable_attrs
from jaxrace._tuning import earlier
from jaxrace._tuning.halving import possible_regret
from jaxrace._tuning.history import RUN, History
from jaxrace._tuning.trials import Trial
from jaxrace._tuning.warnings import Finding
from jaxrace._values import decode, encode


def build(history: History, winners: Mapping[str, Trial], found: list[Finding]) -> xr.Dataset:
    searches = history.searches
    trials = [(entry, trial) for entry, search in searches.items() for trial in search.trials]
    runs = np.full((len(trials), len(history.seeds)), np.nan, RUN)
    for row, key in zip(runs, trials, strict=True):
        row[: len(history.runs(*key))] = history.runs(*key)

    def ends(field: str) -> xr.Variable:
        sign = history.signs[field]
        both = sign * np.stack([runs[f"{field}_start"], runs[field]], axis=-1)
        better = {"better": "lower" if sign > 0 else "higher"}
        curve = xr.Variable(("config", "seed", "step"), both, better)
        return curve[..., -1] if history.names[field] in TO_TARGET else curve

    variables: dict[str, Any] = {
        **{history.names[field]: ends(field) for field in ("loss", "fit", "tie", "cost")},
        "diverged_at": (
            ("config", "seed"),
            np.nan_to_num(runs["diverged_at"], nan=-1).astype("i4"),
        ),
    }
    if (overflowed := runs["overflowed"] > 0).any():
        variables["overflowed"] = (("config", "seed"), overflowed)
    tried = {entry: search.sweep_of(search.trials) for entry, search in searches.items()}
    swept = [name for sweep in tried.values() for name in sweep.swept]
    budgets = np.concatenate([history.races.steps_of(*pair) for pair in tried.items()])
    if np.ptp(budgets):
        variables["step_budget"] = (
            ("config", "seed"),
            np.repeat(budgets[:, None].astype("i4"), len(history.seeds), 1),
        )
    seeds, steps = np.asarray(history.seeds, np.int64), np.array([0, budgets.max()])
    if history.curves:
        steps = functools.reduce(np.union1d, (x.data["step"].values for x in history.curves), steps)
        steps = steps[steps <= budgets.max()]
        variables |= _curves(history, trials, steps)
    coords, _ = run_coordinates(tried, seeds, steps, swept)
    best = history.sweeps_of(winners)
    description = {
        entry: {
            "axes": [search.names],
            "winner": trials.index((entry, winners[entry])),
            "doubt": max(
                [
                    possible_regret(history, entry, winners[entry]),
                    *(f.doubt for f in found if f.entry == entry),
                ]
            ),
            "best": {k: encode(v) for k, v in history.races.arguments(entry, best[entry]).items()},
        }
        for entry, search in searches.items()
    }
    attrs = {
        **{name: value for name, value in history.attrs.items() if name not in ("keep", "path")},
        "steps": int(steps[-1]),
        "reuse": earlier.describe(history.races, searches, history.metric, history.probed()),
        "metric": history.metric,
        "adaptive": [entry for entry, search in searches.items() if search.is_adaptive] or None,
        "steps_run": history.races.steps_run,
        "entries": description,
        "findings": found,
    }
    return xr.Dataset(variables, coords, storable_attrs(attrs))


def _curves(
    history: History, trials: list[tuple[str, Trial]], steps: np.ndarray
) -> dict[str, xr.Variable]:
    """All races' curves, which are NaN at steps that only another race recorded."""
    rows, found = {key: row for row, key in enumerate(trials)}, dict[Any, xr.Variable]()
    for data, keys, first_seed in history.curves:
        own, positions = data["step"].values, {rows[x]: i for x, i in keys.items() if x in rows}
        nearest = np.minimum(own.searchsorted(steps), len(own) - 1)
        data = data.isel(config=list(positions.values()), step=nearest)
        data = data.isel(seed=slice(len(history.seeds) - first_seed))
        seeds = slice(first_seed, first_seed + data.sizes["seed"])
        for name, variable in data.data_vars.variables.items():
            shape = len(trials), len(history.seeds), *variable.shape[2:]
            if name not in found or found[name].ndim < len(shape):  # None stands for any shape.
                found[name] = xr.Variable(variable.dims, np.full(shape, np.nan), variable.attrs)
            if found[name].shape == shape:
                values = variable.values.copy()
                values[:, :, own[nearest] > steps] = np.nan
                found[name].values[list(positions), seeds] = values
    return found


def winners_of(data: xr.Dataset) -> dict[str, int]:
    """Each entry's best `config`."""
    return {entry: each["winner"] for entry, each in json.loads(data.attrs["entries"]).items()}


def doubts_of(data: xr.Dataset) -> dict[str, float]:
    """How much better each entry might have scored with luckier or finer tuning."""
    return {entry: each["doubt"] for entry, each in json.loads(data.attrs["entries"]).items()}


def stored_best(data: xr.Dataset) -> dict[str, dict[str, Any]]:
    return {
        entry: {name: decode(value) for name, value in each["best"].items()}
        for entry, each in json.loads(data.attrs["entries"]).items()
    }


def findings_of(data: xr.Dataset) -> list[Finding]:
    return [Finding(*fields) for fields in json.loads(data.attrs["findings"])]
