"""Checks on the plain arguments that users type: counts, numbers and names."""

import difflib
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxrace._values import listing


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_real(value: Any) -> int | float | None:
    """The Python number that a Python, NumPy or JAX scalar holds; None for anything else."""
    if getattr(value, "shape", None) == () and not is_traced(value):
        value = value.item()
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def finite_number(name: str, value: Any) -> float:
    number = as_real(value)
    if number is None:
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {value!r}.")
    return float(number)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int. Floats with nothing after the point, such as 1e4, count."""
    number = as_real(value)
    if number is None or number % 1 != 0 or number < least:
        kind = "a positive whole number" if least == 1 else f"a whole number from {least} up"
        error = TypeError if number is None else ValueError
        raise error(f"{name} must be {kind}, not {value!r}.")
    return int(number)


def is_list(value: Any) -> bool:
    """Whether `value` is a list, a range or a 1-D array of any library."""
    return isinstance(value, list | range) or getattr(value, "ndim", None) == 1


def as_float64(values: Any) -> np.ndarray:
    """Widen floats to the decimals that they print as, so that float32's 0.1 becomes 0.1."""
    array = np.asarray(values)
    if array.dtype in (np.float32, np.float16):
        array = array.astype(str)
    return array.astype(np.float64)


def suggestion(name: object, known: Iterable[object], most: int = 50) -> str:
    """Sentences that offer the likeliest of `known` for a misspelt `name`, and list them."""
    known, typed = list(known), str(name).lower()
    texts = {option.lower(): option for option in known if isinstance(option, str)}
    by_initials = [text for text in texts if "".join(w[:1] for w in text.split("_")) == typed]
    close = by_initials or difflib.get_close_matches(typed, texts, n=1, cutoff=0.55)
    hint = f"Did you mean {texts[close[0]]!r}? " if close else ""
    return f"{hint}Choose from {listing(known, most)}." if known else "It has none."


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
