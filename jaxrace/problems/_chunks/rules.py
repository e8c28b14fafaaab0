"""Along which axes each primitive treats every position alone.

A rule labels the axes of an operation's inputs and outputs, as `einsum` does. Positions along a
label never meet, unless the label is missing from the output, which then reduces over it. An
axis that is mixed in any other way has the label None. A primitive with no rule mixes everything.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace.problems._chunks.graph import Op, Value

Labels = list[list[Hashable]]

# How the results of two chunks make one, for operations that may reduce over rows.
COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "reduce_sum": jnp.add,
    "dot_general": jnp.add,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_and": jnp.bitwise_and,
    "reduce_or": jnp.bitwise_or,
    "scan": lambda _, same: same,  # a result without rows, such as a counter
}

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stage stop_gradient sub tan tanh tanpi xor zeta
"""


class Rows(NamedTuple):
    """Where an array holds the examples. A reshape may have merged other axes with theirs."""

    axis: int
    outer: int = 1  # the axis is (outer, examples, the rest), flattened


def place(op: Op, index: int, rows: Rows, examples: int) -> list[Rows | None] | None:
    """The rows of each input and output, given those of one; None if the operation mixes them."""
    values = [*op.inputs, *op.outputs]
    if any(0 in value.shape for value in values):
        return None
    if op.name == "reshape" and op.params["dimensions"] is None:
        before = math.prod(values[index].shape[: rows.axis]) * rows.outer
        places = [_after(before, value.shape, examples) for value in values]
        return None if None in places else places
    labels = _RULES[op.name](op) if op.name in _RULES else None
    if labels is None or (label := labels[index][rows.axis]) is None:
        return None
    sizes = {
        size
        for value, names in zip(values, labels, strict=True)
        for size, name in zip(value.shape, names, strict=True)
        if name == label
    }
    if len(sizes) > 1 or any(names.count(label) > 1 for names in labels):
        return None
    places = [Rows(names.index(label), rows.outer) if label in names else None for names in labels]
    return places if op.name in COMBINE or None not in places[len(op.inputs) :] else None


def apply(op: Op, operands: list[Any], places: Sequence[Rows | None], shape: Any) -> list[Any]:
    """The operation on a chunk, for which its first output has this shape."""
    if op.name in ("broadcast_in_dim", "iota"):
        return op(*operands, shape=shape)
    if op.name == "reshape":
        return op(*operands, new_sizes=shape)
    if op.name not in ("slice", "dynamic_slice", "gather") or places[0] is None:
        return op(*operands)
    axis = places[0].axis
    numbers = op.params.get("dimension_numbers")
    if numbers and axis in numbers.operand_batching_dims:
        return op(*operands)
    if numbers and axis in numbers.collapsed_slice_dims:  # x[arange(n), y] counts from 0 again
        table, indices = operands
        assert places[1] is not None
        local = jax.lax.broadcasted_iota(indices.dtype, indices.shape, places[1].axis)
        part = jax.lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1)
        return op(table, jnp.where(part == numbers.start_index_map.index(axis), local, indices))
    name = "limit_indices" if op.name == "slice" else "slice_sizes"
    sizes = list(op.params[name])
    sizes[axis] = operands[0].shape[axis]
    return op(*operands, **{name: tuple(sizes)})


def _after(before: int, shape: tuple[int, ...], examples: int) -> Rows | None:
    """The rows of an array whose elements, in order, go through the examples `before` times."""
    for axis in range(len(shape)):
        outer, left = divmod(before, math.prod(shape[:axis]))
        if not left and shape[axis] % (outer * examples) == 0:
            return Rows(axis, outer)
    return None


def _axes(value: Value, without: Collection[int] = ()) -> list[Any]:
    return [axis for axis in range(len(value.shape)) if axis not in without]


def _aligned(op: Op, mixed: Collection[int] = ()) -> Labels:
    values = [*op.inputs, *op.outputs]
    return [[None if axis in mixed else axis for axis in _axes(value)] for value in values]


def _broadcast(value: Value, axes: Sequence[int], output: Value) -> list[Hashable]:
    return [a if n == output.shape[a] else None for a, n in zip(axes, value.shape, strict=True)]


def _elementwise(op: Op) -> Labels | None:
    output = op.outputs[0]
    if len(op.outputs) > 1 or any(len(x.shape) not in (0, len(output.shape)) for x in op.inputs):
        return None
    return [_broadcast(value, _axes(value), output) for value in [*op.inputs, output]]


def _dropping(op: Op, axes: Collection[int]) -> Labels:
    return [_axes(op.inputs[0]), *[_axes(op.inputs[0], axes)] * len(op.outputs)]


def _matrices(op: Op) -> Labels:
    rank = len(op.inputs[0].shape)
    return _aligned(op, [rank - 2, rank - 1])


def _fft(op: Op) -> Labels:
    return _aligned(op, _axes(op.inputs[0])[-len(op.params["fft_lengths"]) :])


def _pad(op: Op) -> Labels:
    return _aligned(op, [a for a, pads in enumerate(op.params["padding_config"]) if any(pads)])


def _window(op: Op) -> Labels:
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    mixed = [a for name in names for a, size in enumerate(op.params[name]) if size != 1]
    return _aligned(op, mixed + [a for a, pads in enumerate(op.params["padding"]) if any(pads)])


def _dot(op: Op) -> Labels:
    summed, batch = op.params["dimension_numbers"]
    left: list[Hashable] = [("left", axis) for axis in _axes(op.inputs[0])]
    right: list[Hashable] = [("right", axis) for axis in _axes(op.inputs[1])]
    for a, b in [*zip(*summed, strict=True), *zip(*batch, strict=True)]:
        right[b] = left[a]
    free = [label for label in left + right if (label in left) != (label in right)]
    return [left, right, [left[axis] for axis in batch[0]] + free]


def _convolution(op: Op) -> Labels | None:
    if op.params["batch_group_count"] != 1:
        return None
    numbers = op.params["dimension_numbers"]
    batch = numbers.lhs_spec[0], None, numbers.out_spec[0]
    return [[0 if axis == own else None for axis in _axes(op.inputs[0])] for own in batch]


def _indexed(op: Op, window: Any, dropped: Any, batch: Any, index_batch: Any) -> Labels:
    """Labels for an array, its indices, and the pieces that they pick out."""
    array: list[Hashable] = [None if a in dropped else a for a in _axes(op.inputs[0])]
    indices: list[Hashable] = [("index", axis) for axis in _axes(op.inputs[1])[:-1]]
    for own, index in zip(batch, index_batch, strict=True):
        array[own] = indices[index]
    pieces = list(indices)
    for axis, label in zip(window, _axes(op.inputs[0], [*dropped, *batch]), strict=True):
        pieces.insert(axis, label)
    return [array, [*indices, None], pieces]


def _scatter(op: Op) -> Labels:
    n = op.params["dimension_numbers"]
    batch = n.operand_batching_dims, n.scatter_indices_batching_dims
    labels = _indexed(op, n.update_window_dims, n.inserted_window_dims, *batch)
    return [*labels, labels[0]]


def _gather(op: Op) -> Labels:
    n = op.params["dimension_numbers"]
    batch = n.operand_batching_dims, n.start_indices_batching_dims
    labels = _indexed(op, n.offset_dims, n.collapsed_slice_dims, *batch)
    # In x[arange(n), y], each row of the result reads its own row of x.
    table, indices = op.inputs
    parts: Sequence[Value] = [indices]
    if indices.maker and indices.maker.name == "concatenate":
        parts = indices.maker.inputs
    if [part.shape for part in parts] == [(*indices.shape[:-1], 1)] * indices.shape[-1]:
        for axis, part in zip(n.start_index_map, parts, strict=True):
            along = _counts_along(part) if axis in n.collapsed_slice_dims else None
            if along is not None and table.shape[axis] == part.shape[along]:
                labels[0][axis] = labels[1][along]
    return labels


def _counts_along(value: Value) -> int | None:
    """The axis along which a value is surely 0, 1, 2, ..., as JAX's indexing writes that."""
    if not jnp.issubdtype(value.dtype, jnp.integer) or value.dtype.itemsize < 4:
        return None
    if (op := value.maker) is None:
        if (known := _known(value)) is None or known.size not in known.shape:
            return None
        is_count = np.array_equal(known.ravel(), np.arange(known.size))
        return known.shape.index(known.size) if is_count else None
    if op.name == "iota":
        return op.params["dimension"]
    if op.name == "convert_element_type":
        return _counts_along(op.inputs[0])
    if op.name == "select_n" and _is_never(op.inputs[0]):  # the wrapping of negative indices
        return _counts_along(op.inputs[1])
    if op.name == "broadcast_in_dim" and (along := _counts_along(op.inputs[0])) is not None:
        axis = op.params["broadcast_dimensions"][along]
        return axis if value.shape[axis] == op.inputs[0].shape[along] else None
    return None


def _is_never(condition: Value) -> bool:
    if (op := condition.maker) and op.name == "lt":
        return _is_zero(op.inputs[1]) and _counts_along(op.inputs[0]) is not None
    return _is_zero(condition)


def _is_zero(value: Value) -> bool:
    return (known := _known(value)) is not None and not known.any()


def _known(value: Value) -> Any:
    is_known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return np.asarray(value.constant) if is_known else None


def _each(names: str, rule: Callable[[Op], Labels | None]) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Callable[[Op], Labels | None]] = {
    **_each(_ELEMENTWISE + "bitcast_convert_type device_put", _elementwise),
    # These move positions only along axes whose size they change.
    **_each("slice dynamic_slice dynamic_update_slice split tile", _aligned),
    **_each("concatenate iota sort", lambda op: _aligned(op, [op.params["dimension"]])),
    **_each(
        "cumsum cumprod cummax cummin cumlogsumexp top_k",
        lambda op: _aligned(op, [op.params["axis"]]),
    ),
    **_each(
        "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin",
        lambda op: _dropping(op, op.params["axes"]),
    ),
    **_each("reduce_window reduce_window_sum reduce_window_max reduce_window_min", _window),
    **_each("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max", _scatter),
    **_each("cholesky triangular_solve eigh svd qr lu", _matrices),
    "broadcast_in_dim": lambda op: [
        _broadcast(op.inputs[0], op.params["broadcast_dimensions"], op.outputs[0]),
        _axes(op.outputs[0]),
    ],
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "fft": _fft,
    "gather": _gather,
    "pad": _pad,
    "rev": lambda op: _aligned(op, op.params["dimensions"]),
    "squeeze": lambda op: _dropping(op, op.params["dimensions"]),
    "stack": lambda op: [
        *[_axes(op.outputs[0], [op.params["axis"]])] * len(op.inputs),
        [None if axis == op.params["axis"] else axis for axis in _axes(op.outputs[0])],
    ],
    "transpose": lambda op: [_axes(op.inputs[0]), list(op.params["permutation"])],
    "unstack": lambda op: _dropping(op, [op.params["axis"]]),
}
