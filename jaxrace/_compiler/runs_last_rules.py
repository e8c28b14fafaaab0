"""How each primitive acts on arrays that have the runs last.

A rule may give None, and then vmap does the work, as it does for primitives without a rule.

LLVM makes a vector of the runs only if theirs is the innermost loop. So sums are taken a few terms
at a time, which it unrolls, and barriers keep XLA from fusing more into them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace._algorithm import Array
from jaxrace._compiler.graph import Op, from_jaxpr, scan_layout
from jaxrace._compiler.lane_rules import COMBINE, ELEMENTWISE

VECTOR = 16  # floats in a register
_TERMS = 12  # LLVM unrolls about 20, and 16 at a stride of a power of two evict each other
_FEWEST_FOR_LIBRARY = 4  # terms; a call costs as much as writing out so many
_MOST_PIECES = 3  # of so many terms each; a longer sum is a loop, which compiles sooner
_MOST_CHOICES = 32  # An index along a longer axis is cheaper to follow than to compare with all.
_CALLS = {"cos", "erf", "erfc", "exp", "expm1", "log", "log1p", "logistic", "sin", "tanh"}

_barrier = lax.optimization_barrier


class Evaluator(Protocol):
    width: int

    def wide(self, array: Array) -> Any: ...
    def varies(self, value: Any) -> bool: ...
    def spread(self, value: Any) -> Array: ...
    def call(self, function: Any, *operands: Any) -> list[Any]: ...


RULES: dict[str, Callable[..., Any]] = {}


def _rule(names: str) -> Callable[[Callable[..., Any]], None]:
    return lambda rule: RULES.update(dict.fromkeys(names.split(), rule))


@_rule(f"{ELEMENTWISE} copy stop_gradient name")
def _elementwise(tile: Evaluator, op: Op, *operands: Any) -> Any:
    arrays = jnp.broadcast_arrays(*map(tile.spread, operands))
    if tile.width > VECTOR or op.primitive.name not in _CALLS or arrays[0].ndim == 1:
        return tile.wide(op(*arrays))
    # LLVM unrolls a loop over one vector of these, which then stay scalar. Flat, the loop is long.
    flat = op(*(_reshaped_apart(x, -1) for x in arrays))
    return tile.wide(_reshaped_apart(flat, arrays[0].shape))


def _reshaped_apart(x: Array, shape: Any) -> Array:
    return _barrier(_barrier(x).reshape(shape))


def _moves(names: str, move: Callable[..., Any]) -> None:
    """A rule that only rearranges: `move(params, width, *arrays)`."""

    @_rule(names)
    def rule(tile: Evaluator, op: Op, *operands: Any) -> Any:
        moved = move(op.params, tile.width, *map(tile.spread, operands))
        return list(map(tile.wide, moved)) if op.primitive.multiple_results else tile.wide(moved)


def _broadcast(params: Any, width: int, x: Array) -> Array:
    shape = params["shape"]
    return lax.broadcast_in_dim(x, (*shape, width), (*params["broadcast_dimensions"], len(shape)))


def _reshape(params: Any, width: int, x: Array) -> Array:
    order = params["dimensions"] and (*params["dimensions"], x.ndim - 1)
    return lax.reshape(x, (*params["new_sizes"], width), order)


def _transpose(params: Any, width: int, x: Array) -> Array:
    """XLA would only change the layout, and copy slowly later. A matrix has no such choice."""
    x = x.transpose(*params["permutation"], x.ndim - 1)
    return _barrier(x.reshape(-1, width)).reshape(x.shape)


_moves("broadcast_in_dim", _broadcast)
_moves("reshape", _reshape)
_moves("transpose", _transpose)
_moves("squeeze", lambda p, _, x: lax.squeeze(x, p["dimensions"]))
_moves("concatenate", lambda p, _, *xs: lax.concatenate(xs, p["dimension"]))
_moves("stack", lambda p, _, *xs: jnp.stack(xs, p["axis"]))
_moves("unstack", lambda p, _, x: jnp.unstack(x, axis=p["axis"]))


@_rule("slice pad rev split")
def _in_place(tile: Evaluator, op: Op, *operands: Any) -> None:
    """For these vmap leaves the runs where they are."""


@_rule("optimization_barrier")
def _as_they_are(tile: Evaluator, op: Op, *operands: Any) -> list[Any]:
    return list(operands)


@_rule("remat2 checkpoint")
def _checkpoint(tile: Evaluator, op: Op, *operands: Any) -> list[Any]:
    return tile.call(op.params["jaxpr"], *operands)


def _in_pieces(length: int, combine: Any, piece: Callable[[Any, int], Array]) -> Array:
    """Combine `piece(first, count)` over so many terms."""
    turns = -(-length // _TERMS)
    size = -(-length // turns)
    whole, rest = divmod(length, size)

    def add(first: Any, count: int, total: Array) -> Array:
        return combine(_barrier(total), piece(first, count))

    total = piece(0, size)
    if turns > _MOST_PIECES:
        total = lax.fori_loop(1, whole, lambda i, so_far: add(i * size, size, so_far), total)
    else:
        for first in range(size, whole * size, size):
            total = add(first, size, total)
    return add(whole * size, rest, total) if rest else total


def _terms(x: Array, axis: int, first: Any, count: int) -> Array:
    return lax.dynamic_slice_in_dim(x, first, count, axis, allow_negative_indices=False)


@_rule(" ".join(f"reduce_{how}" for how in COMBINE))
def _reduce(tile: Evaluator, op: Op, value: Any) -> Any:
    x, combine = tile.spread(value), COMBINE[op.primitive.name.removeprefix("reduce_")]
    if not x.size:
        return None

    def along(x: Array, axis: int) -> Array:
        if x.shape[axis] == 1:
            return lax.squeeze(x, [axis])
        x, one_axis = _barrier(x), op._replace(params={**op.params, "axes": (axis,)})
        return _in_pieces(x.shape[axis], combine, lambda *at: one_axis(_terms(x, axis, *at)))

    return tile.wide(functools.reduce(along, sorted(op.params["axes"], reverse=True), x))


@_rule("argmax argmin")
def _arg_extreme(tile: Evaluator, op: Op, value: Any) -> Any:
    (axis,), extreme = op.params["axes"], jnp.max if op.primitive.name == "argmax" else jnp.min

    def first_extreme(x: Array) -> Array:
        places = lax.broadcasted_iota(op.params["index_dtype"], x.shape, axis)
        is_it = (x == extreme(x, axis, keepdims=True)) | (x != x)
        return jnp.where(is_it, places, x.shape[axis] - 1).min(axis)

    return tile.call(first_extreme, value)[0]


@jax.jit
def _written_out(left: Array, right: Array) -> Array:
    """A sum of the products is at best as fast, and at some shapes stays scalar."""
    return functools.reduce(jnp.add, map(jnp.multiply, jnp.unstack(left), jnp.unstack(right)))


@_rule("dot_general")
def _dot(tile: Evaluator, op: Op, *operands: Any) -> Any:
    summed, batched = op.params["dimension_numbers"]
    arrays = [tile.spread(x) if tile.varies(x) else jnp.asarray(x)[..., None] for x in operands]
    dtype = op.params["preferred_element_type"] or arrays[0].dtype
    if np.dtype(dtype) not in (np.float32, np.float64) or not all(x.size for x in arrays):
        return None
    length = math.prod(arrays[0].shape[axis] for axis in summed[0])

    # With data as one factor, the runs only make a single product wider.
    if length >= _FEWEST_FOR_LIBRARY and not batched[0] and not tile.varies(operands[0]):
        # A CPU always has full precision, and asking for it keeps small ones from its library.
        if op.params["precision"] == (lax.Precision.HIGHEST,) * 2:
            op = op._replace(params={**op.params, "precision": None})
        return tile.wide(_barrier(op(operands[0], _barrier(arrays[1]))))
    if length >= _FEWEST_FOR_LIBRARY and not batched[0] and not tile.varies(operands[1]):
        swapped = op._replace(params={**op.params, "dimension_numbers": (summed[::-1], batched)})
        free = np.ndim(operands[1]) - len(summed[1])

        def product(left: Array, right: Array) -> Array:
            return jnp.moveaxis(swapped(right, left), range(free), range(-free, 0))

        return tile.call(product, *operands)[0]

    def factor(side: int) -> tuple[Array, int, list[int], list[int]]:
        """With one summed axis; that axis; the batch's axes; and the free ones."""
        x, own = arrays[side].astype(dtype), summed[side]
        rest = [axis for axis in range(x.ndim - 1) if axis not in own]
        if len(own) == 1:
            axis, places = own[0], dict(zip(rest, rest, strict=True))
        else:
            x = x.transpose(*own, *rest, x.ndim - 1)
            x = x.reshape(length, *x.shape[len(own) :])
            axis, places = 0, {old: new for new, old in enumerate(rest, 1)}
        free = [places[old] for old in rest if old not in batched[side]]
        return _barrier(x) if length > 1 else x, axis, [places[old] for old in batched[side]], free

    left, right = factor(0), factor(1)
    batch = len(left[2])

    def aligned(side: Any, gap: range, first: Any, count: int) -> Array:
        """With the axes (term, batch, left's own, right's own, run)."""
        x, axis, batch_axes, free = side
        x = _terms(x, axis, first, count).transpose(axis, *batch_axes, *free, x.ndim - 1)
        return lax.expand_dims(x, gap)

    lefts = range(1 + batch, 1 + batch + len(left[3]))
    rights = range(lefts.stop, lefts.stop + len(right[3]))

    def piece(*at: Any) -> Array:
        return _written_out(aligned(left, rights, *at), aligned(right, lefts, *at))

    total = _in_pieces(length, lax.add, piece)
    # XLA takes what is written out for cheap, and would repeat it for each of its readers.
    return tile.wide(_barrier(total) if length > 1 else total)


@_rule("dynamic_slice")
def _dynamic_slice(tile: Evaluator, op: Op, value: Any, *starts: Any) -> Any:
    if any(map(tile.varies, starts)):
        return None
    sizes = *op.params["slice_sizes"], tile.width
    return tile.wide(
        lax.dynamic_slice(
            tile.spread(value), _and_zero(starts), sizes, allow_negative_indices=False
        )
    )


@_rule("dynamic_update_slice")
def _update_slice(tile: Evaluator, op: Op, value: Any, new: Any, *starts: Any) -> Any:
    if any(map(tile.varies, starts)):
        return None
    return tile.wide(op(tile.spread(value), tile.spread(new), *_and_zero(starts)))


def _and_zero(starts: Sequence[Array]) -> list[Array]:
    return [*starts, np.zeros((), starts[0].dtype if starts else np.int32)]


@_rule("gather")
def _gather(tile: Evaluator, op: Op, value: Any, indices: Any) -> Any:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]

    def chosen(x: Array, where: Array) -> Array:
        lookup = _Lookup(numbers, x.shape, where, op.params["mode"])
        found = jnp.where(lookup.hits, lookup.from_table(x), 0).sum(0, x.dtype)
        if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return found
        return jnp.where(lookup.hits.any(0), found, np.array(op.params["fill_value"], x.dtype))

    if tile.varies(value) and _is_short_lookup(numbers, tile.spread(value), sizes):
        return tile.call(chosen, value, indices)[0]
    if tile.varies(indices):
        return None
    rank = np.ndim(indices) - 1 + len(numbers.offset_dims)
    numbers = numbers._replace(offset_dims=(*numbers.offset_dims, rank))
    params = {**op.params, "dimension_numbers": numbers, "slice_sizes": (*sizes, tile.width)}
    return tile.wide(op._replace(params=params)(tile.spread(value), indices))


@_rule("scatter scatter-add")
def _scatter(tile: Evaluator, op: Op, value: Any, indices: Any, new: Any) -> Any:
    numbers, table, updates = op.params["dimension_numbers"], tile.spread(value), tile.spread(new)
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    single = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    sizes = [1 if axis in single else next(window) for axis in range(table.ndim - 1)]
    gathering = lax.GatherDimensionNumbers(*numbers)

    def added(x: Array, where: Array, terms: Array) -> Array:
        lookup = _Lookup(gathering, x.shape, where, op.params["mode"])
        return x + lookup.to_table(jnp.where(lookup.hits, terms, 0))

    if op.primitive.name == "scatter-add" and _is_short_lookup(gathering, table, sizes):
        return tile.call(added, value, indices, new)[0]
    if tile.varies(indices):
        return None
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, updates.ndim - 1))
    params = {**op.params, "dimension_numbers": numbers}
    return tile.wide(op._replace(params=params)(table, indices, updates))


def _is_short_lookup(numbers: lax.GatherDimensionNumbers, x: Array, sizes: Sequence[int]) -> bool:
    """Whether each index picks one place along a short axis, and all of the other axes."""
    axes, batching = numbers.start_index_map, numbers.operand_batching_dims
    others = (i for i in range(len(sizes)) if i not in (*axes, *batching))
    return (
        len(axes) == 1
        and axes == numbers.collapsed_slice_dims
        and 0 < x.shape[axes[0]] <= _MOST_CHOICES
        and jnp.issubdtype(x.dtype, np.floating)
        and all(sizes[i] == x.shape[i] for i in others)
    )


class _Lookup:
    """Such a gather in one run, on the axes (place in the table, the gather's result).

    Attributes:
        hits: Whether each result comes from each place.
    """

    def __init__(
        self, numbers: lax.GatherDimensionNumbers, shape: Sequence[int], indices: Array, mode: Any
    ) -> None:
        (axis,), rank = numbers.start_index_map, indices.ndim + len(numbers.offset_dims)
        offsets = [1 + i for i in numbers.offset_dims]
        of_indices = [i for i in range(1, rank) if i not in offsets]
        tied = (of_indices[i] for i in numbers.start_indices_batching_dims)
        places = {axis: 0, **dict(zip(numbers.operand_batching_dims, tied, strict=True))}
        places |= zip((i for i in range(len(shape)) if i not in places), offsets, strict=True)
        self._places = [places[i] for i in range(len(shape))]
        self._others = [i for i in range(rank) if i not in self._places]
        where = lax.expand_dims(indices[..., 0], [0, *offsets])
        if mode != lax.GatherScatterMode.FILL_OR_DROP:
            where = jnp.clip(where, 0, shape[axis] - 1)
        self.hits = where == lax.expand_dims(lax.iota(where.dtype, shape[axis]), range(1, rank))

    def from_table(self, x: Array) -> Array:
        return lax.expand_dims(x.transpose(np.argsort(self._places)), self._others)

    def to_table(self, terms: Array) -> Array:
        return terms.sum(self._others).transpose(np.argsort(np.argsort(self._places)))


def _varying(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    """Which results may differ between runs, if these operands do."""
    graph = from_jaxpr(jaxpr)[0]
    names = (name for name, so in zip(graph.inputs["operands"], inputs, strict=True) if so)
    reached = graph.downstream(names)
    return [name in reached for name in graph.outputs["results"]]


def _settled(body: Any, before: list[bool], carry: list[bool], after: list[bool]) -> list[bool]:
    """Which of a loop's carried values differ between runs at any turn."""
    while True:
        moved = _varying(body, before + carry + after)
        if (wider := [a or b for a, b in zip(carry, moved, strict=False)]) == carry:
            return carry
        carry = wider


def _arrays(tile: Evaluator, values: Sequence[Any], varying: Sequence[bool]) -> list[Array]:
    return [tile.spread(x) if so else x for x, so in zip(values, varying, strict=True)]


def _values(tile: Evaluator, arrays: Sequence[Array], varying: Sequence[bool]) -> list[Any]:
    return [tile.wide(x) if so else x for x, so in zip(arrays, varying, strict=True)]


def _spread_ahead(tile: Evaluator, operands: Sequence[Any]) -> tuple[list[Any], list[bool]]:
    """The operands of a loop or a branch, inside which no work is shared by a seed's runs."""
    varying = list(map(tile.varies, operands))
    return _values(tile, _arrays(tile, operands, varying), varying), varying


@_rule("scan")
def _scan(tile: Evaluator, op: Op, *operands: Any) -> list[Any]:
    body, (values, varying) = op.params["jaxpr"], _spread_ahead(tile, operands)
    likes = [
        jax.ShapeDtypeStruct(x.shape[: x.ndim - so], x.dtype)
        for x, so in zip(_arrays(tile, values, varying), varying, strict=True)
    ]
    count, carried = scan_layout(
        op, *([x.shape for x in own] for own in (likes, jax.eval_shape(op.__call__, *likes)))
    )
    whole = count + carried
    fixed, scanned = varying[:count], varying[whole:]
    carry = _settled(body, fixed, varying[count:whole], scanned)
    results = carry + _varying(body, fixed + carry + scanned)[carried:]

    def turn(now: list[Array], given: list[Array]) -> tuple[list[Array], list[Array]]:
        inputs = *values[:count], *_values(tile, now + given, carry + scanned)
        made = _arrays(tile, tile.call(body, *inputs), results)
        return made[:carried], made[carried:]

    arrays = _arrays(tile, values[count:], carry + scanned)
    settings = {name: op.params[name] for name in ("length", "reverse")}
    last, stacked = lax.scan(turn, arrays[:carried], arrays[carried:], **settings)
    return _values(tile, last + stacked, results)


@_rule("while")
def _while(tile: Evaluator, op: Op, *operands: Any) -> list[Any]:
    test, body = op.params["cond_jaxpr"], op.params["body_jaxpr"]
    (values, varying), first = _spread_ahead(tile, operands), op.params["cond_nconsts"]
    count = first + op.params["body_nconsts"]
    carry = _settled(body, varying[first:count], varying[count:], [])
    (each_decides,) = _varying(test, varying[:first] + carry)
    carry = [so or each_decides for so in carry]

    def goes_on(now: list[Array]) -> Array:
        answer = tile.call(test, *values[:first], *_values(tile, now, carry))
        return _arrays(tile, answer, [each_decides])[0]

    def turn(at: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        going, now = at
        moved = tile.call(body, *values[first:count], *_values(tile, now, carry))
        after = _arrays(tile, moved, carry)
        if each_decides:
            after = [jnp.where(going, new, old) for new, old in zip(after, now, strict=True)]
        return goes_on(after), after

    start = _arrays(tile, values[count:], carry)
    return _values(
        tile, lax.while_loop(lambda at: at[0].any(), turn, (goes_on(start), start))[1], carry
    )


@_rule("cond")
def _cond(tile: Evaluator, op: Op, index: Any, *operands: Any) -> list[Any]:
    branches, (values, varying) = op.params["branches"], _spread_ahead(tile, operands)
    if platforms := op.params.get("branches_platforms"):
        here = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
        return tile.call(branches[here], *values)
    if tile.varies(index):
        cases = zip(*(tile.call(branch, *values) for branch in branches), strict=True)
        return [tile.call(lax.select_n, index, *own)[0] for own in cases]
    results = list(map(any, zip(*(_varying(branch, varying) for branch in branches), strict=True)))

    def taken(branch: Any) -> list[Array]:
        return _arrays(tile, tile.call(branch, *values), results)

    made = lax.switch(index, [functools.partial(taken, branch) for branch in branches])
    return _values(tile, made, results)
