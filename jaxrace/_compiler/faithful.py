"""Whether a graph traced from swept arguments does what one traced from plain numbers does.

A factory can tell a tracer from a float, and take another branch. So both graphs are written out
as expressions, with whatever follows from the arguments alone worked out, and then compared.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrace._compiler.graph import Graph, Op, from_jaxpr, jaxprs_in, scan_layout
from jaxrace._compiler.trace import Traced
from jaxrace._forms import to_leaves

_LARGEST_WORKED_OUT = 4096  # settings and starting points are smaller, and data sets larger
# Python works out 1 - 0.999 from a double, and the graph from a float32 literal.
_ROUNDING = 1e-4
# JAX would compile each of these on its first use.
_IN_NUMPY: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "log": np.log, "exp": np.exp, "sqrt": np.sqrt},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **dict.fromkeys(["convert_element_type", "copy"], np.asarray),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}


@dataclass(eq=False)
class _Term:
    """An input or an operation's result. A value that is worked out is an array instead."""

    label: Any
    parts: Sequence[Any] = ()


def agree(traced: Traced, plain: Traced, group: str, values: Sequence[Any]) -> bool:
    """Whether `traced` equals `plain`, given the values of one group of its inputs."""
    with np.errstate(all="ignore"):
        first = _expressions(traced, group, values)
        second = _expressions(plain, group, ())
        pending, seen = [(first, second)], set()
        while pending:
            a, b = pending.pop()
            if (pair := (id(a), id(b))) in seen:
                continue
            seen.add(pair)
            if isinstance(a, _Term) and isinstance(b, _Term):
                if a.label != b.label or len(a.parts) != len(b.parts):
                    return False
                pending += zip(a.parts, b.parts, strict=True)
            elif isinstance(a, _Term) or isinstance(b, _Term) or not _are_close(a, b):
                return False
    return True


def _expressions(traced: Traced, swept: str, values: Sequence[Any]) -> _Term:
    groups: dict[str, Sequence[Any]] = {
        group: [_Term((group, i, traced.graph.types[name])) for i, name in enumerate(names)]
        for group, names in traced.graph.inputs.items()
    }
    groups |= {"constants": traced.constants, swept: list(map(np.asarray, values))}
    return _Term("results", _evaluate(traced.graph, **groups))


def _evaluate(graph: Graph, **groups: Sequence[Any]) -> list[Any]:
    values: dict[int, Any] = dict(graph.literals)
    for group, names in graph.inputs.items():
        values.update(zip(names, groups[group], strict=True))
    for op in graph.ops:
        operands = [values[name] for name in op.inputs]
        values.update(zip(op.outputs, _apply(graph, op, operands), strict=True))
    return [values[name] for names in graph.outputs.values() for name in names]


def _apply(graph: Graph, op: Op, operands: list[Any]) -> list[Any]:
    kinds = [graph.types[name] for name in (*op.inputs, *op.outputs)]
    outputs = kinds[len(operands) :]
    has_bodies = any(map(jaxprs_in, op.params.values()))
    is_small = all(
        isinstance(kind.dtype, np.dtype) and math.prod(kind.shape) <= _LARGEST_WORKED_OUT
        for kind in kinds
    )
    is_known = not any(isinstance(x, _Term) for x in operands)
    if is_known and is_small and not (has_bodies or "callback" in op.primitive.name):
        return _work_out(op, [np.asarray(x) for x in operands], kinds)
    if has_bodies:
        whole = _Term(op.primitive.name, list(_inside(op, operands, kinds)))
    else:
        settings = {name: repr(x) for name, x in op.params.items() if not callable(x)}
        whole = _Term((op.primitive.name, settings), operands)
    return [_Term((i, kind), [whole]) for i, kind in enumerate(outputs)]


def _work_out(op: Op, operands: list[np.ndarray], kinds: Sequence[Any]) -> list[np.ndarray]:
    """Floats stay in double precision where they can, as they do in Python."""
    name, (shape, dtype) = op.primitive.name, kinds[-1]
    function = np.divide if name == "div" and dtype.kind == "f" else _IN_NUMPY.get(name)
    if name == "broadcast_in_dim" and operands[0].ndim == 0:
        function = np.asarray
    if function is not None:
        value = np.asarray(function(*operands)).astype(np.float64 if dtype.kind == "f" else dtype)
        return [np.broadcast_to(value, shape)]
    results = op(*(x.astype(kind.dtype) for x, kind in zip(operands, kinds, strict=False)))
    return [np.asarray(x) for x in (results if op.primitive.multiple_results else [results])]


def _inside(op: Op, operands: list[Any], kinds: Sequence[Any]) -> Iterator[Any]:
    """The results of an operation's bodies. A traced number enters as one more operand."""

    def call(jaxpr: Any, given: Sequence[Any]) -> list[Any]:
        graph, constants = from_jaxpr(jaxpr)
        return _evaluate(graph, constants=constants, operands=given)

    def changing(values: Sequence[Any]) -> list[_Term]:
        return [_Term(("at each turn", i), [value]) for i, value in enumerate(values)]

    name, params = op.primitive.name, op.params
    if name == "cond":
        yield operands[0]
        for branch in params["branches"]:
            yield from call(branch, operands[1:])
    elif name == "while":
        split = params["cond_nconsts"]
        end = split + params["body_nconsts"]
        carry = changing(operands[end:])
        yield from call(params["cond_jaxpr"], operands[:split] + carry)
        yield from call(params["body_jaxpr"], operands[split:end] + carry)
    elif name == "scan":
        shapes = [kind.shape for kind in kinds]
        fixed, _ = scan_layout(op, shapes[: len(operands)], shapes[len(operands) :])
        yield _Term((params["length"], params["reverse"]))
        yield from call(params["jaxpr"], operands[:fixed] + changing(operands[fixed:]))
    elif name in ("remat2", "checkpoint"):
        yield from call(params["jaxpr"], operands)
    else:
        yield from operands
        for jaxpr in (x for value in params.values() for x in jaxprs_in(value)):
            count = len(from_jaxpr(jaxpr)[0].inputs["operands"])
            yield from call(jaxpr, [_Term(i) for i in range(count)])


def _are_close(a: Any, b: Any) -> bool:
    if a is b:
        return True
    a, b = (np.asarray(to_leaves(x)[0]) for x in (a, b))
    if a.shape != b.shape and () not in (a.shape, b.shape):
        return False
    if a.dtype.kind in "biu" and b.dtype.kind in "biu":
        return bool((a == b).all())
    a, b = (x.astype(complex if x.dtype.kind == "c" else float) for x in (a, b))
    # Entries that cancel are as precise as the largest, and float32 flushes the tiniest to 0.
    floor = 1e-6 * np.abs(b[np.isfinite(b)]).max(initial=0) + 1e-37
    return bool(np.allclose(a, b, _ROUNDING, floor, equal_nan=True))
