"""Choosing a runner's path, lanes or the plain vmap, and estimating what a step of it costs."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxrace._engine import cost, lanes
from jaxrace._engine.batching import Stage
from jaxrace._engine.course import Course
from jaxrace._engine.graph import Graph
from jaxrace._engine.hazards import Hazard
from jaxrace._engine.jobs import Request
from jaxrace._engine.program import Part
from jaxrace._engine.runner import STATE_IN, Runner

_ALWAYS_LANES_OPERATIONS = 400


class Draft(NamedTuple):
    """A runner as the planner sees it."""

    course: Course
    runner: Runner
    part: Part
    gradient: Stage
    scores: Stage
    rows: int
    state_bytes: int
    scratch_bytes: int
    run_seconds: float  # for one step of one run
    tile_seconds: float  # for one step of a tile, however small

    @property
    def in_lanes(self) -> bool:
        return self.gradient.lanes is not None

    @property
    def hazards(self) -> Hazard:
        return self.course.hazards | self.runner.hazards

    @property
    def is_alone(self) -> bool:
        """Whether its runs must be taken one at a time."""
        return Hazard.UNBATCHABLE in self.hazards

    @property
    def working_bytes(self) -> int:
        """The state as it goes in and comes out, and what a step needs beside."""
        return 2 * self.state_bytes + self.scratch_bytes


def make_draft(course: Course, runner: Runner, request: Request) -> Draft:
    graphs = [x.graph for x in (course.gradient, course.scores, runner.step, runner.point)]
    rows = len(course.problems) * len(runner.configs)
    gradient, scores, step, _ = costs = [cost.of(graph) for graph in graphs]
    work = gradient.work + step.work + scores.work * len(request.record) / request.steps
    operations = gradient.operations + step.operations
    run_seconds, tile_seconds = work * 3e-11, operations * 4e-8

    stages = [Stage(graph) for graph in graphs]
    if forms := _as_lanes(graphs, runner):
        plain_seconds = request.steps * (run_seconds * rows * request.seeds + tile_seconds)
        # Lanes take a millisecond an operation to compile, and gain less the larger the step.
        size = sum(len(form.ops) for form in forms)
        if size <= _ALWAYS_LANES_OPERATIONS or plain_seconds > (size / 2000) ** 3:
            stages = list(map(Stage, graphs, forms))
            run_seconds, tile_seconds = work * 1e-11, work * 2e-10

    return Draft(
        course=course,
        runner=runner,
        part=Part(runner.begin.graph, stages[2], stages[3], runner.shared),
        gradient=stages[0],
        scores=stages[1],
        rows=rows,
        state_bytes=runner.state_bytes(course),
        scratch_bytes=max(each.scratch for each in costs),
        run_seconds=run_seconds,
        tile_seconds=tile_seconds,
    )


def _as_lanes(graphs: Sequence[Graph], runner: Runner) -> list[Graph] | None:
    state = zip(runner.step.graph.inputs[STATE_IN], runner.shared, strict=True)
    shared = frozenset(name for name, same in state if same)
    forms = []
    for graph in graphs:
        form = lanes.to_lanes(graph, shared if graph is runner.step.graph else frozenset())
        if form is None:
            return None
        forms.append(form)
    return forms if sum(len(form.ops) for form in forms) <= lanes.MOST_OPERATIONS else None
