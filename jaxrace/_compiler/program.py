"""What a compiled program is made of, and the arrays that pass in and out of it.

A program takes a block of runs through a slice of time. The block has a part for each group, and
each part has the same number of rows and seeds. All its runs are one RunState, whose state is
a list of each part's leaves, and whose status has the axes (part, row, seed).
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxrace._algorithm import Array, Rules, RunState, first_status
from jaxrace._compiler.compat import Style
from jaxrace._compiler.graph import Graph
from jaxrace._compiler.groups import Group, Roles
from jaxrace._compiler.rewrite import LAPACK
from jaxrace._random import Needs

Layout = Literal["lanes", "runs last", "vmap"]


class Shape(NamedTuple):
    """How many runs each part has."""

    rows: int
    seeds: int
    rows_last: bool = False  # the last axis is the one that a CPU vectorises

    @property
    def axes(self) -> tuple[int, int]:
        return (self.seeds, self.rows) if self.rows_last else (self.rows, self.seeds)

    @property
    def runs(self) -> int:
        return self.rows * self.seeds


class Part(NamedTuple):
    """One group's algorithm. The state is a list of leaves."""

    graphs: Roles[Graph]
    same: tuple[bool, ...]  # the leaves that all runs have in common, which lack their axes
    watch: Graph | None = None
    watched: tuple[str, ...] = ()  # the names of that graph's values

    def state_like(self, shape: Shape) -> list[Any]:
        init = self.graphs.init
        pairs = zip(init.outputs["state"], self.same, strict=True)
        return [init.likes([name], *(() if same else shape.axes))[0] for name, same in pairs]

    def map(self, by_run: Callable[..., Any], same: Callable[..., Any], state: Any) -> list[Any]:
        """Apply one function to the leaves that differ between runs, and one to the others."""
        pairs = zip(state, self.same, strict=True)
        return [(same if so else by_run)(x) for x, so in pairs]


class Scalars(NamedTuple):
    """One part, as the scalar graphs that the GPU kernel runs."""

    step: Graph  # fixed, rows, run, noise, table -> run
    record: Graph  # fixed, rows, run -> status, records
    table: Graph  # fixed, run, turn -> table: what all runs share, so many steps on


class Stride(NamedTuple):
    """The length of every segment's loop, where the compiler must know it."""

    steps: int
    is_masked: bool  # a segment may be shorter, and then discards its last steps
    skips_empty: bool  # by a branch, for which a card waits for its host
    always_scores: bool  # only empty segments end between record points


class Program(NamedTuple):
    """All that shapes the compiled code. Equal programs share it."""

    shared: Roles[Graph] | None  # run once for all parts, so that a model compiles once
    parts: tuple[Part, ...]
    rules: Rules
    needs: Needs
    block: Shape  # the runs of one call
    tile: Shape  # those that step together; the block's tiles take turns
    layout: Layout
    keeps_path: bool
    one_function: bool = False
    style: Style = "one core"
    is_scored_by_steps: bool = False  # whether the steps' own losses are the records
    on_accelerator: bool = False
    unroll: int = 1
    stride: Stride | None = None
    kernel: tuple[Scalars, ...] = ()  # for each part
    length: int = 0  # of the kernel's tables: the most steps in a slice

    @property
    def path(self) -> str:
        return "kernel" if self.kernel else self.layout

    @property
    def in_lanes(self) -> bool:
        return self.layout == "lanes"

    @property
    def calls_lapack(self) -> bool:
        graphs = [*(self.shared or ()), *(graph for part in self.parts for graph in part.graphs)]
        graphs += [part.watch for part in self.parts if part.watch]
        return not self.in_lanes and any(graph.has(LAPACK) for graph in graphs)

    @property
    def scores_with_seed(self) -> bool:
        return self.scores_as_arrays or any(part.graphs.score.uses("seed") for part in self.parts)

    @property
    def scores_as_arrays(self) -> bool:
        """A mean over many draws is a loop, which lanes lack. The steps may still be lanes."""
        return self.shared is not None and self.shared.score.uses("seed")

    @property
    def watched(self) -> dict[str, Any]:
        """The form of each watched value. A part that gives None for an array has a scalar."""
        found: dict[str, Any] = {}
        for part in self.parts:
            likes = part.watch.likes(part.watch.outputs["watched"]) if part.watch else ()
            for name, like in zip(part.watched, likes, strict=True):
                found[name] = max(found.get(name, like), like, key=lambda x: x.ndim)
        return found

    def run_like(self) -> RunState:
        count = jax.ShapeDtypeStruct((len(self.parts), *self.block.axes), np.int32)
        status = jax.tree.map(lambda _: count, first_status(self.rules))
        states = [part.state_like(self.block) for part in self.parts]
        return RunState(states, jax.ShapeDtypeStruct((), np.int32), status)

    def records_like(self, *segments: int) -> "Records":
        axes = len(self.parts), *self.block.axes, *segments
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(axes + x.shape, x.dtype), self.record_like
        )

    @property
    def record_like(self) -> "Records":
        """For one run at one record point."""
        graph, count = self.parts[0].graphs.score, jax.ShapeDtypeStruct((), np.int32)
        names = graph.outputs["scores"], graph.outputs["params"] * self.keeps_path
        scores, params = map(graph.likes, names)
        counts = [count] * self.rules.counts_evaluations
        return Records(scores, params, counts, list(self.watched.values()))

    def map(self, by_run: Any, same: Any, states: list[list[Any]]) -> list[list[Any]]:
        return [part.map(by_run, same, x) for part, x in zip(self.parts, states, strict=True)]

    def as_arrays(self) -> "Program":
        """The same runs under vmap, and in one tile."""
        return self._replace(layout="vmap", tile=self.block, kernel=(), length=0, unroll=1)

    def for_one_run(self, part: int) -> "Program":
        return self._replace(parts=(self.parts[part],), block=Shape(1, 1)).as_arrays()


class Constants(NamedTuple):
    """The arrays that the graphs closed over, and the target."""

    shared: Roles[list[Array]] | None
    parts: list[Roles[list[Array]]]
    target: Array
    watch: list[list[Array]]  # for each part

    def without_init(self) -> "Constants":
        """Those of `init` may be large, and it never runs as lanes."""
        shared = self.shared and self.shared._replace(init=[])
        return self._replace(shared=shared, parts=[own._replace(init=[]) for own in self.parts])


class Rows(NamedTuple):
    """One part's swept values, each with the axes (row, ...)."""

    arguments: list[Array]
    hypers: list[Array]


class Slice(NamedTuple):
    """A slice of time, as segments. Unused segments stop where the last used one did."""

    first: Array
    stops: Array
    recorded: Array  # whether each segment ends on a record point


class Draws(NamedTuple):
    """What a block's seeds draw in a slice of time. A list is empty if it is unused."""

    key: list[Array]  # (step, seed, 2)
    batch: list[Array]  # (step, seed, example): rows, or with further axes what was read from disk
    noise: list[Array]  # (step, seed, number), in the order of `noise_order`
    drawn: list[Array]  # (step, seed, ...): what the loss draws from its key


class Records(NamedTuple):
    """What was recorded, with the axes (part, row, seed, segment, ...)."""

    scores: list[Array]
    params: list[Array]  # empty unless paths are kept
    evaluations: list[Array]  # so far; empty unless they are counted
    watched: list[Array]


class Advanced(NamedTuple):
    """A block at the end of a slice of time."""

    run: RunState
    records: Records
    # Whether any live run's state or loss is so large that it may have overflowed. An accelerator
    # tells, which spares copying every state to the host.
    may_overflow: Array = None
    used: Any = None  # see `compat.as_one_function`


def shared_graphs(group: Group) -> Roles[Graph] | None:
    shared = group.problems.shared
    return None if shared is None else Roles(*(traced.graph for traced in shared))


def of_part(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def noise_order(numbers: int, seeds: int) -> tuple[int, int, int]:
    """How the axes (step, seed, number) are stored: with a long one last, to vectorise."""
    if numbers > 64:
        return 0, 1, 2
    return (2, 0, 1) if seeds >= 16 else (2, 1, 0)


def draws_like(needs: Needs, length: int, seeds: int) -> Draws:
    def likes(width: int, dtype: Any, order: tuple[int, ...] = (0, 1, 2)) -> list[Array]:
        shape = tuple((length, seeds, width)[axis] for axis in order)
        return [jax.ShapeDtypeStruct(shape, dtype)] if width else []

    noise = likes(needs.noise, np.float32, noise_order(needs.noise, seeds))
    batch = [jax.ShapeDtypeStruct((length, seeds, *x.shape), x.dtype) for x in needs.read]
    made = needs.from_key
    drawn = made.likes(made.outputs["drawn"], length, seeds) if made else []
    key = likes(2 * needs.key, np.uint32)
    return Draws(key, batch or likes(needs.batch_size, np.int32), noise, drawn)
