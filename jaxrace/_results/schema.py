"""The flat Dataset behind every result. docs/results.md describes it for users."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._results import coordinates
from jaxrace._results.leaves import Leaves
from jaxrace._results.space import Space
from jaxrace._results.values import is_storable_text, label, to_python

FORMAT_VERSION = 2
FORMAT_ATTRIBUTE = "jaxrace_format"
# The metrics that have one value a run, which is inf if it never arrived.
TO_TARGET = ("steps_to_target", "evaluations_to_target")

_RUN = ("problem", "config", "seed")


def build_dataset(
    *,
    metrics: Mapping[str, np.ndarray],
    better: Mapping[str, str | None],
    diverged_at: np.ndarray,
    steps_to_target: np.ndarray | None,
    gradient_evaluations: np.ndarray | None,
    params: np.ndarray | None,
    final_params: np.ndarray | None,
    leaves: Leaves | None,
    entries: Mapping[str, Space],
    problems: Mapping[str, Space] | None,
    seeds: np.ndarray,
    steps: np.ndarray,
    attrs: Mapping[str, object],
    overflowed: np.ndarray | None = None,
    evaluations_to_target: np.ndarray | None = None,
) -> xr.Dataset:
    """Label the engine's arrays, without copying them.

    Every array starts with the axes (problem, config, seed); the first is dropped if `problems`
    is None. Metrics go on with (step), `params` with (step, coordinate) and `final_params` with
    (coordinate). `better` is "higher", "lower" or None for each metric. The names must have
    passed `check_names`. `overflowed` is left out if no run did.
    """

    def variable(array: np.ndarray, *dims: str, **attrs: str) -> xr.Variable:
        array = np.asarray(array)
        if array.dtype.name in ("float16", "bfloat16"):  # netCDF has neither; float32 holds both
            array = array.astype(np.float32)
        if problems is None:
            return xr.Variable((*_RUN[1:], *dims), array[0], attrs)
        return xr.Variable((*_RUN, *dims), array, attrs)

    variables = {
        name: variable(array, "step", better=better[name] or "unknown")
        for name, array in metrics.items()
    }
    variables["diverged_at"] = variable(diverged_at)
    if overflowed is not None and overflowed.any():
        variables["overflowed"] = variable(np.asarray(overflowed, bool))
    if steps_to_target is not None:
        variables["steps_to_target"] = variable(steps_to_target, better="lower")
    if gradient_evaluations is not None:
        variables["gradient_evaluations"] = variable(gradient_evaluations)
    if evaluations_to_target is not None:
        variables["evaluations_to_target"] = variable(evaluations_to_target, better="lower")
    if params is not None:
        variables["params"] = variable(params, "step", "coordinate")
    if final_params is not None:
        variables["final_params"] = variable(final_params, "coordinate")

    coords, description = run_coordinates(entries, seeds, steps)
    attrs = {FORMAT_ATTRIBUTE: FORMAT_VERSION, **attrs, "entries": description, "leaves": leaves}
    if problems is not None:
        swept = [name for space in problems.values() for name in space.swept]
        settings, attrs["problems"] = coordinates.flatten(problems, "problem", swept)
        coords = {**_problem_labels(problems), **coords, **settings}
    return xr.Dataset(variables, coords, storable_attrs(attrs))


def run_coordinates(
    entries: Mapping[str, Space], seeds: np.ndarray, steps: np.ndarray
) -> tuple[dict[str, Any], str]:
    """The coordinates along `config`, `seed` and `step`, and the attribute `entries`."""
    sizes = [space.size for space in entries.values()]
    arguments = [name for space in entries.values() for name in space.names]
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


def _problem_labels(problems: Mapping[str, Space]) -> dict[str, Any]:
    if list(problems) == [""]:
        return {"problem": np.arange(problems[""].size)}
    labels = [
        f"{name}[{member}]" if space.axes else name
        for name, space in problems.items()
        for member in range(space.size)
    ]
    coords = {"problem": coordinates.text_variable("problem", labels)}
    if any(space.axes for space in problems.values()):
        sizes = [space.size for space in problems.values()]
        coords["problem_name"] = coordinates.text_variable("problem", problems, sizes)
    return coords
