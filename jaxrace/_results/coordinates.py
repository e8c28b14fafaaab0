"""Sweeps as flat coordinates with a JSON description, and back again."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import numpy as np
import xarray as xr

from jaxrace import _values as value
from jaxrace._results.space import label_name, value_dims
from jaxrace._search.axes import Values
from jaxrace._search.sweep import Sweep
from jaxrace._values import NotStored


def text_variable(dim: str, labels: Iterable[str], repeats: Any = 1) -> xr.Variable:
    """Text as an array of objects: eight bytes an item, however long the labels are."""
    return xr.Variable(dim, np.repeat(np.array(list(labels), object), repeats), fastpath=True)


def flatten(
    sweeps: Mapping[str, Sweep], dim: str, arguments: Iterable[str]
) -> tuple[dict[str, xr.Variable], str]:
    """Coordinates along `dim` for the given arguments, and a description of the sweeps.

    Swept arrays of numbers, which may be long, are held by the coordinates alone. The description
    holds every other value, and the axes.
    """
    coordinates: dict[str, xr.Variable] = {}
    in_coordinates = set()
    for argument in dict.fromkeys(arguments):
        given = {name: sweep.values(argument) for name, sweep in sweeps.items()}
        shape = next((v.shape[1:] for v in given.values() if _is_exact_array(v)), ())
        numbers = {name: _numbers(values, shape) for name, values in given.items()}
        in_coordinates |= {
            (name, argument)
            for name, values in given.items()
            if _is_exact_array(values) and values.shape[1:] == shape
        }
        has_numbers = any(found.any() for _, found in numbers.values())
        if has_numbers:
            floats = {name: floats for name, (floats, _) in numbers.items()}
            dims = (dim, *value_dims(argument, len(shape)))
            coordinates[argument] = xr.Variable(dims, _spread(sweeps, argument, floats, np.nan))
        if not all(found.all() for _, found in numbers.values()):
            labels = {name: _labels(given[name], found) for name, (_, found) in numbers.items()}
            coordinates[label_name(argument) if has_numbers else argument] = xr.Variable(
                dim, _spread(sweeps, argument, labels, ""), fastpath=True
            )

    def describe_axis(name: str, axis: Mapping[str, Values]) -> dict[str, Any]:
        return {
            argument: np.asarray(values).dtype.name
            if (name, argument) in in_coordinates
            else value.encode(list(values))
            for argument, values in axis.items()
        }

    description = {
        name: {
            "shape": sweep.shape,
            "axes": [describe_axis(name, axis) for axis in sweep.axes],
            "constants": {key: value.encode(item) for key, item in sweep.constants.items()},
        }
        for name, sweep in sweeps.items()
    }
    return coordinates, json.dumps(description)


def swept_arguments(data: xr.Dataset, of: str = "entries") -> dict[str, list[str]]:
    """The names that each of the "entries" or "problems" sweeps, in the order of the race."""
    return {
        entry: [argument for axis in description["axes"] for argument in axis]
        for entry, description in json.loads(data.attrs[of]).items()
    }


def entry_configs(data: xr.Dataset, entry: str) -> range:
    """The `config` labels that the race gave to an entry."""
    start = 0
    for name, description in json.loads(data.attrs["entries"]).items():
        stop = start + math.prod(description["shape"])
        if name == entry:
            return range(start, stop)
        start = stop
    raise KeyError(entry)


def stored_sweep(data: xr.Dataset, entry: str) -> Sweep:
    """An entry's sweep as far as the Dataset holds it; see `NotStored` for the rest."""
    description = json.loads(data.attrs["entries"])[entry]
    configs, labels = entry_configs(data, entry), data["config"].values
    positions = np.flatnonzero((labels >= configs.start) & (labels < configs.stop))
    shape = description["shape"]
    along_axes = np.unravel_index(labels[positions] - configs.start, shape) if shape else ()

    def restore(argument: str, stored: Any, size: int, along: np.ndarray) -> Values:
        if isinstance(stored, list):
            return tuple(value.decode(stored))
        coordinate = data[argument].values
        values = np.zeros((size, *coordinate.shape[1:]), stored)
        values[along] = coordinate[positions]
        return values

    return Sweep(
        NotStored(f"The factory of {entry!r}"),
        tuple(
            {argument: restore(argument, stored, size, along) for argument, stored in axis.items()}
            for axis, size, along in zip(description["axes"], shape, along_axes, strict=True)
        ),
        {key: value.decode(item) for key, item in description["constants"].items()},
    )


def argument_values(data: xr.Dataset, argument: str, positions: Any) -> np.ndarray:
    """An argument's values for display: numbers where it has them, else labels.

    `positions` index `config`, or are None for a problem's argument once that problem is selected.
    """
    values = data[argument].values[positions]
    if values.dtype == object:
        return values
    if values.ndim > 1:
        values = np.array([_row_label(row) for row in values], object)
    if label_name(argument) in data.coords:
        labels = data[label_name(argument)].values[positions]
        return np.where(labels != "", labels, values)
    return values


def swept_values(data: xr.Dataset, positions: Any) -> dict[str, np.ndarray]:
    """A leaderboard's columns for the arguments that any entry sweeps."""
    swept = swept_arguments(data).values()
    return {name: argument_values(data, name, positions) for names in swept for name in names}


def _row_label(row: np.ndarray) -> str:
    if np.isnan(row).all():
        return ""
    return np.array2string(row, threshold=6, separator=", ", formatter={"all": "{:.4g}".format})


def _is_exact_array(values: Any) -> TypeGuard[np.ndarray]:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "if":
        return False
    limit = value.LARGEST_EXACT_INTEGER
    return values.dtype.kind == "f" or bool(((values >= -limit) & (values <= limit)).all())


def _numbers(values: Values, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The values as float64 rows of the given shape, and which of them could be written so."""
    if _is_exact_array(values) and values.shape[1:] == shape:
        return np.asarray(values, np.float64), np.ones(len(values), bool)
    floats, found = np.full((len(values), *shape), np.nan), np.zeros(len(values), bool)
    for i, item in enumerate(values):
        if _is_numeric_row(item, shape):
            floats[i], found[i] = item, True
    return floats, found


def _labels(values: Values, is_number: np.ndarray) -> np.ndarray:
    """Text for the values that are not numbers."""
    if is_number.all():
        return np.full(len(values), "", object)
    return np.where(is_number, "", np.array(value.distinct_labels(values), object))


def _is_numeric_row(item: Any, shape: tuple[int, ...]) -> bool:
    if not shape:
        return value.is_number(value.to_python(item))
    is_sequence = isinstance(item, list | tuple) or getattr(item, "shape", None) == shape
    return (
        is_sequence
        and len(item) == shape[0]
        and all(_is_numeric_row(part, shape[1:]) for part in item)
    )


def _spread(
    sweeps: Mapping[str, Sweep], argument: str, given: Mapping[str, np.ndarray], absent: object
) -> np.ndarray:
    """Repeat each sweep's values of an argument over that sweep's configurations."""
    example = next(iter(given.values()))
    row = example.shape[1:]
    flat = np.full((sum(sweep.size for sweep in sweeps.values()), *row), absent, example.dtype)
    start = 0
    for name, sweep in sweeps.items():
        if len(values := given[name]):
            lengths = [len(values) if argument in axis else 1 for axis in sweep.axes]
            block = flat[start : start + sweep.size].reshape((*sweep.shape, *row))
            block[...] = values.reshape((*lengths, *row))
        start += sweep.size
    return flat
