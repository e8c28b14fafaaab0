"""What in a graph is unsafe to run on values that a plain loop would never give it."""

import enum
import functools

from jaxrace._compiler.graph import Graph, inner_graphs

# These iterate until they converge, which an infinite matrix may never do.
_ITERATIVE = {"while", "eig", "eigh", "schur", "svd"}
_BATCHED_CALLBACKS = {"expand_dims", "broadcast_all", "legacy_vectorized"}


class Hazard(enum.Flag):
    NONE = 0
    LOOP = enum.auto()  # its length depends on its values, so a dead run's could be endless
    CALLBACK = enum.auto()  # Python code, which may raise, or draw random numbers of its own
    UNBATCHABLE = enum.auto()  # under vmap it would run for runs, or branches, that should not


@functools.lru_cache(maxsize=512)
def hazards(graph: Graph) -> Hazard:
    found = Hazard.NONE
    for op in graph.ops:
        name = op.primitive.name
        found |= hazards_of(*inner_graphs(op))
        if name in _ITERATIVE:
            found |= Hazard.LOOP
        if name in ("pure_callback", "io_callback"):
            found |= Hazard.CALLBACK
        if "callback" in name or name == "debug_print":
            is_batched = op.params.get("vmap_method") in _BATCHED_CALLBACKS
            found |= Hazard.NONE if is_batched else Hazard.UNBATCHABLE
        if name == "cond" and op.has({"while"}):  # vmap takes every branch
            found |= Hazard.UNBATCHABLE
    return found


def hazards_of(*graphs: Graph) -> Hazard:
    return functools.reduce(Hazard.__or__, map(hazards, graphs), Hazard.NONE)
