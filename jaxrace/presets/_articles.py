"""The races of the two articles that define this library's optimizers."""

import random
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrace import optimizers, problems
from jaxrace._arguments import whole_number
from jaxrace._options import in_float64
from jaxrace._race import race
from jaxrace._sweep import Sweep, sweep

if TYPE_CHECKING:
    from jaxrace._result.result import Result

_CLASSIC_NOISE = 0.5


def classic_entries(learning_rate: Any = None) -> dict[str, Sweep]:
    """The five optimizers of "The Optimizer Race", in that article's convention.

    Args:
        learning_rate: Replaces the article's rates in all five: a grid, for instance.
    """
    outside = {"eps": 1e-8, "eps_in_sqrt": False}
    return _entries(
        learning_rate,
        SGD=(optimizers.sgd, 0.001, {}),
        Momentum=(optimizers.momentum, 0.001, {}),
        AdaGrad=(optimizers.adagrad, 0.5, {"initial_accumulator_value": 0.0, **outside}),
        RMSProp=(optimizers.rmsprop, 0.01, outside),
        Adam=(optimizers.adam, 0.05, {}),
    )


def classic_race(steps: int = 400) -> "Result":
    """The race of "The Optimizer Race": noisy Rosenbrock from (-1.5, 2), in float64.

    It replays the noise that gives the article's tables. That is one stream from Python's
    `random.Random(7)`, which the optimizers take in turn, so each meets different noise.
    """
    entries, stream = classic_entries(), random.Random(7)
    count = whole_number("steps", steps) * len(entries) * 2
    noise = np.reshape(
        [stream.gauss(0, _CLASSIC_NOISE) for _ in range(count)], (-1, len(entries), 2)
    )
    replayed = problems.replay(dict(zip(entries, noise.swapaxes(0, 1), strict=True)))
    with in_float64():
        return race(problems.rosenbrock(start=(-1.5, 2.0), noise=replayed), entries, steps=steps)


def bowl_entries(learning_rate: Any = None) -> dict[str, Sweep]:
    """The six optimizers of "Demystifying Optimizers" by Suraj Jha, in that article's convention.

    The article gives no rates, so these are ours.

    Args:
        learning_rate: Replaces the rates in all six: a grid, for instance.
    """
    return _entries(
        learning_rate,
        SGD=(optimizers.sgd, 0.09, {}),
        Momentum=(optimizers.momentum, 0.09, {"ema": True}),
        Nesterov=(optimizers.nesterov, 0.09, {"ema": True}),
        AdaGrad=(optimizers.adagrad, 0.2, {"initial_accumulator_value": 0.0, "eps": 1e-8}),
        RMSProp=(optimizers.rmsprop, 0.1, {}),
        Adam=(optimizers.adam, 0.2, {}),
    )


def bowl_race(steps: int = 100) -> "Result":
    """The race of "Demystifying Optimizers": `x² + 10y²` without noise, from our start (-4, 3)."""
    return race(problems.bowl(start=(-4.0, 3.0)), bowl_entries(), steps=steps)


def _entries(learning_rate: Any, **table: tuple[Any, float, dict[str, Any]]) -> dict[str, Sweep]:
    return {
        name: sweep(factory, learning_rate=rate if learning_rate is None else learning_rate, **rest)
        for name, (factory, rate, rest) in table.items()
    }
