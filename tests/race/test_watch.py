"""`watch=`, against optax's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from race.helpers import ON_EVERY_PATH, in_slices, rosenbrock

import jaxrace
from jaxrace import Problem, race, sweep

VALLEY = Problem.from_function(rosenbrock, (-1.5, 2.0))
RATES = [1e-4, 3e-4, 1e-3]
FIELD = {
    "Adam": sweep(optax.adam, learning_rate=RATES),
    "SGD": sweep(optax.sgd, learning_rate=RATES),
}


def everything(s):
    return {
        "at": s.step,
        "point": s.params,
        "slope": s.grads,
        "move": optax.tree.norm(s.updates),
        "mean": optax.tree.get(s.opt_state, "mu"),
        "before": s.loss,
    }


def by_hand(optimizer, steps):
    params = jnp.array([-1.5, 2.0])
    state, seen = optimizer.init(params), {}
    for step in range(1, steps + 1):
        loss, grads = jax.value_and_grad(rosenbrock)(params)
        updates, state = optimizer.update(grads, state, params)
        params, mean = params + updates, getattr(state[0], "mu", np.full(2, np.nan))
        seen[step] = step, params, grads, np.linalg.norm(updates), mean, loss
    return seen


@ON_EVERY_PATH
def test_each_value_is_that_of_the_step_which_led_to_the_record(path):
    with path():
        result = race(VALLEY, FIELD, steps=23, seeds=2, record=[1, 2, 9], watch=everything)
    assert "fallbacks" not in result.data.attrs
    names = ["at", "point", "slope", "move", "mean", "before"]
    assert result.data["mean"].dims == ("config", "seed", "step", "mean_axis0")
    assert all(result.data[name].sel(step=0).isnull().all() for name in names)
    for config, optimizer in ((1, optax.adam(RATES[1])), (5, optax.sgd(RATES[2]))):
        expected = by_hand(optimizer, 23)
        for step in (1, 2, 9, 23):
            found = result.data.sel(config=config, seed=1, step=step)
            for name, value in zip(names, expected[step], strict=True):
                np.testing.assert_allclose(found[name], value, rtol=2e-3)
            np.testing.assert_allclose(found["loss"], rosenbrock(expected[step][1]), rtol=1e-4)


def test_it_is_called_at_record_points_only():
    calls = []

    def watch(s):
        jax.debug.callback(lambda step: calls.append(int(step)), s.step)
        return {"at": s.step}

    with in_slices():
        race(VALLEY, optax.sgd(1e-4), steps=50, record=[7, 30], watch=watch)
    jax.effects_barrier()
    assert sorted(calls) == [7, 30, 50]


def test_a_loop_in_it_never_meets_a_diverged_run():
    def halvings(s):
        count = jax.lax.while_loop(
            lambda at: at[0] > 1, lambda at: (at[0] / 2, at[1] + 1), (abs(s.params), 0)
        )[1]
        return {"halvings": count}

    square = Problem.from_function(lambda x: x**2, 8.0)
    rates = sweep(optax.sgd, learning_rate=[0.25, 1e30])
    data = race(square, rates, steps=3, record="all", watch=halvings).data
    np.testing.assert_array_equal(data["halvings"][:, 0, 1:], [[2, 1, 0], [np.nan] * 3])


def test_a_model_on_data_and_an_own_step():
    line = Problem.from_data(
        lambda w, x: jnp.mean((w - x) ** 2), 0.0, np.full(9, 4, np.float32), batch_size=3
    )
    data = race(line, optax.sgd(0.25), steps=2, record=2, watch=lambda s: {"g": s.grads}).data
    np.testing.assert_array_equal(data["g"][0, 0], [np.nan, -8, -4])
    counter = Problem.from_step(lambda *_: 0.0, lambda by, x, _: x + by["by"], lambda x, _: -x)
    both = lambda s: {"sum": s.state + s.step}  # noqa: E731
    data = race(counter, sweep(dict, by=[1.0, 2.0]), steps=4, record=2, watch=both).data
    np.testing.assert_array_equal(data["sum"][:, 0, 1:], [[4, 8], [6, 12]])


def test_it_survives_files_resuming_and_merging(tmp_path):
    options = {"record": [5, 10], "watch": everything}
    whole = race(VALLEY, FIELD, steps=20, **options, checkpoint=tmp_path / "race")
    assert jaxrace.load(tmp_path / "race").data.identical(whole.data)
    whole.save(tmp_path / "race.nc")
    assert jaxrace.load(tmp_path / "race.nc").data.identical(whole.data)
    with pytest.raises(ValueError, match="differs in watch"):
        race(
            VALLEY,
            FIELD,
            steps=20,
            record=[5, 10],
            watch=lambda s: {"at": s.step},
            checkpoint=tmp_path / "race",
        )

    unwatched = race(VALLEY, FIELD, steps=10, record=[5], keep="state")
    later = race(VALLEY, FIELD, steps=20, **options, resume=unwatched).data
    assert later["move"].sel(step=[0, 5, 10]).isnull().all()
    np.testing.assert_allclose(later["move"][..., -1], whole.data["move"][..., -1], rtol=1e-3)
    merged = jaxrace.merge(whole, race(VALLEY, FIELD, steps=20, seeds=[1], record=[5, 10]))
    assert "move" not in merged.data


def test_a_picture_shows_it_and_it_never_ranks():
    result = race(VALLEY, FIELD, steps=20, record=4, watch=everything)
    line = result.plot.curves("SGD", metric="move").lines[0]
    assert line.get_xdata().tolist() == [5, 10, 15, 20]
    np.testing.assert_array_equal(line.get_ydata(), result.data["move"][5, 0, 1:])
    with pytest.raises(ValueError, match="watched value never ranks"):
        result.leaderboard("move")


@pytest.mark.parametrize(
    ("watch", "error", "message"),
    [
        (lambda s: {"x": "high"}, TypeError, "'x' must be a real number.*not str"),
        (lambda s: {"x": {"w": s.loss}}, TypeError, "'x' must be a real number.*not dict"),
        (lambda s: {"x": s.loss * 1j}, TypeError, "not complex"),
        (lambda s: s.loss, TypeError, "must return a dict"),
        (lambda s: {"x": s.gradient}, AttributeError, "shown step, params, grads"),
        (lambda s: {"loss": s.loss}, ValueError, "watched value 'loss' has the same name"),
        (lambda s: {"learning_rate": 1}, ValueError, "same name as the argument"),
        (lambda s: {"x": jnp.zeros(len(s.opt_state[0]))}, ValueError, r"shape \(3,\) in some"),
        (lambda s: {"x": jnp.zeros((2**20, 2**10))}, MemoryError, "watched value 'x', of shape"),
        ({"x": abs}, TypeError, "watch must be a function"),
    ],
)
def test_what_is_refused(watch, error, message):
    with pytest.raises(error, match=message):
        race(VALLEY, FIELD, steps=1000, seeds=99, watch=watch)
