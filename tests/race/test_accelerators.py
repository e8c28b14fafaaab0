"""What can be shown of the GPU and TPU paths without one. On a GPU, the whole suite takes them."""

import functools
import logging
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax import lax
from race.helpers import plain_path, planned_for

import jaxrace
from jaxrace import Problem, log_grid, problems, race, sweep
from jaxrace._compiler import cache, kernel, kernel_math, loop
from jaxrace._compiler.graph import from_jaxpr

has_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Mosaic GPU needs JAX 0.11")

RATES = log_grid(1e-4, 1e-3, 3)
BUILT_IN = {
    name: sweep(getattr(jaxrace, name), learning_rate=RATES)
    for name in ("sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "adamw")
}
LANDSCAPES = [
    name for name in problems.__all__ if getattr(problems, name).__module__.endswith("landscapes")
]


def lower(platform, problem, entries, has_kernel=False, **options):
    """The race's plan for a platform, and the text of each of its loops, lowered for that."""
    texts = []

    def lower_it(function, static, arguments, *rest):
        if function is loop.advance:
            traced = jax.jit(functools.partial(function, static)).trace(*arguments)
            texts.append(traced.lower(lowering_platforms=(platform,)).as_text())

    with planned_for("gpu" if platform == "cuda" else platform, has_kernel, path="lanes"):
        plan = jaxrace.plan(problem, entries, **{"steps": 100, **options})
    with (
        mock.patch.object(cache, "compiled", lower_it),
        mock.patch.object(cache, "once", lambda _, make: make()),
    ):
        plan.compile()
    return plan, set(texts)


def assert_kernel_lowers(problem, entries, **options):
    plan, texts = lower("cuda", problem, entries, has_kernel=True, **options)
    assert set(plan.paths.values()) == {"kernel"}, plan
    assert all("mosaic_gpu" in text for text in texts)


@has_mosaic
def test_the_kernel_lowers_for_every_built_in_optimizer():
    assert_kernel_lowers(problems.rosenbrock(noise=0.5), BUILT_IN, seeds=2, target=1.0)


@has_mosaic
@pytest.mark.parametrize("name", LANDSCAPES)
def test_the_kernel_lowers_for_every_landscape(name):
    assert_kernel_lowers(getattr(problems, name)(noise=0.1), jaxrace.adam(0.1), seeds=300)


@has_mosaic
def test_the_kernel_lowers_for_optax_and_schedules_on_a_full_card():
    def scheduled(rate):
        return optax.chain(
            optax.clip_by_global_norm(1), optax.lion(jaxrace.schedules.warmup_cosine(rate, 5, 99))
        )

    rates = log_grid(1e-4, 1, 2**14)
    entries = {
        "adam": sweep(lambda b2: optax.adam(0.1, b2=b2), b2=rates * 0.9),
        "rmsprop": sweep(optax.rmsprop, learning_rate=rates),
        "lion": sweep(scheduled, rate=rates),
    }
    assert_kernel_lowers(problems.rosenbrock(noise=0.5), entries, seeds=16, record=1)


@has_mosaic
def test_every_operation_lowers_on_vectors_and_on_scalars():
    def everything(x, y):
        whole, above = y.astype(np.int32), x > y
        natives = [
            *(
                f(x)
                for f in (
                    lax.abs,
                    lax.cos,
                    lax.exp,
                    lax.exp2,
                    lax.log,
                    jnp.log2,
                    lax.logistic,
                )
            ),
            *(
                f(x)
                for f in (lax.neg, lax.rsqrt, lax.sin, lax.sqrt, lax.square, jax.grad(lax.tanh))
            ),
            *(
                f(a, b)
                for f in (lax.max, lax.min, lax.div, lax.ne)
                for a, b in [(x, y), (whole, whole + 1)]
            ),
            lax.clamp(x, y, x + 1),
            ~above ^ (x <= 1) | (y >= 1) & (x == y),
        ]
        return sum(value.astype(float) for value in natives + [f(x, y) for f in FUNCTIONS.values()])

    problem = Problem.from_function(lambda p: everything(*p), (0.5, 0.3), gradient=jnp.negative)
    assert_kernel_lowers(problem, optax.sgd(lambda count: everything(count / 9, count / 7)))


@has_mosaic
@pytest.mark.parametrize(("rates", "seeds", "stop"), [(3, 2, False), (1, 4, True)])
def test_the_kernel_in_the_gpu_interpreter_gives_the_race(rates, seeds, stop, caplog, cpu):
    from jax.experimental.pallas import mosaic_gpu

    from jaxrace._compiler import mosaic

    weights = np.float32([1, 10])
    problem = Problem.from_function(
        lambda p, step: weights @ p**2 + step / 9, (2.0, -1.0), noise=0.5
    )
    entries = {
        "Adam": sweep(optax.adam, learning_rate=log_grid(0.3, 1, rates)),
        "Nesterov": sweep(jaxrace.nesterov, learning_rate=log_grid(1e6, 0.01, rates)),
    }
    settings = {"steps": 5, "seeds": seeds, "record": [2], "target": 6.0, "stop": stop}
    expected = race(problem, entries, **settings).data
    advance = loop.advance

    def interpreted(*arguments):  # The setting is per thread, so it is made where the tracing is.
        with mosaic_gpu.force_gpu_interpret_mode():
            return advance(*arguments)

    instructions = {"rcp": lax.reciprocal, "sqrt": lax.sqrt, "rsqrt": lax.rsqrt}
    with (
        planned_for("gpu", has_kernel=True),
        mock.patch.object(loop, "advance", interpreted),
        mock.patch.object(mosaic, "by_instruction", lambda name, x: instructions[name](x)),
        caplog.at_level(logging.INFO, "jaxrace"),
    ):
        found = race(problem, entries, **settings).data
    assert found.attrs["path"] == "kernel", caplog.text
    assert (expected["diverged_at"] > 0).any()
    assert np.isfinite(expected["steps_to_target"]).any()
    xr.testing.assert_allclose(found, expected, rtol=1e-3)


def stand_in(fault=None):
    """In place of the kernel's module: XLA's own loop, with one thing wrong."""

    def advance(program, constants, rows, run, seeds, drawn, time):
        if fault == "ignores the noise":
            drawn = jax.tree.map(jnp.zeros_like, drawn)
        if fault == "reuses the first step's noise":
            drawn = jax.tree.map(lambda x: jnp.broadcast_to(x[..., :1], x.shape), drawn)
        plain = program._replace(tile=program.block)
        end, records = loop.in_tiles(plain, constants, rows, run, seeds, drawn, time)
        scores, path, *_ = records
        ((new,), (old,)) = end.state, run.state
        if fault == "leaves the parameters":
            new = [old[0], *new[1:]]
        if fault == "leaves the optimizer's state":
            new = [new[0], *old[1:]]
        if fault == "leaves one coordinate of one moment":
            new[2] = new[2].at[..., 0].set(old[2][..., 0])
        if fault == "overshoots by a hundredth":
            new = [old[0] + 1.01 * (new[0] - old[0]), *new[1:]]
        if fault == "zeroes the path":
            path = jax.tree.map(jnp.zeros_like, path)
        if fault == "repeats a record":
            scores = [jnp.broadcast_to(x[..., :1], x.shape) for x in scores]
        if fault == "ends healthy runs":
            end = end._replace(
                status=end.status._replace(diverged=end.step + 0 * end.status.diverged)
            )
        return end._replace(state=[new]), records._replace(scores=scores, params=path)

    return mock.Mock(advance=advance)


FAULTS = {
    None: None,
    "leaves the parameters": "state",
    "leaves the optimizer's state": "state",
    "ignores the noise": "state",
    "zeroes the path": "paths",
    "reuses the first step's noise": "state",
    "leaves one coordinate of one moment": "state",
    "overshoots by a hundredth": "state",
    "repeats a record": "scores",
    "ends healthy runs": "status",
    "cannot load": "failed with ModuleNotFoundError",
}


@pytest.mark.parametrize(("fault", "noticed"), FAULTS.items())
def test_a_wrong_kernel_is_caught_and_costs_only_speed(fault, noticed):
    # A problem of its own for each, since programs are cached by their mathematics.
    scale = 2.5 + list(FAULTS).index(fault)
    problem = Problem.from_function(lambda p: scale * (p**2).sum(), (-4.0, 3.0), noise=0.1)
    with plain_path():
        expected = race(problem, BUILT_IN["adam"], steps=9).data
    module = None if fault == "cannot load" else stand_in(fault)
    with (
        planned_for("gpu", has_kernel=True),
        mock.patch.dict(sys.modules, {"jaxrace._compiler.mosaic": module}),
    ):
        found = race(problem, BUILT_IN["adam"], steps=9).data
    assert found.attrs["path"] == ("lanes" if fault else "kernel")
    assert noticed in found.attrs["fallbacks"] if fault else "fallbacks" not in found.attrs
    xr.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("name", LANDSCAPES)
def test_a_right_kernel_is_trusted_at_wild_rates(name):
    entry = sweep(optax.sgd, learning_rate=log_grid(1e-8, 1e3, 128), momentum=0.9)
    with (
        planned_for("gpu", has_kernel=True),
        mock.patch.dict(sys.modules, {"jaxrace._compiler.mosaic": stand_in()}),
    ):
        found = race(getattr(problems, name)(noise=0.25), entry, steps=5).data
    assert (found.attrs["path"], found.attrs.get("fallbacks")) == ("kernel", None)


def test_the_kernel_needs_a_recent_card_and_float32():
    def runs_on(capability, x64=False):
        return kernel.runs_on(mock.Mock(x64=x64, device=mock.Mock(compute_capability=capability)))

    assert runs_on("9.0") == runs_on("10.0") == (jax.__version_info__ >= (0, 11))
    assert not any([runs_on("8.6"), runs_on("gfx942"), runs_on(""), runs_on("9.0", x64=True)])


def test_only_the_entry_that_the_kernel_cannot_serve_is_left_to_xla():
    odd = optax.stateless(lambda g, _: -lax.lgamma(g))
    with planned_for("gpu", has_kernel=True):
        plan = jaxrace.plan(problems.bowl(), {"SGD": BUILT_IN["sgd"], "Odd": odd}, steps=9)
    assert plan.paths == {"SGD": "kernel", "Odd": "lanes"}
    assert "lanes, since it uses lgamma, which the kernel lacks" in repr(plan)


@pytest.mark.parametrize(
    "problem", [problems.rosenbrock(noise=0.5), problems.sparse_logistic(examples=512)]
)
def test_the_xla_path_lowers_for_a_tpu(problem):
    plan, (text,) = lower("tpu", problem, BUILT_IN, steps=10_000, seeds=2, record=10)
    assert plan.loops == 1
    assert "xla_cpu" not in text


@pytest.mark.parametrize(
    ("record", "path"),
    [*((x, "lanes") for x in [1, 5, 7, 2002, [17, 4321]]), (7, "vmap"), ([17, 4321], "vmap")],
)
def test_an_accelerators_plan_gives_the_race(record, path, x64):
    problem, entries = problems.bowl(noise=0.5), {name: BUILT_IN[name] for name in ("sgd", "adam")}
    settings = {"steps": 5005, "seeds": 3, "record": record, "target": 5.0}
    with planned_for("tpu", call_seconds=2.5e-3, path=path):
        found = race(problem, entries, **settings)
    xr.testing.assert_allclose(found.data, race(problem, entries, **settings).data, rtol=1e-8)


FUNCTIONS = {
    **{
        name: lambda x, y, name=name: getattr(jnp, name)(x)
        for name in [
            "ceil",
            "cosh",
            "expm1",
            "floor",
            "isfinite",
            "log1p",
            "rint",
            "sign",
            "sinh",
            "tan",
        ]
    },
    "pow": lambda x, y: x**y,
    "whole pow": lambda x, y: jax.lax.pow(x, jnp.clip(y, -9, 9).astype(np.int32)),
    "integer pow": lambda x, y: jax.lax.integer_pow(x, -3) * jax.lax.integer_pow(y, 0),
    "not": lambda x, y: jnp.where(~(x > y), ~y.astype(np.int32), 0),
    "to bool": lambda x, y: x.astype(bool),
    "to int": lambda x, y: x.astype(np.int32),
    "select": lambda x, y: jax.lax.select_n(
        (x > 0).astype(np.int32) + (y > 0).astype(np.int32), x, y, -x
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_rewritten_operation_keeps_its_accuracy_and_its_edges(name, monkeypatch):
    edges = np.float32(
        [0, 1, 2, 3, 0.5, 2.5, 1e-30, 1e-7, 0.999, 30, 88, 89.2, 1e10, 3e38, np.inf, np.nan]
    )
    edges = np.concatenate([edges, -edges])
    rng = np.random.default_rng(0)
    spread = rng.normal(size=(2, 3000)) * 10 ** np.stack(
        [rng.uniform(-8, 8, 3000), rng.uniform(-1, 0.7, 3000)]
    )
    x, y = np.hstack([np.reshape(np.meshgrid(edges, edges), (2, -1)), spread.astype(np.float32)])
    graph, constants = from_jaxpr(jax.make_jaxpr(FUNCTIONS[name])(x[0], y[0]))
    assert all(map(kernel_math.can_apply, graph.ops))
    # XLA's exp2 on a CPU is not exact at whole numbers, as a GPU's is.
    monkeypatch.setattr(lax, "exp2", lambda n: jnp.asarray(np.exp2(np.clip(n, -149, 127))))
    # One operation at a time, since XLA would simplify (1 + x) - 1 where Mosaic GPU does not.
    (found,) = graph(
        kernel_math.apply, constants=constants, operands=[jnp.asarray(x), jnp.asarray(y)]
    )["results"]
    with jax.enable_x64(True), np.errstate(over="ignore"):
        exact = np.asarray(FUNCTIONS[name](jnp.asarray(x, float), jnp.asarray(y, float))).astype(
            found.dtype
        )
    np.testing.assert_allclose(found, exact, rtol=2e-6, atol=3e-38)
