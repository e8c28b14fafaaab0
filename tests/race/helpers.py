"""Ways to steer the planner, and the plain loop that races are compared with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrace._runtime.plan import steered


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


def plain_path():
    return steered(path="vmap")


def lanes_path():
    return steered(path="lanes")


def runs_last_path(**choices):
    return steered(path="runs last", **choices)


def tiled(**choices):
    """Plan a small race as if it were large; with `call_seconds`, in many slices of time."""
    return steered(light_seconds=0, **choices)


def planned_for(platform, has_kernel=False, **choices):
    """Plan as for an accelerator, whatever the device."""
    return tiled(platform=platform, has_kernel=has_kernel, **choices)


def in_slices():
    return tiled(call_seconds=1e-6)


def as_on_a_card():
    return planned_for("gpu")


ON_EVERY_PATH = pytest.mark.parametrize(
    "path", [lanes_path, runs_last_path, plain_path, in_slices, as_on_a_card]
)


def plain_loop(f, start, optimizer, steps, noise=None):
    """The loss at each step and the last parameters, from optax's own idiom."""

    @jax.jit
    def step(params, state, added):
        grads = jax.tree.map(lambda g: g + added, jax.grad(f)(params))
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, f(params)

    params = jnp.asarray(start, float) if isinstance(start, tuple) else start
    state, losses = optimizer.init(params), [f(params)]
    for index in range(steps):
        params, state, loss = step(params, state, 0.0 if noise is None else noise[index])
        losses.append(loss)
    return np.array(losses), params


def losses(result, entry=None):
    data = result.data
    return (data if entry is None else data.sel(config=data["entry"] == entry))["loss"].values
