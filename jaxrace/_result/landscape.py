"""A two-dimensional loss, sampled for drawing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Chooses a window from a problem's own (or None) and its minima. A window is its two corners:
# [[left, bottom], [right, top]].
Frame = Callable[[np.ndarray | None, np.ndarray], np.ndarray]


class Landscape(NamedTuple):
    x: np.ndarray  # (nx,), increasing
    y: np.ndarray  # (ny,), increasing
    loss: np.ndarray  # (ny, nx)
    minima: np.ndarray  # (k, 2); k may be 0

    @property
    def window(self) -> np.ndarray:
        return np.array([[self.x[i], self.y[i]] for i in (0, -1)], np.float64)
