"""Counting a graph's floating-point operations, as papers do: 2 for a multiply-add."""

import math

import numpy as np

from jaxrace._compiler.graph import Graph, Op, inner_graphs
from jaxrace._compiler.rewrite import LAPACK

# Times m n², for an m × n matrix with m ≥ n. These are the usual leading terms for square ones.
_FACTORISATIONS = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 8 / 3, "eigh": 9, "svd": 21, "eig": 25}
_MOVES = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy", "rev"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "concatenate", "pad"),
    *("split", "stack", "unstack", "iota", "select_n", "stop_gradient", "bitcast_convert_type"),
}
_DOUBT = 1.1  # Branches that differ by less than this hardly matter.


def count(*graphs: Graph) -> float:
    """NaN where it depends on the values, as with a line search or a rare factorisation."""
    least, most = sum(map(_bounds, graphs), np.zeros(2))
    return float(most) if most <= _DOUBT * least else math.nan


def _bounds(graph: Graph) -> np.ndarray:
    total = np.zeros(2)
    for op in graph.ops:
        name, inner = op.primitive.name, np.array([_bounds(x) for x in inner_graphs(op)])
        if name == "cond":
            total += inner[:, 0].min(), inner[:, 1].max()
        elif name in ("pure_callback", "io_callback") or (name == "while" and inner.any()):
            total += 0, np.inf
        elif name.startswith("scatter-"):
            total += math.prod(graph.types[op.inputs[-1]].shape)
        elif len(inner) and not name.startswith(("reduce", "scatter", "select_and")):
            total += op.params.get("length", 1) * inner.sum(axis=0)
        else:
            total += _of(graph, op)
    return total


def _of(graph: Graph, op: Op) -> float:
    name, made = op.primitive.name, [graph.types[x] for x in op.outputs]
    if name in _MOVES or not any(getattr(x.dtype, "kind", "b") in "fcV" for x in made):
        return 0
    size, shapes = math.prod(made[0].shape), [graph.types[x].shape for x in op.inputs]
    if name == "dot_general":
        return 2 * size * math.prod(shapes[0][i] for i in op.params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return (
            2 * size * math.prod(shapes[1]) / shapes[1][op.params["dimension_numbers"].rhs_spec[0]]
        )
    if name == "triangular_solve":
        return size * shapes[0][-1]
    if name in LAPACK:
        return _FACTORISATIONS.get(name, 2) * math.prod(shapes[0]) * min(shapes[0][-2:])
    if name == "fft":
        return 5 * size * math.log2(math.prod(op.params["fft_lengths"]))
    return max([size, *map(math.prod, shapes)])  # one for each element, summed or mapped
