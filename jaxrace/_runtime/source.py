"""What a live Result can still ask of its race: parameters, and the loss for contours."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._compiler import cache
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.compat import Style
from jaxrace._compiler.graph import Graph
from jaxrace._compiler.groups import Group, ProblemGroup
from jaxrace._compiler.hazards import Hazard, hazards
from jaxrace._forms import Tree, from_leaves, plain_likes, reveal_objects
from jaxrace._result.landscape import Frame, Landscape
from jaxrace._result.names import Cost
from jaxrace._runtime import flops
from jaxrace._runtime.execute import Execution
from jaxrace._runtime.saved import Earlier
from jaxrace._runtime.timing import seconds_a_step

_RESOLUTION = 256


class Source:
    """It answers from the traced graphs, so later edits to users' code change nothing.

    Args:
        trunk: Where the runs began, if that was in an earlier race.
        kept: The race's problems, configs and seeds, if the Result has only some.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        execution: Execution,
        settings: Settings,
        trunk: Earlier | None,
        kept: Sequence[np.ndarray] | None,
    ) -> None:
        self._groups, self._execution, self._settings = groups, execution, settings
        self._trunk, self._kept = trunk, kept

    def final_params(self, problem: int, config: int, seed: int) -> Tree:
        run = [self._in_race(axis, at) for axis, at in enumerate((problem, config, seed))]
        group = self._group(problem, config)
        if not jax.tree.leaves(group.params):
            raise ValueError(
                "Nothing says which part of the state is the parameters. Give params= to "
                "Problem.from_step."
            )
        return self._as_tree(
            group, self._execution.final_params(run[0], run[1], run[2], self._trunk)
        )

    def unflatten(self, problem: int, config: int, vector: np.ndarray) -> Tree:
        group = self._group(problem, config)
        sizes = [like.size for like in plain_likes(group.params)]
        return self._as_tree(group, np.split(vector, np.cumsum(sizes)[:-1]))

    def cost(self, problem: int, config: int) -> Cost:
        group = self._group(problem, config)
        member = np.argmax(group.problems.positions == self._in_race(0, problem))
        row = member * len(group.configs) + np.argmax(group.configs == self._in_race(1, config))
        seconds = seconds_a_step(group, int(row), self._execution.seeds[0], self._settings)
        return Cost(flops.count(*group.graphs_for("step")), seconds)

    def landscape(self, problem: int, frame: Frame) -> Landscape | None:
        problems = self._on(problem)[0].problems
        leaves = jax.tree.leaves(problems.forms.init)
        count = sum(x.size for x in leaves)
        is_drawable = count in (1, 2) and all(x.dtype.kind == "f" for x in leaves)
        if problems.shared is None or not (problems.is_function and is_drawable):
            return None
        member = int(np.argmax(problems.positions == self._in_race(0, problem)))
        with self._settings.applied():
            known = problems.problem(member)
        minima = np.empty((0, count)) if known.minimum is None else np.asarray(known.minimum)
        bounds = None if known.bounds is None else np.broadcast_to(known.bounds, (count, 2)).T
        low, high = frame(bounds, minima)
        x, y, *_ = *np.linspace(low, high, _RESOLUTION).T, np.zeros(1)
        points = np.stack(np.meshgrid(x, y)[:count], axis=-1).reshape(-1, count)
        graph, constants = problems.shared.score
        inputs: Any = (
            constants,
            _arguments(problems, member),
            points.astype(np.result_type(*leaves)),
        )
        # A function with a key is drawn as seed 0 scores it, and one of the step as it ends.
        inputs += (
            {
                "seed": [np.zeros(2, np.uint32)],
                "taken": [np.int32(max(x.steps for x in self._on(problem)))],
            },
        )
        loss = _call(_loss_at_points, graph, inputs, self._settings, "all cores")
        return Landscape(x, y, np.asarray(loss).reshape(len(y), len(x)), minima)

    def _in_race(self, axis: int, position: int) -> int:
        return position if self._kept is None else int(self._kept[axis][position])

    def _on(self, problem: int) -> list[Group]:
        return [x for x in self._groups if self._in_race(0, problem) in x.problems.positions]

    def _group(self, problem: int, config: int) -> Group:
        return next(x for x in self._on(problem) if self._in_race(1, config) in x.configs)

    def _as_tree(self, group: Group, leaves: Sequence[np.ndarray]) -> Tree:
        arrays = [
            (leaf if like.dtype.kind == "c" else leaf.real).reshape(like.shape).astype(like.dtype)
            for leaf, like in zip(leaves, plain_likes(group.params), strict=True)
        ]
        with self._settings.applied():
            return reveal_objects(from_leaves(group.params, jax.device_put(arrays)))


def starting_loss(problems: ProblemGroup, settings: Settings) -> float | None:
    """The loss at the start of a lone problem; None if there are many starts, or no loss."""
    shared = problems.shared
    if (
        shared is None
        or problems.selection.sweep.size > 1
        or shared.init.graph.uses("seed")
        or shared.score.graph.uses("seed")
    ):
        return None
    inputs = shared.init.constants, shared.score.constants, _arguments(problems, 0)
    graphs = shared.init.graph.only("results"), shared.score.graph.only("loss")
    return float(_call(_loss_at_start, graphs, inputs, settings, "hasty"))


def _arguments(problems: ProblemGroup, member: int) -> list[np.ndarray]:
    return [column[member] for column in problems.arguments]


def _call(function: Any, static: Any, inputs: Any, settings: Settings, style: Style) -> jax.Array:
    compiled = cache.compiled(function, static, inputs, settings, style)
    with settings.applied():
        return compiled(*jax.device_put(inputs, settings.device))


def _loss_at_start(graphs: tuple[Graph, Graph], *inputs: Any) -> jax.Array:
    (init, score), (init_constants, constants, arguments) = graphs, inputs
    start = init(constants=init_constants, arguments=arguments)["results"]
    return score(constants=constants, arguments=arguments, operands=start, taken=[np.int32(0)])[
        "loss"
    ][0]


def _loss_at_points(
    score: Graph, constants: Any, arguments: Any, points: jax.Array, extras: Any
) -> jax.Array:
    likes = score.likes(score.inputs["operands"])
    ends = np.cumsum([math.prod(like.shape) for like in likes])[:-1]

    def loss(point: jax.Array) -> jax.Array:
        pieces = zip(jnp.split(point, ends), likes, strict=True)
        params = [piece.reshape(like.shape).astype(like.dtype) for piece, like in pieces]
        return score(constants=constants, arguments=arguments, operands=params, **extras)["loss"][0]

    is_alone = Hazard.UNBATCHABLE in hazards(score)
    return jax.lax.map(loss, points, batch_size=None if is_alone else min(len(points), 1024))
