"""Replacing operations that XLA would run wrongly, or differently from one path to another."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrace._compiler.graph import Builder, Graph, Op, from_jaxpr, is_jaxpr, jaxprs_in

# For a graph, the functions of `(op, *operands)` that replace some operations, by position.
Rule = Callable[[Graph], dict[int, Callable[..., Any]]]

# The rank of the first operand of each LAPACK primitive, after any batch axes.
LAPACK = {
    **dict.fromkeys(["cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "lu", "ormqr"], 2),
    **dict.fromkeys(["householder_product", "qr", "schur", "svd", "triangular_solve"], 2),
    **{"tridiagonal": 2, "tridiagonal_solve": 1},
}
# jaxlib keeps a batch on one thread if it costs under 200,000 operations. This many times the
# longest side cubed stays below that for any routine that takes under 100 n³.
_INLINE_CUBES = 2000

_ROUNDS = {"floor", "ceil", "round", "rem"}
_COMPARES = {"eq", "ne", "lt", "le", "gt", "ge", "sign"}
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze"}


def rewritten(graph: Graph, rule: Rule) -> Graph:
    """`graph` with the rule applied at every depth; the same object if nothing changes."""
    replacements = rule(graph)
    ops = [_with_rewritten_bodies(op, rule) for op in graph.ops]
    if not replacements and all(new is old for new, old in zip(ops, graph.ops, strict=True)):
        return graph
    builder = Builder(graph)
    renamed: dict[int, int] = {}
    for position, op in enumerate(ops):
        op = op._replace(inputs=tuple(renamed.get(name, name) for name in op.inputs))
        if position not in replacements:
            builder.ops.append(op)
            continue
        results = builder.add_traced(functools.partial(replacements[position], op), op.inputs)
        renamed.update(zip(op.outputs, results, strict=True))
    outputs = {group: [renamed.get(x, x) for x in names] for group, names in graph.outputs.items()}
    return builder.finish(graph.inputs, outputs)


def _with_rewritten_bodies(op: Op, rule: Rule) -> Op:
    def body(old: Any) -> Any:
        if not is_jaxpr(old):
            return old
        graph, constants = from_jaxpr(old)
        if (new := rewritten(graph, rule)) is graph:
            return old
        likes = [var.aval for var in getattr(old, "jaxpr", old).invars]
        closed = jax.make_jaxpr(lambda *x: new(constants=constants, operands=x)["results"])(*likes)
        changed.append(old)
        return closed if isinstance(old, type(closed)) else closed.jaxpr

    changed: list[Any] = []
    bodies = {
        name: jax.tree.map(body, value, is_leaf=is_jaxpr)
        for name, value in op.params.items()
        if jaxprs_in(value)
    }
    return op._replace(params={**op.params, **bodies}) if changed else op


def small_lapack_batches(graph: Graph) -> dict[int, Callable[..., Any]]:
    """Cut batches of matrices so small that jaxlib works on them in the calling thread.

    It shares a large batch among XLA's threads, and waits. If every one of those threads is itself
    waiting like that, nothing ever ends.
    """
    found: dict[int, Callable[..., Any]] = {}
    for position, op in enumerate(graph.ops):
        if op.primitive.name in LAPACK:
            shapes = [graph.types[name].shape for name in op.inputs]
            batch = shapes[0][: -LAPACK[op.primitive.name]]
            side = max(max(shape[len(batch) :]) for shape in shapes)
            most = max(1, _INLINE_CUBES // max(side, 1) ** 3)
            if math.prod(batch) > most:
                found[position] = functools.partial(_in_small_batches, batch, most)
    return found


def _in_small_batches(batch: tuple[int, ...], most: int, op: Op, *operands: jax.Array) -> Any:
    flat = [x.reshape(-1, *x.shape[len(batch) :]) for x in operands]
    results = lax.map(lambda one: op(*one), flat, batch_size=most if most > 1 else None)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)


def arithmetic_as_in_one_run(graph: Graph) -> dict[int, Callable[..., Any]]:
    """Settle two simplifications that XLA makes or not, depending on the shapes that it sees.

    It turns `x * mask` into a choice unless the mask is broadcast, which matters where `x` is
    infinite. And it multiplies by the reciprocal of a broadcast divisor, so that 41 / 41 < 1.
    """
    makers = {op.outputs[0]: op for op in graph.ops if op.outputs}
    found: dict[int, Callable[..., Any]] = {}
    rounded: set[int] = set()
    compared: set[int] = set()

    def size(name: int) -> int:
        return math.prod(graph.types[name].shape)

    def is_float(name: int) -> bool:
        return getattr(graph.types[name].dtype, "kind", "") in ("f", "V")

    def mask_behind(name: int) -> int | None:
        while name in makers and makers[name].primitive.name in _RESHAPES:
            name = makers[name].inputs[0]
        is_cast = name in makers and makers[name].primitive.name == "convert_element_type"
        return name if is_cast and graph.types[makers[name].inputs[0]].dtype == bool else None

    for position, op in reversed(list(enumerate(graph.ops))):
        kind = op.primitive.name
        if kind == "mul" and is_float(op.outputs[0]):
            for side, mask in enumerate(map(mask_behind, op.inputs)):
                if mask is not None:
                    product = _choice if size(mask) == size(op.outputs[0]) else _true_product
                    found[position] = functools.partial(product, side)
        is_rounded, is_compared = (not x.isdisjoint(op.outputs) for x in (rounded, compared))
        # Exact ties come from counts and settings, which are scalars.
        is_delicate = is_rounded or (is_compared and size(op.outputs[0]) == 1)
        if kind == "div" and is_delicate and op.inputs[1] not in graph.literals:
            found[position] = _true_quotient
        truncates = kind == "convert_element_type" and not is_float(op.outputs[0])
        if is_rounded or kind in _ROUNDS or truncates:
            rounded.update(filter(is_float, op.inputs))
        if is_compared or kind in _COMPARES:
            compared.update(filter(is_float, op.inputs))
    return found


def _choice(side: int, op: Op, *operands: jax.Array) -> jax.Array:
    return jnp.where(operands[side] != 0, operands[1 - side], 0)


def _true_product(side: int, op: Op, *operands: jax.Array) -> jax.Array:
    mask = operands[side]
    return op(operands[1 - side], jnp.where(mask != 0, jnp.ones_like(mask), 0))


def _true_quotient(op: Op, x: jax.Array, divisor: jax.Array) -> jax.Array:
    # This divisor is the same but where the quotient is NaN anyway, and is no longer a broadcast.
    return op(x, jnp.where(x != x, x, divisor))
