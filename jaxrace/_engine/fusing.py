"""Whether the GPU kernel can serve a program, and the scalar graphs that it would run.

They are the program's own step and record, traced for one run and rewritten as lanes.
"""

import functools
from typing import Any

import jax
import numpy as np

from jaxrace._engine import kernel_math, lanes
from jaxrace._engine.batching import Stage
from jaxrace._engine.cache import Settings
from jaxrace._engine.graph import Graph
from jaxrace._engine.program import Constants, Draws, Program, Rows, carry_like, map_carry
from jaxrace._engine.step import Stepper
from jaxrace._engine.trace import trace

WARPGROUP = 128  # the threads that share a vector of runs

_MOST_CARRIED = 64  # numbers a run, beyond which they no longer stay in registers
_DTYPES = set(map(np.dtype, (bool, np.int32, np.float32)))
_STEP = jax.ShapeDtypeStruct((), np.int32)


def runs_on(settings: Settings) -> bool:
    """Mosaic GPU needs an NVIDIA card of the Hopper generation or later, and JAX 0.11."""
    capability = str(getattr(settings.device, "compute_capability", ""))
    is_hopper = capability.partition(".")[0].isdigit() and int(capability.partition(".")[0]) >= 9
    return is_hopper and jax.__version_info__ >= (0, 11) and not settings.x64


@functools.lru_cache(maxsize=64)
def graphs(program: Program, replays: bool) -> tuple[tuple[Graph, Graph], ...]:
    """For each part, these two graphs; or nothing, if the kernel cannot run them.

    - step: constants, rows, carry, step, draws -> carry
    - record: constants, rows, carry, step -> watch, records
    """
    across = program.tile.rows if program.tile.rows_last else program.tile.seeds
    draws_batches = bool(program.gradient.graph.inputs[-1])
    if across % WARPGROUP or program.block.shape != program.tile[:2] or draws_batches:
        return ()
    pairs = [_part_graphs(program.for_one_run(i), replays) for i in range(len(program.parts))]
    return tuple(pair for pair in pairs if pair) if all(pairs) else ()


def _part_graphs(program: Program, replays: bool) -> tuple[Graph, Graph] | None:
    def likes(stage: Stage, group: int, *leading: int) -> list[jax.ShapeDtypeStruct]:
        kinds = (stage.graph.types[name] for name in stage.graph.inputs[group])
        return [jax.ShapeDtypeStruct((*leading, *kind.shape), kind.dtype) for kind in kinds]

    def step(constants: Constants, rows: Rows, carry: Any, index: Any, drawn: Draws) -> tuple[Any]:
        return (Stepper(program, constants, rows).step(index, carry, drawn),)

    def record(constants: Constants, rows: Rows, carry: Any, index: Any) -> tuple[Any, Any]:
        return Stepper(program, constants, rows).observe(carry, index)

    (part,), carry = program.parts, carry_like(program)
    constants = Constants(
        start=[],
        gradient=likes(program.gradient, 0),
        scores=likes(program.scores, 0),
        begins=[],
        steps=[likes(part.step, 0)],
        points=[likes(part.point, 0)],
        target=None if program.aimed is None else jax.ShapeDtypeStruct((), np.float32),
    )
    inputs = (
        constants,
        Rows(likes(program.gradient, 1, 1, 1), [likes(part.step, 1, 1)]),
        carry,
        _STEP,
    )
    drawn = (
        Draws([], [], [likes(part.step, -1)])
        if replays
        else Draws([], likes(part.step, -1, 1), [[]])
    )
    if sum(leaf.size for leaf in jax.tree.leaves(carry)) > _MOST_CARRIED:
        return None

    is_shared = jax.tree.leaves(map_carry(program, carry, lambda *_: False, lambda _: True))
    found = []
    for (graph, closed_over), _ in (trace(step, *inputs, drawn), trace(record, *inputs)):
        shared = frozenset(
            name for name, same in zip(graph.inputs[3], is_shared, strict=True) if same
        )
        scalar = None if closed_over else lanes.to_lanes(graph, shared)
        if scalar is None or not all(kind.dtype in _DTYPES for kind in scalar.types):
            return None
        if not all(kernel_math.can_apply(op) for op in scalar.ops):
            return None
        found.append(scalar)
    return found[0], found[1]
