"""Tracing a race's problems and entries into groups."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrace import _from_step
from jaxrace._algorithm import Algorithm, Inputs, Rules, Target
from jaxrace._arguments import is_traced, name_of, whole_number
from jaxrace._budgets import Budgets, given_to, settings_of
from jaxrace._compiler import faithful, hoist
from jaxrace._compiler.groups import Group, ProblemGroup, Roles
from jaxrace._compiler.selection import Selection, trace_selections
from jaxrace._compiler.trace import Afresh, Traced, trace
from jaxrace._compiler.watch import Watch, trace_watch
from jaxrace._forms import Tree, like, settle
from jaxrace._from_optax import from_optax
from jaxrace._objective import Objective, initial, matmul_precision, to_master
from jaxrace._random import KEY_LIKE, Needs, check_length
from jaxrace._sweep import Sweep
from jaxrace.problems import Problem, _data
from jaxrace.problems._disk import OnDisk
from jaxrace.problems._noise import Replay

_STEP_LIKE = jax.ShapeDtypeStruct((), np.int32)
_MOST_BUDGETS = 1024  # of one entry. Each is traced and planned apart.


class Brief(NamedTuple):
    """What a race asks of all its runs."""

    entries: Mapping[str, Sweep]
    budgets: Budgets
    watch: Watch | None
    stops: bool
    afresh: Afresh
    known: dict[Hashable, Any] | None = None  # what a study's earlier races have traced


def trace_problems(
    sweep: Sweep, first: int, target: Target | None, brief: Brief
) -> list[ProblemGroup]:
    """The groups of one sweep of problems, whose first has that position."""

    def trace_one(selection: Selection) -> ProblemGroup:
        problems = _trace_problem(selection, first, target, brief)
        if problems.shared is not None or not is_swept:
            return problems
        # An own step runs only with an entry, so one configuration of each static group stands in.
        traces = (
            _trace_group(problems, name, 0, steps, brief, probe.pinned(probe.traced))
            for name in brief.entries
            for part, steps in _by_budget(problems, name, brief)
            for probe, _ in trace_selections(
                part, lambda _: None, lambda *_: True, builds_all=False
            )
        )
        return replace(problems, identity=tuple(x for group in traces for x in group.traced))

    def agree(traced: ProblemGroup, plain: ProblemGroup, values: list[Any]) -> bool:
        facts = [(x.needs, x.steps, len(x.identity)) for x in (traced, plain)]
        return facts[0] == facts[1] and _agree(traced.identity, plain.identity, "arguments", values)

    is_swept, entries = bool(sweep.axes), brief.entries.items()
    read = {x for name, own in entries for x in (*brief.budgets.reads(name), *own.given.values())}
    # A factory of problems may load data, so it is called only for the extreme values.
    parts = Selection.of(sweep).with_static(read)
    known = None if brief.known is None else brief.known.setdefault("problem", {})
    return [x for part in parts for _, x in trace_selections(part, trace_one, agree, False, known)]


def trace_entry(problems: ProblemGroup, name: str, first: int, brief: Brief) -> list[Group]:
    """The groups of one entry, whose first configuration has that position."""

    def agree(traced: Group, plain: Group, values: list[Any]) -> bool:
        return _agree(traced.traced, plain.traced, "hypers", values)

    found = []
    for part, steps in _by_budget(problems, name, brief):
        check_length(problems.needs, steps)
        trace_one = functools.partial(_trace_group, problems, name, first, steps, brief)
        # A study has one problem, so of what is given only the whole budget can differ.
        given = brief.entries[name].given.items()
        key = name, steps, *(part.sweep.constants[x] for x, source in given if source == "steps")
        known = None if brief.known is None else brief.known.setdefault(key, {})
        found += [
            replace(group, configs=first + own.indices(), hypers=own.columns())
            for own, group in trace_selections(part, trace_one, agree, True, known)
        ]
    return found


def _by_budget(problems: ProblemGroup, name: str, brief: Brief) -> Iterator[tuple[Selection, int]]:
    """An entry's configurations in parts that have one budget each, with what they are `given`."""
    sweep, budgets = brief.entries[name], brief.budgets
    try:
        parts = Selection.of(sweep).with_static(budgets.reads(name), _MOST_BUDGETS)
    except ValueError:
        raise ValueError(
            f"steps depends on arguments that take over {_MOST_BUDGETS:,} values. Sweep fewer."
        ) from None
    for part in parts:
        arguments = {**problems.settings, **dict.fromkeys(sweep.swept), **sweep.constants}
        steps = budgets.whole(name, {**arguments, **part.static}, problems.steps)
        constants = {**sweep.constants, **given_to(sweep, problems.settings, steps)}
        whole = replace(sweep, constants=constants, given={})
        yield Selection(whole, part.positions, {}), budgets.shortened(steps)


def _agree(traced: Iterable[Traced], plain: Iterable[Traced], group: str, values: Any) -> bool:
    return all(faithful.agree(*pair, group, values) for pair in zip(traced, plain, strict=True))


def _trace_problem(
    selection: Selection, first: int, target: Target | None, brief: Brief
) -> ProblemGroup:
    positions, afresh = first + selection.indices(), brief.afresh
    found = ProblemGroup(selection, positions, selection.columns(), "", Needs(key=True), target)
    extras: dict[str, dict[str, Tree]] = {}  # Graphs take these only if the problem uses them.

    def init(arguments: Any, seed: Any) -> dict[str, Tree]:
        nonlocal found
        problem = _build(found, arguments)
        if not isinstance(problem, Problem):
            raise TypeError(f"A Problem is needed, not {type(problem).__name__}.")
        is_named_by_tracers = "Tracer" in problem.name
        name = name_of(selection.sweep.factory) if is_named_by_tracers else problem.name
        found = replace(
            found,
            name=name,
            precision=matmul_precision(problem),
            settings=settings_of(
                problem, brief.budgets.known, selection.sweep.constants, selection.static
            ),
            steps=problem.steps
            if problem.steps is None
            else whole_number("Problem.steps", problem.steps),
        )
        if problem.own_step is not None:
            return {}
        recording = problem.noise.draws if isinstance(problem.noise, Replay) else None
        if is_traced(recording):
            raise TypeError("Replayed noise cannot depend on a traced argument.")
        with afresh(problem), jax.default_matmul_precision(found.precision):
            params, model = initial(problem, seed)
        user_params, sizes = jax.tree.map(like, params), dict(problem.set_sizes)
        scored = problem.scored.items() if sizes else ()
        counts = {
            x: problem.draws or 0 if rows is None else _data.length(rows) for x, rows in scored
        }
        extras["step"] = {"step": _STEP_LIKE} if problem._asks_for("step") else {}
        wanted = ("key", "seed", KEY_LIKE), ("step", "taken", _STEP_LIKE)
        extras["score"] = {group: x for name, group, x in wanted if problem._is_scored_with(name)}
        found = replace(
            found,
            needs=Objective(problem, user_params).needs,
            user_params=user_params,
            examples=tuple((prefix, (count, sizes[prefix])) for prefix, count in counts.items()),
            is_exact=problem._is_exact,
            examples_a_step=problem._examples_a_step,
            disk=problem.data if isinstance(problem.data, OnDisk) else None,
            recording=recording,
        )
        return {"results": (to_master(params), model)}

    def objective(arguments: Any) -> Objective:
        return Objective(_build(found, arguments), found.user_params, afresh)

    def step(
        arguments: Any, operands: Any, key: Any, batch: Any, step: Any = None
    ) -> dict[str, Tree]:
        params, model = operands
        results = objective(arguments).gradient(params, model, Inputs(step, key, batch))
        return {"results": results, "loss": results[0], "gradient": results[1]}

    def score(arguments: Any, operands: Any, seed: Any = None, taken: Any = None) -> Any:
        nonlocal found
        params, model = operands
        directed = objective(arguments).directed(params, model, seed, taken)
        found, scores = (
            replace(found, scores=tuple(directed)),
            {k: x for (k, _), x in directed.items()},
        )
        return {"results": scores, "scores": list(scores.values()), "loss": scores["loss"]}

    def add_noise(arguments: Any, gradient: Any, noise: Any) -> dict[str, Tree]:
        return {"gradient": objective(arguments).with_noise(gradient, noise)}

    arguments = selection.placeholders()
    starting, start = trace(init, arguments=arguments, seed=KEY_LIKE)
    if not start:
        return found
    given, drawn = {"arguments": arguments, "operands": start["results"]}, _drawn_like(found)
    with jax.default_matmul_precision(found.precision):
        scoring, scores = trace(score, **given, **extras["score"])
        stepping, stepped = trace(step, **given, key=drawn.key, batch=drawn.batch, **extras["step"])
    gradient = None if drawn.noise is None else stepped["gradient"]
    noising, _ = trace(add_noise, arguments=arguments, gradient=gradient, noise=drawn.noise)
    rest, from_key = hoist.without_draws(stepping.graph)
    return replace(
        found,
        from_key=from_key,
        shared=Roles(starting, stepping._replace(graph=rest), scoring),
        forms=Roles(start["results"], stepped["results"], scores["results"]),
        identity=(starting, stepping, scoring, noising),
    )


def _build(problems: ProblemGroup, arguments: Any) -> Any:
    """One of the problems. A function records its gradient's norm if that has the target."""
    problem = problems.selection.build(arguments)
    is_wanted = problems.target is not None and problems.target.metric == "grad_norm"
    return (
        replace(problem, records_grad_norm=True)
        if is_wanted and isinstance(problem, Problem)
        else problem
    )


def _drawn_like(problems: ProblemGroup) -> Inputs:
    needs = problems.needs
    rows = jax.ShapeDtypeStruct((needs.batch_size,), np.int32) if needs.batch_size else None
    return Inputs(
        step=_STEP_LIKE,
        key=KEY_LIKE if needs.key else None,
        batch=problems.disk.like(needs.batch_size) if problems.disk else rows,
        noise=jax.ShapeDtypeStruct((needs.noise,), np.float32) if needs.noise else None,
    )


def _trace_group(
    problems: ProblemGroup, entry: str, first: int, steps: int, brief: Brief, selection: Selection
) -> Group:
    afresh = brief.afresh
    swept = {"arguments": problems.selection.placeholders(), "hypers": selection.placeholders()}
    scores: Any = ()

    def init(algorithm: Algorithm, _: Problem, seed: Any) -> dict[str, Tree]:
        return {"state": algorithm.init(seed)}

    def step(algorithm: Algorithm, _: Problem, state: Tree, **inputs: Any) -> dict[str, Tree]:
        state, info = algorithm.step(state, Inputs(**inputs))
        shown = {"gradient": info.gradient, "update": info.update} if brief.watch else {}
        return {"state": state, "loss": info.loss, "evaluations": info.evaluations, **shown}

    def score(algorithm: Algorithm, problem: Problem, state: Tree, seed: Any) -> dict[str, Tree]:
        nonlocal scores
        scored = algorithm.score(state, seed, None)
        is_own = problem.own_step is not None
        scores = _from_step.directions(problem, list(scored)) if is_own else problems.scores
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
        stepping, stepped = traced(step, state=start["state"], **_drawn_like(problems)._asdict())
        scoring, scored = traced(score, state=start["state"], seed=KEY_LIKE)
        counts, watching = stepped["evaluations"] is not None, None
        if brief.watch:
            with afresh(brief.watch):
                watching = trace_watch(brief.watch, problems.user_params, stepped)
        return Group(
            problems=problems,
            configs=first + selection.indices(),
            hypers=selection.columns(),
            traced=Roles(starting, stepping, scoring),
            rules=Rules(scores, problems.is_exact, counts_evaluations=counts, stops=brief.stops),
            steps=steps,
            watching=watching,
            state=start["state"],
            params=scored["params"],
        )

    with jax.default_matmul_precision(problems.precision):
        return settle(attempt)
