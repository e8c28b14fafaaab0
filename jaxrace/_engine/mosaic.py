"""A slice of time as one Pallas Mosaic GPU kernel, with every run's state in registers.

The grid is (part, outer, chunk). A chunk is a vector of runs along the tile's last axis, and
`outer` counts along its other axis. This is the only module that imports Mosaic GPU.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrace._engine import fusing, kernel_math
from jaxrace._engine.batching import Varies
from jaxrace._engine.graph import Graph
from jaxrace._engine.program import (
    ROW,
    RUN,
    SAME,
    SEED,
    Carry,
    Constants,
    Draws,
    Program,
    Records,
    Rows,
    Slice,
    map_carry,
    noise_order,
)
from jaxrace._engine.watch import NEVER

# With this many runs the card is full, and four a thread hide each other's latency.
_FULL_CARD = 1 << 18


class _Buffer(NamedTuple):
    """An array laid out flat, as (element, outer, lane). It lacks the axes that it is alike on."""

    varies: Varies
    elements: int
    dtype: Any


class _Layout:
    def __init__(self, program: Program) -> None:
        self._rows_last = program.tile.rows_last
        self.outer, self._lanes = program.tile.shape
        is_full = len(program.parts) * self.outer * self._lanes >= _FULL_CARD
        self.width = math.gcd(self._lanes, fusing.WARPGROUP * (4 if is_full else 1))
        self.chunks = self._lanes // self.width

    def flatten(self, array: jax.Array, varies: Varies) -> tuple[jax.Array, _Buffer]:
        """From an array whose first axes are those of (row, seed) that it varies along."""
        array = array.reshape(*array.shape[: varies.rank], -1)
        if varies is RUN and self._rows_last:
            array = array.swapaxes(0, 1)
        buffer = _Buffer(varies, array.shape[-1], array.dtype)
        return jnp.moveaxis(array, -1, 0).astype(_stored(array.dtype)).ravel(), buffer

    def output_like(self, elements: int, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((elements * self.outer * self._lanes,), _stored(dtype))

    def unflatten(self, flat: jax.Array, dtype: Any) -> jax.Array:
        """To (row, seed, element)."""
        array = flat.reshape(-1, self.outer, self._lanes).astype(dtype)
        return array.transpose((2, 1, 0) if self._rows_last else (1, 2, 0))

    def read(self, ref: Any, buffer: _Buffer, first: Any = 0) -> list[Any]:
        values = [ref[self._index(first + i, buffer.varies)] for i in range(buffer.elements)]
        return [x != 0 for x in values] if buffer.dtype == bool else values

    def write(
        self, refs: Sequence[Any], values: Sequence[Any], sizes: Sequence[int], turn: Any = 0
    ) -> None:
        remaining = iter(values)
        for ref, size in zip(refs, sizes, strict=True):
            for i in range(size):
                value = self.as_vector(next(remaining))
                if value.dtype == bool:
                    value = jnp.where(value, np.int32(1), np.int32(0))
                ref[self._index(turn * size + i, RUN)] = value

    def as_vector(self, value: Any) -> jax.Array:
        return value if np.ndim(value) else lax.broadcast(value, (self.width,))

    def _index(self, element: Any, varies: Varies) -> Any:
        by_lane = varies is RUN or varies is (ROW if self._rows_last else SEED)
        if varies is RUN or (varies is not SAME and not by_lane):
            element = element * self.outer + lax.axis_index("outer")
        if not by_lane:
            return element
        return pl.ds((element * self.chunks + lax.axis_index("chunk")) * self.width, self.width)


def advance(
    program: Program, constants: Constants, rows: Rows, carry: Carry, drawn: Draws, time: Slice
) -> tuple[Carry, Records]:
    layout, segments = _Layout(program), len(time.stops)
    parts = [
        _Part(program, i, layout, constants, rows, carry, drawn) for i in range(len(program.parts))
    ]
    clock = [time.first[None], time.stops, jnp.where(time.recorded, time.stops, NEVER)]
    inputs, structure = jax.tree.flatten((clock, [part.inputs for part in parts]))
    outputs, out_structure = jax.tree.flatten([part.outputs_like(segments) for part in parts])

    def kernel(*refs: Any) -> None:
        clock_refs, part_refs = jax.tree.unflatten(structure, refs[: len(inputs)])
        out_refs = jax.tree.unflatten(out_structure, refs[len(inputs) :])
        for i, part in enumerate(parts):
            run = functools.partial(part.run, clock_refs, part_refs[i], *out_refs[i])
            pl.when(lax.axis_index("part") == i)(run)

    # The axis that can be longest comes last, where CUDA allows the most blocks.
    grid = {"part": len(parts), "outer": layout.outer, "chunk": layout.chunks}
    launch = plgpu.kernel(
        kernel, out_type=outputs, grid=tuple(grid.values()), grid_names=tuple(grid)
    )
    results = jax.tree.unflatten(out_structure, launch(*inputs))
    carries, records = zip(
        *(p.results(*x) for p, x in zip(parts, results, strict=True)), strict=True
    )
    params, model, watch = _join_parts([each[:3] for each in carries])
    return Carry(params, model, watch, [each.states[0] for each in carries]), _join_parts(records)


class _Part:
    """One runner's share of the kernel."""

    def __init__(
        self,
        program: Program,
        index: int,
        layout: _Layout,
        constants: Constants,
        rows: Rows,
        carry: Carry,
        drawn: Draws,
    ) -> None:
        self._layout, self._program = layout, program.for_one_run(index)
        self._step, self._record = program.fused[index]
        params, model, watch = jax.tree.map(lambda x: x[index], carry[:3])
        self._carry = Carry(params, model, watch, [carry.states[index]])
        self._varies = jax.tree.leaves(
            map_carry(self._program, self._carry, lambda *_: RUN, lambda _: SAME)
        )

        own = constants.steps[index], constants.points[index]
        fixed = jax.tree.leaves((constants.gradient, constants.scores, *own, constants.target))
        numbers = len(self._step.inputs[-1])
        unstore = np.argsort(noise_order(numbers, program.block.seeds))
        noise = [(x.transpose(unstore).swapaxes(0, 1), SEED) for x in drawn.noise]
        groups = [
            [(x, SAME) for x in fixed],
            [(x, ROW) for x in [*(x[index] for x in rows.arguments), *rows.hypers[index]]],
            list(zip(jax.tree.leaves(self._carry), self._varies, strict=True)),
            noise + [(x, SAME) for x in drawn.replayed[index]],
        ]
        flattened = [[layout.flatten(*pair) for pair in group] for group in groups]
        self.inputs = [[array for array, _ in group] for group in flattened]
        self._buffers = [[buffer for _, buffer in group] for group in flattened]
        # A step reads only its own share of the draws.
        self._buffers[3] = [b._replace(elements=numbers) for b in self._buffers[3]]

        scores = [jax.ShapeDtypeStruct((), np.float32)] * len(program.fills)
        kept = params + model if program.keeps_path else []
        self._records = Records(scores, [jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for x in kept])

    def outputs_like(self, segments: int) -> tuple[list[Any], list[Any]]:
        like = self._layout.output_like
        return (
            [like(buffer.elements, buffer.dtype) for buffer in self._buffers[2]],
            [like(segments * x.size, x.dtype) for x in jax.tree.leaves(self._records)],
        )

    def run(self, clock: Any, refs: Any, carry_refs: Any, record_refs: Any) -> None:
        layout, (first_ref, stops, recorded_at) = self._layout, clock

        def read(group: int, turn: Any = 0) -> list[Any]:
            pairs = zip(refs[group], self._buffers[group], strict=True)
            return [
                x for ref, buffer in pairs for x in layout.read(ref, buffer, turn * buffer.elements)
            ]

        constants, rows, first, start = read(0), read(1), first_ref[0], read(2)

        def evaluate(graph: Graph, carry: Any, step: Any, *drawn: Any) -> tuple[list[Any], ...]:
            return graph([], constants, rows, carry, [step], *drawn, apply=kernel_math.apply)

        def as_at_start(carry: Sequence[Any]) -> list[Any]:
            return [
                layout.as_vector(x) if old.ndim else x for x, old in zip(carry, start, strict=True)
            ]

        def step(index: Any, carry: list[Any]) -> list[Any]:
            return as_at_start(evaluate(self._step, carry, index, read(3, index - first))[0])

        def segment(turn: Any, progress: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            carry = lax.fori_loop(progress[1], stops[turn], step, progress[0])
            watch, records = evaluate(self._record, carry, recorded_at[turn])
            layout.write(
                record_refs, records, [x.size for x in jax.tree.leaves(self._records)], turn
            )
            at = self._watch_at
            return as_at_start([*carry[:at], *watch, *carry[at + len(watch) :]]), stops[turn]

        end, _ = lax.fori_loop(0, stops.shape[0], segment, (start, first))
        layout.write(carry_refs, end, [buffer.elements for buffer in self._buffers[2]])

    def results(
        self, carry: Sequence[jax.Array], records: Sequence[jax.Array]
    ) -> tuple[Carry, Records]:
        def carried(flat: jax.Array, old: jax.Array, varies: Varies) -> jax.Array:
            array = self._layout.unflatten(flat, old.dtype)
            return (array[0, 0] if varies is SAME else array).reshape(old.shape)

        def recorded(flat: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            array = self._layout.unflatten(flat, like.dtype)
            return array.reshape(*array.shape[:2], -1, *like.shape)

        olds, structure = jax.tree.flatten(self._carry)
        likes, record_structure = jax.tree.flatten(self._records)
        return (
            jax.tree.unflatten(structure, map(carried, carry, olds, self._varies)),
            jax.tree.unflatten(record_structure, map(recorded, records, likes)),
        )

    @property
    def _watch_at(self) -> int:
        """Where the watch lies among the carry's scalars."""
        return sum(math.prod(x.shape[2:]) for x in self._carry.params + self._carry.model)


def _join_parts(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def _stored(dtype: np.dtype) -> Any:
    return np.int32 if dtype.kind == "b" else dtype
