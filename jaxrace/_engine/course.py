"""A course: problems that differ only in traced arguments, as graphs of one run."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrace._arguments import is_traced, name_of
from jaxrace._engine import draws, faithful, objective, watch
from jaxrace._engine.digest import digest
from jaxrace._engine.hazards import Hazard, hazards_of
from jaxrace._engine.objective import Objective
from jaxrace._engine.trace import Afresh, Traced, trace
from jaxrace._search.selection import Selection, trace_groups
from jaxrace._sweep import Sweep
from jaxrace.problems import _data
from jaxrace.problems._noise import Replay
from jaxrace.problems._problem import Problem

KEY = jax.ShapeDtypeStruct((2,), np.uint32)


@dataclass(frozen=True, eq=False)
class Course:
    """Each graph takes its constants first, and then the groups named beside it."""

    selection: Selection
    problems: np.ndarray  # places on the result's problem dimension
    arguments: list[np.ndarray]  # each traced argument's value in each of those problems
    start: Traced  # arguments, key -> params, model
    gradient: Traced  # arguments, params, model, batch -> loss, grads, model
    scores: Traced  # arguments, params, model -> scores
    noising: Traced  # arguments, grads, noise -> grads; only to tell problems apart
    user_params: Any
    params: Any
    model: Any
    loss: jax.ShapeDtypeStruct
    noise: jax.ShapeDtypeStruct | None
    needs: draws.Needs
    directions: dict[str, str | None]
    examples: dict[str, tuple[int, int]]  # of each set, by prefix: those scored, and all
    replay: Replay | None
    name: str
    is_function: bool
    has_state: bool

    @property
    def kept(self) -> Any:
        """The form of the parameters that a user gets back."""
        return (self.user_params, self.model) if self.has_state else self.user_params

    @property
    def batch(self) -> tuple[Any, Any]:
        return _batch_like(self.needs)

    @property
    def graphs(self) -> tuple[Traced, ...]:
        return self.start, self.gradient, self.scores, self.noising

    @property
    def digest(self) -> str | None:
        graphs, replayed = self.graphs, self.replay and self.replay.draws
        return digest(graphs, self.problems, self.arguments, self.needs, self.directions, replayed)

    @property
    def hazards(self) -> Hazard:
        return hazards_of(self.start.graph, self.gradient.graph, self.scores.graph)

    @property
    def half_precision(self) -> dict[str, str]:
        """The dtypes of the "params" and of the "loss", where they have under 32 bits."""
        graph = self.gradient.graph
        casts = [op for op in graph.ops if op.primitive.name == "convert_element_type"]
        losses = [graph.types[op.inputs[0]] for op in casts if op.outputs == graph.outputs[0]]
        return {
            role: leaf.dtype.name
            for role, leaves in (("params", jax.tree.leaves(self.user_params)), ("loss", losses))
            for leaf in leaves
            if leaf.dtype.itemsize < 4 and jax.dtypes.issubdtype(leaf.dtype, np.floating)
        }

    @property
    def draws_its_start(self) -> bool:
        return self.start.graph.uses(self.start.graph.inputs[2][0])

    def problem(self, member: int) -> Problem:
        """One of the problems, built from concrete arguments."""
        return self.selection.build(column[member] for column in self.arguments)


def trace_courses(sweep: Sweep, first_problem: int, afresh: Afresh) -> list[Course]:
    # A factory of problems may load data, so it is called only for the extreme values.
    trace_one = functools.partial(_trace_course, first_problem, afresh)
    return [course for _, course in trace_groups(sweep, trace_one, _agree, builds_all=False)]


def _agree(traced: Course, plain: Course, values: list[Any]) -> bool:
    pairs = zip(traced.graphs, plain.graphs, strict=True)
    is_alike = (traced.needs, traced.directions) == (plain.needs, plain.directions)
    return is_alike and all(faithful.agree(*pair, {1: values}) for pair in pairs)


def _trace_course(first_problem: int, afresh: Afresh, selection: Selection) -> Course:
    arguments = selection.placeholders()
    facts: dict[str, Any] = {}

    def start(values: Any, key: Any) -> tuple[Any, ...]:
        problem = selection.build(values)
        if not isinstance(problem, Problem):
            raise TypeError(f"A Problem is needed, not {type(problem).__name__}.")
        if isinstance(problem.noise, Replay) and is_traced(problem.noise):
            raise TypeError("Replayed noise cannot depend on a traced argument.")
        with afresh(problem):
            params, model = objective.start(problem, key)
        master = objective.to_master(params)
        facts.update(
            user_params=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params),
            needs=objective.needs(problem, master),
            directions=watch.directions(problem),
            examples={
                prefix: (_data.length(problem.scored[prefix]), size)
                for prefix, size in problem.set_sizes
                if prefix in problem.scored
            },
            replay=problem.noise if isinstance(problem.noise, Replay) else None,
            name=name_of(selection.sweep.factory) if "Tracer" in problem.name else problem.name,
            is_function=problem.data is None,
            has_state=problem.has_state,
        )
        return master, model

    def objective_for(values: Any, model: Any, batch: tuple[Any, ...] = ()) -> Objective:
        drawn = draws.Drawn(None, *batch)
        return Objective(selection.build(values), facts["user_params"], model, drawn)

    def scores(values: Any, params: Any, model: Any) -> tuple[Any]:
        scorer = objective_for(values, model)
        with afresh(scorer.problem):
            scored = scorer.scores(params)
        return ([scored[name] for name in facts["directions"]],)

    def gradient(values: Any, params: Any, model: Any, batch: Any) -> tuple[Any, ...]:
        now = objective_for(values, model, batch)
        with afresh(now.problem):
            return now.gradient(params)

    def with_noise(values: Any, grads: Any, noise: Any) -> tuple[Any]:
        return (
            Objective(selection.build(values), None, None, draws.Drawn(noise)).with_noise(grads),
        )

    starting, (params, model) = trace(start, arguments, KEY)
    scoring, _ = trace(scores, arguments, params, model)
    descending, (loss, *_) = trace(gradient, arguments, params, model, _batch_like(facts["needs"]))
    noise = None
    if facts["needs"].noise or facts["replay"]:
        dtype = loss.dtype if facts["replay"] else np.float32
        noise = jax.ShapeDtypeStruct((objective.noise_size(params),), dtype)
    return Course(
        noise=noise,
        noising=trace(with_noise, arguments, params if noise else None, noise)[0],
        selection=selection,
        problems=first_problem + selection.indices(),
        arguments=selection.columns(),
        start=starting,
        gradient=descending,
        scores=scoring,
        params=params,
        model=model,
        loss=loss,
        **facts,
    )


def _batch_like(needs: draws.Needs) -> tuple[Any, Any]:
    rows = jax.ShapeDtypeStruct((needs.batch_size,), np.int32) if needs.batch_size else None
    return rows, KEY if needs.model_key else None
