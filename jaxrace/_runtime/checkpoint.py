"""Storing a running race in its folder, run by run, and taking it up from there."""

import secrets
import time
from collections.abc import Callable, Sequence

import numpy as np

from jaxrace._result.folder import FINISHED, RUNNING, Folder, Piece
from jaxrace._runtime.block import Block
from jaxrace._runtime.execute import Execution, Task
from jaxrace._runtime.outputs import Arrays, Place
from jaxrace._runtime.plan import steering
from jaxrace._runtime.saved import Earlier, Saved

# Times the usual wait. By default, writing then takes a fortieth of the time at most.
_WAIT_PER_WRITE = 20
_PIECE_BYTES = 32 << 20


class _Clock:
    """Says when it is time to write again."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, time.monotonic() + seconds

    def when_due(self, write: Callable[[], None]) -> None:
        if (began := time.monotonic()) >= self._due:
            write()
            ended = time.monotonic()
            self._due = ended + self._seconds * max(1, _WAIT_PER_WRITE * (ended - began))


class Checkpoint:
    """Finished jobs go into pieces that never change; a running job has one piece of its own.

    It begins by filling in `arrays` and `execution` with what the folder holds.
    """

    def __init__(self, folder: Folder, execution: Execution, arrays: Arrays) -> None:
        self._folder, self._execution, self._arrays = folder, execution, arrays
        self._shape = next(iter(arrays.values())).shape[:3]
        self._end = int(max(job.timeline.record[-1] for job in execution.jobs))
        self._seconds = steering.get().store_seconds
        self._clock, self._clocks = _Clock(self._seconds), dict[int, _Clock]()
        self._token = secrets.token_hex(8)
        self._stored = np.zeros(len(execution.jobs), bool)
        self._running: dict[str, np.ndarray] = {}  # the runs of each piece that is still needed
        self._is_stored = np.zeros(self._shape, bool)  # for each run, in a finished piece
        if folder.names():
            self._restore()

    def offer(
        self, job: int, step: int, done: Sequence[Block], running: Sequence[Block], wait: Task
    ) -> None:
        """Store a job that is under way, if that is due."""

        def write() -> None:
            wait()
            pieces = [self._piece(place, self._end) for block in done for place in block.places]
            for block in running:
                parts = zip(block.places, block.states(), strict=True)
                pieces += [self._piece(place, step, states) for place, states in parts]
            self._folder.write(
                name := f"{RUNNING}{self._token}-{job}", whole := Piece.joined(pieces)
            )
            self._running[name] = whole.runs

        self._clocks.setdefault(job, _Clock(self._seconds)).when_due(write)

    def poll(self) -> None:
        self._clock.when_due(self.flush)
        self._folder.release_memory()

    def flush(self) -> None:
        """Store every job that has finished since the last time."""
        execution, pieces, size = self._execution, dict[int, Piece](), 0
        waiting = np.flatnonzero(execution.finished & ~self._stored).tolist()
        for job in waiting:
            pieces[job] = self._piece(execution.place(execution.jobs[job]), self._end)
            size += sum(values.nbytes for values in pieces[job].outputs.values())
            if size >= _PIECE_BYTES or job == waiting[-1]:
                whole = Piece.joined(list(pieces.values()))
                self._folder.write(f"{FINISHED}{secrets.token_hex(8)}", whole)
                self._stored[list(pieces)] = self._is_stored.flat[whole.runs] = True
                self._folder.release_memory()
                pieces, size = {}, 0
        self._forget(lambda name, runs: self._is_stored.flat[runs].all())

    def _restore(self) -> None:
        execution, starts = self._execution, self._execution.earlier
        earlier = Earlier(self._shape, 0 if starts is None else starts.steps)
        earlier.saved += [] if starts is None else starts.saved
        timelines = {id(job.timeline): job.timeline for job in execution.jobs}.values()
        reached, budgets = {}, np.zeros(self._shape[:2], int)
        for job in execution.jobs:
            budgets[execution.place(job)[:2]] = job.timeline.record[-1]
        for name, piece in self._folder.pieces(list(self._arrays)):
            if name.startswith(FINISHED):
                self._is_stored.flat[piece.runs] = True
            else:
                self._running[name], reached[name] = piece.runs, piece.steps
            # An accelerator's plan may take whole strides only.
            ends = np.unique(budgets.flat[piece.runs // self._shape[2]])
            own = [timeline for timeline in timelines if timeline.record[-1] in ends]
            if all(x.can_start_at(step) for step in np.unique(piece.steps) for x in own):
                rows = piece.fill(self._arrays, earlier.steps)
                if piece.states.size and len(rows):
                    rows = rows[piece.runs[rows].argsort()]
                    earlier.saved.append(Saved(piece.runs[rows], rows, piece.states))
            self._folder.release_memory()
        self._forget(lambda name, runs: (reached[name] < earlier.steps.flat[runs]).all())
        execution.earlier = earlier
        for index, place in enumerate(map(execution.place, execution.jobs)):
            execution.finished[index] = (place.read(earlier.steps) == self._end).all()
            self._stored[index] = place.read(self._is_stored).all()

    def _forget(self, is_superseded: Callable[[str, np.ndarray], object]) -> None:
        for name in [x for x, runs in list(self._running.items()) if is_superseded(x, runs)]:
            self._folder.remove(name)
            del self._running[name]

    def _piece(self, place: Place, step: int, states: np.ndarray | None = None) -> Piece:
        numbers = place.numbers(self._shape)
        wanted = np.broadcast_to(True if place.wanted is None else place.wanted, numbers.shape)

        def rows(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values, numbers.shape + values.shape[2:])[wanted]

        return Piece(
            runs=(runs := numbers[wanted]),
            steps=np.full(len(runs), step, np.int32),
            outputs={name: rows(place.read(array)) for name, array in self._arrays.items()},
            states=np.zeros((len(runs), 0), np.uint8) if states is None else rows(states),
        )
