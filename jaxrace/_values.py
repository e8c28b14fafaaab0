"""Single values: as Python objects, as short text, and as JSON."""

import contextlib
import copy
import functools
import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

LARGEST_EXACT_INTEGER = 2**53
# A problem's sets of examples, by the prefix of their metrics' names.
SETS = {"": "training", "val_": "validation", "test_": "test"}
# Larger constants are data or weights, and would bloat the description of every result.
_LARGEST_STORED_ARRAY = 1024
_READS_AS_ANOTHER_VALUE = re.compile(r"|None|True|False|[-+]?(inf|nan|[\d.]+(e[-+]?\d+)?)|['\"].*")

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


@dataclass(frozen=True)
class NotStored:
    """Stands, in a loaded result, for an argument that a file cannot hold, such as a schedule."""

    label: str

    def __repr__(self) -> str:
        return f"<not stored: {self.label}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self.label} was not stored in the result file, which holds data and no code. "
            "Replace this argument with the original object."
        )

    __bool__ = __call__ = __float__ = __index__ = __array__ = _refuse


def is_storable_text(text: str) -> bool:
    """Whether HDF5 can hold this string: UTF-8 that no null character cuts short."""
    return re.search("[\0\ud800-\udfff]", text) is None


def to_python(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's own; anything else as it is."""
    is_scalar = isinstance(value, np.str_) or (_is_array(value) and value.shape == ())
    return value.item() if is_scalar else value


def snapshot(value: Any) -> Any:
    """A copy of the dicts, lists, sets and NumPy arrays in a value. Other objects are shared."""
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    if isinstance(value, tuple):
        items = tuple(map(snapshot, value))
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", tuple)(items)
    elif isinstance(value, dict | list):
        with contextlib.suppress(TypeError):  # A frozen subclass refuses to be filled.
            copied: Any = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                copied[key] = snapshot(value[key])
            return copied
    return value


def is_number(value: Any) -> bool:
    """Whether a float64 holds this value exactly. Flags do not count."""
    return type(value) is float or (type(value) is int and abs(value) <= LARGEST_EXACT_INTEGER)


def label(value: Any) -> str:
    """Short text for a value, the same in every process."""
    value = to_python(value)
    if isinstance(value, NotStored):
        return value.label
    if isinstance(value, str):
        is_plain = value.isprintable() and not _READS_AS_ANOTHER_VALUE.fullmatch(value)
        return str(value) if is_plain else repr(value)
    if (dtype := _as_dtype(value)) is not None:
        return dtype.name
    if _is_array(value):
        return _short.repr(value.tolist()) if value.size <= 6 else f"array{tuple(value.shape)}"
    if isinstance(value, functools.partial):
        return label(value.func)
    if callable(value) and hasattr(value, "__qualname__"):
        # A schedule is a closure, best known by the function that made it.
        text = value.__qualname__.removesuffix(".<locals>.schedule").rpartition("<locals>.")[2]
    else:
        text = re.sub(r" at 0x[0-9a-f]+", "", _short.repr(value))
    return " ".join(text.split()).encode(errors="replace").decode().replace("\0", "")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def cell(value: Any, digits: int = 4) -> str:
    """A value for a table or a legend: a number to a few digits, and NaN as nothing."""
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e7 else f"{value:.{digits}g}"


def listing(options: Iterable[object], most: int = 12) -> str:
    """The options for an error message, with the middle left out of a long list."""
    items = list(options)
    if len(items) > most:
        return f"{listing(items[: most - 2], most)}, ..., {listing(items[-1:])}"
    return ", ".join(repr(to_python(item)) for item in items)


def distinct_labels(values: Iterable[Any]) -> list[str]:
    """Labels for the values of one axis. Unlike values that look alike are numbered by position."""
    firsts: dict[tuple[str, Any], int] = {}
    numbered = []
    for position, value in enumerate(list(values)):
        text, key = label(value), identity(value)
        first = firsts.setdefault((text, id(value) if is_opaque(key) else key), position)
        numbered.append((text, first))
    counts = Counter(text for text, _ in firsts)
    return [text if counts[text] == 1 else f"{text} #{first}" for text, first in numbered]


def encode(value: Any) -> Any:
    """A value as JSON data from which `decode` rebuilds it, or else as its label."""
    value = to_python(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": encode(list(value))}
    if type(value) is dict:
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if type(value) is complex:
        return {"complex": [value.real, value.imag]}
    if (dtype := _as_dtype(value)) is not None:
        return {"dtype": dtype.name}
    if _is_array(value) and 0 < value.size <= _LARGEST_STORED_ARRAY:
        return {"array": [encode(value.tolist()), value.dtype.name]}
    return {"object": label(value)}


def identity(value: Any) -> float | str:
    """What two values share if they are equal, or look it as far as a file can tell."""
    value = to_python(value)
    return float(value) if is_number(value) else json.dumps(encode(value))


def identities(values: Iterable[Any]) -> list[Any]:
    """What tells each value from the others. Objects that look alike are told by their order."""
    alike: dict[Any, dict[int, int]] = {}
    found = []
    for item in values:
        if is_opaque(key := identity(item)):
            order = alike.setdefault(key, {})
            key = f"{key} #{order.setdefault(id(item), len(order))}"
        found.append(key)
    return found


def is_opaque(identity: float | str) -> bool:
    """Whether the value behind an `identity` is known only by its label."""
    return isinstance(identity, str) and '{"object": ' in identity


def decode(data: Any) -> Any:
    match data:
        case list():
            return [decode(item) for item in data]
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": pairs}:
            return dict(decode(pairs))
        case {"complex": parts}:
            return complex(*parts)
        case {"dtype": name}:
            return np.dtype(name)
        case {"array": [items, dtype]}:
            return np.array(decode(items), dtype)
        case {"object": text}:
            return NotStored(text)
    return data


def _is_array(value: Any) -> bool:
    """True for NumPy and JAX arrays and scalars of numbers; false for dtypes and random keys."""
    dtype = getattr(value, "dtype", None)
    return hasattr(value, "tolist") and not isinstance(value, type) and _is_numeric(dtype)


def _as_dtype(value: Any) -> np.dtype | None:
    if isinstance(value, type):
        value = np.dtype(value) if issubclass(value, np.generic) else getattr(value, "dtype", None)
    return value if _is_numeric(value) else None


def _is_numeric(dtype: Any) -> bool:
    # NumPy files bfloat16 and its relatives under the kind "V".
    return isinstance(dtype, np.dtype) and (dtype.kind in "biufc" or "float" in dtype.name)
