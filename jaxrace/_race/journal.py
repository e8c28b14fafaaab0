"""Storing a running race in a checkpoint's folder, and taking it up from there."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxrace._engine import cost
from jaxrace._engine.digest import digest
from jaxrace._engine.execute import Execution, Snapshot
from jaxrace._result.checkpoint import Folder

_INTERVAL_SECONDS = 2.0
_WAIT_PER_WRITE = 40  # so that writing takes a fortieth of the time, at most
_PIECE_BYTES = 32 << 20


class _Clock:
    """Says when it is time to write again."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _INTERVAL_SECONDS

    def when_due(self, write: Callable[[], None]) -> None:
        if (began := time.monotonic()) >= self._due:
            write()
            ended = time.monotonic()
            self._due = ended + max(_INTERVAL_SECONDS, _WAIT_PER_WRITE * (ended - began))


class Journal:
    """Finished jobs go into pieces that never change; a running job has one file of its own."""

    def __init__(self, folder: Folder, execution: Execution, arrays: Mapping[str, np.ndarray]):
        self._folder, self._execution, self._arrays = folder, execution, arrays
        self._stored = np.zeros(len(execution.jobs), bool)
        self._job_clocks: dict[int, _Clock] = {}
        self._clock = _Clock()
        # Another plan would number its jobs differently, so its files have other names.
        self._plan = str(digest([job.outline for job in execution.jobs]))[:8]
        self._running = set(folder.names(f"{self._plan}-running-"))

    def restore(self, wanted: Sequence[int]) -> None:
        """Fill in those of the `wanted` jobs that are stored whole."""
        for name in self._folder.names(f"{self._plan}-finished-"):
            piece = self._folder.read(name)
            if piece is None or piece.keys() != {"jobs", "outputs"}:
                continue
            remaining = piece["outputs"]
            for job in piece["jobs"].tolist():
                place = self._execution.place(job)
                stored, remaining = np.split(
                    remaining, [cost.size_in_bytes(place.likes(self._arrays))]
                )
                if job in wanted:
                    place.restore(self._arrays, stored)
                    self._stored[job] = self._execution.finished[job] = True
            self._folder.release_memory()

    def resume(self, job: int) -> Snapshot | None:
        self._job_clocks[job] = _Clock()
        name = self._running_name(job)
        stored = self._folder.read(name) if name in self._running else None
        if stored is None or stored.keys() != set(Snapshot._fields):
            return None
        return Snapshot(int(stored.pop("step")), **stored)

    def offer(self, job: int, snapshot: Callable[[], Snapshot]) -> None:
        def write() -> None:
            self._running.add(name := self._running_name(job))
            self._folder.write(name, **snapshot()._asdict())

        self._job_clocks[job].when_due(write)

    def poll(self) -> None:
        self._clock.when_due(self.flush)
        self._folder.release_memory()

    def flush(self) -> None:
        """Store every job that has finished since the last time."""
        piece: dict[int, np.ndarray] = {}
        size = 0
        for job in np.flatnonzero(self._execution.finished & ~self._stored).tolist():
            piece[job] = self._execution.place(job).read(self._arrays)
            if (size := size + len(piece[job])) >= _PIECE_BYTES:
                self._write_piece(piece)
                piece, size = {}, 0
        if piece:
            self._write_piece(piece)

    def _write_piece(self, piece: Mapping[int, np.ndarray]) -> None:
        name = f"{self._plan}-finished-{secrets.token_hex(8)}"
        self._folder.write(
            name, jobs=np.array(list(piece)), outputs=np.concatenate(list(piece.values()))
        )
        self._stored[list(piece)] = True
        for superseded in self._running.intersection(map(self._running_name, piece)):
            self._folder.remove(superseded)
        self._folder.release_memory()

    def _running_name(self, job: int) -> str:
        return f"{self._plan}-running-{job}"
