"""A problem's loss as the functions that an optimizer's run needs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace import _random
from jaxrace._algorithm import Array, Better, Inputs
from jaxrace._forms import Tree, cast_like, form, shapes
from jaxrace.problems import Problem, _data, _points, _scores
from jaxrace.problems._calls import call_with_extras
from jaxrace.problems._disk import OnDisk
from jaxrace.problems._frameworks import without_functions
from jaxrace.problems._noise import Replay

# Gives the context in which the code of its arguments is to be traced.
TraceContext = Callable[..., contextlib.AbstractContextManager[Any]]


def _as_usual(*_: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


@dataclass(frozen=True)
class Objective:
    """Parameters here are the master copy: arrays alone, in float32 at least.

    Attributes:
        user_params: The form of the parameters that the loss expects.
    """

    problem: Problem
    user_params: Tree
    tracing: TraceContext = _as_usual

    @classmethod
    def of(cls, problem: Problem) -> "Objective":
        return cls(problem, jax.eval_shape(lambda x: initial(problem, x), _random.KEY_LIKE)[0])

    @property
    def needs(self) -> _random.Needs:
        problem = self.problem
        is_drawn = problem.noise is not None and not isinstance(problem.noise, Replay)
        batch_size = 0 if problem.data is None else problem.batch_size or 0
        return _random.Needs(
            noise=noise_size(self.user_params) if is_drawn else 0,
            examples=_data.length(problem.data) if batch_size else 0,
            batch_size=batch_size,
            key=problem._asks_for("key"),
        )

    def start(self, seed: Array) -> tuple[Tree, Tree]:
        """The parameters and the model's state."""
        with self.tracing(self.problem):
            params, model = initial(self.problem, seed)
        return to_master(params), model

    def score(self, params: Tree, model: Tree, seed: Array, step: Array) -> dict[str, Array]:
        return {name: x for (name, _), x in self.directed(params, model, seed, step).items()}

    def directed(self, params: Tree, model: Tree, seed: Array, step: Array) -> dict[Any, Array]:
        """Each score, by its name and direction."""
        is_keyed = self.problem._is_scored_with("key")
        key = _random.stream(seed, _random.Stream.SCORE) if is_keyed else None
        with self.tracing(self.problem):
            params = cast_like(params, self.user_params)
            return _scores.directed(self.problem, params, model, key, step)

    def loss(self, params: Tree, model: Tree, inputs: Inputs) -> tuple[Array, Tree]:
        """The loss on this step's batch, and the model's next state."""
        with self.tracing(self.problem):
            params = cast_like(params, self.user_params)
            return self.problem.batch_loss(params, model, *self._batch_and_key(inputs))

    def projected(self, params: Tree) -> Tree:
        if self.problem.project is None:
            return params
        with self.tracing(self.problem):
            inside = without_functions(self.problem.project(cast_like(params, self.user_params)))
        if form(inside) != form(params):
            raise ValueError(
                f"project must return the parameters' structure and shapes, {shapes(params)}, "
                f"but it returned {shapes(inside)}."
            )

        def unless_unmoved(new: Array, old: Array, user: Any) -> Array:
            """Half precision must not round the master copy where no constraint acts."""
            return (
                new
                if user.dtype == old.dtype
                else jnp.where(new == old.astype(user.dtype), old, new)
            )

        user = without_functions(self.user_params)
        return jax.tree.map(unless_unmoved, cast_like(inside, params), params, user)

    def _batch_and_key(self, inputs: Inputs) -> tuple[Tree, Any]:
        problem, key = self.problem, None if inputs.key is None else _random.as_jax_key(inputs.key)
        if not problem._is_on_data:
            return inputs.step, key
        if problem.sample is not None and key is not None and problem.batch_size:
            sampling, key = jax.random.split(key) if problem.has_state else (key, None)
            return problem.sample(sampling, problem.batch_size), key
        if inputs.batch is None or isinstance(problem.data, OnDisk):
            return problem.data if inputs.batch is None else inputs.batch, key
        rows = inputs.batch
        return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), problem.data), key

    def gradient(self, params: Tree, model: Tree, inputs: Inputs) -> tuple[Array, Tree, Tree]:
        """The loss, its direction of steepest ascent without noise, and the model's next state."""
        with self.tracing(self.problem):
            if self.problem.gradient is None:
                (loss, moved), grads = jax.value_and_grad(self.loss, has_aux=True)(
                    params, model, inputs
                )
            else:
                (loss, moved), grads = (
                    self.loss(params, model, inputs),
                    self._given_gradient(params, inputs),
                )
        if form(moved) != form(model):
            raise ValueError(
                f"The loss must return a state with the structure and shapes that init gave, "
                f"{shapes(model)}, but it returned {shapes(moved)}."
            )
        # For complex parameters JAX's gradient is the conjugate of that direction.
        return loss, jax.tree.map(_conjugate, grads), cast_like(moved, model)

    def with_noise(self, grads: Tree, noise: Array) -> Tree:
        return grads if noise is None else jax.tree.map(jnp.add, grads, self._noise(grads, noise))

    def noisy_loss(self, params: Tree, model: Tree, inputs: Inputs, centre: Tree) -> Array:
        """The loss, tilted about `centre` so that its gradient carries this step's noise."""

        def loss(point: Tree) -> Array:
            return self.loss(point, model, inputs)[0]

        def loss_jvp(points: tuple[Tree], tangents: tuple[Tree]) -> tuple[Array, Array]:
            value, grads, _ = self.gradient(points[0], model, inputs)
            return value, _inner(grads, tangents[0], value)

        with_given_gradient = jax.custom_jvp(loss)
        with_given_gradient.defjvp(loss_jvp)
        value = loss(params) if self.problem.gradient is None else with_given_gradient(params)
        if inputs.noise is None:
            return value
        offset = jax.tree.map(jnp.subtract, params, centre)
        return value + _inner(self._noise(params, inputs.noise), offset, value)

    def _given_gradient(self, params: Any, inputs: Inputs) -> Any:
        point = cast_like(params, self.user_params)
        given = call_with_extras(self.problem.gradient, point, *self._batch_and_key(inputs))
        grads = _points.as_floats(given, "gradient") if _is_array(params) else given
        grads = without_functions(grads)
        if form(grads) != form(params):
            raise ValueError(
                f"gradient must return the parameters' structure and shapes, {shapes(params)}, "
                f"but it returned {shapes(grads)}."
            )
        return cast_like(grads, params)

    def _noise(self, params: Tree, numbers: Array) -> Any:
        """The drawn numbers, scaled and shaped like `params`."""
        leaves, structure = jax.tree.flatten(params)
        pieces, offset = [], 0
        for leaf, scale in zip(leaves, self._noise_scales(params), strict=True):
            width = noise_size(leaf)
            piece = numbers[offset : offset + width].astype(jnp.finfo(leaf.dtype).dtype)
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
            f"{shapes(noise)} and that of start is {shapes(params)}."
        )


def directions(problem: Problem) -> tuple[tuple[str, Better], ...]:
    """Which way each recorded name is better."""
    objective = Objective.of(problem)

    def scores(seed: Array) -> Any:
        return objective.directed(*objective.start(seed), seed, jnp.int32(0))

    return tuple(jax.eval_shape(scores, _random.KEY_LIKE))


def matmul_precision(problem: Problem) -> str | None:
    """The user's setting; or else full precision, unless the problem trains on data.

    A card's default keeps three digits, at which no solver converges. Networks do with those.
    """
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return chosen or (None if problem._is_on_data else "highest")


def initial(problem: Problem, seed: Array) -> tuple[Tree, Tree]:
    """The parameters, in the user's dtypes, and the model's state."""
    key: Any = None if problem.init is None else _random.stream(seed, _random.Stream.START)
    return problem.initial(key)


def to_master(params: Tree) -> Tree:
    """Half precision becomes float32, where a small update is not rounded away."""
    params = without_functions(params)
    return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype.itemsize < 4 else x, params)


def noise_size(params: Tree) -> int:
    return sum(x.size * (2 if x.dtype.kind == "c" else 1) for x in jax.tree.leaves(params))


def _is_array(tree: Any) -> bool:
    return jax.tree_util.all_leaves([tree])


def _conjugate(x: jax.Array) -> jax.Array:
    return x.conj() if x.dtype.kind == "c" else x


def _inner(a: Any, b: Any, result_like: jax.Array) -> jax.Array:
    products = jax.tree.leaves(jax.tree.map(lambda x, y: jnp.vdot(x, y).real, a, b))
    return jnp.asarray(sum(products), result_like.dtype)
