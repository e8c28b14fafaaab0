"""Evaluating a course's loss outside a race: at its start, and over a window for pictures."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._engine import cache
from jaxrace._engine.cache import Settings
from jaxrace._engine.compat import Style
from jaxrace._engine.course import Course
from jaxrace._engine.graph import Graph
from jaxrace._engine.hazards import Hazard, hazards


def starting_loss(course: Course, settings: Settings) -> float:
    """The loss at the start of the course's first problem, which must not be drawn."""
    inputs = course.start.constants, course.scores.constants, _arguments(course, 0)
    graphs = course.start.graph, course.scores.graph
    return float(_call(_loss_at_start, graphs, inputs, settings, "hasty"))


def losses(course: Course, member: int, points: np.ndarray, settings: Settings) -> np.ndarray:
    """A function's value at each row of `points`, which are flattened parameters."""
    points = points.astype(np.result_type(*(leaf.dtype for leaf in jax.tree.leaves(course.params))))
    inputs = course.scores.constants, _arguments(course, member), points
    return np.asarray(_call(_loss_at_points, course.scores.graph, inputs, settings, "all cores"))


def _arguments(course: Course, member: int) -> list[np.ndarray]:
    return [column[member] for column in course.arguments]


def _call(function: Any, static: Any, inputs: Any, settings: Settings, style: Style) -> jax.Array:
    compiled = cache.compiled(function, static, inputs, settings, style)
    with settings.applied():
        return compiled(*jax.device_put(inputs, settings.device))


def _loss_at_start(graphs: tuple[Graph, Graph], *inputs: Any) -> jax.Array:
    (start, scores), (start_constants, score_constants, arguments) = graphs, inputs
    params, model = start(start_constants, arguments, [None])
    return scores(score_constants, arguments, params, model)[0][0]


def _loss_at_points(scores: Graph, constants: Any, arguments: Any, points: jax.Array) -> jax.Array:
    kinds = [scores.types[name] for name in scores.inputs[2]]
    ends = np.cumsum([int(np.prod(kind.shape)) for kind in kinds])[:-1]

    def loss(point: jax.Array) -> jax.Array:
        pieces = zip(jnp.split(point, ends), kinds, strict=True)
        params = [piece.reshape(kind.shape).astype(kind.dtype) for piece, kind in pieces]
        return scores(constants, arguments, params, [])[0][0]

    is_alone = Hazard.UNBATCHABLE in hazards(scores)
    return jax.lax.map(loss, points, batch_size=None if is_alone else min(len(points), 1024))
