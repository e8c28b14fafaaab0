"""A runner: configurations of optimizers that differ only in numbers, as graphs of one run."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrace._engine import draws, faithful
from jaxrace._engine.contestant import Contestant, State, settle
from jaxrace._engine.cost import size_in_bytes
from jaxrace._engine.course import KEY, Course
from jaxrace._engine.graph import Graph
from jaxrace._engine.hazards import Hazard, hazards_of
from jaxrace._engine.objective import Objective, noise_size
from jaxrace._engine.trace import Afresh, Traced, form, trace
from jaxrace._search.selection import Selection, trace_groups
from jaxrace._sweep import Sweep

# Where the optimizer's state lies among the step's groups of inputs and outputs.
STATE_IN, STATE_OUT = 3, 1


@dataclass(frozen=True, eq=False)
class Runner:
    """Each graph takes its constants and then `hypers`, before the groups named beside it."""

    configs: np.ndarray  # places on the result's config dimension
    hypers: list[np.ndarray]  # each traced argument's value in each of those configurations
    begin: Traced  # params, key -> state
    # params, state, arguments, model, loss, grads, batch, noise -> params, state, report
    step: Traced
    point: Traced  # params, state -> point
    evaluates: bool  # whether it calls the loss or its gradient itself
    replayed: np.ndarray | None

    @property
    def draws_its_state(self) -> bool:
        return self.begin.graph.uses(self.begin.graph.inputs[3][0])

    @property
    def hazards(self) -> Hazard:
        return hazards_of(self.begin.graph, self.step.graph, self.point.graph)

    def state_bytes(self, course: Course) -> int:
        """What one run carries from step to step."""
        graphs = course.start.graph, self.begin.graph
        return size_in_bytes(g.types[name] for g in graphs for group in g.outputs for name in group)

    @functools.cached_property
    def shared(self) -> tuple[bool, ...]:
        """Which leaves of the state are the same in every run, as a step count is."""
        begin, step = self.begin.graph, self.step.graph
        differing = begin.downstream(name for group in begin.inputs[1:] for name in group)
        shared = [name not in differing for name in begin.outputs[0]]
        while True:
            common = {
                name for name, same in zip(step.inputs[STATE_IN], shared, strict=True) if same
            }
            differing = step.downstream({n for group in step.inputs[1:] for n in group} - common)
            after = zip(shared, step.outputs[STATE_OUT], strict=True)
            if (still := [same and name not in differing for same, name in after]) == shared:
                return tuple(shared)
            shared = still


def trace_runners(
    course: Course, entry: str, sweep: Sweep, first_config: int, steps: int, afresh: Afresh
) -> list[Runner]:
    replayed = None
    if course.replay is not None:
        replayed = course.replay.for_entry(entry, steps, noise_size(course.params))

    def trace_one(selection: Selection) -> dict[str, Any]:
        return settle(functools.partial(_trace_graphs, course, afresh, selection))

    def agree(traced: dict[str, Any], plain: dict[str, Any], values: list[Any]) -> bool:
        roles = "begin", "step", "point"
        return all(faithful.agree(traced[role], plain[role], {1: values}) for role in roles)

    return [
        Runner(first_config + selection.indices(), selection.columns(), replayed=replayed, **graphs)
        for selection, graphs in trace_groups(sweep, trace_one, agree, builds_all=True)
    ]


def _trace_graphs(
    course: Course, afresh: Afresh, selection: Selection, inner_like: Any
) -> dict[str, Any]:
    hypers = selection.placeholders()
    evaluates = calls_loss = False

    def begin(values: Any, params: Any, key: Any) -> tuple[State]:
        with afresh(optimizer := selection.build(values)):
            return (Contestant(optimizer).begin(params, key, inner_like),)

    def step(values: Any, params: Any, state: State, *rest: Any) -> tuple[Any, ...]:
        nonlocal evaluates
        arguments, model, loss, grads, batch, noise = rest
        problem, drawn = course.selection.build(arguments), draws.Drawn(noise, *batch)
        contestant = Contestant(optimizer := selection.build(values))
        objective = Objective(problem, course.user_params, model, drawn)
        with afresh(optimizer, problem if calls_loss else None):
            moved = contestant.step(objective, params, state, loss, grads)
        evaluates = contestant.evaluates
        return moved

    def point(values: Any, params: Any, state: State) -> tuple[Any]:
        with afresh(optimizer := selection.build(values)):
            scored = Contestant(optimizer).point(params, state)
        if form(scored) != form(params):
            raise ValueError("eval_params must return the parameters' structure and shapes.")
        return (scored,)

    params = course.params
    beginning, (state,) = trace(begin, hypers, params, KEY)
    problem_inputs = course.selection.placeholders(), course.model, course.loss, params
    pointing = trace(point, hypers, params, state)[0]

    def trace_step() -> Traced:
        return trace(step, hypers, params, state, *problem_inputs, course.batch, course.noise)[0]

    # A step that calls the loss must trace that afresh too. Mostly this is known beforehand.
    is_elsewhere = pointing.graph.outputs != pointing.graph.inputs[2:3]
    calls_loss = is_elsewhere or state.searches_lines
    stepping = trace_step()
    if evaluates and not calls_loss:
        calls_loss = True
        stepping = trace_step()
    return {"begin": beginning, "step": stepping, "point": pointing, "evaluates": evaluates}


def merge(runners: Sequence[Runner]) -> list[Runner]:
    """Join runners that differ only in float constants, which become traced arguments.

    So a dict of fifty Adams, or a sweep over one of optax's schedules, compiles once.
    """
    alike: dict[Any, list[Runner]] = {}
    for runner in runners:
        alike.setdefault(_likeness(runner), []).append(runner)
    return [group[0] if len(group) == 1 else _join(group) for group in alike.values()]


def _graphs(runner: Runner) -> dict[str, Traced]:
    return {"begin": runner.begin, "step": runner.step, "point": runner.point}


def _likeness(runner: Runner) -> Any:
    graphs = tuple(
        (
            traced.graph.structure,
            tuple(x.tobytes() for x in traced.graph.literals.values() if x.dtype.kind != "f"),
            tuple(map(id, traced.constants)),
        )
        for traced in _graphs(runner).values()
    )
    return graphs, runner.evaluates, id(runner.replayed)


def _join(runners: Sequence[Runner]) -> Runner:
    first, sizes = runners[0], [len(runner.configs) for runner in runners]
    columns = {}
    for role, traced in _graphs(first).items():
        for name in traced.graph.literals:
            values = [_graphs(runner)[role].graph.literals[name] for runner in runners]
            if len({value.tobytes() for value in values}) > 1:
                columns[role, name] = np.repeat(values, sizes, axis=0)

    def lift(role: str, graph: Graph) -> Graph:
        types, added = list(graph.types), []
        for owner, name in columns:
            if owner != role:  # Every graph takes every argument, though one alone uses it.
                types.append(_graphs(first)[owner].graph.types[name])
            added.append(name if owner == role else len(types) - 1)
        constants, hypers, *others = graph.inputs
        literals = {name: x for name, x in graph.literals.items() if name not in added}
        inputs = constants, (*hypers, *added), *others
        return replace(graph, types=types, literals=literals, inputs=inputs)

    lifted: dict[str, Any] = {
        role: traced._replace(graph=lift(role, traced.graph))
        for role, traced in _graphs(first).items()
    }
    hypers = map(np.concatenate, zip(*(runner.hypers for runner in runners), strict=True))
    return replace(
        first,
        configs=np.concatenate([runner.configs for runner in runners]),
        hypers=[*hypers, *columns.values()],
        **lifted,
    )
