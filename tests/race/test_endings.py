"""Which runs count as diverged, overflowed or perfect, in `race` and in `run` alike."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from race.helpers import lanes_path, losses, plain_path

import jaxrace
from jaxrace import Problem, race, sweep

KEY = jax.random.key(0)
NORMALISED = optax.stateless(lambda g, _: -0.5 * g / jnp.linalg.norm(g))
HINGE = Problem.from_function(lambda p: jnp.where(p > 0, p, 0).sum(), (1.0, 1.0))


@pytest.mark.parametrize("path", [lanes_path, plain_path])
@pytest.mark.parametrize(("record", "found_at"), [("all", 4), (2, 5), (1, 10)])
def test_nan_parameters_have_diverged_whatever_their_loss(path, record, found_at):
    # Three steps pass the hinge, and the fourth divides 0 by 0.
    with path():
        result = race(HINGE, {"NaN": NORMALISED, "SGD": optax.sgd(0.01)}, steps=10, record=record)
    assert result.data["diverged_at"].values.ravel().tolist() == [found_at, -1]
    assert result.leaderboard().index.tolist() == ["SGD", "NaN"]
    assert jaxrace.run(HINGE, NORMALISED, KEY, steps=10).diverged_at == 4


def test_nan_parameters_reach_no_target():
    poison = optax.stateless(lambda g, _: g * jnp.nan)
    data = race(HINGE, poison, steps=10, record=1, target=0.1).data
    assert (data["diverged_at"].item(), data["steps_to_target"].item()) == (1, np.inf)


def scripted(bad_batch=-1, bad_score=(-1, -1)):
    """A model whose training loss is 0/0 at one step, and whose score is infinite for a while."""

    def loss(p, count, batch, key):
        if key is None:
            return jnp.where((bad_score[0] <= count) & (count <= bad_score[1]), np.inf, p**2), count
        weight = jnp.where(count == bad_batch, 0.0, 1.0)
        return weight * p**2 / weight, count + 1

    metrics = {"accuracy": lambda p, count, batch: 1 - p}
    return Problem.from_model(loss, (1.0, 0), np.ones(2), metrics=metrics)


@pytest.mark.parametrize("record", ["all", 2, 1])
@pytest.mark.parametrize(
    ("problem", "skips", "diverged_at", "updates"),
    [
        (scripted(bad_batch=3), True, -1, 9),
        (scripted(bad_batch=9), True, -1, 9),
        (scripted(bad_batch=3), False, 3, None),
        (scripted(bad_score=(3, 5)), False, -1, 10),
        (scripted(bad_score=(10, 10)), False, 10, None),
    ],
)
def test_on_data_the_record_points_do_not_decide(problem, skips, diverged_at, updates, record):
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 3) if skips else optax.sgd(0.1)
    data = race(problem, optimizer, steps=10, record=record).data.isel(config=0, seed=0)
    alone = jaxrace.run(problem, optimizer, KEY, steps=10)
    assert data["diverged_at"] == alone.diverged_at == diverged_at
    assert data["loss"][-1] == pytest.approx(np.inf if updates is None else 0.8 ** (2 * updates))
    for name in ("loss", "accuracy"):
        np.testing.assert_allclose(data[name], alone.metrics[name][data["step"].values], rtol=1e-5)


def test_a_score_that_stays_bad_is_dated_from_where_it_began():
    data = race(
        scripted(bad_score=(4, 99)), optax.sgd(0.1), steps=10, record="all", keep="path"
    ).data
    assert data["diverged_at"].item() == 4
    np.testing.assert_array_equal(np.isneginf(data["accuracy"][0, 0]), np.arange(11) >= 4)
    np.testing.assert_array_equal(np.isnan(data["params"][0, 0, :, 0]), np.arange(11) >= 4)


def test_a_perfect_score_wins():
    def error(w, x):
        return ((w - x) ** 2).mean()

    metrics = {"psnr": lambda w, x: -10 * jnp.log10(error(w, x))}
    problem = Problem.from_data(error, 0.0, np.ones(4), metrics=metrics)
    result = race(problem, sweep(optax.sgd, learning_rate=[0.1, 0.5]), steps=3)
    assert result.data["psnr"][1, 0, -1] == np.inf
    assert result.best(metric="psnr") == {"learning_rate": 0.5}
    assert jaxrace.run(problem, optax.sgd(0.5), KEY, steps=3).metrics["psnr"][-1] == np.inf


def test_a_loss_of_minus_infinity_is_the_best_until_the_parameters_fail():
    problem = Problem.from_function(lambda p: jnp.log(jnp.abs(p)), 1.0)
    assert losses(race(problem, optax.sgd(1.0), steps=1)).ravel().tolist() == [0, -np.inf]
    assert race(problem, optax.sgd(1.0), steps=3).data["diverged_at"].item() == 2


@pytest.mark.parametrize("path", [lanes_path, plain_path])
def test_a_run_frozen_by_an_overflow_is_flagged(path):
    entries = {
        "Adam": optax.adam(0.1),
        "Ours": jaxrace.rmsprop(0.1),
        "Clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
        "Sign": optax.sign_sgd(0.1),
        "Plateau": optax.chain(
            optax.sign_sgd(0.1), optax.contrib.reduce_on_plateau(accumulation_size=99)
        ),
    }
    starts = sweep(lambda p: Problem.from_function(jnp.exp, p), p=[50.0, 30.0])
    with path():
        data = race(starts, entries, steps=5).data.isel(seed=0)
    assert data["overflowed"].values.tolist() == [[True, True, True, False, False], [False] * 5]
    assert (data["diverged_at"] == -1).all()
    assert (
        "overflowed" not in race(Problem.from_function(jnp.exp, 30.0), optax.sgd(0.0), steps=5).data
    )


def test_half_precision_is_on_record():
    start = Problem.from_function(lambda p: (p.astype(float) ** 2).sum(), jnp.ones(2, jnp.bfloat16))
    loss = Problem.from_function(lambda p: (p**2).sum().astype(jnp.float16), (1, 1))
    found = [race(problem, optax.sgd(0.1), steps=1).data.attrs for problem in (start, loss, HINGE)]
    assert [attrs.get("half_precision") for attrs in found] == [
        '[{"params": "bfloat16"}]',
        '[{"loss": "float16"}]',
        None,
    ]
