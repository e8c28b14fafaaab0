"""Whether the runs of two results may stand side by side."""

import json
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxrace._fingerprint import fingerprint
from jaxrace._result.schema import (
    aim_of,
    curve_names,
    default_metric,
    default_metrics,
    entry_configs,
    is_from_first_release,
    watched_names,
)
from jaxrace._sweep import Sweep, Values
from jaxrace._values import identities, is_opaque, listing

# Loose enough for two devices, and for a network in bfloat16.
_SAME_START = 1e-2


class Entry(NamedTuple):
    """What one result knows of an entry. Whatever it does not know is empty."""

    sweep: Sweep
    positions: np.ndarray  # of its configurations in the result
    members: np.ndarray  # the numbers of those in the sweep
    digests: list[str]  # of each static group's traced mathematics, in order
    factory: str | None  # a fingerprint of the code
    objects: dict[str, str | None]  # those of its schedules and the like


def entry_of(data: xr.Dataset, name: str, sweep: Sweep, positions: np.ndarray) -> Entry:
    members = data["config"].values[positions] - entry_configs(data, name).start
    digests = json.loads(data.attrs.get("entry_digests", "{}")).get(name) or []
    code = json.loads(data.attrs.get("entry_fingerprints", "{}")).get(name, {})
    objects = code.get("objects", {})
    # Objects that look alike are numbered, so with some dropped the numbers mean others.
    is_whole = objects.keys() == opaque_arguments(sweep).keys()
    factory = code.get("factory") if is_whole else None
    return Entry(sweep, positions, members, digests if all(digests) else [], factory, objects)


def entry_fingerprints(factory: Any, sweep: Sweep) -> dict[str, Any]:
    """Those of a factory, and of the arguments that a file holds only as labels."""
    objects = {key: fingerprint(value) for key, value in opaque_arguments(sweep).items()}
    return {"factory": fingerprint(factory), "objects": objects}


def opaque_arguments(sweep: Sweep) -> dict[str, Any]:
    """The values that a file holds only as labels, by their argument and identity."""
    return {
        f"{name} {key}": value
        for name in sweep.names
        if not isinstance(values := sweep.values(name), np.ndarray)
        for key, value in zip(identities(values), values, strict=True)
        if is_opaque(key)
    }


def race_difference(a: xr.Dataset, b: xr.Dataset) -> str | None:
    """How two races differ in their problem or their rules, if they do."""
    digests = [data.attrs.get("problem_digest") for data in (a, b)]
    is_same_problem = None not in digests and digests[0] == digests[1]
    facts = [_facts(data) for data in (a, b)]
    for name in facts[0]:
        if facts[0][name] != facts[1][name] and not (name == "problem" and is_same_problem):
            return f"they differ in {name}: {facts[0][name]} and {facts[1][name]}"
    for key, values in a.coords.variables.items():
        if "problem" in values.dims and not (key in b.coords and values.equals(b[key].variable)):
            return f"they differ in the values of {key!r} along the problem dimension"
    if a.attrs.get("problems") != b.attrs.get("problems"):
        return "their problems were swept with different arguments"
    if not is_same_problem and (difference := _scoring_difference(a, b)):
        return difference
    if not is_same_problem and (losses := _different_starts(a, b)):
        return f"their problems differ: one seed's loss starts at {losses[0]:g} and {losses[1]:g}"
    if not is_same_problem and None not in digests:
        return f"their problems differ in function, start, noise, data or batches{_versions(a, b)}"
    codes = [data.attrs.get("problem_fingerprint") for data in (a, b)]
    if None not in codes and codes[0] != codes[1]:
        return "their problems call Python code, and differ in that code or in what it reads"
    if _resolve_targets_differently(a, b):
        return (
            "they looked for the target at different recorded steps. Race both with the same "
            "`record=`"
        )
    return None


def can_check_problem(a: xr.Dataset, b: xr.Dataset) -> bool:
    hashes = "problem_digest", "problem_fingerprint"
    return any(name in a.attrs and name in b.attrs for name in hashes)


def entry_difference(
    name: str, entries: tuple[Entry, Entry], a: xr.Dataset, b: xr.Dataset
) -> str | None:
    """Why two entries of one name cannot be taken for one factory's, if they cannot."""
    first, second = entries
    if set(first.sweep.names) != set(second.sweep.names) or first.sweep.given != second.sweep.given:
        listed = [listing([*entry.sweep.names, *entry.sweep.given]) or "none" for entry in entries]
        return (
            f"{name!r} has different arguments: {listed[0]} in one and {listed[1]} in the other. "
            "Give both sweeps the same arguments, or the entries different names"
        )
    if trace_alike(first, second):
        return None
    # Code can read what no fingerprint sees, such as a file, so the traces have the last word.
    is_same_sweep = first.sweep.swept == second.sweep.swept and all(
        _are_equal(first.sweep.values(n), second.sweep.values(n)) for n in first.sweep.names
    )
    if is_same_sweep and first.digests and second.digests:
        return (
            f"{name!r} is not the same optimizer in both{_versions(a, b)}. Different optimizers "
            "need different names"
        )
    if have_one_factory(first, second):
        return None
    if first.factory and second.factory:
        reason = "its factories, what they read, or schedules that look alike differ"
    else:
        reason = "one of them has no fingerprint of its factory, as in a result of jaxrace 0.1.0"
    return (
        f"{name!r} is not the same optimizer in both, as far as can be shown: its traced "
        f"mathematics does not match, and {reason}{_versions(a, b)}. Give the entries different "
        "names, or race them as one sweep"
    )


def trace_alike(a: Entry, b: Entry) -> bool:
    """Whether the mathematics is the same, and only the values of swept numbers may differ."""
    if not a.digests or a.sweep.swept != b.sweep.swept:
        return False
    if not all(_are_equal(a.sweep.values(n), b.sweep.values(n)) for n in a.sweep.constants):
        return False
    if set(a.digests) == set(b.digests) == {a.digests[0]}:
        return True
    # Nothing says which hash is which group's, so the groups must come in the same order.
    return a.digests == b.digests and _groups(a.sweep) == _groups(b.sweep)


def have_one_factory(a: Entry, b: Entry) -> bool:
    """Whether the code is the same, so that any arguments may differ."""
    shared = a.objects.keys() & b.objects.keys()
    pairs = [(a.factory, b.factory), *((a.objects[key], b.objects[key]) for key in shared)]
    return all(first is not None and first == second for first, second in pairs)


def _scoring_difference(a: xr.Dataset, b: xr.Dataset) -> str | None:
    examples = [data.attrs.get("examples") for data in (a, b)]
    are_old = [is_from_first_release(data) for data in (a, b)]
    if are_old[0] != are_old[1] and (any(examples) or curve_names(a)[1:]):
        return (
            "jaxrace 0.1.0 ran one of them, and may have scored a sample of the data where the "
            "other scored other examples, or all. Race the older one again"
        )
    if all(examples) and examples[0] != examples[1]:
        return "they were scored on different numbers of examples"
    return None


def _facts(data: xr.Dataset) -> dict[str, str]:
    metrics = sorted(
        f"{name} ({data[name].attrs['better']} is better)" if name != "loss" else "loss"
        for name in curve_names(data)
        if name not in watched_names(data)
    )
    return {
        "the number of problems": str(data.sizes.get("problem", "a single one")),
        "problem": repr(data.attrs.get("problem")),
        "steps": str(data["step"].values[-1]),
        "dtype": str(data.attrs.get("dtype", data[default_metric(data)].dtype)),
        "target": aim_of(data.attrs),
        "stop": str(bool(data.attrs.get("stop"))),
        "metrics": f"[{', '.join(metrics)}]",
        "the metrics that rank": listing(dict.fromkeys(default_metrics(data))),
    }


def _groups(sweep: Sweep) -> list[list[Any]]:
    """Each swept argument's distinct values in order, with None standing for every number."""

    def keys(values: Values) -> list[Any]:
        if isinstance(values, np.ndarray):
            return [None]
        return list(dict.fromkeys(None if isinstance(k, float) else k for k in identities(values)))

    return [keys(sweep.values(name)) for name in sweep.swept]


def _are_equal(a: Values, b: Values) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    return identities(a) == identities(b)


def _different_starts(a: xr.Dataset, b: xr.Dataset) -> tuple[float, float] | None:
    """Two first losses that should be equal and are not."""
    if any("default_metrics" in data.attrs for data in (a, b)):
        return None  # With the user's own step, the start may depend on the entry.
    seeds = np.intersect1d(a["seed"], b["seed"])
    first, second = (
        data["loss"].isel(config=0, step=0).sel(seed=seeds).values.ravel() for data in (a, b)
    )
    differing = np.flatnonzero(~np.isclose(first, second, rtol=_SAME_START, atol=0))
    return (first[differing[0]], second[differing[0]]) if len(differing) else None


def _resolve_targets_differently(a: xr.Dataset, b: xr.Dataset) -> bool:
    """Whether the target was seen only at recorded steps, as on data, and those differ."""
    if "steps_to_target" not in a or np.array_equal(a["step"], b["step"]):
        return False
    is_coarse = False
    for data in (a, b):
        reached, steps = data["steps_to_target"].values, data["step"].values
        reached = reached[np.isfinite(reached)]
        if not np.isin(reached, steps).all():
            return False
        is_coarse |= len(steps) <= steps[-1] and bool(reached.any())
    return is_coarse


def _versions(a: xr.Dataset, b: xr.Dataset) -> str:
    changed = [
        f"{name} {a.attrs.get(name)} and {b.attrs.get(name)}"
        for name in ("jax", "optax", "jaxrace")
        if a.attrs.get(name) != b.attrs.get(name)
    ]
    return f", perhaps because they ran under {', '.join(changed)}" if changed else ""
