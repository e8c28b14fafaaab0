"""The race's loop in XLA: one scan over segments of time, each of which ends in a record."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace._engine.batching import to_arrays
from jaxrace._engine.program import (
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
from jaxrace._engine.step import Stepper
from jaxrace._engine.watch import NEVER


class TileLoop:
    """The loop of one tile through one slice of time."""

    def __init__(
        self,
        program: Program,
        constants: Constants,
        drawn: Draws,
        time: Slice,
        rows: Rows,
        seed: Any,
    ) -> None:
        self._program, self._tile = program, program.tile
        self._drawn, self._time, self._first_seed = drawn, time, seed
        self._stepper = Stepper(program, constants, rows)

    def advance(self, carry: Carry) -> tuple[Carry, Records]:
        in_form = map_carry(
            self._program,
            carry,
            lambda x, axis: self._stepper.form(x, axis + 2),
            lambda x: self._stepper.form(x, 0),
        )._replace(watch=carry.watch)
        segments = self._time.stops, self._time.recorded
        (carry, _), records = lax.scan(self._segment, (in_form, self._time.first), segments)
        return to_arrays(carry), records

    def _segment(self, progress: tuple[Carry, Any], segment: Any) -> tuple[Any, Records]:
        (carry, now), (stop, recorded) = progress, segment
        alive = carry.watch.alive.any()
        first = carry, self._drawn_at(now)
        carry, _ = _loop(now, jnp.where(alive, stop, now), self._step, first, self._program)
        observe = functools.partial(self._stepper.observe, carry, jnp.where(recorded, stop, NEVER))
        if self._program.in_lanes:  # Scoring costs less here than a branch would.
            watch, records = observe()
        else:
            blank = carry.watch, jax.tree.map(jnp.zeros_like, self._records_like(carry))
            watch, records = lax.cond(recorded & alive, observe, lambda: blank)
        return (carry._replace(watch=watch), stop), records

    def _step(self, step: Any, ahead: tuple[Carry, Draws]) -> tuple[Carry, Draws]:
        # Draws are fetched a step ahead, which keeps their large buffer out of the arithmetic.
        # XLA would otherwise take that for heavy work, and break up the loop to share it out.
        return self._stepper.step(step, *ahead), self._drawn_at(step + 1)

    def _records_like(self, carry: Carry) -> Records:
        graph, runs = self._program.scores.graph, carry.watch.diverged.shape
        scores = [jax.ShapeDtypeStruct(runs, graph.types[name].dtype) for name in graph.outputs[0]]
        return Records(scores, carry.params + carry.model if self._program.keeps_path else [])

    def _drawn_at(self, step: Any) -> Draws:
        index = step - self._time.first  # One past the end is clamped, and never used.

        def pick(x: jax.Array, order: tuple[int, ...] = (0, 1, 2)) -> jax.Array:
            starts = [(index, self._first_seed, np.int32(0))[axis] for axis in order]
            sizes = [(1, self._tile.seeds, x.shape[order.index(2)])[axis] for axis in order]
            piece = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
            return lax.squeeze(piece.transpose(np.argsort(order)), [0])

        graph, seeds = self._program.parts[0].step.graph, self._program.block.seeds
        orders = [noise_order(graph.types[name].shape[0], seeds) for name in graph.inputs[-1]]
        return Draws(
            list(map(pick, self._drawn.batch)),
            list(map(pick, self._drawn.noise, orders)),
            jax.tree.map(lambda x: x[index], self._drawn.replayed),
        )


def _loop(first: Any, stop: Any, step: Callable[..., Any], carry: Any, program: Program) -> Any:
    def several(count: int, start: Any, carry: Any) -> Any:
        offsets, unroll = lax.iota(np.int32, count), program.unroll
        return lax.scan(lambda c, i: (step(start + i, c), None), carry, offsets, unroll=unroll)[0]

    # An accelerator waits for the host at each turn of a loop whose length it does not know.
    if program.stride is not None:
        return lax.cond(
            stop > first, functools.partial(several, program.stride, first), lambda c: c, carry
        )
    if (unroll := program.unroll) > 1:
        rounds = (stop - first) // unroll
        carry = lax.fori_loop(
            np.int32(0), rounds, lambda i, c: several(unroll, first + i * unroll, c), carry
        )
        first = first + rounds * unroll
    return lax.fori_loop(first, stop, step, carry)
