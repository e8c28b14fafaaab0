"""Sharing a race between the processes of `jax.distributed`."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrace._compiler import compat

_ROUND_BYTES = 32 << 20


class Hosts(NamedTuple):
    """This process's place among those that share the race."""

    rank: int = 0
    size: int = 1

    def share(self, jobs: int, rank: int | None = None) -> range:
        return range(self.rank if rank is None else rank, jobs, self.size)

    def gather(self, words: Sequence[int]) -> np.ndarray:
        """Every process's `words`, one row each. Each word is below 2**63."""
        return self._gather(np.array(words, np.int64).view(np.uint8)).view(np.int64)

    def exchange(
        self, sizes: Sequence[int], read: Callable[[int], np.ndarray], write: Callable[..., None]
    ) -> None:
        """Give every process the bytes of every job, a bounded round at a time."""
        shares = [self.share(len(sizes), rank) for rank in range(self.size)]
        for turns in _rounds(sizes, self.size):
            lengths = [[sizes[job] for job in share[turns]] for share in shares]
            mine = [read(job) for job in shares[self.rank][turns]]
            # Few distinct lengths mean few programs to compile.
            padded = 1 << max(map(sum, lengths)).bit_length()
            message = np.concatenate([*mine, np.zeros(padded - sum(map(len, mine)), np.uint8)])
            for rank, received in enumerate(self._gather(message)):
                pieces = np.split(received, np.cumsum(lengths[rank], dtype=int))
                for job, piece in zip(shares[rank][turns], pieces, strict=False):
                    if rank != self.rank:
                        write(job, piece)

    def _gather(self, message: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return message[None]
        # JAX does not promise the rows in the order of the processes.
        rank = np.array([self.rank], np.int32).view(np.uint8)
        rows = np.array(compat.gather_from_all_processes(np.concatenate([rank, message])))
        ranks = rows[:, : len(rank)].copy().view(np.int32).ravel()
        return rows[ranks.argsort(), len(rank) :].copy()


class Meetings:
    """Lets a host that has finished wait for the others, however long they take.

    One gather gives up after a while: 30 minutes on CPUs. So busy hosts answer at intervals.
    """

    def __init__(self, hosts: Hosts, seconds: float) -> None:
        self._hosts, self._seconds, self._last = hosts, seconds, time.monotonic()

    def attend_if_due(self) -> None:
        if self._hosts.size > 1 and time.monotonic() - self._last >= self._seconds:
            self._hosts.gather([False, 0])
            self._last = time.monotonic()

    def finish(self, failures: int) -> int:
        """Wait until all have finished, and give the failures of all."""
        while not (rows := self._hosts.gather([True, failures]))[:, 0].all():
            pass
        return int(rows[:, 1].sum())


def all_processes() -> Hosts:
    return Hosts(jax.process_index(), jax.process_count())


def _rounds(sizes: Sequence[int], hosts: int) -> Iterator[slice]:
    """Ranges of turns, where in each turn every process sends one job."""
    turns = -(-len(sizes) // hosts)
    at_once = max(1, _ROUND_BYTES // max(sizes))
    for first in range(0, turns, at_once):
        yield slice(first, first + at_once)
