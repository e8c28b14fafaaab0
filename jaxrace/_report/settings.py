"""What a report says of how its runs were made."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._result import lookup, schema
from jaxrace._values import cell, counted, decode, label

_ATTRIBUTES = {
    "dtype": "precision",
    "matmul_precision": "matrix products",
    "device": "device",
    "jaxrace": "jaxrace",
    "jax": "JAX",
    "optax": "optax",
}
_MOST_LISTED = 6


def of_runs(data: xr.Dataset, tuning: xr.Dataset | None = None) -> dict[str, str]:
    """The settings and versions of a race or a tuning; or of a comparison's race, with `tuning`."""
    attrs = data.attrs
    budgets = np.unique(schema.budgets(data))
    found = {"steps": _listed([f"{steps:,}" for steps in budgets])}
    if metric := (attrs if tuning is None else tuning.attrs).get("metric"):
        found["tuned for"] = f"{metric} ({data[metric].attrs['better']} is better)"
    if "target" in attrs:
        found["target"] = schema.aim_of(attrs) + ", at which a run stops" * bool(attrs.get("stop"))
    if tuning is None:
        found["seeds"] = _seeds(data)
    else:
        found |= {"tuning seeds": _seeds(tuning), "fresh seeds": _seeds(data)}
    return found | {name: str(attrs[key]) for key, name in _ATTRIBUTES.items() if key in attrs}


def of_entries(
    data: xr.Dataset, best: Mapping[str, Mapping[str, Any]] | None
) -> dict[str, list[str]]:
    """Lines on what each entry tried, and on a tuning's `best` arguments or else the fixed ones."""
    described, swept = json.loads(data.attrs["entries"]), schema.swept_arguments(data)
    found = {}
    for entry, positions in lookup.entry_positions(data).items():
        lines = [_span(x, schema.argument_values(data, x, positions)) for x in swept[entry]]
        lines += ["chosen by adaptive search"] * (entry in schema.adaptive_entries(data))
        if best is None:
            kind, values = "fixed", {k: decode(x) for k, x in described[entry]["constants"].items()}
        else:
            kind, values = "best", dict(best[entry])
        if values:
            lines.append(f"{kind}: {', '.join(f'{k}={label(x)}' for k, x in values.items())}")
        if lines:
            found[entry] = lines
    return found


def of_problem(data: xr.Dataset) -> str:
    """The swept arguments of the one problem that has been selected from several."""
    names = dict.fromkeys(itertools.chain(*schema.swept_arguments(data, "problems").values()))
    values = {name: cell(schema.argument_values(data, name, None).item()) for name in names}
    return ", ".join(f"{name}={value}" for name, value in values.items() if value)


def _seeds(data: xr.Dataset) -> str:
    seeds = data["seed"].values
    is_range = len(seeds) > 2 and (np.diff(seeds) == 1).all()
    which = f"{seeds[0]} to {seeds[-1]}" if is_range else _listed(list(map(str, seeds)))
    return which + " (nothing is random)" * bool(data.attrs.get("deterministic"))


def _span(argument: str, values: np.ndarray) -> str:
    distinct = pd.unique(values)
    if distinct.dtype == object or len(distinct) <= _MOST_LISTED:
        return f"{argument}: {_listed([cell(value, 3) for value in distinct])}"
    ends = f"{cell(distinct.min(), 3)} to {cell(distinct.max(), 3)}"
    return f"{argument}: {counted(len(distinct), 'value')} from {ends}"


def _listed(texts: list[str]) -> str:
    more = len(texts) - _MOST_LISTED
    return ", ".join(texts[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
