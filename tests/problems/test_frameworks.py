"""Models of Flax and Equinox, by the recipes in docs/frameworks.md."""

import re
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrace
from jaxrace import Problem

X = np.random.default_rng(0).normal(3, 1, (64, 2)).astype(np.float32)
Y = X[:, 0] - X[:, 1]


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def train(problem):
    """The final parameters, and the loss that was recorded for them."""
    result = jaxrace.race(problem, optax.adam(0.03), steps=60, record=1)
    first, last = result.data["loss"].values.ravel()
    assert last < first / 4
    return result.final_params(), pytest.approx(last, rel=1e-4)


def error(predictions, y=Y):
    return ((predictions[:, 0] - y) ** 2).mean()


def test_flax_nnx_with_dropout_and_batch_norm(nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(2, momentum=0.9, rngs=rngs)
            self.dropout = nnx.Dropout(0.05)
            self.output = nnx.Linear(2, 1, rngs=rngs)

        def __call__(self, x, key=None):
            return self.output(self.dropout(self.norm(x), rngs=key))

    graph = nnx.graphdef(nnx.eval_shape(lambda: Net(nnx.Rngs(0))))

    def init(key):
        return nnx.state(Net(nnx.Rngs(key)), nnx.Param, nnx.BatchStat)

    def loss(params, stats, batch, key):
        model = nnx.merge(graph, params, stats, copy=True)
        model.eval() if key is None else model.train()
        return error(model(batch[0], key), batch[1]), nnx.state(model, nnx.BatchStat)

    (params, stats), recorded = train(Problem.from_model(loss, init, (X, Y), batch_size=32))
    model = nnx.merge(graph, params, stats)
    model.eval()
    assert isinstance(model, Net)
    assert error(np.array(nnx.jit(Net.__call__)(model, X))) == recorded
    np.testing.assert_allclose(model.norm.mean[...], X.mean(axis=0), atol=0.1)


def test_a_flax_nnx_model_without_state_serves_as_it_is(nnx):
    model = nnx.Linear(2, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    trained, recorded = train(Problem.from_data(lambda m, b: error(m(b[0]), b[1]), model, (X, Y)))
    assert isinstance(trained, nnx.Linear)
    assert error(np.array(trained(X))) == recorded
    assert not np.any(model.kernel[...])


def recipe(marker):
    """The names that the page's first block and the block with `marker` define, without a race."""
    page = (Path(__file__).parents[2] / "docs/frameworks.md").read_text(encoding="utf-8")
    first, *blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (block,) = [block for block in blocks if marker in block]
    names = {"__name__": __name__, "eqx": eqx}
    exec(first + block.partition("problem = ")[0], names)
    names["data"] = jax.tree.map(jnp.asarray, names["data"])
    return names


DECAYING = optax.adamw(0.03, weight_decay=0.5)  # It moves even a leaf that has no gradient.
STEPS = 10


def raced(problem, optimizer=DECAYING):
    return jaxrace.race(problem, optimizer, steps=STEPS, record=1).final_params()


def assert_close(actual, expected):
    chex.assert_trees_all_close(*map(jax.tree.leaves, (actual, expected)), rtol=1e-4, atol=1e-5)


def flax_loop(nnx, model, loss, wrt):
    optimizer = nnx.Optimizer(model, DECAYING, wrt=wrt)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model))

    for _ in range(STEPS):
        step(model, optimizer)
    return model


def numbers(nnx, model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


def test_the_nnx_recipe_gives_what_flax_does(nnx):
    page, key = recipe("class Net("), jax.random.key(3)
    data = page["data"]
    problem = Problem.from_model(page["loss"], lambda _: page["init"](key), data)
    trained = nnx.merge(page["graph"], *raced(problem))
    model = page["Net"](nnx.Rngs(key))
    flax_loop(nnx, model, lambda model: page["error"](model(data["x"]), data), nnx.Param)
    assert_close(numbers(nnx, trained), numbers(nnx, model))
    assert trained.second.kernel is trained.first.kernel
    np.testing.assert_array_equal(trained.scale[...], 0.5)


def tie(nnx, model):
    model.second.kernel = model.first.kernel


def share(nnx, model):
    model.second = model.first


def with_scale(make):
    return lambda nnx, model: setattr(model, "scale", nnx.data(make(nnx, jnp.full(2, 0.5))))


UNUSUAL = {
    "tied": (tie, r"second.kernel is tied to params.first.kernel"),
    "shared": (share, r"second.bias is tied to params.first.bias"),
    "constant": (with_scale(lambda nnx, x: nnx.Variable(x)), "scale is a Variable"),
    "cache": (with_scale(lambda nnx, x: nnx.Cache(x)), "scale is a Cache"),
    "statistic": (with_scale(lambda nnx, x: nnx.BatchStat(x)), "scale is a BatchStat"),
    "array": (with_scale(lambda nnx, x: x), "scale is a bare value"),
    "stream": (lambda nnx, model: setattr(model, "rngs", nnx.Rngs(0)), "count is a RngCount"),
}


def two_layers(nnx, change, key=0):
    class Two(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
            change(nnx, self)

        def __call__(self, x):
            return self.second(jnp.tanh(self.first(x * getattr(self, "scale", 1))))

    return Two(nnx.Rngs(key))


def whole_loss(model, batch):
    return error(model(batch[0]), batch[1])


@pytest.mark.parametrize(("change", "cause"), UNUSUAL.values(), ids=UNUSUAL)
def test_what_nnx_trains_differently_is_refused_with_a_fix_that_works(nnx, change, cause):
    model, message = two_layers(nnx, change), rf"{cause}.*nnx.split.*from_model.*nnx.merge"
    with pytest.raises(TypeError, match=message):
        Problem.from_data(whole_loss, model, (X, Y))
    with pytest.raises(TypeError, match=message):
        raced(Problem.from_data(whole_loss, lambda key: two_layers(nnx, change, key), (X, Y)))
    with pytest.raises(TypeError, match=message.replace("params.", "start.")):
        Problem.from_function(lambda model: error(model(X)), model)

    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest, batch, key):
        model = nnx.merge(graph, params, rest, copy=True)
        return whole_loss(model, batch), nnx.state(model, nnx.Not(nnx.Param))

    trained = nnx.merge(graph, *raced(Problem.from_model(loss, (params, rest), (X, Y))))
    flax_loop(nnx, model, lambda model: error(model(jnp.asarray(X))), nnx.Param)
    assert_close(numbers(nnx, trained), numbers(nnx, model))


def test_nnx_ties_are_found_between_models_and_in_the_state(nnx):
    layer = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"params\[1\].bias is tied to params\[0\].bias"):
        Problem.from_data(error, [layer, layer], (X, Y))
    with pytest.raises(TypeError, match=r"state\[1\].bias is tied"):
        Problem.from_model(lambda *args: None, (1.0, [layer, layer]), (X, Y))


def test_an_nnx_state_of_other_variables_is_trained_only_if_made_pure(nnx):
    model = two_layers(nnx, UNUSUAL["constant"][0])
    graph, state = nnx.split(model)

    def loss(state, batch):
        return whole_loss(nnx.merge(graph, state), batch)

    with pytest.raises(TypeError, match=r"params\['scale'\] is a Variable.*nnx.as_pure"):
        Problem.from_data(loss, state, (X, Y))
    trained = raced(Problem.from_data(loss, nnx.as_pure(state), (X, Y)))
    flax_loop(nnx, model, lambda model: error(model(jnp.asarray(X))), nnx.Variable)
    assert_close(trained, nnx.state(model))


def test_an_nnx_model_that_is_no_pytree_is_not_taken_for_a_function_of_a_key(nnx):
    class Opaque(nnx.Linear, pytree=False):
        pass

    with pytest.raises(TypeError, match=r"not a pytree.*nnx.split"):
        Problem.from_data(whole_loss, Opaque(2, 1, rngs=nnx.Rngs(0)), (X, Y))


def test_linen_collections_are_refused_and_the_recipe_gives_what_flax_does(nnx):
    page, key = recipe("class Normed("), jax.random.key(3)
    data, model = page["data"], page["Normed"]()
    variables = model.init(key, data["x"], training=False)
    for init in (variables, page["flax"].core.freeze(variables), {"critic": variables}):
        with pytest.raises(TypeError, match=r"'batch_stats' beside 'params'.*from_model"):
            Problem.from_data(error, init, data)
    Problem.from_data(error, {"params": variables["params"], "temperature": 1.0}, data)

    @jax.jit
    def step(params, stats, state):
        def loss(params):
            both = {"params": params, "batch_stats": stats}
            logits, changed = model.apply(both, data["x"], True, mutable="batch_stats")
            return page["error"](logits, data), changed["batch_stats"]

        grads, stats = jax.grad(loss, has_aux=True)(params)
        updates, state = DECAYING.update(grads, state, params)
        return optax.apply_updates(params, updates), stats, state

    carry = variables["params"], variables["batch_stats"], DECAYING.init(variables["params"])
    for _ in range(STEPS):
        carry = step(*carry)
    assert_close(raced(Problem.from_model(page["loss"], page["init"](key), data)), carry[:2])


def test_a_flax_linen_model_is_refused_with_a_fix_that_works():
    model = pytest.importorskip("flax.linen", exc_type=ImportError).Dense(1)

    def loss(params, batch):
        return error(model.apply(params, batch[0]), batch[1])

    with pytest.raises(TypeError, match=r"lambda key: model.init\(key, x\)"):
        Problem.from_data(loss, model, (X, Y))
    params, recorded = train(Problem.from_data(loss, lambda key: model.init(key, X), (X, Y)))
    assert error(X @ np.array(params["params"]["kernel"]) + params["params"]["bias"]) == recorded


def test_an_equinox_model_serves_as_it_is_activations_and_all():
    def loss(model, batch):
        return error(jax.vmap(model)(batch[0]), batch[1])

    def init(key):
        return eqx.nn.MLP(2, 1, 8, depth=1, activation=jnp.tanh, key=key)

    model, recorded = train(Problem.from_data(loss, init, (X, Y), batch_size=32))
    assert isinstance(model, eqx.nn.MLP)
    assert eqx.filter_jit(loss)(model, (X, Y)) == recorded

    given = eqx.tree_at(lambda m: m.activation, model, jnp.tanh)
    problem = Problem.from_data(loss, given, (X, Y))
    assert jax.jit(lambda problem: problem.loss(problem.start))(problem) == recorded


def test_equinox_with_dropout():
    def make(key):
        return eqx.nn.Sequential([eqx.nn.Linear(2, 1, key=key), eqx.nn.Dropout(0.02)])

    _, rest = eqx.partition(make(jax.random.key(0)), eqx.is_inexact_array)

    def loss(params, state, batch, key):
        model = eqx.nn.inference_mode(eqx.combine(params, rest), key is None)
        keys = None if key is None else jax.random.split(key, len(batch[0]))
        return error(jax.vmap(model)(batch[0], key=keys), batch[1]), state

    def init(key):
        return eqx.filter(make(key), eqx.is_inexact_array), None

    (params, _), recorded = train(Problem.from_model(loss, init, (X, Y), batch_size=32))
    linear = jax.device_get(eqx.combine(params, rest)[0])
    assert error(X @ linear.weight.T + linear.bias) == recorded


def test_an_equinox_setting_is_not_taken_for_a_parameter():
    with pytest.raises(TypeError, match=r"params\[0\].p is the setting 0.5.*eqx.partition"):
        Problem.from_data(error, [eqx.nn.Dropout(0.5)], (X, Y))


def equinox_loop(model, loss, optimizer=DECAYING, state=None):
    """`loss(model, state)` returns the loss and the next state."""

    @eqx.filter_jit
    def step(model, state, inner):
        grads, state = eqx.filter_grad(loss, has_aux=True)(model, state)
        updates, inner = optimizer.update(grads, inner, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state, inner

    carry = model, state, optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(STEPS):
        carry = step(*carry)
    return eqx.filter(carry[0], eqx.is_inexact_array), carry[1]


def test_equinox_shared_weights_stay_tied():
    def make(key):
        layers = [eqx.nn.Linear(2, 2, use_bias=False, key=k) for k in jax.random.split(key)]
        return eqx.nn.Shared(layers, lambda pair: pair[1].weight, lambda pair: pair[0].weight.T)

    def loss(shared, batch):
        first, second = shared()
        return error(jax.vmap(lambda x: second(jnp.tanh(first(x))))(batch[0]), batch[1])

    key = jax.random.key(0)
    expected = equinox_loop(make(key), lambda model, _: (loss(model, (X, Y)), None))
    for init in (make(key), lambda _: make(key)):
        first, second = (trained := raced(Problem.from_data(loss, init, (X, Y))))()
        assert_close(trained, expected)
        np.testing.assert_array_equal(second.weight, first.weight.T)


def test_equinox_state_is_refused_and_the_recipe_gives_what_equinox_does():
    page = recipe("make_with_state")
    data, params, state = page["data"], page["params"], page["state"]
    with pytest.raises(TypeError, match=r"params\[1\] is an eqx.nn.State.*from_model"):
        Problem.from_data(error, (params, state), data)

    # Both loops must meet the same dropout. SGD, since Adam magnifies the rounding in the
    # gradient of a bias before a batch norm, which is 0.
    key, optimizer = jax.random.key(1), optax.sgd(0.1)

    def loss(params, state, batch, given):
        return page["loss"](params, state, batch, None if given is None else key)

    def own_loss(model, state):
        forward = jax.vmap(model, (0, None), (0, None), axis_name="batch")
        logits, state = forward(data["x"], state, key=jax.random.split(key, len(data["x"])))
        return page["error"](logits, data), state

    trained = raced(Problem.from_model(loss, (params, state), data), optimizer)
    assert_close(trained, equinox_loop(page["model"], own_loss, optimizer, state))


MLP = eqx.nn.MLP(2, 1, 4, depth=1, activation=jnp.tanh, key=jax.random.key(0))


def mlp_loss(model, batch=(X, Y)):
    return error(jax.vmap(model)(batch[0]), batch[1])


def matrices(model):
    return jax.tree.map(lambda leaf: eqx.is_array(leaf) and leaf.ndim > 1, model)


MASKS = {
    "filtered": matrices(eqx.filter(MLP, eqx.is_array)),
    "whole": matrices(MLP),
    "function": matrices,
}
MASKED = {
    "optax": lambda mask: optax.adamw(0.03, weight_decay=0.5, mask=mask),
    "jaxrace": lambda mask: jaxrace.adamw(0.03, weight_decay=0.5, mask=mask),
    "masked": lambda mask: optax.chain(optax.masked(optax.scale(3.0), mask), optax.sgd(0.01)),
    "partition": lambda mask: optax.partition(
        {True: optax.adam(0.03), False: optax.sgd(0.01)},
        mask if mask is matrices else lambda _: mask,
    ),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("masked", MASKED.values(), ids=MASKED)
def test_masks_of_an_equinox_model_act_as_in_its_own_loop(masked, mask):
    expected = equinox_loop(MLP, lambda model, _: (mlp_loss(model), None), masked(mask))
    assert_close(raced(Problem.from_data(mlp_loss, MLP, (X, Y)), masked(mask)), expected)


def test_a_mask_serves_in_run_and_with_a_gradient_of_ones_own():
    optimizer = MASKED["optax"](MASKS["filtered"])
    problem = Problem.from_function(mlp_loss, MLP, gradient=jax.grad(mlp_loss))
    run = jaxrace.run(problem, optimizer, jax.random.key(0), steps=STEPS)
    assert_close(run.params, equinox_loop(MLP, lambda model, _: (mlp_loss(model), None), optimizer))
    assert mlp_loss(run.params) == pytest.approx(float(run.loss[-1]), rel=1e-5)


@pytest.mark.parametrize("masked", MASKED.values(), ids=MASKED)
def test_a_mask_made_from_wrapped_functions_is_told_the_fix(masked):
    problem = Problem.from_data(mlp_loss, MLP, (X, Y))
    with pytest.raises(ValueError, match="from the module as you built it"):
        raced(problem, masked(matrices(problem.start)))


def test_a_mask_of_an_nnx_state_on_the_whole_model_is_told_the_fix(nnx):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    problem = Problem.from_data(whole_loss, model, (X, Y))
    with pytest.raises(ValueError, match="from the NNX model if you gave the model"):
        raced(problem, MASKED["optax"](matrices(nnx.state(model))))
    trained = raced(problem, optax.masked(optax.set_to_zero(), matrices(model)))
    np.testing.assert_array_equal(trained.kernel[...], model.kernel[...])
