"""Lanes: a graph rewritten so that every value is a scalar.

Under vmap each element of each array then becomes its own vector over runs. Slices, sums and
small products turn into plain elementwise arithmetic, which a compiler vectorises fully.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace._compiler import lane_rules
from jaxrace._compiler.graph import Builder, Graph, Op, Type, from_jaxpr, params_key
from jaxrace._compiler.lane_rules import Cells, Inexpressible

# Past this many scalars or operations, lanes take longer to compile than they can repay.
MOST_OPERATIONS = 4500
TOO_LARGE = f"it has more than the {MOST_OPERATIONS:,} numbers or operations that lanes can hold"

_DTYPES = set(map(np.dtype, (bool, np.int32, np.int64, np.uint32, np.float32, np.float64)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lanes:
    """An array held as its elements, each of which may have axes over runs."""

    elements: list[jax.Array]
    shape: tuple[int, ...] = field(metadata={"static": True})

    def as_array(self) -> jax.Array:
        """Undo `to_elements`."""
        first = self.elements[0]
        if not self.shape:
            return first
        return jnp.stack(self.elements, -1).reshape(first.shape + self.shape)


def to_elements(tree: Any, rank: int) -> Any:
    """Each array as Lanes, keeping its first `rank` axes."""

    def split(array: jax.Array) -> Lanes:
        shape = array.shape[rank:]
        if not shape:
            return Lanes([array], ())
        flat = lax.reshape(array, (*array.shape[:rank], math.prod(shape)))
        return Lanes([lax.index_in_dim(flat, i, rank, False) for i in range(flat.shape[-1])], shape)

    return jax.tree.map(split, tree)


def call(graph: Graph, shared: frozenset[int], /, **groups: list[Lanes]) -> dict[str, list[Lanes]]:
    """What `graph(**groups)` gives, for a graph that `to_lanes` accepts."""
    scalar = to_lanes(graph, shared)
    assert isinstance(scalar, Graph)
    results = scalar(**{group: jax.tree.leaves(arrays) for group, arrays in groups.items()})

    def regroup(elements: Any, names: Sequence[int]) -> list[Lanes]:
        shapes = (graph.types[name].shape for name in names)
        return [Lanes(list(itertools.islice(elements, math.prod(s))), s) for s in shapes]

    return {group: regroup(iter(results[group]), names) for group, names in graph.outputs.items()}


@functools.lru_cache(maxsize=1024)
def to_lanes(graph: Graph, shared: frozenset[int] = frozenset()) -> Graph | str:
    """`graph` with each array replaced by its elements in order, or why that cannot be done.

    Args:
        shared: Inputs that hold one value for all runs, such as a step count.
    """
    writer = _Writer()
    try:
        cells = {
            name: writer.cells(graph.types[name])
            for name in itertools.chain(*graph.inputs.values())
        }
        writer.shared.update(*(cells[name].flat for name in shared))
        inputs = {group: [cells[name] for name in names] for group, names in graph.inputs.items()}
        outputs = writer.evaluate(graph, **inputs)
    except Inexpressible as error:
        return str(error)
    return writer.builder.finish(_flatten(inputs), _flatten(outputs))


def _flatten(groups: Mapping[str, Sequence[Cells]]) -> dict[str, list[int]]:
    return {
        group: [name for cells in arrays for name in cells.ravel().tolist()]
        for group, arrays in groups.items()
    }


class _Writer:
    """Evaluates graphs on arrays of scalar names, writing the scalar operations as it goes."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.shared: set[int] = set()
        self._written: dict[Any, int] = {}

    def cells(self, kind: Type) -> Cells:
        if 0 in _check(kind).shape:
            raise Inexpressible("it has an empty array, which lanes cannot hold")
        names = [self.builder.value(Type((), kind.dtype)) for _ in range(math.prod(kind.shape))]
        return np.array(names, np.int64).reshape(kind.shape)

    def constant(self, array: Any) -> Cells:
        _check(Type(array.shape, array.dtype))
        array = np.asarray(array)
        return np.array([self._literal(x) for x in array.flat], np.int64).reshape(array.shape)

    def known(self, cells: Cells) -> np.ndarray:
        """The values of cells that are literals."""
        try:
            return np.array([self.builder.literals[name] for name in cells.flat]).reshape(
                cells.shape
            )
        except KeyError:
            raise Inexpressible from None

    def evaluate(self, graph: Graph, **groups: Sequence[Cells]) -> dict[str, list[Cells]]:
        _check_rules(graph)
        values = {name: self.constant(array) for name, array in graph.literals.items()}
        for group, names in graph.inputs.items():
            values.update(zip(names, groups[group], strict=True))
        for op in graph.ops:
            rule = lane_rules.RULES[op.primitive.name]
            kinds = [_check(graph.types[name]) for name in op.outputs]
            try:
                results = rule(self, op, kinds, *(values[name] for name in op.inputs))
            except Inexpressible as error:
                reason = str(error) or f"lanes cannot express its {op.primitive.name}"
                raise Inexpressible(reason) from None
            results = results if op.primitive.multiple_results else [results]
            values.update(zip(op.outputs, map(np.asarray, results), strict=True))
        return {group: [values[name] for name in names] for group, names in graph.outputs.items()}

    def call(self, jaxpr: Any, *operands: Cells) -> list[Cells]:
        graph, constants = from_jaxpr(jaxpr)
        known = [self.constant(array) for array in constants]
        return self.evaluate(graph, constants=known, operands=operands)["results"]

    def apply(self, function: Callable[..., Any], *operands: Any) -> Cells:
        """A JAX function of scalars with one result, on each element."""
        operands = tuple(np.broadcast_arrays(*operands))
        if operands[0].size == 0:
            return operands[0]
        dtypes = tuple(self.builder.types[cells.flat[0]].dtype for cells in operands)
        graph = _scalar_graph(function, dtypes)
        return self.evaluate(graph, constants=[], operands=operands)["results"][0]

    def each(self, op: Op, dtype: Any, *operands: Cells) -> Cells:
        """An elementwise operation, on each element."""
        operands = tuple(np.broadcast_arrays(*operands))
        key = op.primitive, params_key(op)
        rows = zip(*(cells.ravel().tolist() for cells in operands), strict=True)
        names = [self._write(op, key, dtype, inputs) for inputs in rows]
        return np.array(names, np.int64).reshape(operands[0].shape)

    def _write(self, op: Op, key: Any, dtype: Any, inputs: tuple[int, ...]) -> int:
        if (key, inputs) not in self._written:
            simpler = self._simplify(op, dtype, inputs)
            self._written[key, inputs] = (
                self._append(op, dtype, inputs) if simpler is None else simpler
            )
        return self._written[key, inputs]

    def _append(self, op: Op, dtype: Any, inputs: tuple[int, ...]) -> int:
        # Some of these will prove unused, so allow more than the finished graph may hold.
        if len(self.builder.ops) > 2 * MOST_OPERATIONS:
            raise Inexpressible(TOO_LARGE)
        name = self.builder.value(Type((), dtype))
        self.builder.ops.append(Op(op.primitive, op.params, inputs, (name,)))
        if self._is_shared(*inputs):
            self.shared.add(name)
        return name

    def _simplify(self, op: Op, dtype: Any, inputs: tuple[int, ...]) -> int | None:
        """A cheaper equal of the operation. It must stay equal at NaN and infinity."""
        name, known = op.primitive.name, [self.builder.literals.get(x) for x in inputs]
        if all(x is not None for x in known):
            folded = lane_rules.fold(name, dtype, known)
            if folded is not None:
                return self._literal(folded)
        if name == "select_n" and known[0] is not None:
            return inputs[1 + int(known[0])]
        if name == "integer_pow" and op.params["y"] == 1:
            return inputs[0]
        if (neutral := {"add": 0, "add_any": 0, "mul": 1}.get(name)) is not None:
            for constant, other in zip(known, inputs[::-1], strict=True):
                if constant == neutral and self.builder.types[other].dtype == dtype:
                    return other
        by_shared = name == "div" and inputs[1] in self.shared and not self._is_shared(inputs[0])
        if by_shared and dtype.kind == "f":
            # Division is several times slower than multiplication; bias corrections are the case.
            inverse = self.apply(lax.reciprocal, np.array(inputs[1]))
            return self.apply(lax.mul, np.array(inputs[0]), inverse).item()
        return None

    def _is_shared(self, *names: int) -> bool:
        return all(name in self.shared or name in self.builder.literals for name in names)

    def _literal(self, value: Any) -> int:
        key = value.dtype, value.tobytes()
        if key not in self._written:
            self._written[key] = self.builder.literal(value, value.dtype)
        return self._written[key]


def _check_rules(graph: Graph) -> None:
    """Before any operation is written, which for large arrays takes a while."""
    for op in graph.ops:
        if op.primitive.name not in lane_rules.RULES or op.has_effects:
            raise Inexpressible(f"it uses {op.primitive.name}, which lanes lack")


def _check(kind: Type) -> Type:
    if kind.dtype not in _DTYPES:
        raise Inexpressible(f"it computes in {kind.dtype}, which lanes lack")
    if math.prod(kind.shape) > MOST_OPERATIONS:
        raise Inexpressible(TOO_LARGE)
    return kind


@functools.cache
def _scalar_graph(function: Callable[..., Any], dtypes: tuple[Any, ...]) -> Graph:
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    return from_jaxpr(jax.make_jaxpr(function)(*scalars))[0]
