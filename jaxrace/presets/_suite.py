"""The league's problems: small, of different kinds, and each with a budget.

Generated data comes from NumPy's `RandomState`, whose streams never change between releases.
"""

import itertools
import string
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace import problems
from jaxrace.problems import Problem, _datasets
from jaxrace.problems._layers import Weights, apply_dense, dense, initialiser

_SPLIT = 0.6, 0.2, 0.2


def suite() -> dict[str, Problem]:
    """The league's nine problems by name, each with its own number of steps.

    Six are networks: a language model, an MLP, a CNN and an autoencoder on handwritten digits, a
    recurrent network and a physics-informed one. The others are matrix completion, sparse
    logistic regression and a noisy quadratic. `val_loss` ranks, or on the quadratic `loss`.

    Nothing is downloaded, and the data are the same everywhere. The digits need the `datasets`
    extra.

    Example:
        >>> from jaxrace import presets
        >>> presets.suite()["language model"].steps
        500
    """
    # The sizes and budgets keep a comparison of all the rivals to about a minute a problem.
    budgets = {
        "language model": (_language_model(), 500),
        "digits MLP": (problems.digits_mlp(hidden=(32, 32), batch_size=32), 500),
        "digits CNN": (problems.digits_cnn(batch_size=16), 400),
        "autoencoder": (_autoencoder(), 800),
        "recurrent network": (_recurrent_network(), 600),
        "physics-informed": (_physics_informed_network(), 1000),
        "matrix completion": (_matrix_completion(), 800),
        "sparse logistic": (problems.sparse_logistic(), 1000),
        "noisy quadratic": (_noisy_quadratic(), 1000),
    }
    return {name: replace(each, name=name, steps=steps) for name, (each, steps) in budgets.items()}


def _language_model() -> Problem:
    """On a text of its own, since the default one differs between versions of Python."""
    model: dict[str, Any] = {"context": 16, "width": 24, "depth": 1, "batch_size": 8}
    return problems.language_model(_text(), **model, held_out=4096, eval_size={"train": 64})


def _text(words: int = 200, length: int = 20_000) -> str:
    """A made-up language. Letters, words and each word's successors all follow Zipf's law."""
    random = np.random.RandomState(0)

    def zipf(count: int, size: Any) -> np.ndarray:
        odds = np.cumsum(1 / np.arange(1, count + 1))
        return odds.searchsorted(odds[-1] * random.random_sample(size))

    letters = np.array(list(string.ascii_lowercase))
    spellings = ["".join(letters[zipf(len(letters), 2 + size)]) for size in zipf(5, words)]
    successors = zipf(words, (words, 16))
    chain = itertools.accumulate(zipf(16, length), lambda word, pick: successors[word, pick])
    return " ".join(spellings[word] for word in chain)


def _layers(*widths: int) -> Any:
    return initialiser([dense(*pair) for pair in itertools.pairwise(widths)])


def _tanh_network(layers: Any, x: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        x = jnp.tanh(apply_dense(layer, x))
    return apply_dense(layers[-1], x)


def _autoencoder() -> Problem:
    """The handwritten digits, squeezed through six numbers."""

    def loss(layers: Any, images: jax.Array) -> jax.Array:
        return jnp.mean((_tanh_network(layers, images) - images) ** 2)

    images, _ = _datasets.load("digits")
    return Problem.from_data(loss, _layers(64, 32, 6, 32, 64), images, batch_size=16, split=_SPLIT)


def _recurrent_network(length: int = 12, width: int = 16, examples: int = 4096) -> Problem:
    """The adding problem: read a sequence of numbers, and give the sum of the two marked ones."""
    random = np.random.RandomState(0)
    numbers = random.uniform(-1, 1, (examples, length))
    marks = random.random_sample((examples, length)).argsort(axis=1) < 2

    def loss(params: Any, batch: Any) -> jax.Array:
        def read(state: jax.Array, drive: jax.Array) -> tuple[jax.Array, None]:
            return jnp.tanh(state @ params["recurrent"] + drive), None

        drives = apply_dense(params["input"], batch["x"].swapaxes(0, 1))
        state, _ = jax.lax.scan(read, jnp.zeros_like(drives[0]), drives)
        return jnp.mean((apply_dense(params["readout"], state)[:, 0] - batch["y"]) ** 2)

    layout = {
        "input": dense(2, width),
        "recurrent": Weights((width, width), width**-0.5),
        "readout": dense(width, 1),
    }
    data = {"x": np.stack([numbers, marks], axis=-1), "y": (numbers * marks).sum(axis=1)}
    return Problem.from_data(loss, initialiser(layout), data, batch_size=32, split=_SPLIT)


def _physics_informed_network() -> Problem:
    """Poisson's equation `u'' = -(2 pi)² sin(2 pi x)` with `u(±1) = 0`, at random points."""

    def loss(layers: Any, x: jax.Array) -> jax.Array:
        def u(x: jax.Array) -> jax.Array:
            return (1 - x**2) * _tanh_network(layers, x)

        def slope(f: Any) -> Any:
            return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]

        return jnp.mean((slope(slope(u))(x) / (2 * np.pi) ** 2 + jnp.sin(2 * np.pi * x)) ** 2)

    def sample(key: jax.Array, count: int) -> jax.Array:
        return jax.random.uniform(key, (count, 1), minval=-1)

    grid = (np.arange(-127, 128, 2) / 128)[:, None]
    return Problem.from_data(
        loss, _layers(1, 16, 16, 1), sample, batch_size=16, split={"val": grid}
    )


def _matrix_completion(side: int = 48, rank: int = 4) -> Problem:
    """A noisy matrix of low rank, fitted by factors of twice that rank to some of its entries."""
    random = np.random.RandomState(0)
    left, right = random.randint(-3, 4, (2, side, rank))
    matrix = (left * 2 ** np.arange(rank)) @ right.T / 32 + random.uniform(-0.2, 0.2, (side, side))

    def loss(factors: Any, batch: Any) -> jax.Array:
        rows, columns = (jax.nn.one_hot(batch[x], side) @ factors[x] for x in ("row", "column"))
        return jnp.mean((jnp.sum(rows * columns, axis=1) - batch["value"]) ** 2)

    rows, columns = np.indices(matrix.shape).reshape(2, -1)
    data = {"row": rows, "column": columns, "value": matrix.ravel()}
    init = initialiser(dict.fromkeys(["row", "column"], Weights((side, 2 * rank), 0.1)))
    return Problem.from_data(loss, init, data, batch_size=32, split=_SPLIT)


def _noisy_quadratic() -> Problem:
    """Its minimum is moved from the origin, where weight decay would find it without gradients."""
    model = problems.noisy_quadratic(batch_size=16)
    return Problem.from_function(lambda x: model.loss(x - 1), model.init, noise=model.noise)
