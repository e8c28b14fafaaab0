"""Sharing a race between the processes of `jax.distributed`."""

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
        return np.array(compat.gather_from_all_processes(message))


def all_processes() -> Hosts:
    return Hosts(jax.process_index(), jax.process_count())


def _rounds(sizes: Sequence[int], hosts: int) -> Iterator[slice]:
    """Ranges of turns, where in each turn every process sends one job."""
    turns = -(-len(sizes) // hosts)
    at_once = max(1, _ROUND_BYTES // max(sizes))
    for first in range(0, turns, at_once):
        yield slice(first, first + at_once)
