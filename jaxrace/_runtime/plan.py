"""What a plan is made of, and what planning has in common on every platform.

A plan says which runs share a program, in what tiles, and which jobs the workers get. It follows
from shapes and settings alone, so the same call gives the same bits. A planner's constants size
things, and never change a result beyond rounding.
"""

import abc
import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxrace._algorithm import Rules
from jaxrace._compiler import lanes
from jaxrace._compiler.graph import Graph
from jaxrace._compiler.groups import Group
from jaxrace._compiler.hazards import Hazard
from jaxrace._compiler.program import Layout, Part, Program, Shape, draws_like, shared_graphs
from jaxrace._compiler.rewrite import LAPACK
from jaxrace._compiler.runs_last import width
from jaxrace._compiler.tile import STEP_OUTPUTS, WATCHED_OUTPUTS, in_common
from jaxrace._forms import size_in_bytes
from jaxrace._runtime import cost
from jaxrace._runtime.machine import Machine
from jaxrace._runtime.outputs import STATUS_BYTES
from jaxrace._runtime.timeline import Timeline

_ALWAYS_LANES_OPERATIONS = 400


class Steering(NamedTuple):
    """Choices that tests and benchmarks may override, with `steered`."""

    path: Layout | None = None  # this one wherever it can be
    tile: Shape | None = None  # on a CPU, outside lanes
    light_seconds: float = 0.02  # a race shorter than this is all compiling
    call_seconds: float = 0.1  # a call cannot be interrupted, so it stays short
    store_seconds: float = 2.0  # between a checkpoint's writes
    meeting_seconds: float = 60.0  # between the times that busy hosts answer idle ones
    platform: str | None = None  # plan as if for this one
    has_kernel: bool | None = None


steering = contextvars.ContextVar("steering", default=Steering())  # noqa: B039


@contextlib.contextmanager
def steered(**choices: Any) -> Iterator[None]:
    token = steering.set(steering.get()._replace(**choices))
    try:
        yield
    finally:
        steering.reset(token)


class Request(NamedTuple):
    record: np.ndarray
    first_step: int  # 0, or where an earlier race ended
    seeds: int
    keeps_path: bool
    starts_at_random: bool = False  # whether that earlier race drew anything
    # What the earlier races of a study planned together. Its races should share their programs.
    study: list[list[Group]] | None = None

    @property
    def is_in_study(self) -> bool:
        return self.study is not None

    @property
    def steps(self) -> int:
        return int(self.record[-1]) - self.first_step


@dataclass(frozen=True, eq=False)
class Bundle:
    """Groups that share a program, each as one of its parts."""

    groups: tuple[Group, ...]
    program: Program
    reasons: tuple[str, ...]  # why each takes no faster path; empty if there is none

    @functools.cached_property
    def singles(self) -> list["Bundle"]:
        """For each group, a bundle that takes one run at a time."""
        return [Bundle((x,), self.program.for_one_run(i), ("",)) for i, x in enumerate(self.groups)]


class Job(NamedTuple):
    """Blocks with the same seeds, which a worker takes through time together to share draws."""

    timeline: Timeline
    first_seed: int
    blocks: tuple[tuple[Bundle, int], ...]  # each with its first row
    stands_for_all_seeds: bool  # nothing is random, so one seed is run for all
    is_light: bool
    seconds: float  # a rough estimate
    working_bytes: int  # likewise, for its largest block

    def one_run_at_a_time(self, seeds: int) -> Iterator["Job"]:
        """A job for each of this one's runs, in a race with that many seeds."""
        for bundle, first in self.blocks:
            rows, across, _ = bundle.program.block
            for single, group in zip(bundle.singles, bundle.groups, strict=True):
                for row in range(first, min(first + rows, group.rows)):
                    for seed in range(self.first_seed, min(self.first_seed + across, seeds)):
                        yield self._replace(first_seed=seed, blocks=((single, row),))


class Estimate(NamedTuple):
    """A group's path, and what one step of it costs there."""

    group: Group
    path: Layout | Literal["kernel"]
    reason: str  # why the path is no faster one
    working_bytes: int  # for one run: the state as it goes in and comes out, and scratch
    run_seconds: float  # for one run
    tile_seconds: float  # for a tile, however small
    step: cost.Cost  # with its share of the scoring
    cached_bytes: int  # for one run: what a step goes through

    @property
    def is_alone(self) -> bool:
        return Hazard.UNBATCHABLE in self.group.hazards


Members = Sequence[Estimate]  # of one bundle


class Planner(abc.ABC):
    """Plans some groups on the same problems, for workers with so many bytes each."""

    def __init__(
        self, groups: Sequence[Group], request: Request, machine: Machine, memory: int
    ) -> None:
        # A callback may draw numbers of its own.
        draws = any(group.draws_anything or Hazard.CALLBACK in group.hazards for group in groups)
        self._is_random = draws or request.starts_at_random
        self.request = request if self._is_random else request._replace(seeds=1)
        self.groups, self.machine, self.memory = groups, machine, memory

    def jobs(self) -> list[Job]:
        families: dict[tuple[str, bool, str, int], list[Estimate]] = {}
        draws = list(dict.fromkeys(group.needs.from_key for group in self.groups))
        for each in self.estimates():
            forms, drawn = _own_forms(each.group), draws.index(each.group.needs.from_key)
            families.setdefault((each.path, each.is_alone, forms, drawn), []).append(each)
        return [job for _, family in sorted(families.items()) for job in self.family_jobs(family)]

    @abc.abstractmethod
    def family_jobs(self, family: Members) -> list[Job]:
        """The jobs of groups that all take the same path, and so could share a program."""

    @abc.abstractmethod
    def seconds(self, path: str, step: cost.Cost) -> tuple[float, float]:
        """What a step of this cost takes on a path: for each run, and for each tile."""

    def estimates(self) -> list[Estimate]:
        return list(map(self._estimate, self.groups))

    def lanes_obstacle(self, group: Group) -> str:
        """Why this platform keeps a group out of the lanes that it would fit, if it does."""
        return ""

    def on_path(self, group: Group, path: Any, reason: str = "") -> Estimate:
        request = self.request
        steps, scores = ([cost.of(x) for x in group.graphs_for(role)] for role in ("step", "score"))
        scores += map(cost.of, group.graphs_for("watch"))
        share_scored = np.count_nonzero(request.record >= request.first_step) / request.steps
        # Only its work counts in scoring, since that is rare and its operations are large.
        scores = [x._replace(operations=0, matrices=0) for x in scores]
        step = cost.total([*((x, 1) for x in steps), *((x, share_scored) for x in scores)])
        working = 2 * group.state_bytes + step.scratch
        cached = group.state_bytes + max(each.scratch for each in steps)
        return Estimate(group, path, reason, working, *self.seconds(path, step), step, cached)

    def race_seconds(self, each: Estimate) -> float:
        """For all of a group's runs, in one tile."""
        runs = each.group.rows * self.request.seeds
        return self.request.steps * (each.run_seconds * runs + each.tile_seconds)

    def most_runs(self, members: Members) -> int:
        """That fit the memory at once."""
        return max(1, self.memory // max(1, sum(each.working_bytes for each in members)))

    def record_bytes(self, family: Members) -> int:
        """For one run at one record point."""
        score = family[0].group.graphs.score
        kept = score.outputs["scores"] + score.outputs["params"] * self.request.keeps_path
        watched = (x.group.watching.likes.values() for x in family if x.group.watching)
        return size_in_bytes(score.likes(kept)) + max(map(size_in_bytes, watched), default=0)

    def run_bytes(self, members: Members, segments: int) -> int:
        """For one run of each. Records are made, rearranged, and kept until they are copied."""
        recorded = self.record_bytes(members) * segments + STATUS_BYTES
        return sum(each.working_bytes + 3 * recorded for each in members)

    def program(self, family: Members, members: Members, block: Shape, **rest: Any) -> Program:
        groups = [each.group for each in members]
        return Program(
            shared=shared_graphs(groups[0]),
            parts=tuple(map(_part, groups)),
            rules=_rules(groups),
            needs=_needs(family),
            block=block,
            layout="lanes" if members[0].path == "kernel" else members[0].path,
            keeps_path=self.request.keeps_path,
            **rest,
        )

    def calls(self, members: Members, program: Program, time: Timeline, light: bool) -> list[Job]:
        """A job for each block that takes the first seeds."""
        groups, reasons = zip(*((each.group, each.reason) for each in members), strict=True)
        bundle, block, tile = Bundle(groups, program, reasons), program.block, program.tile
        seconds = step_seconds(members, tile, block.runs) * self.request.steps
        spare = width(*tile.axes) - tile.runs if program.layout == "runs last" else 0
        working = (block.runs + spare) * self.run_bytes(members, time.segments)
        working += 2 * drawn_bytes(members, block.seeds) * time.length  # and a rearranged copy
        return [
            Job(time, 0, ((bundle, row),), not self._is_random, light, seconds, working)
            for row in range(0, rows_of(members), block.rows)
        ]

    def on_all_seeds(self, jobs: Sequence[Job]) -> list[Job]:
        first_seeds = range(0, self.request.seeds, jobs[0].blocks[0][0].program.block.seeds)
        return [job._replace(first_seed=first) for first in first_seeds for job in jobs]

    def _estimate(self, group: Group) -> Estimate:
        is_off = steering.get().path not in (None, "lanes")
        size = "lanes are switched off" if is_off else _size_as_lanes(group)
        if isinstance(size, str):
            return self.on_path(group, "vmap", size)
        if obstacle := self.lanes_obstacle(group):
            return self.on_path(group, "vmap", obstacle)
        # Lanes take a millisecond an operation to compile, and gain less the larger the step.
        plain = self.on_path(group, "vmap", "the race is too short to repay compiling lanes")
        repays = size <= _ALWAYS_LANES_OPERATIONS or self.race_seconds(plain) > (size / 2000) ** 3
        return self.on_path(group, "lanes") if repays or steering.get().path == "lanes" else plain


def rows_of(members: Members) -> int:
    return max(each.group.rows for each in members)


def step_seconds(members: Members, tile: Shape, runs: int) -> float:
    return sum(x.run_seconds * runs + x.tile_seconds * runs / tile.runs for x in members)


def drawn_bytes(family: Members, seeds: int) -> int:
    """For one step."""
    return size_in_bytes(jax.tree.leaves(draws_like(_needs(family), 1, seeds)))


def pieces(total: int, size: int) -> int:
    return -(-total // size)


def _part(group: Group) -> Part:
    if group.watching is None:
        return Part(group.graphs, group.same)
    return Part(group.graphs, group.same, group.watching.traced.graph, group.watching.names)


def _needs(family: Members) -> Any:
    return max((each.group.needs for each in family), key=lambda needs: needs.key)


def _own_forms(group: Group) -> str:
    """What a program stacks across its parts, where no common problem fixes its form."""
    score = group.graphs.score
    names = score.outputs["scores"] + score.outputs["params"]
    return "" if group.problems.shared else str([score.types[name] for name in names])


def _size_as_lanes(group: Group) -> int | str:
    """The operations of the group's step and score as lanes, or why they cannot be lanes."""
    shared, (_, step, score) = group.problems.shared, group.graphs
    graphs = [shared.step.graph.only("results", effects=True)] if shared else []
    if shared and shared.score.graph.uses("seed"):  # See `Program.scores_as_arrays`.
        if group.hazards or shared.score.graph.has({"fft", *LAPACK}):
            return "its scores need a loop, a callback or a factorisation"
    elif shared:
        graphs.append(shared.score.graph.only("scores", effects=True))
    graphs += [step.only(*WATCHED_OUTPUTS if group.watching else STEP_OUTPUTS, effects=True)]
    graphs += [score.only(*score.outputs, effects=True)]
    graphs += [graph.only("watched", effects=True) for graph in group.graphs_for("watch")]
    size = 0
    for graph in graphs:
        if not isinstance(scalar := lanes.to_lanes(graph, in_common(graph, group.same)), Graph):
            return scalar
        size += len(scalar.ops)
    return size if size <= lanes.MOST_OPERATIONS else lanes.TOO_LARGE


def _rules(groups: Sequence[Group]) -> Rules:
    """Those that serve all the groups of one program."""
    rules, aims_every_step = groups[0].rules, groups[0].aims_every_step
    # NaN parameters may have a loss of 0, and must neither reach a target nor a user's loop.
    is_careful = any(x.training_hazards for x in groups) or aims_every_step
    return rules._replace(
        aimed=groups[0].aimed,
        aims_every_step=aims_every_step,
        counts_evaluations=any(group.rules.counts_evaluations for group in groups),
        checks_every_step=is_careful,
    )
