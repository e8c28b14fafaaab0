"""The planner: which runs share a program, in what tiles, and which jobs the workers get.

A plan follows from shapes and settings alone, so the same call gives the same bits.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrace._engine import cost, fusing, timeline, watch
from jaxrace._engine.batching import Block
from jaxrace._engine.compat import Style
from jaxrace._engine.course import Course
from jaxrace._engine.draft import Draft, make_draft
from jaxrace._engine.draws import Needs
from jaxrace._engine.hazards import Hazard
from jaxrace._engine.jobs import Heat, Job, Machine, Request
from jaxrace._engine.program import Program, draws_like
from jaxrace._engine.runner import Runner
from jaxrace._engine.timeline import Timeline

_MOST_PARTS = 8
_CALL_SECONDS = 0.1  # a call cannot be interrupted, so it stays short
_SHORTEST_CALL_SECONDS = 0.01  # and long enough to hide Python's share
_SHARE_FOR_DRAWS = 0.02
_COMPILE_SECONDS = 0.4  # of padding, that a second program would cost too
_LIGHT_SECONDS = 0.02
_LIGHT_CALLS = 64
_MOST_BLOCKS = 16  # in a job, so that its progress can be stored every few seconds
_BUFFER_BYTES = 8 << 20  # for the draws, and for the records, of one call
_JOB_BYTES = 64 << 20
_L1_BYTES = 24 << 10
_L2_BYTES = 512 << 10
_VECTOR = 16
_FUSES_SMALL_LOOPS = jax.__version_info__ >= (0, 12)  # unasked, and sooner than when asked
_UNROLL, _UNROLL_FROM_STEPS = 16, 5000  # on accelerators, where each step is a kernel launch


def plan(
    course: Course, runners: Sequence[Runner], request: Request, machine: Machine
) -> list[Job]:
    # Python may draw numbers of its own.
    is_random = draws_anything(course, runners) or calls_python(course, runners)
    if not is_random:
        request = request._replace(seeds=1)
    drafts = [make_draft(course, runner, request) for runner in runners]
    families: dict[tuple[bool, bool], list[Draft]] = {}
    for draft in drafts:
        families.setdefault((not draft.in_lanes, draft.is_alone), []).append(draft)
    return [
        job
        for _, family in sorted(families.items())
        for job in _Planner(course, family, request, machine).jobs(not is_random)
    ]


def calls_python(course: Course, runners: Iterable[Runner]) -> bool:
    return any(Hazard.CALLBACK in course.hazards | runner.hazards for runner in runners)


def draws_anything(course: Course, runners: Sequence[Runner]) -> bool:
    """Whether the seed is used."""
    draws_a_state = any(runner.draws_its_state for runner in runners)
    return course.needs != Needs() or course.draws_its_start or draws_a_state


class _Shape(NamedTuple):
    drafts: Sequence[Draft]
    tile: Block

    @property
    def rows(self) -> int:
        return max(draft.rows for draft in self.drafts)

    def step_seconds(self, runs: int) -> float:
        tiles = runs / (self.tile.rows * self.tile.seeds)
        return sum(d.run_seconds * runs + d.tile_seconds * tiles for d in self.drafts)


class _Call(NamedTuple):
    heat: Heat
    first_row: int
    held_bytes: int
    working_bytes: int
    seconds: float


class _Planner:
    """Plans runners that all take the same path on one course."""

    def __init__(
        self, course: Course, drafts: Sequence[Draft], request: Request, machine: Machine
    ) -> None:
        self._course, self._drafts, self._request, self._machine = course, drafts, request, machine
        self._in_lanes, self._on_cpu = drafts[0].in_lanes, machine.platform == "cpu"
        self._draw_bytes = cost.size_in_bytes(jax.tree.leaves(draws_like(course.needs, 1, 1)))
        kept = jax.tree.leaves((course.params, course.model)) if request.keeps_path else []
        self._record_bytes = cost.size_in_bytes([course.loss] * len(course.directions) + kept)
        self._output_bytes = self._record_bytes * len(request.record)
        # Each worker gets seeds of its own where there are enough, so none repeats a draw.
        self._most_seeds = -(-request.seeds // machine.workers)

    def jobs(self, stands_for_all_seeds: bool) -> list[Job]:
        light = self._light_shapes()
        shapes = light or [_Shape(drafts, self._tile(drafts)) for drafts in self._bundles()]
        blocks = self._blocks(shapes, may_grow=self._in_lanes and self._on_cpu and not light)
        time = self._timeline(shapes, blocks, coarse=bool(light))

        calls = []
        for shape, block in zip(shapes, blocks, strict=True):
            heat, runs = self._heat(shape, block, time, bool(light)), block.rows * block.seeds
            held = runs * sum(draft.state_bytes + self._output_bytes for draft in shape.drafts)
            seconds = shape.step_seconds(runs) * self._request.steps
            working = runs * sum(each.working_bytes for each in shape.drafts)
            first_rows = range(0, shape.rows, block.rows)
            calls += [_Call(heat, row, held, working, seconds) for row in first_rows]
        first_seeds = range(0, self._request.seeds, blocks[0].seeds)
        count = self._jobs_per_seed(calls, len(first_seeds), is_light=bool(light))
        jobs = [
            Job(
                timeline=time,
                first_seed=0,
                blocks=tuple((call.heat, call.first_row) for call in share),
                stands_for_all_seeds=stands_for_all_seeds,
                is_light=bool(light),
                seconds=sum(call.seconds for call in share),
                working_bytes=max(call.working_bytes for call in share),
            )
            for share in (calls[i::count] for i in range(count))
        ]
        return [job._replace(first_seed=first) for first in first_seeds for job in jobs]

    def _light_shapes(self) -> list[_Shape] | None:
        """For a race that compiling dominates: one program, whose shape ignores the counts."""
        if any(draft.hazards for draft in self._drafts):  # Their cost is unknown, so is padding's.
            return None
        seeds = self._request.seeds
        rows = 1 if all(draft.rows == 1 for draft in self._drafts) else 32
        tile = Block(rows, 1 if seeds == 1 else 64 if rows == 1 else 8, rows_last=rows > 1)
        shapes = [_Shape(drafts, tile) for drafts in _batched(self._drafts, _MOST_PARTS)]
        calls = [-(-shape.rows // tile.rows) * -(-seeds // tile.seeds) for shape in shapes]
        runs = tile.rows * tile.seeds
        seconds = sum(n * shape.step_seconds(runs) for n, shape in zip(calls, shapes, strict=True))
        fits = (
            runs * _MOST_PARTS * max(each.working_bytes for each in self._drafts)
            <= self._machine.memory
        )
        is_light = sum(calls) <= _LIGHT_CALLS and seconds * self._request.steps <= _LIGHT_SECONDS
        return shapes if fits and is_light else None

    def _bundles(self) -> list[Sequence[Draft]]:
        """Runners of like size share a program where that spares compiling a model again."""
        if (self._in_lanes and self._on_cpu) or self._drafts[0].is_alone:
            return [[draft] for draft in self._drafts]
        bundles: list[list[Draft]] = []
        for draft in sorted(self._drafts, key=lambda draft: -draft.rows):
            last = bundles[-1] if bundles else []
            fits = sum(each.working_bytes for each in [*last, draft]) <= min(
                _JOB_BYTES, self._machine.memory
            )
            padding = last[0].rows - draft.rows if last else 0
            wasted = padding * self._request.seeds * self._request.steps * draft.run_seconds
            is_worthwhile = padding <= draft.rows / 4 or wasted <= _COMPILE_SECONDS
            if last and fits and len(last) < _MOST_PARTS and is_worthwhile:
                last.append(draft)
            else:
                bundles.append([draft])
        # In the entries' order, so that other counts give the same program.
        order = {id(draft): index for index, draft in enumerate(self._drafts)}
        return [sorted(bundle, key=lambda draft: order[id(draft)]) for bundle in bundles]

    def _tile(self, drafts: Sequence[Draft]) -> Block:
        rows, state = max(draft.rows for draft in drafts), sum(d.state_bytes for d in drafts)
        if drafts[0].is_alone:
            return Block(1, 1)
        if not self._on_cpu:
            runs = 1 << 20
        elif self._in_lanes:
            runs = int(np.clip(_L1_BYTES // state, 4 * _VECTOR, 512))
        else:
            runs = min(_L2_BYTES // state, 1024)
        runs = max(1, min(runs, self._machine.memory // sum(each.working_bytes for each in drafts)))
        seeds = self._most_seeds
        if self._machine.fuses and self._in_lanes and runs >= fusing.WARPGROUP:
            across = max(fusing.WARPGROUP, _power_of_two(max(rows, seeds), runs, fusing.WARPGROUP))
            down = _power_of_two(min(rows, seeds), runs // across)
            return Block(across, down, rows_last=True) if rows >= seeds else Block(down, across)
        if self._in_lanes and rows < min(seeds, _VECTOR):
            across = _power_of_two(seeds, runs, least=_VECTOR)
            return Block(_power_of_two(rows, runs // across), across)
        most_rows = runs
        if self._on_cpu and not self._in_lanes:  # Workers that lack seeds share the rows.
            sharers = -(-self._machine.workers // self._request.seeds)
            most_rows = min(runs, 1 << (-(-rows // sharers) - 1).bit_length())
        across = _power_of_two(rows, most_rows, least=_VECTOR if self._in_lanes else 1)
        return Block(across, _power_of_two(seeds, runs // across), rows_last=self._in_lanes)

    def _blocks(self, shapes: Sequence[_Shape], may_grow: bool) -> list[Block]:
        """Each shape's runs for one call: whole tiles, with the same seeds for all shapes."""
        seeds = max(shape.tile.seeds for shape in shapes)
        if not may_grow:
            return [Block(shape.tile.rows, seeds) for shape in shapes]

        def is_short(shape: _Shape, runs: int) -> bool:
            needed = runs * (shape.drafts[0].working_bytes + self._output_bytes)
            fits = 2 * needed <= min(self._machine.memory, _BUFFER_BYTES)
            return fits and shape.step_seconds(runs) * self._request.steps < _SHORTEST_CALL_SECONDS

        rows = []
        for shape in shapes:
            rows.append(shape.tile.rows)
            while rows[-1] < shape.rows and is_short(shape, rows[-1] * seeds):
                rows[-1] *= 2
        while 2 * seeds <= self._most_seeds // 2 and all(
            is_short(shape, count * seeds) for shape, count in zip(shapes, rows, strict=True)
        ):
            seeds *= 2
        return [Block(count, seeds) for count in rows]

    def _timeline(
        self, shapes: Sequence[_Shape], blocks: Sequence[Block], coarse: bool
    ) -> Timeline:
        buffer = (
            min(_BUFFER_BYTES, self._machine.memory // 8)
            if self._on_cpu
            else self._machine.memory // 16
        )
        pairs = [(s, block.rows * block.seeds) for s, block in zip(shapes, blocks, strict=True)]
        seconds = max(shape.step_seconds(runs) for shape, runs in pairs)
        if not self._on_cpu:  # Arithmetic is far cheaper there, and launching kernels dearer.
            launches = max(sum(draft.tile_seconds for draft in shape.drafts) for shape in shapes)
            seconds = seconds / 1000 + 1e-6 if self._in_lanes else seconds / 100 + 25 * launches
        drawn = max(self._draw_bytes * blocks[0].seeds, 8)
        recorded = self._record_bytes * max(len(shape.drafts) * runs for shape, runs in pairs)
        most_steps = int(min(_CALL_SECONDS / max(seconds, 1e-9), buffer // drawn))
        return timeline.cut(
            self._request.record,
            most_steps,
            max(2, buffer // recorded),
            coarse,
            aligned=not self._on_cpu and not any(draft.hazards for draft in self._drafts),
        )

    def _jobs_per_seed(self, calls: Sequence[_Call], seed_blocks: int, is_light: bool) -> int:
        room = min(_JOB_BYTES, self._machine.memory // 4)
        most_blocks = min(_MOST_BLOCKS, max(1, room // max(call.held_bytes for call in calls)))
        workers = self._machine.workers
        evenly_shared = seed_blocks % workers == 0 and seed_blocks < 4 * workers
        for_balance = 1 if evenly_shared or is_light else -(-8 * workers // seed_blocks)
        # Small jobs finish early, for Ctrl-C and checkpoints, but each job draws for itself.
        needs, seeds = self._course.needs, calls[0].heat.program.block.seeds
        drawing = (needs.noise * 4e-9 + needs.batch_size * 2.5e-8) * seeds * self._request.steps
        worthwhile = max(drawing / _SHARE_FOR_DRAWS, _CALL_SECONDS)
        affordable = 1 if is_light else int(sum(call.seconds for call in calls) / worthwhile)
        return min(len(calls), max(-(-len(calls) // most_blocks), for_balance, affordable))

    def _style(self, shape: _Shape, block: Block, is_light: bool) -> Style:
        if self._in_lanes:
            is_brief = is_light and block.shape == (1, 1) and self._request.steps <= 10_000
            return "hasty" if is_brief else "one core"
        calls = -(-shape.rows // block.rows) * -(-self._request.seeds // block.seeds)
        is_large = shape.drafts[0].run_seconds > 5e-5
        return "all cores" if is_large and calls < self._machine.workers else "one core"

    def _heat(self, shape: _Shape, block: Block, time: Timeline, is_light: bool) -> Heat:
        course, request, first = self._course, self._request, shape.drafts[0]
        names = list(course.directions)
        aimed = names.index("val_loss" if "val_loss" in names else "loss")
        unrolls = self._in_lanes and not self._on_cpu and request.steps >= _UNROLL_FROM_STEPS
        program = Program(
            start=course.start.graph,
            gradient=first.gradient,
            scores=first.scores,
            parts=tuple(draft.part for draft in shape.drafts),
            block=block,
            tile=shape.tile,
            fills=tuple(map(watch.worst, course.directions.values())),
            aimed=aimed if request.has_target else None,
            on_data=not course.is_function,
            keeps_path=request.keeps_path,
            one_kernel=self._in_lanes and self._on_cpu and not (is_light and _FUSES_SMALL_LOOPS),
            style=self._style(shape, block, is_light),
            unroll=_UNROLL if unrolls else 1,
            stride=None if self._on_cpu else time.stride,
        )
        if self._machine.fuses and self._in_lanes and not is_light:
            program = program._replace(fused=fusing.graphs(program, course.replay is not None))
        return Heat(course, tuple(draft.runner for draft in shape.drafts), program)


def _power_of_two(count: int, most: int, least: int = 1) -> int:
    """The largest power of two up to `most` that covers `count` with little padding."""
    size = 1 << (max(most, 1).bit_length() - 1)
    while size > least and -(-count // size) * size > 1.15 * count:
        size //= 2
    return size if count > size // 2 else 1 << (count - 1).bit_length()


def _batched(items: Sequence[Draft], size: int) -> list[Sequence[Draft]]:
    return [items[i : i + size] for i in range(0, len(items), size)]
