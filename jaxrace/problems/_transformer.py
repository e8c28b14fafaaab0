"""Small causal transformers: one that reverses a sequence, and a model of text."""

import functools
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import whole_number
from jaxrace.problems import _data
from jaxrace.problems._layers import (
    Weights,
    accuracy,
    apply_dense,
    classifier,
    cross_entropy,
    dense,
    initialiser,
)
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
    width, heads = _checked_width(width, heads)
    shape = whole_number("examples", examples), length
    prompts = np.unique(
        _data.random_state("data_seed", data_seed).choice(vocabulary, shape), axis=0
    )
    answers = prompts[:, ::-1]
    return classifier(
        functools.partial(_logits, heads=heads, prompt=length - 1),
        initialiser(_layout(2 * length - 1, vocabulary, width, whole_number("depth", depth))),
        np.concatenate([prompts, answers[:, :-1]], axis=1),
        answers,
        batch_size=batch_size,
        split=split,
        split_seed=split_seed,
        eval_size=eval_size,
        name="tiny_transformer",
    )


def language_model(
    text: str | bytes | os.PathLike[str] | None = None,
    *,
    context: int = 32,
    width: int = 32,
    heads: int = 2,
    depth: int = 2,
    batch_size: int = 16,
    held_out: int = 16_384,
    eval_size: _data.EvalSize = None,
) -> Problem:
    """A character-level transformer that trains on random windows of a text.

    Its loss is the mean cross-entropy of the next character, in nats, and it records `accuracy`.
    The end of the text is held out, for `val_loss` and `test_loss`. Each seed draws its own
    starting weights.

    Args:
        text: The text itself, or a `Path` to a UTF-8 file. By default the English help topics that
            come with Python (Python Software Foundation), which differ between its versions.
        context: The length of a window.
        width, heads, depth: As in `tiny_transformer`.
        batch_size: Windows a step.
        held_out: The characters in each held-out set; at most a tenth of the text.
        eval_size: As in `Problem.from_data`, counted in windows.

    Example:
        >>> from jaxrace import problems
        >>> problems.language_model("To be, or not to be. " * 100, context=8)
        Problem('language_model', batches of 16)
    """
    context, (width, heads) = whole_number("context", context), _checked_width(width, heads)
    tokens, vocabulary = _tokens(text)
    windows = min(whole_number("held_out", held_out, context + 1), len(tokens) // 10) // (
        context + 1
    )
    if not windows:
        raise ValueError(
            f"text has {len(tokens):,} characters, and windows of {context} need at least "
            f"{10 * (context + 1):,}. To read a file, pass pathlib.Path(name)."
        )
    train, rest = np.split(tokens, [-2 * windows * (context + 1)])
    val, test = rest.reshape(2, windows, context + 1)
    on_device = jax.device_put(train)

    def sample(key: jax.Array, count: int) -> jax.Array:
        starts = jax.random.randint(key, (count,), 0, len(train) - context)
        return jax.vmap(lambda at: jax.lax.dynamic_slice_in_dim(on_device, at, context + 1))(starts)

    def loss(params: Any, batch: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        logits, labels = _logits(params, batch[:, :-1], heads, 0), batch[:, 1:]
        return cross_entropy(logits, labels), {"accuracy": accuracy(logits, labels)}

    return Problem.from_data(
        loss,
        initialiser(_layout(context, vocabulary, width, whole_number("depth", depth))),
        sample,
        batch_size=batch_size,
        split={"val": val, "test": test},
        eval_size=eval_size,
        has_aux=True,
        name="language_model",
    )


def _tokens(text: Any) -> tuple[np.ndarray, int]:
    """Each character's place in the text's own alphabet, and the size of that."""
    if text is None:
        from pydoc_data.topics import topics

        # Shuffled, so that the held-out end is not one topic.
        text = "".join(sorted(set(topics.values()), key=lambda topic: zlib.crc32(topic.encode())))
    elif isinstance(text, os.PathLike):
        text = Path(text).expanduser().read_text(encoding="utf-8-sig")
    if not isinstance(text, str | bytes):
        raise TypeError(f"text must be a str, bytes or a Path, not {type(text).__name__}.")
    wide = text if isinstance(text, bytes) else text.encode("utf-32-le")
    codes = np.frombuffer(wide, "u1" if isinstance(text, bytes) else "<u4")
    is_used = np.zeros(int(codes.max(initial=0)) + 1, bool)
    is_used[codes] = True
    size = int(is_used.sum())
    return (is_used.cumsum() - 1).astype(np.min_scalar_type(size))[codes], size


def _checked_width(width: int, heads: int) -> tuple[int, int]:
    width, heads = whole_number("width", width), whole_number("heads", heads)
    if width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}.")
    return width, heads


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


def _logits(params: Any, tokens: jax.Array, heads: int, prompt: int) -> jax.Array:
    """For the positions from `prompt` on."""
    table = params["tokens"]
    # Indexing the table would put a slow scatter in the gradient.
    x = jax.nn.one_hot(tokens, len(table), dtype=table.dtype) @ table + params["positions"][None]
    for index, block in enumerate(params["blocks"], start=1):
        # Nothing reads what the last block makes of the prompt, so it begins at the prompt's end.
        first = prompt if index == len(params["blocks"]) else 0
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
