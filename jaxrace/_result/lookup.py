"""From the names and labels that users type to positions in a Dataset."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._arguments import suggestion
from jaxrace._result.schema import (
    TO_TARGET,
    argument_values,
    curve_names,
    has_metric,
    watched_names,
)
from jaxrace._values import counted, is_number, label, listing, to_python

# A label of the `problem` dimension, or swept values such as {"width": 32}.
ProblemChoice: TypeAlias = str | int | Mapping[str, Any] | None


def unknown(kind: str, name: object, options: Iterable[object]) -> ValueError:
    """The error for a name that is not among the options."""
    hint = suggestion(name, options, most=12)
    return ValueError(f"This result has no {kind} {to_python(name)!r}. {hint}")


def entry_positions(data: xr.Dataset) -> dict[str, np.ndarray]:
    """The positions of each entry's configurations."""
    return _groups(data["entry"].values)


def _groups(labels: np.ndarray) -> dict[str, np.ndarray]:
    codes, names = pd.factorize(labels)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(map(str, names), groups, strict=True))


def entry_name(data: xr.Dataset, entry: str | None) -> str:
    """Check an entry's name, which may be left out if there is only one."""
    names = [str(name) for name in pd.unique(data["entry"].values)]
    if entry is None:
        if len(names) > 1:
            raise ValueError(f"Say which entry: {listing(names)}.")
        return names[0]
    if entry not in names:
        raise unknown("entry", entry, names)
    return entry


def metric_name(data: xr.Dataset, metric: str, *, curve: bool = False) -> str:
    """Check a metric's name. With `curve`, it must be one that is recorded over steps."""
    names = [
        str(name)
        for name, variable in data.data_vars.variables.items()
        if "better" in variable.attrs and ("step" in variable.dims or not curve)
    ]
    if metric in names:
        return metric
    if metric in TO_TARGET and "steps_to_target" not in data:
        if "target" in data.attrs:
            raise ValueError(f"{metric} is missing: a race notes it only once its runs finish.")
        raise ValueError(f"This race had no target. Pass `target=` to `race` for {metric}.")
    if metric in TO_TARGET and metric not in data:
        raise ValueError(
            f"This result has no {metric}: every entry takes one gradient a step, or jaxrace 0.1.0 "
            'ran it. Use "steps_to_target".'
        )
    raise unknown("curve" if curve and metric in data else "metric", metric, names)


def ranking_metric(data: xr.Dataset, metric: str) -> str:
    """Check the name of a metric that is to tell better runs from worse."""
    if metric in watched_names(data):
        raise ValueError(
            f"{metric!r} is watched, and a watched value never ranks. To rank by it, give it to "
            "the problem in metrics=."
        )
    if data[metric_name(data, metric)].attrs["better"] == "unknown":
        raise no_direction(metric, is_own_step="default_metrics" in data.attrs)
    return metric


def no_direction(metric: str, is_own_step: bool = False) -> ValueError:
    name = metric.removeprefix("val_").removeprefix("test_")
    fix = f'Give the problem metrics={{{name!r}: (function, "higher")}}, or "lower".'
    if is_own_step:
        fix = 'Name it in the better= of Problem.from_step, with "higher" or "lower".'
    return ValueError(
        f"Nothing says whether a higher or a lower {metric!r} is better, so it cannot rank. {fix}"
    )


def position(data: xr.Dataset, dim: str, label: Any) -> int:
    """The position of a seed, a configuration or a problem."""
    label, labels = to_python(label), data[dim].values
    found = np.flatnonzero(isinstance(label, str | int | float) and labels == label)
    if not len(found):
        raise unknown(dim, label, labels.tolist())
    return int(found[0])


def problem_position(data: xr.Dataset, problem: ProblemChoice) -> int:
    """The position of a problem, which may be left out if there is only one."""
    if "problem" not in data.dims:
        if problem is not None:
            raise ValueError("This race had a single problem, so leave `problem=` out.")
        return 0
    if isinstance(problem, Mapping):
        first, *others = problems_with(data, problem)
        if others:
            raise ValueError(
                f"problem={dict(problem)} fits {counted(1 + len(others), 'problem')}. Give values "
                f"for more of {listing(problem_arguments(data))}."
            )
        return int(first)
    if problem is not None:
        return position(data, "problem", problem)
    if data.sizes["problem"] > 1:
        raise ValueError(
            f"This result holds {data.sizes['problem']:,} problems, whose losses cannot be "
            f"compared. Pick one with `problem=`: {listing(data['problem'].values)}."
        )
    return 0


def problem_arguments(data: xr.Dataset) -> list[str]:
    """The coordinates that tell problems apart: their swept arguments, and `problem_name`."""
    coords = data.coords.variables.items()
    return [str(k) for k, x in coords if x.dims[:1] == ("problem",) and k != "problem"]


def problems_with(data: xr.Dataset, wanted: Mapping[str, Any]) -> np.ndarray:
    """The positions of the problems that have these swept values. There is at least one."""
    positions = np.arange(data.sizes["problem"])
    for argument, value in wanted.items():
        if argument not in problem_arguments(data):
            raise unknown("swept argument of a problem", argument, problem_arguments(data))
        values = argument_values(data, argument, positions)
        if data[argument].ndim > 1 and np.shape(value) == data[argument].shape[1:]:
            rows = np.isclose(data[argument].values[positions], value, rtol=1e-6, atol=0)
            positions = positions[rows.reshape(len(rows), -1).all(axis=1)]
        else:
            positions = positions[are_equal(values, value)]
        if not len(positions):
            raise ValueError(
                f"No problem has {argument}={value!r}. Its values are {listing(pd.unique(values))}."
            )
    return positions


def are_equal(values: np.ndarray, value: Any) -> np.ndarray:
    """Which of an argument's values, as a result holds them, stand for one that a user typed."""
    if is_number(value := to_python(value)):
        # Loose enough for a value that has been through float32.
        return np.isclose(pd.to_numeric(values, errors="coerce"), value, rtol=1e-6, atol=0)
    return values == label(value)


def problem_sweeps(data: xr.Dataset) -> dict[str, np.ndarray]:
    """The positions of the problems under each name. Those of a race with no dict are under ""."""
    if "problem" not in data.dims or data["problem"].dtype.kind == "i":
        return {"": np.arange(data.sizes.get("problem", 1))}
    return _groups(data.coords.get("problem_name", data["problem"]).values)


def one_problem(data: xr.Dataset, problem: ProblemChoice) -> xr.Dataset:
    """The part of a result that belongs to one problem, without the metrics that it lacks."""
    index = problem_position(data, problem)
    if "problem" not in data.dims:
        return data
    data = data.isel(problem=index)
    return data.drop_vars(name for name in curve_names(data) if not has_metric(data, name)[0])


def step_positions(data: xr.Dataset, steps: int | Iterable[int]) -> np.ndarray:
    """The positions of recorded steps."""
    wanted = np.asarray(list(steps) if np.iterable(steps) else [steps])
    if wanted.dtype.kind not in "iuf" or wanted.ndim != 1:
        raise ValueError(f"`steps` must be a step or a list of steps, not {steps!r}.")
    found = data.indexes["step"].get_indexer(wanted)
    if (found < 0).any():
        missing, recorded = wanted[found < 0][0], data["step"].values
        raise ValueError(
            f"Step {missing} was not recorded; the nearest is "
            f"{recorded[np.abs(recorded - missing).argmin()]}. The recorded steps are "
            f"{listing(recorded)}. Pass `record=` to `race` to keep others."
        )
    return found
