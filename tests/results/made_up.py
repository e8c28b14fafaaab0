"""Results built from plain arrays, as the engine would hand them over."""

import numpy as np

from jaxrace._result import names
from jaxrace._result.landscape import Landscape
from jaxrace._result.outputs import build_labels, with_variables
from jaxrace._result.result import Result
from jaxrace._sweep import Sweep


def swept(constants=None, **axes):
    """A grid. Lists of floats become arrays, as in a sweep; tuples stay tuples of objects."""
    return Sweep(
        dict,
        tuple({k: v if isinstance(v, tuple) else np.asarray(v)} for k, v in axes.items()),
        constants or {},
    )


def result(entries, loss, *, problems=None, metrics=None, steps=None, source=None, **arguments):
    """`loss` and the other arrays have a problem axis only if there are `problems`."""

    def lift(array):
        return None if array is None else np.asarray(array)[... if problems else None]

    loss = lift(loss)
    steps = np.arange(loss.shape[-1]) if steps is None else np.asarray(steps)
    infinite = np.isposinf(loss)
    optional = ["steps_to_target", "gradient_evaluations", "params", "final_params"]
    optional += ["overflowed", "evaluations_to_target"]
    data = build_dataset(
        metrics={"loss": loss, **{name: lift(array) for name, array in (metrics or {}).items()}},
        better=dict.fromkeys(["loss", *(metrics or ())], "lower") | arguments.pop("better", {}),
        diverged_at=np.where(infinite.any(-1), steps[infinite.argmax(-1)], -1),
        entries=entries,
        problems=problems,
        steps=steps,
        **{name: lift(arguments.pop(name, None)) for name in optional},
        **{
            "leaves": None,
            "seeds": np.arange(loss.shape[-2]),
            "attrs": {"problem": "made up", "deterministic": False, "target": None},
            **arguments,
        },
    )
    return Result(data, entries=entries, source=source)


def curve_to(final, start=100.0):
    """Two recorded steps: the same start for every run, then `final`."""
    final = np.asarray(final, float)
    return np.stack([np.full_like(final, start), final], axis=-1)


def ending_in(entries, final, **arguments):
    return result(entries, curve_to(final), **arguments)


class Source:
    """Stands in for the engine. Its landscape is x² + 10y² + `lift` on [-5, 5]²."""

    def __init__(self, lift=0.0):
        self.lift = lift
        self.landscapes_sampled = 0

    def final_params(self, problem, config, seed):
        return ("run again", problem, config, seed)

    def unflatten(self, problem, config, vector):
        return {"kept": vector}

    def landscape(self, problem, frame=None):
        self.landscapes_sampled += 1
        x, y = np.linspace(-5, 5, 21), np.linspace(-5, 5, 31)
        loss = x**2 + 10 * y[:, None] ** 2 + self.lift + problem
        return Landscape(x, y, loss, np.zeros((1 - problem % 2, 2)))


def descent(rates, *, seeds=3, steps=30, noise=0.1, lift=0.0, names=None, **arguments):
    """Noisy gradient descent on `Source`'s bowl, an entry for each rate or list of rates."""
    flat = np.hstack(rates)[:, None, None]
    draws = noise * np.random.default_rng(0).normal(size=(steps, seeds, 2))
    points = [np.broadcast_to([-4.0, 3.0], (len(flat), seeds, 2))]
    with np.errstate(over="ignore", invalid="ignore"):
        for draw in draws:
            points.append(points[-1] - flat * (points[-1] * [2, 20] + draw))
        params = np.stack(points, axis=2).astype(np.float32)
        loss = (params**2 * np.float32([1, 10])).sum(axis=-1) + np.float32(lift)
    params[~np.isfinite(loss)], loss[~np.isfinite(loss)] = np.nan, np.inf
    entries = {
        name: swept(rate=rate) if np.ndim(rate) else swept()
        for name, rate in zip(names or map(str, rates), rates, strict=True)
    }
    return result(entries, loss, params=params, **{"source": Source(lift), **arguments})


def build_dataset(
    *, metrics, better, entries, seeds, steps, attrs, problems=None, leaves=None, **given
):
    """What a race would give for these arrays, which begin with (problem, config, seed)."""
    arrays = {name: np.asarray(x) for name, x in {**metrics, **given}.items() if x is not None}
    outputs = [
        names.Output(name, (), None, ("step",), better[name] or "unknown") for name in metrics
    ]
    outputs += [x for x in vars(names).values() if isinstance(x, names.Output) and x.name in arrays]
    labels = build_labels(entries, problems, seeds, steps, {**attrs, "leaves": leaves})
    return with_variables(labels, outputs, arrays)
