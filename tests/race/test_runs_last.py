"""With the runs last, every primitive gives what vmap does, and a race what plain loops do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax
from race.helpers import losses, plain_loop, plain_path, rosenbrock, runs_last_path, tiled
from race.test_lanes import MOVES, POINTS

import jaxrace
from jaxrace import Problem, log_grid, race, sweep
from jaxrace._compiler import compat, runs_last
from jaxrace._compiler.program import Shape
from jaxrace._compiler.trace import trace

pytestmark = pytest.mark.usefixtures("cpu")

LONG = np.cos(np.arange(4 * 53, dtype=np.float32)).reshape(4, 53)
TABLE = np.sin(np.arange(40 * 4, dtype=np.float32)).reshape(40, 4)


def halved(x, _):
    def turn(at):
        return at[0] / 2, at[1] + 1

    size, turns = lax.while_loop(
        lambda at: at[0] > 0.1, turn, (lax.stop_gradient(jnp.tanh(x[0])), 0)
    )
    return x * size + turns


def take(x, which, mode):
    return jnp.take_along_axis(jnp.outer(x, x), which[:, None] * 3 - 4, 1, mode=mode)[:, 0]


def attend(x, _):
    heads = jnp.outer(x, LONG[0, :6]).reshape(2, 4, 3)
    return jnp.einsum("hik,hjk,hjl->li", heads, heads[::-1], heads)[1]


# Each maps a run's vector of four, and its seed's four places from 0 to 3, to another vector.
OWN_MOVES = {
    "long sums": lambda x, _: x * (x @ LONG).max() + jnp.tanh(x @ LONG) @ LONG.T / 53,
    "sums of two axes": lambda x, _: (
        x + jnp.tensordot(jnp.outer(x, LONG[1]), x[:, None] * LONG) / 99
    ),
    "attention": attend,
    "data by seed": lambda x, i: jnp.asarray(TABLE)[i * 9] @ x,
    "labels": lambda x, i: take(x, i, "clip"),
    "labels out of range": lambda x, i: jnp.nan_to_num(take(x, i, "fill"), True, 2, 3, 4) + x[i],
    "short table": lambda x, i: (TABLE[:7] * x)[i + 2].sum(0) + (TABLE[:7].T * x[0])[:, i][1],
    "long table": lambda x, i: (TABLE * x)[i * 11].sum(0) + (TABLE * x)[np.array([39, 2])][0],
    "own index": lambda x, _: x * x[jnp.argmax(x)] + x.at[jnp.argmin(x)].set(3.0),
    "window by seed": lambda x, i: x * lax.dynamic_slice(x, [i[0]], [2]).sum(),
    "while": halved,
    "loop by seed": lambda x, i: x * lax.fori_loop(0, i[1], lambda _, y: y + 1, 1.0 * (x[0] > 0)),
    "branch by seed": lambda x, i: lax.switch(i[2], [jnp.sin, jnp.negative, jnp.square], x),
    "scan by seed": lambda x, i: lax.scan(lambda c, k: (c * x + k, c[0]), jnp.ones(4), i)[1],
    "dropout": lambda x, i: jnp.where(jax.random.bernoulli(jax.random.key(i[0]), 0.5, (4,)), x, 0),
    "own draws": lambda x, _: x * jax.random.uniform(jax.random.key(jnp.argmax(x)), (4,)),
    "no rule": lambda x, _: jnp.sort(x) + jnp.convolve(x, x[:2], "same"),
}
ALL_MOVES = {name: lambda x, _, move=move: move(x) for name, move in MOVES.items()} | OWN_MOVES


def assert_as_vmap(chains, tile):
    def one(x, places):
        def f(x, names):
            for name in names:
                x = ALL_MOVES[name](x, places)
            return x @ np.float32([1, -2, 3, 0.5])

        return [jnp.append(*jax.value_and_grad(f)(x, names)) for names in chains]

    places = np.random.default_rng(3).integers(4, size=(tile[1], 4), dtype=np.int32)
    (graph, constants), _ = trace(lambda **x: {"both": one(**x)}, x=POINTS[0], places=places[0])

    def wide(x):
        given = {"x": [runs_last.Wide.of(x, tile)], "places": [runs_last.BySeed(places)]}
        return [
            y.as_array()
            for y in runs_last.call(graph, tile, {}, constants=constants, **given)["both"]
        ]

    # Sums of 1e30 cancel in an order that neither path promises.
    points = POINTS[~(POINTS == 1e30).any(axis=1)]
    tiles = points[: len(points) // np.prod(tile) * np.prod(tile)].reshape(-1, *tile, 4)
    ours = compat.compile_as(jax.jit(wide).lower(tiles[0]), "runs last")
    theirs = jax.jit(jax.vmap(jax.vmap(one), (0, None))).lower(tiles[0], places)
    theirs = compat.compile_as(theirs, "hasty")
    for x in tiles:
        for names, found, expected in zip(chains, ours(x), theirs(x, places), strict=True):
            scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(-1, keepdims=True) + 1
            np.testing.assert_allclose(
                found / scale, expected / scale, atol=1e-4, err_msg=str(names)
            )


@pytest.mark.parametrize(
    ("moves", "tile"), [(MOVES, (7, 2)), (OWN_MOVES, (9, 3)), (OWN_MOVES, (13, 1))]
)
def test_each_kind_of_operation(moves, tile):
    assert_as_vmap([[name] for name in moves], tile)


@settings(max_examples=3, phases=[Phase.generate])
@given(
    st.lists(st.permutations(list(ALL_MOVES)).map(lambda x: x[:2]), min_size=4, max_size=4),
    st.sampled_from([(16, 1), (1, 11), (5, 6)]),
)
def test_generated_functions(chains, tile):
    assert_as_vmap(chains, tile)


def network():
    def init(key):
        first, second = jax.random.split(key)
        return jax.random.normal(first, (3, 14)) / 2, jax.random.normal(second, (14, 4)) / 4

    def loss(params, batch):
        logits = jnp.tanh(batch[0] @ params[0]) @ params[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    x = np.random.default_rng(0).normal(size=(120, 3))
    data = x, (x[:, 0] > 0) + 2 * (x[:, 1] * x[:, 2] > 0)
    return Problem.from_data(loss, init, data, batch_size=27, split=(0.8, 0.2))


ENTRIES = {
    "SGD": sweep(optax.sgd, learning_rate=[0.01, 0.1, 0.3, np.inf, 1.0]),
    "AdamW": sweep(optax.adamw, learning_rate=[0.01, 0.1], weight_decay=[0.01, 0.5]),
    "Adafactor": optax.adafactor(0.1, min_dim_size_to_factor=3),
    "Schedule-free": sweep(optax.contrib.schedule_free_sgd, learning_rate=[0.1, 0.3]),
}


@pytest.mark.parametrize(
    ("path", "tile"),
    [("runs last", Shape(5, 3)), ("runs last", Shape(9, 2)), ("vmap", Shape(1, 1))],
)
def test_entries_that_take_turns_in_one_program_each_run_as_alone(path, tile):
    problem, settings = network(), {"seeds": 3, "record": 2, "keep": "state"}
    with tiled(path=path, tile=tile):
        assert jaxrace.plan(problem, ENTRIES, steps=8, **settings).programs == 1
        trunk = race(problem, ENTRIES, steps=8, **settings)
    assert trunk.data.attrs["path"] == path
    assert "fallbacks" not in trunk.data.attrs
    with plain_path():  # Entries are side by side here, each with its own state.
        longer, whole = (
            race(problem, ENTRIES, steps=16, resume=x, **settings) for x in (trunk, None)
        )
    np.testing.assert_allclose(losses(longer)[..., -1], losses(whole)[..., -1], rtol=1e-3)
    np.testing.assert_array_equal(longer.data["diverged_at"], whole.data["diverged_at"])
    assert (trunk.data["diverged_at"] >= 0).sum() == 3
    for config, optimizer in (2, optax.sgd(0.3)), (8, optax.adamw(0.1, weight_decay=0.5)):
        alone = jaxrace.run(problem, optimizer, jax.random.key(2), steps=8)
        expected = problem.evaluate(alone.params)["val_loss"]
        np.testing.assert_allclose(trunk.data["val_loss"][config, 2, -1], expected, rtol=1e-4)


def test_entries_on_a_large_formula_go_side_by_side_and_each_run_as_alone():
    start, rates = np.float32(np.cos(np.arange(5000))), log_grid(0.001, 0.1, 11)

    def f(p):
        return jnp.sum((p[1:] - p[:-1] ** 2) ** 2)

    factories = {"Adam": optax.adam, "SGD": optax.sgd}
    entries = {name: sweep(x, learning_rate=rates) for name, x in factories.items()}
    problem = Problem.from_function(f, start)
    with tiled():
        assert jaxrace.plan(problem, entries, steps=6).loops == 2  # tiles of 6 rates
        result = race(problem, entries, steps=6, keep="final")
    for config, factory in zip((10, 21), factories.values(), strict=True):
        alone = jaxrace.run(problem, factory(0.1), jax.random.key(0), steps=6)
        np.testing.assert_allclose(result.final_params(config=config), alone.params, atol=1e-3)


@pytest.mark.parametrize(("path", "tile"), [("runs last", Shape(2, 1)), ("vmap", Shape(2, 1))])
def test_a_table_of_short_rows_is_held_flat_and_keeps_its_order(path, tile):
    start, rows = np.float32(np.arange(60 * 5).reshape(60, 5) / 300), np.array([3, 59, 3, 17])

    def f(table):
        return jnp.sum((table[rows] @ table[::7].T - 1) ** 2)

    factories = {"Adam": optax.adam, "AdaGrad": optax.adagrad}
    entries = {name: sweep(x, learning_rate=[0.01, 0.1]) for name, x in factories.items()}
    with tiled(path=path, tile=tile):
        result = race(Problem.from_function(f, start), entries, steps=6, target=0.0, keep="final")
    assert result.data.attrs["path"] == path
    for config, factory in zip((1, 3), factories.values(), strict=True):
        expected = plain_loop(f, jnp.asarray(start), factory(0.1), 6)[1]
        found = result.data["final_params"][config, 0].values.reshape(60, 5)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_race_goes_on_in_turns_from_one_that_did_not_take_turns():
    problem, settings = network(), {"seeds": 3, "record": 2, "keep": "state"}
    with plain_path():
        trunk, whole = (race(problem, ENTRIES, steps=x, **settings) for x in (8, 16))
    with tiled(path="runs last", tile=Shape(5, 3)):
        longer = race(problem, ENTRIES, steps=16, resume=trunk, **settings)
    np.testing.assert_allclose(losses(longer)[..., -1], losses(whole)[..., -1], rtol=1e-3)


@pytest.mark.usefixtures("x64")
def test_each_run_has_its_own_line_search():
    starts = [(-1.5, 2.0), (0.0, 0.0), (np.inf, 1.0), (3.0, -4.0), (1.0, 1.0)]
    valleys = sweep(
        lambda start: Problem.from_function(rosenbrock, start), start=jaxrace.axis(starts)
    )
    with runs_last_path():
        data = race(valleys, optax.lbfgs(), steps=12).data
    assert data.attrs["path"] == "runs last"
    assert data["diverged_at"].values.ravel().tolist() == [-1, -1, 0, -1, -1]
    solver = optax.lbfgs()

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(rosenbrock)(params)
        updates, state = solver.update(
            grad, state, params, value=value, grad=grad, value_fn=rosenbrock
        )
        return params + updates, state

    for index in 0, 1, 3:
        params = jnp.array(starts[index])
        state = solver.init(params)
        for _ in range(12):
            params, state = step(params, state)
        np.testing.assert_allclose(data["params"][index, 0, 0, -1], params, rtol=1e-6)


def test_many_runs_of_a_small_model_have_the_runs_last_and_a_large_model_does_not():
    rates = sweep(optax.adam, learning_rate=log_grid(1e-4, 1e-2, 30))
    large = Problem.from_function(lambda w: jnp.sum((w @ w) ** 2), np.ones((300, 300)))
    paths = [jaxrace.plan(x, rates, steps=5000, seeds=6).paths["adam"] for x in (network(), large)]
    assert paths == ["runs last", "vmap"]


def test_a_failure_of_the_layout_costs_only_speed_and_is_on_record(monkeypatch):
    monkeypatch.setattr(runs_last, "call", lambda *_, **__: 1 / 0)

    def f(p):
        return 1.75 * rosenbrock(p)

    with runs_last_path():
        result = race(Problem.from_function(f, (0.0, 0.0)), optax.sgd(1e-3), steps=3)
    assert result.data.attrs["path"] == "vmap"
    assert "runs last failed" in result.data.attrs["fallbacks"]
    expected = plain_loop(f, (0.0, 0.0), optax.sgd(1e-3), 3)[0]
    np.testing.assert_allclose(losses(result)[0, 0], expected, rtol=1e-5)
