"""Plans for a GPU or TPU: as few loops as memory allows, shared evenly among the devices.

A step there costs its kernel launches until the card is full, however few the runs. So all runs
share one loop, and only an entry that fills the card by itself gets its own. The constants are
estimates for an H100, from its data sheet and the compiler's counts.
"""

import numpy as np
from jax import lax

from jaxrace._compiler import kernel
from jaxrace._compiler.graph import Graph, inner_graphs
from jaxrace._compiler.groups import Group
from jaxrace._compiler.program import Program, Shape
from jaxrace._runtime.cost import Cost
from jaxrace._runtime.plan import (
    Estimate,
    Job,
    Members,
    Planner,
    drawn_bytes,
    pieces,
    rows_of,
    steering,
    step_seconds,
)
from jaxrace._runtime.timeline import Timeline, cut, in_strides

# By path: the seconds for a unit of `cost`'s work, and those that an operation adds to every step.
_SECONDS = {"vmap": (3e-13, 2e-7), "lanes": (1e-13, 4e-8), "kernel": (1e-14, 4e-9)}
_WAIT_SECONDS = 3e-5  # for the host to read whether a loop or a branch goes on
_BYTES_A_SECOND = 2e12
_LIGHT = 5  # times as long as on a CPU, since compiling takes that much longer too
_PADDINGS = (64, 32), (32, 8)  # rows and seeds
_FREE_BYTES = 16 << 20  # of records, which take a few milliseconds to copy
_MOST_PARTS = 32
_MOST_RUNS = 1 << 22  # in a block; the card is long full, and its records are copied in one piece
_BUFFERS = 16  # in the memory. One call's draws take one, and its records three.
_LARGEST_BUFFER = 512 << 20  # It is held again on the host, and the kernel indexes it in int32.
_UNROLLS = range(16, 9, -1)  # XLA fuses the steps of unrolled lanes into one launch
_UNROLL_FROM_STEPS = 5000  # since they take 2.5 times as long to compile


class AcceleratorPlanner(Planner):
    def seconds(self, path: str, step: Cost) -> tuple[float, float]:
        return step.work * _SECONDS[path][0], step.operations * _SECONDS[path][1]

    def lanes_obstacle(self, group: Group) -> str:
        if any(_rounds_products(x) for role in ("step", "score") for x in group.graphs_for(role)):
            return "lanes would multiply its matrices more precisely than other paths do"
        return ""

    def estimates(self) -> list[Estimate]:
        found = super().estimates()
        if self.machine.platform != "gpu":
            return found
        # The kernel compiles about as soon as a loop of XLA's does, but its check takes both.
        seconds = sum(self.race_seconds(each) for each in found if each.path == "lanes")
        is_light = seconds <= steering.get().light_seconds
        return [self._in_kernel(x, is_light) if x.path == "lanes" else x for x in found]

    def family_jobs(self, family: Members) -> list[Job]:
        is_light = family[0].path != "kernel" and self._is_light(family)
        # A light race would spend longer compiling for a second device than running.
        devices, jobs = 1 if is_light else self.machine.workers, []
        bundles = self._bundles(family, devices)
        for members in bundles:
            block = self._block(members, devices, is_light)
            time = self._timeline(members, block, is_light)
            program = self._program(members, block, time)
            jobs += self.on_all_seeds(self.calls(members, program, time, is_light))
        return jobs

    def _is_light(self, family: Members) -> bool:
        """Whether compiling dominates. The cost of a loop or a callback is unknown."""
        is_short = sum(map(self.race_seconds, family)) <= _LIGHT * steering.get().light_seconds
        return is_short and not any(each.group.hazards for each in family)

    def _in_kernel(self, each: Estimate, is_light: bool) -> Estimate:
        if not self.machine.has_kernel:
            return each._replace(reason=kernel.NEEDS)
        if is_light:
            return each._replace(reason="the race is too short to repay compiling the kernel")
        if kernel.WARPGROUP * self.run_bytes([each], 0) > self._room:
            return each._replace(reason="the kernel needs more memory")
        graphs = kernel.graphs(self.program([each], [each], Shape(1, 1), tile=Shape(1, 1)))
        if isinstance(graphs, str):
            return each._replace(reason=graphs)
        return self.on_path(each.group, "kernel")

    @property
    def _room(self) -> int:
        return self.memory - 4 * self.memory // _BUFFERS

    def _bundles(self, family: Members, devices: int) -> list[Members]:
        """A group joins a larger one's loop, unless its padded runs cost more than a loop does."""
        seeds, bundles = self.request.seeds, list[list[Estimate]]()
        least_runs = kernel.WARPGROUP if family[0].path == "kernel" else 1
        for each in sorted(family, key=lambda each: -each.group.rows):
            last = bundles[-1] if bundles else []
            runs = pieces(rows_of([*last, each]) * seeds, devices)
            has_room = runs * each.run_seconds <= each.tile_seconds
            fits = least_runs * self.run_bytes([*last, each], 0) <= self._room
            # Where the runs are too few to go round the devices, the entries do.
            most = min(_MOST_PARTS, pieces(len(family) * rows_of([*last, each]) * seeds, devices))
            if last and has_room and fits and len(last) < most and not each.is_alone:
                last.append(each)
            else:
                bundles.append([each])
        return [_in_entries_order(members, family) for members in bundles]

    def _block(self, members: Members, devices: int, is_light: bool) -> Shape:
        if members[0].is_alone:
            return Shape(1, 1)
        rows, seeds = rows_of(members), self.request.seeds
        most = int(np.clip(self._room // self.run_bytes(members, 0), 1, _MOST_RUNS))
        if members[0].path == "kernel":
            return _kernel_block(rows, seeds, max(most, kernel.WARPGROUP), devices)
        # Where padding is free, other counts can use the same program.
        recorded = self.record_bytes(members) * len(self.request.record) * len(members)
        for least_rows, least_seeds in _PADDINGS if is_light else ():
            padded = Shape(_padded(rows, least_rows), _padded(seeds, least_seeds))
            is_free = all(4 * padded.runs * x.run_seconds <= x.tile_seconds for x in members)
            if is_free and padded.runs <= min(most, _FREE_BYTES // recorded):
                return padded
        return even_block(rows, seeds, most, devices)

    def _timeline(self, members: Members, block: Shape, is_light: bool) -> Timeline:
        buffer = min(self.memory // _BUFFERS, _LARGEST_BUFFER)
        seconds = step_seconds(members, block, block.runs)
        drawn = max(8, drawn_bytes(members, block.seeds))
        # Drawing takes several times the memory of its result.
        most_steps = int(
            min(steering.get().call_seconds / max(seconds, 1e-9), buffer // drawn // 4)
        )
        most_records = max(2, buffer // (self.record_bytes(members) * len(members) * block.runs))
        limits = self.request.record, self.request.first_step, max(1, most_steps), most_records
        if members[0].path == "kernel":  # It reads its own lengths, and its check takes 3 steps.
            time = cut(*limits, coarse=False)
            segments = min(time.segments, len(self.request.record))
            return time._replace(length=max(time.length, 3), segments=segments)
        if any(each.group.hazards for each in members):  # These wait for the host anyway.
            return cut(*limits, coarse=False)
        state = block.runs * sum(each.group.state_bytes for each in members)
        masking, wait = (x / max(seconds, 1e-9) for x in (state / _BYTES_A_SECOND, _WAIT_SECONDS))
        is_watched = any(each.group.watching for each in members)
        return in_strides(*limits, coarse=is_light, masking=masking, wait=wait, masks=is_watched)

    def _program(self, members: Members, block: Shape, time: Timeline) -> Program:
        unroll, steps = 1, time.stride.steps if time.stride else 0
        if members[0].path != "vmap" and self.request.steps >= _UNROLL_FROM_STEPS:
            unroll = min(_UNROLLS, key=lambda count: steps % count)
        program = self.program(
            members,
            members,
            Shape(block.rows, block.seeds),
            tile=block,
            on_accelerator=True,
            unroll=unroll,
            stride=time.stride,
        )
        if members[0].path != "kernel":
            return program
        parts = (kernel.graphs(program.for_one_run(i)) for i in range(len(members)))
        graphs = tuple(x for x in parts if not isinstance(x, str))
        return program._replace(kernel=graphs, length=time.length)


def even_block(rows: int, seeds: int, most: int, devices: int) -> Shape:
    """Of blocks up to `most` runs, that with the fewest loops, then runs, on the busiest device."""
    options = []
    for width in _even_sizes(seeds, most):
        across = pieces(seeds, width)
        loops = pieces(across * pieces(rows, most // width), devices)
        height = pieces(rows, loops * devices // across)
        # Of equals, the narrowest draws least.
        options.append((loops, height * width, width, Shape(height, width)))
    return min(options)[-1]


def _in_entries_order(members: Members, family: Members) -> Members:
    """So that other counts give the same program."""
    order = {each.group: index for index, each in enumerate(family)}
    return sorted(members, key=lambda each: order[each.group])


def _even_sizes(total: int, most: int) -> list[int]:
    """Each size up to `most` that is the smallest to cover `total` in some number of pieces."""
    few = np.arange(1, int(total**0.5) + 2)
    sizes = -(-total // np.concatenate([few, -(-total // few)]))
    return np.unique(sizes[sizes <= most]).tolist()


def _kernel_block(rows: int, seeds: int, most: int, devices: int) -> Shape:
    """With whole vectors of runs along the rows or along the seeds, whichever pads less."""
    options = []
    for vector in kernel.VECTORS:
        if vector <= most:
            down, across, _ = even_block(pieces(rows, vector), seeds, most // vector, devices)
            options.append(Shape(down * vector, across, rows_last=True))
            down, across, _ = even_block(rows, pieces(seeds, vector), most // vector, devices)
            options.append(Shape(down, across * vector))

    def seconds(block: Shape) -> float:
        loops = pieces(pieces(rows, block.rows) * pieces(seeds, block.seeds), devices)
        # Four runs a thread share the loop's own instructions, which are about a tenth.
        return loops * block.runs * (1.0 if block.axes[1] % kernel.VECTORS[-1] else 0.9)

    return min(options, key=seconds)


def _padded(count: int, least: int) -> int:
    return 1 if count == 1 else max(least, 1 << (count - 1).bit_length())


def _rounds_products(graph: Graph) -> bool:
    """Whether a card may multiply its matrices in TF32 or bfloat16."""
    exact = lax.Precision.HIGHEST, lax.Precision.HIGHEST
    return any(
        op.params["precision"] != exact and graph.types[op.outputs[0]].dtype == np.float32
        if op.primitive.name == "dot_general"
        else any(map(_rounds_products, inner_graphs(op)))
        for op in graph.ops
    )
