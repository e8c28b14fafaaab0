"""Rough costs of graphs, from their shapes alone. They size tiles and slices, never results."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxrace._compiler import runs_last_rules
from jaxrace._compiler.graph import Graph, Op, inner_graphs
from jaxrace._compiler.rewrite import LAPACK
from jaxrace._forms import size_in_bytes

_WEIGHTS = {
    **dict.fromkeys(["div", "sqrt", "rsqrt"], 10),
    **dict.fromkeys(["exp", "log", "log1p", "expm1", "tanh", "logistic", "erf", "erf_inv"], 25),
    **dict.fromkeys(["sin", "cos", "tan", "pow", "atan2", "sort"], 200),
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim", "slice"], 0),
}
_PRODUCTS_PER_UNIT = 6  # matrix products run this much faster than elementwise code
_TURNS_OF_A_WHILE = 8
_NARROW = 20  # LLVM unrolls loops up to about this long, and then makes no vectors of them
_LONG_TABLE = 256  # rows; longer than a batch, so it is no choice among each example's classes
_BY_RUN = "operands", "state", "shared", "arguments", "hypers"
_LAPACK_PER_ENTRY = 100  # beside the n³ term: small factorisations take about 3 ns an entry


class Cost(NamedTuple):
    """For one run. Work is in elementwise operations, or their equal."""

    operations: float = 0
    work: float = 0
    # Parts of that work, which layouts do at different speeds:
    by_seed: float = 0  # on data and draws alone, so all runs with one seed share it
    products: float = 0  # in the sums of matrix products
    on_data: float = 0  # in those with data as one factor
    narrow: float = 0  # along a last axis that is too short for vectors
    awkward: float = 0  # by primitives that cannot take the runs last
    # Counts, of what is not by seed:
    matrices: float = 0  # that are multiplied
    elements: float = 0  # that are computed
    taken: float = 0  # elements of data and draws that the runs take in
    scratch: int = 0  # bytes of intermediate values alive at once, were nothing fused


def total(costs: Iterable[tuple[Cost, float]]) -> Cost:
    """Of some things that are done one after the other, each so many times."""
    pairs = list(costs)
    sums = sum((np.multiply(cost[:-1], times) for cost, times in pairs), np.zeros(len(Cost()) - 1))
    return Cost(*sums.tolist(), scratch=max((cost.scratch for cost, _ in pairs), default=0))  # type: ignore[misc]


@functools.lru_cache(maxsize=512)
def of(graph: Graph) -> Cost:
    by_run = graph.downstream(x for group in _BY_RUN for x in graph.inputs.get(group, ()))
    last_use = {name: i for i, op in enumerate(graph.ops) for name in (*op.outputs, *op.inputs)}
    last_use.update((name, len(graph.ops)) for group in graph.outputs.values() for name in group)
    made: set[int] = set()
    costs, scratch, live = [], 0, 0
    for i, op in enumerate(graph.ops):
        inner = list(map(of, inner_graphs(op)))
        turns = _TURNS_OF_A_WHILE if op.primitive.name == "while" else op.params.get("length", 1)
        cost = _of_op(graph, op, [name for name in op.inputs if name not in by_run])
        if inner:
            cost = total([(cost, 1), *((each, turns) for each in inner)])
        is_common = by_run.isdisjoint(op.inputs)
        costs.append((Cost(cost.operations, cost.work, cost.work) if is_common else cost, 1))
        made.update(op.outputs)
        live += size_in_bytes(graph.types[name] for name in op.outputs)
        scratch = max(scratch, live + sum(cost.scratch for cost in inner))
        ended = {name for name in (*op.inputs, *op.outputs) if last_use[name] == i} & made
        live -= size_in_bytes(graph.types[name] for name in ended)
    return total(costs)._replace(scratch=scratch)


def _of_op(graph: Graph, op: Op, common: list[int]) -> Cost:
    """`common` are its inputs that do not differ between the runs of one seed."""
    name, work = op.primitive.name, _work(graph, op)
    shapes = [graph.types[value].shape for value in (*op.inputs, *op.outputs)]
    products = matrices = 0.0
    if name == "dot_general":
        products = work - math.prod(shapes[-1])
        matrices = math.prod(shapes[0][axis] for axis in op.params["dimension_numbers"][1][0])
    largest = max(shapes, key=math.prod, default=())
    sides = [size for size in largest if size > 1]
    last = sides[-1] if sides[1:] else math.inf  # LLVM joins the axes of many short vectors
    elements = math.prod(largest) * (work > 0)
    is_lookup = name.startswith(("gather", "scatter")) and max(shapes[0], default=0) > _LONG_TABLE
    taken = sum(math.prod(graph.types[value].shape) for value in common)
    cost = Cost(1, work, matrices=matrices, elements=elements, taken=taken)
    if name not in runs_last_rules.RULES or is_lookup:
        return cost._replace(awkward=work)
    narrow = (work - products) * (last <= _NARROW)
    return cost._replace(products=products, on_data=products * bool(common), narrow=narrow)


def _work(graph: Graph, op: Op) -> float:
    name = op.primitive.name
    shapes = [graph.types[value].shape for value in op.inputs]
    produced = sum(math.prod(graph.types[value].shape) for value in op.outputs)
    if name == "dot_general":
        summed = math.prod(shapes[0][axis] for axis in op.params["dimension_numbers"][0][0])
        return produced * (1 + summed / _PRODUCTS_PER_UNIT)
    if name == "conv_general_dilated":
        features = shapes[1][op.params["dimension_numbers"].rhs_spec[0]]
        return produced * (1 + math.prod(shapes[1]) / max(features, 1))
    if name in LAPACK:
        per_cube = 10 if name in ("eig", "eigh", "schur", "svd") else 1
        entries, side = max(map(math.prod, shapes)), min(shapes[0][-LAPACK[name] :])
        return entries * (_LAPACK_PER_ENTRY + side) * per_cube
    if name == "fft":
        return produced * 10 * math.log2(2 * math.prod(op.params["fft_lengths"]))
    if name.startswith(("reduce", "arg")):
        return math.prod(shapes[0])
    return produced * _WEIGHTS.get(name, 1)
