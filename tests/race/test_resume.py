"""A resumed race equals an unbroken one, and a branch equals a plain loop that changes course."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from race.helpers import lanes_path, losses, plain_loop, plain_path, rosenbrock, tiled

import jaxrace
from jaxrace import Problem, axis, problems, race, sweep
from jaxrace._runtime import machine
from jaxrace._runtime.block import Block

NOISY, START = problems.rosenbrock(noise=0.5), (-1.5, 2.0)
SMOOTH = Problem.from_function(rosenbrock, START)
ADAM = {"Adam": sweep(optax.adam, learning_rate=[0.01, 0.1])}
ROWS = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
FIT = Problem.from_data(
    lambda w, x: ((x @ w - 1) ** 2).mean(),
    lambda key: jax.random.normal(key, (3,)),
    ROWS,
    batch_size=7,
    split=(0.8, 0.2),
)
FIELD = {
    "SGD": sweep(optax.sgd, learning_rate=[1e-4, 3e-3, 1e12], momentum=[None, 0.5]),
    "noisy": optax.noisy_sgd(1e-4, key=jax.random.key(1)),
    "Adam": jaxrace.adam(jaxrace.schedules.warmup_cosine(0.1, 5, 30)),
}


def assert_same_runs(found, expected):
    xr.testing.assert_allclose(
        found.data.drop_vars("state", errors="ignore"), expected.data, rtol=1e-9
    )


@pytest.mark.parametrize("path", [lanes_path, plain_path])
@pytest.mark.parametrize(
    ("problem", "target"), [(NOISY, 6.0), (FIT, 1.5)], ids=["function", "data"]
)
def test_in_three_legs_as_in_one(problem, target, path, tmp_path, x64):
    settings = {"seeds": [3, 1, 8], "record": "all", "target": target}
    whole = race(problem, FIELD, steps=30, keep="path", **settings)
    assert (whole.data["diverged_at"] >= 0).any()
    assert np.isfinite(whole.data["steps_to_target"]).any()
    race(problem, FIELD, steps=2, keep=("path", "state"), **settings).save(tmp_path / "trunk.nc")
    with path(), tiled():
        trunk = jaxrace.load(tmp_path / "trunk.nc")
        second = race(problem, FIELD, steps=19, keep=("path", "state"), resume=trunk, **settings)
    assert_same_runs(race(problem, FIELD, steps=30, keep="path", resume=second, **settings), whole)


def test_a_line_search_goes_on_counting_its_gradients(x64):
    trunk = race(SMOOTH, optax.lbfgs(), steps=5, keep=("path", "state"))
    found = race(SMOOTH, optax.lbfgs(), steps=12, resume=trunk)
    assert_same_runs(found, race(SMOOTH, optax.lbfgs(), steps=12))
    assert found.data["gradient_evaluations"] > trunk.data["gradient_evaluations"] > 5


def test_a_dead_run_reaches_no_loop_after_a_resume():
    def f(p):  # It would never end for infinity.
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, jnp.abs(p))

    problem = Problem.from_function(f, 0.5, gradient=lambda p: -p)
    entry = sweep(optax.sgd, learning_rate=[1e-3, 1e30])
    found = race(problem, entry, steps=9, resume=race(problem, entry, steps=4, keep="state"))
    assert found.data["diverged_at"].values.ravel().tolist() == [-1, 2]


def test_branches_equal_plain_loops_and_cost_the_trunk_once(monkeypatch, x64):
    def cooled(rate, decay):
        return optax.adam(optax.linear_schedule(rate, 0, decay, transition_begin=20))

    steady = sweep(lambda rate: optax.adam(optax.constant_schedule(rate)), rate=[0.01, 0.05, 0.1])
    trunk = race(SMOOTH, {"Adam": steady}, steps=20, keep="state")
    firsts, advance = [], Block.advance
    monkeypatch.setattr(Block, "advance", lambda *a: firsts.append(a[2].first) or advance(*a))
    branches = sweep(cooled, decay=[2, 5, 10], rate=[0.1, 0.01])
    result = race(SMOOTH, {"Adam": branches}, steps=30, resume=trunk)
    assert set(firsts) == {20}
    for config in range(branches.size):
        expected, params = plain_loop(rosenbrock, START, cooled(**branches.arguments(config)), 30)
        np.testing.assert_allclose(losses(result)[config, 0], expected, rtol=1e-5)
        np.testing.assert_allclose(result.final_params(config=config), params, rtol=1e-5)


def test_runs_that_differ_only_by_their_past_stay_apart(x64):
    """The new step treats all runs alike, but they begin at different places."""

    def first(rate):
        return optax.sgd(rate)

    trunk = race(SMOOTH, {"SGD": sweep(first, rate=[1e-4, 1e-3])}, steps=5, keep="state")
    later = sweep(lambda rate: optax.sgd(5e-4), rate=[1e-4, 1e-3])
    found = race(SMOOTH, {"SGD": later}, steps=9, resume=trunk)
    for config, rate in enumerate([1e-4, 1e-3]):
        _, middle = plain_loop(rosenbrock, START, first(rate), 5)
        expected, _ = plain_loop(rosenbrock, middle, optax.sgd(5e-4), 4)
        np.testing.assert_allclose(losses(found)[config, 0, 5:], expected, rtol=1e-9)


def test_seeds_that_a_random_trunk_parted_stay_apart():
    def shaken(size):
        return lambda entry, x, key: x + size * jax.random.normal(key) if entry["shakes"] else x

    walk = Problem.from_step(lambda entry, key: 0.0, shaken(1.0), lambda x, key: x)
    trunk = race(walk, {"walk": {"shakes": True}}, steps=3, seeds=4, keep="state")
    found = race(walk, {"walk": {"shakes": False}}, steps=6, seeds=4, resume=trunk)
    assert len(set(losses(found)[0, :, -1])) == 4
    np.testing.assert_array_equal(losses(found)[..., -1], losses(trunk)[..., -1])


def test_some_seeds_and_values_on_several_problems(x64):
    suite = {"bowl": problems.bowl(noise=1), "valley": sweep(problems.rosenbrock, noise=[0.1, 1])}
    schedules = [optax.constant_schedule(0.1), optax.constant_schedule(0.2)]
    trunk = race(
        suite, sweep(optax.adam, learning_rate=axis(schedules)), steps=4, seeds=5, keep="state"
    )
    part = sweep(optax.adam, learning_rate=axis(schedules[1:]))
    found = race(suite, part, steps=9, seeds=[4, 2], resume=trunk)
    assert_same_runs(found, race(suite, part, steps=9, seeds=[4, 2], keep="none"))


def test_a_resumed_race_with_a_checkpoint(tmp_path):
    trunk, other = (race(NOISY, ADAM, steps=n, seeds=2, keep="state") for n in (4, 5))
    expected = race(NOISY, ADAM, steps=9, seeds=2, resume=trunk).data
    for _ in range(2):
        found = race(NOISY, ADAM, steps=9, seeds=2, resume=trunk, checkpoint=tmp_path)
        xr.testing.assert_identical(found.data, expected)
    with pytest.raises(ValueError, match=r"different race.*resume"):
        race(NOISY, ADAM, steps=9, seeds=2, resume=other, checkpoint=tmp_path)


def test_merge_tells_a_branch_from_a_run_that_never_changed():
    trunk = race(NOISY, {"Adam": optax.adam(0.1)}, steps=4, keep="state")
    for rate, is_same in [(0.1, True), (0.2, False)]:
        entries = {"Adam": optax.adam(rate)}
        pair = race(NOISY, entries, steps=9, resume=trunk), race(NOISY, entries, steps=9, seeds=[1])
        if is_same:
            assert jaxrace.merge(*pair).data.sizes["seed"] == 2
        else:
            with pytest.raises(ValueError, match="not the same optimizer"):
                jaxrace.merge(*pair)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"problem": problems.rosenbrock(noise=0.4)}, "another problem"),
        ({"seeds": 3}, "did not run these seeds: 2"),
        ({"steps": 4}, "took 4 steps already"),
        ({"target": 1.0}, "did not look for 1.0"),
        ({"keep": "path"}, "kept no paths"),
        ({"entries": {"adam": ADAM["Adam"]}}, "no entry 'adam'.*Adam"),
        ({"entries": {"Adam": optax.adam(0.1)}}, "swept .*learning_rate"),
        ({"entries": {"Adam": sweep(optax.adam, learning_rate=[0.2])}}, "learning_rate=0.2"),
        ({"entries": {"Adam": sweep(optax.lion, learning_rate=[0.1])}}, "another form.*lacks.*nu"),
    ],
)
def test_what_does_not_match_is_refused_with_its_cause(change, cause, compiles):
    trunk = race(NOISY, ADAM, steps=4, seeds=2, keep="state")
    compiles.clear()
    with pytest.raises(ValueError, match=f"Cannot resume.*{cause}"):
        race(**{"problem": NOISY, "entries": ADAM, "steps": 9, "resume": trunk, **change})
    assert not compiles


def test_only_a_result_with_its_state_can_be_resumed():
    with pytest.raises(ValueError, match="kept no state"):
        race(NOISY, ADAM, steps=9, resume=race(NOISY, ADAM, steps=4))
    with pytest.raises(TypeError, match=r"jaxrace\.load"):
        race(NOISY, ADAM, steps=9, resume="trunk.nc")


def test_the_survivors_of_cut_short_go_on_and_end_as_unbroken_runs(x64):
    entry = sweep(optax.adam, learning_rate=jaxrace.log_grid(1e-3, 1, 16))
    tuning = jaxrace.tune(NOISY, entry, steps=90, seeds=2, cut_short=True, widen=False)
    paused = 2 * (16 * 10 + 8 * 20 + 4 * 60)
    probes = 2 * 2 * 90  # at most
    assert paused <= tuning.steps_run <= paused + probes
    assert (tuning.steps_run - paused) % 90 == 0
    whole = race(NOISY, optax.adam(**tuning.best()), steps=90, seeds=2)
    assert tuning.leaderboard()["loss"].item() == pytest.approx(losses(whole)[0, :, -1].mean())


def test_survivors_whose_states_change_form_or_do_not_fit_start_again(monkeypatch):
    """Among floats, ints are traced as floats; the survivors here are all ints."""
    walk = Problem.from_step(lambda e, key: e["x"], lambda e, x, key: x, lambda x, key: 1.0 * x)
    entry = sweep(dict, x=[1, 2, 3, 4, 5.5, 6.5, 7.5, 8.5])
    assert jaxrace.tune(walk, entry, steps=9, cut_short=True, widen=False).best() == {"x": 1}

    wide = Problem.from_function(lambda p: (p**2).sum(), np.ones(10_000, np.float32))
    monkeypatch.setattr(machine, "host_memory", lambda: 2_000_000)
    rates = sweep(optax.sgd, learning_rate=jaxrace.grid(0.02, 0.8, 40))
    assert jaxrace.tune(wide, rates, steps=9, cut_short=True).best()[
        "learning_rate"
    ] == pytest.approx(0.5, abs=0.05)
