"""Test functions with known minima.

Each is scored by its own value, free of noise. `start` is a vector or a function `key -> vector`,
and `noise` is the standard deviation of Gaussian noise on the gradient.

Several are rearranged from their textbook forms, whose large terms cancel near the minimum and
leave float32 nothing but rounding error to rank optimizers by.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace.problems._points import vector_length
from jaxrace.problems._problem import Problem

_Loss = Callable[[jax.Array], jax.Array]


def rosenbrock(*, start: Any = (-1.5, 2.0), noise: Any = 0.0) -> Problem:
    """A narrow curved valley: `(1 - x)² + 100 (y - x²)²`, least (0) at all ones.

    A longer start sums this over neighbouring coordinates. Scored by its value.

    Example:
        >>> from jaxrace import problems
        >>> float(problems.rosenbrock().loss((-1.5, 2.0)))
        12.5
        >>> problems.rosenbrock(start=[0.0] * 10, noise=0.5)
        Problem('rosenbrock', 10 parameters, noisy)
    """
    return _any_dimension(_rosenbrock, start, noise, 1.0, [(-2, 2), (-1, 3)], least=2)


def _rosenbrock(p: jax.Array) -> jax.Array:
    return jnp.sum((1 - p[:-1]) ** 2 + 100 * (p[1:] - p[:-1] ** 2) ** 2)


def bowl(*, start: Any = (-4.0, 3.0), noise: Any = 0.0) -> Problem:
    """A stretched bowl: `x² + 10y²`, least (0) at the origin. Scored by its value."""
    return _planar(_bowl, start, noise, [(0, 0)], (-5, 5))


def _bowl(p: jax.Array) -> jax.Array:
    return p[0] ** 2 + 10 * p[1] ** 2


def beale(*, start: Any = (1.0, 1.5), noise: Any = 0.0) -> Problem:
    """Flat valleys between steep corners, least (0) at (3, 0.5). Scored by its value.

    `(1.5 - x + xy)² + (2.25 - x + xy²)² + (2.625 - x + xy³)²`
    """
    return _planar(_beale, start, noise, [(3, 0.5)], (-4.5, 4.5))


def _beale(p: jax.Array) -> jax.Array:
    x, y = p[0], p[1]
    return (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2


def booth(*, start: Any = (-8.0, -2.0), noise: Any = 0.0) -> Problem:
    """A bowl turned 45° from the axes, least (0) at (1, 3). Scored by its value.

    `(x + 2y - 7)² + (2x + y - 5)²`
    """
    return _planar(_booth, start, noise, [(1, 3)], (-10, 10))


def _booth(p: jax.Array) -> jax.Array:
    x, y = p[0] - 1, p[1] - 3
    return (x + 2 * y) ** 2 + (2 * x + y) ** 2


def himmelblau(*, start: Any = (0.0, 0.0), noise: Any = 0.0) -> Problem:
    """Four equally deep minima (0): `(x² + y - 11)² + (x + y² - 7)²`. Scored by its value."""
    minima = [
        (3.0, 2.0),
        (-2.805118086952745, 3.131312518250573),
        (-3.779310253377747, -3.283185991286170),
        (3.584428340330492, -1.848126526964404),
    ]
    return _planar(_himmelblau, start, noise, minima, (-5, 5))


def _himmelblau(p: jax.Array) -> jax.Array:
    x, y = p[0], p[1]
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


def rastrigin(*, start: Any = (-3.3, 4.2), noise: Any = 0.0) -> Problem:
    """A bowl with a trap near every whole point, least (0) at the origin. Scored by its value.

    `sum(x² + 10 - 10 cos(2πx))`, in as many dimensions as `start` has.
    """
    return _any_dimension(_rastrigin, start, noise, 0.0, (-5.12, 5.12))


def _rastrigin(p: jax.Array) -> jax.Array:
    return jnp.sum(p**2 + 20 * jnp.sin(math.pi * p) ** 2)


def ackley(*, start: Any = (-2.6, 3.4), noise: Any = 0.0) -> Problem:
    """A rippled funnel, least (0) at the origin. Scored by its value.

    `20 + e - 20 exp(-0.2 sqrt(mean(x²))) - exp(mean(cos(2πx)))`, in as many dimensions as `start`
    has. The funnel ends in a point, where the gradient is taken to be 0.
    """
    return _any_dimension(_ackley, start, noise, 0.0, (-5, 5))


def _ackley(p: jax.Array) -> jax.Array:
    square = jnp.mean(p**2)
    # The inner `where` keeps the root's infinite slope at 0 out of the gradient.
    radius = jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
    ripple = jnp.mean(jnp.sin(math.pi * p) ** 2)
    return -20 * jnp.expm1(-0.2 * radius) - math.e * jnp.expm1(-2 * ripple)


def branin(*, start: Any = (6.0, 13.0), noise: Any = 0.0) -> Problem:
    """A curved valley with three minima (0.397887) in its window. Scored by its value.

    `(y - 5.1x²/4π² + 5x/π - 6)² + 10 (1 - 1/8π) cos(x) + 10`
    """
    minima = [(-math.pi, 12.275), (math.pi, 2.275), (3 * math.pi, 2.475)]
    return _planar(_branin, start, noise, minima, [(-5, 10), (0, 15)])


def _branin(p: jax.Array) -> jax.Array:
    turns, least = p[0] / math.pi, 1.25 / math.pi
    valley = p[1] - 1.275 * turns**2 + 5 * turns - 6
    return least + (valley**2 + 2 * (10 - least) * jnp.cos(p[0] / 2) ** 2)


def goldstein_price(*, start: Any = (-0.5, -1.5), noise: Any = 0.0) -> Problem:
    """Values from 3, at (0, -1), up to a million, with three local minima. Scored by its value.

    `(1 + u² (36 - 20u + 3u²)) (3 + v² (36 + 20v + 3v²))`, for `u = x + y + 1`, `v = 2x - 3y - 3`
    """
    return _planar(_goldstein_price, start, noise, [(0, -1)], (-2, 2))


def _goldstein_price(p: jax.Array) -> jax.Array:
    x, y = p[0], p[1] + 1
    u, v = x + y, 2 * x - 3 * y
    return (1 + u**2 * (36 - 20 * u + 3 * u**2)) * (3 + v**2 * (36 + 20 * v + 3 * v**2))


def styblinski_tang(*, start: Any = (-0.5, -4.5), noise: Any = 0.0) -> Problem:
    """Two wells on each axis, the deeper (-39.166166 each) at -2.903534. Scored by its value.

    `sum(x⁴ - 16x² + 5x) / 2`, in as many dimensions as `start` has.
    """
    return _any_dimension(_styblinski_tang, start, noise, -2.903534027771177, (-5, 5))


def _styblinski_tang(p: jax.Array) -> jax.Array:
    return jnp.sum(p**4 - 16 * p**2 + 5 * p) / 2


def six_hump_camel(*, start: Any = (-1.0, -0.1), noise: Any = 0.0) -> Problem:
    """Six minima, the best two (-1.031628) at ±(0.089842, -0.712656). Scored by its value.

    `(4 - 2.1x² + x⁴/3) x² + xy + 4 (y² - 1) y²`
    """
    x, y = 0.08984201310031806, -0.7126564030207396
    return _planar(_six_hump_camel, start, noise, [(x, y), (-x, -y)], [(-2, 2), (-1.2, 1.2)])


def _six_hump_camel(p: jax.Array) -> jax.Array:
    x, y = p[0], p[1]
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + 4 * (y**2 - 1) * y**2


def monkey_saddle(*, start: Any = (1.0, 0.001), noise: Any = 0.0) -> Problem:
    """A saddle with no curvature at the origin: `x³ - 3xy²`. Scored by its value.

    It has no minimum, so a run that escapes falls until it overflows. Rank by
    `steps_to_target`, with a target such as -1, to see which escapes first.
    """
    return _planar(_monkey_saddle, start, noise, None, (-2, 2))


def _monkey_saddle(p: jax.Array) -> jax.Array:
    return p[0] * (p[0] ** 2 - 3 * p[1] ** 2)


def _planar(f: _Loss, start: Any, noise: Any, minima: Any, bounds: Any) -> Problem:
    name = f.__name__.lstrip("_")
    if (dimension := vector_length(name, start)) != 2:
        raise ValueError(
            f"{name} has 2 dimensions, but start has {dimension}. For other dimensions, use "
            "rosenbrock, rastrigin, ackley, styblinski_tang or quadratic."
        )
    bounds = np.broadcast_to(bounds, (2, 2))
    return Problem.from_function(
        f, start, noise=noise, minimum=minima, plot_bounds=bounds, name=name
    )


def _any_dimension(
    f: _Loss, start: Any, noise: Any, best: float, bounds: Any, least: int = 1
) -> Problem:
    """A landscape that is least where every coordinate is `best`."""
    name = f.__name__.lstrip("_")
    if (dimension := vector_length(name, start)) < least:
        raise ValueError(f"{name} has at least {least} dimensions, but start has {dimension}.")
    minimum, bounds = np.full(dimension, best), np.resize(bounds, (dimension, 2))
    return Problem.from_function(
        f, start, noise=noise, minimum=minimum, plot_bounds=bounds, name=name
    )
