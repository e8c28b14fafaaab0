"""The flat Dataset behind every result. docs/results.md describes it for users."""

import json
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._results import coordinates
from jaxrace._search.sweep import Sweep
from jaxrace._values import is_storable_text, label, to_python

FORMAT_VERSION = 2
FORMAT_ATTRIBUTE = "jaxrace_format"
# The metrics that have one value a run, which is inf if it never arrived.
TO_TARGET = ("steps_to_target", "evaluations_to_target")
# What keep="state" adds. It is the state after the last step, and only the engine can read it.
STATE = ("state", "state_form")


def run_coordinates(
    entries: Mapping[str, Sweep],
    seeds: np.ndarray,
    steps: np.ndarray,
    arguments: list[str] | None = None,
) -> tuple[dict[str, Any], str]:
    """The coordinates along `config`, `seed` and `step`, and the attribute `entries`."""
    sizes = [sweep.size for sweep in entries.values()]
    if arguments is None:
        arguments = [name for sweep in entries.values() for name in sweep.names]
    hyperparameters, description = coordinates.flatten(entries, "config", arguments)
    coords = {
        "config": np.arange(sum(sizes)),
        "seed": seeds,
        "step": steps,
        "entry": coordinates.text_variable("config", entries, sizes),
        **hyperparameters,
    }
    return coords, description


def is_from_first_release(data: xr.Dataset) -> bool:
    """Whether jaxrace 0.1.0 ran some of these runs. Unlike the format, that survives a `save`."""
    return "0.1.0" in str(data.attrs.get("jaxrace")).split("+")


def curve_names(data: xr.Dataset) -> list[str]:
    """The metrics that are recorded over steps."""
    return [
        str(name)
        for name, variable in data.data_vars.variables.items()
        if "better" in variable.attrs and "step" in variable.dims
    ]


def per_run(data: xr.Dataset, name: str, step: int = -1) -> np.ndarray:
    """A variable as a (problem, config, seed) array, at one recorded step if it has steps."""
    variable = data.variables[name].isel(step=step, missing_dims="ignore")
    return variable.values if "problem" in variable.dims else variable.values[None]


def unfinished(data: xr.Dataset) -> np.ndarray:
    """Which (problem, config, seed) runs have not ended, as in the checkpoint of a live race."""
    marks = per_run(data, "unfinished") if "unfinished" in data else False
    return np.broadcast_to(marks, per_run(data, "diverged_at").shape)


def recorded(data: xr.Dataset, step: int) -> np.ndarray:
    """Which (problem, config, seed) runs have values at the step in this position."""
    blank = [np.isnan(per_run(data, name, step)) for name in curve_names(data)]
    return ~(unfinished(data) & np.all(blank, axis=0))


def has_metric(data: xr.Dataset, name: str) -> np.ndarray:
    """For each problem, whether it records a metric. One whose runs have yet to begin may."""
    if name not in data:
        return np.zeros(data.sizes.get("problem", 1), bool)
    has = np.any([~np.isnan(per_run(data, name, step)) for step in (0, -1)], axis=(0, 2, 3))
    return has | ~recorded(data, 0).any(axis=(1, 2)) if "unfinished" in data else has


def default_metrics(data: xr.Dataset) -> np.ndarray:
    """For each problem, the metric that ranks when the user names none, and that has the target."""
    if "default_metrics" not in data.attrs:
        return np.where(has_metric(data, "val_loss"), "val_loss", "loss")
    names = np.array(json.loads(data.attrs["default_metrics"]))
    if len(names) == 1:
        return names.repeat(data.sizes.get("problem", 1))
    if "problem" not in data.coords:  # A selection dropped the label.
        return names[np.argmax([has_metric(data, name) for name in names], axis=0)]
    # The list follows the whole race, of which this may be a selection.
    shapes = {name: each["shape"] for name, each in json.loads(data.attrs["problems"]).items()}
    by_label = dict(zip(problem_labels(shapes), names, strict=True))
    return np.array([by_label[label] for label in np.atleast_1d(data["problem"].values)])


def default_metric(data: xr.Dataset) -> str:
    """That of a single problem."""
    return str(default_metrics(data)[0])


def progress_metrics(data: xr.Dataset) -> np.ndarray:
    """For each problem, the metric that training itself improves: the loss, if that is trained."""
    names = default_metrics(data)
    return np.where((names == "val_loss") & has_metric(data, "loss"), "loss", names)


def problem_labels(shapes: Mapping[str, Sequence[int]]) -> list[str | int]:
    """The labels of the `problem` dimension, from the shape of each named sweep of problems."""
    return [
        (f"{name}[{member}]" if shape else name) if name else member
        for name, shape in shapes.items()
        for member in range(math.prod(shape))
    ]


def keep_of(variables: Container[object]) -> str:
    """The attribute `keep` of a result with these variables."""
    if "state" in variables:
        return "path+state" if "params" in variables else "state"
    return "path" if "params" in variables else "final" if "final_params" in variables else "none"


def storable_attrs(attrs: Mapping[Any, object]) -> dict[str, Any]:
    """Attributes that netCDF gives back unchanged: no None, flags as 0 or 1, the rest as JSON."""
    return {str(name): _storable(value) for name, value in attrs.items() if value is not None}


def _storable(value: Any) -> str | int | float:
    value = to_python(value)
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    if isinstance(value, float) or (isinstance(value, str) and is_storable_text(value)):
        return value
    if isinstance(value, int | list | tuple | dict | np.ndarray):
        return json.dumps(value, default=_as_json)
    return label(value)


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else label(value)
