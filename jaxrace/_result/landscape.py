"""A loss of one or two coordinates, sampled for drawing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Chooses a window from a problem's own (or None) and its minima. A window is its two corners:
# [[left, bottom], [right, top]], or [[left], [right]] for one coordinate.
Frame = Callable[[np.ndarray | None, np.ndarray], np.ndarray]


class Landscape(NamedTuple):
    x: np.ndarray  # (nx,), increasing
    y: np.ndarray  # (ny,), increasing; a single 0 for one coordinate
    loss: np.ndarray  # (ny, nx)
    minima: np.ndarray  # (k, coordinates); k may be 0

    @property
    def window(self) -> np.ndarray:
        return np.array([[self.x[i], self.y[i]] for i in (0, -1)], np.float64)
