"""The library's data problems."""

import sys

import jax
import numpy as np
import optax
import pytest
from scipy import signal, special
from sklearn import datasets, linear_model, metrics

import jaxrace
from jaxrace import log_grid, problems, sweep
from jaxrace.problems import _datasets, _transformer


def random_parameters(problem):
    shapes, _ = jax.eval_shape(problem.initial, jax.random.key(0))
    random = np.random.default_rng(0)
    return jax.tree.map(lambda like: np.float32(random.normal(0, 0.3, like.shape)), shapes)


def assert_scored_as(problem, params, logits):
    """`logits(x)` is an independent model, and scikit-learn scores it."""
    scores = jax.jit(problem.evaluate)(params)
    for prefix, batch in jax.device_get(problem.scored).items():
        chances = special.softmax(logits(np.float64(batch["x"])), axis=-1)
        assert scores[f"{prefix}loss"] == pytest.approx(metrics.log_loss(batch["y"], chances), 1e-5)
        right = metrics.accuracy_score(batch["y"], chances.argmax(axis=-1))
        assert scores[f"{prefix}accuracy"] == pytest.approx(right)


@pytest.mark.parametrize("name", ["digits_mlp", "digits_cnn", "tiny_transformer"])
def test_a_network_learns_with_adam(name):
    problem = getattr(problems, name)()
    data = jaxrace.race(problem, jaxrace.adam(0.01), steps=200, seeds=2, record=1).data
    first, last = data.isel(step=0), data.isel(step=-1)
    assert first["test_accuracy"].max() < 0.3
    assert last["test_accuracy"].min() > 0.9
    assert len(np.unique(first["loss"])) == 2, "each seed has its own start"


def test_the_mlp_equals_one_in_numpy():
    problem = problems.digits_mlp(hidden=(7, 5))
    a, b, c = params = random_parameters(problem)

    def logits(x):
        return ((x @ a["w"] + a["b"]).clip(0) @ b["w"] + b["b"]).clip(0) @ c["w"] + c["b"]

    assert_scored_as(problem, params, logits)


def test_the_default_mlp_is_64_64_10_with_he_weights():
    (hidden, output), _ = jax.device_get(jax.jit(problems.digits_mlp().initial)(jax.random.key(0)))
    assert (hidden["w"].shape, output["w"].shape) == ((64, 64), (64, 10))
    assert hidden["w"].var() == pytest.approx(2 / 64, rel=0.05)
    assert output["w"].var() == pytest.approx(1 / 64, rel=0.1)
    assert not hidden["b"].any()


def test_the_cnn_equals_scipys_correlation():
    problem = problems.digits_cnn(channels=(2, 3), split=None)
    *convolutions, output = params = random_parameters(problem)

    def logits(x):
        images = x.reshape(-1, 8, 8, 1)
        for layer in convolutions:
            kernels = layer["w"].T.reshape(len(layer["b"]), 1, 3, 3, -1)
            maps = [signal.correlate(images, kernel, "valid") for kernel in kernels]
            images = (np.concatenate(maps, axis=-1) + layer["b"]).clip(0)
        return images.reshape(len(x), -1) @ output["w"] + output["b"]

    assert_scored_as(problem, params, logits)


def test_the_transformer_cannot_see_the_token_that_it_predicts():
    problem = problems.tiny_transformer(length=3, depth=2)
    # Row i has token i changed, and the last row none. Answer j is token 3 + j.
    tokens = np.eye(6, 5, dtype=np.int32)
    logits = np.array(
        jax.jit(_transformer._logits, static_argnums=(2, 3))(
            random_parameters(problem), tokens, 2, 2
        )
    )
    moved = np.abs(logits[:5] - logits[5]).max(axis=-1) > 1e-6
    np.testing.assert_array_equal(moved, np.arange(5)[:, None] < 3 + np.arange(3))


def test_the_transformers_sets_hold_distinct_reversals():
    sets = problems.tiny_transformer(length=3, vocabulary=4, batch_size=4).scored.values()
    x, y = (np.concatenate([batch[name] for batch in sets]) for name in "xy")
    assert len(x) == len(np.unique(x, axis=0)) == 4**3
    np.testing.assert_array_equal(y, x[:, 2::-1])
    np.testing.assert_array_equal(x[:, 3:], y[:, :-1])


@pytest.mark.parametrize("dataset", ["breast_cancer", "wine"])
def test_logistic_regression_has_scikit_learns_optimum(dataset):
    problem = problems.logistic_regression(dataset, l2=0.05, batch_size=None)
    x, y = np.float64(problem.data["x"]), np.array(problem.data["y"])
    # scikit-learn's default penalty is 1, against a weighted sum of the examples' losses.
    weights = np.full(len(x), 1 / (0.05 * len(x)))
    fit = linear_model.LogisticRegression(tol=1e-10).fit(x, y, sample_weight=weights)

    def train(problem):
        return jaxrace.run(problem, optax.adam(0.05), jax.random.key(0), steps=500)

    run = jax.device_get(jax.jit(train)(problem))
    np.testing.assert_allclose(run.params["w"], fit.coef_.T, atol=1e-3)
    least = metrics.log_loss(y, fit.predict_proba(x)) + 0.05 * np.sum(fit.coef_**2) / 2
    assert run.loss[-1] == pytest.approx(least, rel=1e-5)
    assert run.metrics["accuracy"][0] == pytest.approx(1 / len(fit.classes_)), "ties are guesses"


def test_only_the_training_set_sets_the_scale():
    raw = datasets.load_wine().data
    sets = jaxrace.Problem.from_data(np.dot, 0.0, raw, split=(0.6, 0.2, 0.2), split_seed=3).scored
    mean, deviation = np.float64(sets[""]).mean(axis=0), np.float64(sets[""]).std(axis=0)
    for prefix, batch in problems.logistic_regression("wine", split_seed=3).scored.items():
        expected = (np.array(sets[prefix]) - mean) / deviation
        np.testing.assert_allclose(batch["x"], expected, atol=1e-5)


def test_tuned_adagrad_beats_tuned_sgd_on_sparse_features():
    rates = log_grid(0.1, 30, 12)
    entries = {f.__name__: sweep(f, learning_rate=rates) for f in (jaxrace.sgd, jaxrace.adagrad)}
    result = jaxrace.race(problems.sparse_logistic(), entries, steps=300, seeds=8, record=1)
    tuned = {}
    for name in entries:
        rate = result.best(name)["learning_rate"]
        assert rates[0] < rate < rates[-1]
        tuned[name] = result.grid(name)["test_loss"].sel(learning_rate=rate, step=300).values
    assert (tuned["adagrad"] < 0.95 * tuned["sgd"]).all()


def test_a_missing_scikit_learn_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    _datasets._read.cache_clear()
    with pytest.raises(ImportError, match="pip install scikit-learn"):
        problems.digits_mlp()


@pytest.mark.parametrize(
    ("factory", "arguments", "message"),
    [
        (problems.logistic_regression, {"dataset": "wines"}, "Did you mean 'wine'"),
        (problems.logistic_regression, {"l2": -1}, "l2 must be at least 0"),
        (problems.logistic_regression, {"split": (0, 1)}, "training set empty"),
        (problems.sparse_logistic, {"features": 0}, "features must be a positive"),
        (problems.digits_mlp, {"hidden": (64, 0)}, "hidden must be a positive"),
        (problems.digits_cnn, {"channels": (2, 2, 2, 2)}, "room for 3 convolutions"),
        (problems.tiny_transformer, {"heads": 3}, "multiple of heads=3"),
    ],
)
def test_bad_arguments_are_named(factory, arguments, message):
    with pytest.raises(ValueError, match=message):
        factory(**arguments)
