"""`Problem`: the one form in which the engine meets a function or a model."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp

from jaxrace._arguments import name_of
from jaxrace.problems import _data, _noise, _parameters, _points
from jaxrace.problems._calls import Adapted, real_scalar, require_function
from jaxrace.problems._chunks import call_on_each
from jaxrace.problems._frameworks import refuse_blueprint
from jaxrace.problems._metrics import Metric, as_metrics

_STATIC = {"static": True}
_P = ParamSpec("_P")


def _refusing_bounds(build: Callable[_P, "Problem"]) -> Callable[_P, "Problem"]:
    """In SciPy `bounds=` is a constraint, so whoever passes it may mean either of two things."""

    @functools.wraps(build)
    def checked(*arguments: _P.args, **keywords: _P.kwargs) -> "Problem":
        if "bounds" in keywords:
            raise TypeError(
                "from_function takes no bounds. For the window of pictures, pass plot_bounds=. "
                "To keep the parameters in a box, write f of an unbounded z, with "
                "p = low + (high - low) * jax.nn.sigmoid(z), or clip each update in the "
                "optimizer: see 'Constraints' in docs/problems.md."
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
        data: The training set, or None for a function.
        scored: The sets, or fixed samples of them, on which losses and metrics are recorded, by
            the prefix of their names: `""`, `"val_"` and `"test_"`.
        set_sizes: Each of those prefixes, with the number of examples in its whole set.
        better: For `from_step`, the names of scores with their directions. The first ranks.
    """

    # (params, state, batch, key) -> (loss, state). The key is None when scoring.
    objective: Callable[..., tuple[Any, Any]] = field(metadata=_STATIC)
    init: Callable[[jax.Array], Any] | None = field(default=None, metadata=_STATIC)
    gradient: Callable[[Any], Any] | None = field(default=None, metadata=_STATIC)
    metrics: tuple[Metric, ...] = field(default=(), metadata=_STATIC)
    batch_size: int | None = field(default=None, metadata=_STATIC)
    has_state: bool = field(default=False, metadata=_STATIC)
    own_step: OwnStep | None = field(default=None, metadata=_STATIC)
    better: tuple[tuple[str, Literal["lower", "higher"]], ...] = field(default=(), metadata=_STATIC)
    set_sizes: tuple[tuple[str, int], ...] = field(default=(), metadata=_STATIC)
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
        f: Callable[[Any], Any],
        start: Any,
        *,
        noise: Any = 0.0,
        gradient: Callable[[Any], Any] | None = None,
        minimum: Any = None,
        plot_bounds: Any = None,
        name: str | None = None,
    ) -> "Problem":
        """The problem of minimising `f(params)`.

        Args:
            f: A JAX function from a pytree to a real scalar.
            start: The starting pytree, where a list or tuple of numbers is one float vector; or
                a function `key -> pytree`, which gives each seed its own start.
            noise: The standard deviation of Gaussian noise on the gradient: a number, or one for
                each coordinate. `problems.replay(draws)` adds recorded noise instead.
            gradient: Replaces `jax.grad(f)`: your own, or `problems.central_difference(f)`.
            minimum: The point at which `f` is least, or several such points, for pictures.
            plot_bounds: The window for pictures: `(low, high)`, or one such pair a coordinate.
            name: What results call the problem. By default, the name of `f`.

        Example:
            >>> import jaxrace
            >>> problem = jaxrace.Problem.from_function(lambda p: (p**2).sum(), start=(3, 4))
            >>> float(problem.loss(problem.start))
            25.0
        """
        require_function("f", f, "params")
        if gradient is not None:
            require_function("gradient", gradient, "params")
        drawn = _is_drawn("start", start)
        point = None if drawn else _points.as_start(start)
        return cls(
            objective=Adapted(_call_function, f),
            init=Adapted(_draw_start, start) if drawn else None,
            start=point,
            gradient=gradient,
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
        name: str | None = None,
    ) -> "Problem":
        """The problem of fitting a model to `data` by minibatches.

        Args:
            loss: `loss(params, batch)`, a mean over the batch.
            init: The starting parameters, or a function `key -> params`.
            data: A pytree of arrays that share their leading axis. It must fit on the device.
                Lists of numbers, DataFrames and Series count as arrays.
            batch_size: Examples a step, reshuffled every epoch. By default, all of them.
            split: The shares of the training, validation and (optionally) test sets, such as
                `(0.6, 0.2, 0.2)`. They add `val_loss` and `test_loss` to a result. For data
                that comes split, pass `{"val": data, "test": data}`; the test set is optional.
            metrics: Names mapped to `metric(params, batch)`, or to `(metric, "higher")` or
                `(metric, "lower")` to say which way is better. Usual names, such as "accuracy"
                and "error", need no direction.
            split_seed: Chooses which examples fall in which set.
            eval_size: How many examples of each set are scored: a number, "all", or a dict of
                those by "train", "val" and "test". By default all, but only 512 of the training
                set where there is a validation set to rank by.
            name: What results call the problem. By default, the name of `loss`.

        Example:
            >>> import jaxrace
            >>> def loss(slope, batch):
            ...     return ((slope * batch["x"] - batch["y"]) ** 2).mean()
            >>> line = jaxrace.Problem.from_data(loss, 0.0, {"x": [1.0, 2.0], "y": [2.0, 4.0]})
            >>> float(line.loss(1.0))
            2.5
        """
        require_function("loss", loss, "params", "batch")
        return cls(
            objective=Adapted(_call_loss, loss),
            metrics=as_metrics(metrics, takes_state=False),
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
            metrics=as_metrics(metrics, takes_state=True),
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
        return self.objective, self.init, self.gradient, self.metrics, self.own_step, within_start

    def initial(self, key: jax.Array) -> tuple[Any, Any]:
        """The starting parameters and model state for a key."""
        start = self.start if self.init is None else self.init(key)
        return jax.tree.map(jnp.asarray, _checked_pair(start, self.has_state, "init"))

    def loss(self, params: Any) -> jax.Array:
        """The loss that a race would record at `params`."""
        return self.evaluate(params)["loss"]

    def evaluate(self, params: Any) -> dict[str, jax.Array]:
        """Every loss and metric that a race would record at `params`.

        For a problem made by `from_model`, pass the pair `(params, state)`.
        """
        if self.data is None:
            params = _points.as_start(params)
        pair = _checked_pair(params, self.has_state, "params")
        return self.scores(*jax.tree.map(jnp.asarray, pair))

    def scores(self, params: Any, state: Any) -> dict[str, jax.Array]:
        """`evaluate`, with the parameters and the model's state given apart."""
        if self.data is None:
            sets = {prefix: self._score((params, state), None) for prefix in self.scored}
        else:
            rows = self.batch_size or _data.length(self.data)
            sets = call_on_each(self._score, (params, state), self.scored, rows)
        names = ["loss", *(metric.name for metric in self.metrics)]
        return {
            prefix + name: value
            for prefix, values in sets.items()
            for name, value in zip(names, values, strict=True)
        }

    def _score(self, model: tuple[Any, Any], batch: Any) -> list[jax.Array]:
        return [self.batch_loss(*model, batch, None)[0]] + [
            real_scalar(f"The metric {metric.name!r}", metric.function(*model, batch))
            for metric in self.metrics
        ]

    def batch_loss(
        self, params: Any, state: Any, batch: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """The loss on one batch, and the model's next state."""
        returned = self.objective(params, state, batch, key)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise TypeError("The loss of Problem.from_model must return the pair (loss, state).")
        return real_scalar("The loss", returned[0]), returned[1]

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


def _no_loss(*_: Any) -> tuple[Any, Any]:
    raise TypeError("A problem made by from_step has no loss of its own. Call your score function.")


def _call_function(f: Any, params: Any, state: Any, batch: Any, key: Any) -> tuple[Any, Any]:
    return f(params), state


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
