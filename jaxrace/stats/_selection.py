"""The configurations that a user asks for, in the data of one problem."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._results import coordinates, lookup, reshape
from jaxrace._results.schema import default_metric, recorded, unfinished
from jaxrace._values import is_number, label, listing, to_python
from jaxrace.stats._choice import Outcomes, choose, finished, outcomes
from jaxrace.stats._robust import interquartile_mean

ConfigChoice = int | Iterable[int] | Mapping[str, Any] | None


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
            values = pd.Series(coordinates.argument_values(data, argument, positions))
            if is_number(value):
                # Loose enough for a value that has been through float32.
                numbers = pd.to_numeric(values, errors="coerce")
                matches = np.isclose(numbers, value, rtol=1e-6, atol=0)
            else:
                matches = (values == label(value)).to_numpy()
            has_argument = (values.notna() & (values != "")).any()
            narrowed[entry] = positions[matches] if has_argument else positions
            if not len(narrowed[entry]):
                raise ValueError(
                    f"{entry!r} has no configuration with {argument}={value!r}. "
                    f"Its values are {listing(values.unique())}."
                )
        groups = narrowed
    return groups
