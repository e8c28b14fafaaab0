"""The part of the plane that a picture shows, as its corners: [[left, bottom], [right, top]]."""

from typing import Any

import numpy as np
import xarray as xr

from jaxrace._result import ranking
from jaxrace._result.ranking import select
from jaxrace._result.schema import recorded, unfinished

MOST_SEEDS = 12
# By the number of coordinates. A graph needs more, to show the far side of a minimum.
_MARGINS = {1: 0.35, 2: 0.12}
# A path counts while it stays within this many times the span of the start and the typical end.
_REACH = 3.0
# A spiral is followed further: until the other paths would be specks, or far if there are none.
_SPIRAL_REACH, _LONE_SPIRAL_REACH = 7.0, 100.0
_SPIRAL_TURNS = 0.75  # A run that leaves in a straight line makes half a turn at most.


def choose(
    data: xr.Dataset, problem: int, bounds: np.ndarray | None, minima: np.ndarray
) -> np.ndarray:
    """The problem's own window if the starts lie in it, else one round what `paths` draws."""
    paths, is_wild = np.empty((0, 1, minima.shape[1])), np.empty(0, bool)
    if "params" in data:
        data = data.isel(problem=problem, missing_dims="ignore")
        data = data.isel(config=select(data), seed=slice(MOST_SEEDS))
        has_begun = recorded(data, 0)[0]
        paths, is_wild = paths_so_far(data)[has_begun], wild_runs(data)[has_begun]
    if bounds is None:
        return around(paths, is_wild, minima)
    return bounds if inside(paths[:, 0], bounds).all() else around(paths, is_wild, bounds)


def around(paths: np.ndarray, is_wild: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """A window on some points, every start, the paths that stay near, and outward spirals.

    The paths are (run, step, coordinate), with one coordinate or two.
    """
    count = paths.shape[-1]
    anchors = np.concatenate([paths[:, 0], landmarks]).astype(np.float64)
    anchors = anchors[np.isfinite(anchors).all(axis=1)]
    anchors = anchors if len(anchors) else np.zeros((1, count))
    is_tame = ~is_wild & np.isfinite(paths).all(axis=(1, 2))
    scale = max(np.ptp(anchors, axis=0).max(), np.abs(anchors).max())
    if is_tame.any():
        # The lower median, so that one of two runs cannot drag the window along with it.
        trips = np.abs(paths[is_tame, -1] - paths[is_tame, 0]).max(axis=1)
        scale = max(scale, np.quantile(trips, 0.5, method="lower"))
    with np.errstate(over="ignore", invalid="ignore"):
        distances = np.abs(paths - paths[:, :1]).max(axis=2)
    is_near = is_tame & (distances <= _REACH * scale).all(axis=1)
    shown = [anchors, *paths[is_near]]
    if count == 2:
        reach = scale * (_SPIRAL_REACH if is_near.any() else _LONE_SPIRAL_REACH)
        lengths = np.logical_and.accumulate(distances <= reach, axis=1).sum(axis=1)
        beginnings = (
            paths[run, : lengths[run]] for run in np.flatnonzero(~is_near & (lengths > 0))
        )
        shown += [path for path in beginnings if _turns(path) >= _SPIRAL_TURNS]
    low, high = np.concatenate(shown).min(axis=0), np.concatenate(shown).max(axis=0)
    widest = (high - low).max() or np.abs(high).max() or 1.0
    # A sliver of a window would show nothing of the landscape.
    margin = np.maximum(_MARGINS[count] * (high - low), (0.8 * widest - (high - low)) / 2)
    return np.array([low - margin, high + margin])


def _turns(path: np.ndarray) -> float:
    """How often a path winds round its middle. A leap across that, as in a blow-up, adds none."""
    x, y = (path - np.median(path, axis=0)).T
    angles = np.diff(np.unwrap(np.arctan2(y, x)))
    return float(abs(angles[np.abs(angles) < np.pi / 2].sum()) / (2 * np.pi))


def over_graph(
    span: np.ndarray, points: np.ndarray, is_wild: np.ndarray, graph: np.ndarray
) -> np.ndarray:
    """The window over a `span` of one coordinate that holds (run, step, 2) points of its graph."""
    x, loss = np.moveaxis(points, -1, 0)
    counts = (x >= span[0]) & (x <= span[1]) & np.isfinite(loss)
    counts[is_wild, 1:] = False
    graph = graph[np.isfinite(graph)]
    # Steep walls at the sides would flatten the part that the runs crossed.
    heights = np.r_[loss[counts], np.quantile(graph, [0, 0.6]) if len(graph) else []]
    low, high = (heights.min(), heights.max()) if len(heights) else (0, 0)
    margin = _MARGINS[2] * (high - low or abs(high) or 1)
    return np.c_[span, [low - margin / 2, high + margin]]


def held(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Values over steps, with each NaN replaced by the last value before it."""
    values = np.moveaxis(values, axis, -1)
    last = np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(values.shape[-1])), -1)
    return np.moveaxis(np.take_along_axis(values, last, -1), -1, axis)


def paths_so_far(data: xr.Dataset) -> np.ndarray:
    """One problem's paths, on which an unfinished run waits where it has got to."""
    paths, marks = data["params"].values, unfinished(data)[0, :, :, None, None]
    return np.where(marks, held(paths, axis=2), paths) if marks.any() else paths


def from_bounds(bounds: Any) -> np.ndarray | None:
    """The window for a user's `(low, high)`, or one such pair for each of the two axes."""
    if bounds is None:
        return None
    try:
        window = np.broadcast_to(np.asarray(bounds, np.float64), (2, 2)).T
    except (TypeError, ValueError):
        window = np.zeros((2, 2))
    if not (np.isfinite(window).all() and (window[0] < window[1]).all()):
        raise ValueError(f"`bounds` must be (low, high), or such a pair for each axis: {bounds!r}.")
    return window


def inside(points: np.ndarray, window: np.ndarray) -> np.ndarray:
    return ((points >= window[0]) & (points <= window[1])).all(axis=-1)


def wild_runs(data: xr.Dataset) -> np.ndarray:
    """Which of one problem's runs diverged, or were on their way to."""
    return (data["diverged_at"].values >= 0) | ranking.blown_up(data)[0]
