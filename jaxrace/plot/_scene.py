"""What the pictures of paths show: which runs, in which coordinates and through which window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxrace._results import lookup
from jaxrace._results.landscape import Landscape
from jaxrace.plot import _window
from jaxrace.plot._style import Racer, divergence, progress, subject, varies
from jaxrace.plot._window import inside


class Tracks(NamedTuple):
    """The runs to draw. The arrays begin with (racer, seed), and the first seed is the main one."""

    points: np.ndarray  # ..., step, 2
    diverged_at: np.ndarray
    is_wild: np.ndarray
    seeds: np.ndarray  # positions
    names: tuple[str, str]  # of the two axes

    def window(self, landscape: Landscape | None) -> np.ndarray:
        if landscape is not None:
            return landscape.window
        paths = self.points.reshape(-1, *self.points.shape[2:])
        return _window.around(paths, self.is_wild.ravel(), np.empty((0, 2)))


class Scene(NamedTuple):
    """All that a picture of paths shows."""

    data: xr.Dataset
    racers: Sequence[Racer]
    tracks: Tracks
    landscape: Landscape | None
    window: np.ndarray

    def title(self) -> str:
        if not varies(self.data):
            return subject(self.data)
        first, *rest = self.data["seed"].values[self.tracks.seeds]
        others = f", and {len(rest)} more drawn faintly" if rest else ""
        return f"{subject(self.data)}\nseed {first}{others}".lstrip()

    def remarks(self) -> list[str]:
        """What the picture cannot show of each racer."""
        tracks, all_seeds = self.tracks, self.data["diverged_at"].values
        return [
            divergence(tracks.diverged_at[i, :1])
            or progress(self.data, racer.position)
            or ("" if inside(tracks.points[i, 0, -1], self.window) else "ends outside the picture")
            or (divergence(all_seeds[racer.position]) if len(tracks.seeds) > 1 else "")
            for i, racer in enumerate(self.racers)
        ]


def tracks(
    data: xr.Dataset, racers: Sequence[Racer], seed: int | None, coordinates: tuple[int, int]
) -> Tracks:
    """The points to draw, from one problem's data."""
    if "params" not in data:
        raise ValueError('This race kept no paths. Run it again with `race(..., keep="path")`.')
    if seed is not None:
        seeds = np.array([lookup.position(data, "seed", seed)])
    else:
        seeds = np.arange(min(data.sizes["seed"], _window.MOST_SEEDS if varies(data) else 1))
    runs = data.isel(config=[racer.position for racer in racers], seed=seeds)
    points, names = _plane(_window.paths_so_far(runs), coordinates)
    return Tracks(points, runs["diverged_at"].values, _window.wild_runs(runs), seeds, names)


def _plane(params: np.ndarray, coordinates: tuple[int, int]) -> tuple[np.ndarray, tuple[str, str]]:
    """Two real coordinates of the parameters, and their names."""
    count = params.shape[-1]
    if count == 1 and params.dtype.kind == "c":
        z = params[..., 0].astype(np.complex128)
        return np.stack([z.real, z.imag], axis=-1), ("real part", "imaginary part")
    if count == 1:
        raise ValueError("A path needs two coordinates, and this problem has one. Try `curves`.")
    pair = np.asarray(coordinates)
    if (
        pair.shape != (2,)
        or pair.dtype.kind not in "iu"
        or not ((pair >= 0) & (pair < count)).all()
    ):
        raise ValueError(
            f"`coordinates` must be two whole numbers from 0 to {count - 1}, not {coordinates!r}."
        )
    across, up = ("xy"[i] if count == 2 else f"coordinate {i}" for i in pair)
    if params.dtype.kind == "c":
        across, up = f"real part of {across}", f"real part of {up}"
    return params[..., pair].real.astype(np.float64), (across, up)
