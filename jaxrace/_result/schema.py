"""The flat Dataset behind every result, and sweeps as its coordinates. See docs/results.md."""

import json
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import xarray as xr

from jaxrace._result.names import label_name, value_dims
from jaxrace._sweep import Sweep, Values
from jaxrace._values import (
    LARGEST_EXACT_INTEGER,
    NotStored,
    decode,
    distinct_labels,
    encode,
    is_number,
    is_storable_text,
    label,
    to_python,
)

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
    hyperparameters, description = flatten(entries, "config", arguments)
    coords = {
        "config": np.arange(sum(sizes)),
        "seed": seeds,
        "step": steps,
        "entry": text_variable("config", entries, sizes),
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
    if len(names) > 1 and "problem" not in data.coords:  # A selection dropped the label.
        return names[np.argmax([has_metric(data, name) for name in names], axis=0)]
    return np.array(by_problem(data, "default_metrics"))


def by_problem(data: xr.Dataset, attribute: str) -> list[Any]:
    """For each problem, its item of an attribute that lists one for each, or one for all."""
    items = json.loads(data.attrs.get(attribute, "[null]"))
    if len(items) == 1:
        return items * data.sizes.get("problem", 1)
    # The list follows the whole race, of which this may be a selection.
    shapes = {name: each["shape"] for name, each in json.loads(data.attrs["problems"]).items()}
    by_label = dict(zip(problem_labels(shapes), items, strict=True))
    return [by_label[label] for label in np.atleast_1d(data["problem"].values)]


def budgets(data: xr.Dataset) -> np.ndarray:
    """The steps that each (problem, config, seed) run was allowed."""
    last, shape = int(data["step"].values.max()), per_run(data, "diverged_at").shape
    if "step_budget" not in data:
        return np.broadcast_to(last, shape)
    own = per_run(data, "step_budget")  # 0 in a checkpoint, for runs that have not begun
    return np.where(own > 0, np.minimum(own, last), last)


def steps_taken(data: xr.Dataset) -> np.ndarray:
    """Those, or fewer where a run stopped at its target."""
    if not (data.attrs.get("stop") and "steps_to_target" in data):
        return budgets(data)
    return np.fmin(budgets(data), per_run(data, "steps_to_target")).astype(np.int64)


def adaptive_entries(data: xr.Dataset) -> list[str]:
    """Those of a tuning whose trials were chosen by how earlier ones ended."""
    return json.loads(data.attrs.get("adaptive", "[]"))


def watched_names(data: xr.Dataset) -> list[str]:
    return [name for name in json.loads(data.attrs.get("watched", "[]")) if name in data]


def default_metric(data: xr.Dataset) -> str:
    """That of a single problem."""
    return str(default_metrics(data)[0])


def progress_metrics(data: xr.Dataset) -> np.ndarray:
    """For each problem, the metric that training itself improves: the loss, if that is trained."""
    names = default_metrics(data)
    is_validated = names == "val_loss"
    if not is_validated.any():
        return names
    return np.where(is_validated & has_metric(data, "loss"), "loss", names)


def problem_labels(shapes: Mapping[str, Sequence[int]]) -> list[str | int]:
    """The labels of the `problem` dimension, from the shape of each named sweep of problems."""
    return [
        (f"{name}[{member}]" if shape else name) if name else member
        for name, shape in shapes.items()
        for member in range(math.prod(shape))
    ]


def aim_of(attrs: Mapping[Any, Any]) -> str:
    """The target of a race with these attributes, about as it was written."""
    metric, value = attrs.get("target_metric"), attrs.get("target")
    return f"({metric!r}, {value})" if metric else str(value)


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
            else encode(list(values))
            for argument, values in axis.items()
        }

    description = {
        name: {
            "shape": sweep.shape,
            "axes": [describe_axis(name, axis) for axis in sweep.axes],
            "constants": {key: encode(item) for key, item in sweep.constants.items()},
            **({"given": dict(sweep.given)} if sweep.given else {}),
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
            return tuple(decode(stored))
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
        {key: decode(item) for key, item in description["constants"].items()},
        description.get("given", {}),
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
    row = row.ravel() if row.size > 6 else row  # A matrix would take several lines.
    return np.array2string(row, threshold=6, separator=", ", formatter={"all": "{:.4g}".format})


def _is_exact_array(values: Any) -> TypeGuard[np.ndarray]:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "if":
        return False
    limit = LARGEST_EXACT_INTEGER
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
    return np.where(is_number, "", np.array(distinct_labels(values), object))


def _is_numeric_row(item: Any, shape: tuple[int, ...]) -> bool:
    if not shape:
        return is_number(to_python(item))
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
