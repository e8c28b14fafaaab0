"""What a Result can still ask of the race that made it: parameters, and the loss for contours."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrace._engine import outputs, survey
from jaxrace._engine.cache import Settings
from jaxrace._engine.course import Course
from jaxrace._engine.execute import Execution
from jaxrace._engine.trace import from_leaves
from jaxrace._result.landscape import Frame, Landscape

_RESOLUTION = 256


class Source:
    """It answers from the traced graphs, so later edits to users' code change nothing."""

    def __init__(
        self,
        courses: Sequence[Course],
        execution: Execution,
        settings: Settings,
        kept: Sequence[Any] | None = None,
    ) -> None:
        """`kept` holds the race's problems, configs and seeds, if the Result has only some."""
        self._courses, self._execution, self._settings = courses, execution, settings
        self._kept = kept

    def final_params(self, problem: int, config: int, seed: int) -> Any:
        run = [self._in_race(axis, at) for axis, at in enumerate((problem, config, seed))]
        return self._as_tree(problem, self._execution.final_params(*run))

    def unflatten(self, problem: int, vector: np.ndarray) -> Any:
        sizes = [like.size for like in outputs.kept_leaves(self._locate(problem)[0])]
        return self._as_tree(problem, np.split(vector, np.cumsum(sizes)[:-1]))

    def landscape(self, problem: int, frame: Frame) -> Landscape | None:
        course, member = self._locate(problem)
        if not is_plane(course):
            return None
        with self._settings.applied():
            known = course.problem(member)
        minima = np.empty((0, 2)) if known.minimum is None else np.asarray(known.minimum)
        bounds = None if known.bounds is None else np.broadcast_to(known.bounds, (2, 2)).T
        low, high = frame(bounds, minima)
        x, y = np.linspace(low, high, _RESOLUTION).T
        points = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
        loss = survey.losses(course, member, points, self._settings)
        return Landscape(x, y, loss.reshape(len(y), len(x)), minima)

    def _in_race(self, axis: int, position: int) -> int:
        return position if self._kept is None else int(self._kept[axis][position])

    def _locate(self, problem: int) -> tuple[Course, int]:
        problem = self._in_race(0, problem)
        course = next(course for course in self._courses if problem in course.problems)
        return course, int(np.flatnonzero(course.problems == problem)[0])

    def _as_tree(self, problem: int, leaves: Sequence[np.ndarray]) -> Any:
        course = self._locate(problem)[0]
        arrays = [
            (leaf if like.dtype.kind == "c" else leaf.real).reshape(like.shape).astype(like.dtype)
            for leaf, like in zip(leaves, outputs.kept_leaves(course), strict=True)
        ]
        with self._settings.applied():
            return from_leaves(course.kept, jax.device_put(arrays))


def is_plane(course: Course) -> bool:
    leaves = jax.tree.leaves(course.params)
    is_real = all(leaf.dtype.kind == "f" for leaf in leaves)
    return course.is_function and is_real and sum(leaf.size for leaf in leaves) == 2
