"""Whether the GPU kernel can serve a program, and the scalar graphs that it would run.

They are the program's own step and record, traced for one run and rewritten as lanes.
"""

import functools
from typing import Any

import jax
import numpy as np

from jaxrace._algorithm import RunState
from jaxrace._compiler import kernel_math, lanes
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.graph import Graph
from jaxrace._compiler.groups import Roles
from jaxrace._compiler.program import Constants, Draws, Program, Rows
from jaxrace._compiler.tile import Tile
from jaxrace._compiler.trace import trace

WARPGROUP = 128  # the threads that share a vector of runs

_MOST_CARRIED = 64  # numbers a run, beyond which they no longer stay in registers
_DTYPES = set(map(np.dtype, (bool, np.int32, np.float32)))


def runs_on(settings: Settings) -> bool:
    """Mosaic GPU needs an NVIDIA card of the Hopper generation or later, and JAX 0.11."""
    capability = str(getattr(settings.device, "compute_capability", ""))
    is_hopper = capability.partition(".")[0].isdigit() and int(capability.partition(".")[0]) >= 9
    return is_hopper and jax.__version_info__ >= (0, 11) and not settings.x64


@functools.lru_cache(maxsize=64)
def graphs(program: Program) -> tuple[tuple[Graph, Graph], ...]:
    """For each part, these two graphs; or nothing, if the kernel cannot run them.

    - step: fixed, rows, run, noise -> run
    - record: fixed, rows, run -> status, records
    """
    draws_more = program.needs.batch_size or program.needs.key or program.scores_with_seed
    if program.tile.axes[1] % WARPGROUP or program.block.axes != program.tile[:2] or draws_more:
        return ()
    pairs = [_part_graphs(program.for_one_run(i)) for i in range(len(program.parts))]
    return tuple(pair for pair in pairs if pair) if all(pairs) else ()


def _part_graphs(program: Program) -> tuple[Graph, Graph] | None:
    def step(fixed: Constants, rows: Rows, run: RunState, noise: Any) -> dict[str, Any]:
        return {"run": Tile(program, fixed, [rows]).advance(run, Draws([], [], noise))}

    def record(fixed: Constants, rows: Rows, run: RunState) -> dict[str, Any]:
        status, records = Tile(program, fixed, [rows]).observe(run, [])
        return {"status": status, "records": records}

    def constants(roles: Roles[Graph]) -> Roles[Any]:
        return Roles(*(graph.likes(graph.inputs["constants"]) for graph in roles))

    (part,) = program.parts
    graph, run = part.graphs.step, program.run_like()
    if sum(leaf.size for leaf in jax.tree.leaves(run)) > _MOST_CARRIED:
        return None
    target = None if program.rules.aimed is None else jax.ShapeDtypeStruct((), np.float32)
    everything = Constants(
        program.shared and constants(program.shared), [constants(part.graphs)], target
    )
    rows = Rows(*(graph.likes(graph.inputs[group], 1) for group in Rows._fields))
    given = {"fixed": everything.without_init(), "rows": rows, "run": run}
    noise = graph.likes(graph.inputs["noise"], 1)

    is_same = [*part.same, True, *(False for _ in jax.tree.leaves(run.status))]
    found = []
    for (graph, closed_over), _ in (trace(step, **given, noise=noise), trace(record, **given)):
        same = frozenset(x for x, so in zip(graph.inputs["run"], is_same, strict=True) if so)
        scalar = None if closed_over else lanes.to_lanes(graph, same)
        if scalar is None or not all(kind.dtype in _DTYPES for kind in scalar.types):
            return None
        if not all(kernel_math.can_apply(op) for op in scalar.ops):
            return None
        found.append(scalar)
    return found[0], found[1]
