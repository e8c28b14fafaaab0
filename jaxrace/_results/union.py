"""The configurations that several results hold for one entry, as one sweep."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxrace._search.axes import Values
from jaxrace._search.sweep import Sweep
from jaxrace._values import NotStored, identities, is_number, to_python


class Share(NamedTuple):
    """What one result holds of an entry."""

    sweep: Sweep
    members: np.ndarray  # numbers of configurations in that sweep


def unite(shares: Sequence[Share]) -> tuple[Sweep, list[np.ndarray]]:
    """A sweep with each distinct configuration once, and where each share's members lie in it.

    It is a grid if the configurations fill one, and otherwise lists them along a single axis.
    The sweeps must have the same arguments.
    """
    swept = [name for share in shares for name in share.sweep.swept]
    values, codes = {}, {}
    for name in dict.fromkeys([*swept, *shares[0].sweep.names]):
        values[name], codes[name] = _distinct_values(shares, name)
    varied = [name for name in values if name in swept or len(values[name]) > 1]
    constants = {name: values[name][0] for name in values if name not in varied}
    ends = np.cumsum([len(share.members) for share in shares])

    def along(group: Sequence[str]) -> np.ndarray:
        return _number_rows([codes[name] for name in group]) if group[1:] else codes[group[0]]

    count = along(varied).max() + 1 if varied else 1
    for groups in ([[name] for name in varied], _varied_together(shares, varied), [varied]):
        positions = [along(group) for group in groups]
        if math.prod(shape := [int(rows.max()) + 1 for rows in positions]) == count:
            break
    places = np.ravel_multi_index(positions, shape) if varied else np.zeros(ends[-1], np.int64)
    axes = []
    for group, rows in zip(groups, positions, strict=True):
        firsts = np.unique(rows, return_index=True)[1]
        axes.append({name: _take(values[name], codes[name][firsts]) for name in group})
    return Sweep(shares[0].sweep.factory, tuple(axes), constants), np.split(places, ends[:-1])


def _distinct_values(shares: Sequence[Share], name: str) -> tuple[Values, np.ndarray]:
    """An argument's distinct values, and the number of its value in every member."""
    given = [share.sweep.values(name) for share in shares]
    starts = np.cumsum([0, *map(len, given)])
    used = np.concatenate(
        [start + _along(share, name) for start, share in zip(starts, shares, strict=False)]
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
    has_grown = len(values) > len(np.unique(codes[: len(shares[0].members)]))
    if has_grown and is_numeric:
        order = np.argsort(values)
        values, codes = _take(values, order), np.argsort(order)[codes]
    return values, codes


def _are_arrays_alike(given: Sequence[Values]) -> bool:
    """Whether these join as one array. Single ints and floats do not, as each keeps its type."""
    arrays = [values for values in given if isinstance(values, np.ndarray)]
    forms = {array.shape[1:] or array.dtype.kind for array in arrays}
    return len(arrays) == len(given) and len(forms) == 1


def _along(share: Share, name: str) -> np.ndarray:
    """Each member's position among an argument's values."""
    for number, axis in enumerate(share.sweep.axes):
        if name in axis:
            return np.unravel_index(share.members, share.sweep.shape)[number]
    return np.zeros(len(share.members), np.int64)


def _varied_together(shares: Sequence[Share], names: Sequence[str]) -> list[list[str]]:
    """The names in groups, joined wherever some result has two of them on one axis."""
    leader = {name: name for name in names}
    for axis in (axis for share in shares for axis in share.sweep.axes):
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
