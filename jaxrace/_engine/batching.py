"""Applying the graphs of one run to a block of runs, as whole arrays or as lanes.

A block is rows by seeds, where a row is one configuration on one problem.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrace._engine.graph import Graph


class Varies(enum.Enum):
    """Along which of (rows, seeds) a value differs. It has an axis for just those."""

    BY_RUN = (0, 0)
    BY_ROW = (0, None)
    BY_SEED = (None, 0)
    NOT = (None, None)

    @property
    def rank(self) -> int:
        return self.value.count(0)


class Block(NamedTuple):
    rows: int
    seeds: int
    rows_last: bool = False  # the last axis is the one that a CPU vectorises

    @property
    def shape(self) -> tuple[int, int]:
        return (self.seeds, self.rows) if self.rows_last else (self.rows, self.seeds)

    def lift(self, function: Any, inputs: Any, outputs: Any) -> Callable[..., Any]:
        """`function` over the block, given how each of its inputs and outputs `Varies`."""
        for axis in (0, 1) if self.rows_last else (1, 0):
            ins, outs = jax.tree.map(lambda varies, i=axis: varies.value[i], (inputs, outputs))
            # Dropping an axis of one traces faster, but among many runs it makes XLA fuse worse.
            is_lone = self.shape == (1, 1)
            function = (
                _without_axis(function, ins, outs)
                if is_lone
                else jax.vmap(function, ins, outs, axis_size=self[axis])
            )
        return function

    def lift_over_parts(self, function: Any, inputs: Any, parts: int) -> Callable[..., Any]:
        """`lift`, and then over a leading axis that values by row and by run also have."""
        lifted = self.lift(function, inputs, Varies.BY_RUN)
        axes = tuple(varies.value[0] for varies in inputs)
        if parts == 1 and self.shape == (1, 1):
            return _without_axis(lifted, axes, 0)
        return jax.vmap(lifted, axes, axis_size=parts)


def _without_axis(function: Any, ins: Any, outs: Any) -> Callable[..., Any]:
    """What `jax.vmap` gives over a leading axis of length one."""

    def where_mapped(change: Any, axes: Any, tree: Any) -> Any:
        def each(axis: int | None, subtree: Any) -> Any:
            return subtree if axis is None else jax.tree.map(lambda x: change(x, [0]), subtree)

        return jax.tree.map(each, axes, tree, is_leaf=lambda axis: axis is None)

    def alone(*arguments: Any) -> Any:
        results = function(*where_mapped(lax.squeeze, ins, arguments))
        return where_mapped(lax.expand_dims, outs, results)

    return alone


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lanes:
    """An array held as its elements, each of which may have axes over runs."""

    elements: list[jax.Array]
    shape: tuple[int, ...] = field(metadata={"static": True})


def to_elements(tree: Any, rank: int) -> Any:
    """Each array as Lanes, keeping its first `rank` axes."""

    def split(array: jax.Array) -> Lanes:
        shape = array.shape[rank:]
        if not shape:
            return Lanes([array], ())
        flat = lax.reshape(array, (*array.shape[:rank], math.prod(shape)))
        return Lanes([lax.index_in_dim(flat, i, rank, False) for i in range(flat.shape[-1])], shape)

    return jax.tree.map(split, tree)


def to_arrays(tree: Any) -> Any:
    """Undo `to_elements`. Arrays pass through."""

    def join(node: Any) -> Any:
        if not isinstance(node, Lanes):
            return node
        first = node.elements[0]
        return (
            jnp.stack(node.elements, -1).reshape(first.shape + node.shape) if node.shape else first
        )

    return jax.tree.map(join, tree, is_leaf=lambda node: isinstance(node, Lanes))


class Stage(NamedTuple):
    """A graph, with its form as lanes if that is the form to run."""

    graph: Graph
    lanes: Graph | None = None

    def __call__(self, *groups: Any) -> tuple[list[Any], ...]:
        if self.lanes is None:
            return self.graph(*groups)
        elements = itertools.chain(*self.lanes(*map(jax.tree.leaves, groups)))
        take = functools.partial(itertools.islice, elements)
        shapes = [[self.graph.types[name].shape for name in group] for group in self.graph.outputs]
        return tuple([Lanes(list(take(math.prod(s))), s) for s in group] for group in shapes)
