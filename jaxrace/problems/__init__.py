"""Things to minimise: `Problem`, and a library of ready ones."""

from jaxrace.problems._differences import central_difference
from jaxrace.problems._digits import digits_cnn, digits_mlp
from jaxrace.problems._landscapes import (
    ackley,
    beale,
    booth,
    bowl,
    branin,
    goldstein_price,
    himmelblau,
    monkey_saddle,
    rastrigin,
    rosenbrock,
    six_hump_camel,
    styblinski_tang,
)
from jaxrace.problems._logistic import logistic_regression, sparse_logistic
from jaxrace.problems._noise import replay
from jaxrace.problems._problem import Problem
from jaxrace.problems._quadratics import noisy_quadratic, quadratic
from jaxrace.problems._transformer import language_model, tiny_transformer

__all__ = [
    "Problem",
    "ackley",
    "beale",
    "booth",
    "bowl",
    "branin",
    "central_difference",
    "digits_cnn",
    "digits_mlp",
    "goldstein_price",
    "himmelblau",
    "language_model",
    "logistic_regression",
    "monkey_saddle",
    "noisy_quadratic",
    "quadratic",
    "rastrigin",
    "replay",
    "rosenbrock",
    "six_hump_camel",
    "sparse_logistic",
    "styblinski_tang",
    "tiny_transformer",
]
