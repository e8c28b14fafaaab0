"""Plans for a CPU: tiles that fit its caches and vectors, and a job for each core.

The constants were fitted to the benchmarks on a CPU with AVX-512.
"""

from collections.abc import Sequence

import jax
import numpy as np

from jaxrace._compiler.compat import Style
from jaxrace._compiler.program import Program, Shape
from jaxrace._forms import size_in_bytes
from jaxrace._runtime.plan import (
    Estimate,
    Job,
    Members,
    Planner,
    drawn_bytes,
    in_entries_order,
    pieces,
    rows_of,
    steering,
    step_seconds,
)
from jaxrace._runtime.timeline import Timeline, cut, even

_MOST_PARTS = 8
_SHORTEST_CALL_SECONDS = 0.01  # long enough to hide Python's share of a call
_SHARE_FOR_DRAWS = 0.02
_COMPILE_SECONDS = 0.4  # of padding, that a second program would cost too
_STUDY_TILE = Shape(4, 1)  # two for a batch of an adaptive search, and little padding for finalists
_LIGHT_CALLS = 64
_MOST_BLOCKS = 16  # in a job, so that its progress can be stored every few seconds
_BUFFER_BYTES = 8 << 20  # for the draws, and for the records, of one call
_JOB_BYTES = 64 << 20
_L1_BYTES, _L2_BYTES = 24 << 10, 512 << 10  # half of each cache
_VECTOR = 16  # floats in a register
# From this release XLA makes one function of a small loop by itself, and compiles it sooner.
_JOINS_SMALL_LOOPS = jax.__version_info__ >= (0, 12)

Tiles = Sequence[tuple[Members, Shape]]  # each bundle's


class CpuPlanner(Planner):
    def seconds(self, path: str, work: float, operations: int) -> tuple[float, float]:
        return (work * 3e-11, operations * 4e-8) if path == "vmap" else (work * 1e-11, work * 2e-10)

    def family_jobs(self, family: Members) -> list[Job]:
        in_study = steering.get().is_one_of_many and family[0].path == "vmap"
        light = None if in_study else self._light_tiles(family)
        tiles = light or _with_common_seeds([(x, self._tile(x)) for x in self._bundles(family)])
        blocks = self._blocks(tiles, may_grow=family[0].path == "lanes" and not light)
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

    @property
    def _most_seeds(self) -> int:
        """Each worker gets seeds of its own where there are enough, so none repeats a draw."""
        return pieces(self.request.seeds, self.machine.workers)

    def _output_bytes(self, family: Members) -> int:
        return self.record_bytes(family) * len(self.request.record)

    def _light_tiles(self, family: Members) -> Tiles | None:
        """For a race that compiling dominates: one program, whose shape ignores the counts."""
        # The cost of a loop or a callback is unknown, and so is padding's.
        if any(each.group.hazards for each in family):
            return None
        rows, seeds = 1 if rows_of(family) == 1 else 32, self.request.seeds
        tile = Shape(rows, 1 if seeds == 1 else 64 if rows == 1 else 8, rows_last=rows > 1)
        bundles = [family[i : i + _MOST_PARTS] for i in range(0, len(family), _MOST_PARTS)]
        calls = [pieces(rows_of(x), tile.rows) * pieces(seeds, tile.seeds) for x in bundles]
        step = sum(
            n * step_seconds(x, tile, tile.runs) for n, x in zip(calls, bundles, strict=True)
        )
        fits = tile.runs * _MOST_PARTS * max(each.working_bytes for each in family) <= self.memory
        is_short = step * self.request.steps <= steering.get().light_seconds
        is_light = fits and is_short and sum(calls) <= _LIGHT_CALLS
        return [(x, tile) for x in bundles] if is_light else None

    def _bundles(self, family: Members) -> list[Members]:
        """Groups of like size share a program where that spares compiling a model again."""
        first, room = family[0], min(_JOB_BYTES, self.memory)
        # A few runs in lanes wait on their own last step, and meanwhile another part's can go on.
        if first.path == "lanes" and rows_of(family) * self._most_seeds <= _VECTOR:
            return [family[i : i + _MOST_PARTS] for i in range(0, len(family), _MOST_PARTS)]
        if first.is_alone or first.path == "lanes" or first.group.problems.shared is None:
            return [[each] for each in family]
        bundles: list[list[Estimate]] = []
        for each in sorted(family, key=lambda each: -each.group.rows):
            last = bundles[-1] if bundles else []
            fits = sum(other.working_bytes for other in [*last, each]) <= room
            padding = last[0].group.rows - each.group.rows if last else 0
            wasted = padding * self.request.seeds * self.request.steps * each.run_seconds
            is_worthwhile = padding <= each.group.rows / 4 or wasted <= _COMPILE_SECONDS
            if last and fits and len(last) < _MOST_PARTS and is_worthwhile:
                last.append(each)
            else:
                bundles.append([each])
        return [in_entries_order(members, family) for members in bundles]

    def _tile(self, members: Members) -> Shape:
        if members[0].is_alone:
            return Shape(1, 1)
        rows, seeds, in_lanes = rows_of(members), self._most_seeds, members[0].path == "lanes"
        state = max(1, sum(each.group.state_bytes for each in members))
        if in_lanes:
            runs = int(np.clip(_L1_BYTES // state, 4 * _VECTOR, 512))
        else:
            runs = min(_L2_BYTES // state, 1024)
        runs = max(1, min(runs, self.memory // max(1, sum(x.working_bytes for x in members))))
        if in_lanes and rows < min(seeds, _VECTOR):
            across = _in_vectors(seeds, runs)
            return Shape(even(rows, runs // across), across)
        if in_lanes:
            across = _in_vectors(rows, runs)
            return Shape(across, even(seeds, runs // across), rows_last=True)
        if steering.get().is_one_of_many and runs >= _STUDY_TILE.runs:
            padded = pieces(rows, _STUDY_TILE.rows) * _STUDY_TILE.rows * self.request.seeds
            extra = (
                step_seconds(members, _STUDY_TILE, padded)
                - sum(x.run_seconds for x in members) * rows * self.request.seeds
            )
            if extra * self.request.steps <= _COMPILE_SECONDS * self.machine.workers:
                return _STUDY_TILE
        # Workers that lack seeds share the rows.
        sharers = pieces(self.machine.workers, self.request.seeds)
        across = _power_of_two(rows, min(runs, 1 << (pieces(rows, sharers) - 1).bit_length()))
        return Shape(across, _power_of_two(seeds, runs // across))

    def _blocks(self, tiles: Tiles, may_grow: bool) -> list[Shape]:
        """Each bundle's runs for one call: whole tiles, with the same seeds for all bundles."""
        seeds = max(tile.seeds for _, tile in tiles)
        if not may_grow:
            return [Shape(tile.rows, seeds) for _, tile in tiles]

        def is_short(members: Members, tile: Shape, runs: int) -> bool:
            needed = runs * (members[0].working_bytes + self._output_bytes(members))
            seconds = step_seconds(members, tile, runs) * self.request.steps
            fits = 2 * needed <= min(self.memory, _BUFFER_BYTES)
            return fits and seconds < _SHORTEST_CALL_SECONDS

        rows = []
        for members, tile in tiles:
            rows.append(tile.rows)
            while rows[-1] < rows_of(members) and is_short(members, tile, rows[-1] * seeds):
                rows[-1] *= 2
        while 2 * seeds <= self._most_seeds // 2 and all(
            is_short(*pair, count * seeds) for pair, count in zip(tiles, rows, strict=True)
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
        drawing += size_in_bytes(program.needs.read) * 1e-9
        drawing *= program.block.seeds * self.request.steps
        worthwhile = max(drawing / _SHARE_FOR_DRAWS, steering.get().call_seconds)
        affordable = int(sum(call.seconds for call in calls) / worthwhile)
        return min(len(calls), max(for_memory, for_balance, affordable))

    def _style(self, members: Members, block: Shape, is_light: bool) -> Style:
        if members[0].path == "lanes":
            is_brief = is_light and block.runs == 1 and self.request.steps <= 10_000
            return "hasty" if is_brief else "one core"
        calls = pieces(rows_of(members), block.rows) * pieces(self.request.seeds, block.seeds)
        is_large = members[0].run_seconds > 5e-5
        return "all cores" if is_large and calls < self.machine.workers else "one core"

    def _program(
        self, family: Members, members: Members, tile: Shape, block: Shape, is_light: bool
    ) -> Program:
        in_lanes = members[0].path == "lanes"
        return self.program(
            family,
            members,
            block,
            tile=tile,
            stacked=() if in_lanes else _stacked(members),
            one_function=in_lanes and not (is_light and _JOINS_SMALL_LOOPS),
            style=self._style(members, block, is_light),
        )


def _stacked(members: Members) -> tuple[tuple[int, ...], ...]:
    """Each group's leaves that the common gradient takes, if it takes only such."""
    found = []
    for group in (each.group for each in members):
        step = group.graphs.step
        leaves = {name: i for i, name in enumerate(step.inputs["state"]) if not group.same[i]}
        found.append(tuple(leaves.get(name, -1) for name in step.outputs.get("operands", ())))
    return tuple(found) if len(found) > 1 and all(min(x, default=-1) >= 0 for x in found) else ()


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
    if min(count, most) < _VECTOR:
        return _power_of_two(count, most, least=_VECTOR)
    return _VECTOR * even(pieces(count, _VECTOR), most // _VECTOR)


def _power_of_two(count: int, most: int, least: int = 1) -> int:
    """The largest power of two up to `most` that covers `count` with little padding."""
    size = 1 << (max(most, 1).bit_length() - 1)
    while size > least and pieces(count, size) * size > 1.15 * count:
        size //= 2
    return size if count > size // 2 else 1 << (count - 1).bit_length()
