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
from race.helpers import programs, tiled

import jaxrace
from jaxrace import Problem, log_grid, problems, race, sweep
from jaxrace._compiler import kernel, kernel_math, loop
from jaxrace._compiler.graph import from_jaxpr
from jaxrace._runtime import machine

has_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Mosaic GPU needs JAX 0.11")

RATES = log_grid(1e-4, 1e-3, 3)
BUILT_IN = {
    name: sweep(getattr(jaxrace, name), learning_rate=RATES)
    for name in ("sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "adamw")
}
LANDSCAPES = [
    name for name in problems.__all__ if getattr(problems, name).__module__.endswith("landscapes")
]


def planned_for(platform, fuses=False, **choices):
    return tiled(path="lanes", platform=platform, has_kernel=fuses, **choices)


class PlannedError(Exception):
    pass


def lower(platform, problem, entries, fuses=False, **options):
    """Each program of the race as it would be planned, lowered for a platform; and its text."""

    def stop(execution):
        raise PlannedError(execution)

    with planned_for(platform, fuses, planned=stop), pytest.raises(PlannedError) as planned:
        race(problem, entries, **{"steps": 100, **options})
    for each in programs(*planned.value.args):
        advance = jax.jit(functools.partial(loop.advance, each.bundle.program))
        lowered = advance.trace(*each.advance_likes()).lower(lowering_platforms=(platform,))
        yield each.bundle.program, lowered.as_text()


def assert_kernel_lowers(problem, entries, **options):
    ((program, text),) = lower("cuda", problem, entries, fuses=True, **options)
    assert program.path == "kernel"
    assert "mosaic_gpu" in text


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
@pytest.mark.parametrize(("rates", "seeds"), [(3, 2), (1, 4)])
def test_the_kernel_in_the_gpu_interpreter_gives_the_race(rates, seeds, caplog):
    from jax.experimental.pallas import mosaic_gpu

    weights = np.float32([1, 10])
    problem = Problem.from_function(lambda p: weights @ p**2, (2.0, -1.0), noise=0.5)
    entries = {
        "Adam": sweep(optax.adam, learning_rate=log_grid(0.3, 1, rates)),
        "Nesterov": sweep(jaxrace.nesterov, learning_rate=log_grid(1e6, 0.01, rates)),
    }
    settings = {"steps": 5, "seeds": seeds, "record": [2], "target": 6.0}
    expected = race(problem, entries, **settings).data
    advance = loop.advance

    def interpreted(*arguments):  # The setting is per thread, so it is made where the tracing is.
        with mosaic_gpu.force_gpu_interpret_mode():
            return advance(*arguments)

    with (
        planned_for("gpu", fuses=True),
        mock.patch.object(
            machine, "cores", return_value=1
        ),  # The interpreter runs one kernel at a time.
        mock.patch.object(loop, "advance", interpreted),
        caplog.at_level(logging.INFO, "jaxrace"),
    ):
        found = race(problem, entries, **settings).data
    assert found.attrs["path"] == "kernel", caplog.text
    assert (expected["diverged_at"] > 0).any()
    assert np.isfinite(expected["steps_to_target"]).any()
    xr.testing.assert_allclose(found, expected, rtol=1e-3)


def wrong_kernel(program, constants, rows, run, *rest):
    run = run._replace(state=jax.tree.map(lambda x: x + 1, run.state))
    return loop.in_tiles(program._replace(stride=None), constants, rows, run, *rest)


@pytest.mark.parametrize(("steps", "module"), [(6, None), (9, mock.Mock(advance=wrong_kernel))])
def test_a_kernel_that_cannot_load_or_is_wrong_costs_only_speed(executions, steps, module):
    problem = problems.bowl(noise=0.1)
    expected = race(problem, BUILT_IN["adam"], steps=steps).data
    with (
        planned_for("gpu", fuses=True),
        mock.patch.dict(sys.modules, {"jaxrace._compiler.mosaic": module}),
    ):
        result = race(problem, BUILT_IN["adam"], steps=steps)
    assert executions[-1].jobs[0].blocks[0][0].program.path == "kernel"
    assert result.data.attrs["path"] == "lanes"
    xr.testing.assert_allclose(result.data, expected, rtol=1e-4)


def test_the_kernel_needs_a_recent_card_and_float32():
    def runs_on(capability, x64=False):
        return kernel.runs_on(mock.Mock(x64=x64, device=mock.Mock(compute_capability=capability)))

    assert runs_on("9.0") == runs_on("10.0") == (jax.__version_info__ >= (0, 11))
    assert not any([runs_on("8.6"), runs_on("gfx942"), runs_on(""), runs_on("9.0", x64=True)])


def test_a_step_that_the_kernel_lacks_is_left_to_xla():
    problem = Problem.from_function(lambda p: jax.lax.lgamma(p).sum(), (2.0,))
    assert [program.path for program, _ in lower("cuda", problem, BUILT_IN["sgd"], fuses=True)] == [
        "lanes"
    ]


@pytest.mark.parametrize(
    "problem", [problems.rosenbrock(noise=0.5), problems.sparse_logistic(examples=512)]
)
def test_the_xla_path_lowers_for_a_tpu(problem):
    ((program, text),) = lower("tpu", problem, BUILT_IN, steps=10_000, seeds=2, record=10)
    assert program.unroll == (16 if program.in_lanes else 1)
    assert "xla_cpu" not in text


@pytest.mark.parametrize("record", [5, [17, 4321]])
def test_an_accelerators_plan_gives_the_race_on_a_cpu(executions, record, x64):
    problem, entries = problems.bowl(noise=0.5), {name: BUILT_IN[name] for name in ("sgd", "adam")}
    settings = {"steps": 5005, "seeds": 3, "record": record, "target": 5.0}
    with planned_for("tpu", call_seconds=2.5e-3):
        found = race(problem, entries, **settings)
    job = executions[-1].jobs[0]
    assert (job.blocks[0][0].program.unroll, job.timeline.stride) == (
        16,
        1001 if record == 5 else None,
    )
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
