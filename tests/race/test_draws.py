"""A run's draws depend on its seed, the stream and the step, and on nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from race.helpers import plain_loop, plain_path, rosenbrock, tiled
from scipy import stats

import jaxrace
from jaxrace import Problem, _random, race, sweep

# The gradient is all noise, so a path of plain SGD adds the draws up.
FLAT = Problem.from_function(lambda p: 0 * p.sum(), (0.0, 0.0, 0.0), noise=1.0)


def noise_of(result):
    return -np.diff(result.data["params"].values, axis=-2)


def drawn(needs, seed, steps, **options):
    one = functools.partial(_random.draw, needs, _random.seed_keys([seed])[0], **options)
    return jax.jit(jax.vmap(one))(np.arange(steps, dtype=np.int32))


def test_the_unrolled_cipher_gives_the_bits_of_jaxs_own():
    needs = _random.Needs(noise=5, examples=9, batch_size=2, key=True)
    seed = 2**40 + 3
    jax.tree.map(
        np.testing.assert_array_equal, drawn(needs, seed, 50, alone=True), drawn(needs, seed, 50)
    )


def test_streams_are_jax_fold_ins():
    key = jax.random.key(7)
    expected = jax.random.key_data(jax.random.fold_in(key, _random.Stream.OPTIMIZER))
    np.testing.assert_array_equal(
        jax.random.key_data(_random.stream(jax.random.key_data(key), _random.Stream.OPTIMIZER)),
        expected,
    )


def test_noise_is_standard_normal_and_uncorrelated():
    noise = noise_of(race(FLAT, optax.sgd(1.0), steps=200, seeds=64))[0]
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    for axis in range(3):
        ahead = np.roll(noise, 1, axis)
        assert abs(np.corrcoef(noise.ravel(), ahead.ravel())[0, 1]) < 4 / np.sqrt(noise.size)


def test_draws_ignore_entries_neighbours_steps_records_and_plans():
    alone = race(FLAT, optax.sgd(1.0), steps=30, seeds=[5]).data["params"].values[0, 0]
    entries = {"Adam": optax.adam(0.1), "SGD": sweep(optax.sgd, learning_rate=[0.5, 1.0, 2.0])}
    settings = {"steps": 50, "seeds": [*range(40, 60), 5], "record": [7, 30], "keep": "path"}
    results = [race(FLAT, entries, **settings)]
    with tiled(call_seconds=1e-7):
        results.append(race(FLAT, entries, **settings))
    with tiled(), plain_path():
        results.append(race(FLAT, entries, **settings))
    for result in results:
        found = result.data["params"].sel(config=2, seed=5, step=[7, 30])
        np.testing.assert_array_equal(found, alone[[7, 30]])


def test_a_race_adds_the_noise_that_a_plain_loop_would():
    noise = 0.5 * drawn(_random.Needs(noise=2), 3, 60).noise
    expected, _ = plain_loop(rosenbrock, (-1.5, 2.0), optax.adam(0.05), 60, noise)
    problem = jaxrace.problems.rosenbrock(noise=0.5)
    raced = race(problem, optax.adam(0.05), steps=60, seeds=[3]).data["loss"][0, 0]
    np.testing.assert_allclose(raced, expected, rtol=1e-3)
    alone = jaxrace.run(problem, optax.adam(0.05), jax.random.key(3), steps=60)
    np.testing.assert_allclose(alone.loss, expected, rtol=1e-3)


def test_seeds_that_jax_would_wrap_are_distinct():
    noise = noise_of(race(FLAT, optax.sgd(1.0), steps=30, seeds=[5, 2**32 + 5, 2**63 - 1]))[0]
    assert len(np.unique(noise[:, 0, 0])) == 3


def test_the_default_prng_and_precision_do_not_change_the_draws():
    problem = Problem.from_function(
        FLAT.loss, lambda key: jax.random.normal(key, (3,), "float32"), noise=1.0
    )
    expected = race(problem, optax.sgd(1.0), steps=5, seeds=2).data["params"]
    with jax.default_prng_impl("rbg"), jax.enable_x64(True):
        np.testing.assert_array_equal(
            race(problem, optax.sgd(1.0), steps=5, seeds=2).data["params"], expected
        )
    assert not np.array_equal(expected[0, 0, 0], expected[0, 1, 0])


@pytest.mark.parametrize(("examples", "batch_size"), [(2, 1), (10, 4), (97, 96), (1000, 64)])
def test_each_example_comes_once_an_epoch(examples, batch_size):
    steps = -(-6 * examples // batch_size)
    rows = drawn(_random.Needs(examples=examples, batch_size=batch_size), 0, steps).batch
    epochs = np.asarray(rows).ravel()[: 6 * examples].reshape(6, examples)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(examples), (6, 1)))
    assert examples < 10 or len(np.unique(epochs, axis=0)) == 6


def test_every_order_of_a_small_set_is_as_likely():
    rows = np.asarray(drawn(_random.Needs(examples=4, batch_size=2), 1, 9600).batch).reshape(-1, 4)
    counts = np.unique(rows, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-3


def test_all_entries_meet_the_same_batches():
    # Each step subtracts 1 from the coordinates of the examples in its batch.
    problem = Problem.from_data(lambda p, x: (x @ p).sum(), jnp.zeros(12), np.eye(12), batch_size=4)
    entries = {"a": optax.sgd(1.0), "b": jaxrace.momentum(1.0, decay=0.0)}
    paths = (
        race(problem, entries, steps=6, seeds=2, keep="path", record="all").data["params"].values
    )
    np.testing.assert_array_equal(paths[0], paths[1])
    np.testing.assert_array_equal(paths[0, :, [3, 6]].reshape(2, -1), [[-1] * 24, [-2] * 24])
    assert not np.array_equal(paths[0, 0], paths[0, 1])


def test_noise_may_be_given_for_each_coordinate():
    problem = Problem.from_function(FLAT.loss, (0.0, 0.0, 0.0), noise=[0.0, 1.0, 3.0])
    expected = noise_of(race(FLAT, optax.sgd(1.0), steps=30, seeds=[5])) * [0, 1, 3]
    found = noise_of(race(problem, optax.sgd(1.0), steps=30, seeds=[5]))
    np.testing.assert_allclose(found, expected, atol=1e-5)
