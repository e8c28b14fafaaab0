"""Choosing the next trials from those so far, with a Gaussian process.

Points have a coordinate for each argument: a place in its range, or the number of a category.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize, special, stats

_MOST_POINTS = 200  # the best so many are modelled, which keeps a fit to tens of milliseconds
_CANDIDATES, _LEADERS = 500, 4
_RADII = 0.02, 0.4  # of a candidate's move from a leader, as shares of a range
# Log-normal priors, as (median, log deviation): for a length scale, and for the noise's variance.
_LENGTH, _NOISE = (0.5, 1.0), (0.02, 2.0)


def propose(
    points: np.ndarray,
    costs: np.ndarray,
    is_category: np.ndarray,
    snap: Callable[[np.ndarray], np.ndarray],
    anywhere: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Candidates, of which the first `count` are each the best under one draw from the model.

    Args:
        costs: For each point, a row of scores that rank it, the weightiest first. They may be
            infinite.
        snap: Moves points to the nearest that are allowed.
        anywhere: Allowed points from the whole space.
    """
    order = np.lexsort(costs.T[::-1])[:_MOST_POINTS]
    points, model = points[order], _Model(points[order], _warped(costs[order]), is_category)
    leaders = points[np.argsort(model.predict(points)[0], kind="stable")[:_LEADERS]]

    shape = _CANDIDATES, points.shape[1]
    radii = np.exp(rng.uniform(np.log(_RADII[0]), np.log(_RADII[1]), (_CANDIDATES, 1)))
    reach = np.minimum(model.lengths / np.median(model.lengths), 2)
    moves = rng.normal(size=shape) * radii * reach * (rng.random(shape) < 0.7)
    near = leaders[rng.integers(len(leaders), size=_CANDIDATES)] + moves * ~is_category
    jumps = rng.random(shape) < np.where(is_category, 0.25, 0.05)
    near = np.where(jumps, anywhere[rng.integers(len(anywhere), size=_CANDIDATES)], near)
    candidates = np.unique(np.concatenate([snap(near), anywhere]), axis=0)
    is_new = (candidates[:, None] != points).any(axis=2).all(axis=1)
    if not len(candidates := candidates[is_new]):
        return candidates

    mean, covariance = model.predict(candidates)
    root = linalg.cholesky(covariance + 1e-6 * np.eye(len(mean)), lower=True)
    chosen: list[int] = []
    for drawn in mean + rng.normal(size=(min(count, len(mean)), len(mean))) @ root.T:
        drawn[chosen] = np.inf
        chosen.append(int(drawn.argmin()))
    return candidates[[*chosen, *(i for i in np.argsort(mean, kind="stable") if i not in chosen)]]


def _warped(ordered: np.ndarray) -> np.ndarray:
    """Normal scores of the ranks. They ignore a score's unit and zero, and survive divergence."""
    ranks = stats.rankdata(np.append(0, (ordered[1:] != ordered[:-1]).any(axis=1)).cumsum())
    y = special.ndtri(ranks / (len(ranks) + 1))
    return (y - y.mean()) / (y.std() or 1)


class _Model:
    """A Matérn 5/2 kernel with a length for each argument, fitted by its posterior's mode."""

    def __init__(self, points: np.ndarray, values: np.ndarray, is_category: np.ndarray) -> None:
        self._points, self._is_category = points, is_category
        # Far from all trials, expect a poor one: most trials lie where the scores are good.
        self._level = float(np.quantile(values, 0.75))
        values, gaps = values - self._level, self._squared_gaps(points, points)
        medians, deviations = np.array([*[_LENGTH] * points.shape[1], _NOISE]).T
        centre, identity = np.log(medians), np.eye(len(points))

        def surprise(logs: np.ndarray) -> tuple[float, np.ndarray]:
            scales, noise = np.exp(-2 * logs[:-1]), np.exp(logs[-1])
            distance = np.sqrt(5 * gaps @ scales)
            factor = linalg.cho_factor(_matern(distance) + noise * identity)
            inverse = linalg.cho_solve(factor, identity)
            weights, off = inverse @ values, (logs - centre) / deviations
            slope = (inverse - np.outer(weights, weights)) / 2
            by_gap = slope * 5 / 3 * (1 + distance) * np.exp(-distance)
            gradient = np.append(np.tensordot(by_gap, gaps) * scales, noise * np.trace(slope))
            value = values @ weights / 2 + np.log(np.diag(factor[0])).sum() + off @ off / 2
            return value, gradient + off / deviations

        bounds = list(zip(centre - 3 * deviations, centre + 3 * deviations, strict=True))
        fit = optimize.minimize(surprise, centre, jac=True, bounds=bounds, options={"maxiter": 15})
        self.lengths, noise = np.exp(fit.x[:-1]), np.exp(fit.x[-1])
        self._factor = linalg.cho_factor(self._kernel(points, points) + noise * identity)
        self._weights = linalg.cho_solve(self._factor, values)

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance."""
        across = self._kernel(points, self._points)
        explained = across @ linalg.cho_solve(self._factor, across.T)
        return self._level + across @ self._weights, self._kernel(points, points) - explained

    def _kernel(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _matern(np.sqrt(5 * self._squared_gaps(a, b) @ self.lengths**-2))

    def _squared_gaps(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Two categories are half a range apart."""
        gaps = (a[:, None] - b) ** 2
        gaps[..., self._is_category] = (gaps[..., self._is_category] > 0) / 4
        return gaps


def _matern(distance: np.ndarray) -> np.ndarray:
    return (1 + distance + distance**2 / 3) * np.exp(-distance)
