"""The variables that a race fills, and where runs lie in them."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrace._compiler.groups import Group
from jaxrace._forms import plain_likes
from jaxrace._result.names import (
    BUDGET,
    DIVERGED,
    EVALUATIONS,
    EVALUATIONS_SO_FAR,
    EVALUATIONS_TO_TARGET,
    FINAL,
    OVERFLOWED,
    PATH,
    REACHED,
    STATE,
    STATE_FORM,
    Output,
    value_dims,
)

Arrays = Mapping[str, np.ndarray]  # by name, each with the axes (problem, config, seed, ...)

STATUS_BYTES = 24  # a stored state begins with the six int32 of its Status


def declare(groups: Sequence[Group], records: int, keep: Collection[str]) -> list[Output]:
    """What is stored for each run."""
    better: dict[str, Any] = {}
    for name, way in dict.fromkeys(pair for group in groups for pair in group.rules.scores):
        if better.setdefault(name, way) != way:
            raise ValueError(f"The problems disagree on which way {name!r} is better.")
    graphs = (group.graphs.score for group in groups)
    dtype = np.result_type(
        np.float32, *{x.dtype for graph in graphs for x in graph.likes(graph.outputs["scores"])}
    )
    outputs = [
        Output(name, (records,), dtype, ("step",), way or "unknown") for name, way in better.items()
    ]
    for name, like in watched_likes(groups).items():
        dims = "step", *value_dims(name, like.ndim)
        outputs.append(
            Output(name, (records, *like.shape), like.dtype, dims, None if like.ndim else "unknown")
        )
    has_target = groups[0].aimed is not None
    counts = any(group.rules.counts_evaluations for group in groups)
    outputs += [DIVERGED, OVERFLOWED, *[REACHED] * has_target, *[EVALUATIONS] * counts]
    outputs += [EVALUATIONS_TO_TARGET] * (has_target and counts)
    outputs += [EVALUATIONS_SO_FAR._replace(shape=(records,))] * counts
    outputs += [BUDGET] * any(group.steps != groups[0].steps for group in groups)
    if "path" in keep or "final" in keep:
        kept = plain_likes(groups[0].params)
        size = sum(leaf.size for leaf in kept)
        dtype = np.result_type(np.float32, *(x.dtype for x in kept if x.dtype.itemsize >= 4))
        output, shape = (PATH, (records, size)) if "path" in keep else (FINAL, (size,))
        outputs.append(output._replace(shape=shape, dtype=dtype))
    if "state" in keep:
        width = STATUS_BYTES + max(group.state_bytes for group in groups)
        outputs += [STATE._replace(shape=(width,)), STATE_FORM]
    return outputs


def watched_likes(groups: Sequence[Group]) -> dict[str, Any]:
    """The form of each watched value, which must be the same wherever it is not None."""
    found: dict[str, Any] = {}
    for watching in (group.watching for group in groups if group.watching):
        for name, like in watching.likes.items():
            if name not in watching.absent and found.setdefault(name, like).shape != like.shape:
                raise ValueError(
                    f"The watched value {name!r} has shape {found[name].shape} in some runs and "
                    f"{like.shape} in others. Give it one shape, or return None where it lacks it."
                )
    every = {
        name: x for group in groups if group.watching for name, x in group.watching.likes.items()
    }
    return every | found


def leaves(tree: Any) -> list[tuple[tuple[str | int, ...], tuple[int, ...], str]]:
    """The key path, shape and dtype of each leaf."""

    def label(key: Any) -> str | int:
        found = next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))
        return found if isinstance(found, int) else str(found)

    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return [
        (tuple(map(label, path)), like.shape, like.dtype.name)
        for path, like in zip(paths, plain_likes(tree), strict=True)
    ]


def state_form(group: Group) -> str:
    return json.dumps(leaves(group.state))


class Place(NamedTuple):
    """Where some runs lie in the outputs: rows by seeds."""

    problems: np.ndarray  # for each row
    configs: np.ndarray
    seeds: slice
    seeds_run: int  # 1 if one seed stands for all
    wanted: np.ndarray | None = None  # which of them to write; by default all

    @classmethod
    def joined(cls, places: Sequence["Place"]) -> "Place":
        problems, configs = (np.concatenate([place[i] for place in places]) for i in (0, 1))
        return cls(problems, configs, places[0].seeds, places[0].seeds_run)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.configs), self.seeds_run

    def trim(self, values: Any) -> np.ndarray:
        """A block's values without those of its padding."""
        return np.asarray(values)[: len(self.configs), : self.seeds_run]

    def write(self, array: np.ndarray, values: Any, *rest: slice) -> None:
        values, index = (
            self.trim(values) if np.ndim(values) else values,
            self._index(self.seeds, rest),
        )
        if self.wanted is not None:
            old = array[index]
            values = np.where(np.expand_dims(self.wanted, tuple(range(2, old.ndim))), values, old)
        array[index] = values

    def read(self, array: np.ndarray, *rest: int) -> np.ndarray:
        return array[self._index(slice(self.seeds.start, self.seeds.start + self.seeds_run), rest)]

    def numbers(self, runs: tuple[int, ...]) -> np.ndarray:
        """Each run's number in a race of this shape, for every seed that it stands for."""
        rows = self.problems * runs[1] + self.configs
        return rows[:, None] * runs[2] + np.arange(self.seeds.start, self.seeds.stop)

    def _index(self, seeds: slice, rest: Sequence[Any]) -> tuple[Any, ...]:
        """Rows mostly lie side by side, and a slice copies faster than a list of them."""
        problems, configs = self.problems, self.configs
        if len(configs) > 64 and (problems == problems[0]).all() and (np.diff(configs) == 1).all():
            return problems[0], slice(configs[0], configs[-1] + 1), seeds, *rest
        return problems, configs, seeds, *rest
