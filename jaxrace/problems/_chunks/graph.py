"""A jaxpr as one list of operations, with its calls inlined and its repeats merged."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal, Primitive

# Primitives that only wrap a jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(["jit", "remat2", "composite"], "jaxpr"),
    **dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    **dict.fromkeys(["closed_call", "eval_jaxpr"], "call_jaxpr"),
}


@dataclass(eq=False, repr=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    maker: "Op | None" = None
    constant: Any = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False, repr=False)
class Op:
    primitive: Primitive
    params: Mapping[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()

    @property
    def name(self) -> str:
        return self.primitive.name

    def __call__(self, *operands: Any, **changes: Any) -> list[Any]:
        params = self.primitive.get_bind_params({**self.params, **changes})
        result = self.primitive.bind(*operands, **params)
        return list(result) if self.primitive.multiple_results else [result]


class Graph(NamedTuple):
    constants: dict[Value, Any]
    captured: list[Value]  # the constants that the function closed over, in the jaxpr's order
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]


def flatten(closed: Any) -> Graph:
    """Merging repeats lets a loss and its metrics share one forward pass."""
    constants: dict[Any, Value] = {}
    ops: dict[Any, Op] = {}

    def constant(var: Any, array: Any) -> Value:
        is_number = isinstance(var, Literal) and not np.ndim(array)
        key = (var.aval, np.asarray(array).tobytes()) if is_number else id(array)
        return constants.setdefault(key, _like(var, constant=array))

    def captured(closed: Any) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        return list(map(constant, jaxpr.constvars, getattr(closed, "consts", ())))

    def inline(closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*captured(closed), *inputs], strict=True)
        )

        def read(atom: Any) -> Value:
            return constant(atom, atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            operands = tuple(map(read, eqn.invars))
            if (inner := eqn.params.get(_CALLS.get(eqn.primitive.name))) is not None:
                results: Sequence[Value] = inline(inner, operands)
            else:
                op = Op(eqn.primitive, eqn.params, operands)
                op.outputs = [_like(var, maker=op) for var in eqn.outvars]
                results = ops.setdefault(_key(op), op).outputs
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    inputs = [_like(var) for var in closed.jaxpr.invars]
    outputs = inline(closed, inputs)
    known = {value: value.constant for value in constants.values()}
    return Graph(known, captured(closed), inputs, _needed(list(ops.values()), outputs), outputs)


def _like(var: Any, **origin: Any) -> Value:
    # The token of an ordered effect has neither shape nor dtype.
    return Value(getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None), **origin)


def _key(op: Op) -> Any:
    key = op.primitive, op.inputs, tuple(op.params.items())
    try:
        hash(key)
    except TypeError:
        return op
    return key


def _needed(ops: list[Op], outputs: list[Value]) -> list[Op]:
    makers = {value.maker for value in outputs}
    for op in reversed(ops):
        if op in makers:
            makers.update(value.maker for value in op.inputs)
    return [op for op in ops if op in makers]
