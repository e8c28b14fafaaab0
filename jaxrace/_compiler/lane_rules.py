"""How each primitive acts on cells: arrays that hold the names of scalars.

Moving data is then just NumPy on the names, and costs nothing when the program runs.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace._compiler.graph import Op, Type, scan_layout

Cells = np.ndarray
Kinds = Sequence[Type]

_LONGEST_UNROLLED_LOOP = 256


class Inexpressible(Exception):
    """Lanes cannot express this step, so it takes the plain vmap."""


class Writer(Protocol):
    def constant(self, array: Any) -> Cells: ...
    def known(self, cells: Cells) -> np.ndarray: ...
    def call(self, jaxpr: Any, *operands: Cells) -> list[Cells]: ...
    def apply(self, function: Callable[..., Any], *operands: Any) -> Cells: ...
    def each(self, op: Op, dtype: Any, *operands: Cells) -> Cells: ...


RULES: dict[str, Callable[..., Any]] = {}


def _rule(names: str) -> Callable[[Callable[..., Any]], None]:
    return lambda rule: RULES.update(dict.fromkeys(names.split(), rule))


ELEMENTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor fma ge gt
    integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not
    one_minus_square or polynomial pow reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor"""


@_rule(ELEMENTWISE)
def _elementwise(writer: Writer, op: Op, kinds: Kinds, *operands: Cells) -> Cells:
    return writer.each(op, kinds[0].dtype, *operands)


# Index arithmetic, worked out ahead so that the indices are known.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "sign": np.sign, "abs": np.abs},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    "convert_element_type": np.asarray,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "rem": lambda a, b: np.fmod(a, b) if b > 0 else None,
    "div": lambda a, b: (a - np.fmod(a, b)) // b if b > 0 else None,
}


def fold(name: str, dtype: Any, operands: Sequence[Any]) -> np.ndarray | None:
    """The value of an operation on known integers. Floats are left to XLA and its rounding."""
    if name not in _FOLDS or any(x.dtype.kind == "f" for x in operands):
        return None
    value = _FOLDS[name](*operands)
    return None if value is None else np.asarray(value).astype(dtype)


def _moves(names: str, move: Callable[..., Any]) -> None:
    """A rule that only rearranges: `move(params, output shape, *operands)`."""
    _rule(names)(lambda writer, op, kinds, *operands: move(op.params, kinds[0].shape, *operands))


def _broadcast(params: Any, shape: tuple[int, ...], x: Cells) -> Cells:
    kept = params["broadcast_dimensions"]
    added = [axis for axis in range(len(shape)) if axis not in kept]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(kept)), added), shape)


def _slice(params: Any, shape: tuple[int, ...], x: Cells) -> Cells:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _pad(params: Any, shape: tuple[int, ...], x: Cells, fill: Cells) -> Cells:
    padded = np.full(shape, fill)
    for index in np.ndindex(x.shape):
        places = zip(index, params["padding_config"], strict=True)
        moved = tuple(low + i * (interior + 1) for i, (low, _, interior) in places)
        if all(0 <= i < length for i, length in zip(moved, shape, strict=True)):
            padded[moved] = x[index]
    return padded


_moves("copy stop_gradient name squeeze", lambda p, shape, x: x.reshape(shape))
_moves("optimization_barrier", lambda p, shape, *xs: xs)
_moves("reshape", lambda p, shape, x: x.transpose(p["dimensions"] or range(x.ndim)).reshape(shape))
_moves("transpose", lambda p, shape, x: x.transpose(p["permutation"]))
_moves("rev", lambda p, shape, x: np.flip(x, p["dimensions"]))
_moves("concatenate", lambda p, shape, *xs: np.concatenate(xs, p["dimension"]))
_moves("stack", lambda p, shape, *xs: np.stack(xs, p["axis"]))
_moves("unstack", lambda p, shape, x: list(np.moveaxis(x, p["axis"], 0)))
_moves("split", lambda p, shape, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]))
_moves("tile", lambda p, shape, x: np.tile(x, p["reps"]))
_moves("broadcast_in_dim", _broadcast)
_moves("slice", _slice)
_moves("pad", _pad)


@_rule("iota")
def _iota(writer: Writer, op: Op, kinds: Kinds) -> Cells:
    return writer.constant(np.indices(kinds[0].shape, kinds[0].dtype)[op.params["dimension"]])


@_rule("empty empty2")
def _empty(writer: Writer, op: Op, kinds: Kinds) -> Cells:
    return writer.constant(np.zeros(*kinds[0]))


@_rule("platform_index")
def _platform_index(writer: Writer, op: Op, kinds: Kinds) -> Cells:
    """JAX's own library has a branch for Pallas beside some defaults; others need a real choice."""
    *special, default = op.params["platforms"]
    if default is not None or any(names != ("mosaic",) for names in special):
        raise Inexpressible
    return writer.constant(np.array(len(special), kinds[0].dtype))


def _window(writer: Writer, x: Cells, starts: Sequence[Cells], shape: Any) -> tuple[slice, ...]:
    last = np.subtract(x.shape, shape)
    corner = np.clip([writer.known(start) for start in starts], 0, last).astype(int)
    return tuple(map(slice, corner, corner + shape))


@_rule("dynamic_slice")
def _dynamic_slice(writer: Writer, op: Op, kinds: Kinds, x: Cells, *starts: Cells) -> Cells:
    return x[_window(writer, x, starts, kinds[0].shape)]


@_rule("dynamic_update_slice")
def _update_slice(writer: Writer, op: Op, _: Kinds, x: Cells, new: Cells, *starts: Cells) -> Cells:
    updated = x.copy()
    updated[_window(writer, x, starts, new.shape)] = new
    return updated


@_rule("gather")
def _gather(writer: Writer, op: Op, kinds: Kinds, x: Cells, indices: Cells) -> Cells:
    # JAX gathers the names itself, so every mode and layout means what it always does.
    params = {**op.params, "fill_value": -1}
    with jax.ensure_compile_time_eval():
        names = np.asarray(op.primitive.bind(x.astype(np.int32), writer.known(indices), **params))
    if (names >= 0).all():
        return names.astype(np.int64)
    return np.where(
        names < 0, writer.constant(np.array(op.params["fill_value"], kinds[0].dtype)), names
    )


_SCATTERS = {
    **{"scatter": None, "scatter-add": lax.add, "scatter-sub": lax.sub},
    **{"scatter-mul": lax.mul, "scatter-min": lax.min, "scatter-max": lax.max},
}


@_rule(" ".join(_SCATTERS))
def _scatter(writer: Writer, op: Op, _: Kinds, x: Cells, indices: Cells, new: Cells) -> Cells:
    combine, where = _SCATTERS[op.primitive.name], writer.known(indices)
    if combine is None and op.params["update_jaxpr"] is not None:  # .at[...].apply(function)
        raise Inexpressible

    def scatter_one(one_hot: jax.Array) -> jax.Array:
        numbers, mode = op.params["dimension_numbers"], op.params["mode"]
        return lax.scatter_add(np.zeros(x.shape, np.int32), where, one_hot, numbers, mode=mode)

    one_hots = np.eye(new.size, dtype=np.int32).reshape(new.size, *new.shape)
    with jax.ensure_compile_time_eval():
        hits = np.asarray(jax.jit(jax.vmap(scatter_one))(one_hots)).reshape(new.size, x.size)
    result = x.flatten()
    for source, target in np.argwhere(hits):
        update = new.flat[source]
        result[target] = (
            update if combine is None else writer.apply(combine, result[target], update)
        )
    return result.reshape(x.shape)


COMBINE = {
    **{"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min},
    **{"and": lax.bitwise_and, "or": lax.bitwise_or},
}


def _combine_rows(writer: Writer, how: str, rows: Cells, dtype: Any) -> Cells:
    if len(rows):
        return functools.reduce(functools.partial(writer.apply, COMBINE[how]), rows)
    if how not in ("sum", "prod"):
        raise Inexpressible
    return writer.constant(np.full(rows.shape[1:], how == "prod", dtype))


@_rule(" ".join(f"reduce_{how}" for how in COMBINE))
def _reduce(writer: Writer, op: Op, kinds: Kinds, x: Cells) -> Cells:
    axes, (shape, dtype) = op.params["axes"], kinds[0]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(count, *shape)
    return _combine_rows(writer, op.primitive.name.removeprefix("reduce_"), rows, dtype)


@_rule("cumsum cumprod cummax cummin")
def _accumulate(writer: Writer, op: Op, kinds: Kinds, x: Cells) -> Cells:
    result = x.copy()
    rows = np.moveaxis(result, op.params["axis"], 0)[:: -1 if op.params["reverse"] else 1]
    for i in range(1, len(rows)):
        rows[i] = writer.apply(COMBINE[op.primitive.name.removeprefix("cum")], rows[i - 1], rows[i])
    return result


def _beats_as_max(x: jax.Array, best: jax.Array) -> jax.Array:
    return (x > best) | (jnp.isnan(x) & ~jnp.isnan(best))


def _beats_as_min(x: jax.Array, best: jax.Array) -> jax.Array:
    return _beats_as_max(-x, -best) if x.dtype.kind == "f" else x < best


@_rule("argmax argmin")
def _arg_extreme(writer: Writer, op: Op, kinds: Kinds, x: Cells) -> Cells:
    beats = _beats_as_max if op.primitive.name == "argmax" else _beats_as_min
    rows = np.moveaxis(x, op.params["axes"][0], 0)
    places = writer.constant(np.arange(len(rows), dtype=kinds[0].dtype))
    best, place = rows[0], np.broadcast_to(places[0], kinds[0].shape)
    for row, here in zip(rows[1:], places[1:], strict=True):
        wins = writer.apply(beats, row, best)
        best = writer.apply(lax.select, wins, row, best)
        place = writer.apply(lax.select, wins, here, place)
    return place


@_rule("dot_general")
def _dot(writer: Writer, op: Op, kinds: Kinds, *operands: Cells) -> Cells:
    def as_matrices(x: Cells, summed: Sequence[int], batched: Sequence[int]) -> Cells:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batched)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (summed, batched, free)]
        cast = writer.apply(_caster(kinds[0].dtype), x)
        return (
            cast.transpose(*summed, *batched, *free).reshape(sizes)
            if x.ndim
            else cast.reshape(sizes)
        )

    left, right = map(as_matrices, operands, *op.params["dimension_numbers"])
    if kinds[0].dtype == bool or left.size * right.shape[-1] > 10_000:
        raise Inexpressible
    products = writer.apply(lax.mul, left[..., None], right[..., None, :])
    return _combine_rows(writer, "sum", products, kinds[0].dtype).reshape(kinds[0].shape)


@functools.cache
def _caster(dtype: Any) -> Callable[[Any], Any]:
    return lambda x: lax.convert_element_type(x, dtype)


@_rule("remat2 checkpoint")
def _checkpoint(writer: Writer, op: Op, kinds: Kinds, *operands: Cells) -> list[Cells]:
    return writer.call(op.params["jaxpr"], *operands)


@_rule("cond")
def _cond(writer: Writer, op: Op, kinds: Kinds, index: Cells, *operands: Cells) -> list[Cells]:
    with contextlib.suppress(Inexpressible):
        return writer.call(op.params["branches"][writer.known(index).item()], *operands)
    branches = [writer.call(branch, *operands) for branch in op.params["branches"]]
    return [writer.apply(lax.select_n, index, *cases) for cases in zip(*branches, strict=True)]


@_rule("scan")
def _scan(writer: Writer, op: Op, kinds: Kinds, *operands: Cells) -> list[Cells]:
    body, length = op.params["jaxpr"], op.params["length"]
    if not 0 < length <= _LONGEST_UNROLLED_LOOP:
        raise Inexpressible
    count, carried = scan_layout(op, [x.shape for x in operands], [kind.shape for kind in kinds])
    whole = count + carried
    fixed, carry = operands[:count], list(operands[count:whole])
    stacked = [np.empty(kind.shape, np.int64) for kind in kinds[carried:]]
    for i in range(length)[:: -1 if op.params["reverse"] else 1]:
        results = writer.call(body, *fixed, *carry, *(x[i, ...] for x in operands[whole:]))
        carry = results[:carried]
        for rows, row in zip(stacked, results[carried:], strict=True):
            rows[i] = row
    return carry + stacked
