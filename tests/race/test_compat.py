"""JAX's settings, and the flags and experimental calls that speed rests on."""

import gc
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from race.helpers import losses, rosenbrock, tiled

import jaxrace
from jaxrace import Problem, log_grid, problems, race, sweep
from jaxrace._compiler import compat

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these tune the CPU")
RATES = sweep(optax.adam, learning_rate=log_grid(0.01, 0.1, 40))


@pytest.mark.parametrize("style", compat.OPTIONS)
def test_xla_accepts_every_option(style):
    compat.compile_as(jax.jit(jnp.sin).lower(1.0), style)
    assert compat.rejected_options(style) == []


@on_cpu
def test_the_fast_path_runs_as_one_function_with_all_its_tuning():
    with tiled():
        plan = jaxrace.plan(problems.rosenbrock(noise=0.5), RATES, steps=50, seeds=2)
    assert "xla_cpu_small_call" in plan.compile()[0].as_text()
    assert plan.paths == {"adam": "lanes"}
    assert "Slower than planned" not in repr(plan)


@on_cpu
def test_a_rejected_option_costs_only_itself_and_is_on_record(monkeypatch):
    monkeypatch.setitem(compat.OPTIONS["one core"], "xla_no_such_option", 1)
    monkeypatch.setattr(compat, "_rejected", set())
    given, compile_it = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self, x=None: given.append(x) or compile_it(self, x)
    )
    result = race(Problem.from_function(lambda p: 1.25 * rosenbrock(p), (0, 0)), RATES, steps=2)
    assert result.data.attrs["fallbacks"] == '["XLA rejected the option xla_no_such_option"]'
    assert given[-1].keys() == compat.OPTIONS["one core"].keys() - {"xla_no_such_option"}


@on_cpu
def test_a_failure_of_the_loop_as_one_function_is_on_record(monkeypatch):
    monkeypatch.setattr(compat, "as_one_function", lambda *_: 1 / 0)
    problem = Problem.from_function(lambda p: 1.5 * rosenbrock(p), (0, 0))
    with tiled():
        result, plan = race(problem, RATES, steps=2), jaxrace.plan(problem, RATES, steps=2)
    plan.compile()
    assert "Slower than planned: The loop as one function failed" in repr(plan)
    assert "loop as one function failed" in result.data.attrs["fallbacks"]
    assert result.data.attrs["path"] == "lanes"
    assert np.isfinite(losses(result)).all()


@on_cpu
def test_a_sum_over_a_long_product_is_right_in_every_call():
    """With XLA's default options, JAX 0.12.2 gets most of these wrong."""
    random = np.random.default_rng(0)
    x, a, b = (random.normal(size=size) / 2 for size in [(20_011, 16), (16, 16), (16, 50)])
    expected = np.mean(np.tanh(x @ a) @ b + 1)

    def mean(p, x=x):
        return jnp.mean(jnp.tanh(x @ p[0]) @ p[1] + 1)

    start, still = (jnp.array(a), jnp.array(b)), optax.sgd(1e-9)
    problem = Problem.from_function(lambda p: jnp.sum(p[0] ** 2), start, metrics={"mean": mean})
    on_data = Problem.from_data(mean, start, np.tile(x, (3, 1)), batch_size=len(x))
    curve = jax.jit(lambda key: jaxrace.run(problem, still, key, steps=20).metrics["mean"])
    keys, loss = jax.random.split(jax.random.key(0), 2), jax.jit(on_data.loss)
    for _ in range(3):
        found = [
            race(problem, still, steps=2).data["mean"].values,
            curve.__wrapped__(keys[0]),
            curve(keys[0]),
            jax.vmap(curve)(keys),
            on_data.loss(start),
            *(loss(start) for _ in range(5)),
        ]
        np.testing.assert_allclose(np.concatenate(found, axis=None), expected, rtol=1e-4)


def test_barriers_keep_no_transformation_from_run_and_no_rule_from_a_loss():
    @jax.custom_jvp
    def square(p):
        return p @ p

    square.defjvps(lambda tangent, _, p: 2 * p @ tangent)
    bowl, key = Problem.from_function(square, (1.0, 0.0)), jax.random.key(0)

    def final_loss(rate):  # (1 - 2 rate) ** 4
        return jaxrace.run(bowl, jaxrace.sgd(rate), key, steps=2).loss[-1]

    assert jax.hessian(final_loss)(0.25) == 12
    assert jax.vmap(jax.grad(final_loss))(jnp.array([0.25])) == -1
    assert jax.jit(jax.vjp(final_loss, 0.25)[1])(1.0) == (-1,)
    square.defjvps(lambda tangent, _, p: 7 * p @ tangent)
    on_data = Problem.from_data(lambda p, _: square(p), jnp.ones(2), np.ones(4), batch_size=2)
    np.testing.assert_array_equal(jax.grad(on_data.loss)(jnp.ones(2)), 7)


def test_a_new_context_makes_jax_trace_again():
    traces = []
    jitted = jax.jit(lambda x: traces.append(1) or x)
    for key in ("first", "second", "first"):
        with compat.trace_context(key):
            jitted(1.0)
    assert len(traces) == 2


SETTINGS = """
import jax, numpy as np, optax, jaxrace
from jaxrace import problems, race, sweep

def study():
    entries = {"Adam": sweep(optax.adam, learning_rate=[0.01, 0.1]), "L-BFGS": optax.lbfgs()}
    valley = race(problems.rosenbrock(noise=0.5), entries, steps=3, seeds=2, keep="none")
    fit = race(problems.logistic_regression("iris"), entries["Adam"], steps=3, target=0.1)
    ends = [valley.final_params("Adam"), fit.final_params()["w"], valley._landscape(0).loss]
    return [valley.data.loss.values, fit.data.val_loss.values, *jax.device_get(ends)]

for name, value in {
    "numpy_rank_promotion": "raise", "numpy_dtype_promotion": "strict", "legacy_prng_key": "error",
    "check_tracer_leaks": True, "debug_key_reuse": True, "default_prng_impl": "rbg",
    "transfer_guard": "disallow",
}.items():
    jax.config.update(f"jax_{name}", value)
found = [study()]
for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))):
        found.append(study())
for other in found[1:]:
    jax.tree.map(np.testing.assert_array_equal, found[0], other)
assert np.isfinite(found[0][0]).all()
"""


def test_a_race_runs_under_jaxs_global_settings_and_a_mesh():
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-W", "error", "-c", SETTINGS], check=True, env=env)


@pytest.mark.parametrize("debugger", [jax.disable_jit, jax.debug_nans, jax.debug_infs])
def test_debuggers_are_pointed_to_run(debugger):
    entry, valley = sweep(optax.sgd, learning_rate=[1e-4, 1.0]), problems.rosenbrock()
    with debugger(True):
        with pytest.warns(UserWarning, match=r"call jaxrace\.run"):
            data = race(valley, entry, steps=9).data
        healthy = jaxrace.run(valley, optax.sgd(1e-4), jax.random.key(0), steps=9)
    assert (data["diverged_at"] >= 0).values.ravel().tolist() == [False, True]
    np.testing.assert_allclose(healthy.loss, data["loss"][0, 0], rtol=1e-4)


def test_run_stops_at_the_first_nan_under_debug_nans():
    problem = Problem.from_function(lambda p: jnp.sqrt(p), 1.0)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jaxrace.run(problem, optax.sgd(9.0), jax.random.key(0), steps=3)


def test_a_result_holds_no_arrays_of_its_own_on_the_device():
    table = np.ones((123, 457), np.float32)
    problem = Problem.from_function(lambda p: jnp.sum((table @ p) ** 2), np.ones(457))
    result = race(problem, optax.sgd(1e-9), steps=2)
    result.final_params()
    gc.collect()
    assert not [x for x in jax.live_arrays() if x.shape == table.shape]
