"""The functions that are compiled: `draw`, and `begin`, `advance` and others for a block."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace._engine import compat, draws
from jaxrace._engine.loop import TileLoop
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
    noise_order,
    of_part,
)
from jaxrace._engine.step import Stepper
from jaxrace._engine.tiling import Tiling
from jaxrace._engine.watch import NEVER, mask


def draw(spec: tuple[draws.Needs, int], keys: jax.Array, first: jax.Array) -> tuple[Any, Any]:
    """The `batch` and `noise` of Draws for some seeds, over a number of steps."""
    needs, length = spec
    one = functools.partial(draws.draw, needs, alone=True)
    steps = first + lax.iota(np.int32, length)
    noise, *batch = jax.vmap(jax.vmap(one, (0, None)), (None, 0))(keys, steps)
    order = noise_order(needs.noise, len(keys))
    return jax.tree.leaves(batch), [x.transpose(order) for x in jax.tree.leaves(noise)]


def begin(program: Program, constants: Constants, rows: Rows, keys: Any, real: Any) -> Carry:
    """The carry at step 0. Runs that only pad the block start out as diverged."""
    block = program.block
    start = block.lift_over_parts(program.start, (SAME, ROW, SEED), len(real))
    params, model = start(constants.start, rows.arguments, [keys])
    states = [
        block.lift(part.begin, (SAME, ROW, RUN, SEED), (part.state_varies,))(
            constants.begins[i], rows.hypers[i], of_part(params, i), [keys]
        )[0]
        for i, part in enumerate(program.parts)
    ]
    return Carry(params, model, program.first_watch(jnp.where(real, NEVER, np.int32(0))), states)


def finish(program: Program, constants: Constants, rows: Rows, carry: Carry) -> list[Any]:
    """The parameters at which each run is scored."""
    return Stepper(program.as_arrays(), constants, rows).scored_points(carry)


def squared_gradient(
    program: Program, constants: Constants, rows: Rows, carry: Carry, batch: Any
) -> jax.Array:
    """The sum of each run's squared gradient, on the first of some steps' batches."""
    grads = Stepper(program.as_arrays(), constants, rows).gradient(carry, of_part(batch, 0))[1]
    return functools.reduce(jnp.add, (jnp.sum(abs(x) ** 2, range(3, x.ndim)) for x in grads))


def advance(program: Program, *inputs: Any) -> tuple[Carry, Records, Any]:
    """Take every run in the block through one slice of time. Ignore the third result.

    Args:
        inputs: Constants, Rows, Carry, Draws and Slice.
    """
    if not program.one_kernel:
        return *_advance(program, *inputs), None
    advanced, used = compat.as_one_function(functools.partial(_advance, program), *inputs)
    return *advanced, used


def _advance(
    program: Program, constants: Constants, rows: Rows, carry: Carry, drawn: Draws, time: Slice
) -> tuple[Carry, Records]:
    run = _in_tiles
    if program.fused:
        from jaxrace._engine.mosaic import advance as run
    carry, records = run(program, constants, rows, carry, drawn, time)
    alive = time.stops < carry.watch.diverged[..., None]
    scores = [mask(x, alive, fill) for x, fill in zip(records.scores, program.fills, strict=True)]
    return carry, Records(scores, records.path)


def _in_tiles(
    program: Program, constants: Constants, rows: Rows, carry: Carry, drawn: Draws, time: Slice
) -> tuple[Carry, Records]:
    def one(tile: tuple[Rows, Carry, Any]) -> tuple[Carry, Records]:
        return TileLoop(program, constants, drawn, time, tile[0], tile[2]).advance(tile[1])

    tiling = Tiling(program)
    tiles = tiling.cut(rows, carry)
    if tiling.count > 1:
        advanced = lax.map(one, tiles)
    else:
        advanced = jax.tree.map(lambda x: lax.expand_dims(x, [0]), one(of_part(tiles, 0)))
    return tiling.join(*advanced)
