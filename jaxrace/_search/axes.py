"""The values that one argument of a sweep takes."""

import itertools
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrace._arguments import as_float64, as_real, finite_number, whole_number

# Floats are one float64 array with a row for each value, and ints one int64 array. Anything else is
# a tuple, as is a mix of the two, so that each keeps its type.
Values = np.ndarray | tuple[Any, ...]

# Five times the ten million runs of the largest benchmark.
MOST_VALUES = 50_000_000
# An iterator's size is learned only by drawing from it, and it may never end.
_MOST_DRAWN = 1_000_000


@dataclass(frozen=True, eq=False)
class Axis:
    values: Any


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any


def axis(values: Iterable[Any]) -> Axis:
    """Sweep over the items of `values`, whatever they are: tuples, or the rows of an array."""
    if isinstance(values, str | set | frozenset) or not np.iterable(values):
        raise TypeError(f"axis takes a list or an array of values, not {values!r}.")
    if isinstance(values, Sized):
        _check_length("An axis", values)
        return Axis(values if hasattr(values, "ndim") or type(values) is range else list(values))
    drawn = list(itertools.islice(values, _MOST_DRAWN + 1))
    if len(drawn) > _MOST_DRAWN:
        raise ValueError(
            f"axis takes at most {_MOST_DRAWN:,} values from an iterator. Pass a list or an array."
        )
    return Axis(drawn)


def fixed(value: object) -> Fixed:
    """Pass `value` whole to every configuration, even if it is a list or an array."""
    return Fixed(value)


def grid(lo: float, hi: float, n: int) -> np.ndarray:
    """`n` evenly spaced values from `lo` to `hi`, both included."""
    ends = finite_number("lo", lo), finite_number("hi", hi)
    values = np.linspace(*ends, axis_size("n, the size of a grid,", n))
    return _tidy(values, np.abs(values).max(), *ends)


def log_grid(lo: float, hi: float, n: int) -> np.ndarray:
    """`n` values from `lo` to `hi`, both included, each a constant multiple of the last."""
    ends = finite_number("lo", lo), finite_number("hi", hi)
    if min(ends) <= 0:
        raise ValueError(f"log_grid needs positive ends, not {lo!r} and {hi!r}.")
    values = np.geomspace(*ends, axis_size("n, the size of a grid,", n))
    return _tidy(values, values, *ends)


def axis_size(name: str, n: Any) -> int:
    """`n` as the number of values on an axis, checked before any is made."""
    if (size := whole_number(name, n)) > MOST_VALUES:
        raise ValueError(
            f"{name} is {size:,}, and an axis holds at most {MOST_VALUES:,} values. Use fewer."
        )
    return size


def _check_length(name: str, values: Sized) -> None:
    # `len` overflows on a long enough range.
    if values[MOST_VALUES:] if isinstance(values, range) else len(values) > MOST_VALUES:
        raise ValueError(
            f"{name} has more than the {MOST_VALUES:,} values that an axis holds. Use fewer."
        )


def _tidy(values: np.ndarray, size: np.ndarray, lo: float, hi: float) -> np.ndarray:
    """Round to 14 digits of `size`, so that a label reads 0.3 and not 0.30000000000000004."""
    scale = 10.0 ** np.clip(13 - np.floor(np.log10(np.maximum(size, 1e-300))), 0, 300)
    # Only powers of ten up to 1e22 are exact.
    tidy = np.where(scale <= 1e22, np.round(values * scale) / scale, values)
    tidy[-1], tidy[0] = hi, lo
    return tidy


def as_values(name: str, given: Any, rows_are_points: bool) -> Values:
    """The values of an axis in their stored form, refusing an empty axis or a NaN."""
    _check_length(f"The grid of {name}", given)
    if len(given) == 0:
        raise ValueError(f"The grid of {name} is empty. Give it at least one value.")
    values = _as_numbers(given, rows_are_points)
    if values is None:
        items = given.tolist() if hasattr(given, "tolist") else given
        mixed = tuple(_as_python(item) for item in items)
        if not any(isinstance(item, float) and np.isnan(item) for item in mixed):
            return mixed
    elif not np.isnan(values).any():
        return values
    raise ValueError(f"The grid of {name} holds NaN. Every value must be a number.")


def _as_numbers(given: Any, rows_are_points: bool) -> np.ndarray | None:
    if not hasattr(given, "ndim"):
        kinds = set(map(type, given))
        if not kinds <= {int, float}:
            given = [_as_python(item) for item in given]
            kinds = {type(as_real(item)) for item in given}
        if type(None) in kinds:
            are_arrays = rows_are_points or all(hasattr(item, "ndim") for item in given)
            if not (are_arrays and len(set(map(np.shape, given))) == 1):
                return None
        elif int in kinds and len(kinds) > 1:
            return None
    array = np.asarray(given)
    if array.dtype.kind in "iu":
        return array.astype(np.int64) if array.max(initial=0) < 2**63 else None
    return as_float64(array) if array.dtype.kind in "fV" else None


def _as_python(item: Any) -> Any:
    if getattr(item, "shape", None) != ():
        return item
    return float(as_float64(item)) if isinstance(as_real(item), float) else item.item()
