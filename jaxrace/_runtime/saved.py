"""Runs as bytes, one row each, so that they can go on under any plan."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrace._algorithm import NEVER, RunState, Status, first_status
from jaxrace._compiler.groups import Group
from jaxrace._forms import size_in_bytes
from jaxrace._runtime.outputs import Place
from jaxrace._runtime.plan import Bundle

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

    def __init__(self, runs: tuple[int, int, int], step: Any = 0) -> None:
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


def pack(group: Group, state: Sequence[Any], status: Status) -> np.ndarray:
    """One group's runs, by (row, seed, byte). The step is kept apart."""
    runs = status.diverged.shape
    pairs = zip(status, _UNUSED, strict=True)
    fields = [np.full(runs, unused) if field is None else field for field, unused in pairs]
    whole = [
        np.broadcast_to(state[i], runs + state[i].shape) if group.same[i] else state[i]
        for i in group.own_leaves
    ]
    return to_bytes([*fields, *whole], runs)


def split(stored: np.ndarray, state_like: Sequence[Any]) -> tuple[Status, list[np.ndarray]]:
    leaves = from_bytes(stored, [*_UNUSED, *state_like])
    return Status(*leaves[: len(_UNUSED)]), leaves[len(_UNUSED) :]


def unpack(bundle: Bundle, stored: Sequence[np.ndarray], step: int, real: np.ndarray) -> RunState:
    """Undo `pack` for each part of a block, which may be larger. Runs not `real` are dead."""
    program, states, statuses = bundle.program, [], []
    axes = program.block.axes
    for part, group, own, is_real in zip(program.parts, bundle.groups, stored, real, strict=True):
        padding = [(0, size - have) for size, have in zip(axes, own.shape, strict=False)]
        likes = part.graphs.init.likes(part.graphs.init.outputs["state"])
        padded = np.pad(own, [*padding, (0, 0)])
        status, leaves = split(padded, [likes[i] for i in group.own_leaves])
        state = [np.zeros(axes + like.shape, like.dtype) for like in likes]
        for i, leaf in zip(group.own_leaves, leaves, strict=True):
            state[i] = leaf
        statuses.append(status._replace(diverged=np.where(is_real, status.diverged, np.int32(0))))
        # Runs that have ended stop counting steps.
        live = np.unravel_index(program.rules.going(statuses[-1]).argmax(), axes)
        states.append(part.map(np.asarray, lambda x, at=live: np.asarray(x[at]), state))
    fields = zip(first_status(program.rules), np.stack(statuses, axis=1), strict=True)
    return RunState(
        states, np.int32(step), Status(*(None if x is None else own for x, own in fields))
    )
