"""What a compiled program is made of, and the arrays that pass in and out of it.

Between calls, arrays have the axes (part, row, seed, ...). A part is one runner's slice of the
block: the gradient is taken for all parts at once, and each part then applies its own update.
"""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxrace._engine import draws
from jaxrace._engine.batching import Block, Stage, Varies
from jaxrace._engine.compat import Style
from jaxrace._engine.graph import Graph
from jaxrace._engine.hazards import Hazard, hazards_of
from jaxrace._engine.rewrite import LAPACK
from jaxrace._engine.watch import Watch

RUN, ROW, SEED, SAME = Varies.BY_RUN, Varies.BY_ROW, Varies.BY_SEED, Varies.NOT


class Part(NamedTuple):
    begin: Graph
    step: Stage
    point: Stage
    shared: tuple[bool, ...]

    @property
    def state_varies(self) -> list[Varies]:
        return [SAME if same else RUN for same in self.shared]

    @property
    def scores_its_params(self) -> bool:
        """Whether the scored point is the parameters themselves."""
        return self.point.graph.outputs == self.point.graph.inputs[2:3]

    @property
    def counts_gradients(self) -> bool:
        return len(self.step.graph.outputs[-1]) > 1


class Program(NamedTuple):
    """All that shapes the compiled code. Equal programs share it."""

    start: Graph
    gradient: Stage
    scores: Stage
    parts: tuple[Part, ...]
    block: Block  # the runs of one call, for each part
    tile: Block  # those that step together; the block's tiles take turns
    fills: tuple[float, ...]  # each score's worst value
    aimed: int | None  # the score that has a target
    on_data: bool
    keeps_path: bool
    one_kernel: bool = False
    style: Style = "one core"
    unroll: int = 1
    stride: int | None = None  # the steps in a segment, if they never vary
    fused: tuple[tuple[Graph, Graph], ...] = ()  # each part's step and record, for the GPU kernel

    @property
    def in_lanes(self) -> bool:
        return self.gradient.lanes is not None

    @property
    def hazards(self) -> Hazard:
        own = (graph for p in self.parts for graph in (p.begin, p.step.graph, p.point.graph))
        return hazards_of(self.start, self.gradient.graph, self.scores.graph, *own)

    @property
    def calls_lapack(self) -> bool:
        stages = self.gradient, self.scores, *(part.step for part in self.parts)
        return not self.in_lanes and any(stage.graph.has(LAPACK) for stage in stages)

    def as_arrays(self) -> "Program":
        """The same runs without lanes, and in one tile."""
        return self._replace(
            gradient=Stage(self.gradient.graph),
            scores=Stage(self.scores.graph),
            parts=tuple(
                part._replace(step=Stage(part.step.graph), point=Stage(part.point.graph))
                for part in self.parts
            ),
            tile=self.block._replace(rows_last=False),
        )

    def for_one_run(self, part: int) -> "Program":
        return self._replace(parts=(self.parts[part],), block=Block(1, 1)).as_arrays()

    def first_watch(self, diverged: Any) -> Watch:
        counts = any(part.counts_gradients for part in self.parts)
        return Watch.begin(
            diverged, aims=self.aimed is not None, on_data=self.on_data, counts=counts
        )

    @property
    def path(self) -> str:
        return "kernel" if self.fused else "lanes" if self.in_lanes else "vmap"


class Constants(NamedTuple):
    start: list[Any]
    gradient: list[Any]
    scores: list[Any]
    begins: list[list[Any]]
    steps: list[list[Any]]
    points: list[list[Any]]
    target: Any


class Rows(NamedTuple):
    arguments: list[Any]  # (part, row, ...)
    hypers: list[list[Any]]  # for each part, (row, ...)


class Carry(NamedTuple):
    params: list[Any]
    model: list[Any]
    watch: Watch
    states: list[list[Any]]  # for each part, (row, seed, ...); shared leaves have neither axis


class Slice(NamedTuple):
    """A slice of time, as segments. Unused segments stop where the last used one did."""

    first: Any
    stops: Any
    recorded: Any  # whether each segment ends on a record point


class Draws(NamedTuple):
    batch: list[Any]  # (step, seed, ...)
    noise: list[Any]  # (step, seed, number), in the order of `noise_order`
    replayed: list[list[Any]]  # for each part, (step, number)


class Records(NamedTuple):
    scores: list[Any]  # (part, row, seed, segment)
    path: list[Any]  # (part, row, seed, segment, ...)


def noise_order(numbers: int, seeds: int) -> tuple[int, int, int]:
    """How the axes (step, seed, number) are stored: with a long one last, to vectorise."""
    if numbers > 64:
        return 0, 1, 2
    return (2, 0, 1) if seeds >= 16 else (2, 1, 0)


def draws_like(needs: draws.Needs, length: int, seeds: int) -> tuple[Any, Any]:
    batch = [((length, seeds, needs.batch_size), np.int32)] if needs.batch_size else []
    batch += [((length, seeds, 2), np.uint32)] if needs.model_key else []  # type: ignore[list-item]
    shape = tuple((length, seeds, needs.noise)[axis] for axis in noise_order(needs.noise, seeds))
    noise = [jax.ShapeDtypeStruct(shape, np.float32)] if needs.noise else []
    return [jax.ShapeDtypeStruct(*x) for x in batch], noise


def carry_like(program: Program) -> Carry:
    runs = len(program.parts), *program.block.shape

    def likes(graph: Graph, group: int, leads: Any) -> list[Any]:
        kinds = (graph.types[name] for name in graph.outputs[group])
        pairs = zip(leads, kinds, strict=False)
        return [jax.ShapeDtypeStruct(lead + kind.shape, kind.dtype) for lead, kind in pairs]

    count = jax.ShapeDtypeStruct(runs, np.int32)
    return Carry(
        likes(program.start, 0, itertools.repeat(runs)),
        likes(program.start, 1, itertools.repeat(runs)),
        jax.tree.map(lambda _: count, program.first_watch(np.int32(0))),
        [likes(p.begin, 0, [() if same else runs[1:] for same in p.shared]) for p in program.parts],
    )


def map_carry(program: Program, carry: Carry, by_run: Any, shared: Any) -> Carry:
    """Apply `by_run(leaf, axes before the runs')` or `shared(leaf)` to each leaf."""
    states = [
        [shared(x) if same else by_run(x, 0) for x, same in zip(state, part.shared, strict=True)]
        for state, part in zip(carry.states, program.parts, strict=True)
    ]
    params, model, watch = jax.tree.map(lambda x: by_run(x, 1), carry[:3])
    return Carry(params, model, watch, states)


def of_part(tree: Any, part: int) -> Any:
    return jax.tree.map(lambda x: lax.index_in_dim(x, part, keepdims=False), tree)
