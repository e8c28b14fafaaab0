"""`Problem`: the one form in which the engine meets a function or a model."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp

from jaxrace import _safe_sums
from jaxrace._arguments import name_of, whole_number
from jaxrace.problems import _data, _noise, _parameters, _points, _scores
from jaxrace.problems._calls import (
    Adapted,
    call_with_extras,
    extras_of,
    real_scalar,
    require_function,
    require_function_of_params,
)
from jaxrace.problems._frameworks import refuse_blueprint
from jaxrace.problems._metrics import Metric, as_metrics

_STATIC = {"static": True}
_P = ParamSpec("_P")
_DRAWS = 256  # The mean of so many has a sixteenth of one draw's noise.


def _refusing_bounds(build: Callable[_P, "Problem"]) -> Callable[_P, "Problem"]:
    """In SciPy `bounds=` is a constraint, so whoever passes it may mean either of two things."""

    @functools.wraps(build)
    def checked(*arguments: _P.args, **keywords: _P.kwargs) -> "Problem":
        if "bounds" in keywords:
            raise TypeError(
                "from_function takes no bounds. For the window of pictures, pass plot_bounds=. "
                "To keep the parameters in a box, pass "
                "project=lambda p: optax.projections.projection_box(p, low, high)."
            )
        return build(*arguments, **keywords)

    return checked


class OwnStep(NamedTuple):
    """The functions that were given to `Problem.from_step`."""

    init: Callable[[Any, jax.Array], Any]
    step: Callable[[Any, Any, jax.Array], Any]
    score: Callable[[Any, jax.Array], Any]
    params: Callable[[Any], Any] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Problem:
    """What a race runs. Build one with `from_function`, `from_data`, `from_model` or `from_step`.

    It is a pytree: its arrays are leaves, so it can be an argument of `jax.jit` or `jax.vmap`.

    Attributes:
        name: What results and pictures call it.
        start: The starting parameters, or None if `init` draws them.
        minimum: The known minima, one row each, or None.
        bounds: The plotting window, one `(low, high)` row a coordinate, or None.
        steps: The length of its runs in a race that gives none, or None.
        data: The training set; None for a function, and where `sample` draws the batches.
        draws: How many keys, or sampled examples, its loss is scored on; or None.
        scored: The sets, or fixed samples of them, on which losses and metrics are recorded, by
            the prefix of their names: `""`, `"val_"` and `"test_"`.
        set_sizes: Each of those prefixes, with the number of examples in its whole set; None
            for a sampler's.
        better: For `from_step`, the names of scores with their directions. The first ranks.
    """

    # (params, state, batch, key) -> (loss, state). On data the key is None when scoring. A
    # function has its step in place of a batch.
    objective: Callable[..., tuple[Any, Any]] = field(metadata=_STATIC)
    init: Callable[[jax.Array], Any] | None = field(default=None, metadata=_STATIC)
    gradient: Callable[..., Any] | None = field(default=None, metadata=_STATIC)
    project: Callable[[Any], Any] | None = field(default=None, metadata=_STATIC)
    sample: Callable[[jax.Array, int], Any] | None = field(default=None, metadata=_STATIC)
    draws: int | None = field(default=None, metadata=_STATIC)
    steps: int | None = field(default=None, metadata=_STATIC)
    has_aux: bool = field(default=False, metadata=_STATIC)
    # Which of "key" and "step" a function's `f` asks for.
    extras: frozenset[str] = field(default=frozenset(), metadata=_STATIC)
    records_grad_norm: bool = field(default=False, metadata=_STATIC)
    metrics: tuple[Metric, ...] = field(default=(), metadata=_STATIC)
    batch_size: int | None = field(default=None, metadata=_STATIC)
    has_state: bool = field(default=False, metadata=_STATIC)
    own_step: OwnStep | None = field(default=None, metadata=_STATIC)
    better: tuple[tuple[str, Literal["lower", "higher"]], ...] = field(default=(), metadata=_STATIC)
    set_sizes: tuple[tuple[str, int | None], ...] = field(default=(), metadata=_STATIC)
    name: str = field(default="problem", metadata=_STATIC)
    start: Any = None
    noise: Any = None
    minimum: Any = None
    bounds: Any = None
    data: Any = None
    scored: Mapping[str, Any] = field(default_factory=lambda: {"": None})

    @classmethod
    @_refusing_bounds
    def from_function(
        cls,
        f: Callable[..., Any],
        start: Any,
        *,
        noise: Any = 0.0,
        gradient: Callable[..., Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        project: Callable[[Any], Any] | None = None,
        eval_size: int | None = None,
        minimum: Any = None,
        plot_bounds: Any = None,
        name: str | None = None,
    ) -> "Problem":
        """The problem of minimising `f(params)`.

        Args:
            f: A JAX function from a pytree to a real scalar. If it has a parameter `key` with no
                default, it gets a fresh key at each step; likewise `step`, which counts from 0.
                The same holds for `gradient` and the metrics.
            start: The starting pytree, where a list or tuple of numbers is one float vector; or
                a function `key -> pytree`, which gives each seed its own start.
            noise: The standard deviation of Gaussian noise on the gradient: a number, or one for
                each coordinate. `problems.replay(draws)` adds recorded noise instead.
            gradient: Replaces `jax.grad(f)`: your own, or `problems.central_difference(f)`.
            metrics: Names mapped to `metric(params)`, with directions as in `from_data`.
            project: `project(params)` follows every update, to keep a constraint.
            eval_size: How many keys a function with a key is scored on, by its mean; by default
                256. They differ by seed, and not by step or entry.
            minimum: The point at which `f` is least, or several such points, for pictures.
            plot_bounds: The window for pictures: `(low, high)`, or one such pair a coordinate.
            name: What results call the problem. By default, the name of `f`.

        Example:
            >>> import jaxrace
            >>> problem = jaxrace.Problem.from_function(lambda p: (p**2).sum(), start=(3, 4))
            >>> float(problem.loss(problem.start))
            25.0
        """
        require_function_of_params("f", f)
        if gradient is not None:
            require_function_of_params("gradient", gradient)
        if project is not None:
            require_function("project", project, "params")
        recorded = as_metrics(metrics)
        is_keyed = any("key" in extras_of(x) for x in (f, *(each.function for each in recorded)))
        if eval_size is not None and not is_keyed:
            raise ValueError("eval_size counts the keys that f is scored on, but f takes no key.")
        draws = _DRAWS if eval_size is None else whole_number("eval_size", eval_size)
        drawn = _is_drawn("start", start)
        point = None if drawn else _points.as_start(start)
        return cls(
            objective=Adapted(_call_function, f),
            init=Adapted(_draw_start, start) if drawn else None,
            start=point,
            gradient=gradient,
            metrics=recorded,
            project=project,
            extras=extras_of(f),
            draws=draws if is_keyed else None,
            noise=_noise.as_noise(noise),
            minimum=_points.as_minima(minimum, point),
            bounds=_points.as_bounds(plot_bounds, point),
            name=name or name_of(f),
        )

    @classmethod
    def from_data(
        cls,
        loss: Callable[[Any, Any], Any],
        init: Any,
        data: Any,
        *,
        batch_size: int | None = None,
        split: _data.Split = None,
        metrics: Mapping[str, Any] | None = None,
        split_seed: int = 0,
        eval_size: _data.EvalSize = None,
        has_aux: bool = False,
        name: str | None = None,
    ) -> "Problem":
        """The problem of fitting a model to `data` by minibatches.

        Args:
            loss: `loss(params, batch)`, a mean over the batch.
            init: The starting parameters, or a function `key -> params`.
            data: A pytree of arrays that share their leading axis. Lists of numbers,
                DataFrames and Series count as arrays, and an `np.memmap` stays on disk. Or a
                sampler: a JAX function `sample(key, batch_size)` that draws a batch.
            batch_size: Examples a step, reshuffled every epoch. By default, all of them.
            split: The shares of the training, validation and (optionally) test sets, such as
                `(0.6, 0.2, 0.2)`. They add `val_loss` and `test_loss` to a result. For data
                that comes split, pass `{"val": data, "test": data}`; the test set is optional.
            metrics: Names mapped to `metric(params, batch)`, or to `(metric, "higher")` or
                `(metric, "lower")` to say which way is better. Usual names, such as "accuracy"
                and "error", need no direction. A metric may return a dict of several.
            split_seed: Chooses which examples fall in which set.
            eval_size: How many examples of each set are scored: a number, "all", or a dict of
                those by "train", "val" and "test". By default all, but only 512 of the training
                set where there is a validation set to rank by, and 512 of a sampler's.
            has_aux: Whether `loss` returns `(loss, aux)`. If `aux` is a dict, its scalars are
                recorded as metrics.
            name: What results call the problem. By default, the name of `loss`.

        Example:
            >>> import jaxrace
            >>> def loss(slope, batch):
            ...     return ((slope * batch["x"] - batch["y"]) ** 2).mean()
            >>> line = jaxrace.Problem.from_data(loss, 0.0, {"x": [1.0, 2.0], "y": [2.0, 4.0]})
            >>> float(line.loss(1.0))
            2.5
        """
        if "key" in extras_of(loss, after=2):
            raise TypeError(
                "This loss takes a key, and nothing says how to score it. For dropout use "
                "Problem.from_model, which scores with key=None. If the noise belongs to the loss, "
                "draw it in a sampler as part of the batch, or use Problem.from_function."
            )
        require_function("loss", loss, "params", "batch")
        return cls(
            objective=Adapted(_call_loss, loss),
            metrics=as_metrics(metrics, "batch"),
            has_aux=bool(has_aux),
            name=name or name_of(loss),
            **_starting_fields(init, has_state=False),
            **_data.prepare(data, batch_size, split, split_seed, eval_size),
        )

    @classmethod
    def from_model(
        cls,
        loss: Callable[[Any, Any, Any, jax.Array | None], tuple[Any, Any]],
        init: Any,
        data: Any,
        *,
        batch_size: int | None = None,
        split: _data.Split = None,
        metrics: Mapping[str, Any] | None = None,
        split_seed: int = 0,
        eval_size: _data.EvalSize = None,
        name: str | None = None,
    ) -> "Problem":
        """`from_data` for a model with dropout, or with state such as batch statistics.

        Args:
            loss: `loss(params, state, batch, key)` returns the mean loss and the new state. In
                training `key` is fresh at every step. In scoring it is None: switch dropout off
                and use the running statistics.
            init: The pair `(params, state)`, or a function `key -> (params, state)`. The state
                may be None. `Result.final_params` returns the same pair.
            metrics: As in `from_data`, but called as `metric(params, state, batch)`.

        The other arguments are those of `from_data`.
        """
        require_function("loss", loss, "params", "state", "batch", "key")
        return cls(
            objective=loss,
            metrics=as_metrics(metrics, "state", "batch"),
            has_state=True,
            name=name or name_of(loss),
            **_starting_fields(init, has_state=True),
            **_data.prepare(data, batch_size, split, split_seed, eval_size),
        )

    @classmethod
    def from_step(
        cls,
        init: Callable[[Any, jax.Array], Any],
        step: Callable[[Any, Any, jax.Array], Any],
        score: Callable[[Any, jax.Array], Any],
        *,
        better: Mapping[str, Literal["lower", "higher"]] | None = None,
        params: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> "Problem":
        """A race between settings of your own training step.

        An entry is then whatever you like: a transformation, a dict of numbers, a solver.

        Args:
            init: `init(entry, key)` gives the first state, a pytree.
            step: `step(entry, state, key)` gives the next, of the same form. Its key is fresh.
            score: `score(state, key)` gives a scalar, recorded as `loss`, or a dict of scalars.
                Its key differs by seed, and not by step or entry.
            better: Names of scores mapped to "higher" or "lower". The first ranks, and decides
                divergence. By default a lower `loss` ranks.
            params: `params(state)` picks out the parameters, for paths, `final_params` and
                divergence.
            name: What results call the problem. By default, the name of `step`.

        Example:
            >>> import jaxrace
            >>> roots = jaxrace.Problem.from_step(
            ...     init=lambda entry, key: 1.0,
            ...     step=lambda entry, x, key: x - entry["damping"] * (x - 2 / x),
            ...     score=lambda x, key: abs(x * x - 2),
            ... )
            >>> jaxrace.race(roots, jaxrace.sweep(dict, damping=[0.1, 0.5, 0.9]), steps=3).best()
            {'damping': 0.5}
        """
        require_function("init", init, "entry", "key")
        require_function("step", step, "entry", "state", "key")
        require_function("score", score, "state", "key")
        if params is not None:
            require_function("params", params, "state")
        ways = {"loss": "lower"} if better is None else better
        pairs = tuple(ways.items()) if isinstance(ways, Mapping) else ()
        if not (pairs and all(isinstance(k, str) and v in ("lower", "higher") for k, v in pairs)):
            raise ValueError(
                f'better must be a dict such as {{"reward": "higher", "cost": "lower"}}, '
                f"not {better!r}."
            )
        return cls(
            objective=_no_loss,
            own_step=OwnStep(init, step, score, params),
            better=pairs,  # type: ignore[arg-type]
            name=name or name_of(step),
        )

    @property
    def _functions(self) -> tuple[Any, ...]:
        """All the code that it holds."""
        within_start = jax.tree.structure(self.start)  # a model's activations, say
        own = self.objective, self.init, self.gradient, self.project, self.sample, self.own_step
        return *own, self.metrics, within_start

    @property
    def _is_on_data(self) -> bool:
        return bool(self.set_sizes)

    @property
    def _examples_a_step(self) -> int:
        return self.batch_size or dict(self.set_sizes).get("") or 0

    @property
    def _is_exact(self) -> bool:
        """Whether the loss that a step meets is the very one that is recorded."""
        return not (self._is_on_data or self.own_step or "key" in self.extras)

    def _asks_for(self, extra: str) -> bool:
        """Whether training needs a "key", or the "step"."""
        if self._is_on_data:
            return extra == "key" and (self.has_state or self.sample is not None)
        return extra in self.extras | extras_of(self.gradient)

    def _is_scored_with(self, extra: str) -> bool:
        if extra == "key":  # Beside a validation set, a sampler's draws are the same for all.
            return self.draws is not None and len(self.set_sizes) < 2
        metrics = () if self._is_on_data else self.metrics
        return self._asks_for(extra) or any(extra in extras_of(x.function) for x in metrics)

    def initial(self, key: jax.Array) -> tuple[Any, Any]:
        """The starting parameters and model state for a key."""
        start = self.start if self.init is None else self.init(key)
        return jax.tree.map(jnp.asarray, _checked_pair(start, self.has_state, "init"))

    def loss(self, params: Any, *, key: jax.Array | None = None, step: Any = None) -> jax.Array:
        """The loss that a race would record at `params`. See `evaluate`."""
        return self.evaluate(params, key=key, step=step)["loss"]

    def evaluate(
        self, params: Any, *, key: jax.Array | None = None, step: Any = None
    ) -> dict[str, jax.Array]:
        """Every loss and metric that a race would record at `params`.

        For a problem made by `from_model`, pass the pair `(params, state)`. One that is scored on
        random draws needs a `key`, and a function of the step needs the `step`.
        """
        if not self._is_on_data:
            params = _points.as_start(params)
        pair = _checked_pair(params, self.has_state, "params")
        return self.scores(*jax.tree.map(jnp.asarray, pair), key=key, step=step)

    def scores(
        self, params: Any, state: Any, *, key: jax.Array | None = None, step: Any = None
    ) -> dict[str, jax.Array]:
        """`evaluate`, with the parameters and the model's state given apart."""
        for name, given in (("key", key), ("step", step)):
            if given is None and self._is_scored_with(name):
                raise TypeError(f"The scores of {self.name} depend on a {name}. Pass {name}=.")
        score = functools.partial(_scores.directed, self, params, state, key, step)
        scored = _safe_sums.call(score) if self._is_on_data else score()
        return {name: value for (name, _), value in scored.items()}

    def batch_loss(
        self, params: Any, state: Any, batch: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """The loss on one batch, and the model's next state."""
        return self._loss_and_rest(params, state, batch, key)[:2]

    def _loss_and_rest(self, *arguments: Any) -> tuple[jax.Array, Any, Any]:
        returned, aux = self.objective(*arguments), None
        if not _is_pair(returned):
            raise TypeError("The loss of Problem.from_model must return the pair (loss, state).")
        loss, state = returned
        if self.has_aux:
            if not _is_pair(loss):
                raise TypeError("With has_aux=True, the loss must return the pair (loss, aux).")
            loss, aux = loss
        elif _is_pair(loss) and self._is_on_data and not self.has_state:
            raise TypeError("The loss returned a tuple. For (loss, aux), pass has_aux=True.")
        return real_scalar("The loss", loss), state, aux

    def __repr__(self) -> str:
        parts = [repr(self.name)]
        if self.start is not None:
            params = self.start[0] if self.has_state else self.start
            parts.append(f"{_points.size(params):,} parameters")
        if self.data is not None:
            parts.append(f"{_data.length(self.data):,} training examples")
        if self.batch_size is not None:
            parts.append(f"batches of {self.batch_size:,}")
        if self.noise is not None:
            parts.append("noisy")
        return f"Problem({', '.join(parts)})"


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _no_loss(*_: Any) -> tuple[Any, Any]:
    raise TypeError("A problem made by from_step has no loss of its own. Call your score function.")


def _call_function(f: Any, params: Any, state: Any, batch: Any, key: Any) -> tuple[Any, Any]:
    return call_with_extras(f, params, batch, key), state


def _call_loss(loss: Any, params: Any, state: Any, batch: Any, key: Any) -> tuple[Any, Any]:
    return loss(params, batch), state


def _draw_start(start: Any, key: jax.Array) -> Any:
    return _points.as_start(start(key))


def _is_drawn(name: str, start: Any) -> bool:
    refuse_blueprint(start, name)
    if drawn := _points.is_drawn(start):
        require_function(name, start, "key")
    return drawn


def _starting_fields(init: Any, has_state: bool) -> dict[str, Any]:
    if _is_drawn("init", init):
        return {"init": init}
    params, state = _checked_pair(init, has_state, "init")
    return {"start": (params, state) if has_state else params}


def _checked_pair(value: Any, has_state: bool, name: str) -> tuple[Any, Any]:
    params, state = _parameters.as_pair(value, name) if has_state else (value, None)
    return _parameters.as_parameters(params), _parameters.as_state(state)
