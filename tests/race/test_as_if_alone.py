"""Each run of a race is what a plain jitted loop gives for that configuration alone."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.experimental.ode import odeint
from race.helpers import (
    lanes_path,
    losses,
    plain_loop,
    plain_path,
    planned_for,
    runs_last_path,
    tiled,
)

import jaxrace
from jaxrace import Problem, axis, grid, log_grid, problems, race, schedules, sweep, uniform

START, STEPS = (1.0, -2.0, 0.5), 6
SQUARE = Problem.from_function(lambda p: jnp.sum(p**2), (1.0, 2.0))
SLOPE = Problem.from_function(lambda p: p.sum(), (0.0,))  # a step of SGD subtracts its rate


def halved(size):
    return jax.lax.while_loop(lambda s: s > 1, lambda s: s / 2, jax.lax.stop_gradient(size))


def definite(p):
    return jnp.outer(p, p) + jnp.eye(3)


TERMS = {
    "valley": lambda p: jnp.sum((p[1:] - p[:-1] ** 2) ** 2) / 10,
    "hinge": lambda p: jnp.sum(jnp.where(p > 0, p, 0)),
    "mask": lambda p: jnp.sum(p * (p > 0.2)),
    "barrier": lambda p: jnp.where(p[0] < 0.55, jnp.inf, 0),
    "cholesky": lambda p: jnp.log(jnp.diag(jnp.linalg.cholesky(definite(p)))).sum(),
    "eigh": lambda p: jnp.linalg.eigvalsh(definite(p))[-1],
    "fft": lambda p: jnp.abs(jnp.fft.fft(p + 3)).sum(),
    "scan": lambda p: jax.lax.scan(lambda c, x: (jnp.tanh(c + x), None), 0.0, p)[0],
    "while": lambda p: halved(jnp.abs(p).max()) * p[0],
}


def counting(change):
    """A transformation that gives `change(gradient, count)`, counting from 1."""
    return optax.GradientTransformation(
        lambda _: jnp.int32(1), lambda g, count, _=None: (change(g, count), count + 1)
    )


def newton_like(damping):
    return optax.stateless(lambda g, p: jnp.linalg.solve(definite(p) + damping * jnp.eye(3), g))


# A transformation of one argument, and the values that it may be swept over.
STAGES = {
    "by type": (
        lambda c: optax.clip(c) if isinstance(c, float) else optax.identity(),
        [None, 0.01, 0.1, 1, np.inf],
    ),
    "by value": (lambda c: optax.scale(2 if c > 1 else 0.5), [0, 0.5, 2, 3.5]),
    "doubling floats": (lambda c: optax.scale(c * 2 if type(c) is float else c), [0.25, 0.5, 1]),
    "flag": (lambda on: optax.trace(0.5, nesterov=on), [False, True]),
    "momentum": (lambda m: optax.identity() if m is None else optax.trace(m), [None, 0, 0.5, 0.9]),
    "clip": (optax.clip, [0.1, 1, np.inf]),
    "norm": (optax.clip_by_global_norm, [0.5, 2, 10.0]),
    "decay": (optax.add_decayed_weights, [0, 0.0, 0.1, 1]),
    "adam": (lambda b1: jaxrace.optimizers.scale_by_adam(b1), [0, 0.5, 0.9]),
    "period": (lambda k: counting(lambda g, n: g * (n % k == 0)), [1, 2, 3.0]),
    "floor": (lambda k: counting(lambda g, n: g * jnp.floor(k / n) / k), [3, 6.0, 5.0]),
    "power": (lambda k: optax.scale(2**-k), [0, 1, 2, 0.5]),
    "repeat": (lambda k: optax.chain(*[optax.scale(0.5)] * k), [1, 2]),
    "solve": (newton_like, [0, 0.5, 2]),
    "loop": (lambda c: optax.stateless(lambda g, p: g * halved(c * jnp.abs(p).max())), [1, 2.5]),
}
PLANS = {
    "as planned": contextlib.nullcontext,
    "lanes": lanes_path,
    "runs last": runs_last_path,
    "vmap": plain_path,
    "vmap in turns": lambda: tiled(path="vmap"),
    "as on an accelerator": lambda: planned_for("tpu", call_seconds=2e-5),
    "in slices": lambda: tiled(call_seconds=1e-7),
}


def alone(f, optimizer):
    """A plain loop's losses, which are infinite from the first bad loss or parameter on."""

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(f)(params), state, params)
        return optax.apply_updates(params, updates), state

    params, found, score = jnp.array(START), np.full(STEPS + 1, np.inf), jax.jit(f)
    state = optimizer.init(params)
    for index in range(STEPS + 1):
        if not (np.isfinite(params).all() and score(params) < np.inf):
            break
        found[index] = score(params)
        params, state = step(params, state)
    return found


@st.composite
def swept_stages(draw):
    names = draw(st.lists(st.sampled_from(list(STAGES)), min_size=1, max_size=2))
    choices = (st.lists(st.sampled_from(STAGES[x][1]), min_size=1, max_size=3) for x in names)
    return names, [draw(each) for each in choices]


def assert_as_alone(terms, names, values, rates, plan):
    def f(p):
        return jnp.sum(p**2) + sum(TERMS[name](p) for name in terms)

    def factory(rate, **given):
        stages = (STAGES[name][0](x) for name, x in zip(names, given.values(), strict=True))
        return optax.chain(*stages, optax.scale(-rate))

    # Static arguments reach a factory before traced ones, so `given` is sorted.
    axes = {f"x{i}": each for i, each in enumerate(values)}
    entry = sweep(lambda rate, **x: factory(rate, **dict(sorted(x.items()))), rate=rates, **axes)
    with jax.enable_x64(True):
        with PLANS[plan]():
            found = losses(race(Problem.from_function(f, START), entry, steps=STEPS))[:, 0]
        configs = list(itertools.product(rates, *values))
        for i in np.unique(np.linspace(0, len(configs) - 1, 5).astype(int)):
            rate, *own = configs[i]
            expected = alone(f, factory(rate, **dict(zip(axes, own, strict=True))))
            np.testing.assert_allclose(found[i], expected, rtol=1e-6, err_msg=str(configs[i]))


@settings(max_examples=30, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from(list(TERMS)), max_size=2),
    swept_stages(),
    st.sampled_from([[0.1], [0.05, 1], [0.01, 0.2, np.inf], grid(0.01, 0.3, 333).tolist()]),
    st.sampled_from(list(PLANS)),
)
def test_generated_races(terms, stages, rates, plan):
    assert_as_alone(terms, *stages, rates, plan)


@pytest.mark.parametrize("name", STAGES)
def test_each_kind_of_argument(name):
    assert_as_alone([], [name], [STAGES[name][1]], [0.1], "as planned")


def test_a_factory_that_tells_floats_from_tracers():
    def factory(c):
        return optax.chain(STAGES["by type"][0](c), optax.sgd(0.1))

    found = losses(race(SQUARE, sweep(factory, c=[None, 0.01, 0.1]), steps=20))[:, 0, -1]
    np.testing.assert_allclose(found, [0.00066, 4.88, 3.88], rtol=1e-2)
    many = race(SQUARE, sweep(factory, c=grid(0.01, 0.1, 70)), steps=20)
    np.testing.assert_allclose(losses(many)[[0, -1], 0, -1], found[1:], rtol=1e-5)


def test_a_branch_for_one_value_in_the_middle_or_within_update():
    def middle(c):
        return optax.sgd(c) if not isinstance(c, float) or c != 0.5 else optax.set_to_zero()

    def late(c):
        return optax.stateless(lambda g, _: -g * (9 if isinstance(c, float) and c == 0 else c))

    for factory, expected in ((middle, [0, 0, -2]), (late, [-9, -0.5, -2])):
        found = losses(race(SLOPE, sweep(factory, c=[0.0, 0.5, 2.0]), steps=1))
        assert found[:, 0, 1].tolist() == expected


def test_a_factory_of_problems_that_tells_floats_from_tracers():
    def factory(weight):
        penalty = weight if isinstance(weight, float) else 0.0
        return Problem.from_function(lambda p: p**2 + penalty * p**4, 2.0)

    found = losses(race(sweep(factory, weight=[0.5, 1.0]), optax.sgd(0.0), steps=1))
    assert found[:, 0, 0, 0].tolist() == [12, 20]


@pytest.mark.parametrize("periods", [[7, 11], [7, 11, 13.0]])
def test_swept_ints_stay_exact_at_large_counts(periods):
    def factory(period):
        def update(grads, count, params=None):
            return -grads * (count % period == 0), count + 1

        return optax.GradientTransformation(lambda _: jnp.int32(2**26), update)

    found = losses(race(SLOPE, sweep(factory, period=periods), steps=77))[:2, 0, -1]
    assert found.tolist() == [-11, -7]


@pytest.mark.parametrize("count", [16, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_a_rule_between_sampled_arguments_is_checked_for_every_sample(count, seed):
    def factory(rate, warmup, total):
        return jaxrace.sgd(schedules.warmup_cosine(rate, warmup, total))

    space = sweep(factory, rate=uniform(0, 1), warmup=uniform(0, 100), total=uniform(0, 100))
    (points,) = space.sample(count, seed).axes
    second = np.sort(points["warmup"] - points["total"])[-2]
    only_one_is_wrong = {**points, "total": points["total"] + second + 1e-9}
    with pytest.raises(ValueError, match="must exceed warmup_steps"):
        race(SLOPE, jaxrace.Sweep(factory, (only_one_is_wrong,)), steps=1)


def test_our_own_optimizers_and_schedules_stay_traced_behind_a_users_factory():
    def factory(peak, warmup, b1, b2, eps, decay):
        rate = schedules.warmup_cosine(peak, warmup, 300)
        return jaxrace.adamw(rate, b1, b2, eps, weight_decay=decay)

    ranges = {"b1": uniform(0, 0.99), "b2": uniform(0.9, 0.99999), "eps": uniform(1e-9, 1e-3)}
    space = sweep(factory, peak=uniform(0, 1), **ranges, warmup=[0, 1, 50], decay=[0, 0.1, 1])
    # Static groups of so many configurations would be refused.
    assert race(SLOPE, space.sample(5000), steps=1).data.sizes["config"] == 45_000


@pytest.mark.parametrize("rates", [2, 4096])
@pytest.mark.parametrize("path", [lanes_path, runs_last_path, plain_path])
@pytest.mark.parametrize(
    "keep_if_finite",
    [
        lambda g, n: g * jnp.isfinite(jnp.sum(g**2)),
        lambda g, n: g * jnp.isfinite(g),
        lambda g, n: jnp.stack([g[0] * (n > 9), g[1]]),
    ],
)
def test_a_mask_meets_infinity_as_in_a_plain_step(keep_if_finite, path, rates):
    def factory(rate):
        return optax.chain(counting(keep_if_finite), optax.sgd(rate))

    def f(p):
        return jnp.sqrt(p[0]) + p[1] ** 2

    _, end = plain_loop(f, (0.0, 1.0), factory(0.1), 1)
    with path():
        entry = sweep(factory, rate=log_grid(0.01, 0.1, rates))
        data = race(Problem.from_function(f, (0.0, 1.0)), entry, steps=1).data
    assert (data["diverged_at"] == (-1 if np.isfinite(end).all() else 1)).all()


@pytest.mark.parametrize("rates", [2, 4096])
@pytest.mark.parametrize("path", [lanes_path, runs_last_path, plain_path])
def test_an_exact_quotient_is_not_rounded_down(path, rates):
    def factory(total, unused):
        return counting(lambda g, count: -g * jnp.floor(total / count))

    with path():
        result = race(SLOPE, sweep(factory, total=[41.0, 47.0], unused=grid(2, 3, rates)), steps=50)
    expected = [[-sum(total // count for count in range(1, 51))] * rates for total in (41, 47)]
    np.testing.assert_array_equal(losses(result)[:, 0, -1].reshape(2, -1), expected)


DECAY = 1.0


def decaying(y, t):
    return -DECAY * y


def solved(p):
    return odeint(decaying, p, jnp.array([0.0, 1.0]))[-1].sum()


def test_a_global_that_is_read_inside_a_solver_takes_effect(monkeypatch):
    problem = Problem.from_function(solved, (1.0,))
    entries = {
        "In the loss": optax.sgd(1.0),
        "In update": optax.stateless(lambda g, p: -solved(p) * jnp.ones(1)),
        "Through value_fn": optax.GradientTransformationExtraArgs(
            lambda _: (), lambda g, s, p, *, value_fn, **_: (-value_fn(p) * jnp.ones(1), s)
        ),
    }
    for decay in (1.0, 2.0):
        monkeypatch.setitem(globals(), "DECAY", decay)
        data = race(problem, entries, steps=1).data
        np.testing.assert_allclose(data["loss"][:, 0, 0], np.exp(-decay), rtol=1e-4)
        np.testing.assert_allclose(data["params"][:, 0, 1], 1 - np.exp(-decay), rtol=1e-4)


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        (problems.quadratic, {"condition_number": [10.0], "noise": [0.1]}),
        (problems.noisy_quadratic, {"batch_size": [4.0]}),
        (problems.logistic_regression, {"l2": [0.01]}),
        (problems.rosenbrock, {"start": axis([(0.5, 1.0)]), "noise": [0.5]}),
    ],
)
def test_the_librarys_problems_mean_the_same_when_traced(factory, arguments):
    plain = factory(**{k: getattr(x, "values", x)[0] for k, x in arguments.items()})
    found, expected = (
        race(x, optax.sgd(1e-3), steps=3) for x in (sweep(factory, **arguments), plain)
    )
    np.testing.assert_allclose(losses(found)[0], losses(expected), rtol=1e-5)
