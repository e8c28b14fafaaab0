"""The workloads. Each runs as a race and as the baseline, and can check that the two agree."""

import functools
from dataclasses import dataclass, field

import baseline
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrace
from jaxrace import _random

NOISE = 0.5
POINTS = np.linspace(0, 10, 60, dtype=np.float32)


def optimizers(library):
    return {
        "SGD": library.sgd,
        "Momentum": functools.partial(library.sgd, momentum=0.9),
        "AdaGrad": library.adagrad,
        "RMSProp": library.rmsprop,
        "Adam": library.adam,
    }


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


def sliced_rosenbrock(p):
    return jnp.sum((1 - p[:-1]) ** 2 + 100 * (p[1:] - p[:-1] ** 2) ** 2)


def dixon_price(p):
    weights = jnp.arange(2, len(p) + 1)
    return (p[0] - 1) ** 2 + jnp.sum(weights * (2 * p[1:] ** 2 - p[:-1]) ** 2)


def springs(p):
    return jnp.sum((p[2:] - 2 * p[1:-1] + p[:-2]) ** 2) + jnp.sum((p**2 - 1) ** 2) / 4


@dataclass(kw_only=True)
class Workload:
    rates: int
    seeds: int
    steps: int
    records: int
    library: object = optax  # whose optimizers the race gets; the baseline always has optax's
    only: str | None = None  # one entry, instead of all five
    unroll: int = 1
    # No run diverges at these rates, so the race gains nothing by skipping diverged tiles.
    rate_range: tuple = (1e-5, 1e-3)
    programs: list = field(default_factory=list)

    def factories(self, library):
        return {name: x for name, x in optimizers(library).items() if self.only in (None, name)}

    def entries(self):
        rates = jaxrace.log_grid(*self.rate_range, self.rates)
        return {
            name: jaxrace.sweep(factory, learning_rate=rates)
            for name, factory in self.factories(self.library).items()
        }

    def race(self, **options):
        settings = {"steps": self.steps, "seeds": self.seeds, "record": self.records, **options}
        return jaxrace.race(self.problem(), self.entries(), keep="none", progress=False, **settings)

    def baseline(self, inputs=None):
        self.programs = self.programs or [
            baseline.compile_loop(factory, self.gradient, self.score, self.records, self.unroll)
            for factory in self.factories(optax).values()
        ]
        rates = np.geomspace(*self.rate_range, self.rates, dtype=np.float32)
        return baseline.dispatch(self.programs, rates, *(inputs or self.inputs()))

    def check(self, result):
        """Give the baseline the race's own random numbers, and compare what comes out."""
        expected = np.stack([scores[..., 0] for scores, _ in self.baseline(self.race_inputs())])
        expected = expected.swapaxes(1, 2).reshape(result.data["loss"].shape)
        # Noise and long runs amplify rounding in some runs, so all need not agree.
        close = np.isclose(result.data["loss"].values, expected, rtol=2e-2, atol=1e-4)
        if close.mean() < 0.9 or (result.data["diverged_at"] >= 0).any():
            raise AssertionError(
                f"Only {close.mean():.1%} of the race's losses match the baseline."
            )

    def race_draws(self, needs):
        over_steps = jax.vmap(functools.partial(_random.draw, needs), (None, 0))
        keys = _random.seed_keys(range(self.seeds))
        return jax.jit(jax.vmap(over_steps, (0, None)))(keys, np.arange(self.steps, dtype=np.int32))


@dataclass(kw_only=True)
class Landscape(Workload):
    function: object = rosenbrock
    start: tuple = (-1.5, 2.0)

    def problem(self):
        function = self.function
        return jaxrace.Problem.from_function(lambda p: function(p), self.start, noise=NOISE)

    def gradient(self, params, noise, data):
        loss, grads = jax.value_and_grad(self.function)(params)
        return loss, grads + NOISE * noise

    def score(self, params, data):
        return self.function(params)[None]

    def inputs(self):
        return self.starts(), baseline.draw_noise(self.seeds, self.steps, len(self.start))

    def race_inputs(self):
        return self.starts(), self.race_draws(_random.Needs(noise=len(self.start))).noise

    def starts(self):
        return np.tile(np.float32(self.start), (self.seeds, 1))


def likelihood(p):
    """Of a Gaussian process on 60 points."""
    x = POINTS
    kernel = jnp.exp(p[0] - (x[:, None] - x) ** 2 / jnp.exp(2 * p[1]) / 2)
    root = jnp.linalg.cholesky(kernel + (0.01 + jnp.exp(p[2])) * jnp.eye(60))
    fit = jnp.sin(x) @ jax.scipy.linalg.cho_solve((root, True), jnp.sin(x))
    return fit / 2 + jnp.log(jnp.diag(root)).sum()


@dataclass(kw_only=True)
class Exact(Workload):
    """No noise. The baseline records each step's own loss."""

    function: object
    size: int
    point: tuple = ()  # the one start of all runs, if any

    @property
    def start(self):
        point, size = self.point, self.size
        return lambda key: np.float32(point) if point else jax.random.normal(key, (size,))

    def problem(self):
        return jaxrace.Problem.from_function(self.function, self.point or self.start)

    def baseline(self, inputs=None):
        self.programs = self.programs or [
            baseline.compile_exact_loop(factory, self.function, self.start, self.steps)
            for factory in self.factories(optax).values()
        ]
        rates = np.geomspace(*self.rate_range, self.rates, dtype=np.float32)
        return jax.device_get([each(rates, np.arange(self.seeds)) for each in self.programs])

    def race_inputs(self):
        return None


@dataclass(kw_only=True)
class Keyed(Landscape):
    """Random weights. The baseline draws them ahead, and is scored on 256 draws as a race is."""

    @staticmethod
    def weighted(p, normals):
        weights = 1 + 0.05 * normals
        return weights[0] * (1 - p[0]) ** 2 + weights[1] * 100 * (p[1] - p[0] ** 2) ** 2

    def problem(self):
        def f(p, key):
            return self.weighted(p, jax.random.normal(key, (2,)))

        return jaxrace.Problem.from_function(f, self.start)

    def gradient(self, params, normals, data):
        return jax.value_and_grad(self.weighted)(params, normals)

    def score(self, params, data):
        normals = jax.random.normal(jax.random.key(0), (256, 2))
        return jax.vmap(self.weighted, (None, 0))(params, normals).mean()[None]

    def race_inputs(self):
        keys = _random.as_jax_key(self.race_draws(_random.Needs(key=True)).key)
        return self.starts(), jax.vmap(jax.vmap(lambda key: jax.random.normal(key, (2,))))(keys)


@dataclass(kw_only=True)
class Moving(Landscape):
    """A valley that drifts, and is back where it began at every record point."""

    def f(self, p, step):
        return rosenbrock(p - 0.1 * jnp.sin(2 * np.pi * self.records / self.steps * step))

    def problem(self):
        return jaxrace.Problem.from_function(self.f, self.start, noise=NOISE)

    def gradient(self, params, drawn, data):
        loss, grads = jax.value_and_grad(self.f)(params, drawn[2])
        return loss, grads + NOISE * drawn[:2]

    def inputs(self):
        return self.with_steps(*super().inputs())

    def race_inputs(self):
        return self.with_steps(*super().race_inputs())

    def with_steps(self, starts, noise):
        steps = jnp.broadcast_to(jnp.arange(self.steps)[:, None], (self.seeds, self.steps, 1))
        return starts, jnp.concatenate([noise, steps], axis=-1)


@dataclass(kw_only=True)
class Network(Workload):
    factory: object = jaxrace.problems.digits_mlp
    rate_range: tuple = (1e-4, 1e-2)

    def __post_init__(self):
        self.model = self.factory()  # Loading the data is no part of either side's time.
        self.draw_starts = jax.jit(jax.vmap(lambda key: self.model.initial(key)[0]))

    def problem(self):
        return self.model

    def gradient(self, params, rows, data):
        batch = jax.tree.map(lambda x: x[rows], data[0])
        return jax.value_and_grad(lambda p: self.model.objective(p, None, batch, None)[0])(params)

    def score(self, params, data):
        scores = []
        for batch in data[1]:
            scores.append(self.model.objective(params, None, batch, None)[0])
            scores += [metric.function(params, None, batch) for metric in self.model.metrics]
        return jnp.stack(scores)

    def inputs(self):
        rows = baseline.draw_batches(self.seeds, self.steps, self.model.batch_size, self.examples)
        return self.draw_starts(baseline.seed_keys(self.seeds)), rows, self.data

    def race_inputs(self):
        keys = jax.vmap(jax.random.fold_in, (0, None))(baseline.seed_keys(self.seeds), 0)
        needs = _random.Needs(examples=self.examples, batch_size=self.model.batch_size)
        return self.draw_starts(keys), self.race_draws(needs).batch, self.data

    @property
    def data(self):
        return self.model.data, list(self.model.scored.values())

    @property
    def examples(self):
        return len(jax.tree.leaves(self.model.data)[0])


@dataclass(kw_only=True)
class Searches:
    """L-BFGS from many starts, beside optax's own loop, which reuses its search's gradient."""

    starts: int
    steps: int
    unroll: int = 1

    def __post_init__(self):
        self.points = np.random.default_rng(0).uniform(-2, 2, (self.starts, 5)).astype(np.float32)
        self.program = jax.jit(jax.vmap(self.one_run))

    def one_run(self, params):
        solver = optax.lbfgs()

        def step(carry, _):
            params, state = carry
            value, grad = optax.value_and_grad_from_state(sliced_rosenbrock)(params, state=state)
            extras = {"value": value, "grad": grad, "value_fn": sliced_rosenbrock}
            updates, state = solver.update(grad, state, params, **extras)
            return (optax.apply_updates(params, updates), state), value

        (params, _), values = jax.lax.scan(step, (params, solver.init(params)), length=self.steps)
        return jnp.append(values, sliced_rosenbrock(params))

    def baseline(self):
        return np.asarray(self.program(self.points))

    def race(self):
        def problem(start):
            return jaxrace.Problem.from_function(sliced_rosenbrock, start)

        starts = jaxrace.sweep(problem, start=jaxrace.axis(self.points))
        settings = {"steps": self.steps, "record": "all", "keep": "none", "progress": False}
        return jaxrace.race(starts, optax.lbfgs(), **settings)

    def check(self, result):
        """Rounding parts the runs later on, so compare their first steps and their ends."""
        ours, theirs = result.data["loss"].values[:, 0, 0], self.baseline()
        assert np.isclose(ours[:, :5], theirs[:, :5], rtol=2e-2).mean() > 0.99
        assert abs(np.mean(ours[:, -1] < 1e-3) - np.mean(theirs[:, -1] < 1e-3)) < 0.03


def sliced(function, size, steps=10_000):
    start = tuple(np.resize([-0.7, 0.8, 0.3], size))
    return functools.partial(
        Landscape, function=function, start=start, rates=1500, seeds=8, steps=steps, records=10
    )
