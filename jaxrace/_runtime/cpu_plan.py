"""Plans for a CPU: tiles that fit its caches and vectors, and a job for each core."""

from collections.abc import Hashable, Sequence
from typing import cast

import jax
import numpy as np

from jaxrace._compiler.compat import Style
from jaxrace._compiler.groups import Group
from jaxrace._compiler.program import Layout, Program, Shape, draws_like
from jaxrace._compiler.runs_last_rules import VECTOR
from jaxrace._forms import size_in_bytes
from jaxrace._runtime import cpu_layout, cpu_speed
from jaxrace._runtime.cost import Cost
from jaxrace._runtime.cpu_layout import MOST_PARTS
from jaxrace._runtime.plan import (
    Job,
    Members,
    Planner,
    drawn_bytes,
    pieces,
    rows_of,
    steering,
    step_seconds,
)
from jaxrace._runtime.timeline import Timeline, cut, even

_SHORTEST_CALL_SECONDS = 0.01  # long enough to hide Python's share of a call
_SHARE_FOR_DRAWS = 0.02
_STUDY_ROWS = 4  # in a block: half of an adaptive search's batch
_DOUBT = 3  # A step may take so many times its price, which padding would multiply.
_BRIEF_SECONDS = 0.002  # Ten times that, unoptimised, is still less than optimising takes.
_BRIEF_STEPS = 10_000  # A tiny step slows far more than that, by its loop alone.
_LIGHT_CALLS = 64
_FEW_CALLS = 32  # So many cost under 10 ms, and a loop over tiles takes 150 ms to compile.
_MOST_BLOCKS = 16  # in a job, so that its progress can be stored every few seconds
_BUFFER_BYTES = 8 << 20  # for the draws, and for the records, of one call
_JOB_BYTES = 64 << 20
_L1_BYTES = 24 << 10  # half of that cache
# From this release XLA makes one function of a small loop by itself, and compiles it sooner.
_JOINS_SMALL_LOOPS = jax.__version_info__ >= (0, 12)

Tiles = Sequence[tuple[Members, Shape]]  # each bundle's


class CpuPlanner(Planner):
    def seconds(self, path: str, step: Cost) -> tuple[float, float]:
        return cpu_speed.seconds(cast(Layout, path), step, Shape(1, 1), 0)

    def family_jobs(self, family: Members) -> list[Job]:
        in_lanes, choices = family[0].path == "lanes", steering.get()
        in_study = self.request.is_in_study and not in_lanes
        family = self._with_absent(family) if in_study else family
        is_forced = choices.path == "runs last" or choices.tile
        light = None if in_study or is_forced else self._light_tiles(family)
        tiles = light or _with_common_seeds(
            self._lane_tiles(family) if in_lanes else list(cpu_layout.tiles(self, family))
        )
        is_few = not (in_lanes or in_study) and sum(self._calls(*x) for x in tiles) <= _FEW_CALLS
        if light or is_few or family[0].is_alone:
            blocks = [Shape(tile.rows, max(x.seeds for _, x in tiles)) for _, tile in tiles]
        else:
            blocks = self._blocks(tiles, in_study)
        time = self._timeline(family, tiles, blocks, coarse=bool(light))

        calls, most_held = [], 0
        for (members, tile), block in zip(tiles, blocks, strict=True):
            program = self._program(family, members, tile, block, bool(light))
            calls += self.calls(members, program, time, bool(light))
            held = sum(each.group.state_bytes + self._output_bytes(family) for each in members)
            most_held = max(most_held, block.runs * held)
        count = self._jobs_per_seed(calls, most_held)
        return self.on_all_seeds(
            [
                share[0]._replace(
                    blocks=tuple(call.blocks[0] for call in share),
                    seconds=sum(call.seconds for call in share),
                    working_bytes=max(call.working_bytes for call in share),
                )
                for share in (calls[i::count] for i in range(count))
            ]
        )

    def _with_absent(self, family: Members) -> Members:
        """With the groups that these took turns with earlier, which get no runs.

        So a study's race of a few entries needs no program of its own.
        """
        study, here = self.request.study, {each.group.graphs: each for each in family}
        if study is None or len(here) < len(family):
            return family
        for groups in study:
            is_same_problem = groups[0].problems is family[0].group.problems
            if is_same_problem and here.keys() <= {group.graphs for group in groups}:
                return [here.get(x.graphs) or self.on_path(x.emptied(), "vmap") for x in groups]
        study.append([each.group for each in family])
        return family

    @property
    def _most_seeds(self) -> int:
        """Each worker gets seeds of its own where there are enough, so none repeats a draw."""
        return pieces(self.request.seeds, self.machine.workers)

    def _calls(self, members: Members, block: Shape) -> int:
        return pieces(rows_of(members), block.rows) * pieces(self.request.seeds, block.seeds)

    def _output_bytes(self, family: Members) -> int:
        return self.record_bytes(family) * len(self.request.record)

    def _light_tiles(self, family: Members) -> Tiles | None:
        """For a race that compiling dominates: one program, whose shape ignores the counts."""
        # The cost of a loop or a callback is unknown, and so is padding's.
        if any(each.group.hazards for each in family):
            return None
        rows, seeds = 1 if rows_of(family) == 1 else 32, self.request.seeds
        tile = Shape(rows, 1 if seeds == 1 else 64 if rows == 1 else 8, rows_last=rows > 1)
        bundles = [family[i : i + MOST_PARTS] for i in range(0, len(family), MOST_PARTS)]
        calls = [self._calls(x, tile) for x in bundles]
        step = sum(
            n * step_seconds(x, tile, tile.runs) for n, x in zip(calls, bundles, strict=True)
        )
        fits = tile.runs * MOST_PARTS * max(each.working_bytes for each in family) <= self.memory
        is_short = _DOUBT * step * self.request.steps <= steering.get().light_seconds
        is_light = fits and is_short and sum(calls) <= _LIGHT_CALLS
        return [(x, tile) for x in bundles] if is_light else None

    def _lane_tiles(self, family: Members) -> Tiles:
        # A few runs wait on their own last step, and meanwhile another part's can go on.
        size = MOST_PARTS if rows_of(family) * self._most_seeds <= VECTOR else 1
        bundles = (family[i : i + size] for i in range(0, len(family), size))
        return [(members, self._lane_tile(members)) for members in bundles]

    def _lane_tile(self, members: Members) -> Shape:
        rows, seeds = rows_of(members), self._most_seeds
        state = max(1, sum(each.group.state_bytes for each in members))
        runs = min(int(np.clip(_L1_BYTES // state, 4 * VECTOR, 512)), self.most_runs(members))
        if rows < min(seeds, VECTOR):
            across = _in_vectors(seeds, runs)
            return Shape(even(rows, runs // across), across)
        across = _in_vectors(rows, runs)
        return Shape(across, even(seeds, runs // across), rows_last=True)

    def _blocks(self, tiles: Tiles, in_study: bool) -> list[Shape]:
        """Each bundle's runs for one call: whole tiles, with the same seeds for all bundles."""
        seeds = max(tile.seeds for _, tile in tiles)

        def is_short(members: Members, tile: Shape, runs: int) -> bool:
            needed = runs * (members[0].working_bytes + self._output_bytes(members))
            seconds = step_seconds(members, tile, runs) * self.request.steps
            fits = 2 * needed <= min(self.memory, _BUFFER_BYTES)
            return fits and seconds < _SHORTEST_CALL_SECONDS

        def grown(alike: Tiles) -> int:
            """Groups that take turns in one program need blocks of one shape."""
            (first, tile), count = alike[0], 1
            needed = pieces(max(rows_of(members) for members, _ in alike), tile.rows)
            if in_study:
                needed = pieces(_STUDY_ROWS, tile.rows)
            elif first[0].path != "lanes":  # Its cost is less certain, so each worker gets a block.
                needed = pieces(needed, pieces(self.machine.workers, self.request.seeds))
            while count < needed and all(is_short(*x, count * tile.rows * seeds) for x in alike):
                count *= 2
            return tile.rows * (count if first[0].path == "lanes" else even(needed, count))

        programs = [(members[0].group.graphs, members[0].path) for members, _ in tiles]
        sharers: dict[Hashable, list[tuple[Members, Shape]]] = {}
        for program, pair in zip(programs, tiles, strict=True):
            sharers.setdefault((program, pair[1]), []).append(pair)
        heights = {key: grown(alike) for key, alike in sharers.items()}
        rows = [heights[program, tile] for program, (_, tile) in zip(programs, tiles, strict=True)]
        while (
            not in_study
            and 2 * seeds <= self._most_seeds // 2
            and all(is_short(*pair, count * seeds) for pair, count in zip(tiles, rows, strict=True))
        ):
            seeds *= 2
        return [Shape(count, seeds) for count in rows]

    def _timeline(
        self, family: Members, tiles: Tiles, blocks: Sequence[Shape], coarse: bool
    ) -> Timeline:
        buffer = min(_BUFFER_BYTES, self.memory // 8)
        sized = [(*pair, block.runs) for pair, block in zip(tiles, blocks, strict=True)]
        seconds = max(step_seconds(*each) for each in sized)
        drawn = drawn_bytes(family, blocks[0].seeds)
        recorded = self.record_bytes(family) * max(len(x) * runs for x, _, runs in sized)
        most_steps = min(steering.get().call_seconds / max(seconds, 1e-9), buffer // max(drawn, 8))
        record, first = self.request.record, self.request.first_step
        return cut(record, first, int(most_steps), max(2, buffer // recorded), coarse)

    def _jobs_per_seed(self, calls: Sequence[Job], most_held: int) -> int:
        room, workers = min(_JOB_BYTES, self.memory // 4), self.machine.workers
        for_memory = pieces(len(calls), min(_MOST_BLOCKS, max(1, room // most_held)))
        if calls[0].is_light:
            return for_memory
        program = calls[0].blocks[0][0].program
        seed_blocks = pieces(self.request.seeds, program.block.seeds)
        evenly_shared = seed_blocks % workers == 0 and seed_blocks < 4 * workers
        for_balance = 1 if evenly_shared else pieces(8 * workers, seed_blocks)
        # Small jobs finish early, for Ctrl-C and checkpoints, but each job draws for itself.
        drawing = program.needs.noise * 4e-9 + program.needs.batch_size * 2.5e-8
        drawing += size_in_bytes(draws_like(program.needs, 1, 1).drawn) * 2e-9
        drawing += size_in_bytes(program.needs.read) * 1e-9
        drawing *= program.block.seeds * self.request.steps
        worthwhile = max(drawing / _SHARE_FOR_DRAWS, steering.get().call_seconds)
        affordable = int(sum(call.seconds for call in calls) / worthwhile)
        return min(len(calls), max(for_memory, for_balance, affordable))

    def _style(self, members: Members, block: Shape, is_light: bool) -> Style:
        if members[0].path == "runs last":
            return "runs last"
        is_brief = sum(map(self.race_seconds, members)) < _BRIEF_SECONDS
        if is_light and block.runs == 1 and is_brief and self.request.steps <= _BRIEF_STEPS:
            return "hasty"
        if members[0].path == "lanes":
            return "one core"
        is_large = members[0].run_seconds > 5e-5
        leaves_cores_idle = self._calls(members, block) < self.machine.workers
        return "all cores" if is_large and leaves_cores_idle else "one core"

    def _program(
        self, family: Members, members: Members, tile: Shape, block: Shape, is_light: bool
    ) -> Program:
        in_lanes = members[0].path == "lanes"
        return self.program(
            family,
            members,
            block,
            tile=tile,
            one_function=in_lanes and not (is_light and _JOINS_SMALL_LOOPS),
            is_scored_by_steps=not in_lanes and all(_has_only_its_loss(x.group) for x in members),
            style=self._style(members, block, is_light),
        )


def _has_only_its_loss(group: Group) -> bool:
    """Whether all that is recorded comes with a step, of which one more is cheap and harmless."""
    rules = group.rules
    is_plain = not (group.aimed or group.watching or rules.counts_evaluations)
    is_harmless = group.hazards in cpu_layout.CALLS_NOTHING
    return rules.scored_every_step and len(rules.scores) == 1 and is_plain and is_harmless


def _with_common_seeds(tiles: Tiles) -> Tiles:
    """Bundles share their draws, so each tile's seeds must divide the most that any has."""
    most = max(tile.seeds for _, tile in tiles)
    divisors = [count for count in range(1, most + 1) if most % count == 0]
    return [
        (members, tile._replace(seeds=max(x for x in divisors if x <= tile.seeds)))
        for members, tile in tiles
    ]


def _in_vectors(count: int, most: int) -> int:
    """The size of the fewest equal tiles of whole vectors, whose spare lanes cost nothing."""
    if min(count, most) < VECTOR:
        return _power_of_two(count, most, least=VECTOR)
    return VECTOR * even(pieces(count, VECTOR), most // VECTOR)


def _power_of_two(count: int, most: int, least: int = 1) -> int:
    """The largest power of two up to `most` that covers `count` with little padding."""
    size = 1 << (max(most, 1).bit_length() - 1)
    while size > least and pieces(count, size) * size > 1.15 * count:
        size //= 2
    return size if count > size // 2 else 1 << (count - 1).bit_length()
