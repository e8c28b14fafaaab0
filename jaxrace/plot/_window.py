"""The part of the plane that a picture shows, as its corners: [[left, bottom], [right, top]]."""

from typing import Any

import numpy as np
import xarray as xr

from jaxrace._result import ranking
from jaxrace._result.ranking import select
from jaxrace._result.schema import recorded, unfinished

MOST_SEEDS = 12
_MARGIN = 0.12
# A path counts while it stays within this many times the span of the start and the typical end.
_REACH = 3.0


def choose(
    data: xr.Dataset, problem: int, bounds: np.ndarray | None, minima: np.ndarray
) -> np.ndarray:
    """The problem's own window if the starts lie in it, else one round what `paths` draws."""
    paths, is_wild = np.empty((0, 1, 2)), np.empty(0, bool)
    if "params" in data:
        data = data.isel(problem=problem, missing_dims="ignore")
        data = data.isel(config=select(data), seed=slice(MOST_SEEDS))
        has_begun = recorded(data, 0)[0]
        paths, is_wild = paths_so_far(data)[has_begun], wild_runs(data)[has_begun]
    if bounds is None:
        return around(paths, is_wild, minima)
    return bounds if inside(paths[:, 0], bounds).all() else around(paths, is_wild, bounds)


def around(paths: np.ndarray, is_wild: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """A window on some points, every start, and those (run, step, 2) paths that stay near."""
    anchors = np.concatenate([paths[:, 0], landmarks]).astype(np.float64)
    anchors = anchors[np.isfinite(anchors).all(axis=1)]
    anchors = anchors if len(anchors) else np.zeros((1, 2))
    tame = paths[~is_wild & np.isfinite(paths).all(axis=(1, 2))]
    if len(tame):
        # The lower median, so that one of two runs cannot drag the window along with it.
        trips = np.abs(tame[:, -1] - tame[:, 0]).max(axis=1)
        span = max(np.ptp(anchors, axis=0).max(), np.quantile(trips, 0.5, method="lower"))
        reach = _REACH * max(span, np.abs(anchors).max())
        near = tame[(np.abs(tame - tame[:, :1]) <= reach).all(axis=(1, 2))]
        anchors = np.concatenate([anchors, near.reshape(-1, 2)])
    low, high = anchors.min(axis=0), anchors.max(axis=0)
    widest = (high - low).max() or np.abs(high).max() or 1.0
    # A sliver of a window would show nothing of the landscape.
    margin = np.maximum(_MARGIN * (high - low), (0.8 * widest - (high - low)) / 2)
    return np.array([low - margin, high + margin])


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
