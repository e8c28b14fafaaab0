"""Runs last: a graph evaluated with a tile's runs as the last axis of every array.

Under vmap a small model's products are library calls, and its short axes leave vectors half empty.
Here each instruction serves a whole vector of runs, whatever the model's own shapes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace._algorithm import Array
from jaxrace._compiler.graph import Builder, Graph, Op, from_jaxpr, is_jaxpr
from jaxrace._compiler.runs_last_rules import RULES, VECTOR


def width(rows: int, seeds: int) -> int:
    """The length of the last axis: whole vectors. Spare places repeat the last run."""
    return -(-rows * seeds // VECTOR) * VECTOR


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Wide:
    """An array with the axes (..., one run's own, run)."""

    array: Array
    rank: int = field(metadata={"static": True})  # of one run's own
    tile: tuple[int, int] = field(metadata={"static": True})  # rows and seeds

    @classmethod
    def of(cls, array: Array, tile: tuple[int, int], leading: int = 0) -> "Wide":
        """From the axes (..., row, seed, one run's own), of which `leading` come first."""
        before, own = array.shape[:leading], array.shape[leading + 2 :]
        flat = jnp.moveaxis(array.reshape(*before, tile[0] * tile[1], *own), leading, -1)
        spare = jnp.broadcast_to(flat[..., -1:], (*before, *own, width(*tile) - flat.shape[-1]))
        return cls(lax.optimization_barrier(jnp.concatenate([flat, spare], -1)), len(own), tile)

    def as_array(self) -> Array:
        """Undo `of`."""
        array, leading = lax.optimization_barrier(self.array), self.array.ndim - self.rank - 1
        flat = jnp.moveaxis(array[..., : self.tile[0] * self.tile[1]], -1, leading)
        return flat.reshape(*flat.shape[:leading], *self.tile, *flat.shape[leading + 1 :])

    def where(self, of_runs: Array, otherwise: "Wide") -> "Wide":
        mask = Wide.of(of_runs, self.tile, of_runs.ndim - 2).array
        mask = lax.expand_dims(mask, range(mask.ndim - 1, self.array.ndim - 1))
        return Wide(jnp.where(mask, self.array, otherwise.array), self.rank, self.tile)

    def of_one(self, run: Array) -> "Wide":
        """With that run's values for all."""
        return Wide(lax.dynamic_index_in_dim(self.array, run, -1), self.rank, self.tile)


class BySeed(NamedTuple):
    """An array with the axes (seed, one run's own). All rows share the work on it."""

    array: Array


def call(
    graph: Graph, tile: tuple[int, int], same: dict[str, Sequence[bool]], /, **groups: Sequence[Any]
) -> dict[str, list[Any]]:
    """`graph` on a tile's values, each of which is Wide, BySeed or one array for all runs.

    The outputs are Wide, but for those that `same` marks.
    """
    evaluator = Evaluator(tile)

    def taken(value: Any) -> Any:
        if isinstance(value, BySeed) and tile[1] == 1:
            return value.array[0]
        return value

    inputs = {group: list(map(taken, groups[group])) for group, x in graph.inputs.items() if x}
    return {
        group: [
            x if same.get(group) and same[group][i] else evaluator.wide(evaluator.spread(x))
            for i, x in enumerate(values)
        ]
        for group, values in _with_swapped_products(graph)(evaluator.apply, **inputs).items()
    }


class Evaluator:
    """Applies operations to the values of one tile."""

    def __init__(self, tile: tuple[int, int]) -> None:
        self._tile, self.width = tile, width(*tile)
        self._spread: dict[int, tuple[BySeed, Array]] = {}

    def wide(self, array: Array) -> Wide:
        return Wide(array, array.ndim - 1, self._tile)

    def varies(self, value: Any) -> bool:
        return isinstance(value, Wide | BySeed)

    def spread(self, value: Any) -> Array:
        """Any value as an array with the runs last."""
        if isinstance(value, Wide):
            return value.array
        if not isinstance(value, BySeed):
            return lax.broadcast_in_dim(
                value, (*np.shape(value), self.width), range(np.ndim(value))
            )
        if id(value) not in self._spread:
            # Choices are vector instructions, where a gather would move one number at a time.
            runs = np.minimum(np.arange(self.width), self._tile[0] * self._tile[1] - 1)
            seeds = lax.optimization_barrier(np.int32(runs % self._tile[1]))
            found, *others = map(self.spread, lax.optimization_barrier(value.array))
            for seed, own in enumerate(others, 1):
                found = jnp.where(seeds == seed, own, found)
            self._spread[id(value)] = value, lax.optimization_barrier(found)
        return self._spread[id(value)][1]

    def call(self, function: Any, *operands: Any) -> list[Any]:
        """A jaxpr, or a function of one run's arrays, on these values."""
        if not is_jaxpr(function):
            function = jax.make_jaxpr(function)(*map(_like, operands))
        graph, constants = from_jaxpr(function)
        graph = _with_swapped_products(graph)
        return graph(self.apply, constants=constants, operands=operands)["results"]

    def apply(self, op: Op, *operands: Any) -> Any:
        if not any(map(self.varies, operands)):
            return op(*operands)
        if not any(isinstance(x, Wide) for x in operands):
            return self._vmapped(op, operands, lambda x: x.array, 0, BySeed)
        rule = RULES.get(op.primitive.name)
        found = rule(self, op, *operands) if rule else None
        return self._vmapped(op, operands, self.spread, -1, self.wide) if found is None else found

    def _vmapped(
        self, op: Op, operands: Sequence[Any], array: Callable[..., Any], axis: int, kind: Any
    ) -> Any:
        axes = [axis if self.varies(x) else None for x in operands]
        arrays = [array(x) if self.varies(x) else x for x in operands]
        results = jax.vmap(op.__call__, axes, axis)(*arrays)
        return list(map(kind, results)) if op.primitive.multiple_results else kind(results)


@functools.lru_cache(maxsize=512)
def _with_swapped_products(graph: Graph) -> Graph:
    """JAX gives a weight's gradient as a product and a transpose, which here would be a copy."""
    products = {op.outputs[0]: op for op in graph.ops if op.primitive.name == "dot_general"}
    builder = Builder(graph)
    for op in graph.ops:
        if op.primitive.name == "transpose" and (product := products.get(op.inputs[0])):
            summed, batched = product.params["dimension_numbers"]
            batch, rank = len(batched[0]), len(op.params["permutation"])
            middle = len(graph.types[product.inputs[0]].shape) - len(summed[0])
            swapped = *range(batch), *range(middle, rank), *range(batch, middle)
            if tuple(op.params["permutation"]) == swapped:
                params = {**product.params, "dimension_numbers": (summed[::-1], batched[::-1])}
                op = product._replace(
                    params=params, inputs=product.inputs[::-1], outputs=op.outputs
                )
        builder.ops.append(op)
    return builder.finish(graph.inputs, graph.outputs)


def _like(value: Any) -> jax.ShapeDtypeStruct:
    if isinstance(value, Wide | BySeed):
        shape = value.array.shape
        return jax.ShapeDtypeStruct(
            shape[:-1] if isinstance(value, Wide) else shape[1:], value.array.dtype
        )
    return jax.ShapeDtypeStruct(np.shape(value), value.dtype)
