"""`resume=` in a study: which of an earlier study's runs may stand for this one's.

A resumed study takes the same course as a new one, and only skips the runs that it already has.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._result import lookup, schema
from jaxrace._tuning.races import Races
from jaxrace._tuning.trials import Search, Trial
from jaxrace._values import listing

_PROBES = 8  # trials that are traced to know an entry by, beside one for each of its choices


def describe(
    races: Races, searches: Mapping[str, Search], metric: str, probed: Mapping[str, Any]
) -> dict[str, Any]:
    """What a tuning stores, so that a later study can reuse its runs.

    Args:
        probed: By entry, the runs that are of no trial, and so have no place in the Dataset.
    """
    probes = {entry: _probes(search) for entry, search in searches.items()}
    sweeps = {entry: searches[entry].sweep_of(trials) for entry, trials in probes.items()}
    problem, hashes = races.hashes(sweeps, metric)
    entries = {
        entry: {
            "hash": hashes[entry],
            "names": x.names,
            "probes": probes[entry],
            "trials": x.trials,
            "probed": probed[entry],
        }
        for entry, x in searches.items()
    }
    return {"problem": problem, "entries": entries}


class Earlier:
    """An earlier tuning, as far as it matches.

    Attributes:
        data: Its Dataset, on just the leading seeds that both studies have.
    """

    def __init__(
        self,
        data: xr.Dataset,
        races: Races,
        searches: Mapping[str, Search],
        metric: str,
        seeds: Sequence[int],
    ) -> None:
        _refuse_unlike_study(data, races, metric, seeds)
        theirs = data["seed"].values[: len(seeds)]
        self.data = data.isel(seed=slice(int(np.cumprod(theirs == seeds[: len(theirs)]).sum())))
        self._positions: dict[tuple[str, str], int] = {}
        self._probed: dict[tuple[str, str], list[Any]] = {}
        stored, positions = json.loads(data.attrs["reuse"]), lookup.entry_positions(data)
        entry, search = next(iter(searches.items()))
        problem, _ = races.hashes({entry: search.sweep_of(search.trials[:1])}, metric)
        if None not in (problem, stored["problem"]) and problem != stored["problem"]:
            raise ValueError(
                "Cannot resume: the earlier study had another problem. Its function, start, noise, "
                "data or precision differ, or this version of JAX traces it differently."
            )
        for entry, old in stored["entries"].items():
            if entry in searches and _is_unchanged(races, entry, searches[entry], old, metric):
                keys = ((entry, json.dumps(trial)) for trial in old["trials"])
                self._positions.update(zip(keys, positions[entry].tolist(), strict=True))
                for trial, runs in old.get("probed", ()):  # Older files have none.
                    self._probed[entry, json.dumps(trial)] = runs[: self.data.sizes["seed"]]

    def __bool__(self) -> bool:
        return bool(self._positions)

    def position(self, entry: str, trial: Trial) -> int | None:
        return self._positions.get((entry, json.dumps(trial)))

    def probed(self, entry: str, trial: Trial) -> list[tuple[float, ...]]:
        """The runs that tested an edge or a neighbour here, one for each seed."""
        return list(map(tuple, self._probed.get((entry, json.dumps(trial)), ())))


def _probes(search: Search) -> list[Trial]:
    firsts = {
        (name, search.number(trial, name)): trial
        for trial in reversed(search.trials)
        for name in search.choices
    }
    return list(dict.fromkeys([*search.trials[:_PROBES], *firsts.values()]))


def _is_unchanged(races: Races, entry: str, search: Search, old: Any, metric: str) -> bool:
    """Whether the earlier probes trace as they did then, whatever the ranges are now."""
    if old["hash"] is None or old["names"] != search.names:
        return False
    try:
        sweep = search.sweep_of(list(map(tuple, old["probes"])))
    except (IndexError, TypeError):  # Its choices are fewer, or were numbers.
        return False
    return races.hashes({entry: sweep}, metric)[1][entry] == old["hash"]


def _refuse_unlike_study(data: xr.Dataset, races: Races, metric: str, seeds: Sequence[int]) -> None:
    budgets, target = set(races.budgets.by_entry.values()), races.target
    aim = schema.aim_of({} if target is None else {"target_metric": target[0], "target": target[1]})
    is_one_length = "step_budget" not in data and len(budgets) == 1
    if "reuse" not in data.attrs:
        reason = "comes from jaxrace 0.1.0, which did not record its entries' mathematics"
    elif data.attrs["metric"] != metric:
        reason = f"was tuned for {data.attrs['metric']!r}, not {metric!r}"
    elif schema.aim_of(data.attrs) != aim or bool(data.attrs.get("stop")) != races.stops:
        reason = f"had target={schema.aim_of(data.attrs)} and stop={bool(data.attrs.get('stop'))}"
    elif data["seed"].values[0] != seeds[0]:
        reason = f"was tuned on other seeds: {listing(data['seed'].values)}"
    elif is_one_length and type(steps := budgets.pop()) is int and steps != data.attrs["steps"]:
        reason = f"had steps={data.attrs['steps']:,}, and the best settings depend on the length"
    else:
        return
    raise ValueError(f"Cannot resume: the earlier study {reason}.")
