"""Running a plan: each pass is one loop over chunks of the set."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace.problems._chunks import plan, rules
from jaxrace.problems._chunks.graph import Graph, Value
from jaxrace.problems._chunks.plan import Part, Stage, Step
from jaxrace.problems._chunks.rules import Rows


def run(
    graph: Graph, stages: Sequence[Stage], arguments: Sequence[Any], examples: int, rows: int
) -> list[Any]:
    given = dict(zip(graph.captured + graph.inputs, arguments, strict=True))
    arrays = _whole(graph.constants | given)
    for stage in stages:
        for op in stage.ops:
            results = op(*(arrays[value, None] for value in op.inputs))
            arrays |= _whole(dict(zip(op.outputs, results, strict=True)))
        if stage.wanted:
            arrays |= _whole(_one_pass(stage, arrays, examples, rows))
    return [arrays[value, None] for value in graph.outputs]


def _whole(arrays: dict[Value, Any]) -> dict[Part, Any]:
    return {(value, None): array for value, array in arrays.items()}


def _one_pass(stage: Stage, arrays: dict[Part, Any], examples: int, rows: int) -> dict[Value, Any]:
    most = max(rows, examples * plan.CHUNK_BYTES // plan.largest(stage.steps, with_inputs=True))
    turns = math.ceil(examples / most)
    size = math.ceil(examples / turns)

    def turn(index: Any, totals: list[Any]) -> list[Any]:
        # The last chunk steps back to stay full, so that one copy of the model is compiled.
        start = jnp.minimum(index * size, examples - size)
        chunk = _Chunk(examples, size, start, repeated=index * size - start)
        parts = chunk.run(stage.steps, arrays, stage.wanted)
        return [
            chunk.write(total, part, at) if at else _add(value, total, part, index == 0)
            for (value, at), total, part in zip(stage.wanted, totals, parts, strict=True)
        ]

    empty = [
        jnp.zeros(_apart(value.shape, at, examples), value.dtype)
        if at
        else (jnp.zeros(value.shape, _wide(value.dtype)),) * 2
        for value, at in stage.wanted
    ]
    totals = jax.lax.fori_loop(0, turns, turn, empty)
    return {
        value: total.reshape(value.shape) if at else total[0].astype(value.dtype)
        for (value, at), total in zip(stage.wanted, totals, strict=True)
    }


def _add(value: Value, so_far: Any, part: Any, is_first: Any) -> tuple[Any, Any]:
    """Sums of floats are Kahan's, since thousands of chunks would lose digits."""
    assert value.maker is not None
    combine, (total, lost) = rules.COMBINE[value.maker.name], so_far
    part = part.astype(total.dtype)
    if combine is not jnp.add or not jnp.issubdtype(total.dtype, jnp.inexact):
        return jnp.where(is_first, part, combine(total, part)), lost
    part += lost
    lost = part - ((total + part) - total)
    return total + part, jnp.where(jnp.isfinite(lost), lost, 0)


def _wide(dtype: Any) -> Any:
    return np.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _apart(shape: tuple[int, ...], rows: Rows, examples: int) -> tuple[int, ...]:
    """The shape that gives the examples an axis of their own, at `rows.axis + 1`."""
    inner = shape[rows.axis] // (rows.outer * examples)
    return *shape[: rows.axis], rows.outer, examples, inner, *shape[rows.axis + 1 :]


class _Chunk(NamedTuple):
    examples: int
    size: int
    start: Any
    repeated: Any  # how many of its first rows the chunk before had too

    def run(self, steps: Sequence[Step], given: dict[Part, Any], wanted: list[Part]) -> list[Any]:
        arrays = dict(given)

        def read(value: Value, rows: Rows | None) -> Any:
            if rows and (value, rows) not in arrays:
                arrays[value, rows] = self._cut(arrays[value, None], value, rows)
            return arrays[value, rows]

        for step in steps:
            results = self._apply(step, [read(*part) for part in step.inputs])
            arrays.update(zip(step.outputs, results, strict=True))
        return [read(*part) for part in wanted]

    def write(self, whole: Any, part: Any, rows: Rows) -> Any:
        part = part.reshape(_apart(part.shape, rows, self.size))
        return jax.lax.dynamic_update_slice_in_dim(whole, part, self.start, rows.axis + 1)

    def _shape(self, value: Value, rows: Rows | None) -> tuple[int, ...]:
        shape = list(value.shape)
        if rows:
            shape[rows.axis] = shape[rows.axis] // self.examples * self.size
        return tuple(shape)

    def _cut(self, whole: Any, value: Value, rows: Rows) -> Any:
        apart = _apart(value.shape, rows, self.examples)
        if (op := value.maker) and op.name == "iota" and op.params["dimension"] == rows.axis:
            # Counted afresh, since a whole one may be as large as the set.
            outer, row, inner = (self._count(value, rows, axis) for axis in range(3))
            part = (outer * self.examples + self.start + row) * apart[rows.axis + 2] + inner
            return part.astype(value.dtype)
        whole = jax.lax.reshape(whole, apart)
        part = jax.lax.dynamic_slice_in_dim(whole, self.start, self.size, rows.axis + 1)
        return part.reshape(self._shape(value, rows))

    def _count(self, value: Value, rows: Rows, axis: int) -> Any:
        """Each element's position before the rows (0), among them (1), or after them (2)."""
        shape = self._shape(value, rows)
        apart = _apart(shape, rows, self.size)
        return jax.lax.broadcasted_iota(self.start.dtype, apart, rows.axis + axis).reshape(shape)

    def _apply(self, step: Step, operands: list[Any]) -> list[Any]:
        if step.body:
            return self._scan(step, step.body, operands)
        if step.reduces and rules.COMBINE[step.op.name] is jnp.add:
            return self._sum(step, operands)
        places = [rows for _, rows in step.inputs]
        return rules.apply(step.op, operands, places, self._shape(*step.outputs[0]))

    def _sum(self, step: Step, operands: list[Any]) -> list[Any]:
        terms = []
        for array, (value, rows) in zip(operands, step.inputs, strict=True):
            assert rows is not None
            is_new = self._count(value, rows, 1) >= self.repeated
            terms.append(jax.lax.select(is_new, array, jnp.zeros_like(array)))
        dtype = _wide(step.op.outputs[0].dtype)
        if step.op.name == "dot_general":
            return step.op(*terms, preferred_element_type=np.dtype(dtype))
        return step.op(terms[0].astype(dtype))

    def _scan(self, step: Step, body: plan.Body, operands: list[Any]) -> list[Any]:
        def turn(carry: list[Any], scanned: list[Any]) -> tuple[list[Any], list[Any]]:
            inputs = [*operands[: body.carry.start], *carry, *scanned]
            given = _whole(body.graph.constants) | dict(zip(body.inputs, inputs, strict=True))
            results = self.run(body.steps, given, body.outputs)
            return results[: len(carry)], results[len(carry) :]

        settings = {name: step.op.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = jax.lax.scan(
            turn, operands[body.carry], operands[body.carry.stop :], **settings
        )
        return [*carry, *stacked]
