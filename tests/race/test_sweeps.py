import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from race.helpers import losses, plain_loop, rosenbrock

import jaxrace
from jaxrace import Problem, axis, fixed, grid, log_grid, log_uniform, race, sweep, uniform

START = (-1.5, 2.0)
PROBLEM = Problem.from_function(rosenbrock, START)
SLOPE = Problem.from_function(lambda p: p.sum(), (0.0,))  # a step of SGD subtracts its rate


def anything(**arguments):
    return optax.sgd(0.1)


def test_axes_multiply_in_the_order_written_and_the_rest_is_constant():
    made = sweep(
        anything, b=range(2), pair=(1, 2), a=np.array([0.5, 0.25, 0.125]), whole=fixed([3])
    )
    assert made.constants == {"pair": (1, 2), "whole": [3]}
    data = race(SLOPE, made, steps=1).data
    assert list(zip(data["b"].values, data["a"].values, strict=True))[2:4] == [(0, 0.125), (1, 0.5)]


def test_grids_have_the_labels_that_people_type():
    assert log_grid(1e-4, 100, 7).tolist() == [1e-4, 1e-3, 0.01, 0.1, 1, 10, 100]
    assert grid(-0.3, 0.7, 11).tolist() == [round(i / 10 - 0.3, 1) for i in range(11)]


@given(st.floats(1e-30, 1e30), st.floats(1e-30, 1e30), st.integers(2, 50))
def test_grids_are_numpys(lo, hi, n):
    np.testing.assert_allclose(log_grid(lo, hi, n), np.geomspace(lo, hi, n), rtol=1e-12)
    np.testing.assert_allclose(
        grid(-lo, hi, n), np.linspace(-lo, hi, n), atol=1e-12 * (lo + hi), rtol=0
    )


def test_samples_are_drawn_together_evenly_and_repeatably():
    space = sweep(anything, rate=log_uniform(1e-4, 1), flag=[True, False], decay=uniform(0, 1))
    points, flags = space.sample(64).axes
    assert (space.sample(64).size, flags) == (128, {"flag": (True, False)})
    cells = np.histogram2d(np.log10(points["rate"]), points["decay"], 8, [(-4, 0), (0, 1)])[0]
    np.testing.assert_array_equal(cells, 1)
    np.testing.assert_array_equal(space.sample(10).axes[0]["rate"], points["rate"][:10])
    assert space.sample(10, seed=1).axes[0]["rate"][0] != points["rate"][0]


def warmed_up(peak_value, warmup_steps):
    return optax.adam(optax.warmup_cosine_decay_schedule(0, peak_value, warmup_steps, 12))


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        (warmed_up, {"peak_value": [0.01, 0.1], "warmup_steps": [2, 5]}),
        (
            optax.sgd,
            {"learning_rate": [1e-4], "momentum": [None, 0.5, 0.9], "nesterov": [False, True]},
        ),
        (
            lambda rate, kind: getattr(optax, kind)(rate),
            {"rate": [0.01, 0.1], "kind": ["adam", "lion"]},
        ),
        (optax.adam, {"learning_rate": [0.1, optax.linear_schedule(0.1, 0, 8)]}),
        (lambda k: optax.MultiSteps(optax.adam(0.1), k), {"k": [1, 3]}),
    ],
)
def test_what_cannot_be_traced_equals_one_by_one_runs(factory, arguments):
    made = sweep(factory, **arguments)
    result = race(PROBLEM, made, steps=10)
    for config, positions in enumerate(np.ndindex(made.shape)):
        chosen = {
            name: values[i] for (name, values), i in zip(arguments.items(), positions, strict=True)
        }
        expected, _ = plain_loop(rosenbrock, START, factory(**chosen), 10)
        np.testing.assert_allclose(losses(result)[config, 0], expected, rtol=2e-4)


def test_only_the_argument_that_is_branched_on_becomes_static():
    def factory(rate, switch):
        return optax.sgd(rate if switch > 0 else 2 * rate)

    data = race(SLOPE, sweep(factory, rate=grid(1, 2, 500), switch=[-1.0, 1.0]), steps=1).data
    np.testing.assert_allclose(
        -data["loss"][:, 0, 1], data["rate"] * np.where(data["switch"] > 0, 1, 2), rtol=1e-6
    )


def test_groups_that_differ_only_in_numbers_share_one_program():
    entries = {f"Adam {i}": optax.adam(0.01 * (i + 1), b1=0.02 * (i + 1)) for i in range(20)}
    result = race(PROBLEM, entries, steps=10)
    two = dict(list(entries.items())[:2])
    assert jaxrace.plan(PROBLEM, entries, steps=10).compile() == (
        jaxrace.plan(PROBLEM, two, steps=10).compile()
    )
    for name in ("Adam 0", "Adam 13"):
        expected, _ = plain_loop(rosenbrock, START, entries[name], 10)
        np.testing.assert_allclose(losses(result, name)[0, 0], expected, rtol=2e-4)


def test_repeats_of_a_flag_or_a_name_are_one_group():
    entry = sweep(
        lambda kind, rate: getattr(optax, kind)(rate), kind=["sgd", "sign_sgd"] * 50, rate=0.5
    )
    np.testing.assert_array_equal(losses(race(SLOPE, entry, steps=1))[:, 0, 1], [-0.5] * 100)


def test_traced_ints_keep_their_meaning_and_come_back_as_ints():
    result = race(SLOPE, sweep(lambda k: optax.sgd(10**-k), k=[2, 3]), steps=1)
    np.testing.assert_allclose(-losses(result)[:, 0, 1], [0.01, 0.001], rtol=1e-6)
    assert repr(result.best()) == "{'k': 2}"


def test_ints_too_large_for_float32_stay_exact():
    result = race(SLOPE, sweep(lambda k: optax.sgd(k % 10), k=[2**24 + 1, 2**24 + 3]), steps=1)
    assert (-losses(result)[:, 0, 1]).tolist() == [7, 9]


def test_our_schedules_make_one_group_of_any_size():
    def factory(peak, warmup_steps):
        return jaxrace.sgd(jaxrace.schedules.warmup_cosine(peak, warmup_steps, 200))

    result = race(
        SLOPE, sweep(factory, peak=[0.1, 1.0], warmup_steps=range(1, 100)), steps=200, record=1
    )
    schedule = optax.warmup_cosine_decay_schedule(0, 1.0, 37, 200)
    found = result.grid()["loss"].sel(peak=1.0, warmup_steps=37, step=200).item()
    assert -found == pytest.approx(float(schedule(jnp.arange(200)).sum()), rel=1e-4)


def test_past_64_groups_the_argument_and_the_way_out_are_named():
    with pytest.raises(
        ValueError, match=r"'Warm'.*warmup_steps cannot be traced.*jaxrace\.schedules"
    ):
        race(
            SLOPE,
            {
                "Warm": sweep(
                    lambda warmup_steps: warmed_up(0.1, warmup_steps), warmup_steps=grid(1, 9, 65)
                )
            },
            steps=1,
        )


@pytest.mark.parametrize("start", [[1.0, 2.0], np.ones(2), np.ones((3, 2)), [(1, 2), (3, 4)]])
def test_a_bare_list_of_starts_is_ambiguous(start):
    with pytest.raises(ValueError, match=r"start=axis\(.*start=fixed\("):
        sweep(jaxrace.problems.bowl, start=start)


def test_axis_takes_tuples_as_they_are():
    made = sweep(lambda betas: optax.adam(0.1, *betas), betas=axis([(0.9, 0.99), (0.5, 0.6)]))
    assert race(PROBLEM, made, steps=5).best()["betas"] in [(0.9, 0.99), (0.5, 0.6)]


@pytest.mark.parametrize("arguments", [{"size": [2, 3]}, {"scale": [1.0, 0.5]}])
def test_a_factory_that_draws_its_own_numbers_is_descended_and_scored_on_the_same_ones(arguments):
    rng = np.random.default_rng(0)

    def factory(size=2, scale=1.0):
        centre = rng.normal(size=size)
        return Problem.from_function(lambda x: scale * jnp.sum((x - centre) ** 2), np.zeros(size))

    found = losses(race(sweep(factory, **arguments), optax.sgd(0.5), steps=40))
    assert (found[..., 0] > 0.01).all()
    np.testing.assert_allclose(found[..., -1], 0, atol=1e-10)


def test_a_factorys_own_jax_work_is_done_once_and_is_concrete():
    def factory(scale):
        weights = jnp.linalg.qr(jnp.eye(2) + 1)[0]
        weights = weights / float(jnp.linalg.norm(weights, 2))
        return Problem.from_function(
            lambda x: scale * jnp.sum((weights @ x) ** 2), (3, 4), name=f"at {scale}"
        )

    data = race(sweep(factory, scale=grid(1, 2, 100)), optax.sgd(0.1), steps=1).data
    np.testing.assert_allclose(data["loss"][:, 0, 0, 0], 25 * data["scale"], rtol=1e-5)
    assert (data.attrs["path"], data.attrs["problem"]) == ("lanes", "factory")


def test_replayed_noise_may_depend_on_a_swept_argument():
    def factory(size):
        return Problem.from_function(
            jnp.sum, (0.0,), noise=jaxrace.problems.replay(size * np.ones((1, 1)))
        )

    assert losses(race(sweep(factory, size=[0.5, 2.0]), optax.sgd(1.0), steps=1))[
        ..., 1
    ].ravel().tolist() == [-1.5, -3]


def test_counts_beside_infinity_stay_ints():
    entry = sweep(lambda k: optax.sgd(len(range(k)) if k < np.inf else 1), k=[3, np.inf])
    assert repr(race(SLOPE, entry, steps=1).best()) == "{'k': 3}"
