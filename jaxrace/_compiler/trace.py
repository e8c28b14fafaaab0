"""Tracing a function of pytrees into a Graph of plain arrays."""

import contextlib
import hashlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrace._arguments import is_traced
from jaxrace._code import is_library_code
from jaxrace._compiler import compat
from jaxrace._compiler.graph import Builder, Graph
from jaxrace._compiler.rewrite import arithmetic_as_in_one_run, rewritten
from jaxrace._fingerprint import fingerprint
from jaxrace._forms import Tree, from_leaves, like, plain_likes, to_leaves
from jaxrace.problems import Problem

# Small tables of integers are mostly indices, which lanes need to know.
_LARGEST_INLINED_TABLE = 256
_EFFORT = 0.05  # about a millisecond, where tracing again costs ten or more

_snapshots: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


class Afresh:
    """Makes JAX trace users' code again, unless all that it reads is as it was.

    JAX reuses its trace of any function given to jit, scan, odeint and the like, with the globals
    of that day. One of these serves one race.
    """

    def __init__(self) -> None:
        self._unseen = object()
        self._keys: dict[int, tuple[Any, Hashable]] = {}  # with each thing, so that its id holds

    def __call__(self, *things: Any) -> contextlib.AbstractContextManager[Any]:
        keys = frozenset(filter(None, map(self._key, things)))
        return compat.trace_context(keys) if keys else contextlib.nullcontext()

    def _key(self, thing: Any) -> Hashable:
        if id(thing) not in self._keys:
            code = thing._functions if isinstance(thing, Problem) else thing
            key = None if is_library_code(code) else fingerprint(code, _EFFORT) or self._unseen
            self._keys[id(thing)] = thing, key
        return self._keys[id(thing)][1]


class Traced(NamedTuple):
    """A graph, and the arrays that its function closed over: its group `constants`."""

    graph: Graph
    constants: list[Any]


def trace(
    function: Callable[..., dict[str, Tree]], **likes: Tree
) -> tuple[Traced, dict[str, Tree]]:
    """Trace `function` on pytrees of stand-ins, and give its results in that form too.

    Each keyword and each result becomes one group of the graph. PRNG keys cross as their data.
    """
    results: dict[str, Tree] = {}

    def a_step_of_the_race(*groups: Sequence[Any]) -> list[list[Any]]:
        returned = function(
            **dict(zip(likes, map(from_leaves, likes.values(), groups), strict=True))
        )
        results.update((name, jax.tree.map(like, tree)) for name, tree in returned.items())
        return list(map(to_leaves, returned.values()))

    arguments = {group: plain_likes(tree) for group, tree in likes.items()}
    closed = jax.make_jaxpr(a_step_of_the_race)(*arguments.values())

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

    inputs = {group: list(map(builder.value, leaves)) for group, leaves in arguments.items()}
    flat = iter(builder.add_jaxpr(closed, list(itertools.chain(*inputs.values())), constant))
    outputs = {group: [next(flat) for _ in jax.tree.leaves(x)] for group, x in results.items()}
    needed = builder.needed(outputs)[0]
    used = [name for name in constants if name in needed]
    graph = rewritten(
        builder.finish({"constants": used, **inputs}, outputs), arithmetic_as_in_one_run
    )
    return Traced(graph, [_snapshot(constants[name]) for name in used]), results


def _snapshot(array: Any) -> Any:
    """The user may edit a NumPy array while a Result still needs it. Equal ones share a copy."""
    if isinstance(array, jax.Array):
        return array
    given = np.asarray(array, order="C")
    contents = given.reshape(-1).view(np.uint8)
    key = given.shape, given.dtype, hashlib.sha256(contents.data).digest()
    if (held := _snapshots.get(key)) is None:
        held = _snapshots[key] = given.copy()
    return held
