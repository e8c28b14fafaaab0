"""Rough costs of graphs, from their shapes alone. They size tiles and slices, never results."""

import functools
import math
from typing import NamedTuple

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
_LAPACK_PER_ENTRY = 100  # beside the n³ term: small factorisations take about 3 ns an entry


class Cost(NamedTuple):
    """For one run."""

    operations: int
    work: float  # elementwise operations, or their equal
    scratch: int  # bytes of intermediate values alive at once, were nothing fused


@functools.lru_cache(maxsize=512)
def of(graph: Graph) -> Cost:
    operations, work, scratch, live = 0, 0.0, 0, 0
    last_use = {name: i for i, op in enumerate(graph.ops) for name in (*op.outputs, *op.inputs)}
    last_use.update((name, len(graph.ops)) for group in graph.outputs.values() for name in group)
    made: set[int] = set()
    for i, op in enumerate(graph.ops):
        inner = list(map(of, inner_graphs(op)))
        turns = _TURNS_OF_A_WHILE if op.primitive.name == "while" else op.params.get("length", 1)
        operations += 1 + turns * sum(cost.operations for cost in inner)
        work += _work(graph, op) + turns * sum(cost.work for cost in inner)
        made.update(op.outputs)
        live += size_in_bytes(graph.types[name] for name in op.outputs)
        scratch = max(scratch, live + sum(cost.scratch for cost in inner))
        ended = {name for name in (*op.inputs, *op.outputs) if last_use[name] == i} & made
        live -= size_in_bytes(graph.types[name] for name in ended)
    return Cost(operations, work, scratch)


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
