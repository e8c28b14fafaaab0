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
    States,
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
    """An array laid out flat, as (element, outer, lane). It lacks the axes that it is alike on."""

    varies: Varies
    elements: int
    dtype: Any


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
    program: Program,
    constants: Constants,
    rows: list[Rows],
    run: RunState,
    seeds: list[Any],
    drawn: Draws,
    time: Slice,
) -> tuple[RunState, Records]:
    layout, segments = _Layout(program), len(time.stops)
    runs = [RunState(x, run.step, of_part(run.status, i)) for i, x in enumerate(run.state.parts)]
    parts = [_Part(program, i, layout, constants, rows[i], x, drawn) for i, x in enumerate(runs)]
    clock = [time.first[None], time.stops, time.recorded.astype(np.int32)]
    inputs, structure = jax.tree.flatten((clock, [part.inputs for part in parts]))
    outputs, out_structure = jax.tree.flatten([part.outputs_like(segments) for part in parts])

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
    return RunState(States([], [end.state for end, _ in pairs]), time.stops[-1], status), records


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
    ) -> None:
        part, numbers = program.parts[index], program.needs.noise
        self._layout, self._run, self._graphs = layout, run, program.kernel[index]
        self._varies = [*part.map(lambda _: RUN, lambda _: SAME, run.state), SAME]
        self._varies += [RUN for _ in jax.tree.leaves(run.status)]

        fixed = constants._replace(parts=[constants.parts[index]]).without_init()
        unstore = np.argsort(noise_order(numbers, program.block.seeds))
        groups = {
            "fixed": [(x, SAME) for x in jax.tree.leaves(fixed)],
            "rows": [(x, ROW) for x in jax.tree.leaves(rows)],
            "run": list(zip(jax.tree.leaves(run), self._varies, strict=True)),
            "noise": [(x.transpose(unstore).swapaxes(0, 1), SEED) for x in drawn.noise],
        }
        groups["table"] = [(x, SAME) for x in self._table(groups, program.length)]
        flat = {name: [layout.flatten(*pair) for pair in group] for name, group in groups.items()}
        self.inputs = {name: [array for array, _ in group] for name, group in flat.items()}
        self._buffers = {name: [buffer for _, buffer in group] for name, group in flat.items()}
        for name, elements in (("noise", numbers), ("table", 1)):  # A step reads its own share.
            self._buffers[name] = [x._replace(elements=elements) for x in self._buffers[name]]
        self._last = program.length - 1

        score = part.graphs.score
        kept = score.likes(score.outputs["params"]) if program.keeps_path else []
        self._records = Records(score.likes(score.outputs["scores"]), kept)

    def _table(self, groups: dict[str, list[tuple[jax.Array, Varies]]], length: int) -> list[Any]:
        """What all runs share at each step of the slice."""
        fixed, run = (
            [x for array, varies in groups[name] for x in array[(0,) * varies.rank].ravel()]
            for name in ("fixed", "run")
        )
        at = jax.vmap(lambda turn: self._graphs.table(fixed=fixed, run=run, turn=[turn])["table"])
        return at(lax.iota(np.int32, length))

    def outputs_like(self, segments: int) -> tuple[list[Any], list[Any]]:
        like = self._layout.output_like
        return (
            [like(buffer.elements, buffer.dtype) for buffer in self._buffers["run"]],
            [like(segments * x.size, x.dtype) for x in jax.tree.leaves(self._records)],
        )

    def run(self, clock: Any, refs: Any, run_refs: Any, record_refs: Any) -> None:
        layout, (first_ref, stops, recorded) = self._layout, clock

        def read(group: str, turn: Any = 0) -> list[Any]:
            pairs = zip(refs[group], self._buffers[group], strict=True)
            return [
                x for ref, buffer in pairs for x in layout.read(ref, buffer, turn * buffer.elements)
            ]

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

        def drawn(step: Any) -> dict[str, list[Any]]:
            turn = jnp.minimum(step - first, self._last)
            return {group: read(group, turn) for group in ("noise", "table")}

        def step(index: Any, ahead: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            following = drawn(index + 1)  # read a step ahead, which hides the wait for memory
            moved = evaluate(self._graphs.step, run=ahead[0], **ahead[1])["run"]
            return as_at_start(moved), following

        def segment(turn: Any, progress: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            run, now = progress
            run, _ = lax.fori_loop(now, stops[turn], step, (run, drawn(now)))
            seen, sizes = (
                evaluate(self._graphs.record, run=run),
                [x.size for x in jax.tree.leaves(self._records)],
            )
            layout.write(record_refs, seen["records"], sizes, turn)
            # The status comes last among a run's scalars.
            kept, is_recorded = (
                len(run) - len(seen["status"]),
                layout.as_vector(recorded[turn]) != 0,
            )
            pairs = zip(map(layout.as_vector, seen["status"]), run[kept:], strict=True)
            return [*run[:kept], *(lax.select(is_recorded, *pair) for pair in pairs)], stops[turn]

        end, _ = lax.fori_loop(0, stops.shape[0], segment, (start, first))
        layout.write(run_refs, end, [buffer.elements for buffer in self._buffers["run"]])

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
