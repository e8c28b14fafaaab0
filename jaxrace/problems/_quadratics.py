"""Quadratics, on which theory says exactly what an optimizer will do."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import finite_number, is_traced, whole_number
from jaxrace.problems._points import vector_length
from jaxrace.problems._problem import Problem


def quadratic(
    dimension: int | None = None,
    condition_number: Any = 100.0,
    *,
    rotated: bool = False,
    start: Any = None,
    noise: Any = 0.0,
) -> Problem:
    """`sum(h x²) / 2`, with curvatures `h` log-spaced from 1 down to `1 / condition_number`.

    It is scored by its value, which is least (0) at the origin.

    Args:
        dimension: At least 2. By default the length of `start`, or 10.
        condition_number: The largest curvature over the smallest. It may be traced.
        rotated: Turn the curvatures' axes away from the coordinates, by a fixed random rotation.
            SGD and momentum do not notice; methods that scale each coordinate, such as Adam, do.
        start: A vector or `key -> vector`. By default, 1 along each curvature's axis.
        noise: The standard deviation of Gaussian noise on the gradient.

    Example:
        >>> from jaxrace import problems
        >>> float(problems.quadratic(2, condition_number=4).loss((1, 2)))
        1.0
    """
    given = None if start is None else vector_length("quadratic", start)
    size = whole_number("dimension", (given or 10) if dimension is None else dimension, least=2)
    if given not in (None, size):
        raise ValueError(f"dimension is {size}, but start has {given} coordinates.")
    curvatures = _from_one_up("condition_number", condition_number) ** -np.linspace(0, 1, size)
    axes = _rotation(size) if rotated else None

    def quadratic(p: jax.Array) -> jax.Array:
        # Accelerators round a product's inputs by default, which would blur the flat directions.
        along = p if axes is None else jnp.matmul(axes, p, precision="highest")
        return jnp.sum(curvatures * along**2) / 2

    if start is None:
        start = np.ones(size) if axes is None else axes.sum(axis=0)
    return Problem.from_function(
        quadratic, start, noise=noise, minimum=np.zeros(size), plot_bounds=(-2, 2)
    )


def noisy_quadratic(dimension: int = 100, batch_size: Any = 1) -> Problem:
    """The noisy quadratic model of training a network (Zhang et al., 2019).

    The loss is `sum(h x²) / 2` with `h = 1, 1/2, 1/3, ...`. Each seed starts from its own standard
    normal point, and the gradient's noise has variance `h / batch_size`. It is scored by the loss
    without noise, which is least (0) at the origin.

    Args:
        dimension: How many coordinates.
        batch_size: Only scales the noise, so it costs nothing and may be traced.
    """
    size = whole_number("dimension", dimension)
    curvatures = 1 / np.arange(1, size + 1)

    def noisy_quadratic(p: jax.Array) -> jax.Array:
        return jnp.sum(curvatures * p**2) / 2

    return Problem.from_function(
        noisy_quadratic,
        lambda key: jax.random.normal(key, (size,)),
        noise=(curvatures / _from_one_up("batch_size", batch_size)) ** 0.5,
        minimum=np.zeros(size),
        plot_bounds=np.tile((-3, 3), (size, 1)),
    )


def _from_one_up(name: str, value: Any) -> Any:
    if is_traced(value):
        return value
    if (number := finite_number(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {value!r}.")
    return number


@functools.lru_cache(maxsize=4)
def _rotation(size: int) -> np.ndarray:
    q, r = np.linalg.qr(np.random.RandomState(0).standard_normal((size, size)))
    # The signs of a QR factorisation are up to the library that computes it.
    return q * np.sign(np.diag(r))
