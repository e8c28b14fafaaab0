"""`merge`: one result from several that add entries, configurations or seeds."""

import functools
import itertools
import json
import math
import warnings
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._result import comparable, lookup, schema
from jaxrace._result.comparable import Entry
from jaxrace._result.landscape import Frame, Landscape
from jaxrace._result.names import Cost, check_names
from jaxrace._result.result import Result, Source
from jaxrace._sweep import Sweep, Values
from jaxrace._values import (
    NotStored,
    cell,
    counted,
    identities,
    is_number,
    label,
    listing,
    to_python,
)

_KEPT = {"params", "final_params"}
# A result stores these only if it has something to say.
_OPTIONAL = (
    "overflowed",
    "step_budget",
    "gradient_evaluations",
    "evaluations_to_target",
    "evaluations_so_far",
)


class _Placement(NamedTuple):
    """Where one result's configurations and seeds lie in the merged one."""

    configs: np.ndarray
    seeds: np.ndarray


def merge(*results: Result | Iterable[Result]) -> Result:
    """Join results that add entries, configurations or seeds on the same problem and steps.

    Every configuration must end up with every seed. A run that several results hold is counted
    once, and taken from the first. The merged result has the recorded steps and the kept
    parameters and states that all of them have.

    Args:
        *results: Live or loaded results, or one list of them.

    Raises:
        ValueError: If the results are not comparable, or runs are missing. It says which.

    Example:
        >>> import jaxrace
        >>> bowl, sgd = jaxrace.problems.bowl(noise=0.1), {"SGD": jaxrace.sgd(0.05)}
        >>> halves = [jaxrace.race(bowl, sgd, steps=9, seeds=s) for s in ([0, 1], [2, 3])]
        >>> jaxrace.merge(halves).data.seed.values.tolist()
        [0, 1, 2, 3]
    """
    parts = _as_results(results)
    datasets, forms = _with_common_forms([part.data for part in parts])
    known = [_entries_of(part) for part in parts]
    _refuse_differences(datasets, known)
    entries, configs = _unite_entries(datasets, known)
    check_names(entries, None, ())

    seeds = datasets[0]["seed"].values
    if not all(np.isin(data["seed"], seeds).all() for data in datasets):
        seeds = np.unique(np.concatenate([data["seed"] for data in datasets]))
    steps = functools.reduce(np.intersect1d, [data["step"].values for data in datasets])
    coords, description = schema.run_coordinates(entries, seeds, steps)
    merged = xr.Dataset(coords=coords)
    placements = [
        _Placement(places, merged.indexes["seed"].get_indexer(data["seed"].values))
        for places, data in zip(configs, datasets, strict=True)
    ]
    owners = _owners(merged, entries, placements)

    variables = {
        name: _join([_variable(data, name, steps) for data in datasets], placements, owners.shape)
        for name in _common_variables(datasets)
    }
    if "step_budget" in variables and np.ptp(variables["step_budget"].values, axis=-1).any():
        raise ValueError("The results cannot be merged: a configuration has other steps in each.")
    problems = {k: v for k, v in datasets[0].coords.variables.items() if "problem" in v.dims}
    attrs = (
        _attrs(datasets, variables)
        | {"entries": description, "state_forms": forms}
        | _entry_hashes(known, entries)
    )
    data = xr.Dataset(variables, {**problems, **coords}, schema.storable_attrs(attrs))

    sources = [part._source for part in parts]
    costs = {
        (problem, int(placement.configs[config])): cost
        for part, placement in zip(parts, placements, strict=True)
        for (problem, config), cost in part._costs.items()
    }
    if any(sources):
        source = _Sources(sources, placements, owners)
        return Result(data, entries=entries, source=source, costs=costs)
    stored = [(k, v) for part in parts for k, v in part._landscapes.items() if v is not None]
    widest = dict(sorted(stored, key=lambda item: np.ptp(item[1].window, 0).prod()))
    return Result(data, entries=entries, landscapes=widest, costs=costs)


class _Sources:
    """Sends each question to the race that can answer it. At least one must be live."""

    def __init__(
        self, sources: Sequence[Source | None], placements: Sequence[_Placement], owners: np.ndarray
    ) -> None:
        self._sources, self._placements, self._owners = sources, placements, owners
        self._live = next(source for source in sources if source is not None)

    def final_params(self, problem: int, config: int, seed: int) -> Any:
        owner = self._owners[config, seed]
        source, placement = self._sources[owner], self._placements[owner]
        if source is None:
            raise ValueError(
                "That run comes from a loaded result, so it cannot be run again, and not every "
                'merged result kept parameters. Pass keep="final" to each `race`.'
            )
        return source.final_params(
            problem,
            int(np.argmax(placement.configs == config)),
            int(np.argmax(placement.seeds == seed)),
        )

    def unflatten(self, problem: int, config: int, vector: np.ndarray) -> Any:
        # Where only a loaded result has that entry, any other has parameters of the same form.
        source, config = self._holder(config) or (self._live, 0)
        return source.unflatten(problem, config, vector)

    def cost(self, problem: int, config: int) -> Cost | None:
        holder = self._holder(config)
        return holder[0].cost(problem, holder[1]) if holder else None

    def _holder(self, config: int) -> tuple[Source, int] | None:
        """A live race that has a configuration, and its position there."""
        for source, placement in zip(self._sources, self._placements, strict=True):
            if source is not None and config in placement.configs:
                return source, int(np.argmax(placement.configs == config))
        return None

    def landscape(self, problem: int, frame: Frame) -> Landscape | None:
        return self._live.landscape(problem, frame)


def _as_results(given: Sequence[Any]) -> list[Result]:
    is_list = len(given) == 1 and np.iterable(given[0]) and not isinstance(given[0], str | Mapping)
    results = list(given[0] if is_list else given)
    if not results:
        raise ValueError("There are no results to merge.")
    for number, result in enumerate(results, 1):
        if not isinstance(result, Result):
            raise TypeError(
                f"merge takes results, not {type(result).__name__}. Open files with jaxrace.load."
            )
        if schema.unfinished(result.data).any():
            raise ValueError(
                f"Result {number} has unfinished runs, so it cannot be merged. Call `race` again "
                "with its checkpoint to finish them."
            )
    return results


def _with_common_forms(
    datasets: Sequence[xr.Dataset],
) -> tuple[list[xr.Dataset], dict[str, list[str]] | None]:
    """Each entry's forms of state, and the Datasets renumbered to match, if all kept a state."""
    if not all("state" in data for data in datasets):
        return list(datasets), None
    forms: dict[str, list[str]] = {}
    renumbered = []
    for data in datasets:
        numbers, own = data["state_form"].copy(), json.loads(data.attrs["state_forms"])
        for entry, positions in lookup.entry_positions(data).items():
            forms[entry] = list(dict.fromkeys([*forms.get(entry, ()), *own[entry]]))
            new = np.array([*map(forms[entry].index, own[entry]), -1])  # -1, for none, stays.
            numbers.values[..., positions, :] = new[numbers.values[..., positions, :]]
        renumbered.append(data.assign(state_form=numbers))
    return renumbered, forms


def _entries_of(result: Result) -> dict[str, Entry]:
    return {
        name: comparable.entry_of(result.data, name, result.sweep_of(name), positions)
        for name, positions in lookup.entry_positions(result.data).items()
    }


def _refuse_differences(
    datasets: Sequence[xr.Dataset], known: Sequence[Mapping[str, Entry]]
) -> None:
    is_unchecked = False
    for i, j in itertools.combinations(range(len(datasets)), 2):
        a, b = datasets[i], datasets[j]
        is_unchecked |= not comparable.can_check_problem(a, b)
        difference = comparable.race_difference(a, b) if i == 0 or is_unchecked else None
        for name in filter(known[j].__contains__, known[i]):
            entries = known[i][name], known[j][name]
            difference = difference or comparable.entry_difference(name, entries, a, b)
        if difference:
            raise ValueError(f"Results {i + 1} and {j + 1} cannot be merged: {difference}.")
    if is_unchecked:
        warnings.warn(
            "Cannot check that the results share one problem, since it calls Python code that "
            "has no fingerprint. Nothing else shows a difference, so they are merged on trust.",
            stacklevel=3,
        )


def _unite_entries(
    datasets: Sequence[xr.Dataset], known: Sequence[Mapping[str, Entry]]
) -> tuple[dict[str, Sweep], list[np.ndarray]]:
    """Every entry's sweep, and the new position of each result's configurations."""
    entries: dict[str, Sweep] = {}
    configs = [np.empty(data.sizes["config"], np.int64) for data in datasets]
    for entry in dict.fromkeys(name for each in known for name in each):
        holders = [i for i, each in enumerate(known) if entry in each]
        first = sum(sweep.size for sweep in entries.values())
        entries[entry], places = _unite([known[i][entry] for i in holders])
        for i, place in zip(holders, places, strict=True):
            configs[i][known[i][entry].positions] = first + place
    return entries, configs


def _owners(
    merged: xr.Dataset, entries: Mapping[str, Sweep], placements: Sequence[_Placement]
) -> np.ndarray:
    """Which result each (config, seed) comes from. Refuses if there is one that none has."""
    owners = np.full((merged.sizes["config"], merged.sizes["seed"]), -1, np.int32)
    for i, placement in reversed(list(enumerate(placements))):
        owners[np.ix_(*placement)] = i
    if not (holes := owners < 0).any():
        return owners
    gaps = []
    for entry, positions in lookup.entry_positions(merged).items():
        if len(lacking := np.flatnonzero(holes[positions].any(axis=1))):
            seeds = merged["seed"].values[holes[positions].any(axis=0)]
            gaps.append(f"{entry!r} lacks seeds {listing(seeds)}")
            if len(lacking) < len(positions):
                example = entries[entry].arguments(int(lacking[0]))
                shown = ", ".join(f"{n}={_shown(example[n])}" for n in entries[entry].swept)
                gaps[-1] += f" in {counted(len(lacking), 'configuration')}, such as {shown}"
    raise ValueError(
        f"Merging would leave {counted(int(holes.sum()), 'run')} missing: {'; '.join(gaps)}. "
        "Race those too, with `seeds=[...]`, and merge all the results in one call."
    )


def _shown(value: Any) -> str:
    return cell(value) if isinstance(value, float) else label(value)


def _common_variables(datasets: Sequence[xr.Dataset]) -> list[str]:
    names = dict.fromkeys(str(name) for data in datasets for name in data.data_vars)
    common = [name for name in names if name in _OPTIONAL or all(name in d for d in datasets)]
    for name in filter(common.__contains__, schema.watched_names(datasets[0])):
        if len({data[name].isel(config=0, seed=0, step=0).shape for data in datasets}) > 1:
            raise ValueError(f"The results cannot be merged: {name!r} has other shapes in each.")
    all_kept = all(_KEPT & data.data_vars.keys() for data in datasets)
    return [*common, "final_params"] if all_kept and _KEPT.isdisjoint(common) else common


def _variable(data: xr.Dataset, name: str, steps: np.ndarray) -> xr.Variable:
    """A variable at the common steps, derived if the result had no need to store it."""
    if name in data:
        variable = data.variables[name]
        if variable.sizes.get("step", len(steps)) == len(steps):
            return variable
        return variable.isel(step=np.searchsorted(data["step"].values, steps))
    if name == "final_params":
        return data.variables["params"].isel(step=-1)
    diverged_at = data.variables["diverged_at"]
    if name == "overflowed":
        return xr.zeros_like(diverged_at, bool)
    if name == "step_budget":
        return xr.full_like(diverged_at, steps[-1])
    taken = diverged_at.copy(data=schema.steps_taken(data).reshape(diverged_at.shape))
    one_a_step = taken.where(diverged_at < 0, np.inf)
    is_plain = data.variables.get("gradient_evaluations", one_a_step) == one_a_step
    if name == "evaluations_so_far":
        so_far: Any = np.minimum(taken, xr.Variable("step", steps))
        return so_far.astype(np.float32).where(is_plain)
    if name == "gradient_evaluations":
        return one_a_step
    # Format 1 did not count a line search's work up to the target.
    arrivals = data.variables["steps_to_target"]
    return arrivals.where(is_plain | np.isinf(arrivals))


def _join(
    variables: Sequence[xr.Variable], placements: Sequence[_Placement], runs: tuple[int, ...]
) -> xr.Variable:
    first = variables[0]
    at = first.dims.index("config")
    dtype = np.result_type(*(variable.dtype for variable in variables))
    # Only states differ in length, and the shorter ones are padded.
    widths = np.max([variable.shape for variable in variables], axis=0)[at + 2 :]
    joined = np.zeros((*first.shape[:at], *runs, *widths), dtype)
    for variable, placement in reversed(list(zip(variables, placements, strict=True))):
        own = map(slice, variable.shape[at + 2 :])
        joined[*[slice(None)] * at, *np.ix_(*placement), *own] = variable.values
    return xr.Variable(first.dims, joined, first.attrs)


def _attrs(datasets: Sequence[xr.Dataset], variables: Mapping[str, xr.Variable]) -> dict[str, Any]:
    attrs = dict(datasets[0].attrs)
    for name in attrs.keys() & {"path", "device", "matmul_precision", "jax", "optax", "jaxrace"}:
        given = [str(data.attrs.get(name, "unknown")).split("+") for data in datasets]
        attrs[name] = "+".join(dict.fromkeys(itertools.chain(*given)))
    attrs["deterministic"] = all(data.attrs.get("deterministic") for data in datasets)
    given = [json.loads(data.attrs["given"]) for data in datasets if "given" in data.attrs]
    given = [own * (max(map(len, given)) // len(own)) for own in given]
    attrs["given"] = [dict(ChainMap(*each)) for each in zip(*given, strict=True)] or None
    attrs["keep"] = schema.keep_of(variables)
    if attrs["keep"] == "none":
        attrs["leaves"] = None
    for name in ("problem_digest", "problem_fingerprint"):
        if not all(name in data.attrs for data in datasets):
            attrs[name] = None
    for name in ("examples", "examples_a_step", "half_precision"):  # Format 1 lacks them.
        attrs[name] = next((data.attrs[name] for data in datasets if name in data.attrs), None)
    return attrs


def _entry_hashes(
    known: Sequence[Mapping[str, Entry]], entries: Mapping[str, Sweep]
) -> dict[str, Any]:
    """The attributes by which a later merge knows each entry, as far as they still hold."""
    digests, fingerprints = {}, {}
    for name, sweep in entries.items():
        held = [each[name] for each in known if name in each]
        merged = held[0]._replace(sweep=sweep)
        if all(comparable.trace_alike(merged, entry) for entry in held):
            digests[name] = merged.digests
        if all(comparable.have_one_factory(*pair) for pair in itertools.combinations(held, 2)):
            objects = {key: code for entry in held for key, code in entry.objects.items()}
            fingerprints[name] = {"factory": merged.factory, "objects": objects}
    return {"entry_digests": digests, "entry_fingerprints": fingerprints}


def _unite(parts: Sequence[Entry]) -> tuple[Sweep, list[np.ndarray]]:
    """A sweep with each distinct configuration once, and where each part's members lie in it.

    It is a grid if the configurations fill one, and otherwise lists them along a single axis.
    The sweeps must have the same arguments.
    """
    swept = [name for part in parts for name in part.sweep.swept]
    values, codes = {}, {}
    for name in dict.fromkeys([*swept, *parts[0].sweep.names]):
        values[name], codes[name] = _distinct_values(parts, name)
    varied = [name for name in values if name in swept or len(values[name]) > 1]
    constants = {name: values[name][0] for name in values if name not in varied}
    ends = np.cumsum([len(part.members) for part in parts])

    def along(group: Sequence[str]) -> np.ndarray:
        return _number_rows([codes[name] for name in group]) if group[1:] else codes[group[0]]

    count = along(varied).max() + 1 if varied else 1
    for groups in ([[name] for name in varied], _varied_together(parts, varied), [varied]):
        positions = [along(group) for group in groups]
        if math.prod(shape := [int(rows.max()) + 1 for rows in positions]) == count:
            break
    places = np.ravel_multi_index(positions, shape) if varied else np.zeros(ends[-1], np.int64)
    axes = []
    for group, rows in zip(groups, positions, strict=True):
        firsts = np.unique(rows, return_index=True)[1]
        axes.append({name: _take(values[name], codes[name][firsts]) for name in group})
    return replace(parts[0].sweep, axes=tuple(axes), constants=constants), np.split(
        places, ends[:-1]
    )


def _distinct_values(parts: Sequence[Entry], name: str) -> tuple[Values, np.ndarray]:
    """An argument's distinct values, and the number of its value in every member."""
    given = [part.sweep.values(name) for part in parts]
    starts = np.cumsum([0, *map(len, given)])
    used = np.concatenate(
        [start + _along(part, name) for start, part in zip(starts, parts, strict=False)]
    )
    pool: Values
    if _are_arrays_alike(given):
        pool = np.concatenate(given)
        keys = _number_rows(list(pool.reshape(len(pool), -1).T))
    else:
        pool = tuple(to_python(item) for each in given for item in each)
        keys = pd.factorize(np.array([key for v in given for key in identities(v)], object))[0]

    candidates = np.unique(used)
    if isinstance(pool, tuple):
        # A live result has the very object for which a loaded one has a placeholder.
        candidates = np.array(sorted(candidates, key=lambda i: isinstance(pool[i], NotStored)))
    kept, firsts = np.unique(keys[candidates], return_index=True)
    values, codes = _take(pool, candidates[firsts]), np.searchsorted(kept, keys[used])

    is_numeric = values.ndim == 1 if isinstance(values, np.ndarray) else all(map(is_number, values))
    if isinstance(values, tuple) and is_numeric and values[1:] and len(set(map(type, values))) == 1:
        values = np.array(values)
    has_grown = len(values) > len(np.unique(codes[: len(parts[0].members)]))
    if has_grown and is_numeric:
        order = np.argsort(values)
        values, codes = _take(values, order), np.argsort(order)[codes]
    return values, codes


def _are_arrays_alike(given: Sequence[Values]) -> bool:
    """Whether these join as one array. Single ints and floats do not, as each keeps its type."""
    arrays = [values for values in given if isinstance(values, np.ndarray)]
    forms = {array.shape[1:] or array.dtype.kind for array in arrays}
    return len(arrays) == len(given) and len(forms) == 1


def _along(part: Entry, name: str) -> np.ndarray:
    """Each member's position among an argument's values."""
    for number, axis in enumerate(part.sweep.axes):
        if name in axis:
            return np.unravel_index(part.members, part.sweep.shape)[number]
    return np.zeros(len(part.members), np.int64)


def _varied_together(parts: Sequence[Entry], names: Sequence[str]) -> list[list[str]]:
    """The names in groups, joined wherever some result has two of them on one axis."""
    leader = {name: name for name in names}
    for axis in (axis for part in parts for axis in part.sweep.axes):
        joined = [leader[name] for name in axis]
        leader = {name: joined[0] if old in joined else old for name, old in leader.items()}
    return [[name for name in names if leader[name] == x] for x in dict.fromkeys(leader.values())]


def _number_rows(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Number the distinct rows of a table in the order in which they appear."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes, distinct = pd.factorize(column)
        numbers = pd.factorize(numbers * len(distinct) + codes)[0]
    return numbers


def _take(values: Values, positions: np.ndarray) -> Values:
    if isinstance(values, np.ndarray):
        return values[positions]
    return tuple(values[position] for position in positions)
