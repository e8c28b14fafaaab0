"""A cell run again compiles nothing, and any edit to its mathematics takes effect."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrace
from jaxrace import Problem, log_grid, race, sweep
from jaxrace._compiler import cache

SCALE = 1.0


def start_loss(f, **options):
    problem = Problem.from_function(f, (1.0, 2.0), **options)
    return race(problem, optax.sgd(0.0), steps=1).data["loss"][0, 0, 1].item()


def cell(rates, seeds, steps=100):
    problem = Problem.from_function(
        lambda p: jax.nn.relu(jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x), p)).sum(),
        lambda key: jax.random.normal(key, (2,)),
        noise=0.5,
    )
    entries = {
        "Adam": sweep(lambda rate: optax.chain(optax.clip(1), optax.adam(rate)), rate=rates),
        "Ours": sweep(lambda rate: jaxrace.rmsprop(rate), rate=rates),
    }
    return race(problem, entries, steps=steps, seeds=seeds)


def test_new_lambdas_values_and_nearby_counts_compile_nothing(compiles):
    cell(log_grid(1e-3, 1, 32), 8)
    compiles.clear()
    for rates, seeds, steps in [(32, 8, 100), (33, 9, 100), (10, 20, 110), (64, [7, 99], 100)]:
        cell(log_grid(1e-2, 2, rates), seeds, steps)
    assert not compiles


def test_a_model_with_new_data_of_the_same_shape_compiles_nothing(compiles):
    def fit(value):
        problem = Problem.from_data(
            lambda w, x: ((x - w) ** 2).mean(),
            lambda key: jax.random.uniform(key),
            np.full(300, value),
            batch_size=8,
        )
        return race(problem, optax.sgd(0.5), steps=1).final_params()

    assert fit(1.0) == pytest.approx(1)
    compiles.clear()
    assert fit(2.0) == pytest.approx(2)
    assert not compiles


def test_jaxs_composite_primitives_are_recognised(compiles):
    def loss(top):
        return start_loss(lambda p: jnp.interp(p, np.float32([0, 4]), np.float32([0, top])).sum())

    assert loss(4) == 3
    compiles.clear()
    assert loss(8) == 6
    assert not compiles


def test_an_edited_global(monkeypatch):
    def f(p):
        return SCALE * p.sum()

    assert start_loss(f) == 3
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert start_loss(f) == 6


@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
@pytest.mark.parametrize("size", [2, 1000])
def test_a_closed_over_array_edited_in_place(dtype, size):
    weights = np.ones(size, dtype)

    def f(p):
        return (p * weights[:2]).sum() + (p[0] * weights).sum()

    assert start_loss(f) == 3 + size
    weights[1] = 0
    assert start_loss(f) == size


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda g: lambda p: jax.lax.cond(p[0] > 0, jax.jit(g), jnp.sum, p),
    "scan and sort": lambda g: lambda p: jax.lax.map(jax.jit(g), jnp.sort(p)[None])[0],
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_constants_deep_inside(wrap):
    for number, array in [(1.0, [1, 1]), (2.0, [1, 1]), (2.0, [1, 5])]:
        weights = jnp.array(array, float)
        f = wrap(lambda p, number=number, weights=weights: number * (p * weights).sum())
        assert start_loss(f) == number * (array[0] + 2 * array[1])


def scaled(p):
    return SCALE * p.sum()


def scaled_turn(total, p):
    return total + scaled(p), None


@pytest.mark.parametrize(
    "f",
    [
        jax.jit(scaled),
        jax.checkpoint(scaled),
        jax.jit(lambda p: jax.lax.cond(p[0] > 0, scaled, jnp.sum, p)),
        lambda p: jax.lax.scan(scaled_turn, 0.0, p)[0],
    ],
)
def test_a_global_edited_behind_jaxs_own_cache_of_traces(f, monkeypatch, compiles):
    assert start_loss(f) == 3
    compiles.clear()
    assert start_loss(f) == 3
    assert not compiles
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert start_loss(f) == 6


def test_two_callbacks_that_lower_alike():
    def through(function, p):
        return jax.pure_callback(function, jax.ShapeDtypeStruct((), p.dtype), p)

    found = [
        start_loss(functools.partial(through, g), gradient=jnp.zeros_like) for g in (np.min, np.max)
    ]
    assert found == [1, 2]


def test_arguments_that_swap_roles():
    slope = Problem.from_function(jnp.sum, (0.0,))
    factories = [lambda a, b: optax.sgd(a * 2), lambda a, b: optax.sgd(b * 2)]
    found = [
        race(slope, sweep(f, a=[1.0], b=[3.0]), steps=1).final_params().item() for f in factories
    ]
    assert found == [-2, -6]


def test_a_new_derivative_rule():
    for slope in (1.0, 3.0):
        f = jax.custom_jvp(lambda p: p.sum())
        f.defjvp(lambda p, t, slope=slope: (jnp.sum(p[0]), slope * jnp.sum(t[0])))
        assert (
            race(Problem.from_function(f, (0.0,)), optax.sgd(1.0), steps=1).final_params() == -slope
        )


def test_a_result_keeps_the_mathematics_that_it_was_raced_with(monkeypatch):
    weights = np.ones(2, np.float32)
    problem = Problem.from_function(lambda p: SCALE * (p * weights).sum(), (0.0, 0.0))
    result = race(problem, optax.sgd(1.0), steps=1, keep="none")
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    weights[:] = 7
    assert result.final_params().tolist() == [-1, -1]


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 3)
    monkeypatch.setattr(cache, "_compiled", type(cache._compiled)())
    assert [start_loss(lambda p, k=k: k * p.sum()) for k in (11, 12)] == [33, 36]
    assert len(cache._compiled) == 3
