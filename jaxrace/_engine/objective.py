"""One run's view of a problem: its start, and the function that a step descends."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._engine import draws
from jaxrace._engine.trace import form, like
from jaxrace.problems import _data, _points
from jaxrace.problems._frameworks import without_functions
from jaxrace.problems._noise import Replay
from jaxrace.problems._problem import Problem


def start(problem: Problem, key_data: Any) -> tuple[Any, Any]:
    """The parameters, in the user's dtypes, and the model's state."""
    if problem.init is None:
        return problem.initial(None)  # type: ignore[arg-type]
    return problem.initial(draws.as_jax_key(draws.stream_key(key_data, draws.Stream.START)))


def to_master(params: Any) -> Any:
    """What the optimizer sees: arrays alone, in float32 at least so that no update rounds away."""
    params = without_functions(params)
    return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype.itemsize < 4 else x, params)


def cast_like(tree: Any, likes: Any) -> Any:
    """The leaves of `tree` in the dtypes and structure of `likes`, which may hold functions."""

    def cast(leaf: Any, wanted: Any) -> Any:
        return leaf if like(leaf).dtype == wanted.dtype else jnp.asarray(leaf, wanted.dtype)

    rebuilt = jax.tree.unflatten(jax.tree.structure(likes), jax.tree.leaves(tree))
    return jax.tree.map(cast, rebuilt, likes)


def needs(problem: Problem, params: Any) -> draws.Needs:
    is_drawn = problem.noise is not None and not isinstance(problem.noise, Replay)
    return draws.Needs(
        noise=noise_size(params) if is_drawn else 0,
        examples=_data.length(problem.data) if problem.batch_size else 0,
        batch_size=problem.batch_size or 0,
        model_key=problem.has_state,
    )


def noise_size(params: Any) -> int:
    return sum(x.size * (2 if x.dtype.kind == "c" else 1) for x in jax.tree.leaves(params))


@dataclass(frozen=True)
class Objective:
    """A problem within one step, during which its batch, key and noise stay fixed.

    Parameters here are the master copy; `user_params` gives the dtypes that the loss expects.
    """

    problem: Problem
    user_params: Any
    state: Any
    drawn: draws.Drawn

    def scores(self, params: Any) -> dict[str, jax.Array]:
        return self.problem.scores(cast_like(params, self.user_params), self.state)

    def loss(self, params: Any) -> tuple[jax.Array, Any]:
        """The loss on this step's batch, and the model's next state."""
        _, rows, key = self.drawn
        batch = self.problem.data
        if rows is not None:
            batch = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), batch)
        if key is not None:
            key = draws.as_jax_key(key)
        return self.problem.batch_loss(cast_like(params, self.user_params), self.state, batch, key)

    def gradient(self, params: Any) -> tuple[jax.Array, Any, Any]:
        """The loss, its direction of steepest ascent without noise, and the model's next state."""
        if self.problem.gradient is None:
            (loss, state), grads = jax.value_and_grad(self.loss, has_aux=True)(params)
        else:
            (loss, state), grads = self.loss(params), self._given_gradient(params)
        # For complex parameters JAX's gradient is the conjugate of that direction.
        return loss, jax.tree.map(_conjugate, grads), _same_form(state, self.state)

    def with_noise(self, grads: Any) -> Any:
        if self.drawn.noise is None:
            return grads
        return jax.tree.map(jnp.add, grads, self._noise(grads))

    def noisy_loss(self, params: Any, centre: Any) -> jax.Array:
        """The loss, tilted about `centre` so that its gradient carries this step's noise."""
        loss = self._differentiable_loss(params)
        if self.drawn.noise is None:
            return loss
        return loss + _inner(self._noise(params), jax.tree.map(jnp.subtract, params, centre), loss)

    def _differentiable_loss(self, params: Any) -> jax.Array:
        if self.problem.gradient is None:
            return self.loss(params)[0]

        @jax.custom_jvp
        def loss(point: Any) -> jax.Array:
            return self.loss(point)[0]

        @loss.defjvp
        def loss_jvp(points: tuple[Any], tangents: tuple[Any]) -> tuple[jax.Array, jax.Array]:
            value, grads, _ = self.gradient(*points)
            return value, _inner(grads, tangents[0], value)

        return loss(params)

    def _given_gradient(self, params: Any) -> Any:
        assert self.problem.gradient is not None
        given = self.problem.gradient(cast_like(params, self.user_params))
        grads = _points.as_floats(given, "gradient") if _is_array(params) else given
        grads = without_functions(grads)
        if form(grads) != form(params):
            raise ValueError(
                f"gradient must return the parameters' structure and shapes, {_shapes(params)}, "
                f"but it returned {_shapes(grads)}."
            )
        return cast_like(grads, params)

    def _noise(self, params: Any) -> Any:
        """The drawn numbers, scaled and shaped like `params`."""
        leaves, structure = jax.tree.flatten(params)
        pieces, offset = [], 0
        for leaf, scale in zip(leaves, self._noise_scales(params), strict=True):
            width = noise_size(leaf)
            piece = self.drawn.noise[offset : offset + width].astype(jnp.finfo(leaf.dtype).dtype)
            offset += width
            if scale is not None:
                scale = jnp.asarray(scale, piece.dtype)
            if width > leaf.size:
                piece = jax.lax.complex(piece[: leaf.size], piece[leaf.size :])
            piece = piece.reshape(leaf.shape)
            pieces.append(piece if scale is None else piece * scale.astype(piece.dtype))
        return jax.tree.unflatten(structure, pieces)

    def _noise_scales(self, params: Any) -> list[Any]:
        noise, leaves = self.problem.noise, jax.tree.leaves(params)
        if isinstance(noise, Replay):
            return [None] * len(leaves)
        if _is_array(noise) and noise.shape == ():
            return [noise] * len(leaves)
        if _is_array(noise) and noise.shape == (_points.size(params),):
            pieces = jnp.split(noise, np.cumsum([leaf.size for leaf in leaves])[:-1])
            return [piece.reshape(leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)]
        scales = jax.tree.leaves(noise)
        if form(noise)[0] == form(params)[0] and all(
            scale.shape in ((), leaf.shape) for scale, leaf in zip(scales, leaves, strict=True)
        ):
            return scales
        raise ValueError(
            f"noise must be one number, or one for each coordinate of start: its shape is "
            f"{_shapes(noise)} and that of start is {_shapes(params)}."
        )


def _is_array(tree: Any) -> bool:
    return jax.tree_util.all_leaves([tree])


def _shapes(tree: Any) -> Any:
    return jax.tree.map(jnp.shape, tree)


def _conjugate(x: jax.Array) -> jax.Array:
    return x.conj() if x.dtype.kind == "c" else x


def _inner(a: Any, b: Any, result_like: jax.Array) -> jax.Array:
    products = jax.tree.leaves(jax.tree.map(lambda x, y: jnp.vdot(x, y).real, a, b))
    return jnp.asarray(sum(products), result_like.dtype)


def _same_form(new: Any, old: Any) -> Any:
    if form(new) != form(old):
        raise ValueError(
            f"The loss must return a state with the structure and shapes that init gave, "
            f"{_shapes(old)}, but it returned {_shapes(new)}."
        )
    return cast_like(new, old)
