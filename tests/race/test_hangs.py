"""Races that must end: LAPACK, FFT, loops, callbacks and errors. pytest-timeout ends a hang."""

import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import threadpoolctl
from race.helpers import losses, plain_loop

import jaxrace
from jaxrace import Problem, log_grid, race, sweep
from jaxrace._runtime import machine

pytestmark = pytest.mark.timeout(200)

SIDE = 64
START = np.random.default_rng(0).normal(size=(SIDE, SIDE)).astype(np.float32) / SIDE**0.5
RATES = [1e-3, 2e-3, 3e-3, 4e-3, 5e-3, 6e-3]

# Each maps a positive definite matrix to a matrix of its shape.
ROUTINES = {
    "cholesky": jnp.linalg.cholesky,
    "solve": lambda a: jnp.linalg.solve(a, a @ a),
    "eigh": lambda a: a * jnp.linalg.eigvalsh(a)[-1] / 10,
    "svd": lambda a: a * jnp.linalg.svd(a, compute_uv=False)[0] / 10,
    "qr": lambda a: jnp.abs(jnp.linalg.qr(a, mode="r")),
    "fft": lambda a: jnp.fft.fft2(jnp.tile(a, (2, 2))).real[:SIDE, :SIDE] / SIDE**2,
    "own batch, in a loop": lambda a: jax.lax.scan(
        lambda x, _: (jnp.linalg.inv(jnp.stack([x, 2 * x, 3 * x])).sum(0), None), a, length=2
    )[0],
}


def definite(x):
    return x @ x.T + jnp.eye(SIDE)


def blas_threads():
    return {each["filepath"]: each["num_threads"] for each in threadpoolctl.threadpool_info()}


def assert_as_alone(f, factory):
    """Even on one seed there is a job for each core, and the runs equal a plain loop."""
    before = blas_threads()
    arguments = Problem.from_function(f, START), sweep(factory, rate=RATES)
    result = race(*arguments, steps=30, record=1)
    assert before.items() <= blas_threads().items()
    expected, _ = plain_loop(f, jnp.asarray(START), factory(RATES[-1]), 30)
    np.testing.assert_allclose(losses(result)[-1, 0], expected[[0, -1]], rtol=2e-3)
    if jax.default_backend() == "cpu":
        assert jaxrace.plan(*arguments, steps=30, record=1).loops >= min(
            machine.cores(), len(RATES) // 2
        )


@pytest.mark.parametrize("routine", ROUTINES.values(), ids=ROUTINES)
def test_linear_algebra_in_the_loss(routine):
    assert_as_alone(lambda p: jnp.mean(routine(definite(p)) ** 2), lambda rate: optax.sgd(rate))


@pytest.mark.parametrize("routine", ROUTINES.values(), ids=ROUTINES)
def test_linear_algebra_in_the_optimizer(routine):
    def factory(rate):
        return optax.stateless(lambda g, _: -rate * routine(definite(g)) @ g / 10)

    assert_as_alone(lambda p: jnp.sum(p**2) / 2, factory)


def test_a_gaussian_process_on_several_seeds():
    x = jnp.linspace(0, 10, 60)

    def likelihood(p):
        kernel = jnp.exp(p[0] - (x[:, None] - x) ** 2 / jnp.exp(2 * p[1]) / 2)
        root = jnp.linalg.cholesky(kernel + (0.01 + jnp.exp(p[2])) * jnp.eye(60))
        fit = jnp.sin(x) @ jax.scipy.linalg.cho_solve((root, True), jnp.sin(x))
        return fit / 2 + jnp.log(jnp.diag(root)).sum()

    problem = Problem.from_function(likelihood, lambda key: jax.random.normal(key, (3,)))
    result = race(problem, sweep(optax.adam, learning_rate=log_grid(0.01, 1, 8)), steps=50, seeds=4)
    start = jnp.asarray(result.data["params"][0, 3, 0].values)
    expected, _ = plain_loop(likelihood, start, optax.adam(0.01), 50)
    np.testing.assert_allclose(losses(result)[0, 3], expected, rtol=1e-3, atol=1e-3)


def halvings(size):
    """Never ends for an infinite size."""
    return jax.lax.while_loop(lambda s: s > 1, lambda s: s / 2, jax.lax.stop_gradient(size))


def square(p):
    return jnp.sum(p**2)


def refusing(vmap_method, calls):
    """The square, beside a callback that raises on what is not finite, as SciPy does."""

    def check(x):
        calls.append(np.asarray_chkfinite(x))
        return np.zeros(x.shape[:-1], x.dtype)

    def f(p):
        like = jax.ShapeDtypeStruct((), p.dtype)
        return square(p) + jax.pure_callback(
            check, like, jax.lax.stop_gradient(p), vmap_method=vmap_method
        )

    return f


def sgd(rate):
    return optax.sgd(rate)


def looping_sgd(rate):
    return optax.stateless(lambda g, p: -rate * g * (1 + 0 * halvings(square(p))))


@pytest.mark.parametrize(
    ("f", "factory"),
    [
        (lambda p: square(p) + 0 * halvings(jnp.abs(p).max()), sgd),
        (square, looping_sgd),
        (refusing("sequential", []), sgd),
        (refusing("broadcast_all", []), sgd),
        (lambda p: square(p) + 0 * jnp.linalg.svd(jnp.diag(p) + 1, compute_uv=False)[0], sgd),
    ],
    ids=["loop", "loop in update", "callback", "batched callback", "svd"],
)
def test_a_dead_run_is_never_stepped_on(f, factory):
    entries = {"Mixed": sweep(factory, rate=[0.1, 100.0]), "Doomed": factory(1000.0)}
    data = race(Problem.from_function(f, (1.0, 2.0)), entries, steps=60, record=2).data
    # A step multiplies the loss, 5, by 199² or 1999², and float32 ends at 3e38.
    assert data["diverged_at"][:, 0].values.tolist() == [-1, 9, 6]
    assert data["loss"][0, 0, -1] == pytest.approx(5 * 0.8**120, rel=1e-3)


def test_on_data_a_loop_never_sees_parameters_that_are_not_finite():
    def loss(w, x):
        return jnp.mean((w - x) ** 2) + 0 * halvings(jnp.abs(w))

    problem = Problem.from_data(loss, 2.0, np.ones(8), batch_size=2)
    data = race(problem, sweep(sgd, rate=[0.1, 100.0]), steps=60, seeds=3, record=1).data
    np.testing.assert_array_equal(data["diverged_at"], [[-1] * 3, [9] * 3])


def test_a_loop_in_a_branch_that_is_not_taken_never_runs():
    def f(p):
        def doublings(size):  # Never ends for a size of 0 or less.
            return jax.lax.while_loop(lambda s: s < 1, lambda s: 2 * s, size)

        size = jax.lax.stop_gradient(p)
        return p + 0 * jax.lax.cond(size > 0, doublings, jnp.zeros_like, size)

    found = losses(race(Problem.from_function(f, 1.0), sweep(sgd, rate=[0.125, 1.0]), steps=4))
    assert found[:, 0, -1].tolist() == [0.5, -3]


def test_a_callback_is_called_only_for_real_runs():
    problem = Problem.from_function(refusing("sequential", calls := []), (1.0, 2.0), noise=0.1)
    race(problem, sweep(sgd, rate=[0.1, 0.2]), steps=5, seeds=2)
    assert len(calls) == 1 + 4 * (5 + 6)  # the start; then each run's steps and records


def test_a_callback_that_draws_numbers_runs_on_every_seed_and_keeps_what_was_scored():
    rng = np.random.default_rng(0)

    def noisy(p):
        return 2 * p + jax.pure_callback(lambda x: rng.normal(size=x.shape).astype(x.dtype), p, p)

    problem = Problem.from_function(square, np.ones(20), gradient=noisy)
    result = race(problem, optax.sgd(0.1), steps=3, seeds=3)
    assert len(set(ends := losses(result)[0, :, -1])) == 3
    assert not result.data.attrs["deterministic"]
    assert square(result.final_params(seed=1)) == pytest.approx(ends[1])
    steady = Problem.from_function(refusing("sequential", []), (1.0, 2.0))
    assert race(steady, optax.sgd(0.1), steps=3, seeds=2).data.attrs["deterministic"]


def test_an_error_in_one_run_names_it_and_keeps_the_others():
    def misfit(rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        solution = diffrax.diffeqsolve(
            term,
            diffrax.Heun(),
            0,
            1,
            0.1,
            1.0,
            rate,
            stepsize_controller=controller,
            max_steps=200,
        )
        return 10 * (solution.ys[0] - 0.1) ** 2

    entries = {"SGD": sweep(optax.sgd, learning_rate=[0.01, 1000.0, 0.02])}
    with pytest.raises(jax.errors.JaxRuntimeError) as raised:
        race(Problem.from_function(misfit, 1.0), entries, steps=4)
    assert str(raised.value).startswith("Entry 'SGD' (learning_rate=1000.0) on seed 0 raised")
    assert "maximum number of solver steps" in str(raised.value)
    finished = raised.value.result
    assert finished.data["learning_rate"].values.tolist() == [0.01, 0.02]
    expected, _ = plain_loop(misfit, jnp.float32(1), optax.sgd(0.02), 4)
    np.testing.assert_allclose(losses(finished)[1, 0], expected, rtol=1e-4)


def test_an_error_on_one_seed_or_problem_keeps_the_rest():
    def problem(limit):
        def check(x, limit):
            if x > limit:
                raise ValueError("too far")
            return x * 0

        def f(p):
            return p**2 + jax.pure_callback(check, p, *jax.lax.stop_gradient((p, limit)))

        return Problem.from_function(f, lambda key: jax.random.uniform(key))

    starts = race(problem(9.0), optax.sgd(0.1), steps=1, seeds=4).data["params"][0, :, 0, 0].values
    limit, worst = float(np.sort(starts)[-2:].mean()), int(starts.argmax())
    message = rf"on seed {worst} and the problem \(limit={limit}\) raised ValueError: too far"
    with pytest.raises(jax.errors.JaxRuntimeError, match=message) as raised:
        race(sweep(problem, limit=[limit]), optax.sgd(0.1), steps=3, seeds=4)
    assert raised.value.result.data["seed"].values.tolist() == sorted({0, 1, 2, 3} - {worst})


def test_a_step_far_dearer_than_its_estimate_still_shows_progress_and_is_stored(tmp_path):
    def dear(p):
        def turn(x):
            return x + jnp.sin(x) / 1e6 + 1

        return square(p) + 0 * jax.lax.while_loop(
            lambda x: x < 2e5, turn, jax.lax.stop_gradient(p[0])
        )

    shares, deadline = [], time.monotonic() + 150

    def stop_once_stored(share):
        shares.append(share)
        if list(tmp_path.glob("*running*")) or time.monotonic() > deadline:
            raise KeyboardInterrupt

    options = {"steps": 10**6, "checkpoint": tmp_path, "progress": stop_once_stored}
    with pytest.raises(jaxrace.Interrupted):
        race(Problem.from_function(dear, (1.0, 2.0)), optax.sgd(1e-6), **options)
    assert list(tmp_path.glob("*running*"))
    assert 0 < shares[-1] < 0.5
