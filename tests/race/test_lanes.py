"""Lanes and the plain vmap agree: on every primitive, and at NaN, infinity and kinks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax
from race.helpers import lanes_path, plain_path, rosenbrock, tiled

import jaxrace
from jaxrace import Problem, race, sweep
from jaxrace._compiler import lanes
from jaxrace._compiler.trace import trace

MATRIX = np.arange(16, dtype=np.float32).reshape(4, 4) / 16 - 0.3
SPECIAL = np.float32([0.0, 1.0, -1.0, 0.5, 2.5, 1e30, np.inf, -np.inf, np.nan])
POINTS = np.concatenate(
    [
        np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32),
        np.random.default_rng(1).choice(SPECIAL[:5], size=(100, 4)),
        np.random.default_rng(2).choice(SPECIAL, size=(150, 4)),
    ]
)

# Each maps a vector of four to another.
MOVES = {
    "abs": jnp.abs,
    "relu": jax.nn.relu,
    "clip": lambda x: jnp.clip(x, -1, 1),
    "sign": lambda x: x * jnp.sign(x[0]),
    "where": lambda x: jnp.where(x > 0, x**2, -x),
    "norm": lambda x: x / jnp.linalg.norm(x),
    "softmax": jax.nn.softmax,
    "smooth": lambda x: jnp.tanh(x) + jnp.log1p(x**2) + jax.nn.sigmoid(x[::-1]),
    "power": lambda x: jnp.abs(x) ** 1.5,
    "roll": lambda x: jnp.roll(x, 1) - x,
    "stride": lambda x: jnp.concatenate([x[::2], x[1::2] * x[0]]),
    "pad": lambda x: lax.pad(x, 0.5, [(-1, -2, 1)]),
    "stack": lambda x: jnp.stack([*x][::-1]) * jnp.tile(x[:2], 2),
    "transpose": lambda x: x.reshape(2, 2).T.ravel() + x.reshape(2, 2).ravel("F"),
    "matmul": lambda x: MATRIX @ x,
    "einsum": lambda x: jnp.einsum("bi,bj->ij", x.reshape(2, 2), x.reshape(2, 2)).ravel(),
    "batched": lambda x: jnp.einsum(
        "bi,bij->bj", x.reshape(2, 2), MATRIX[:2].reshape(2, 2, 2)
    ).ravel(),
    "extremes": lambda x: x - x.max() + x.reshape(2, 2).min(0).sum(),
    "argmax": lambda x: x * jnp.argmax(x) + jnp.argmin(x),
    "prod": lambda x: x + x.prod(),
    "cumsum": lambda x: jnp.cumsum(x) + lax.cumprod(x, reverse=True),
    "any": lambda x: jnp.where(jnp.any(x > 1), x, 1) + jnp.all(jnp.isfinite(x)),
    "gather": lambda x: (
        x[np.array([3, 0, 0, -2])] + x.at[np.array([9])].get(mode="fill", fill_value=2)
    ),
    "scatter": lambda x: x.at[1].set(x[3]).at[np.array([0, 0, 2])].add(x[1:]),
    "diag": lambda x: jnp.diag(jnp.outer(x, x)) + jnp.tril(MATRIX) @ x,
    "iota": lambda x: x * jnp.arange(1, 5) + jnp.linspace(0, 1, 4),
    "cond": lambda x: lax.cond(x[0] > 0, jnp.square, lambda x: 3 * x, x),
    "switch": lambda x: lax.switch((x > 0).sum(), [jnp.negative, jnp.square, jnp.abs], x),
    "scan": lambda x: lax.scan(lambda c, v: (c * 0.5 + v, c * v), x[0], x, reverse=True)[1],
    "fori": lambda x: lax.fori_loop(0, 3, lambda i, y: y.at[i + 1].add(0.5 * y[i]), x),
    "checkpoint": jax.checkpoint(lambda x: x * x[::-1]),
    "stop": lambda x: x * lax.stop_gradient(x),
}


def assert_lanes_agree(names):
    def f(x):
        for name in names:
            x = MOVES[name](x)
        return jnp.sum(x * np.float32([1, 2, -1, 0.5]))

    (graph, constants), _ = trace(
        lambda x: {"both": jax.value_and_grad(f)(x)}, x=POINTS[0].astype(np.float32)
    )
    scalar = lanes.to_lanes(graph)
    assert not isinstance(scalar, str), scalar
    assert all(kind.shape == () for kind in scalar.types)
    elements = [x for array in constants for x in np.ravel(array)]

    @jax.jit
    @jax.vmap
    def both(x):
        value, gradient = jax.value_and_grad(f)(x)
        return jnp.append(value, gradient), jnp.stack(scalar(constants=elements, x=list(x))["both"])

    expected, found = map(np.asarray, both(POINTS))
    # Sums of 1e30 cancel in an order that neither path promises.
    sound = ~(POINTS == 1e30).any(axis=1)
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(axis=1, keepdims=True) + 1
    np.testing.assert_allclose((found / scale)[sound], (expected / scale)[sound], atol=1e-4)


@pytest.mark.parametrize("name", MOVES)
def test_each_kind_of_operation(name):
    assert_lanes_agree([name])


@settings(max_examples=20)
@given(st.lists(st.sampled_from(list(MOVES)), min_size=2, max_size=3))
def test_generated_functions(names):
    assert_lanes_agree(names)


OPTIMIZERS = [
    optax.adam,
    optax.lion,
    optax.lamb,
    optax.adagrad,
    optax.yogi,
    optax.novograd,
    jaxrace.nesterov,
]
WRAPPERS = [optax.identity(), optax.clip_by_global_norm(1.0), optax.zero_nans(), optax.ema(0.5)]


@settings(max_examples=6, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from(list(MOVES)), min_size=1, max_size=2),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from(WRAPPERS),
)
def test_generated_races(names, factory, wrapper):
    def problem(start):
        def f(x):
            for name in names:
                x = MOVES[name](x)
            return jnp.sum(jnp.abs(x - 0.25))

        return Problem.from_function(f, start, noise=0.1)

    starts = sweep(problem, start=jaxrace.axis(POINTS[:150:8]))
    entry = sweep(lambda rate: optax.chain(wrapper, factory(rate)), rate=[1e-2, 0.1, 3e38])
    with jax.enable_x64(True), tiled():
        with lanes_path():
            fast = race(starts, entry, steps=4, seeds=2, target=1.0).data
        with plain_path():
            plain = race(starts, entry, steps=4, seeds=2, target=1.0).data
    assert (fast.attrs["path"], plain.attrs["path"]) == ("lanes", "vmap")
    for name in ("diverged_at", "steps_to_target"):
        np.testing.assert_array_equal(fast[name], plain[name])
    np.testing.assert_allclose(fast["loss"][:, :2], plain["loss"][:, :2], rtol=1e-7)


def test_paths_agree_where_runs_overflow_and_starts_are_not_finite():
    points = [(-1.5, 2.0), (np.inf, 0.0), (0.0, 1e30), (1.0, 1.0)]
    starts = sweep(
        lambda start: Problem.from_function(rosenbrock, start), start=jaxrace.axis(points)
    )
    entries = {"SGD": sweep(optax.sgd, learning_rate=[1e-4, 0.01, np.inf]), "Adam": optax.adam(0.1)}
    fast = race(starts, entries, steps=20).data
    with plain_path():
        plain = race(starts, entries, steps=20).data
    assert (fast.attrs["path"], plain.attrs["path"]) == ("lanes", "vmap")
    np.testing.assert_array_equal(fast["diverged_at"], plain["diverged_at"])
    np.testing.assert_array_equal(fast["diverged_at"][1:3], 0)
    np.testing.assert_allclose(fast["loss"], plain["loss"], rtol=1e-3)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: jnp.sort(p)[0] ** 2,
        lambda p: p[jnp.argmax(p)] ** 2,
        lambda p: jnp.abs(jnp.fft.fft(p)).sum(),
    ],
)
def test_a_step_that_lanes_cannot_express_takes_the_plain_path_by_itself(f):
    result = race(Problem.from_function(f, (1.0, 2.0, 4.0)), optax.sgd(0.1), steps=1)
    assert result.data.attrs["path"] == "vmap"
    start = jnp.array([1.0, 2.0, 4.0])
    np.testing.assert_allclose(result.final_params(), start - 0.1 * jax.grad(f)(start), rtol=1e-6)


def test_one_race_may_take_both_paths():
    entries = {"Adam": optax.adam(0.1), "Sorted": optax.stateless(lambda g, _: -jnp.sort(g) * 1e-3)}
    assert race(jaxrace.problems.bowl(), entries, steps=2).data.attrs["path"] == "lanes+vmap"
