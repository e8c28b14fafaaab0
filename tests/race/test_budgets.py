"""Unequal budgets, `given`, targets on any metric, stopping, and costs. Mostly on x², where
gradient descent at the rate r gives x = (1 - 2r)^t."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from race.helpers import ON_EVERY_PATH, in_slices, rosenbrock

import jaxrace
from jaxrace import Problem, given, race, schedules, sweep

SQUARE = Problem.from_function(lambda x: x**2, 1.0)
RATES = np.array([0.01, 0.05, 0.2, 1e20])
SGD = sweep(optax.sgd, learning_rate=RATES)


def point(steps):
    return (1 - 2 * RATES[:3, None]) ** steps


def line(batch_size, level=1.0):
    data = np.full(64, level, np.float32)
    return Problem.from_data(lambda w, x: jnp.mean((w - x) ** 2), 0.0, data, batch_size=batch_size)


@ON_EVERY_PATH
def test_a_run_ends_at_its_own_budget_and_keeps_its_values(path):
    with path():
        result = race(SQUARE, {"a": SGD, "b": SGD}, steps={"a": 7, "b": 30}, record=3, seeds=2)
    data = result.data
    assert data["step"].values.tolist() == [0, 2, 5, 7, 10, 20, 30]
    for first, budget in ((0, 7), (4, 30)):
        expected = point(np.minimum(data["step"].values, budget))
        np.testing.assert_allclose(data["loss"][first : first + 3, 1], expected**2, rtol=1e-4)
        np.testing.assert_allclose(data["params"][first : first + 3, 1, :, 0], expected, rtol=1e-4)
        assert np.isinf(data["loss"][first + 3, :, 1:]).all()
    assert result.leaderboard()["step_budget"].to_dict() == {"b": 30, "a": 7}
    assert result.plot.curves("a").lines[0].get_xdata().tolist() == [0, 2, 5, 7]


def test_no_step_is_taken_beyond_a_budget_or_a_stop():
    calls = []

    def f(x):
        jax.debug.callback(lambda: calls.append(1))
        return x**2

    counted, sgd = Problem.from_function(f, 1.0), optax.sgd(0.25)
    race(counted, {"a": sgd, "b": sgd}, steps={"a": 5, "b": 200}, record=1)
    jax.effects_barrier()
    assert 205 <= len(calls) <= 215
    calls.clear()
    race(counted, sgd, steps=10_000, record=1, target=1e-3, stop=True)
    jax.effects_barrier()
    assert 5 <= len(calls) <= 12


def test_budgets_and_given_values_follow_the_problem():
    def cooling(learning_rate, total_steps, level):
        return optax.sgd(schedules.linear(learning_rate / level, 0, total_steps))

    entry = sweep(
        cooling, learning_rate=[0.1, 0.2], total_steps=given("steps"), level=given("level")
    )
    lines = sweep(line, batch_size=[4, 16], level=[1.0, 2.0])
    result = race(lines, entry, steps=lambda batch_size: 64 // batch_size)
    for problem, (steps, level) in enumerate([(16, 1), (16, 2), (4, 1), (4, 2)]):
        left = level * np.prod(1 - 2 * 0.2 / level * (1 - np.arange(steps) / steps))
        np.testing.assert_allclose(result.data["loss"][problem, 1, 0, -1], left**2, rtol=1e-3)
    chosen = {"batch_size": 16, "level": 2}
    assert result.best(problem=chosen) == {"learning_rate": 0.2, "total_steps": 4, "level": 2.0}
    assert result.leaderboard()["batch_size"].tolist() == [4, 4, 16, 16]
    assert result.plot.curves(x="examples", problem=chosen).lines[0].get_xdata()[-1] == 64
    axes = result.plot.sensitivity(hue="level", problem={"batch_size": 4})
    drawn = {x.get_label(): x.get_ydata() for x in axes.lines}
    np.testing.assert_allclose(drawn["level=2"], result.data["loss"][1, :, 0, -1])
    with pytest.raises(ValueError, match="fits 2 problems"):
        result.best(problem={"level": 1})
    with pytest.raises(ValueError, match=r"No problem has level=3.*1\.0, 2\.0"):
        result.best(problem={"level": 3})


def test_a_budget_may_follow_an_entry_or_be_the_problems_own(tmp_path):
    result = race(SQUARE, SGD, steps=lambda learning_rate: max(1, round(1 / learning_rate)))
    np.testing.assert_allclose(
        result.data["loss"][:3, 0, -1:], point([[100], [20], [5]]) ** 2, 1e-4
    )
    np.testing.assert_allclose(result.final_params(config=1), 0.9**20, rtol=1e-5)
    own = {"short": replace(SQUARE, steps=3), "long": replace(SQUARE, steps=9)}
    result = race(own, sweep(lambda n: optax.sgd(0.1), n=given("steps")))
    np.testing.assert_allclose(result.data["loss"][:, 0, 0, -1], [0.8**6, 0.8**18], rtol=1e-5)
    result.save(tmp_path / "own.nc")
    assert jaxrace.load(tmp_path / "own.nc").best(problem="short") == {"n": 3}


@ON_EVERY_PATH
def test_unequal_budgets_go_on_from_their_own_ends(path):
    field = {"a": SGD, "b": SGD}
    with path():
        trunk = race(SQUARE, field, steps={"a": 4, "b": 20}, record=1, keep="state")
        data = race(SQUARE, field, steps={"a": 11, "b": 30}, record=1, resume=trunk).data
    assert data["step"].values.tolist() == [0, 4, 11, 20, 30]
    np.testing.assert_allclose(data["loss"][:3, 0], point([0, 4, 11, 11, 11]) ** 2, rtol=1e-4)
    np.testing.assert_allclose(data["loss"][4:7, 0], point([0, 4, np.nan, 20, 30]) ** 2, rtol=1e-4)


def test_given_values_do_not_count_when_resuming():
    def wsd(learning_rate, total_steps):
        return optax.sgd(schedules.wsd(learning_rate, 0, total_steps + 2, 2))

    entry = sweep(wsd, learning_rate=0.1, total_steps=given("steps"))
    longer = race(SQUARE, entry, steps=9, resume=race(SQUARE, entry, steps=4, keep="state"))
    np.testing.assert_allclose(longer.data["loss"][0, 0, -1], 0.8**18, rtol=1e-5)


@ON_EVERY_PATH
@pytest.mark.parametrize("target", [1e-2, ("grad_norm", 0.2), ("closeness", 0.9)])
def test_a_run_stops_at_the_step_at_which_it_arrives(path, target):
    problem = Problem.from_function(
        lambda x: x**2, 1.0, metrics={"closeness": (lambda x: 1 - abs(x), "higher")}
    )
    options = {"steps": 100, "record": [10, 50], "keep": ("path", "state")}
    with path():
        result = race(
            problem, SGD, **options, target=target, stop=True, watch=lambda s: {"at": s.step}
        )
    data = result.data.isel(seed=0)
    arrivals = np.array([[114], [22], [5]])  # the first t with |x| <= 0.1
    np.testing.assert_array_equal(data["steps_to_target"], [np.inf, 22, 5, np.inf])
    expected = point(np.minimum([0, 10, 50, 100], arrivals))
    np.testing.assert_allclose(data["loss"][:3], expected**2, rtol=1e-4)
    np.testing.assert_allclose(data["params"][:3, :, 0], expected, rtol=1e-4)
    np.testing.assert_array_equal(data["at"][:3, -1], [100, 10, np.nan])
    assert result.plot.curves(config=1).lines[0].get_xdata().tolist() == [0, 10, 22]


@ON_EVERY_PATH
def test_stopping_equals_a_race_of_that_length(path):
    """Also where every run has stopped early, and where a score reads the state's count."""
    moving = Problem.from_function(
        lambda p, step: rosenbrock(p) + 1 / (1 + step), (0, 0), noise=0.1
    )
    field = {
        "Adam": sweep(optax.adam, learning_rate=[0.02, 0.05]),
        "Free": optax.contrib.schedule_free_adamw(0.05),
        "L-BFGS": optax.lbfgs(),
    }
    with path():
        stopped = race(moving, field, steps=900, seeds=2, record=3, target=0.7, stop=True).data
        whole = race(moving, field, steps=100, seeds=2, record="all", target=0.7).data
    np.testing.assert_array_equal(stopped["steps_to_target"], whole["steps_to_target"])
    there = whole.sel(step=whole["steps_to_target"].astype(int))
    for name in ("loss", "params", "evaluations_so_far"):
        for step in (300, 900):
            np.testing.assert_allclose(stopped[name].sel(step=step), there[name], 2e-3, 1e-5)
    np.testing.assert_array_equal(stopped["gradient_evaluations"], whole["evaluations_to_target"])


def test_a_stopped_run_cannot_diverge_later_and_stays_stopped():
    options = {"target": 1e-2, "stop": True, "record": 2}
    wild = {"wild": optax.sgd(lambda t: jnp.where(t < 5, 0.2, 1e30)), "slow": optax.sgd(0.05)}
    trunk = race(SQUARE, wild, steps=10, keep="state", **options)
    data = race(SQUARE, wild, steps=40, resume=trunk, **options).data
    assert (data["diverged_at"] == -1).all()
    np.testing.assert_allclose(data["loss"][:, 0, -1], [0.6**10, 0.9**44], rtol=1e-4)
    with pytest.raises(ValueError, match="had stop=True"):
        race(SQUARE, wild, steps=40, resume=trunk, target=1e-2)


@ON_EVERY_PATH
def test_on_data_a_run_stops_at_a_record_point_and_each_problem_has_its_target(path):
    both = {"near": line(4), "far": line(4)}
    with path():
        target = {"near": 0.5, "far": ("loss", 1e-3)}
        data = race(both, optax.sgd(0.05), steps=60, record=6, target=target, stop=True).data
    assert data["steps_to_target"].values.ravel().tolist() == [10, 40]
    expected = 0.81 ** np.minimum(np.arange(0, 61, 10), [[10], [40]])
    np.testing.assert_allclose(data["loss"][:, 0, 0], expected, rtol=1e-3)


def test_an_interrupted_race_with_all_of_these_resumes_to_the_same_bits(tmp_path):
    def start(**more):
        field = {"a": sweep(optax.sgd, learning_rate=[1e-4, 1e-2]), "b": optax.adam(1e-4)}
        options = {"target": 0.1, "stop": True, "watch": lambda s: {"g": s.grads}, "record": 9}
        noisy = Problem.from_function(lambda x, key: (x + jax.random.normal(key) / 9) ** 2, 1.0)
        with in_slices(), jaxrace._runtime.plan.steered(store_seconds=0):
            return race(noisy, field, steps={"a": 900, "b": 400}, seeds=2, **options, **more)

    def interrupt(_):
        if any(tmp_path.glob("*running*.npz")):
            raise KeyboardInterrupt

    with pytest.raises(jaxrace.Interrupted):
        start(checkpoint=tmp_path, progress=interrupt)
    assert "Unfinished" in repr(jaxrace.load(tmp_path))
    assert start(checkpoint=tmp_path).data.identical(start().data)


def test_merging_keeps_budgets_and_refuses_two_for_one_configuration():
    def run(steps, **options):
        return race(SQUARE, dict.fromkeys(steps, SGD), steps=steps, record=1, **options)

    merged = jaxrace.merge(run({"a": 3, "b": 9}), run({"c": 9}))
    assert merged.leaderboard()["step_budget"].to_dict() == {"b": 9, "c": 9, "a": 3}
    with pytest.raises(ValueError, match="other steps"):
        jaxrace.merge(run({"a": 3, "b": 9}), run({"a": 4, "b": 9}, seeds=[1]))


def test_costs_count_the_products_and_time_a_step(tmp_path):
    x = np.random.default_rng(0).normal(size=(256, 100)).astype(np.float32)
    problem = Problem.from_data(
        lambda w, x: jnp.mean((x @ w - 1) ** 2), np.zeros((100, 100)), x, batch_size=128
    )
    result = race(problem, {"SGD": optax.sgd(0.1), "L-BFGS": optax.lbfgs()}, steps=10, record=2)
    result.save(tmp_path / "untimed.nc")
    before, costs = result.data.copy(deep=True), result.costs()
    assert costs.loc["SGD", "flops"] == pytest.approx(2 * 2 * 128 * 100 * 100, rel=0.03)
    assert np.isnan(costs.loc["L-BFGS", "flops"])
    assert (costs["seconds"] > 0).all()
    result.save(tmp_path / "timed.nc")
    loaded = jaxrace.load(tmp_path / "timed.nc")
    assert loaded.data.identical(before)
    assert loaded.costs().equals(costs)
    for x, each in (("seconds", costs.loc["SGD", "seconds"]), ("examples", 128)):
        np.testing.assert_allclose(
            loaded.plot.curves("SGD", x=x).lines[0].get_xdata()[-1], 10 * each
        )
    spent = loaded.plot.curves("L-BFGS", x="gradient_evaluations").lines[0].get_xdata()
    assert spent[-1] == result.data["gradient_evaluations"][1, 0] > 10
    with pytest.raises(ValueError, match="flops of 'L-BFGS' were not counted"):
        loaded.plot.curves(x="flops")
    with pytest.raises(ValueError, match=r"Call result\.costs\(\) before"):
        jaxrace.load(tmp_path / "untimed.nc").costs()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": None}, "steps= is needed"),
        ({"steps": lambda batchsize: 1}, "takes 'batchsize'.*Did you mean 'batch_size'"),
        ({"steps": lambda batch_size: 2 / batch_size}, r"steps\(batch_size=4\) must be a positive"),
        ({"steps": {"SGD": 1, "sdg": 1}}, "'sdg', which is no entry"),
        ({"steps": {}}, "lacks 'SGD'"),
        ({"entries": sweep(optax.sgd, learning_rate=given("rate"))}, r"given\('rate'\) names no"),
        ({"problem": sweep(line, batch_size=given("steps"))}, "is for entries"),
        ({"target": ("los", 1)}, "no metric 'los' to aim at.*Did you mean 'loss'"),
        ({"target": ("grad_norm", 1)}, "built in only for functions"),
        ({"target": ("loss", "low")}, "value of target must be a number"),
        ({"target": {"line": 1}}, "target must be a number"),
        ({"stop": True}, "needs a target"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        race(**{"problem": line(4), "entries": {"SGD": SGD}, "steps": 5, **options})
