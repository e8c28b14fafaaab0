"""Small networks on 1,797 handwritten digits of 8 × 8 pixels."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import whole_number
from jaxrace.problems import _data, _datasets
from jaxrace.problems._layers import apply_dense, classifier, dense, initialiser
from jaxrace.problems._problem import Problem

_SIDE, _CLASSES = 8, 10
_KERNEL = 3


def digits_mlp(
    *,
    hidden: int | Sequence[int] = 64,
    batch_size: int | None = 64,
    split: Sequence[float] | None = (0.6, 0.2, 0.2),
    split_seed: int = 0,
    eval_size: _data.EvalSize = None,
) -> Problem:
    """A ReLU network, 64-64-10 by default, that reads handwritten digits.

    It is scored by the mean cross-entropy and by `accuracy` on each set; `val_loss` ranks. Each
    seed draws its own starting weights. The digits are Alpaydin and Kaynak's, from the UCI
    repository by way of scikit-learn, so it needs the `datasets` extra.

    Args:
        hidden: The width of the hidden layer, or a tuple of widths for several.

    The other arguments are those of `Problem.from_data`.

    Example:
        >>> from jaxrace import problems
        >>> problems.digits_mlp()
        Problem('digits_mlp', 1,078 training examples, batches of 64)
    """
    widths = [_SIDE**2, *_sizes("hidden", hidden)]
    layers = [dense(*pair, gain=2) for pair in itertools.pairwise(widths)]
    return classifier(
        _mlp,
        initialiser([*layers, dense(widths[-1], _CLASSES)]),
        *_datasets.load("digits"),
        batch_size=batch_size,
        split=split,
        split_seed=split_seed,
        eval_size=eval_size,
        name="digits_mlp",
    )


def digits_cnn(
    *,
    channels: int | Sequence[int] = (8, 8),
    batch_size: int | None = 32,
    split: Sequence[float] | None = (0.6, 0.2, 0.2),
    split_seed: int = 0,
    eval_size: _data.EvalSize = None,
) -> Problem:
    """Unpadded 3 × 3 convolutions with ReLUs, then a linear layer, on the digits of `digits_mlp`.

    It is scored by the mean cross-entropy and by `accuracy` on each set; `val_loss` ranks. Each
    seed draws its own starting weights. It needs the `datasets` extra.

    Args:
        channels: How many channels each convolution gives, for up to three convolutions.

    The other arguments are those of `Problem.from_data`.
    """
    depths = [1, *_sizes("channels", channels)]
    side = _SIDE - (_KERNEL - 1) * (len(depths) - 1)
    if side < 1:
        raise ValueError(f"An 8 × 8 image has room for 3 convolutions, but channels={channels!r}.")
    layers = [dense(_KERNEL**2 * a, b, gain=2) for a, b in itertools.pairwise(depths)]
    return classifier(
        _cnn,
        initialiser([*layers, dense(side**2 * depths[-1], _CLASSES)]),
        *_datasets.load("digits"),
        batch_size=batch_size,
        split=split,
        split_seed=split_seed,
        eval_size=eval_size,
        name="digits_cnn",
    )


def _sizes(name: str, given: Any) -> list[int]:
    return [whole_number(name, size) for size in (given if np.ndim(given) else [given])]


def _mlp(layers: Any, x: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        x = jax.nn.relu(apply_dense(layer, x))
    return apply_dense(layers[-1], x)


def _cnn(layers: Any, x: jax.Array) -> jax.Array:
    images = x.reshape(len(x), _SIDE, _SIDE, 1)
    for layer in layers[:-1]:
        images = jax.nn.relu(apply_dense(layer, _patches(images)))
    return apply_dense(layers[-1], images.reshape(len(x), -1))


def _patches(images: jax.Array) -> jax.Array:
    """Each window's pixels side by side, which makes a convolution a product of matrices."""
    windows = [slice(i, i + images.shape[1] - _KERNEL + 1) for i in range(_KERNEL)]
    strips = jnp.concatenate([images[:, :, columns] for columns in windows], axis=-1)
    return jnp.concatenate([strips[:, rows] for rows in windows], axis=-1)
