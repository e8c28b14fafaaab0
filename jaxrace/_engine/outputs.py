"""The arrays that a race fills, and how a block's results find their places in them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrace._engine.cost import size_in_bytes
from jaxrace._engine.course import Course
from jaxrace._engine.graph import Type
from jaxrace._engine.trace import plain_like
from jaxrace._engine.watch import NEVER

DIVERGED, OVERFLOWED, REACHED = "diverged_at", "overflowed", "steps_to_target"
EVALUATIONS, EVALUATIONS_TO_TARGET = "gradient_evaluations", "evaluations_to_target"
PATH, FINAL = "params", "final_params"


class Place(NamedTuple):
    """Where one part of a block lies in the outputs."""

    problems: np.ndarray  # for each row
    configs: np.ndarray
    seeds: slice
    seeds_run: int  # 1 if one seed stands for all

    def write(self, array: np.ndarray, values: Any, *rest: slice) -> None:
        if np.ndim(values):
            values = values[: len(self.configs), : self.seeds_run]
        array[(*self._rows(), self.seeds, *rest)] = values

    def take(self, array: np.ndarray, *rest: int) -> np.ndarray:
        seeds = slice(self.seeds.start, self.seeds.start + self.seeds_run)
        return array[(*self._rows(), seeds, *rest)]

    def _rows(self) -> tuple[Any, Any]:
        """Rows mostly lie side by side, and a slice copies faster than a list of them."""
        problems, configs = self.problems, self.configs
        if len(configs) > 64 and (problems == problems[0]).all() and (np.diff(configs) == 1).all():
            return problems[0], slice(configs[0], configs[-1] + 1)
        return problems, configs

    def read(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """All that is stored here, as bytes."""
        return to_bytes([self.take(x) for x in arrays.values()])

    def restore(self, arrays: Mapping[str, np.ndarray], stored: np.ndarray) -> None:
        """Put back what `read` gave."""
        for array, values in zip(
            arrays.values(), from_bytes(stored, self.likes(arrays)), strict=False
        ):
            self.write(array, values)

    def likes(self, arrays: Mapping[str, np.ndarray]) -> list[Type]:
        runs = len(self.configs), self.seeds_run
        return [Type(runs + array.shape[3:], array.dtype) for array in arrays.values()]


def to_bytes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays])


def from_bytes(stored: np.ndarray, likes: Sequence[Any]) -> list[np.ndarray]:
    """Arrays like `likes` from the front of `stored`, and then the bytes that are left."""
    *pieces, rest = np.split(stored, np.cumsum([size_in_bytes([like]) for like in likes]))
    pairs = zip(pieces, likes, strict=True)
    return [*(piece.copy().view(like.dtype).reshape(like.shape) for piece, like in pairs), rest]


def layout(
    courses: Sequence[Course], records: int, keep: str, has_target: bool, evaluates: bool
) -> dict[str, jax.ShapeDtypeStruct]:
    """What is stored for each run."""
    dtype = np.result_type(*(course.loss.dtype for course in courses))
    names = [name for course in courses for name in course.directions]
    stored = dict.fromkeys(names, jax.ShapeDtypeStruct((records,), dtype))
    stored[DIVERGED] = jax.ShapeDtypeStruct((), np.int32)
    stored[OVERFLOWED] = jax.ShapeDtypeStruct((), bool)
    counts = {REACHED: has_target, EVALUATIONS: evaluates}
    for name, wanted in {**counts, EVALUATIONS_TO_TARGET: has_target and evaluates}.items():
        if wanted:
            stored[name] = jax.ShapeDtypeStruct((), np.float64)
    if keep != "none":
        kept = kept_leaves(courses[0])
        size = sum(leaf.size for leaf in kept)
        dtype = np.result_type(*(_storable(leaf.dtype) for leaf in kept))
        name, shape = (PATH, (records, size)) if keep == "path" else (FINAL, (size,))
        stored[name] = jax.ShapeDtypeStruct(shape, dtype)
    return stored


def kept_leaves(course: Course) -> list[jax.ShapeDtypeStruct]:
    return [plain_like(leaf) for leaf in jax.tree.leaves(course.kept)]


def leaves(course: Course) -> list[tuple[tuple[str | int, ...], tuple[int, ...], str]]:
    """The key path, shape and dtype of each leaf that a race can keep."""

    def label(key: Any) -> str | int:
        found = next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))
        return found if isinstance(found, int) else str(found)

    paths = [path for path, _ in jax.tree.leaves_with_path(course.kept)]
    return [
        (tuple(map(label, path)), like.shape, like.dtype.name)
        for path, like in zip(paths, kept_leaves(course), strict=True)
    ]


def coordinates(arrays: Sequence[np.ndarray], rank: int) -> Iterator[tuple[np.ndarray, slice]]:
    """Each leaf flattened after its first `rank` axes, with its range of coordinates."""
    offset = 0
    for leaf in arrays:
        width = int(np.prod(leaf.shape[rank:]))
        yield leaf.reshape(*leaf.shape[:rank], width), slice(offset, offset + width)
        offset += width


def diverged_at(diverged: np.ndarray) -> np.ndarray:
    return np.where(diverged == NEVER, -1, diverged)


def steps_to_target(reached: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    return np.where(reached < diverged, reached, np.inf)


def _storable(dtype: Any) -> np.dtype:
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype
