"""A card rounds matrix products by default. Which path a run takes must not decide that."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from race.helpers import planned_for

import jaxrace
from jaxrace import Problem, presets, race

MATRIX = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
LEAST_SQUARES = Problem.from_function(lambda p: jnp.sum((MATRIX @ (p - 1)) ** 2), np.zeros(3))
OWN_STEP = Problem.from_step(
    lambda *_: jnp.ones(3), lambda _, p, key: p - MATRIX.T @ (MATRIX @ p) / 99, lambda p, _: p @ p
)
ON_DATA = Problem.from_data(lambda p, x: jnp.mean((x @ p - 1) ** 2), np.zeros(3), MATRIX)
ENTRIES = {"Adam": optax.adam(0.1), "L-BFGS": optax.lbfgs()}


@pytest.mark.parametrize(
    ("problem", "setting", "recorded", "adams_path"),
    [
        (LEAST_SQUARES, None, "highest", "lanes"),
        (LEAST_SQUARES, "bfloat16", "bfloat16", "vmap"),
        (ON_DATA, None, "default", "vmap"),
        (ON_DATA, "highest", "highest", "lanes"),
    ],
)
def test_all_entries_multiply_alike_and_the_result_says_how(problem, setting, recorded, adams_path):
    with jax.default_matmul_precision(setting), planned_for("gpu"):
        assert jaxrace.plan(problem, ENTRIES, steps=2).paths["Adam"] == adams_path
        assert race(problem, ENTRIES["Adam"], steps=2).data.attrs["matmul_precision"] == recorded


@pytest.mark.parametrize("problem", [LEAST_SQUARES, OWN_STEP])
def test_every_product_of_a_function_and_its_optimizer_is_in_full(problem):
    optimizer = optax.chain(optax.stateless(lambda g, _: jnp.outer(g, g) @ g), optax.lbfgs())
    with jax.default_matmul_precision(None):
        alone = jax.jit(lambda key: jaxrace.run(problem, optimizer, key, steps=2))
        text = alone.lower(jax.random.key(0)).as_text()
    products = re.findall(r"dot_general.*", text)
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)


def test_a_solver_converges_by_default():
    matrix = np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32)
    problem = Problem.from_function(
        lambda p: jnp.mean((matrix @ p - matrix[:, 0]) ** 2),
        lambda key: jax.random.normal(key, (64,)),
    )
    with jax.default_matmul_precision(None):
        result = race(problem, optax.lbfgs(), steps=60, seeds=32, record=1)
    assert result.data["loss"][..., -1].max() < 1e-10


def test_float64_presets_leave_a_tpu_for_the_cpu():
    def local_devices(backend=None):
        return jax.devices(backend) if backend else [mock.Mock(platform="tpu")]

    with mock.patch.object(jax, "local_devices", local_devices):
        attrs = presets.classic_race(3).data.attrs
    assert (attrs["device"], attrs["dtype"]) == ("cpu", "float64")
