"""The Dataset of a tuning, which docs/comparing.md describes, and reading it back."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._results import coordinates, values
from jaxrace._results.schema import storable_attrs
from jaxrace._results.space import label_name
from jaxrace._study.findings import Finding
from jaxrace._study.halving import possible_regret
from jaxrace._study.ledger import RUN, Ledger
from jaxrace._study.trials import Trial


def build(ledger: Ledger, winners: Mapping[str, Trial], found: list[Finding]) -> xr.Dataset:
    searches = ledger.searches
    trials = [(entry, trial) for entry, search in searches.items() for trial in search.trials]
    runs = np.full((len(trials), len(ledger.seeds)), np.nan, RUN)
    for row, key in zip(runs, trials, strict=True):
        row[: len(ledger.runs(*key))] = ledger.runs(*key)

    def ends(field: str, sign: int = 1) -> xr.Variable:
        both = sign * np.stack([runs[f"{field}_start"], runs[field]], axis=-1)
        return xr.Variable(
            ("config", "seed", "step"), both, {"better": "lower" if sign > 0 else "higher"}
        )

    ranking = ends("cost", ledger.signs["cost"])
    variables = {
        "loss": ends("loss"),
        ledger.metric: ranking[..., -1] if ledger.metric == "steps_to_target" else ranking,
        "diverged_at": (
            ("config", "seed"),
            np.nan_to_num(runs["diverged_at"], nan=-1).astype("i4"),
        ),
    }
    if (overflowed := runs["overflowed"] > 0).any():
        variables["overflowed"] = (("config", "seed"), overflowed)
    arguments = [searches[entry].arguments(trial) for entry, trial in trials]
    coords = {
        "config": np.arange(len(trials)),
        "seed": np.asarray(ledger.seeds, np.int64),
        "step": [0, ledger.steps],
        "entry": coordinates.text_variable("config", (entry for entry, _ in trials)),
    }
    for name in dict.fromkeys(name for search in searches.values() for name in search.names):
        coords |= _argument_coordinates(name, arguments)
    description = {
        entry: {
            "axes": [search.names],
            "winner": trials.index((entry, winners[entry])),
            "doubt": max(
                [
                    possible_regret(ledger, entry, winners[entry]),
                    *(f.doubt for f in found if f.entry == entry),
                ]
            ),
            "best": {k: values.encode(v) for k, v in search.arguments(winners[entry]).items()},
        }
        for entry, search in searches.items()
    }
    attrs = {
        **{name: value for name, value in ledger.attrs.items() if name not in ("keep", "path")},
        "steps": ledger.steps,
        "metric": ledger.metric,
        "steps_run": ledger.racing.steps_run,
        "entries": description,
        "findings": found,
    }
    return xr.Dataset(variables, coords, storable_attrs(attrs))


def winners_of(data: xr.Dataset) -> dict[str, int]:
    """Each entry's best `config`."""
    return {entry: each["winner"] for entry, each in json.loads(data.attrs["entries"]).items()}


def doubts_of(data: xr.Dataset) -> dict[str, float]:
    """How much better each entry might have scored with luckier or finer tuning."""
    return {entry: each["doubt"] for entry, each in json.loads(data.attrs["entries"]).items()}


def stored_best(data: xr.Dataset) -> dict[str, dict[str, Any]]:
    return {
        entry: {name: values.decode(value) for name, value in each["best"].items()}
        for entry, each in json.loads(data.attrs["entries"]).items()
    }


def findings_of(data: xr.Dataset) -> list[Finding]:
    return [Finding(*fields) for fields in json.loads(data.attrs["findings"])]


def _argument_coordinates(name: str, arguments: list[dict[str, Any]]) -> dict[str, Any]:
    """As in a race: numbers with NaN elsewhere, and text for the values that are not numbers."""
    numbers = np.array([a[name] if values.is_number(a.get(name)) else np.nan for a in arguments])
    labels = [
        "" if name not in a or values.is_number(a[name]) else values.label(a[name])
        for a in arguments
    ]
    text = coordinates.text_variable("config", labels)
    if np.isnan(numbers).all():
        return {name: text}
    numeric = {name: xr.Variable("config", numbers.astype(np.float64))}
    return {**numeric, label_name(name): text} if any(labels) else numeric
