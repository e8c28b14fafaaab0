"""The flat Dataset behind every result. docs/results.md describes it for users."""

import json
from collections.abc import Mapping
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
