"""Logistic regression, on real data and on generated sparse features."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import finite_number, is_traced, whole_number
from jaxrace.problems import _data, _datasets
from jaxrace.problems._layers import apply_dense, classifier
from jaxrace.problems._problem import Problem


def logistic_regression(
    dataset: str = "breast_cancer",
    *,
    l2: Any = 1e-3,
    batch_size: int | None = 32,
    split: Sequence[float] | None = (0.6, 0.2, 0.2),
    split_seed: int = 0,
    eval_size: _data.EvalSize = None,
) -> Problem:
    """A convex problem on real data: a linear classifier that starts from zero.

    It is scored by the mean cross-entropy plus `l2 sum(w²) / 2`, and by `accuracy`, on each set;
    `val_loss` ranks. Features are standardised by the training set's mean and deviation, except
    the digits' pixels, which are scaled by constants.

    Args:
        dataset: One of scikit-learn's bundled sets from the UCI repository: "breast_cancer"
            (Wolberg, Street and Mangasarian), "digits" (Alpaydin and Kaynak), "iris" (Fisher) or
            "wine" (Forina and others). It needs the `datasets` extra.
        l2: The penalty on the weights, which spares the biases. It may be traced.

    The other arguments are those of `Problem.from_data`.
    """
    if not is_traced(l2) and (l2 := finite_number("l2", l2)) < 0:
        raise ValueError(f"l2 must be at least 0, not {l2!r}.")
    x, y = _datasets.load(dataset)
    training = x[_data.split_rows(len(x), split, split_seed)[""]]
    # Some pixels are nearly always blank, and would be blown up by their tiny deviation.
    if dataset != "digits" and len(training) > 1:
        deviation = training.std(axis=0)
        x = (x - training.mean(axis=0)) / np.where(deviation > 0, deviation, 1)
    return classifier(
        _logits,
        _zeros(x.shape[1], classes=y.max() + 1),
        x,
        y,
        penalty=lambda params: l2 * jnp.sum(params["w"] ** 2) / 2,
        batch_size=batch_size,
        split=split,
        split_seed=split_seed,
        eval_size=eval_size,
        name="logistic_regression",
    )


def sparse_logistic(
    *,
    features: int = 256,
    examples: int = 16384,
    data_seed: int = 0,
    batch_size: int | None = 32,
    split: Sequence[float] | None = (0.6, 0.2, 0.2),
    split_seed: int = 0,
    eval_size: _data.EvalSize = None,
) -> Problem:
    """The case that AdaGrad was made for (Duchi, Hazan and Singer, 2011): rare, telling features.

    Like a word in a text, feature `j = 1, 2, ...` is present with a probability that falls as a
    power: `p = (20 / (20 + j))²`. Labels are drawn from a logistic model with weights
    `±log(p) / 2`, so the rare features tell most, yet a rate that is safe for the common ones is
    too slow for them.

    It starts from zero, and is scored by the mean cross-entropy and by `accuracy` on each set;
    `val_loss` ranks.

    Args:
        features: How many features, each 0 or 1.
        examples: How many examples to generate, before the split.
        data_seed: Chooses the true weights and the examples.

    The other arguments are those of `Problem.from_data`.
    """
    features, examples = whole_number("features", features), whole_number("examples", examples)
    return classifier(
        _logits,
        _zeros(features, classes=2),
        *_sparse_examples(features, examples, whole_number("data_seed", data_seed, least=0)),
        batch_size=batch_size,
        split=split,
        split_seed=split_seed,
        eval_size=eval_size,
        name="sparse_logistic",
    )


@functools.lru_cache(maxsize=2)
def _sparse_examples(features: int, examples: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = _data.random_state("data_seed", seed)
    frequencies = (20 / (20 + np.arange(1, features + 1))) ** 2
    weights = random.choice([-0.5, 0.5], features) * np.log(frequencies)
    x = random.random_sample((examples, features)) < frequencies
    return x, (random.logistic(size=examples) < x @ weights).astype(np.int32)


def _zeros(features: int, classes: int) -> dict[str, np.ndarray]:
    outputs = 1 if classes == 2 else classes
    return {"w": np.zeros((features, outputs)), "b": np.zeros(outputs)}


def _logits(params: Any, x: jax.Array) -> jax.Array:
    logits = apply_dense(params, x.astype(params["w"].dtype))
    # With two classes, the one output is the log-odds of the second.
    return jnp.pad(logits, ((0, 0), (1, 0))) if logits.shape[1] == 1 else logits
