"""Cutting a run into slices of time, each of which is one call of a compiled program."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxrace._compiler.program import Slice


class Timeline(NamedTuple):
    record: np.ndarray  # the recorded steps; the last is the end of the run
    length: int  # the most steps in a slice
    segments: int  # the most record points in a slice, plus one for the steps after the last
    stride: int | None = None  # if set, every segment has this many steps, or none

    def can_start_at(self, step: int) -> bool:
        return self.stride is None or (self.record[-1] - step) % self.stride == 0

    def slices(
        self, first: int = 0, length: Callable[[], int] | None = None
    ) -> Iterator[tuple[Slice, slice]]:
        """Each slice from step `first` on, and the positions in `record` that it fills.

        `length` is asked before each, and may shorten it. That changes no result.
        """
        done = 0 if first == 0 else int(self.record.searchsorted(first, "right"))
        while done < len(self.record):
            end = min(first + (length() if length else self.length), int(self.record[-1]))
            upto = int(self.record.searchsorted(end, "right"))
            if upto - done >= self.segments:
                upto = done + self.segments - 1
                end = int(self.record[upto - 1])
            stops = np.full(self.segments, end, np.int32)
            stops[: upto - done] = self.record[done:upto]
            yield (
                Slice(np.int32(first), stops, np.arange(self.segments) < upto - done),
                slice(done, upto),
            )
            first, done = end, upto


def cut(
    whole: np.ndarray,
    first: int,
    *,
    most_steps: int,
    most_records: int,
    coarse: bool,
    aligned: bool,
) -> Timeline:
    """A timeline of even slices within the limits, for the `whole` record from step `first` on.

    Its sizes are rounded up, the more so if `coarse`, so that similar races share a program.
    If `aligned`, and the record points are evenly spaced, slices end on them.
    """
    record = whole[whole >= first] - first
    steps, rounding = int(record[-1]), 0 if coarse else 3
    length = -(-steps // -(-steps // max(most_steps, 1)))
    densest = int((record.searchsorted(record + length, "right") - np.arange(len(record))).max())
    if densest > most_records:
        length = max(1, length * most_records // densest)
    segments = max(2, min(densest, most_records)) + 1
    stride = int(record[1])
    if aligned and stride <= most_steps and (np.diff(record) == stride).all():
        strides = max(1, min(length // stride, segments - 2))
        return Timeline(whole, strides * stride, strides + 2, stride)
    return Timeline(whole, _round_up(length, rounding), _round_up(segments, rounding))


def _round_up(n: int, extra_bits: int) -> int:
    unit = 1 << max(0, n.bit_length() - 1 - extra_bits)
    return -(-n // unit) * unit
