"""Other shapes of a result: an entry's grid, earlier steps, a long table and parameter trees."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._result import lookup, schema
from jaxrace._result.names import value_dims
from jaxrace._result.schema import STATE, TO_TARGET, curve_names, keep_of, recorded, unfinished
from jaxrace._sweep import Values
from jaxrace._values import distinct_labels, is_number, label, to_python

# An argument whose values are longer arrays than this gets no columns in the long table.
_MOST_COLUMNS = 16

# The key path, shape and dtype name of each leaf, in the order of the flattened coordinates.
Leaves = Sequence[tuple[Sequence[str | int], Sequence[int], str]]


def grid(data: xr.Dataset, entry: str) -> xr.Dataset:
    """One entry, with a dimension for each of its axes in place of `config`. Nothing is copied."""
    sweep, configs = schema.stored_sweep(data, entry), schema.entry_configs(data, entry)
    part = data.sel(config=slice(configs[0], configs[-1]))
    if part.sizes["config"] != sweep.size:
        raise ValueError(f"Some configurations of {entry!r} were dropped, so they fill no grid.")

    samples = (f"sample{n}" if n > 1 else "sample" for n in itertools.count(1))
    dims: list[str] = []
    coords: dict[Any, Any] = {}
    for axis in sweep.axes:
        labels = {name: _axis_labels(values) for name, values in axis.items()}
        (name, first), *others = labels.items()
        dims.append(next(samples) if others or first.ndim > 1 else name)
        for name, values in labels.items():
            value_axes = value_dims(name, values.ndim - 1)
            coords[name] = xr.Variable((dims[-1], *value_axes), values, fastpath=True)
    for name, constant in sweep.constants.items():
        coords[name] = (
            constant if is_number(constant) or type(constant) is bool else label(constant)
        )

    def unstack(variable: xr.Variable) -> xr.Variable:
        if "config" not in variable.dims:
            return variable
        at = variable.dims.index("config")
        return xr.Variable(
            (*variable.dims[:at], *dims, *variable.dims[at + 1 :]),
            variable.values.reshape(
                (*variable.shape[:at], *sweep.shape, *variable.shape[at + 1 :])
            ),
            variable.attrs,
        )

    for key, variable in part.coords.variables.items():
        if key == "config" or "config" not in variable.dims:
            coords[key] = unstack(variable)
    variables = {key: unstack(variable) for key, variable in part.data_vars.variables.items()}
    return xr.Dataset(variables, {**coords, "entry": entry}, data.attrs)


def as_of_last_step(data: xr.Dataset) -> xr.Dataset:
    """A selection of earlier steps, without what happened after the last of them."""
    if "step" in data and (last := int(data["step"].values.max())) < data.attrs.get("steps", 0):
        data = _cut_at(data, last)
    return data if unfinished(data).any() else data.drop_vars("unfinished", errors="ignore")


def _cut_at(data: xr.Dataset, last: int) -> xr.Dataset:
    # A total for the whole run says nothing of its first part, and the state is that of its end.
    unknown = ["gradient_evaluations", *STATE]
    if unfinished(data).any():
        unknown += [*TO_TARGET, "final_params"]  # These are noted only when a run ends.
        marks = ~recorded(data, -1).reshape(data["diverged_at"].shape)
        data = data.assign(unfinished=(data["diverged_at"].dims, marks))
    data = data.drop_vars(unknown, errors="ignore").assign_attrs(steps=last)
    if data.attrs.pop("state_forms", None) is not None:
        data.attrs["keep"] = keep_of(data.data_vars)
    undone = {"diverged_at": data["diverged_at"].where(data["diverged_at"] <= last, -1)}
    for name in filter(data.__contains__, TO_TARGET):
        undone[name] = data[name].where(data["steps_to_target"] <= last, np.inf)
    return data.assign(undone)


def as_far_as_all_got(data: xr.Dataset) -> xr.Dataset | None:
    """The steps that every run has passed; None while some run has not begun."""
    count = bisect.bisect(
        range(data.sizes["step"]), False, key=lambda i: not recorded(data, i).all()
    )
    return as_of_last_step(data.isel(step=slice(count))) if count else None


def long_table(data: xr.Dataset, steps: int | Iterable[int] | None) -> pd.DataFrame:
    """One row for each run and step, one column for each label and metric."""
    if steps is not None:
        data = data.isel(step=lookup.step_positions(data, steps))
    data = data.drop_vars(STATE, errors="ignore")
    dims = list(data[curve_names(data)[0]].dims)
    for name, variable in list(data.coords.variables.items()):
        if variable.ndim > 1 and variable[0].size <= _MOST_COLUMNS:
            parts = {
                f"{name}{list(index)}": variable[:, *index]
                for index in np.ndindex(variable.shape[1:])
            }
            data = data.assign_coords(parts)
    data = data.drop_dims([dim for dim in data.dims if dim not in dims])
    labels = [name for name in data.coords if name not in ("entry", "seed", "step")]
    columns = ["entry", *labels, "seed", "step", *data.data_vars]
    return data.to_dataframe(dim_order=dims).reset_index()[columns]


def _axis_labels(values: Values) -> np.ndarray:
    """Numbers, flags, strings and None as themselves, so that `.sel` takes them; else labels."""
    if isinstance(values, np.ndarray):
        return values
    items = [to_python(item) for item in values]
    if all(map(is_number, items)) or all(type(item) is bool for item in items):
        return np.array(items)
    labels = [
        item if item is None or type(item) in (bool, int, float, str) else text
        for item, text in zip(items, distinct_labels(items), strict=True)
    ]
    return np.array(labels, object)


def unflatten(vector: np.ndarray, leaves: Leaves) -> Any:
    """Nested dicts and lists of NumPy arrays, or one array if the parameters were one."""
    arrays, start = [], 0
    for path, shape, dtype in leaves:
        stop = start + math.prod(shape)
        part = vector[start:stop] if np.dtype(dtype).kind == "c" else vector[start:stop].real
        arrays.append((path, part.reshape(shape).astype(dtype)))
        start = stop
    return _nest(arrays)


def _nest(arrays: Sequence[tuple[Sequence[str | int], np.ndarray]]) -> Any:
    children: dict[str | int, list[Any]] = {}
    for path, array in arrays:
        if not path:
            return array
        children.setdefault(path[0], []).append((path[1:], array))
    tree = {key: _nest(child) for key, child in children.items()}
    return list(tree.values()) if list(tree) == list(range(len(tree))) else tree
