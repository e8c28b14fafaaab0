"""A slice of time as one Pallas Mosaic GPU kernel, with every run's state in registers.

The grid is (part, outer, chunk). A chunk is a vector of runs along the tile's last axis, and
`outer` counts along its other axis. This is the only module that imports Mosaic GPU.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

from jaxrace._algorithm import RunState
from jaxrace._compiler import kernel_math
from jaxrace._compiler.graph import Graph, Op
from jaxrace._compiler.kernel import VECTORS, WARPGROUP
from jaxrace._compiler.program import (
    Constants,
    Draws,
    Program,
    Records,
    Rows,
    Slice,
    noise_order,
    of_part,
)
from jaxrace._compiler.tile import Varies, stack

RUN, ROW, SEED, SAME = Varies.BY_RUN, Varies.BY_ROW, Varies.BY_SEED, Varies.NOT
# With this many runs the card is full, and four a thread hide each other's latency.
_FULL_CARD = 1 << 18
# Of a thread's 255 registers, the share for its runs' states. A step's values need the rest.
_MOST_CARRIED = 64


class _Buffer(NamedTuple):
    """An array laid out flat, as (outer, element, lane). It lacks the axes that it is alike on.

    So the noise of one seed lies in the order of its steps, and is mostly read from the cache.
    """

    varies: Varies
    elements: int
    dtype: Any
    turns: int = 1  # A step or a record takes only one turn's share of the elements.


class _Layout:
    def __init__(self, program: Program) -> None:
        self._rows_last = program.tile.rows_last
        self.outer, self._lanes = program.tile.axes
        is_full = len(program.parts) * self.outer * self._lanes >= _FULL_CARD
        carried = max(len(part.step.inputs["run"]) for part in program.kernel)
        widths = (
            x for x in (VECTORS[-1], 2 * WARPGROUP) if x * carried <= WARPGROUP * _MOST_CARRIED
        )
        self.width = math.gcd(self._lanes, next(widths, WARPGROUP) if is_full else WARPGROUP)
        self.chunks = self._lanes // self.width

    def flatten(
        self, array: jax.Array, varies: Varies, turns: int = 1
    ) -> tuple[jax.Array, _Buffer]:
        """From an array whose first axes are those of (row, seed) that it varies along."""
        array = array.reshape(*array.shape[: varies.rank], -1)
        buffer = _Buffer(varies, array.shape[-1], array.dtype, turns)
        if varies is RUN and self._rows_last:
            array = array.swapaxes(0, 1)
        if self._by_lane(varies):
            array = array.swapaxes(-1, -2)
        return array.astype(_stored(array.dtype)).ravel(), buffer

    def output_like(self, buffer: _Buffer) -> jax.ShapeDtypeStruct:
        size = buffer.elements * self.outer * self._lanes
        return jax.ShapeDtypeStruct((size,), _stored(buffer.dtype))

    def unflatten(self, flat: jax.Array, dtype: Any) -> jax.Array:
        """To (row, seed, element)."""
        array = flat.reshape(self.outer, -1, self._lanes).astype(dtype)
        return array.transpose((2, 0, 1) if self._rows_last else (0, 2, 1))

    def read(self, refs: Sequence[Any], buffers: Sequence[_Buffer], turn: Any = 0) -> list[Any]:
        return [
            ref[index] != 0 if dtype == np.bool_ else ref[index]
            for ref, index, dtype in self._places(refs, buffers, turn)
        ]

    def write(
        self, refs: Sequence[Any], buffers: Sequence[_Buffer], values: Sequence[Any], turn: Any = 0
    ) -> None:
        places = self._places(refs, buffers, turn)
        for (ref, index, dtype), value in zip(places, map(self.as_vector, values), strict=True):
            ref[index] = jnp.where(value, np.int32(1), np.int32(0)) if dtype == np.bool_ else value

    def as_vector(self, value: Any) -> jax.Array:
        return value if np.ndim(value) else lax.broadcast(value, (self.width,))

    def _by_lane(self, varies: Varies) -> bool:
        return varies is RUN or varies is (ROW if self._rows_last else SEED)

    def _places(self, refs: Sequence[Any], buffers: Sequence[_Buffer], turn: Any) -> Iterator[Any]:
        """Where this block's share of each element of one turn lies."""
        for ref, (varies, elements, dtype, turns) in zip(refs, buffers, strict=True):
            first, by_lane = turn * (elements // turns), self._by_lane(varies)
            if varies is RUN or not (varies is SAME or by_lane):
                first += lax.axis_index("outer") * elements
            for index in (first + i for i in range(elements // turns)):
                if by_lane:
                    index = pl.ds(
                        (index * self.chunks + lax.axis_index("chunk")) * self.width, self.width
                    )
                yield ref, index, dtype


def advance(
    program: Program,
    constants: Constants,
    rows: list[Rows],
    run: RunState,
    seeds: list[Any],
    drawn: Draws,
    time: Slice,
) -> tuple[RunState, Records]:
    layout, segments = _Layout(program), len(time.stops)
    runs = [RunState(x, run.step, of_part(run.status, i)) for i, x in enumerate(run.state)]
    parts = [
        _Part(program, i, layout, constants, rows[i], x, drawn, segments)
        for i, x in enumerate(runs)
    ]
    clock = [time.first[None], time.stops, time.recorded.astype(np.int32)]
    inputs, structure = jax.tree.flatten((clock, [part.inputs for part in parts]))
    outputs, out_structure = jax.tree.flatten([part.outputs_like() for part in parts])

    def kernel(*refs: Any) -> None:
        clock_refs, part_refs = jax.tree.unflatten(structure, refs[: len(inputs)])
        out_refs = jax.tree.unflatten(out_structure, refs[len(inputs) :])
        for i, part in enumerate(parts):
            work = functools.partial(part.run, clock_refs, part_refs[i], *out_refs[i])
            pl.when(lax.axis_index("part") == i)(work)

    # The axis that can be longest comes last, where CUDA allows the most blocks.
    grid = {"part": len(parts), "outer": layout.outer, "chunk": layout.chunks}
    launch = plgpu.kernel(
        kernel, out_type=outputs, grid=tuple(grid.values()), grid_names=tuple(grid)
    )
    results = jax.tree.unflatten(out_structure, launch(*inputs))
    pairs = [part.results(*own) for part, own in zip(parts, results, strict=True)]
    status, records = stack([(end.status, own) for end, own in pairs])
    return RunState([end.state for end, _ in pairs], time.stops[-1], status), records


class _Part:
    """One group's share of the kernel."""

    def __init__(
        self,
        program: Program,
        index: int,
        layout: _Layout,
        constants: Constants,
        rows: Rows,
        run: RunState,
        drawn: Draws,
        segments: int,
    ) -> None:
        part = program.parts[index]
        self._layout, self._run, self._graphs = layout, run, program.kernel[index]
        self._varies = [*part.map(lambda _: RUN, lambda _: SAME, run.state), SAME]
        self._varies += [RUN for _ in jax.tree.leaves(run.status)]

        fixed = constants._replace(parts=[constants.parts[index]]).without_init()
        unstore = np.argsort(noise_order(program.needs.noise, program.block.seeds))
        groups = {
            "fixed": [(x, SAME) for x in jax.tree.leaves(fixed)],
            "rows": [(x, ROW) for x in jax.tree.leaves(rows)],
            "run": list(zip(jax.tree.leaves(run), self._varies, strict=True)),
            "noise": [(x.transpose(unstore).swapaxes(0, 1), SEED) for x in drawn.noise],
        }
        groups["table"] = [(x, SAME) for x in self._table(groups, program.length)]
        turns = {"noise": program.length, "table": program.length}
        flat = {
            name: [layout.flatten(*pair, turns.get(name, 1)) for pair in group]
            for name, group in groups.items()
        }
        self.inputs = {name: [array for array, _ in group] for name, group in flat.items()}
        self._buffers = {name: [buffer for _, buffer in group] for name, group in flat.items()}

        self._records = program.record_like
        # Every thread writes its runs' state, even those leaves that all have in common.
        self._ends = [buffer._replace(varies=RUN) for buffer in self._buffers["run"]]
        self._recorded = [
            _Buffer(RUN, segments * x.size, x.dtype, segments)
            for x in jax.tree.leaves(self._records)
        ]

    def _table(self, groups: dict[str, list[tuple[jax.Array, Varies]]], length: int) -> list[Any]:
        """What all runs share at each step of the slice."""
        fixed, run = (
            [x for array, varies in groups[name] for x in array[(0,) * varies.rank].ravel()]
            for name in ("fixed", "run")
        )
        at = jax.vmap(lambda turn: self._graphs.table(fixed=fixed, run=run, turn=[turn])["table"])
        return at(lax.iota(np.int32, length))

    def outputs_like(self) -> list[list[Any]]:
        return [list(map(self._layout.output_like, x)) for x in (self._ends, self._recorded)]

    def run(self, clock: Any, refs: Any, run_refs: Any, record_refs: Any) -> None:
        layout, (first_ref, stops, recorded) = self._layout, clock

        def read(group: str, turn: Any = 0) -> list[Any]:
            return layout.read(refs[group], self._buffers[group], turn)

        given, first, start = (
            {"fixed": read("fixed"), "rows": read("rows")},
            first_ref[0],
            read("run"),
        )

        def evaluate(graph: Graph, **changing: Any) -> dict[str, list[Any]]:
            return graph(_apply, **given, **changing)

        def as_at_start(run: Sequence[Any]) -> list[Any]:
            pairs = zip(run, start, strict=True)
            return [layout.as_vector(x) if old.ndim else x for x, old in pairs]

        def step(turn: Any, run: list[Any]) -> list[Any]:
            now = {group: read(group, turn) for group in ("noise", "table")}
            return as_at_start(evaluate(self._graphs.step, run=run, **now)["run"])

        def segment(turn: Any, progress: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            run = lax.fori_loop(progress[1] - first, stops[turn] - first, step, progress[0])
            seen = evaluate(self._graphs.record, run=run)
            layout.write(record_refs, self._recorded, seen["records"], turn)
            # The status comes last among a run's scalars.
            kept, is_recorded = (
                len(run) - len(seen["status"]),
                layout.as_vector(recorded[turn]) != 0,
            )
            pairs = zip(map(layout.as_vector, seen["status"]), run[kept:], strict=True)
            return [*run[:kept], *(lax.select(is_recorded, *pair) for pair in pairs)], stops[turn]

        end, _ = lax.fori_loop(0, stops.shape[0], segment, (start, first))
        layout.write(run_refs, self._ends, end)

    def results(
        self, run: Sequence[jax.Array], records: Sequence[jax.Array]
    ) -> tuple[RunState, Records]:
        def carried(flat: jax.Array, old: jax.Array, varies: Varies) -> jax.Array:
            array = self._layout.unflatten(flat, old.dtype)
            return (array[0, 0] if varies is SAME else array).reshape(old.shape)

        def recorded(flat: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            array = self._layout.unflatten(flat, like.dtype)
            return array.reshape(*array.shape[:2], -1, *like.shape)

        olds, structure = jax.tree.flatten(self._run)
        likes, record_structure = jax.tree.flatten(self._records)
        return (
            jax.tree.unflatten(structure, map(carried, run, olds, self._varies)),
            jax.tree.unflatten(record_structure, map(recorded, records, likes)),
        )


def _apply(op: Op, *operands: Any) -> jax.Array:
    name = op.params.get(kernel_math.QUICK)
    if name is None or not np.ndim(operands[-1]):
        return kernel_math.apply(op, *operands)
    result = by_instruction(name, operands[-1])
    return operands[0] * result if name == "rcp" else result


def by_instruction(name: str, x: jax.Array) -> jax.Array:
    """One of the card's own functions, which are right to 2 ulp and take subnormals for 0."""
    layout = plgpu.Layout.WG_STRIDED(x.shape, vec_size=len(x) // WARPGROUP)
    like = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)

    def one(value: Any, _: Any) -> Any:
        return llvm.inline_asm(value.type, [value], f"{name}.approx.ftz.f32 $0, $1;", "=f,f")

    inlined = plgpu.inline_mgpu(arg_types=(layout,), return_type=like)
    return inlined(lambda _, vector: vector.foreach(one, create_array=True))(x)


def _stored(dtype: np.dtype) -> Any:
    return np.int32 if dtype.kind == "b" else dtype
