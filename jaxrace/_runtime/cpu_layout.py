"""For steps too large for lanes: which groups share a CPU's program, in what layout and tile."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jaxrace._compiler import turns
from jaxrace._compiler.hazards import Hazard
from jaxrace._compiler.program import Layout, Shape
from jaxrace._compiler.runs_last_rules import VECTOR
from jaxrace._runtime import cpu_speed
from jaxrace._runtime.cpu_speed import CACHE_BYTES
from jaxrace._runtime.plan import (
    Estimate,
    Members,
    Planner,
    pieces,
    rows_of,
    steering,
    step_seconds,
)
from jaxrace._runtime.timeline import even

CALLS_NOTHING = Hazard.NONE, Hazard.LOOP
MOST_PARTS = 8  # groups side by side in one program

_COMPILE_SECONDS = 0.5  # what a second program costs: for a small model, and for each update
_MOST_TURNS = 16  # groups in one program; more would keep the other cores from compiling
_MOST_RUNS = 1024  # in a tile
_MOST_VECTORS = 2  # of runs, as the last axis; with more, a product's terms overflow the registers
_MOST_AWKWARD = 0.2  # of a step's work, for which the runs would have to be moved and moved back
_FEW_PRODUCTS = 0.1  # of a step's work
_SHARING_ROWS = 8  # the fastest on 10,000-D Rosenbrock
_SHARED_CACHE_BYTES = 8 << 20  # a core's part of the last cache, on CPUs that have a large one


class Option(NamedTuple):
    layout: Layout
    tile: Shape

    def given_to(self, each: Estimate) -> Estimate:
        run, fixed = cpu_speed.seconds(self.layout, each.step, self.tile, each.cached_bytes)
        return each._replace(path=self.layout, run_seconds=run, tile_seconds=fixed)

    def step_seconds(self, each: Estimate) -> float:
        """For one tile."""
        return step_seconds([self.given_to(each)], self.tile, self.tile.runs)


# For batches of an adaptive search, with little padding for finalists. Beside each is the share of
# it that a study's races fill.
_IN_A_STUDY = {Option("vmap", Shape(4, 1)): 1.0, Option("runs last", Shape(8, 2)): 0.5}


def tiles(planner: Planner, family: Members) -> Iterator[tuple[Members, Shape]]:
    """Groups of one model take turns in one program, and those of a cheap formula share blocks."""
    alike: dict[Hashable, list[Estimate]] = {}
    for each in family:
        shares = each.group.problems.shared and not each.is_alone
        alike.setdefault(turns.likeness(each.group) if shares else each.group, []).append(each)
    for own in alike.values():
        if tile := _side_by_side(planner, own):
            yield [Option("vmap", tile).given_to(each) for each in own], tile
            continue
        size = even(len(own), _MOST_TURNS)
        for members in filter(rows_of, (own[i : i + size] for i in range(0, len(own), size))):
            option, groups = _fastest(planner, members), turns.in_turns([x.group for x in members])
            for each, group in zip(members, groups, strict=True):
                yield [option.given_to(each)._replace(group=group)], option.tile


def _side_by_side(planner: Planner, members: Members) -> Shape | None:
    """A tile for all entries at once, if the loss is so cheap that turns' copies would show."""
    first, choices = members[0], steering.get()
    is_free = not (planner.request.is_in_study or choices.tile or choices.path)
    is_even = 1 < len(members) <= MOST_PARTS and len({x.group.rows for x in members}) == 1
    if not (is_free and is_even) or first.group.problems.examples_a_step or first.group.hazards:
        return None
    if _has_products(members) or any(each.step.awkward for each in members):
        return None
    option = _fastest(planner, members)
    cached = max(1, sum(each.cached_bytes for each in members))
    fitting = min(planner.most_runs(members), _SHARED_CACHE_BYTES // cached)
    if option.layout != "vmap" or option.tile.runs > fitting:
        return None
    # A few rows share each step's noise and calls, which outweighs the nearer cache.
    rows = even(first.group.rows, min(_SHARING_ROWS, fitting))
    return Shape(rows, 1) if rows > option.tile.runs else option.tile


def _fastest(planner: Planner, members: Members) -> Option:
    limits, rows, seeds = _limits(planner, members), rows_of(members), planner.request.seeds
    if tile := steering.get().tile:
        return Option(next(iter(limits)), tile)

    def seconds(option: Option) -> float:
        across = pieces(seeds, option.tile.seeds)
        counts = [pieces(each.group.rows, option.tile.rows) * across for each in members]
        step = sum(n * option.step_seconds(x) for n, x in zip(counts, members, strict=True))
        rounds = pieces(sum(counts), planner.machine.workers)
        return step / sum(counts) * rounds * planner.request.steps

    options = (Option(x, tile) for x in limits for tile in _tiles_up_to(limits[x], rows, seeds))
    # Runs of one seed share their data, so under vmap only a want of rows mixes seeds.
    times = {
        x: seconds(x)
        for x in options
        if x.tile.seeds == 1
        or (x.tile.rows == rows if x.layout == "vmap" else x.tile.runs <= _MOST_VECTORS * VECTOR)
    }
    # With few products, the smallest of vmap's tiles that are about as fast fits a nearer cache.
    enough = min(times.values()) * (1 if _has_products(members) else 1.05)
    close = (x for x, time in times.items() if time <= enough)
    best = min(close, key=lambda x: (x.tile.runs if x.layout == "vmap" else math.inf, times[x]))
    usual = [x for x in _IN_A_STUDY if x.tile.runs <= limits.get(x.layout, 0)]
    if not (planner.request.is_in_study and usual):
        return best
    common = min(
        usual, key=lambda x: sum(map(x.step_seconds, members)) / x.tile.runs / _IN_A_STUDY[x]
    )
    compiling = _COMPILE_SECONDS * (1 + len(members))
    return common if seconds(common) - times[best] <= compiling else best


def _limits(planner: Planner, members: Members) -> dict[Layout, int]:
    """The most runs in a tile, for each layout that these groups can take."""
    if members[0].is_alone:
        return {"vmap": 1}
    most, wanted = min(planner.most_runs([each]) for each in members), steering.get().path
    cached = max(1, *(each.cached_bytes for each in members))
    # With few products there are few calls to share, and a nearer cache matters more.
    room = 2 * CACHE_BYTES if _has_products(members) else CACHE_BYTES // 8
    limits: dict[Layout, int] = {"vmap": max(1, min(most, room // cached, _MOST_RUNS))}
    if wanted == "vmap" or most < VECTOR or members[0].group.hazards not in CALLS_NOTHING:
        return limits
    # Products with data go to a library, which takes any width, unless a tile mixes seeds.
    is_written_out = any(each.step.products > each.step.on_data for each in members)
    vectors = min(most // VECTOR, _MOST_VECTORS * (1 if is_written_out else 2))
    if wanted == "runs last":
        return {"runs last": vectors * VECTOR}
    vectors = min(vectors, _SHARED_CACHE_BYTES // cached // VECTOR)
    is_suited = all(each.step.awkward <= _MOST_AWKWARD * each.step.work for each in members)
    # It takes a little longer to compile.
    repays = planner.request.is_in_study or (
        rows_of(members) * planner.request.seeds >= VECTOR // 4
        and sum(map(planner.race_seconds, members)) > steering.get().light_seconds
    )
    return limits | {"runs last": vectors * VECTOR} if vectors and is_suited and repays else limits


def _has_products(members: Members) -> bool:
    return any(each.step.products > _FEW_PRODUCTS * each.step.work for each in members)


def _tiles_up_to(most: int, rows: int, seeds: int) -> Iterator[Shape]:
    """Tiles that cut the runs evenly, and come close to each power of two."""
    for runs in (1 << power for power in range(most.bit_length())):
        widest = min(seeds, runs, _MOST_VECTORS * VECTOR)
        for across in sorted({even(seeds, size) for size in range(1, widest + 1)}):
            yield Shape(even(rows, runs // across), across)
        if rows < runs:
            yield Shape(rows, even(seeds, runs // rows))
