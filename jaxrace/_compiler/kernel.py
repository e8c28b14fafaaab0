"""Whether the GPU kernel can serve a program, and the scalar graphs that it would run.

They are the program's own step and record, traced for one run and rewritten as lanes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._algorithm import NEVER, RunState
from jaxrace._compiler import kernel_math, lanes
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.graph import Builder, Graph
from jaxrace._compiler.groups import Roles
from jaxrace._compiler.program import Constants, Draws, Program, Rows, Scalars
from jaxrace._compiler.tile import Tile
from jaxrace._compiler.trace import trace

WARPGROUP = 128  # the threads that share a vector of runs
VECTORS = WARPGROUP, 4 * WARPGROUP  # with one run a thread, and with the most
NEEDS = "the kernel needs an NVIDIA card from Hopper on, JAX 0.11 or newer, and float32"

_MOST_CARRIED = 64  # numbers a run, beyond which they no longer stay in registers
_DTYPES = set(map(np.dtype, (bool, np.int32, np.float32)))


def runs_on(settings: Settings) -> bool:
    capability = str(getattr(settings.device, "compute_capability", ""))
    is_hopper = capability.partition(".")[0].isdigit() and int(capability.partition(".")[0]) >= 9
    return is_hopper and jax.__version_info__ >= (0, 11) and not settings.x64


def graphs(program: Program) -> Scalars | str:
    """What the kernel runs for a program of one part, or why it cannot."""
    if program.watched:
        return "it is watched, which the kernel cannot do"
    needs = program.needs
    if needs.batch_size or needs.key or needs.from_key or program.scores_with_seed:
        return "it draws batches or keys, and the kernel takes only noise"
    return _graphs(program.for_one_run(0)._replace(on_accelerator=True, stride=None))


@functools.lru_cache(maxsize=256)
def _graphs(program: Program) -> Scalars | str:
    def step(fixed: Constants, rows: Rows, run: RunState, noise: Any) -> dict[str, Any]:
        return {"run": Tile(program, fixed, [rows]).advance(run, Draws([], [], noise, []))[0]}

    def record(fixed: Constants, rows: Rows, run: RunState) -> dict[str, Any]:
        status, records = Tile(program, fixed, [rows]).observe(run, [])
        return {"status": status, "records": records}

    def constants(roles: Roles[Graph]) -> Roles[Any]:
        return Roles(*(graph.likes(graph.inputs["constants"]) for graph in roles))

    (part,) = program.parts
    graph, run = part.graphs.step, program.run_like()
    if sum(leaf.size for leaf in jax.tree.leaves(run)) > _MOST_CARRIED:
        return f"its state has more than the {_MOST_CARRIED} numbers that the kernel can hold"
    target = None if program.rules.aimed is None else jax.ShapeDtypeStruct((), np.float32)
    everything = Constants(
        program.shared and constants(program.shared), [constants(part.graphs)], target, [[]]
    )
    rows = Rows(*(graph.likes(graph.inputs[group], 1) for group in Rows._fields))
    given = {"fixed": everything.without_init(), "rows": rows, "run": run}
    noise = graph.likes(graph.inputs["noise"], 1)

    is_same = [*part.same, True, *(False for _ in jax.tree.leaves(run.status))]
    found = []
    for (graph, closed_over), _ in (trace(step, **given, noise=noise), trace(record, **given)):
        same = frozenset(x for x, so in zip(graph.inputs["run"], is_same, strict=True) if so)
        scalar = "it holds a table" if closed_over else lanes.to_lanes(graph, same)
        if isinstance(scalar, str):
            return scalar
        found.append(scalar)
    sizes = [leaf.size for leaf in jax.tree.leaves(run)]
    stepping, table = _with_table(found[0], np.repeat(is_same, sizes))
    for graph in (stepping, found[1]):
        if dtypes := {kind.dtype for kind in graph.types} - _DTYPES:
            return f"it computes in {min(dtypes, key=str)}, which the kernel lacks"
        if names := [op.primitive.name for op in graph.ops if not kernel_math.can_apply(op)]:
            return f"it uses {names[0]}, which the kernel lacks"
    return Scalars(kernel_math.with_quick_roots(stepping), found[1], table)


def _with_table(step: Graph, is_same: np.ndarray) -> tuple[Graph, Graph]:
    """Take out of a step what follows from its counters alone, such as Adam's bias corrections.

    All runs share that, so XLA works it out once for each step, and the kernel reads it.
    """
    makers = {op.outputs[0]: op for op in step.ops}
    carried = zip(step.inputs["run"], step.outputs["run"], is_same, strict=True)
    counters = {x: how for x, y, so in carried if so and (how := _counts(step, makers, x, y))}
    others = {*step.inputs["run"], *step.inputs["rows"], *step.inputs["noise"]} - counters.keys()
    timed = step.downstream(counters) - step.downstream(others)
    timed -= {name for x, (_, counting) in counters.items() for name in (x, *counting)}

    builder = Builder(step)
    builder.ops = [op for op in step.ops if op.outputs[0] not in timed]
    names = sorted(timed & builder.needed(step.outputs)[0])
    stepping = builder.finish({**step.inputs, "table": names}, step.outputs)
    builder.ops = list(step.ops)
    now = builder.finish({"fixed": step.inputs["fixed"], "run": list(counters)}, {"table": names})

    def later(fixed: Any, run: Any, turn: Any) -> dict[str, Any]:
        counts = []
        for name, (saturates, _) in counters.items():
            count = run[step.inputs["run"].index(name)]
            counts.append(count + (jnp.minimum(turn, NEVER - count.clip(0)) if saturates else turn))
        return now(fixed=fixed, run=counts)

    likes = {group: step.likes(step.inputs[group]) for group in ("fixed", "run")}
    return stepping, trace(later, **likes, turn=jax.ShapeDtypeStruct((), np.int32))[0].graph


def _counts(step: Graph, makers: Any, old: int, new: int) -> tuple[bool, tuple[int, ...]] | None:
    """If `new` is `old + 1`: whether it stops at the largest int32, and the values on its way."""

    def is_op(name: int, primitive: str, literal: Any) -> bool:
        op = makers.get(name)
        is_it = op is not None and op.primitive.name == primitive and op.inputs[0] == old
        return is_it and step.literals.get(op.inputs[1]) == literal

    if step.types[old].dtype != np.int32 or new not in makers:
        return None
    if is_op(new, "add", 1):
        return False, (new,)
    if makers[new].primitive.name == "select_n":  # as in optax.safe_increment
        has_room, last, added = makers[new].inputs[:3]
        if (
            is_op(has_room, "lt", NEVER)
            and step.literals.get(last) == NEVER
            and is_op(added, "add", 1)
        ):
            return True, (new, has_room, added)
    return None
