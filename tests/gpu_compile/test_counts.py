"""What real races compile to, for cards that need not be here. These are counts, and not times."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gpu_compile import cards

import jaxrace
from jaxrace import Problem, log_grid, problems, sweep

FACTORIES = {
    "SGD": optax.sgd,
    "Momentum": lambda learning_rate: optax.sgd(learning_rate, momentum=0.9),
    "AdaGrad": optax.adagrad,
    "RMSProp": optax.rmsprop,
    "Adam": optax.adam,
}
on_both = pytest.mark.parametrize("card", ["H100", "A100"])


def five(rates):
    grid = log_grid(1e-5, 1e-3, rates)
    return {name: sweep(factory, learning_rate=grid) for name, factory in FACTORIES.items()}


def compiled(card, problem, entries, **options):
    """The plan and its loops, none of which may need more memory than the plan says."""
    plan = jaxrace.plan(problem, entries, devices=cards.devices(card), **options)
    loops = plan.compile()
    assert "Slower than planned" not in repr(plan)
    for each in (loop.memory_analysis() for loop in loops):
        held = each.argument_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes
        assert each.temp_size_in_bytes + held <= plan.memory
    return plan, loops


def step_of(loop):
    return max((x for x in cards.loops(loop) if x.is_innermost), key=lambda x: x.launches)


def assert_known_lengths(loop):
    assert all(each.trips for each in cards.loops(loop))
    assert step_of(loop).waits == 0


@on_both
@pytest.mark.parametrize(("rates", "seeds"), [(10, 10), (16, 4)])
def test_a_small_network_is_one_loop_of_few_launches(card, rates, seeds):
    options = {"steps": 2000, "seeds": seeds, "record": 10}
    plan, (loop,) = compiled(card, problems.digits_mlp(), five(rates), **options)
    assert plan.loops == 1
    assert 15 <= step_of(loop).launches <= 45
    assert_known_lengths(loop)
    analysis = loop.memory_analysis()
    assert analysis.alias_size_in_bytes >= 5 * rates * seeds * 4810 * 4  # The weights are donated.
    assert plan.memory <= 5 * (analysis.temp_size_in_bytes + analysis.argument_size_in_bytes)


def convolution():
    def loss(params, batch):
        features = jax.lax.conv(batch["x"], params["kernel"], (1, 1), "SAME")
        logits = jax.nn.relu(features).mean((2, 3)) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    def init(key):
        return {"kernel": jax.random.normal(key, (16, 3, 3, 3)) / 5, "head": jnp.zeros((16, 10))}

    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(999, 3, 6, 6)), "y": rng.integers(10, size=999)}
    return Problem.from_data(loss, init, data, batch_size=32)


def own_step():
    def step(entry, weights, key):
        x = jax.random.normal(key, (32, 100))
        loss = lambda w: jnp.mean((jnp.tanh(x @ w) - 0.5) ** 2)  # noqa: E731
        updates, _ = entry.update(jax.grad(loss)(weights), entry.init(weights))
        return weights + updates

    return Problem.from_step(lambda *_: jnp.zeros((100, 100)), step, lambda w, _: jnp.sum(w**2))


@on_both
@pytest.mark.parametrize(
    "make", [problems.digits_cnn, problems.tiny_transformer, own_step, convolution]
)
def test_models_are_one_loop_of_known_length(card, make):
    entries = {name: five(5)[name] for name in ("SGD", "Adam")}
    plan, (loop,) = compiled(card, make(), entries, steps=250, seeds=3)
    assert plan.loops == 1
    assert_known_lengths(loop)


def test_a_watched_language_model_that_stops_has_known_lengths():
    model = problems.language_model(context=8, width=16, depth=1, held_out=99)
    options = {"target": 2.0, "stop": True, "watch": lambda s: {"size": optax.tree.norm(s.grads)}}
    _, (loop,) = compiled("H100", model, five(5)["Adam"], steps=250, seeds=3, **options)
    assert_known_lengths(loop)


def test_the_kernel_takes_a_function_of_the_step_that_stops_on_its_gradient():
    problem = Problem.from_function(lambda p, step: jnp.sum((p - step / 99) ** 2), (1, 2))
    options = {"steps": 100_000, "target": ("grad_norm", 1e-3), "stop": True}
    plan, _ = compiled("H100", problem, five(500)["Adam"], **options)
    assert plan.paths == {"adam": "kernel"}


@pytest.mark.parametrize(
    "options",
    [{"steps": 2000, "record": 1}, {"steps": 250, "record": 100}, {"steps": 2003, "record": [7]}],
)
@pytest.mark.parametrize("problem", [problems.rosenbrock(), problems.logistic_regression("iris")])
def test_any_record_has_known_lengths(problem, options):
    _, (loop,) = compiled("A100", problem, five(10)["Adam"], seeds=10, **options)
    assert_known_lengths(loop)


@on_both
def test_a_line_search_has_a_loop_of_its_own_and_full_precision(card):
    matrix = np.random.default_rng(0).normal(size=(200, 50)).astype(np.float32)
    problem = Problem.from_function(
        lambda p: jnp.mean((matrix @ p - 1) ** 2), lambda key: jax.random.normal(key, (50,))
    )
    plan, (loop,) = compiled(card, problem, optax.lbfgs(), steps=40, seeds=3000)
    assert plan.loops == 1
    products = [x for x in loop.as_text().splitlines() if " dot(" in x or "__cublas" in x]
    assert products
    assert all("highest" in line.lower() for line in products)


@on_both
@pytest.mark.parametrize(("rates", "seeds", "loops"), [(50, 6, 1), (512, 8, 1), (30_000, 35, 5)])
def test_functions_share_a_loop_until_the_card_is_full(card, rates, seeds, loops):
    options = {"steps": 10_000, "seeds": seeds, "record": 10}
    plan, _ = compiled(card, problems.rosenbrock(noise=0.5), five(rates), **options)
    assert plan.loops == loops
    assert set(plan.paths.values()) == {"kernel" if card == "H100" else "lanes"}


def test_one_seed_uses_eight_cards():
    entry, devices = five(512)["Adam"], cards.devices("H100", 8)
    plan = jaxrace.plan(problems.digits_mlp(), entry, steps=2000, devices=devices)
    assert (plan.devices_used, plan.loops) == (8, 1)


def test_a_race_refuses_cards_that_are_not_here():
    with pytest.raises(ValueError, match=r"only be compiled for.*jaxrace\.plan"):
        jaxrace.race(problems.bowl(), optax.sgd(0.1), steps=1, devices=cards.devices("H100"))


@pytest.fixture
def kernel_of(tmp_path, monkeypatch):
    """The machine code of one entry's kernel, on a full card."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def dumped(factory, dimensions):
        def rosenbrock(p):
            return jnp.sum((1 - p[:-1]) ** 2 + 100 * (p[1:] - p[:-1] ** 2) ** 2)

        problem = Problem.from_function(rosenbrock, np.zeros(dimensions), noise=0.25)
        entry = sweep(factory, learning_rate=log_grid(1e-5, 1e-3, 32_768))
        compiled("H100", problem, entry, steps=20_000, seeds=32, record=10)
        (ptx,) = tmp_path.glob("*.ptx")
        return cards.kernel(ptx)

    return dumped


@pytest.mark.parametrize(
    ("factory", "most"),
    [*zip(FACTORIES.values(), (20, 22, 36, 36, 50), strict=True), (jaxrace.adam, 50)],
    ids=[*FACTORIES, "our Adam"],
)
def test_instructions_a_run_step(kernel_of, factory, most):
    kernel = kernel_of(factory, 2)
    assert 10 <= len(kernel.instructions) / 4 <= most  # Each thread has four runs.
    assert kernel.spilled_bytes == 0
    assert kernel.registers <= 128


@pytest.mark.parametrize("dimensions", [4, 9, 20])
def test_no_registers_spill(kernel_of, dimensions):
    assert kernel_of(optax.adam, dimensions).spilled_bytes == 0
