"""Tracing a function of pytrees into a Graph of plain arrays."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import is_traced
from jaxrace._engine import compat
from jaxrace._engine.graph import Builder, Graph
from jaxrace._engine.rewrite import arithmetic_as_in_one_run, rewritten
from jaxrace._fingerprint import fingerprint
from jaxrace._search.code import is_library_code
from jaxrace.problems import Problem

# Small tables of integers are mostly indices, which lanes need to know.
_LARGEST_INLINED_TABLE = 256
_EFFORT = 0.05  # about a millisecond, where tracing again costs ten or more


class Afresh:
    """Makes JAX trace users' code again, unless all that it reads is as it was.

    JAX reuses its trace of any function given to jit, scan, odeint and the like, with the globals
    of that day. One of these serves one race.
    """

    def __init__(self) -> None:
        self._unseen = object()

    def __call__(self, *things: Any) -> contextlib.AbstractContextManager[Any]:
        held = (x._functions if isinstance(x, Problem) else x for x in things)
        if not (users := [code for code in held if not is_library_code(code)]):
            return contextlib.nullcontext()
        return compat.trace_context(fingerprint(users, _EFFORT) or self._unseen)


class Traced(NamedTuple):
    """A graph, and the arrays that its function closed over: its first group of inputs."""

    graph: Graph
    constants: list[Any]


def trace(function: Callable[..., tuple[Any, ...]], *likes: Any) -> tuple[Traced, tuple[Any, ...]]:
    """Trace `function` on pytrees of ShapeDtypeStructs, and give its results in that form too.

    Each argument and each result becomes one group of the graph. PRNG keys cross as their data.
    """
    results: list[Any] = []

    def a_step_of_the_race(*groups: Sequence[Any]) -> list[list[Any]]:
        returned = function(*map(from_leaves, likes, groups))
        results[:] = [jax.tree.map(like, tree) for tree in returned]
        return [to_leaves(tree) for tree in returned]

    arguments = [[plain_like(leaf) for leaf in jax.tree.leaves(tree)] for tree in likes]
    closed = jax.make_jaxpr(a_step_of_the_race)(*arguments)

    builder = Builder()
    constants: dict[int, Any] = {}

    def constant(array: Any) -> int:
        if is_traced(array):
            raise TypeError("A race cannot run inside jit, vmap or grad. Use jaxrace.run there.")
        is_table = isinstance(array.dtype, np.dtype) and array.dtype.kind in "bi"
        if is_table and array.size <= _LARGEST_INLINED_TABLE:
            return builder.literal(array, array.dtype)
        constants[name := builder.value(array)] = array
        return name

    inputs = [[builder.value(leaf) for leaf in group] for group in arguments]
    flat = iter(builder.add_jaxpr(closed, list(itertools.chain(*inputs)), constant))
    outputs = [[next(flat) for _ in jax.tree.leaves(tree)] for tree in results]
    needed = builder.needed(outputs)[0]
    used = [name for name in constants if name in needed]
    graph = rewritten(builder.finish([used, *inputs], outputs), arithmetic_as_in_one_run)
    return Traced(graph, [_snapshot(constants[name]) for name in used]), tuple(results)


def like(array: Any) -> jax.ShapeDtypeStruct:
    typed = jax.typeof(array)
    return jax.ShapeDtypeStruct(typed.shape, typed.dtype)


def form(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    """A tree's structure and shapes. Unlike trees themselves, these always compare by value."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jnp.shape(leaf) for leaf in leaves]


def is_key(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def to_leaves(tree: Any) -> list[Any]:
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def from_leaves(likes: Any, leaves: Sequence[Any]) -> Any:
    wanted, structure = jax.tree.flatten(likes)
    return jax.tree.unflatten(
        structure,
        (
            jax.random.wrap_key_data(leaf, dtype=want.dtype) if is_key(want) else leaf
            for want, leaf in zip(wanted, leaves, strict=True)
        ),
    )


def plain_like(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf


def _snapshot(array: Any) -> Any:
    """The user may edit a NumPy array while a Result still needs it."""
    return array if isinstance(array, jax.Array) else np.array(array)
