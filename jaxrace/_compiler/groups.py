"""Tracing a race into groups: runs that differ only in numbers, and so share their graphs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxrace import _from_step
from jaxrace._algorithm import Algorithm, Inputs, Rules
from jaxrace._arguments import is_traced, name_of
from jaxrace._compiler import faithful
from jaxrace._compiler.digest import digest
from jaxrace._compiler.graph import Graph
from jaxrace._compiler.hazards import Hazard, hazards_of
from jaxrace._compiler.selection import Selection, trace_selections
from jaxrace._compiler.trace import Afresh, Traced, trace
from jaxrace._forms import Tree, like, plain_likes, settle, size_in_bytes
from jaxrace._from_optax import from_optax
from jaxrace._objective import Objective, directions, initial, matmul_precision, to_master
from jaxrace._random import KEY_LIKE, Needs
from jaxrace._sweep import Sweep
from jaxrace.problems import Problem, _data
from jaxrace.problems._noise import Replay

T = TypeVar("T")


class Roles(NamedTuple, Generic[T]):
    """One thing for each of an algorithm's three functions."""

    init: T
    step: T
    score: T


@dataclass(frozen=True, eq=False)
class ProblemGroup:
    """Problems that differ only in the traced `arguments`.

    Attributes:
        positions: Their places on the result's problem dimension.
        arguments: Each traced argument's value in each problem.
        shared: What every optimizer needs: the start, the gradient and the scores. Each graph
            takes `operands` from an entry's graph, and gives it `results`. None for `from_step`.
        forms: The form of each of those results.
        identity: Graphs that tell these problems from others.
        examples: For each set, by its prefix: how many are scored, and how many it has.
    """

    selection: Selection
    positions: np.ndarray
    arguments: list[np.ndarray]
    name: str
    needs: Needs
    shared: Roles[Traced] | None = None
    forms: Roles[Tree] = Roles(None, None, None)  # noqa: RUF009
    identity: tuple[Traced, ...] = ()
    user_params: Tree = None
    examples: tuple[tuple[str, tuple[int, int]], ...] = ()
    recording: Any = None  # replayed noise
    precision: str | None = None  # of matrix products, unless it is the device's default

    @property
    def is_function(self) -> bool:
        return self.shared is not None and not self.examples

    @property
    def digest(self) -> str | None:
        """None where its mathematics cannot be hashed, or exists only beside an entry."""
        facts = self.positions, self.arguments, self.needs, self.recording
        return self.shared and digest(self.identity, list(self.forms.score), facts)

    @property
    def half_precision(self) -> dict[str, str]:
        """The dtypes of the "params" and of the "loss", where they have under 32 bits."""
        if self.shared is None:
            return {}
        graph = self.shared.step.graph
        casts = (op for op in graph.ops if op.primitive.name == "convert_element_type")
        losses = [graph.types[op.inputs[0]] for op in casts if op.outputs == graph.outputs["loss"]]
        return {
            role: leaf.dtype.name
            for role, leaves in (("params", jax.tree.leaves(self.user_params)), ("loss", losses))
            for leaf in leaves
            if leaf.dtype.itemsize < 4 and jax.dtypes.issubdtype(leaf.dtype, np.floating)
        }

    def problem(self, member: int) -> Problem:
        """One of the problems, built from plain arguments."""
        return self.selection.build(column[member] for column in self.arguments)


@dataclass(frozen=True, eq=False)
class Group:
    """Configurations that differ only in the traced `hypers`, on a group of problems.

    A row is one of the configurations on one of the problems. The graphs take `constants`,
    `arguments`, `hypers` and what is `shared`, give `operands`, and besides:

    | Role | Takes | Gives |
    |---|---|---|
    | init | seed | state |
    | step | state, step, key, batch, noise | state, loss, evaluations |
    | score | state, seed | scores, params, checked |

    Attributes:
        configs: Places on the result's config dimension.
        state, params: Their forms.
        differing: Leaves of the state that are known to differ between runs, when resuming.
    """

    problems: ProblemGroup
    configs: np.ndarray
    hypers: list[np.ndarray]
    traced: Roles[Traced]
    rules: Rules
    state: Tree
    params: Tree
    differing: frozenset[int] = frozenset()

    @property
    def rows(self) -> int:
        return len(self.problems.positions) * len(self.configs)

    @property
    def graphs(self) -> Roles[Graph]:
        return Roles(*(traced.graph for traced in self.traced))

    @functools.cached_property
    def hazards(self) -> Hazard:
        return hazards_of(
            *self.graphs_for("init"), *self.graphs_for("step"), *self.graphs_for("score")
        )

    @property
    def ranking_score(self) -> str:
        names = [name for name, _ in self.rules.scores]
        return "val_loss" if self.problems.examples and "val_loss" in names else names[0]

    @property
    def needs(self) -> Needs:
        return self.problems.needs._replace(key=self.uses("step", "key"))

    @property
    def draws_anything(self) -> bool:
        return self.needs != Needs() or self.uses("init", "seed") or self.uses("score", "seed")

    @functools.cached_property
    def state_bytes(self) -> int:
        return size_in_bytes(plain_likes(self.state))

    @functools.cached_property
    def same(self) -> tuple[bool, ...]:
        """Which leaves of the state are the same in every run, as a step count is."""
        init, step, _ = self.graphs

        def varying(graph: Graph, alike: Iterable[int]) -> set[int]:
            groups = (x for name, x in graph.inputs.items() if name not in ("constants", "step"))
            return graph.downstream({name for names in groups for name in names} - set(alike))

        differ = varying(init, ())
        same = [
            x not in differ and i not in self.differing for i, x in enumerate(init.outputs["state"])
        ]
        while True:
            differ = varying(
                step, (x for x, so in zip(step.inputs["state"], same, strict=True) if so)
            )
            after = zip(same, step.outputs["state"], strict=True)
            if (still := [so and name not in differ for so, name in after]) == same:
                return tuple(same)
            same = still

    def uses(self, role: str, inputs: str) -> bool:
        return any(graph.uses(inputs) for graph in self.graphs_for(role))

    def graphs_for(self, role: str) -> list[Graph]:
        """Its own, and the one that it shares."""
        return [getattr(x, role).graph for x in (self.traced, self.problems.shared) if x]


def trace_problems(
    sweep: Sweep, first: int, entries: Iterable[Sweep], afresh: Afresh
) -> list[ProblemGroup]:
    """The groups of one sweep of problems, whose first has that position."""

    def trace_one(selection: Selection) -> ProblemGroup:
        problems = _trace_problem(selection, first, afresh)
        if problems.shared is not None or not is_swept:
            return problems
        # An own step runs only with an entry, so one configuration of each static group stands in.
        probes = (
            selection
            for entry in entries
            for selection in trace_selections(entry, lambda x: x, lambda *_: True, builds_all=False)
        )
        traces = (_trace_group(problems, "", 0, 1, afresh, x.pinned(x.traced)) for x in probes)
        return replace(problems, identity=tuple(x for group in traces for x in group.traced))

    def agree(traced: ProblemGroup, plain: ProblemGroup, values: list[Any]) -> bool:
        is_alike = traced.needs == plain.needs and len(traced.identity) == len(plain.identity)
        return is_alike and _agree(traced.identity, plain.identity, "arguments", values)

    is_swept = bool(sweep.axes)
    # A factory of problems may load data, so it is called only for the extreme values.
    return trace_selections(sweep, trace_one, agree, builds_all=False)


def trace_entry(
    problems: ProblemGroup, name: str, sweep: Sweep, first: int, steps: int, afresh: Afresh
) -> list[Group]:
    """The groups of one entry, whose first configuration has that position."""

    def agree(traced: Group, plain: Group, values: list[Any]) -> bool:
        return _agree(traced.traced, plain.traced, "hypers", values)

    trace_one = functools.partial(_trace_group, problems, name, first, steps, afresh)
    return trace_selections(sweep, trace_one, agree, builds_all=True)


def _agree(traced: Iterable[Traced], plain: Iterable[Traced], group: str, values: Any) -> bool:
    return all(faithful.agree(*pair, group, values) for pair in zip(traced, plain, strict=True))


def _trace_problem(selection: Selection, first: int, afresh: Afresh) -> ProblemGroup:
    found = ProblemGroup(
        selection, first + selection.indices(), selection.columns(), "", Needs(key=True)
    )

    def init(arguments: Any, seed: Any) -> dict[str, Tree]:
        nonlocal found
        problem = selection.build(arguments)
        if not isinstance(problem, Problem):
            raise TypeError(f"A Problem is needed, not {type(problem).__name__}.")
        is_named_by_tracers = "Tracer" in problem.name
        name = name_of(selection.sweep.factory) if is_named_by_tracers else problem.name
        found = replace(found, name=name, precision=matmul_precision(problem))
        if problem.own_step is not None:
            return {}
        recording = problem.noise.draws if isinstance(problem.noise, Replay) else None
        if is_traced(recording):
            raise TypeError("Replayed noise cannot depend on a traced argument.")
        with afresh(problem), jax.default_matmul_precision(found.precision):
            params, model = initial(problem, seed)
        user_params, sizes = jax.tree.map(like, params), dict(problem.set_sizes)
        scored = problem.scored.items() if sizes else ()
        found = replace(
            found,
            needs=Objective(problem, user_params).needs,
            user_params=user_params,
            examples=tuple((prefix, (_data.length(x), sizes[prefix])) for prefix, x in scored),
            recording=recording,
        )
        return {"results": (to_master(params), model)}

    def objective(arguments: Any) -> Objective:
        return Objective(selection.build(arguments), found.user_params, afresh)

    def step(arguments: Any, operands: Any, key: Any, batch: Any) -> dict[str, Tree]:
        params, model = operands
        results = objective(arguments).gradient(params, model, Inputs(None, key, batch))
        return {"results": results, "loss": results[0], "gradient": results[1]}

    def score(arguments: Any, operands: Any) -> dict[str, Tree]:
        scores = (own := objective(arguments)).score(*operands)
        ordered = [scores[name] for name, _ in directions(own.problem)]
        return {"results": scores, "scores": ordered, "loss": scores["loss"]}

    def add_noise(arguments: Any, gradient: Any, noise: Any) -> dict[str, Tree]:
        return {"gradient": objective(arguments).with_noise(gradient, noise)}

    arguments = selection.placeholders()
    starting, start = trace(init, arguments=arguments, seed=KEY_LIKE)
    if not start:
        return found
    given, drawn = {"arguments": arguments, "operands": start["results"]}, _drawn_like(found.needs)
    with jax.default_matmul_precision(found.precision):
        scoring, scores = trace(score, **given)
        stepping, stepped = trace(step, **given, key=drawn.key, batch=drawn.batch)
    gradient = None if drawn.noise is None else stepped["gradient"]
    noising, _ = trace(add_noise, arguments=arguments, gradient=gradient, noise=drawn.noise)
    return replace(
        found,
        shared=Roles(starting, stepping, scoring),
        forms=Roles(start["results"], stepped["results"], scores["results"]),
        identity=(starting, stepping, scoring, noising),
    )


def _drawn_like(needs: Needs) -> Inputs:
    return Inputs(
        step=jax.ShapeDtypeStruct((), np.int32),
        key=KEY_LIKE if needs.key else None,
        batch=jax.ShapeDtypeStruct((needs.batch_size,), np.int32) if needs.batch_size else None,
        noise=jax.ShapeDtypeStruct((needs.noise,), np.float32) if needs.noise else None,
    )


def _trace_group(
    problems: ProblemGroup, entry: str, first: int, steps: int, afresh: Afresh, selection: Selection
) -> Group:
    swept = {"arguments": problems.selection.placeholders(), "hypers": selection.placeholders()}
    scores: Any = ()

    def init(algorithm: Algorithm, _: Problem, seed: Any) -> dict[str, Tree]:
        return {"state": algorithm.init(seed)}

    def step(algorithm: Algorithm, _: Problem, state: Tree, **inputs: Any) -> dict[str, Tree]:
        state, info = algorithm.step(state, Inputs(**inputs))
        return {"state": state, "loss": info.loss, "evaluations": info.evaluations}

    def score(algorithm: Algorithm, problem: Problem, state: Tree, seed: Any) -> dict[str, Tree]:
        nonlocal scores
        scored = algorithm.score(state, seed)
        is_own = problem.own_step is not None
        scores = _from_step.directions(problem, list(scored)) if is_own else directions(problem)
        return {
            "scores": [scored[name] for name, _ in scores],
            "params": algorithm.params(state),
            "checked": algorithm.checked(state),
        }

    def attempt(state_like: Tree | None) -> Group:
        def traced(role: Callable[..., dict[str, Tree]], **likes: Tree) -> tuple[Traced, Any]:
            def function(
                arguments: Any, hypers: Any, shared: Tree, **given: Tree
            ) -> dict[str, Tree]:
                problem, own = problems.selection.build(arguments), selection.build(hypers)
                if problem.own_step is not None:
                    with afresh(problem, own):
                        algorithm = _from_step.from_step(problem, own, state_like)
                        return role(algorithm, problem, **given)
                operands: list[Tree] = []

                def share(_: Any, *needed: Tree) -> Tree:
                    operands.extend(needed)
                    return shared

                objective = Objective(problem, problems.user_params, afresh)
                algorithm = from_optax(objective, own, entry, steps, state_like, share)
                return {**role(algorithm, problem, **given), "operands": operands}

            return trace(function, **swept, shared=getattr(problems.forms, role.__name__), **likes)

        starting, start = traced(init, seed=KEY_LIKE)
        stepping, stepped = traced(
            step, state=start["state"], **_drawn_like(problems.needs)._asdict()
        )
        scoring, scored = traced(score, state=start["state"], seed=KEY_LIKE)
        counts = stepped["evaluations"] is not None
        return Group(
            problems=problems,
            configs=first + selection.indices(),
            hypers=selection.columns(),
            traced=Roles(starting, stepping, scoring),
            rules=Rules(scores, problems.is_function, counts_evaluations=counts),
            state=start["state"],
            params=scored["params"],
        )

    with jax.default_matmul_precision(problems.precision):
        return settle(attempt)


def merge(groups: Sequence[Group]) -> list[Group]:
    """Join groups that differ only in float constants, which become traced hypers.

    So a dict of fifty Adams, or a sweep over one of optax's schedules, compiles once.
    """
    alike: dict[Any, list[Group]] = {}
    for group in groups:
        graphs = tuple(
            (
                traced.graph.structure,
                tuple(x.tobytes() for x in traced.graph.literals.values() if x.dtype.kind != "f"),
                tuple(map(id, traced.constants)),
            )
            for traced in group.traced
        )
        alike.setdefault((graphs, group.rules), []).append(group)
    return [members[0] if len(members) == 1 else _join(members) for members in alike.values()]


def _join(groups: Sequence[Group]) -> Group:
    first, sizes = groups[0], [len(group.configs) for group in groups]
    columns = {}
    for role, graph in enumerate(first.graphs):
        for name in graph.literals:
            values = [group.traced[role].graph.literals[name] for group in groups]
            if len({value.tobytes() for value in values}) > 1:
                columns[role, name] = np.repeat(values, sizes, axis=0)

    def lift(role: int, traced: Traced) -> Traced:
        graph = traced.graph
        types, added = list(graph.types), []
        for owner, name in columns:
            if owner != role:  # Every graph takes every hyper, though one alone uses it.
                types.append(first.graphs[owner].types[name])
            added.append(name if owner == role else len(types) - 1)
        literals = {name: x for name, x in graph.literals.items() if name not in added}
        inputs = {**graph.inputs, "hypers": (*graph.inputs["hypers"], *added)}
        return traced._replace(graph=replace(graph, types=types, literals=literals, inputs=inputs))

    hypers = map(np.concatenate, zip(*(group.hypers for group in groups), strict=True))
    return replace(
        first,
        configs=np.concatenate([group.configs for group in groups]),
        hypers=[*hypers, *columns.values()],
        traced=Roles(*(lift(role, traced) for role, traced in enumerate(first.traced))),
    )
