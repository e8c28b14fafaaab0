"""Scalar operations for the GPU kernel, in terms of those that Mosaic GPU has and gets right.

It lacks `pow`, `log1p` and more; its `sign` loses NaN, its cast to bool truncates, and
its `not` fails on vectors. Operands
here are float32, int32 or bool, and each is a scalar or a vector over runs.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace._compiler.graph import Graph, Op

_NATIVE = """abs add and clamp cos div eq exp exp2 ge gt le log log2 logistic lt max min mul ne
neg one_minus_square or rsqrt sin sqrt square sub tanh xor""".split()  # noqa: SIM905

QUICK = "instruction"  # a parameter of ours, which names the one to use for an operation
_LEAST_EPS = 1e-10  # The root of a subnormal number is a hundredth of its rounding.
_LEAST_NORMAL = float(np.finfo(np.float32).tiny)

_f32, _i32 = np.float32, np.int32
_INF, _NAN, _LN2 = _f32(np.inf), _f32(np.nan), _f32(np.log(2))


def can_apply(op: Op) -> bool:
    return op.primitive.name in _NATIVE or op.primitive.name in _REWRITES


def apply(op: Op, *operands: Any) -> jax.Array:
    if len(operands) == 1 or op.primitive.name == "pow":
        # Mosaic GPU's functions of one float take no literal, but they do take a difference.
        is_literal = [isinstance(x, np.ndarray) and x.dtype == _f32 for x in operands]
        operands = tuple(
            lax.sub(x, _f32(0)) if so else x for x, so in zip(operands, is_literal, strict=True)
        )
    operands = _alike(*operands)
    rewrite = _REWRITES.get(op.primitive.name)
    op = op._replace(params={name: x for name, x in op.params.items() if name != QUICK})
    return op(*operands) if rewrite is None else rewrite(*operands, **op.params)


def with_quick_roots(graph: Graph) -> Graph:
    """Mark the steps of `a / (gain * sqrt(v) + eps)` and `rsqrt(v + eps)` as one instruction each.

    They take up to eight otherwise, to allow for subnormal numbers. Here `eps` hides those.
    """
    makers = {op.outputs[0]: op for op in graph.ops}
    uses = Counter(name for op in graph.ops for name in op.inputs)
    uses.update(name for names in graph.outputs.values() for name in names)

    def made_by(primitive: str, *names: int) -> list[Op]:
        return [makers[x] for x in names if x in makers and makers[x].primitive.name == primitive]

    def is_eps(name: int, least: float) -> bool:
        floors = (x for op in made_by("add", name) for x in op.inputs)  # as in our own Adam
        return any(1 >= graph.literals.get(x, 0) >= least for x in (name, *floors))

    def before_eps(name: int, least: float) -> list[int]:
        pairs = (pair for op in made_by("add", name) for pair in (op.inputs, op.inputs[::-1]))
        return [x for x, eps in pairs if is_eps(eps, least)]

    def roots(divisor: int, least: float) -> list[Op]:
        terms = [x for x in before_eps(divisor, least) if uses[x] == 1]
        return made_by("sqrt", *terms, *(x for op in made_by("mul", *terms) for x in op.inputs))

    marks = {}
    for op in graph.ops:
        if op.primitive.name == "rsqrt" and before_eps(op.inputs[0], _LEAST_EPS):
            marks[op.outputs] = "rsqrt"
        if op.primitive.name == "div" and roots(op.inputs[1], _LEAST_NORMAL):
            marks[op.outputs] = "rcp"
            hidden = (x for x in roots(op.inputs[1], _LEAST_EPS) if uses[x.outputs[0]] == 1)
            marks |= {root.outputs: "sqrt" for root in hidden}
    ops = [
        op._replace(params={**op.params, QUICK: marks[op.outputs]}) if op.outputs in marks else op
        for op in graph.ops
    ]
    return dataclasses.replace(graph, ops=ops)


def _alike(*operands: Any) -> tuple[Any, ...]:
    shape = max(map(np.shape, operands))
    return tuple(x if np.shape(x) == shape else lax.broadcast(x, shape) for x in operands)


def _where(condition: Any, chosen: Any, otherwise: Any) -> jax.Array:
    return lax.select(*_alike(condition, chosen, otherwise))


def _convert(x: jax.Array, new_dtype: Any, **_: Any) -> jax.Array:
    new = np.dtype(new_dtype).type
    if x.dtype == bool:
        return _where(x, new(1), new(0))
    if new is np.bool_:
        return x != x.dtype.type(0)
    if new is _i32:  # XLA saturates, and takes NaN to 0.
        inside = _where(jnp.abs(x) < _f32(2**31), x, _f32(0)).astype(_i32)
        return _where(
            x >= _f32(2**31), _i32(2**31 - 1), _where(x <= _f32(-(2**31)), _i32(-(2**31)), inside)
        )
    return lax.convert_element_type(x, new_dtype)


def _select(which: jax.Array, *cases: jax.Array) -> jax.Array:
    if which.dtype == bool:
        return lax.select_n(which, *cases)
    later = enumerate(cases[1:], 1)
    return functools.reduce(
        lambda x, case: _where(which >= _i32(case[0]), case[1], x), later, cases[0]
    )


def _sign(x: jax.Array) -> jax.Array:
    number = x.dtype.type
    return _where(x > number(0), number(1), _where(x < number(0), number(-1), x))


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    if y == 0:
        return lax.full_like(x, 1)
    power = x if abs(y) == 1 else lax.integer_pow(x, abs(y))
    return power if y > 0 else _f32(1) / power


def _nearest(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _floor(x: jax.Array) -> jax.Array:
    return _where(_nearest(x) > x, _nearest(x) - _f32(1), _nearest(x))


def _log1p(x: jax.Array) -> jax.Array:
    """Dividing by the sum's own increment cancels the error of rounding that sum."""
    total = _f32(1) + x
    corrected = jnp.log(total) * (x / (total - _f32(1)))
    return _where((total == _f32(1)) | (x == _INF), x, corrected)


def _expm1(x: jax.Array) -> jax.Array:
    power = jnp.exp(x)
    near = _where(power == _f32(1), x, (power - _f32(1)) * (x / jnp.log(power)))
    return _where(jnp.abs(x) < _f32(1), near, power - _f32(1))


def _sinh(x: jax.Array) -> jax.Array:
    rise, root = _expm1(jnp.abs(x)), jnp.exp(jnp.abs(x) * _f32(0.5))
    small = _f32(0.5) * (rise + rise / (rise + _f32(1)))
    return _sign(x) * _where(jnp.abs(x) < _f32(20), small, _f32(0.5) * root * root)


def _cosh(x: jax.Array) -> jax.Array:
    root = jnp.exp(jnp.abs(x) * _f32(0.5))
    return _f32(0.5) * root * root + _f32(0.5) / root / root


def _times_power_of_two(x: jax.Array, n: jax.Array) -> jax.Array:
    """`x * 2**n` for a whole `n`, in two exact factors so that neither overflows."""
    half = _nearest(n * _f32(0.5))
    return x * lax.exp2(half) * lax.exp2(n - half)


def _positive_pow(x: jax.Array, y: jax.Array) -> jax.Array:
    """`exp(y log x)` loses a bit for each doubling of its argument, so take x's exponent apart."""
    exponent = _nearest(jnp.log(x) / _LN2)
    mantissa = _times_power_of_two(x, -exponent)
    high = _nearest(y * _f32(256)) / _f32(256)  # so few bits that times the exponent it is exact
    exact, rest = high * exponent, y * jnp.log(mantissa) + (y - high) * exponent * _LN2
    whole = _nearest(exact + rest / _LN2)
    scaled = _times_power_of_two(jnp.exp((exact - whole) * _LN2 + rest), whole)
    rough = y * jnp.log(x)
    return _where(jnp.abs(rough) < _f32(110), scaled, jnp.exp(rough))


def _pow(x: jax.Array, y: jax.Array, **_: Any) -> jax.Array:
    y = y if y.dtype == _f32 else y.astype(_f32)
    size = _where(jnp.abs(x) == _f32(1), _f32(1), _positive_pow(jnp.abs(x), y))
    is_whole = _nearest(y) == y
    is_odd = is_whole & (_nearest(y * _f32(0.5)) != y * _f32(0.5))
    signed = _where(is_odd & ((x < _f32(0)) | (_f32(1) / x < _f32(0))), -size, size)
    is_complex = (x < _f32(0)) & (x > -_INF) & (_nearest(y) != y)
    return _where(y == _f32(0), _f32(1), _where(is_complex, _NAN, signed))


def _unary(function: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, **_: function(x)


_REWRITES: dict[str, Callable[..., jax.Array]] = {
    "add_any": lax.add,
    "ceil": _unary(lambda x: -_floor(-x)),
    "convert_element_type": _convert,
    "cosh": _unary(_cosh),
    "expm1": _unary(_expm1),
    "floor": _unary(_floor),
    "integer_pow": _integer_pow,
    "is_finite": _unary(lambda x: jnp.abs(x) < _INF),
    "log1p": _unary(_log1p),
    "not": _unary(
        lambda x: _where(x, _i32(1), _i32(0)) == _i32(0) if x.dtype == bool else _i32(-1) - x
    ),
    "pow": _pow,
    "round": lax.round,
    "select_n": _select,
    "sign": _sign,
    "sinh": _unary(_sinh),
    "tan": _unary(lambda x: jnp.sin(x) / jnp.cos(x)),
}
