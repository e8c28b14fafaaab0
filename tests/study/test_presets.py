"""The rivals and the suite. Racing them all takes minutes, and is left to benchmarks/league.py."""

import functools
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from study.scripted import PROBLEM, valley

import jaxrace
from jaxrace import compare, log_uniform, presets, sweep
from jaxrace._sweep import Piecewise
from jaxrace.presets import _suite

RIVALS, STEPS = presets.rivals(), 200
suite = functools.cache(presets.suite)


def middle(name):
    return {key: float(x.quantile(0.5)) for key, x in RIVALS[name].distributions.items()}


def test_every_rival_learns_from_the_middle_of_its_ranges_and_with_no_momentum_or_decay():
    def corners(name):
        rate, momentum, decay = middle(name).items()
        values = {rate[0]: [rate[1]] * 2, momentum[0]: [momentum[1], 0], decay[0]: [decay[1], 0]}
        axis = {key: np.array(x, float) for key, x in values.items()}
        return jaxrace.Sweep(RIVALS[name].factory, (axis,), given=RIVALS[name].given)

    bowl = jaxrace.Problem.from_function(lambda x: jnp.sum((x - 0.3) ** 2), np.array([0.1, 0.5]))
    result = jaxrace.race(bowl, {x: corners(x) for x in RIVALS}, steps=STEPS, record=1)
    start, end = result.data["loss"].values[:, 0].T
    assert len(end) == 2 * len(RIVALS) >= 24
    assert (end < start / 20).all()


@pytest.mark.parametrize("steps", [50, 400])
def test_the_schedule_fits_the_length(steps):
    """On a constant slope, each of Adam's steps is as long as its rate."""
    adamw = RIVALS["AdamW"].factory(learning_rate=0.5, b1=0.9, weight_decay=0.0, steps=steps)

    def step(state, _):
        return adamw.update(jnp.float32(3), state, jnp.float32(0))[::-1]

    _, updates = jax.lax.scan(step, adamw.init(jnp.float32(0)), length=steps)
    expected = np.interp(np.arange(steps), [0, steps / 10, steps], [0, 0.5, 0])
    np.testing.assert_allclose(-updates, expected, atol=1e-5)


def test_muon_orthogonalises_kernels_of_either_layout_and_no_column():
    random = np.random.RandomState(0)
    shapes = {"flax": (3, 3, 2, 4), "equinox": (4, 2, 3, 3), "column": (5, 1)}
    grads = {name: random.normal(size=x).astype("f4") for name, x in shapes.items()}
    # Four outputs of very different sizes, which only orthogonalising makes alike.
    sizes = np.float32([1, 2, 4, 20])
    grads["flax"] *= sizes
    grads["equinox"] *= sizes[:, None, None, None]
    muon = RIVALS["Muon"].factory(learning_rate=1.0, momentum=0.0, weight_decay=0.0, steps=10)

    @jax.jit
    def second_update(grads):
        return muon.update(grads, muon.update(grads, muon.init(grads), grads)[1], grads)[0]

    updates = second_update(grads)
    np.testing.assert_allclose(updates["column"], -np.sign(grads["column"]), rtol=1e-3)
    for matrix in (updates["flax"].reshape(18, 4), updates["equinox"].reshape(4, 18)):
        singular = np.linalg.svd(matrix, compute_uv=False) / (0.2 * 18**0.5)
        np.testing.assert_allclose(singular, 1, atol=0.35)


def test_schedule_free_is_optaxs_own_with_a_warm_up_and_is_scored_at_its_average():
    chosen = middle("Schedule-free AdamW")
    theirs = optax.contrib.schedule_free_adamw(**chosen, b2=0.99, warmup_steps=2)
    x, state, step = np.float32(1), theirs.init(jnp.float32(1)), jax.jit(theirs.update)
    for _ in range(20):
        update, state = step(2 * x, state, x)
        x += np.float32(update)
    ours = RIVALS["Schedule-free AdamW"].factory(**chosen, steps=20)
    square = jaxrace.Problem.from_function(lambda x: x**2, 1.0)
    expected = optax.contrib.schedule_free_eval_params(state, x)
    assert abs(expected - x) > 0.01
    found = jaxrace.run(square, ours, jax.random.key(0), steps=20).params
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_a_piecewise_range_shares_its_trials_evenly_and_has_no_edge_at_zero(race):
    decays = Piecewise.through(0, 0.01, 0.1, 1, 10)
    drawn = sweep(dict, x=decays).sample(64).values("x")
    assert np.histogram(drawn, decays.knots)[0].tolist() == [16] * 4

    def entry(best):
        return sweep(
            lambda weight_decay: lambda seed: 1 + abs(weight_decay - best) / (1 + best),
            weight_decay=decays,
        )

    none, much = (jaxrace.tune(PROBLEM, entry(best), steps=9) for best in (0, 30))
    assert none.best()["weight_decay"] < 1e-3
    assert (none.warnings, none.data.sizes["config"]) == ([], 64)
    assert much.best()["weight_decay"] == pytest.approx(30, rel=0.2)


def test_a_newcomer_that_borrows_a_rivals_ranges_may_do_without_momentum(race):
    def mine(learning_rate, b1, weight_decay):
        return valley(floor=1 + 20 * b1 + weight_decay)(learning_rate)

    tuning = jaxrace.tune(PROBLEM, sweep(mine, **RIVALS["AdamW"].distributions), steps=9)
    assert (tuning.best()["b1"], tuning.warnings) == (0, [])


def test_a_resumed_study_makes_no_probe_again(race, monkeypatch, tmp_path):
    def hashes(self, entries, metric):
        return "problem", dict.fromkeys(entries, "same")

    monkeypatch.setattr("jaxrace._tuning.races.Races.hashes", hashes)
    field = {"old": sweep(valley(best=2), learning_rate=log_uniform(1e-4, 1))}
    options = {"steps": 9, "widen": False}
    first = compare(PROBLEM, field, **options)
    assert first.leaderboard()["note"]["old"] == "edge"
    first.save(tmp_path / "study.nc")
    race.runs.clear()
    field["new"] = sweep(valley(), learning_rate=log_uniform(1e-4, 1))
    grown = compare(PROBLEM, field, **options, resume=jaxrace.load(tmp_path / "study.nc"))
    assert [seed for name, _, seed, _ in race.runs if name == "old"] == list(range(16, 32))
    assert grown.warnings == first.warnings


def test_the_published_winners_lie_well_inside_todays_ranges():
    published = pd.read_csv(Path(__file__).parents[2] / "docs/league/winners.csv")
    assert set(published["problem"]) == set(suite())
    assert set(published["entry"]) == set(RIVALS)
    for entry, winners in published.groupby("entry"):
        rates, _, decays = RIVALS[entry].distributions.values()
        assert winners["learning_rate"].between(3 * rates.lo, rates.hi / 3).all()
        assert (winners["weight_decay"] < decays.hi / 3).all()


def test_the_suite_has_budgets_and_the_same_data_everywhere():
    """A saved league can be resumed only on the very same data."""
    found = {"text": zlib.crc32(_suite._text().encode())}
    for name, problem in suite().items():
        assert (problem.name, problem.steps >= 400) == (name, True)
        arrays = jax.tree.leaves((problem.data, problem.scored, problem.noise))
        found[name] = zlib.crc32(b"".join(np.asarray(x, "<f4").tobytes() for x in arrays))
    assert found == {
        "text": 4116126266,
        "language model": 3834308437,
        "digits MLP": 1440870147,
        "digits CNN": 1440870147,
        "autoencoder": 696489119,
        "recurrent network": 3413186596,
        "physics-informed": 2653170004,
        "matrix completion": 1550389763,
        "sparse logistic": 2182268574,
        "noisy quadratic": 2843169801,
    }


def test_the_physics_informed_loss_is_the_residual_of_its_equation():
    problem = suite()["physics-informed"]
    layers = jax.tree.map(np.float64, jax.jit(problem.init)(jax.random.key(0)))

    def u(x):
        hidden = x
        for layer in layers[:-1]:
            hidden = np.tanh(hidden @ layer["w"] + layer["b"])
        return (1 - x**2) * (hidden @ layers[-1]["w"] + layers[-1]["b"])

    x, h = np.linspace(-0.9, 0.7, 9)[:, None], 1e-4
    curvature = (u(x + h) - 2 * u(x) + u(x - h)) / h**2
    expected = np.mean((curvature / (2 * np.pi) ** 2 + np.sin(2 * np.pi * x)) ** 2)
    found, _ = jax.jit(problem.batch_loss)(layers, None, x, None)
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_recurrent_network_must_add_two_marked_numbers():
    data = suite()["recurrent network"].data
    for sequence, total in zip(data["x"][:20].tolist(), data["y"][:20].tolist(), strict=True):
        first, second = (number for number, mark in sequence if mark)
        assert first + second == pytest.approx(total, abs=1e-6)


def test_weight_decay_does_not_lead_to_the_quadratics_minimum():
    loss = jax.jit(suite()["noisy quadratic"].loss)
    assert loss(np.ones(100)) == 0 < 2 < loss(np.zeros(100))
