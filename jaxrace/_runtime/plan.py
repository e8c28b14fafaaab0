"""The planner: which runs share a program, in what tiles, and which jobs the workers get.

A plan follows from shapes and settings alone, so the same call gives the same bits. Its constants
were fitted to the benchmarks on a CPU with AVX-512. They size things, and never change a result.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxrace._algorithm import Rules
from jaxrace._compiler import kernel, lanes
from jaxrace._compiler.compat import Style
from jaxrace._compiler.groups import Group, Roles
from jaxrace._compiler.hazards import Hazard
from jaxrace._compiler.program import Part, Program, Shape, draws_like
from jaxrace._compiler.tile import STEP_OUTPUTS, in_common
from jaxrace._forms import size_in_bytes
from jaxrace._runtime import cost
from jaxrace._runtime.machine import Machine
from jaxrace._runtime.timeline import Timeline, cut

_MOST_PARTS = 8
_SHORTEST_CALL_SECONDS = 0.01  # long enough to hide Python's share of a call
_SHARE_FOR_DRAWS = 0.02
_COMPILE_SECONDS = 0.4  # of padding, that a second program would cost too
_LIGHT_CALLS = 64
_MOST_BLOCKS = 16  # in a job, so that its progress can be stored every few seconds
_BUFFER_BYTES = 8 << 20  # for the draws, and for the records, of one call
_JOB_BYTES = 64 << 20
_L1_BYTES, _L2_BYTES = 24 << 10, 512 << 10  # half of each cache
_VECTOR = 16  # floats in a register
_ALWAYS_LANES_OPERATIONS = 400
# From this release XLA makes one function of a small loop by itself, and compiles it sooner.
_JOINS_SMALL_LOOPS = jax.__version_info__ >= (0, 12)
_UNROLL, _UNROLL_FROM_STEPS = 16, 5000  # on accelerators, where each step is a kernel launch


class Steering(NamedTuple):
    """Choices that tests and benchmarks may override, with `steered`."""

    path: Literal["lanes", "vmap"] | None = None  # lanes wherever they can be, or never
    light_seconds: float = 0.02  # a race shorter than this is all compiling
    call_seconds: float = 0.1  # a call cannot be interrupted, so it stays short
    store_seconds: float = 2.0  # between a checkpoint's writes
    platform: str | None = None  # plan as if for this one
    has_kernel: bool | None = None
    planned: Callable[[Any], object] | None = None  # shown each Execution before it runs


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
    has_target: bool
    keeps_path: bool
    starts_at_random: bool = False  # whether that earlier race drew anything

    @property
    def steps(self) -> int:
        return int(self.record[-1]) - self.first_step


@dataclass(frozen=True, eq=False)
class Bundle:
    """Groups that share a program, each as one of its parts."""

    groups: tuple[Group, ...]
    program: Program

    @functools.cached_property
    def singles(self) -> list["Bundle"]:
        """For each group, a bundle that takes one run at a time."""
        return [Bundle((x,), self.program.for_one_run(i)) for i, x in enumerate(self.groups)]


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
            rows, width, _ = bundle.program.block
            for single, group in zip(bundle.singles, bundle.groups, strict=True):
                for row in range(first, min(first + rows, group.rows)):
                    for seed in range(self.first_seed, min(self.first_seed + width, seeds)):
                        yield self._replace(first_seed=seed, blocks=((single, row),))


class _Estimate(NamedTuple):
    """A group's path, and what one step of it costs."""

    group: Group
    in_lanes: bool
    working_bytes: int  # for one run: the state as it goes in and comes out, and scratch
    run_seconds: float  # for one run
    tile_seconds: float  # for a tile, however small


def plan(groups: Sequence[Group], request: Request, machine: Machine, memory: int) -> list[Job]:
    """The jobs for some groups on the same problems, for workers with so many bytes each."""
    # A callback may draw numbers of its own.
    draws = any(group.draws_anything or Hazard.CALLBACK in group.hazards for group in groups)
    is_random = draws or request.starts_at_random
    request = request if is_random else request._replace(seeds=1)
    families: dict[tuple[bool, bool, str], list[_Estimate]] = {}
    for each in (_estimate(group, request) for group in groups):
        families.setdefault(
            (not each.in_lanes, _is_alone(each), _own_forms(each.group)), []
        ).append(each)
    return [
        job
        for _, family in sorted(families.items())
        for job in _Planner(family, request, machine, memory).jobs(not is_random)
    ]


def _own_forms(group: Group) -> str:
    """What a program stacks across its parts, where no common problem fixes its form."""
    score = group.graphs.score
    names = score.outputs["scores"] + score.outputs["params"]
    return "" if group.problems.shared else str([score.types[name] for name in names])


def _is_alone(estimate: _Estimate) -> bool:
    return Hazard.UNBATCHABLE in estimate.group.hazards


def _estimate(group: Group, request: Request) -> _Estimate:
    steps, scores = ([cost.of(x) for x in group.graphs_for(role)] for role in ("step", "score"))
    share_scored = np.count_nonzero(request.record >= request.first_step) / request.steps
    work = sum(x.work for x in steps) + sum(x.work for x in scores) * share_scored
    working = 2 * group.state_bytes + max(each.scratch for each in steps + scores)
    plain = _Estimate(group, False, working, work * 3e-11, sum(x.operations for x in steps) * 4e-8)
    path = steering.get().path
    if path == "vmap" or (size := _size_as_lanes(group)) is None:
        return plain
    # Lanes take a millisecond an operation to compile, and gain less the larger the step.
    seconds = request.steps * (plain.run_seconds * group.rows * request.seeds + plain.tile_seconds)
    if path == "lanes" or size <= _ALWAYS_LANES_OPERATIONS or seconds > (size / 2000) ** 3:
        return _Estimate(group, True, working, work * 1e-11, work * 2e-10)
    return plain


def _size_as_lanes(group: Group) -> int | None:
    """The operations of the group's step and score as lanes; None if they cannot be lanes."""
    shared, (_, step, score) = group.problems.shared, group.graphs
    pairs = [(shared.step, "results"), (shared.score, "scores")] if shared else []
    graphs = [traced.graph.only(output, effects=True) for traced, output in pairs]
    graphs += [step.only(*STEP_OUTPUTS, effects=True), score.only(*score.outputs, effects=True)]
    size = 0
    for graph in graphs:
        if (scalar := lanes.to_lanes(graph, in_common(graph, group.same))) is None:
            return None
        size += len(scalar.ops)
    return size if size <= lanes.MOST_OPERATIONS else None


Members = Sequence[_Estimate]  # of one bundle


def _rows(members: Members) -> int:
    return max(each.group.rows for each in members)


def _step_seconds(members: Members, tile: Shape, runs: int) -> float:
    return sum(x.run_seconds * runs + x.tile_seconds * runs / tile.runs for x in members)


def _count(total: int, size: int) -> int:
    return -(-total // size)


class _Planner:
    """Plans groups that all take the same path."""

    def __init__(self, family: Members, request: Request, machine: Machine, memory: int) -> None:
        self._family, self._request, self._machine, self._memory = family, request, machine, memory
        self._in_lanes, self._on_cpu = family[0].in_lanes, machine.platform == "cpu"
        self._has_hazards = any(each.group.hazards for each in family)
        self._needs = max((each.group.needs for each in family), key=lambda needs: needs.key)
        score = family[0].group.graphs.score
        kept = score.outputs["scores"] + score.outputs["params"] * request.keeps_path
        self._record_bytes = size_in_bytes(score.likes(kept))
        self._output_bytes = self._record_bytes * len(request.record)
        # Each worker gets seeds of its own where there are enough, so none repeats a draw.
        self._most_seeds = _count(request.seeds, machine.workers)

    def jobs(self, stands_for_all_seeds: bool) -> list[Job]:
        light = self._light_tiles()
        tiles = light or [(members, self._tile(members)) for members in self._bundles()]
        blocks = self._blocks(tiles, may_grow=self._in_lanes and self._on_cpu and not light)
        time = self._timeline(tiles, blocks, coarse=bool(light))

        calls, most_held = [], 0
        for (members, tile), block in zip(tiles, blocks, strict=True):
            bundle = self._bundle(members, tile, block, time, bool(light))
            held = sum(each.group.state_bytes + self._output_bytes for each in members)
            most_held = max(most_held, block.runs * held)
            seconds = _step_seconds(members, tile, block.runs) * self._request.steps
            working = block.runs * sum(each.working_bytes for each in members)
            calls += [
                Job(time, 0, ((bundle, row),), stands_for_all_seeds, bool(light), seconds, working)
                for row in range(0, _rows(members), block.rows)
            ]
        count = self._jobs_per_seed(calls, blocks[0].seeds, most_held)
        jobs = [
            share[0]._replace(
                blocks=tuple(call.blocks[0] for call in share),
                seconds=sum(call.seconds for call in share),
                working_bytes=max(call.working_bytes for call in share),
            )
            for share in (calls[i::count] for i in range(count))
        ]
        first_seeds = range(0, self._request.seeds, blocks[0].seeds)
        return [job._replace(first_seed=first) for first in first_seeds for job in jobs]

    def _light_tiles(self) -> list[tuple[Members, Shape]] | None:
        """For a race that compiling dominates: one program, whose shape ignores the counts."""
        if self._has_hazards:  # The cost of a loop or a callback is unknown, and so is padding's.
            return None
        family, seeds = self._family, self._request.seeds
        rows = 1 if _rows(family) == 1 else 32
        tile = Shape(rows, 1 if seeds == 1 else 64 if rows == 1 else 8, rows_last=rows > 1)
        bundles = [family[i : i + _MOST_PARTS] for i in range(0, len(family), _MOST_PARTS)]
        calls = [_count(_rows(x), tile.rows) * _count(seeds, tile.seeds) for x in bundles]
        step = sum(
            n * _step_seconds(x, tile, tile.runs) for n, x in zip(calls, bundles, strict=True)
        )
        fits = tile.runs * _MOST_PARTS * max(each.working_bytes for each in family) <= self._memory
        is_short = step * self._request.steps <= steering.get().light_seconds
        return (
            [(x, tile) for x in bundles]
            if fits and is_short and sum(calls) <= _LIGHT_CALLS
            else None
        )

    def _bundles(self) -> list[Members]:
        """Groups of like size share a program where that spares compiling a model again."""
        first, room = self._family[0], min(_JOB_BYTES, self._memory)
        shares_nothing = first.group.problems.shared is None
        if _is_alone(first) or (self._on_cpu and (self._in_lanes or shares_nothing)):
            return [[each] for each in self._family]
        bundles: list[list[_Estimate]] = []
        for each in sorted(self._family, key=lambda each: -each.group.rows):
            last = bundles[-1] if bundles else []
            fits = sum(other.working_bytes for other in [*last, each]) <= room
            padding = last[0].group.rows - each.group.rows if last else 0
            wasted = padding * self._request.seeds * self._request.steps * each.run_seconds
            is_worthwhile = padding <= each.group.rows / 4 or wasted <= _COMPILE_SECONDS
            if last and fits and len(last) < _MOST_PARTS and is_worthwhile:
                last.append(each)
            else:
                bundles.append([each])
        # In the entries' order, so that other counts give the same program.
        order = {each.group: index for index, each in enumerate(self._family)}
        return [sorted(members, key=lambda each: order[each.group]) for members in bundles]

    def _tile(self, members: Members) -> Shape:
        rows, seeds = _rows(members), self._most_seeds
        state = max(1, sum(each.group.state_bytes for each in members))
        if _is_alone(members[0]):
            return Shape(1, 1)
        if not self._on_cpu:
            runs = 1 << 20
        elif self._in_lanes:
            runs = int(np.clip(_L1_BYTES // state, 4 * _VECTOR, 512))
        else:
            runs = min(_L2_BYTES // state, 1024)
        runs = max(1, min(runs, self._memory // max(1, sum(x.working_bytes for x in members))))
        if self._machine.has_kernel and self._in_lanes and runs >= kernel.WARPGROUP:
            across = max(kernel.WARPGROUP, _power_of_two(max(rows, seeds), runs, kernel.WARPGROUP))
            down = _power_of_two(min(rows, seeds), runs // across)
            return Shape(across, down, rows_last=True) if rows >= seeds else Shape(down, across)
        if self._in_lanes and rows < min(seeds, _VECTOR):
            across = _power_of_two(seeds, runs, least=_VECTOR)
            return Shape(_power_of_two(rows, runs // across), across)
        most_rows = runs
        if self._on_cpu and not self._in_lanes:  # Workers that lack seeds share the rows.
            sharers = _count(self._machine.workers, self._request.seeds)
            most_rows = min(runs, 1 << (_count(rows, sharers) - 1).bit_length())
        across = _power_of_two(rows, most_rows, least=_VECTOR if self._in_lanes else 1)
        return Shape(across, _power_of_two(seeds, runs // across), rows_last=self._in_lanes)

    def _blocks(self, tiles: Sequence[tuple[Members, Shape]], may_grow: bool) -> list[Shape]:
        """Each bundle's runs for one call: whole tiles, with the same seeds for all bundles."""
        seeds = max(tile.seeds for _, tile in tiles)
        if not may_grow:
            return [Shape(tile.rows, seeds) for _, tile in tiles]

        def is_short(members: Members, tile: Shape, runs: int) -> bool:
            needed = runs * (members[0].working_bytes + self._output_bytes)
            seconds = _step_seconds(members, tile, runs) * self._request.steps
            return (
                2 * needed <= min(self._memory, _BUFFER_BYTES) and seconds < _SHORTEST_CALL_SECONDS
            )

        rows = []
        for members, tile in tiles:
            rows.append(tile.rows)
            while rows[-1] < _rows(members) and is_short(members, tile, rows[-1] * seeds):
                rows[-1] *= 2
        while 2 * seeds <= self._most_seeds // 2 and all(
            is_short(*pair, count * seeds) for pair, count in zip(tiles, rows, strict=True)
        ):
            seeds *= 2
        return [Shape(count, seeds) for count in rows]

    def _timeline(
        self, tiles: Sequence[tuple[Members, Shape]], blocks: Sequence[Shape], coarse: bool
    ) -> Timeline:
        buffer = min(_BUFFER_BYTES, self._memory // 8) if self._on_cpu else self._memory // 16
        sized = [(*pair, block.runs) for pair, block in zip(tiles, blocks, strict=True)]
        seconds = max(_step_seconds(*each) for each in sized)
        if not self._on_cpu:  # Arithmetic is far cheaper there, and launching kernels dearer.
            launches = max(sum(each.tile_seconds for each in members) for members, _ in tiles)
            seconds = seconds / 1000 + 1e-6 if self._in_lanes else seconds / 100 + 25 * launches
        drawn = size_in_bytes(jax.tree.leaves(draws_like(self._needs, 1, blocks[0].seeds)))
        recorded = self._record_bytes * max(len(members) * runs for members, _, runs in sized)
        most_steps = min(steering.get().call_seconds / max(seconds, 1e-9), buffer // max(drawn, 8))
        return cut(
            self._request.record,
            self._request.first_step,
            most_steps=int(most_steps),
            most_records=max(2, buffer // recorded),
            coarse=coarse,
            aligned=not self._on_cpu and not self._has_hazards,
        )

    def _jobs_per_seed(self, calls: Sequence[Job], seeds: int, most_held: int) -> int:
        room, workers = min(_JOB_BYTES, self._memory // 4), self._machine.workers
        for_memory = _count(len(calls), min(_MOST_BLOCKS, max(1, room // most_held)))
        if calls[0].is_light:
            return for_memory
        seed_blocks = _count(self._request.seeds, seeds)
        evenly_shared = seed_blocks % workers == 0 and seed_blocks < 4 * workers
        for_balance = 1 if evenly_shared else _count(8 * workers, seed_blocks)
        # Small jobs finish early, for Ctrl-C and checkpoints, but each job draws for itself.
        drawing = (self._needs.noise * 4e-9 + self._needs.batch_size * 2.5e-8) * seeds
        worthwhile = max(
            drawing * self._request.steps / _SHARE_FOR_DRAWS, steering.get().call_seconds
        )
        affordable = int(sum(call.seconds for call in calls) / worthwhile)
        return min(len(calls), max(for_memory, for_balance, affordable))

    def _style(self, members: Members, block: Shape, is_light: bool) -> Style:
        if self._in_lanes:
            is_brief = is_light and block.runs == 1 and self._request.steps <= 10_000
            return "hasty" if is_brief else "one core"
        calls = _count(_rows(members), block.rows) * _count(self._request.seeds, block.seeds)
        is_large = members[0].run_seconds > 5e-5
        return "all cores" if is_large and calls < self._machine.workers else "one core"

    def _bundle(
        self, members: Members, tile: Shape, block: Shape, time: Timeline, is_light: bool
    ) -> Bundle:
        groups, request = tuple(each.group for each in members), self._request
        shared = groups[0].problems.shared
        unrolls = self._in_lanes and not self._on_cpu and request.steps >= _UNROLL_FROM_STEPS
        program = Program(
            shared=None if shared is None else Roles(*(traced.graph for traced in shared)),
            parts=tuple(Part(group.graphs, group.same) for group in groups),
            rules=_rules(groups, request.has_target),
            needs=self._needs,
            block=block,
            tile=tile,
            in_lanes=self._in_lanes,
            keeps_path=request.keeps_path,
            stacked=() if self._in_lanes else _stacked(groups),
            one_function=self._in_lanes and self._on_cpu and not (is_light and _JOINS_SMALL_LOOPS),
            style=self._style(members, block, is_light),
            unroll=_UNROLL if unrolls else 1,
            stride=time.stride,
        )
        if self._machine.has_kernel and self._in_lanes and not is_light:
            program = program._replace(kernel=kernel.graphs(program))
        return Bundle(groups, program)


def _stacked(groups: Sequence[Group]) -> tuple[tuple[int, ...], ...]:
    """Each group's leaves that the common gradient takes, if it takes only such."""
    found = []
    for group in groups:
        step = group.graphs.step
        leaves = {name: i for i, name in enumerate(step.inputs["state"]) if not group.same[i]}
        found.append(tuple(leaves.get(name, -1) for name in step.outputs.get("operands", ())))
    return tuple(found) if len(found) > 1 and all(min(x, default=-1) >= 0 for x in found) else ()


def _rules(groups: Sequence[Group], has_target: bool) -> Rules:
    """Those that serve all the groups of one program."""
    rules = groups[0].rules
    # NaN parameters may have a loss of 0, and must neither reach a target nor a user's loop.
    is_careful = any(x.hazards for x in groups) or (has_target and rules.scored_every_step)
    return rules._replace(
        aimed=groups[0].ranking_score if has_target else None,
        counts_evaluations=any(group.rules.counts_evaluations for group in groups),
        checks_every_step=is_careful,
    )


def _power_of_two(count: int, most: int, least: int = 1) -> int:
    """The largest power of two up to `most` that covers `count` with little padding."""
    size = 1 << (max(most, 1).bit_length() - 1)
    while size > least and _count(count, size) * size > 1.15 * count:
        size //= 2
    return size if count > size // 2 else 1 << (count - 1).bit_length()
