"""The functions that are compiled. `advance` is the race's loop: tiles, segments and steps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace import _random
from jaxrace._algorithm import NEVER, Array, RunState, Status, first_status, or_worst
from jaxrace._compiler import compat
from jaxrace._compiler.flat import flattened, restored
from jaxrace._compiler.program import (
    Advanced,
    Constants,
    Draws,
    Program,
    Records,
    Rows,
    Slice,
    noise_order,
)
from jaxrace._compiler.tile import Tile, to_arrays

# A gradient's square overflows from 1e19 up, which takes a large loss. Smaller ones that never
# change are common, at tiny rates, and not worth compiling a check for.
STEEP_LOSS = 1e9
_STEPS_A_LOOK = 32  # Lanes ask so often whether all have stopped, which costs about a step.

DrawnAt = Callable[[Array], Draws]  # a tile's draws for a step


def draw(spec: tuple[_random.Needs, int], seeds: Array, first: Array) -> Draws:
    """What some seeds draw in a number of steps."""
    needs, length = spec
    one = functools.partial(
        _random.draw, needs._replace(key=bool(needs.key or needs.from_key)), alone=True
    )
    steps = first + lax.iota(np.int32, length)
    drawn = jax.vmap(jax.vmap(one, (0, None)), (None, 0))(seeds, steps)
    noise = [
        x.transpose(noise_order(needs.noise, len(seeds))) for x in jax.tree.leaves(drawn.noise)
    ]
    made = []
    if needs.from_key:
        made = jax.vmap(jax.vmap(lambda key: needs.from_key(key=[key])["drawn"]))(drawn.key)
    return Draws([drawn.key] * needs.key, jax.tree.leaves(drawn.batch), noise, made)


def begin(
    program: Program, constants: Constants, rows: list[Rows], seeds: Array, real: Array
) -> RunState:
    """The runs at step 0. Those that only pad the block start out as diverged."""
    status = first_status(program.rules, jnp.where(real, NEVER, np.int32(0)))
    return Tile(program.as_arrays(), constants, rows).begin(seeds, status)


def params(
    program: Program, constants: Constants, rows: list[Rows], run: RunState
) -> list[list[Array]]:
    return Tile(program.as_arrays(), constants, rows).params(run)


def squared_gradients(
    program: Program, constants: Constants, rows: list[Rows], run: RunState, drawn: Draws
) -> Array:
    """The sum of each run's squared gradient, on the first step's draws."""
    first = jax.tree.map(lambda x: x[0], drawn._replace(noise=[]))
    gradient = Tile(program.as_arrays(), constants, rows).gradient(run, first)
    return sum(jnp.sum(abs(x) ** 2, range(3, x.ndim)) for x in gradient)


def advance(program: Program, *inputs: Any) -> Advanced:
    """Take every run in the block through one slice of time.

    Args:
        inputs: Those of `in_tiles`.
    """
    if not program.one_function:
        return _advance(program, *inputs)
    advanced, used = compat.as_one_function(functools.partial(_advance, program), *inputs)
    return advanced._replace(used=used)


def _advance(program: Program, *inputs: Any) -> Advanced:
    through_time, time = in_tiles, inputs[-1]
    if program.kernel:
        from jaxrace._compiler.mosaic import advance as through_time
    run, records = through_time(program, *inputs)
    scores = records.scores
    alive = time.stops < run.status.diverged[..., None]
    pairs = zip(scores, program.rules.scores, strict=True)
    records = records._replace(
        scores=[or_worst(x, alive, better) for x, (_, better) in pairs],
        watched=[
            jnp.where(lax.expand_dims(alive, range(4, x.ndim)), x, np.nan) for x in records.watched
        ],
    )
    if not (program.on_accelerator and program.shared):
        return Advanced(run, records)
    is_large = ((abs(scores[0]) > STEEP_LOSS) & time.recorded).any(axis=-1)
    for i, state in enumerate(run.state):
        leaves = (x for x, same in zip(state, program.parts[i].same, strict=True) if not same)
        infinite = (jnp.isinf(x).any(range(2, x.ndim)) for x in leaves)
        is_large = is_large.at[i].set(functools.reduce(jnp.logical_or, infinite, is_large[i]))
    return Advanced(run, records, (is_large & run.status.alive).any())


def in_tiles(
    program: Program,
    constants: Constants,
    rows: list[Rows],
    run: RunState,
    seeds: list[Array],
    drawn: Draws,
    time: Slice,
) -> tuple[RunState, Records]:
    """Cut the block into tiles that fit the cache, and take each through the slice of time.

    Args:
        seeds: The seeds' own keys, if scoring uses them.
    """
    block, tile = program.block, program.tile
    down, across = block.rows // tile.rows, block.seeds // tile.seeds
    count, order = down * across, (0, 2, 3, 1) if tile.rows_last else (0, 2, 1, 3)

    def cut(x: jax.Array) -> jax.Array:
        x = x.reshape(down, tile.rows, across, tile.seeds, *x.shape[2:])
        return x.transpose(*order, *range(4, x.ndim)).reshape(count, *tile.axes, *x.shape[4:])

    def join(x: jax.Array) -> jax.Array:
        x = x.reshape(down, across, *x.shape[1:])
        return x.transpose(*np.argsort(order), *range(4, x.ndim)).reshape(*block.axes, *x.shape[4:])

    def cut_rows(x: jax.Array) -> jax.Array:
        return jnp.repeat(x.reshape(down, tile.rows, *x.shape[1:]), across, axis=0)

    def one(own: tuple[list[Rows], Any, Status, Array]) -> tuple[Any, Status, Records]:
        tile, start = Tile(program, constants, own[0]), RunState(own[1], time.first, own[2])
        drawn_at = functools.partial(_drawn_at, program, drawn, time.first, own[3])
        if program.is_scored_by_steps:
            end, records = _scored_by_steps(program, tile, start, drawn_at, time)
        else:
            keys = [lax.dynamic_slice_in_dim(x, own[3], program.tile.seeds) for x in seeds]
            end, records = _through_time(program, tile, start, drawn_at, time, keys)
        return end.state, end.status, records

    cut_parts, join_parts = jax.vmap(cut, out_axes=1), jax.vmap(join, 1)
    tiles = (
        jax.tree.map(cut_rows, rows),
        program.map(cut, lambda x: lax.broadcast(x, (count,)), run.state),
        jax.tree.map(cut_parts, run.status),
        np.tile(np.arange(0, block.seeds, tile.seeds, dtype=np.int32), down),
    )
    if count > 1:
        states, status, records = lax.map(one, tiles)
    else:
        alone = one(jax.tree.map(lambda x: lax.index_in_dim(x, 0, keepdims=False), tiles))
        states, status, records = jax.tree.map(lambda x: lax.expand_dims(x, [0]), alone)

    # A tile whose runs have all ended stops counting steps, so ask one that has not.
    live = program.rules.going(status).any(axis=(1, 2, 3)).argmax() if count > 1 else 0
    states = program.map(join, lambda x: x[live], states)
    records = jax.tree.map(lambda x: join_parts(jnp.moveaxis(x, 1, 4)), records)
    return RunState(states, time.stops[-1], jax.tree.map(join_parts, status)), records


def _through_time(
    program: Program, tile: Tile, run: RunState, drawn_at: DrawnAt, time: Slice, seeds: list[Array]
) -> tuple[RunState, Records]:
    """One scan over segments of time, each of which ends in a record."""
    rules = program.rules
    blank = jax.tree.map(jnp.zeros_like, program._replace(block=program.tile).records_like())

    def carried(run: RunState) -> RunState:
        is_flat = program.layout == "vmap" and not program.on_accelerator
        # The loop counts the steps already.
        return RunState(flattened(run.state, 2) if is_flat else run.state, None, run.status)

    def step(stop: Array, index: Array, ahead: tuple[RunState, Draws]) -> tuple[RunState, Draws]:
        # Draws are fetched a step ahead, which keeps their large buffer out of the arithmetic.
        # XLA would otherwise take that for heavy work, and break up the loop to share it out.
        moved = carried(tile.advance(restored(ahead[0])._replace(step=index), ahead[1])[0])
        if program.stride and program.stride.is_masked:
            moved = jax.tree.map(functools.partial(jnp.where, index < stop), moved, ahead[0])
        return moved, drawn_at(index + 1)

    def watched_step(run: RunState, is_due: Array) -> tuple[RunState, list[Array]]:
        def take() -> tuple[RunState, list[Array]]:
            return tile.advance_watched(run, drawn_at(run.step))

        skipped = run, [jnp.full_like(x, np.nan) for x in blank.watched]
        if program.stride or program.in_lanes:
            return jax.tree.map(functools.partial(jnp.where, is_due), take(), skipped)
        return lax.cond(is_due, take, lambda: skipped)

    def segment(run: RunState, end: tuple[Array, Array]) -> tuple[RunState, Records]:
        (stop, recorded), now, is_going = end, run.step, rules.going(run.status).any()
        # Only the step that leads to a record point is watched, so it is taken apart.
        last = stop - (recorded & (stop > now)) if program.watched else stop
        first, turn = (carried(run), drawn_at(now)), functools.partial(step, last)
        run = restored(_loop(program, now, jnp.where(is_going, last, now), turn, first)[0])
        watched: list[Array] = []
        if program.watched:
            is_due = (last < stop) & rules.going(run.status).any()
            run, watched = watched_step(run._replace(step=last), is_due)
        run = run._replace(step=stop)
        observe = functools.partial(tile.observe, run, seeds)
        is_cheap = program.in_lanes and not program.scores_as_arrays
        if is_cheap or (program.stride and program.stride.always_scores):  # beside a branch
            status, records = observe()
            status = jax.tree.map(functools.partial(jnp.where, recorded), status, run.status)
        else:
            # A run that stopped between record points has yet to be scored there.
            # Lanes share their block with other tiles, and so with checkpoints that show them.
            scores_stopped = rules.stops and (rules.aims_every_step or program.in_lanes)
            is_wanted = run.status.alive.any() if scores_stopped else is_going
            status, records = lax.cond(
                recorded & is_wanted, observe, lambda: (run.status, blank._replace(watched=[]))
            )
        return run._replace(status=status), records._replace(watched=watched)

    run, records = lax.scan(segment, tile.enter(run), (time.stops, time.recorded))
    return to_arrays(run), records


def _scored_by_steps(
    program: Program, tile: Tile, run: RunState, drawn_at: DrawnAt, time: Slice
) -> tuple[RunState, Records]:
    """The same scan, where a record's score is the loss that the next step meets anyway.

    So the function is neither run nor compiled a second time. One last step is taken for its loss.
    """
    (like,), end = program._replace(block=program.tile).records_like().scores, time.stops[-1]

    def segment(run: RunState, at: tuple[Array, Array]) -> tuple[RunState, Records]:
        (stop, recorded), now = at, run.step

        def step(index: Array, ahead: Any) -> Any:
            moved, loss = tile.advance(ahead[0]._replace(step=index), ahead[1])
            kept = jnp.where(index == now, loss, ahead[2])
            return moved._replace(step=None), drawn_at(index + 1), kept

        first = run._replace(step=None), drawn_at(now), jnp.zeros_like(like)
        last = jnp.where(run.status.alive.any(), stop, now)
        moved, _, loss = lax.fori_loop(now, last, step, first)
        status, records = tile.observe(moved._replace(step=stop), [], jnp.zeros_like(like))
        status = jax.tree.map(functools.partial(jnp.where, recorded), status, moved.status)
        # Of the last step, only what its loss says about the runs before it is kept.
        status = status._replace(diverged=jnp.where(status.diverged <= end, status.diverged, NEVER))
        state = jax.tree.map(functools.partial(jnp.where, stop > end), run.state, moved.state)
        return RunState(state, stop, status), records._replace(scores=[loss])

    stops, recorded = jnp.append(time.stops, end + 1), jnp.append(time.recorded, False)
    run, records = lax.scan(segment, tile.enter(run), (stops, recorded))
    # Only the first segment may be empty, and those that pad the slice.
    following = jnp.where(time.stops == end, len(time.stops), np.arange(1, len(stops)))
    scores = [records.scores[0].at[following].get(mode="promise_in_bounds")]
    return to_arrays(run), jax.tree.map(lambda x: x[:-1], records)._replace(scores=scores)


def _drawn_at(
    program: Program, drawn: Draws, first: Array, first_seed: Array, step: Array
) -> Draws:
    """A tile's draws for one step of the slice that begins at `first`."""

    def pick(x: jax.Array, order: tuple[int, ...] = (0, 1)) -> jax.Array:
        # One step past the end is clamped, and never used.
        order += tuple(range(len(order), x.ndim))
        starts = [(step - first, first_seed, np.int32(0))[min(axis, 2)] for axis in order]
        sizes = [
            (1, program.tile.seeds, size)[min(axis, 2)]
            for axis, size in zip(order, x.shape, strict=True)
        ]
        piece = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        return lax.squeeze(piece.transpose(np.argsort(order)), [0])

    order = noise_order(program.needs.noise, program.block.seeds)
    noise = [pick(x, order) for x in drawn.noise]
    return jax.tree.map(pick, drawn._replace(noise=[]))._replace(noise=noise)


def _loop(program: Program, first: Array, stop: Array, step: Callable[..., Any], carry: Any) -> Any:
    def several(count: int, start: Array, carry: Any) -> Any:
        offsets, unroll = lax.iota(np.int32, count), program.unroll
        return lax.scan(lambda c, i: (step(start + i, c), None), carry, offsets, unroll=unroll)[0]

    # An accelerator waits for the host at each turn of a loop whose length it does not know.
    if program.stride is not None:
        stride = functools.partial(several, program.stride.steps, first)
        if program.stride.skips_empty:
            return lax.cond(stop > first, stride, lambda c: c, carry)
        return stride(carry)
    if program.rules.stops:

        def goes_on(at: tuple[Array, Any]) -> Array:
            return (at[0] < stop) & program.rules.going(at[1][0].status).any()

        def onward(at: tuple[Array, Any]) -> tuple[Array, Any]:
            if not program.in_lanes:
                return at[0] + 1, step(*at)
            end = at[0] + jnp.minimum(stop - at[0], _STEPS_A_LOOK)
            return end, lax.fori_loop(at[0], end, step, at[1])

        return lax.while_loop(goes_on, onward, (first, carry))[1]
    if (unroll := program.unroll) > 1:
        rounds = (stop - first) // unroll
        carry = lax.fori_loop(
            np.int32(0), rounds, lambda i, c: several(unroll, first + i * unroll, c), carry
        )
        first = first + rounds * unroll
    return lax.fori_loop(first, stop, step, carry)
