"""Measuring how long one step of one run takes, when it has the device to itself."""

import time

import jax
import numpy as np

from jaxrace import _random
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.groups import Group
from jaxrace._compiler.program import Part, Program, Shape, Slice, Stride, draws_like, shared_graphs
from jaxrace._forms import size_in_bytes
from jaxrace._runtime.executables import Executables, Placed
from jaxrace._runtime.plan import Bundle
from jaxrace._runtime.timeline import Timeline

_STRIDE = 10
_MOST_STEPS, _MOST_DRAWN_BYTES = 1000, 256 << 20
# So many take in the usual periods of a preconditioner, unless they would take this long.
_FEWEST_STEPS, _PATIENT_SECONDS = 100, 10.0
_ENOUGH_SECONDS = 0.1  # for a clock to time well


def seconds_a_step(group: Group, row: int, seed: int, settings: Settings) -> float:
    """The mean over a run's first steps, without scoring; NaN if it diverges at once."""
    drawn = size_in_bytes(jax.tree.leaves(draws_like(group.needs, _STRIDE, 1)))
    segments = max(
        1, min(min(group.steps, _MOST_STEPS) // _STRIDE, _MOST_DRAWN_BYTES // (drawn or 1))
    )
    stride = Stride(
        min(_STRIDE, group.steps), is_masked=False, skips_empty=True, always_scores=False
    )
    program = Program(
        shared=shared_graphs(group),
        parts=(Part(group.graphs, group.same),),
        rules=group.rules._replace(stops=False, checks_every_step=bool(group.training_hazards)),
        needs=group.needs,
        block=Shape(1, 1),
        tile=Shape(1, 1),
        layout="vmap",
        keeps_path=False,
        style="all cores",
        stride=stride,
    )
    timeline = Timeline(np.array([0, group.steps]), segments * stride.steps, segments, stride)
    compiled = Executables(Bundle((group,), program, ("",)), timeline, settings, Placed())
    keys = _random.seed_keys([seed])

    def seconds(strides: int) -> float:
        stops = np.minimum(np.arange(1, segments + 1), strides).astype(np.int32) * stride.steps
        given = compiled.constants, compiled.rows(row)
        run = jax.block_until_ready(compiled.begin(*given, keys, np.ones((1, 1, 1), bool)))
        seeds, loop = [keys] * program.scores_with_seed, compiled.advance
        began = time.perf_counter()
        end = loop(*given, run, seeds, draws, Slice(np.int32(0), stops, np.zeros(segments, bool)))
        is_alive = jax.block_until_ready(end).run.status.alive.all()
        return time.perf_counter() - began if is_alive else np.nan

    with settings.applied():
        draws, found = compiled.draw(keys, np.int32(0)), np.nan
        call = min(seconds(0) for _ in range(3))
        for strides in sorted({min(each, segments) for each in (1, 10, 100)}):
            if np.isnan(spent := seconds(strides)):
                break
            if spent < _PATIENT_SECONDS / 10:
                spent = min(spent, seconds(strides), seconds(strides))
            found = max(spent - call, spent / 10) / (strides * stride.steps)
            is_long = strides * stride.steps >= _FEWEST_STEPS or 10 * spent > _PATIENT_SECONDS
            if spent >= _ENOUGH_SECONDS and is_long:
                break
    return found
