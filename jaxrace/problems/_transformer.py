"""A tiny causal transformer that learns to repeat a sequence backwards."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import whole_number
from jaxrace.problems import _data
from jaxrace.problems._layers import Weights, apply_dense, classifier, dense, initialiser
from jaxrace.problems._problem import Problem


def tiny_transformer(
    *,
    length: int = 6,
    vocabulary: int = 10,
    width: int = 16,
    heads: int = 2,
    depth: int = 1,
    examples: int = 4096,
    data_seed: int = 0,
    batch_size: int | None = 32,
    split: Sequence[float] | None = (0.6, 0.2, 0.2),
    split_seed: int = 0,
    eval_size: _data.EvalSize = None,
) -> Problem:
    """A causal transformer that reads random tokens and must then give them in reverse.

    It is scored on the reversed half alone, each token predicted from the true ones before it: by
    the mean cross-entropy, which falls from about `log(vocabulary)` towards 0, and by `accuracy`.
    `val_loss` ranks. No sequence occurs twice, so the sets share none. Each seed draws its own
    starting weights.

    Args:
        length: How many tokens there are to reverse.
        vocabulary: How many kinds of token there are.
        width: The size of a token's vector, a multiple of `heads`.
        heads: Attention heads in a block.
        depth: How many blocks, each attention and then an MLP, with an RMS norm before both.
        examples: How many sequences to draw, before repeats are dropped and the rest are split.
        data_seed: Chooses the sequences.

    The other arguments are those of `Problem.from_data`.
    """
    length, vocabulary = whole_number("length", length), whole_number("vocabulary", vocabulary, 2)
    width, heads = whole_number("width", width), whole_number("heads", heads)
    if width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}.")
    shape = whole_number("examples", examples), length
    prompts = np.unique(
        _data.random_state("data_seed", data_seed).choice(vocabulary, shape), axis=0
    )
    answers = prompts[:, ::-1]
    return classifier(
        functools.partial(_logits, heads=heads),
        initialiser(_layout(2 * length - 1, vocabulary, width, whole_number("depth", depth))),
        np.concatenate([prompts, answers[:, :-1]], axis=1),
        answers,
        batch_size=batch_size,
        split=split,
        split_seed=split_seed,
        eval_size=eval_size,
        name="tiny_transformer",
    )


def _layout(positions: int, vocabulary: int, width: int, depth: int) -> dict[str, Any]:
    norm = Weights((width,), mean=1.0)
    block = {
        "attention_norm": norm,
        "query_key_value": Weights((width, 3 * width), width**-0.5),
        "attention_out": dense(width, width, gain=0.5 / depth),
        "mlp_norm": norm,
        "mlp_in": dense(width, 2 * width, gain=2),
        "mlp_out": dense(2 * width, width, gain=0.5 / depth),
    }
    return {
        "tokens": Weights((vocabulary, width), 0.5),
        "positions": Weights((positions, width), 0.5),
        "blocks": [block] * depth,
        "final_norm": norm,
        "readout": dense(width, vocabulary, gain=0.1),
    }


def _logits(params: Any, tokens: jax.Array, heads: int) -> jax.Array:
    table = params["tokens"]
    # Indexing the table would put a slow scatter in the gradient.
    x = jax.nn.one_hot(tokens, len(table), dtype=table.dtype) @ table + params["positions"][None]
    for index, block in enumerate(params["blocks"], start=1):
        # Nothing reads what the last block makes of the prompt, so it begins at the prompt's end.
        first = tokens.shape[1] // 2 if index == len(params["blocks"]) else 0
        mixed = _attend(_norm(block["attention_norm"], x) @ block["query_key_value"], heads, first)
        x = x[:, first:] + apply_dense(block["attention_out"], mixed)
        hidden = jax.nn.relu(apply_dense(block["mlp_in"], _norm(block["mlp_norm"], x)))
        x = x + apply_dense(block["mlp_out"], hidden)
    return apply_dense(params["readout"], _norm(params["final_norm"], x))


def _attend(projected: jax.Array, heads: int, first: int) -> jax.Array:
    """Causal attention for the positions from `first` on."""
    batch, positions, _ = projected.shape
    query, key, value = jnp.unstack(projected.reshape(batch, positions, 3, heads, -1), axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query[:, first:], key) / math.sqrt(key.shape[-1])
    visible = np.tri(positions, dtype=bool)[None, None, first:]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(batch, positions - first, -1)


def _norm(scale: jax.Array, x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6) * scale[None, None]
