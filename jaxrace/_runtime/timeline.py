"""Cutting a run into slices of time, each of which is one call of a compiled program."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxrace._compiler.program import Slice, Stride

_LONGEST_STRIDE = 1024  # A wait in so many steps costs under a hundredth.
_WAITS_A_SKIP = 8  # A stride that takes less is run in vain, and not skipped by a branch.


class Timeline(NamedTuple):
    record: np.ndarray  # the recorded steps; the last is the end of the run
    length: int  # the most steps in a slice
    segments: int  # in a slice; each ends at a record point, a stride or the slice's end
    stride: Stride | None = None

    def can_start_at(self, step: int) -> bool:
        is_free = self.stride is None or self.stride.is_masked or step >= self.record[-1]
        return is_free or (self.record[-1] - step) % self.stride.steps == 0  # type: ignore[union-attr]

    def standing(self, step: int) -> Slice:
        """A slice that takes no step, and records once."""
        return Slice(
            np.int32(step), np.full(self.segments, step, np.int32), np.arange(self.segments) == 0
        )

    def slices(
        self, first: int = 0, length: Callable[[], int] | None = None
    ) -> Iterator[tuple[Slice, slice]]:
        """Each slice from step `first` on, and the positions in `record` that it fills.

        `length` is asked before each, and may shorten it. That changes no result.
        """
        done = 0 if first == 0 else int(self.record.searchsorted(first, "right"))
        while done < len(self.record):
            end = min(first + (length() if length else self.length), int(self.record[-1]))
            points = self.record[done : done + self.segments]
            stops = points = points[: points.searchsorted(end, "right")]
            if len(points) < self.segments and end not in points[-1:]:
                stops = np.append(points, end)
            if self.stride is not None:
                stops = _with_strides(first, stops, self.stride.steps)[: self.segments]
            recorded = np.zeros(self.segments, bool)
            recorded[stops.searchsorted(points[points <= stops[-1]])] = True
            padded = np.full(self.segments, stops[-1], np.int32)
            padded[: len(stops)] = stops
            upto = done + int(recorded.sum())
            yield Slice(np.int32(first), padded, recorded), slice(done, upto)
            first, done = int(stops[-1]), upto


def _with_strides(first: int, stops: np.ndarray, stride: int) -> np.ndarray:
    """The stops, and one after every whole stride between them."""
    starts = np.append(first, stops[:-1])
    counts = np.maximum(1, -(-(stops - starts) // stride))
    owners = np.repeat(np.arange(len(stops)), counts)
    turns = np.arange(len(owners)) - (counts.cumsum() - counts)[owners] + 1
    return np.minimum(starts[owners] + turns * stride, stops[owners])


def cut(
    whole: np.ndarray, first: int, most_steps: int, most_records: int, coarse: bool
) -> Timeline:
    """A timeline of even slices within the limits, for the `whole` record from step `first` on.

    Its sizes are rounded up, the more so if `coarse`, so that similar races share a program.
    """
    record = whole[whole >= first] - first
    length = even(int(record[-1]), max(most_steps, 1))
    densest = int((record.searchsorted(record + length, "right") - np.arange(len(record))).max())
    if densest > most_records:
        length = max(1, length * most_records // densest)
    segments = max(2, min(densest, most_records)) + 1
    return Timeline(whole, _round_up(length, coarse), _round_up(segments, coarse))


def in_strides(
    whole: np.ndarray,
    first: int,
    most_steps: int,
    most_records: int,
    *,
    coarse: bool,
    masking: float,
    wait: float,
    masks: bool = False,
) -> Timeline:
    """Like `cut`, with a segment of one known length, so that a card need not wait for its host.

    Args:
        masking, wait: What it costs to discard a step's result and to wait once, in steps.
        masks: Whether a stride must be able to end early, whatever the record.
    """
    gaps, counts = np.unique(np.diff(whole[whole >= first]), return_counts=True)
    lengths = np.arange(1, min(most_steps, gaps[-1], _LONGEST_STRIDE) + 1)
    if coarse:
        lengths = lengths[lengths & (lengths - 1) == 0]
    # The record at step 0 takes a segment too.
    segments = counts @ -(-gaps[:, None] // lengths) + 1
    is_skipped = lengths >= _WAITS_A_SKIP * wait
    masked = (segments - is_skipped) * lengths * (1 + masking) + segments * wait * is_skipped
    is_exact = (gaps[:, None] % lengths == 0).all(axis=0) & (not coarse and not masks)
    exact = np.where(is_exact, (segments - 1) * lengths + segments * wait, np.inf)
    # Segments that end between record points need a branch around the scoring.
    scoring = segments * wait * (lengths < gaps[-1])
    best = np.argmin(np.minimum(masked, exact) + scoring)
    steps, is_masked = int(lengths[best]), bool(masked[best] < exact[best])
    stride = Stride(
        steps, is_masked, bool(is_skipped[best]) or not is_masked, steps >= int(gaps[-1])
    )
    count = even(int(segments[best]), max(2, min(most_steps // steps + 1, most_records)))
    count = _round_up(count, True) if coarse else count
    return Timeline(whole, count * steps, count, stride)


def even(total: int, most: int) -> int:
    """The size of the fewest equal pieces, of at most `most`, that cover `total`."""
    return -(-total // -(-total // most))


def _round_up(n: int, coarse: bool) -> int:
    """To a power of two if `coarse`, or else by an eighth at most."""
    unit = 1 << max(0, n.bit_length() - (1 if coarse else 4))
    return -(-n // unit) * unit
