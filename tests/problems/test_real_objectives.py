"""Functions with keys, steps, metrics and constraints; samplers, memmaps and auxiliary values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from race.helpers import ON_EVERY_PATH, in_slices, plain_path

import jaxrace
from jaxrace import Problem, problems, race, sweep

RATES = sweep(optax.sgd, learning_rate=[0.05, 0.2])


def noisy(p, key):
    return jnp.sum((p - jax.random.normal(key, p.shape)) ** 2)


def keys_of(seed, steps):
    """The keys that a seed's steps get, as an own step sees them."""
    own = Problem.from_step(
        lambda *_: np.zeros(2, np.uint32),
        lambda _, __, key: jax.random.key_data(key),
        lambda *_: 0.0,
        params=lambda x: x,
    )
    return [
        jax.random.wrap_key_data(jaxrace.run(own, {}, jax.random.key(seed), steps=t + 1).params)
        for t in range(steps)
    ]


@pytest.fixture(scope="module")
def keys():
    return keys_of(3, 4)


@ON_EVERY_PATH
def test_a_function_gets_a_fresh_key_and_its_step(path, keys):
    def f(p, key, step):
        return noisy(p - step, key)

    p = jnp.ones(2)
    for step, key in enumerate(keys):
        p -= 0.2 * jax.grad(f)(p, key, step)
    problem = Problem.from_function(f, (1, 1), eval_size=1000)
    with path():
        result = race(problem, RATES, steps=4, seeds=[0, 3], keep="final")
    assert "fallbacks" not in result.data.attrs
    np.testing.assert_allclose(result.data["final_params"][1, 1], p, rtol=1e-5)
    np.testing.assert_allclose(result.data["loss"][1, 1, -1], np.sum((p - 4) ** 2) + 2, rtol=0.1)
    alone = jaxrace.run(problem, optax.sgd(0.2), jax.random.key(3), steps=4)
    np.testing.assert_allclose(alone.loss[-1], result.data["loss"][1, 1, -1], rtol=1e-5)


def test_both_take_the_fast_path():
    for f in (noisy, lambda p, step: jnp.sum((p - jnp.sin(step / 9)) ** 2)):
        plan = jaxrace.plan(Problem.from_function(f, (1, 1)), RATES, steps=50)
        assert plan.paths == {"sgd": "lanes"}


def test_scoring_draws_differ_by_seed_and_not_by_entry_or_step():
    frozen = {"a": optax.sgd(0.0), "b": optax.adam(0.0)}
    for problem, variance in (
        (Problem.from_function(noisy, 0.0), 2 / 256),
        (Problem.from_data(mean_square, 0.0, normal_rows, batch_size=4), 2 / 512),
    ):
        loss = race(problem, frozen, steps=2, seeds=200, record=2).data["loss"].values
        np.testing.assert_allclose(loss, np.broadcast_to(loss[0, :, :1], loss.shape), rtol=1e-6)
        assert loss.mean() == pytest.approx(1, abs=0.02)
        assert loss[0, :, 0].var() == pytest.approx(variance, rel=0.3)
        with pytest.raises(TypeError, match="depend on a key"):
            problem.loss(0.0)
        assert problem.loss(3.0, key=jax.random.key(0)) == pytest.approx(10, rel=0.1)


def test_a_default_keeps_a_parameter_the_users_own_and_a_gradient_may_ask_too():
    assert Problem.from_function(lambda x, step=2.0, key=None: x * step, 1.0).loss(3.0) == 6
    f = lambda x, step: (x - step) ** 2  # noqa: E731
    for gradient in (lambda x, step: 2 * (x - step), problems.central_difference(f)):
        problem = Problem.from_function(f, 0.0, gradient=gradient)
        assert race(problem, optax.sgd(0.5), steps=5).final_params() == pytest.approx(4, rel=1e-3)


def test_only_a_key_that_the_caller_could_pass_is_asked_for():
    @functools.wraps(noisy)
    def fixed(p):
        return noisy(p, jax.random.key(0))

    assert Problem.from_function(fixed, 0.0).loss(0.0) == fixed(jnp.zeros(()))
    assert Problem.from_function(jax.jit(noisy), 0.0).draws == 256
    assert Problem.from_data(lambda w, key: w + key.sum(), 0.0, [1.0, 2.0]).loss(0.0) == 3


@ON_EVERY_PATH
def test_a_projection_follows_every_update(path):
    def box(p):
        return optax.projections.projection_box(p, -1, 1)

    def f(p):
        return jnp.sum((p - jnp.array([3, 0.5])) ** 2)

    adam, p = optax.adam(0.3), jnp.zeros(2)
    state = adam.init(p)
    for _ in range(9):
        updates, state = adam.update(jax.grad(f)(p), state)
        p = box(p + updates)
    field = {"Adam": adam, "SGD": optax.sgd(0.4), "Free": optax.contrib.schedule_free_sgd(0.4)}
    with path():
        data = race(
            Problem.from_function(f, (0, 0), project=box),
            field,
            steps=9,
            target=("grad_norm", 1e-3),
        ).data
    np.testing.assert_allclose(data["params"][0, 0, -1], p, rtol=1e-4)
    assert abs(data["params"]).max() == 1
    # The gradient is 4 at the constrained minimum. Its free part is 0.2^t.
    assert data["steps_to_target"][1, 0] == 5


def test_metrics_of_a_function_rank_and_may_come_as_a_dict():
    metrics = {
        "both": lambda x: {"error": abs(x - 0.5), "size": x},
        "depth": (lambda x: -x, "higher"),
    }
    result = race(Problem.from_function(lambda x: x**2, 1.0, metrics=metrics), RATES, steps=5)
    assert result.best(metric="error") == {"learning_rate": 0.05}
    assert result.best(metric="depth") == {"learning_rate": 0.2}
    assert result.data["size"].attrs["better"] == "unknown"
    np.testing.assert_allclose(result.data["size"][0, 0], 0.9 ** np.arange(6), rtol=1e-5)


def mean_square(w, x):
    return jnp.mean((w - x) ** 2)


def normal_rows(key, count):
    return jax.random.normal(key, (count,))


@ON_EVERY_PATH
def test_a_sampler_draws_each_batch_from_the_steps_key(path, keys):
    w, held_out = 1.0, np.float32([1, 2, 6])
    for key in keys:
        w -= 0.2 * 2 * (w - normal_rows(key, 5).mean())
    problem = Problem.from_data(
        mean_square, 1.0, normal_rows, batch_size=5, split={"val": held_out}
    )
    with path():
        data = race(problem, RATES, steps=4, seeds=[0, 3]).data
    np.testing.assert_allclose(data["val_loss"][1, 1, -1], np.mean((w - held_out) ** 2), rtol=1e-5)
    assert np.ptp(data["loss"].sel(step=0).values) == 0  # It ranks nothing, so one sample serves.


def test_auxiliary_scalars_are_metrics_on_the_whole_set():
    def loss(w, x):
        return mean_square(w, x), {"mae": jnp.mean(abs(w - x)), "rows": x, "loss": 0.0}

    x = np.arange(10, dtype=np.float32)
    problem = Problem.from_data(loss, 0.0, x, batch_size=2, split={"val": x + 1}, has_aux=True)
    assert problem.evaluate(0.0) == {"loss": 28.5, "mae": 4.5, "val_loss": 38.5, "val_mae": 5.5}
    assert jaxrace.tune(problem, RATES, steps=3, seeds=2, metric="val_mae", widen=False).best() == {
        "learning_rate": 0.2
    }


@pytest.mark.parametrize("path", [plain_path, in_slices])
def test_a_memmap_races_as_the_same_array_in_memory_does(path, tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 2, 3)), rng.integers(3, size=300)
    np.save(tmp_path / "x.npy", x)

    def problem(x):
        loss = lambda w, batch: jnp.mean((batch["x"].sum(1) @ w - batch["y"]) ** 2)  # noqa: E731
        return Problem.from_data(
            loss, np.zeros(3), {"x": x, "y": y}, batch_size=7, split=(0.8, 0.2)
        )

    on_disk = problem(np.load(tmp_path / "x.npy", "r+"))
    assert not jax.tree.leaves(on_disk.data)
    field, options = {"SGD": RATES, "L-BFGS": optax.lbfgs()}, {"steps": 9, "seeds": 3, "record": 3}
    with path():
        found, expected = (race(each, field, **options) for each in (on_disk, problem(x)))
    np.testing.assert_allclose(found.data["val_loss"], expected.data["val_loss"], rtol=1e-3)
    np.testing.assert_allclose(found.final_params("SGD"), expected.final_params("SGD"), rtol=1e-4)
    alone = jax.vmap(lambda key: jaxrace.run(on_disk, optax.sgd(0.05), key, steps=9).loss[-1])
    np.testing.assert_allclose(
        alone(jax.vmap(jax.random.key)(np.arange(3))), found.data["loss"][0, :, -1], rtol=1e-4
    )


def test_a_memmap_is_checked_and_known_by_its_contents(tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(2000,))

    def digest():
        problem = Problem.from_data(mean_square, 0.0, x, batch_size=2, eval_size=1)
        return race(problem, RATES, steps=1).data.attrs["problem_digest"]

    first = digest()
    x[1500] = 1
    assert digest() != first
    x[1234] = np.nan
    with pytest.raises(ValueError, match="NaN in row 1234"):
        digest()


def test_closed_over_weights_are_held_once():
    backbone = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)
    x = np.ones((20, 1000), np.float32)
    problem = Problem.from_data(
        lambda head, x: jnp.mean((x @ backbone @ head) ** 2),
        np.ones(1000),
        x,
        batch_size=2,
        split=(0.5, 0.5),
    )
    field = {"SGD": RATES, "Adam": optax.adam(0.1), "L-BFGS": optax.lbfgs()}
    held = jaxrace.plan(problem, field, steps=5, seeds=2)._executables
    large = {id(x) for each in held for x in jax.tree.leaves(each.given) if x.size == backbone.size}
    assert len(large) == 1


def test_a_language_model_learns_a_text_and_reads_files_as_saved(tmp_path):
    text = "añb\ncd" * 200
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    small = {"context": 4, "width": 8, "depth": 1}
    given, saved = (problems.language_model(x, **small) for x in (text, tmp_path / "text"))
    np.testing.assert_array_equal(given.scored["val_"], saved.scored["val_"])
    data = race(saved, optax.adam(0.03), steps=100, record=1).data.squeeze()
    assert data["val_loss"][0] == pytest.approx(np.log(6), rel=0.2)
    assert data["test_accuracy"][-1] == 1
    with pytest.raises(ValueError, match=r"pass pathlib\.Path"):
        problems.language_model("shakespeare.txt")


def batches():
    yield np.zeros(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": batches()}, "generator.*write a sampler"),
        ({"data": batches}, "write a sampler"),
        ({"data": lambda key, n: normal_rows(key, 4)}, r"batch_size of 512.*shape \(4,\)"),
        ({"data": lambda key, n: {"x": normal_rows(key, 3)}}, r"batch_size of 4.*batch\['x'\]"),
        ({"data": lambda key, n: jnp.asarray(np.random.rand(n))}, "ignores its key"),
        ({"data": lambda key: 0}, r"must take \(key, batch_size\)"),
        ({"batch_size": None}, "give batch_size"),
        ({"split": (0.5, 0.5)}, "cannot be split into shares"),
        ({"split": {"val": np.zeros((5, 2))}}, r"sampler's batches.*float32\[\].*float32\[2\]"),
        ({"loss": lambda w, x, key: 0.0}, "nothing says how to score it"),
        ({"loss": lambda w, x: (w, {})}, "pass has_aux=True"),
        ({"has_aux": True}, r"must return the pair \(loss, aux\)"),
        ({"metrics": {"a": lambda w, x: w, "b": lambda w, x: {"a": w}}}, "Two metrics are named"),
    ],
)
def test_what_is_refused_of_data(options, message):
    usual = {"loss": mean_square, "init": 0.0, "data": normal_rows, "batch_size": 4}
    with pytest.raises((TypeError, ValueError), match=message):
        race(Problem.from_data(**usual | options), RATES, steps=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"project": lambda p: p[:1]}, r"project must return.*\(2,\).*\(1,\)"),
        ({"eval_size": 9}, "takes no key"),
        ({"metrics": {"m": lambda p, batch: 0}}, r"must take \(params\)"),
    ],
)
def test_what_is_refused_of_a_function(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        race(Problem.from_function(jnp.sum, (1, 2), **options), RATES, steps=1)
