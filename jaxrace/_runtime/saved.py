"""Runs as bytes, one row each, so that they can go on under any plan."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrace._algorithm import NEVER, RunState, Status
from jaxrace._compiler.program import Part, Shape
from jaxrace._forms import size_in_bytes
from jaxrace._runtime.outputs import Place

_UNUSED = Status(NEVER, NEVER, NEVER, NEVER, np.int32(0), np.int32(0))


class Saved(NamedTuple):
    """The states of some runs."""

    runs: np.ndarray  # their numbers in the race, ascending
    rows: np.ndarray  # where each lies in the table
    table: np.ndarray  # (row, byte)


class Earlier:
    """How far each run has come before this call, and its state there.

    Attributes:
        steps: By (problem, config, seed).
        saved: Where two hold a run, the later counts.
    """

    def __init__(self, runs: tuple[int, int, int], step: int = 0) -> None:
        self.steps, self.saved = np.full(runs, step, np.int32), list[Saved]()

    def states(self, place: Place, width: int) -> np.ndarray:
        """By (row, seed, byte); zeros for a run that has none."""
        numbers = place.numbers(self.steps.shape)[:, : place.seeds_run]
        states = np.zeros((*place.shape, width), np.uint8)
        for runs, rows, table in self.saved:
            at = np.minimum(runs.searchsorted(numbers), len(runs) - 1)
            held = runs[at] == numbers
            states[held, : table.shape[1]] = table[rows[at[held]], :width]
        return states


def to_bytes(arrays: Sequence[Any], leading: tuple[int, ...]) -> np.ndarray:
    """Arrays that begin with these axes, side by side along one more."""
    flat = (
        np.ascontiguousarray(x).reshape(*leading, math.prod(x.shape[len(leading) :]))
        for x in arrays
    )
    return np.concatenate([x.view(np.uint8) for x in flat], axis=-1)


def from_bytes(stored: np.ndarray, likes: Sequence[Any]) -> list[np.ndarray]:
    """Undo `to_bytes`, given each array's dtype and its shape after the leading axes."""
    pieces = np.split(stored, np.cumsum([size_in_bytes([like]) for like in likes]), axis=-1)
    pairs = zip(pieces, likes, strict=False)  # The last piece is padding.
    return [x.copy().view(like.dtype).reshape(*stored.shape[:-1], *like.shape) for x, like in pairs]


def pack(part: Part, run: RunState) -> np.ndarray:
    """By (row, seed, byte). The step is kept apart."""
    runs = run.status.diverged.shape
    whole = part.map(np.asarray, lambda x: np.broadcast_to(x, runs + x.shape), run)
    pairs = zip(whole.status, _UNUSED, strict=True)
    status = [np.full(runs, unused) if field is None else field for field, unused in pairs]
    return to_bytes([*status, *whole.state], runs)


def split(stored: np.ndarray, state_like: Sequence[Any]) -> tuple[Status, list[np.ndarray]]:
    leaves = from_bytes(stored, [*_UNUSED, *state_like])
    return Status(*leaves[: len(_UNUSED)]), leaves[len(_UNUSED) :]


def unpack(part: Part, block: Shape, stored: np.ndarray, step: int, real: np.ndarray) -> RunState:
    """Undo `pack`, for a block that may be larger. Runs that are not `real` are dead."""
    padding = [(0, size - have) for size, have in zip(block.axes, stored.shape, strict=False)]
    init, like = part.graphs.init, part.run_like(block)
    status, state = split(np.pad(stored, [*padding, (0, 0)]), init.likes(init.outputs["state"]))
    status = status._replace(diverged=np.where(real, status.diverged, np.int32(0)))
    live = np.unravel_index(status.alive.argmax(), block.axes)  # Dead runs stop counting steps.
    return RunState(
        [np.asarray(x[live]) if same else x for x, same in zip(state, part.same, strict=True)],
        np.int32(step),
        Status(*(None if used is None else x for x, used in zip(status, like.status, strict=True))),
    )
