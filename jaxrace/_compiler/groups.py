"""Groups: runs that differ only in numbers, and so share their graphs."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxrace._algorithm import Better, Rules, Target
from jaxrace._compiler import hoist
from jaxrace._compiler.digest import digest
from jaxrace._compiler.graph import Builder, Graph
from jaxrace._compiler.hazards import Hazard, hazards_of
from jaxrace._compiler.selection import Selection
from jaxrace._compiler.trace import Traced
from jaxrace._compiler.watch import Watching
from jaxrace._forms import Tree, plain_likes, size_in_bytes
from jaxrace._random import Needs
from jaxrace.problems import Problem
from jaxrace.problems._disk import OnDisk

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
        examples: For each set, by its prefix: how many are scored, and how many it has, which is
            None for a sampler.
        settings: The arguments that all these problems have in common.
    """

    selection: Selection
    positions: np.ndarray
    arguments: list[np.ndarray]
    name: str
    needs: Needs
    target: Target | None
    shared: Roles[Traced] | None = None
    forms: Roles[Tree] = Roles(None, None, None)  # noqa: RUF009
    identity: tuple[Traced, ...] = ()
    user_params: Tree = None
    examples: tuple[tuple[str, tuple[int, int | None]], ...] = ()
    recording: Any = None  # replayed noise
    precision: str | None = None  # of matrix products, unless it is the device's default
    settings: Mapping[str, Any] = field(default_factory=dict)
    steps: int | None = None  # the problem's own budget
    scores: tuple[tuple[str, Better], ...] = ()
    is_exact: bool = False  # whether a step meets the very loss that is recorded
    examples_a_step: int = 0
    disk: OnDisk | None = None
    from_key: Graph | None = None  # what was taken out of the shared step, which gives `drawn`

    @property
    def is_function(self) -> bool:
        return self.shared is not None and not self.examples

    @property
    def digest(self) -> str | None:
        """None where its mathematics cannot be hashed, or exists only beside an entry."""
        facts: tuple[Any, ...] = self.positions, self.arguments, self.needs[:4], self.recording
        facts += () if self.disk is None else (self.disk.contents,)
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
    | step | state, step, key, batch, noise | state, loss, evaluations, [gradient, update] |
    | score | state, seed | scores, params, checked |

    Attributes:
        configs: Places on the result's config dimension.
        state, params: Their forms.
        differing: Leaves of the state that are known to differ between runs, when resuming.
        steps: The budget of each run.
    """

    problems: ProblemGroup
    configs: np.ndarray
    hypers: list[np.ndarray]
    traced: Roles[Traced]
    rules: Rules
    state: Tree
    params: Tree
    steps: int
    watching: Watching | None
    differing: frozenset[int] = frozenset()
    from_key: Graph | None = None  # as for problems, where the step is the user's own

    @property
    def rows(self) -> int:
        return len(self.problems.positions) * len(self.configs)

    @property
    def graphs(self) -> Roles[Graph]:
        return Roles(*(traced.graph for traced in self.traced))

    @property
    def digest(self) -> str | None:
        """Of its mathematics, without the swept values. Watching it changes nothing."""
        init, step, score = self.traced
        if self.watching:
            builder = Builder(step.graph)
            builder.ops = list(step.graph.ops)
            kept = {k: x for k, x in step.graph.outputs.items() if k not in ("gradient", "update")}
            step = step._replace(graph=builder.finish(step.graph.inputs, kept))
        return digest(init, step, score)

    @functools.cached_property
    def training_hazards(self) -> Hazard:
        return hazards_of(*(graph for role in Roles._fields for graph in self.graphs_for(role)))

    @functools.cached_property
    def hazards(self) -> Hazard:
        return self.training_hazards | hazards_of(*self.graphs_for("watch"))

    @property
    def aimed(self) -> str | None:
        """The score that has a target."""
        target = self.problems.target
        return None if target is None else target.metric or self.ranking_score

    @property
    def aims_every_step(self) -> bool:
        is_cheap = self.aimed == "loss" or not self.uses("score", "seed")
        return self.aimed is not None and self.rules.scored_every_step and is_cheap

    @property
    def ranking_score(self) -> str:
        names = [name for name, _ in self.rules.scores]
        return "val_loss" if self.problems.examples and "val_loss" in names else names[0]

    @property
    def needs(self) -> Needs:
        problems = self.problems
        read = (
            jax.tree.leaves(problems.disk.like(problems.needs.batch_size)) if problems.disk else ()
        )
        key = self.uses("step", "key")
        return problems.needs._replace(
            key=key, read=tuple(read), from_key=self.from_key or problems.from_key
        )

    @property
    def draws_anything(self) -> bool:
        return self.needs != Needs() or self.uses("init", "seed") or self.uses("score", "seed")

    @functools.cached_property
    def state_bytes(self) -> int:
        return size_in_bytes(plain_likes(self.state))

    @functools.cached_property
    def same(self) -> tuple[bool, ...]:
        """Which leaves of the state are the same in every run, as a step count is."""
        init, step, score = self.graphs

        def varying(graph: Graph, alike: Iterable[int]) -> set[int]:
            groups = (x for name, x in graph.inputs.items() if name not in ("constants", "step"))
            return graph.downstream({name for names in groups for name in names} - set(alike))

        differ = varying(init, ())
        same = [
            x not in differ and i not in self.differing for i, x in enumerate(init.outputs["state"])
        ]
        if self.rules.stops:  # A run that has stopped is scored on its own counts.
            read = {x for op in score.ops for x in op.inputs}.union(*score.outputs.values())
            same = [so and x not in read for so, x in zip(same, score.inputs["state"], strict=True)]
        while True:
            differ = varying(
                step, (x for x, so in zip(step.inputs["state"], same, strict=True) if so)
            )
            after = zip(same, step.outputs["state"], strict=True)
            if (still := [so and name not in differ for so, name in after]) == same:
                return tuple(same)
            same = still

    @property
    def own_leaves(self) -> Sequence[int]:
        """Where the leaves of `state` lie among those that the graphs take."""
        return range(len(self.same))

    def emptied(self) -> "Group":
        return replace(self, configs=self.configs[:0], hypers=[x[:0] for x in self.hypers])

    def drawing_ahead(self) -> "Group":
        """With an own step's draws taken out, as a loss's are when it is traced."""
        if self.problems.shared is not None:
            return self
        graph, from_key = hoist.without_draws(self.traced.step.graph)
        step = self.traced.step._replace(graph=graph)
        return replace(self, traced=self.traced._replace(step=step), from_key=from_key)

    def uses(self, role: str, inputs: str) -> bool:
        return any(graph.uses(inputs) for graph in self.graphs_for(role))

    def graphs_for(self, role: str) -> list[Graph]:
        """Its own, and the one that it shares."""
        if role == "watch":
            return [self.watching.traced.graph] if self.watching else []
        return [getattr(x, role).graph for x in (self.traced, self.problems.shared) if x]


def as_many_checked(leaves: Sequence[T], count: int) -> list[T]:
    """An entry that scores another point than its parameters checks both. Others check twice."""
    return [*leaves] * (count // max(len(leaves), 1))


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
        watch = group.watching.traced if group.watching else None
        watched = watch and (watch.graph, tuple(map(id, watch.constants)), group.watching[1:])  # type: ignore[index]
        alike.setdefault((graphs, group.rules, group.steps, watched), []).append(group)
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
