"""The variables of a race, and the flat Dataset that holds them. docs/results.md describes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._result import schema as coordinates
from jaxrace._result.reshape import Leaves
from jaxrace._result.schema import FORMAT_ATTRIBUTE, FORMAT_VERSION, run_coordinates, storable_attrs
from jaxrace._sweep import Sweep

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
    entries: Mapping[str, Sweep],
    problems: Mapping[str, Sweep] | None,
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


def _problem_labels(problems: Mapping[str, Sweep]) -> dict[str, Any]:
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
