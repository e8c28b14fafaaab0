"""From a race to its flat Dataset. docs/results.md describes it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._result import schema as coordinates
from jaxrace._result.names import OVERFLOWED, Output
from jaxrace._result.schema import FORMAT_ATTRIBUTE, FORMAT_VERSION, run_coordinates, storable_attrs
from jaxrace._sweep import Sweep


def build_labels(
    entries: Mapping[str, Sweep],
    problems: Mapping[str, Sweep] | None,
    seeds: np.ndarray,
    steps: np.ndarray,
    attrs: Mapping[str, object],
) -> xr.Dataset:
    """A race's coordinates and attributes. The names must have passed `check_names`."""
    coords, description = run_coordinates(entries, seeds, steps)
    attrs = {FORMAT_ATTRIBUTE: FORMAT_VERSION, **attrs, "entries": description}
    if problems is not None:
        swept = [name for space in problems.values() for name in space.swept]
        settings, attrs["problems"] = coordinates.flatten(problems, "problem", swept)
        coords = {**_problem_labels(problems), **coords, **settings}
    return xr.Dataset(coords=coords, attrs=storable_attrs(attrs))


def with_variables(
    labels: xr.Dataset, outputs: Iterable[Output], arrays: Mapping[str, np.ndarray]
) -> xr.Dataset:
    """Add the engine's arrays, without copying them. Each begins with (problem, config, seed)."""
    variables = {}
    for name, _, _, dims, better in outputs:
        if name != OVERFLOWED.name or arrays[name].any():
            attrs = {"better": better} if better else None
            whole = xr.Variable(("problem", "config", "seed", *dims), arrays[name], attrs)
            variables[name] = whole if "problem" in labels.dims else whole[0]
    return labels.assign(variables)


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
