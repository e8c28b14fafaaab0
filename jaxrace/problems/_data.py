"""Checking a data set, splitting it, and choosing the examples on which it is scored."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxrace._arguments import finite_number, whole_number
from jaxrace._values import SETS
from jaxrace.problems import _disk
from jaxrace.problems._calls import require_function
from jaxrace.problems._points import leaf_name

Split = Sequence[float] | Mapping[str, Any] | None
EvalSize = int | str | Mapping[str, int | str] | None

_PREFIXES = {"train": "", "val": "val_", "test": "test_"}
# Enough for the shape of a training curve that ranks nothing, at the cost of a few steps.
_TRAINING_SAMPLE = 512
_WRITE_A_SAMPLER = (
    "A race compiles its loop, so it cannot call a generator or a data loader. Pass arrays, or "
    "write a sampler: a JAX function sample(key, batch_size) that returns a batch."
)


def length(data: Any) -> int:
    return len(data if isinstance(data, _disk.OnDisk) else jax.tree.leaves(data)[0])


def prepare(
    data: Any,
    batch_size: int | None,
    split: Split,
    split_seed: int,
    eval_size: EvalSize,
) -> dict[str, Any]:
    """The fields of a Problem that say what it trains on and is scored on."""
    if callable(data):
        return _prepare_sampler(data, batch_size, split, split_seed, eval_size)
    arrays = _as_arrays(data, "data")
    examples = length(arrays)
    if isinstance(split, Mapping):
        sources = _given_sets(arrays, split)
        shuffle = random_state("split_seed", split_seed).permutation
        members = {prefix: shuffle(length(source)) for prefix, source in sources.items()}
    else:
        members = split_rows(examples, split, split_seed)
        sources = dict.fromkeys(members, arrays)
    for prefix, rows in members.items():
        if not len(rows):
            raise ValueError(
                f"split={split!r} leaves the {SETS[prefix]} set empty: {_first_leaf(arrays)} "
                f"has only {examples} examples."
            )
    training = len(members[""])
    batch = training if batch_size is None else whole_number("batch_size", batch_size)
    if batch > training:
        raise ValueError(
            f"batch_size={batch} is larger than the training set: {_first_leaf(arrays)} has "
            f"{training} training examples."
        )

    sizes = _scored_sizes(eval_size, {prefix: len(rows) for prefix, rows in members.items()})

    def take(prefix: str, size: int | None) -> Any:
        return _on_device(sources[prefix], members[prefix][:size])

    stays = batch < training and any(map(_disk.is_on_disk, jax.tree.leaves(arrays)))
    train = _disk.OnDisk(arrays, np.sort(members[""])) if stays else take("", None)
    scored = {
        prefix: train if prefix == "" and size >= training and not stays else take(prefix, size)
        for prefix, size in sizes.items()
    }
    return {
        "data": train,
        "scored": scored,
        "set_sizes": tuple((prefix, len(rows)) for prefix, rows in members.items()),
        "batch_size": batch if batch < training else None,
    }


def _on_device(arrays: Any, rows: np.ndarray) -> Any:
    rows, leaves = np.sort(rows), jax.tree.leaves(arrays)
    size = len(rows) * sum(leaf[:1].nbytes for leaf in leaves if _disk.is_on_disk(leaf))
    if size > psutil.virtual_memory().total // 2:
        raise MemoryError(
            f"{len(rows):,} examples on disk take {size / 1e9:,.1f} GB, and would have to be in "
            "memory: only minibatches are read as they are needed. Give a batch_size, and a small "
            "validation set with split=, or score a sample with eval_size=."
        )
    return jax.tree.map(lambda x: jax.device_put(_disk.take(x, rows, _disk.dtype_of(x))), arrays)


def _prepare_sampler(
    sample: Any, batch_size: int | None, split: Split, split_seed: int, eval_size: EvalSize
) -> dict[str, Any]:
    if inspect.isgeneratorfunction(sample):
        raise TypeError(_WRITE_A_SAMPLER)
    require_function("A sampler", sample, "key", "batch_size")
    if batch_size is None:
        raise ValueError("A sampler has no end, so give batch_size=.")
    if not (split is None or isinstance(split, Mapping)):
        raise ValueError(
            "A sampler cannot be split into shares. Hold data out yourself, and pass "
            "split={'val': data} or split={'val': data, 'test': data}."
        )
    batch, shuffle = whole_number("batch_size", batch_size), random_state("split_seed", split_seed)
    like = _sampled_like(sample, batch)
    sets = _given_sets(like, split, "the sampler's batches") if split is not None else {}
    wholes = {prefix: length(arrays) for prefix, arrays in sets.items() if prefix}
    sizes = _scored_sizes(eval_size, {"": _TRAINING_SAMPLE, **wholes})
    _sampled_like(sample, sizes[""])
    scored = {x: _on_device(sets[x], shuffle.permutation(n)[: sizes[x]]) for x, n in wholes.items()}
    return {
        "sample": sample,
        "draws": sizes[""],
        "scored": {"": None, **scored},
        "set_sizes": (("", None), *wholes.items()),
        "batch_size": batch,
    }


def _sampled_like(sample: Any, size: int) -> Any:
    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    traced, like = jax.make_jaxpr(lambda key: sample(key, size), return_shape=True)(key)
    for path, leaf in jax.tree.leaves_with_path(like) or [((), np.empty(()))]:
        if leaf.shape[:1] != (size,):
            raise ValueError(
                f"The sampler was asked for a batch_size of {size}, but "
                f"{leaf_name('batch', path)} has shape {leaf.shape}. Every array needs that many "
                "rows, in training and in scoring."
            )
    if not any(x is traced.jaxpr.invars[0] for eqn in traced.eqns for x in eqn.invars):
        raise ValueError(
            "The sampler ignores its key, so every step would get the same batch. Draw with "
            "jax.random: it is traced once, so NumPy's generators and iterators do not advance."
        )
    return like


def split_rows(examples: int, split: Sequence[float] | None, seed: int) -> dict[str, np.ndarray]:
    """The rows of each set, shuffled, by the prefix of its scores."""
    shuffled = random_state("split_seed", seed).permutation(examples)
    return dict(zip(SETS, np.split(shuffled, _cuts(split, examples)), strict=False))


def _given_sets(train: Any, given: Mapping[str, Any], source: str = "data") -> dict[str, Any]:
    """The arrays of each set, by its prefix, for data that comes already split."""
    if "val" not in given or not given.keys() <= {"val", "test"}:
        raise ValueError(
            "A split of your own is {'val': data} or {'val': data, 'test': data}, with the "
            f"training set given as data; got the keys {list(given)}."
        )
    sets = {"": train}
    for name in sorted(given, reverse=True):
        sets[_PREFIXES[name]] = arrays = _as_arrays(given[name], f"split[{name!r}]")
        if _row_form(arrays) != _row_form(train):
            raise ValueError(
                f"split[{name!r}] must have the structure of {source}, and rows of the same "
                f"shapes and kinds of number: {_described(train)}. It has {_described(arrays)}."
            )
    return sets


def _row_form(arrays: Any) -> Any:
    leaves, structure = jax.tree.flatten(arrays)
    return structure, [(leaf.shape[1:], _disk.dtype_of(leaf)) for leaf in leaves]


def _described(arrays: Any) -> Any:
    return jax.tree.map(lambda x: f"{_disk.dtype_of(x)}{list(x.shape[1:])}", arrays)


def random_state(name: str, seed: int) -> np.random.RandomState:
    """RandomState, unlike Generator, promises the same stream in every release of NumPy."""
    if (seed := whole_number(name, seed, least=0)) >= 2**32:
        raise ValueError(f"{name} must be below 2**32, not {seed}.")
    return np.random.RandomState(seed)


def _scored_sizes(eval_size: EvalSize, members: Mapping[str, int]) -> dict[str, int]:
    sizes = dict(members)
    names = [name for name, prefix in _PREFIXES.items() if prefix in members]
    if not isinstance(eval_size, Mapping):
        eval_size = {} if eval_size is None else dict.fromkeys(names, eval_size)
    if "val_" in members and "train" not in eval_size:
        sizes[""] = _TRAINING_SAMPLE
    for name, size in eval_size.items():
        if name not in names:
            raise ValueError(
                f"eval_size has the key {name!r}, but the sets of this problem are {names}."
            )
        if not (isinstance(size, str) and size == "all"):
            sizes[_PREFIXES[name]] = whole_number("eval_size, if it is not 'all',", size)
    return sizes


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


def _as_arrays(data: Any, root: str) -> Any:
    # JAX's sparse matrices are pytrees, whose leaves are not rows.
    arrays = jax.tree.map_with_path(
        lambda path, leaf: _as_array(leaf_name(root, path), leaf),
        data,
        is_leaf=lambda node: (
            _holds_rows(node) or isinstance(node, Iterator) or bool(_densifier(node))
        ),
    )
    _require_common_length(arrays, root)
    return arrays


def _densifier(leaf: Any) -> str | None:
    """The method that makes a sparse matrix dense."""
    return next((name for name in ("toarray", "todense") if hasattr(type(leaf), name)), None)


def _as_array(name: str, leaf: Any) -> Any:
    if method := _densifier(leaf):
        raise TypeError(f"{name} is a sparse matrix. Make it dense with .{method}().")
    if isinstance(leaf, jax.core.Tracer) and jnp.ndim(leaf):
        return leaf
    if _disk.is_on_disk(leaf) and leaf.ndim and leaf.dtype.kind in "biufc":
        for window in _disk.windows(leaf):
            _narrowed(name, leaf, np.asarray(leaf[window]), window.start)
        return leaf
    return _narrowed(name, leaf, _as_numbers(name, leaf))


def _narrowed(name: str, leaf: Any, given: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Rows of `leaf` in JAX's dtype, which must hold them."""
    dtype = _disk.dtype_of(given)
    with np.errstate(over="ignore"):
        array = given.astype(dtype, copy=False)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    is_good = np.isfinite(array) if is_float else array == given
    if not is_good.all():
        row, *rest = where = _first(~is_good)
        reason = f"does not fit in {dtype}" if np.isfinite(given[where]) else "is not finite"
        value, cell = str(given[where]).replace("nan", "NaN"), _cell(leaf, (first_row + row, *rest))
        raise ValueError(f"{name} has {value} in {cell}, which {reason}.")
    return array


def _first(is_bad: np.ndarray) -> tuple[Any, ...]:
    return np.unravel_index(is_bad.argmax(), is_bad.shape)


def _column_names(leaf: Any) -> Any:
    # An Arrow table's `columns` are the data, and a DataFrame's columns are also its attributes.
    is_arrow = hasattr(type(leaf), "column_names")
    return leaf.column_names if is_arrow else getattr(leaf, "columns", ())


def _cell(leaf: Any, where: tuple[Any, ...]) -> str:
    names = _column_names(leaf)
    return f"row {where[0]}" + (f" of column {names[where[1]]!r}" if len(names) else "")


def _refuse_missing(name: str, is_missing: Any) -> None:
    if np.any(is_missing):
        raise ValueError(
            f"{name} has a masked or null value in row {_first(np.atleast_1d(is_missing))[0]}. "
            "Drop such rows, or fill the gaps and put a mask in data for the loss to use."
        )


def _refuse_nulls(name: str, leaf: Any) -> None:
    """Arrow and Polars keep nulls beside the values, and NumPy may be given the values alone."""
    if hasattr(type(leaf), "is_null"):
        _refuse_missing(name, np.asarray(leaf.is_null()))
    elif hasattr(type(leaf), "schema"):
        for column in _column_names(leaf):
            _refuse_nulls(f"{name}[{column!r}]", leaf[column])


def _as_numbers(name: str, leaf: Any) -> np.ndarray:
    _refuse_nulls(name, leaf)
    try:
        given = np.asanyarray(leaf)  # which keeps a mask, even one that a file's variable gives
    except ValueError:
        raise ValueError(f"The rows of {name} differ in length. Pad them to one length.") from None
    _refuse_missing(name, np.ma.getmask(given))
    given = np.asarray(given)
    if given.ndim == 0 and isinstance(leaf, Iterable) and given.dtype == object:
        raise TypeError(f"{name} is a {type(leaf).__name__}. {_WRITE_A_SAMPLER}")
    if given.ndim == 0:
        raise ValueError(
            f"{name} must be an array with one row an example, not a {type(leaf).__name__}."
        )
    if given.dtype.kind not in "OSUMm":
        return given
    if given.dtype == object:  # as pandas gives for mixed or nullable columns
        with contextlib.suppress(TypeError, ValueError):
            return given.astype(float)
    for column in _column_names(leaf):
        _as_numbers(f"{name}[{column!r}]", np.asarray(leaf[column]))
    raise TypeError(
        f"{name} must hold only numbers, with none missing. Fill gaps, and encode text and dates."
    )


def _require_common_length(arrays: Any, root: str) -> None:
    lengths = {leaf_name(root, p): len(leaf) for p, leaf in jax.tree.leaves_with_path(arrays)}
    if not any(lengths.values()):
        raise ValueError(f"{root} holds no examples.")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in lengths.items())
        raise ValueError(f"Every array in {root} needs the same number of rows, but {listed}.")


def _first_leaf(arrays: Any) -> str:
    return leaf_name("data", jax.tree.leaves_with_path(arrays)[0][0])
