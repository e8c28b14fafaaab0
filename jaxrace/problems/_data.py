"""Checking a data set, splitting it, and choosing the examples on which it is scored."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import finite_number, is_traced, whole_number
from jaxrace.problems._points import leaf_name

Split = Sequence[float] | Mapping[str, Any] | None

_SETS = {"": "training", "val_": "validation", "test_": "test"}
# Scoring 100 times on this many batches (of at least 64) costs about as much as 300 steps.
_SCORED_BATCHES, _HELD_OUT_BATCHES = 10, 4


def length(data: Any) -> int:
    return jax.tree.leaves(data)[0].shape[0]


def prepare(
    data: Any,
    batch_size: int | None,
    split: Split,
    split_seed: int,
    eval_size: int | str | None,
) -> dict[str, Any]:
    """The fields `data`, `scored` and `batch_size` of a Problem."""
    arrays = jax.tree.map_with_path(_as_array, data, is_leaf=_holds_rows)
    examples = _common_length(arrays)
    if isinstance(split, Mapping):
        arrays, members = _with_given_sets(arrays, split, split_seed)
        examples = length(arrays)
    else:
        members = split_rows(examples, split, split_seed)
    for prefix, rows in members.items():
        if not len(rows):
            raise ValueError(
                f"split={split!r} leaves the {_SETS[prefix]} set empty: {_first_leaf(arrays)} "
                f"has only {examples} examples."
            )
    training = len(members[""])
    batch = training if batch_size is None else whole_number("batch_size", batch_size)
    if batch > training:
        raise ValueError(
            f"batch_size={batch} is larger than the training set: {_first_leaf(arrays)} has "
            f"{training} training examples."
        )

    def take(rows: np.ndarray) -> Any:
        return jax.tree.map(lambda leaf: jax.device_put(leaf[np.sort(rows)]), arrays)

    train = take(members[""])
    scored, sizes = {}, _scored_sizes(eval_size, members, batch if batch < training else examples)
    for prefix, rows in members.items():
        is_whole = prefix == "" and sizes[prefix] >= training
        scored[prefix] = train if is_whole else take(rows[: sizes[prefix]])
    return {
        "data": train,
        "scored": scored,
        "set_sizes": tuple((prefix, len(rows)) for prefix, rows in members.items()),
        "batch_size": batch if batch < training else None,
    }


def split_rows(examples: int, split: Sequence[float] | None, seed: int) -> dict[str, np.ndarray]:
    """The rows of each set, shuffled, by the prefix of its scores."""
    shuffled = random_state("split_seed", seed).permutation(examples)
    return dict(zip(_SETS, np.split(shuffled, _cuts(split, examples)), strict=False))


def _with_given_sets(
    train: Any, given: Mapping[str, Any], seed: int
) -> tuple[Any, dict[str, np.ndarray]]:
    """All sets end to end, and the rows of each, for data that comes already split."""
    if "val" not in given or not given.keys() <= {"val", "test"}:
        raise ValueError(
            "A split of your own is {'val': data} or {'val': data, 'test': data}, with the "
            f"training set given as data; got the keys {list(given)}."
        )
    sets = {"": train}
    for name in sorted(given, reverse=True):
        convert = functools.partial(_as_array, root=f"split[{name!r}]")
        sets[f"{name}_"] = arrays = jax.tree.map_with_path(
            convert, given[name], is_leaf=_holds_rows
        )
        _common_length(arrays, f"split[{name!r}]")
        if _row_form(arrays) != _row_form(train):
            raise ValueError(
                f"split[{name!r}] must have the structure of data, and rows of the same shapes "
                "and kinds of number."
            )
    shuffle, first, members = random_state("split_seed", seed).permutation, 0, {}
    for prefix, arrays in sets.items():
        members[prefix], first = first + shuffle(length(arrays)), first + length(arrays)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *sets.values()), members


def _row_form(arrays: Any) -> Any:
    leaves, structure = jax.tree.flatten(arrays)
    return structure, [(leaf.shape[1:], leaf.dtype) for leaf in leaves]


def random_state(name: str, seed: int) -> np.random.RandomState:
    """RandomState, unlike Generator, promises the same stream in every release of NumPy."""
    if (seed := whole_number(name, seed, least=0)) >= 2**32:
        raise ValueError(f"{name} must be below 2**32, not {seed}.")
    return np.random.RandomState(seed)


def _scored_sizes(eval_size: Any, members: Mapping[str, np.ndarray], batch: int) -> dict[str, int]:
    if isinstance(eval_size, str) and eval_size == "all":
        return {prefix: len(rows) for prefix, rows in members.items()}
    if eval_size is not None:
        return dict.fromkeys(members, whole_number("eval_size, if it is not 'all',", eval_size))
    batch = max(batch, 64)
    held_out = {p: min(len(rows), _HELD_OUT_BATCHES * batch) for p, rows in members.items() if p}
    return {"": _SCORED_BATCHES * batch - sum(held_out.values()), **held_out}


def _cuts(split: Sequence[float] | None, examples: int) -> list[int]:
    if split is None:
        return []
    shares = [finite_number("Each share of split", share) for share in np.atleast_1d(split)]
    if len(shares) not in (2, 3) or min(shares) < 0 or abs(sum(shares) - 1) > 1e-6:
        raise ValueError(
            "split must be the shares of the training, validation and (optionally) test sets, "
            f"adding up to 1, such as (0.8, 0.2) or (0.6, 0.2, 0.2); got {split!r}."
        )
    return [round(share * examples) for share in np.cumsum(shares[:-1])]


def _holds_rows(value: Any) -> bool:
    """Whether a list or tuple is one array, and not a container of arrays such as `(x, y)`."""
    if type(value) not in (list, tuple) or not value:
        return False
    if isinstance(value[0], int | float | complex | str | np.generic):
        return True
    return isinstance(value, list) and _holds_rows(value[0])


def _as_array(path: Any, leaf: Any, root: str = "data") -> Any:
    name = leaf_name(root, path)
    if is_traced(leaf) and jnp.ndim(leaf):
        return leaf
    given = _as_numbers(name, leaf)
    dtype = jax.dtypes.canonicalize_dtype(given.dtype)
    with np.errstate(over="ignore"):
        array = given.astype(dtype, copy=False)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    bad = ~np.isfinite(array) if is_float else array != given
    if bad.any():
        where = tuple(np.argwhere(bad)[0])
        reason = f"does not fit in {dtype}" if np.isfinite(given[where]) else "is not finite"
        value = str(given[where]).replace("nan", "NaN")
        column = f" of column {leaf.columns[where[1]]!r}" if hasattr(leaf, "columns") else ""
        raise ValueError(f"{name} has {value} in row {where[0]}{column}, which {reason}.")
    return array


def _as_numbers(name: str, leaf: Any) -> np.ndarray:
    try:
        given = np.asarray(leaf)
    except ValueError:
        raise ValueError(f"The rows of {name} differ in length. Pad them to one length.") from None
    if given.ndim == 0:
        fix = " Make it dense with .toarray()." if hasattr(leaf, "toarray") else ""
        raise ValueError(
            f"{name} must be an array with one row an example, not a {type(leaf).__name__}.{fix}"
        )
    if given.dtype.kind not in "OSUMm":
        return given
    if given.dtype == object:  # as pandas gives for mixed or nullable columns
        with contextlib.suppress(TypeError, ValueError):
            return given.astype(float)
    for column in getattr(leaf, "columns", ()):
        _as_numbers(f"{name}[{column!r}]", leaf[column].to_numpy())
    raise TypeError(
        f"{name} must hold only numbers, with none missing. Fill gaps, and encode text and dates."
    )


def _common_length(arrays: Any, root: str = "data") -> int:
    lengths = {leaf_name(root, p): len(leaf) for p, leaf in jax.tree.leaves_with_path(arrays)}
    if not any(lengths.values()):
        raise ValueError(f"{root} holds no examples.")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in lengths.items())
        raise ValueError(f"Every array in {root} needs the same number of rows, but {listed}.")
    return length(arrays)


def _first_leaf(arrays: Any) -> str:
    return leaf_name("data", jax.tree.leaves_with_path(arrays)[0][0])
