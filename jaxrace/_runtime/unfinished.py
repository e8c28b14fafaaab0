"""What Ctrl-C, or an error in some of its runs, leaves of a race."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

if TYPE_CHECKING:
    from jaxrace._result.result import Result


class _Unfinished:
    _finished_runs: Callable[[], "Result | None"]

    @functools.cached_property
    def result(self) -> "Result | None":
        """The finished runs, as the largest set of them that has no gaps; None if there is none."""
        return self._finished_runs()


class Interrupted(_Unfinished, KeyboardInterrupt):
    """Ctrl-C stopped a race. In a notebook, `sys.last_value` is this exception."""

    def __init__(self, finished_runs: Callable[[], "Result | None"]) -> None:
        super().__init__("The race was stopped. Its finished runs are in `sys.last_value.result`.")
        self._finished_runs = finished_runs


class RunFailed(_Unfinished, jax.errors.JaxRuntimeError):
    """A callback raised in some runs."""

    def __init__(
        self, run: str, count: int, error: Exception, finished_runs: Callable[[], "Result | None"]
    ) -> None:
        lines = str(error).strip().splitlines()
        # JAX's message holds the callback's traceback, whose first unindented line is the cause.
        causes = (x for x in lines[1:] if x[:1].strip() and not x.startswith("Traceback"))
        others = f" At least {count - 1:,} more failed too." if count > 1 else ""
        super().__init__(
            f"{run} raised {next(causes, lines[0]).rstrip('.')}.{others} The finished runs are in "
            "this error's `result`."
        )
        self._finished_runs = finished_runs


def largest_block(places: Iterable[Any], runs: tuple[int, ...]) -> list[np.ndarray] | None:
    """Problems, configs and seeds of which every combination lies in one of `places`."""
    done = np.zeros(runs, bool)
    for place in places:
        done[place.problems, place.configs, place.seeds] = True
    # Seeds run in order, but one of them may have failed everywhere.
    order = np.flatnonzero(done.any(axis=(0, 1)))
    finished = np.logical_and.accumulate(done[..., order], axis=2).sum(axis=2)
    candidates = []
    for seeds in np.unique(finished[finished > 0]):
        rows = finished >= seeds
        fullest = rows[rows.sum(axis=1).argmax()], rows[rows.any(axis=1)].all(axis=0)
        for configs in (each for each in fullest if each.any()):
            problems = rows[:, configs].all(axis=1)
            candidates.append([np.flatnonzero(problems), np.flatnonzero(configs), order[:seeds]])
    return max(candidates, key=lambda axes: np.prod([len(x) for x in axes]), default=None)
