import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import xarray as xr
from race.helpers import losses, plain_loop, plain_path, rosenbrock, tiled

import jaxrace
from jaxrace import Problem, axis, log_grid, problems, race, sweep
from jaxrace._runtime.block import Block

NOISY = problems.rosenbrock(noise=0.5)
SQUARE = Problem.from_function(lambda p: (p**2).sum(), (1.0,))


def test_each_configuration_matches_a_plain_loop():
    entries = {
        "Adam": sweep(optax.adam, learning_rate=[0.01, 0.1], b1=[0.5, 0.9]),
        "Momentum": jaxrace.momentum(1e-4),
    }
    result = race(Problem.from_function(rosenbrock, (-1.5, 2)), entries, steps=30)
    optimizers = [optax.adam(rate, b1) for rate in (0.01, 0.1) for b1 in (0.5, 0.9)]
    for config, optimizer in enumerate([*optimizers, optax.sgd(1e-4, 0.9)]):
        expected, end = plain_loop(rosenbrock, (-1.5, 2), optimizer, 30)
        np.testing.assert_allclose(losses(result)[config, 0], expected, rtol=2e-4)
        np.testing.assert_allclose(result.final_params(config=config), end, rtol=1e-4)


@pytest.mark.parametrize(("rates", "seeds"), [(700, 5), (3, 150)])
def test_every_plan_gives_the_same_race(rates, seeds, x64):
    entries = {
        "Adam": sweep(optax.adam, learning_rate=log_grid(1e-3, 0.1, rates)),
        "SGD": sweep(jaxrace.sgd, learning_rate=log_grid(1e-4, 10, rates - 1)),
    }
    settings = {"steps": 23, "seeds": seeds, "record": [1, 2, 3, 17], "keep": "path", "target": 7}
    with plain_path():
        expected = race(NOISY, entries, **settings).data
    with tiled(call_seconds=1e-5):
        found = race(NOISY, entries, **settings).data
    stable = expected["learning_rate"] < np.where(expected["entry"] == "SGD", 1e-3, 1)
    xr.testing.assert_allclose(found.sel(config=stable), expected.sel(config=stable), rtol=1e-8)
    np.testing.assert_array_equal(found["diverged_at"][-1], expected["diverged_at"][-1])
    assert np.isinf(found["loss"][-1, :, -1]).all()


def test_the_same_call_gives_the_same_bits_in_another_process():
    code = """if True:
        import hashlib, jaxrace
        entries = jaxrace.presets.classic_entries(jaxrace.log_grid(1e-4, 1, 9))
        result = jaxrace.race(jaxrace.problems.rosenbrock(noise=0.5), entries, steps=300, seeds=9)
        found = hashlib.sha256(result.data["loss"].values).hexdigest()
        found += result.data.attrs["problem_digest"] + result.data.attrs["entry_digests"]
    """
    here = {}
    exec(code, here)
    there = subprocess.check_output([sys.executable, "-c", code + "\nprint(found)"], text=True)
    assert there.strip() == here["found"]


class TestDivergence:
    RATES = (0.1, 1e6, 0.25)

    def test_it_is_recorded_from_its_first_step_and_harms_no_other_run(self):
        result = race(SQUARE, sweep(optax.sgd, learning_rate=list(self.RATES)), steps=10, record=2)
        # Each step multiplies the loss by 4e12, and float32 ends at 3e38.
        np.testing.assert_array_equal(result.data["diverged_at"], [[-1], [4], [-1]])
        expected = [[1, 0.8**10, 0.8**20], [1, np.inf, np.inf], [1, 0.5**10, 0.5**20]]
        np.testing.assert_allclose(losses(result)[:, 0], expected, rtol=1e-5)
        assert np.isnan(result.data["params"][1, 0, 1:]).all()
        assert result.best() == {"learning_rate": 0.25}

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_a_run_that_recovers_stays_diverged_and_never_reaches_its_target(self, bad):
        problem = Problem.from_function(lambda p: p[0] + jnp.where(p[0] == 7, bad, 0), [10])
        data = race(problem, optax.sgd(1.0), steps=9, record=[2, 5], target=4).data
        np.testing.assert_array_equal(data["loss"][0, 0], [10, 8, np.inf, np.inf])
        assert (data["diverged_at"].item(), data["steps_to_target"].item()) == (3, np.inf)
        alone = jaxrace.run(problem, optax.sgd(1.0), jax.random.key(0), steps=4)
        assert (alone.loss.tolist(), alone.diverged_at) == ([10, 9, 8, np.inf, np.inf], 3)

    def test_a_batch_that_fails_at_the_edge_of_a_slice_of_time(self, monkeypatch):
        def factory(bad):
            def loss(p, count, batch, key):  # Only training fails, and only at one step.
                return p**2 * jnp.where((key is not None) & (count == bad), jnp.inf, 1), count + 1

            return Problem.from_model(loss, (1.0, 0.0), np.ones(2))

        firsts, advance = set(), Block.advance
        monkeypatch.setattr(Block, "advance", lambda *a: firsts.add(a[2].first) or advance(*a))
        with tiled(call_seconds=1e-8):
            result = race(sweep(factory, bad=range(1, 40)), optax.sgd(0.1), steps=40, keep="path")
        assert len(firsts) > 2
        after = np.arange(41) >= np.arange(1, 40)[:, None]
        np.testing.assert_array_equal(np.isinf(result.data["loss"][:, 0, 0]), after)
        np.testing.assert_array_equal(np.isnan(result.data["params"][:, 0, 0, :, 0]), after)

    def test_the_last_step_counts(self):
        assert race(SQUARE, optax.sgd(1e6), steps=4).data["diverged_at"].item() == 4

    def test_no_more_work_goes_to_a_block_that_has_all_diverged(self, monkeypatch):
        calls, advance = [], Block.advance
        monkeypatch.setattr(Block, "advance", lambda *a: calls.append(1) or advance(*a))
        data = race(SQUARE, optax.sgd(1e6), steps=10**9, record=1000).data
        assert len(calls) == 1
        assert np.isinf(data["loss"][0, 0, 1:]).all()

    def test_a_metric_takes_its_worst_value(self):
        problem = Problem.from_data(
            lambda w, x: ((x @ w) ** 2).mean(),
            jnp.ones(2),
            np.eye(2),
            metrics={"accuracy": lambda w, x: (w.argmax() == 0) * 1.0},
        )
        accuracy = race(problem, optax.sgd(1e9), steps=6).data["accuracy"]
        assert accuracy.values[0, 0, [0, -1]].tolist() == [1, -np.inf]


def test_a_target_is_resolved_at_every_step_and_at_the_scored_point():
    entries = {"SGD": optax.sgd(0.25), "Slow": optax.sgd(1e-6), "Nesterov": jaxrace.nesterov(0.1)}
    every = race(SQUARE, entries, steps=30).data["loss"][:, 0].values
    found = race(SQUARE, entries, steps=30, record=1, target=0.01).data["steps_to_target"]
    assert found.values.ravel().tolist() == [4, np.inf, np.argmax(every[2] <= 0.01)]


class TestWhatIsStored:
    @pytest.mark.parametrize(
        ("record", "expected"),
        [
            (2, [0, 5, 10]),
            (3, [0, 3, 7, 10]),
            ([7, 2, 2], [0, 2, 7, 10]),
            (99, range(11)),
            ("all", range(11)),
        ],
    )
    def test_record(self, record, expected):
        data = race(SQUARE, optax.sgd(0.25), steps=10, record=record).data
        assert data["step"].values.tolist() == list(expected)
        np.testing.assert_array_equal(data["loss"][0, 0], 0.25 ** np.array(expected))

    def test_a_large_race_thins_its_records_and_keeps_no_parameters(self):
        data = race(SQUARE, sweep(optax.sgd, learning_rate=log_grid(1e-3, 1, 300)), steps=1e5).data
        assert (data.sizes["step"], "params" in data) == (101, False)

    def test_final_params_runs_again_to_the_very_same_bits(self, compiles):
        entry = sweep(jaxrace.rmsprop, learning_rate=log_grid(1e-3, 1, 100))
        with tiled():
            kept, bare = (race(NOISY, entry, steps=200, seeds=6, keep=k) for k in ("final", "none"))
        compiles.clear()
        for config, seed in [(0, 0), (99, 5), (70, 3)]:
            expected = kept.data["final_params"].sel(config=config, seed=seed)
            np.testing.assert_array_equal(bare.final_params(config=config, seed=seed), expected)
        assert not compiles

    def test_seeds_are_copies_when_nothing_is_random(self):
        data = race(SQUARE, optax.sgd(0.25), steps=3, seeds=[4, 9], keep="final").data
        assert data.attrs["deterministic"]
        np.testing.assert_array_equal(data["final_params"], [[[0.125], [0.125]]])
        assert not race(NOISY, optax.sgd(1e-3), steps=3).data.attrs["deterministic"]


class TestPrecision:
    def test_complex_parameters_descend(self):
        problem = Problem.from_function(lambda z: jnp.abs(z) ** 2, 3 + 4j)
        assert race(problem, optax.sgd(0.25), steps=1).final_params() == pytest.approx(1.5 + 2j)

    @pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
    def test_half_precision_learns_at_small_rates_and_keeps_its_dtype(self, dtype):
        problem = Problem.from_function(lambda p: (p**2).sum(), jnp.ones(2, dtype))
        result = race(problem, sweep(optax.sgd, learning_rate=[1e-4]), steps=1000)
        assert result.final_params().dtype == dtype
        assert losses(result)[0, 0, -1] == pytest.approx(2 * (1 - 2e-4) ** 2000, rel=0.02)

    def test_float32_parameters_stay_so_under_x64(self, x64):
        problem = Problem.from_function(rosenbrock, np.float32([0, 0]), noise=0.1)
        result = race(problem, sweep(optax.adam, learning_rate=[0.1, 0.2]), steps=3)
        assert result.final_params().dtype == np.float32

    def test_the_callers_float64_holds_in_every_worker(self):
        with jax.enable_x64(True), tiled():
            result = race(
                SQUARE, sweep(optax.sgd, learning_rate=log_grid(1e-12, 1e-11, 999)), steps=1
            )
        np.testing.assert_allclose(
            1 - losses(result)[:, 0, 1], 4 * result.data["learning_rate"], rtol=1e-3
        )
        assert result.final_params().dtype == np.float64

    def test_a_swept_value_that_float32_would_round_to_one_is_refused(self):
        entry = sweep(jaxrace.adam, learning_rate=1.0, b2=[0.9, 1 - 1e-8])
        with pytest.raises(ValueError, match=r"b2=0.99999999 .* float64"):
            race(SQUARE, entry, steps=1)
        with jax.enable_x64(True):
            np.testing.assert_allclose(
                race(SQUARE, entry, steps=1).data["params"][:, 0, 1], 0, atol=1e-7
            )

    def test_strict_promotion_settings_are_no_obstacle(self):
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            result = race(NOISY, sweep(jaxrace.adam, learning_rate=[0.1, 0.3]), steps=7, target=0)
        assert np.isfinite(losses(result)).all()


class TestProblemDimension:
    def test_a_sweep_over_starts_and_noise(self):
        starts = np.array([[1.0, 2.0], [-3.0, 0.5], [0.0, 1.0]])
        many = sweep(problems.bowl, start=axis(starts), noise=[0.0, 0.5])
        entry = sweep(optax.adam, learning_rate=[0.1, 0.2])
        data = race(many, entry, steps=10, seeds=2).data
        assert data["loss"].dims == ("problem", "config", "seed", "step")
        for index in (0, 3, 5):
            one = problems.bowl(start=starts[index // 2], noise=[0.0, 0.5][index % 2])
            expected = race(one, entry, steps=10, seeds=2).data["loss"]
            np.testing.assert_allclose(data["loss"][index], expected, rtol=1e-5)

    def test_a_suite_of_unlike_problems(self):
        fitted = Problem.from_data(
            lambda w, x: ((x - w) ** 2).mean(), 0.0, np.ones(10), split=(0.5, 0.5)
        )
        result = race({"square": SQUARE, "fit": fitted}, optax.sgd(0.25), steps=2, seeds=2)
        np.testing.assert_allclose(losses(result)[:, 0, 1], [[1, 0.25, 0.0625]] * 2)
        assert np.isnan(result.data["val_loss"].sel(problem="square")).all()
        assert result.final_params(problem="fit") == 0.75
        with pytest.raises(ValueError, match="problem="):
            result.best()


def test_other_libraries_types_work_where_the_plain_ones_do(tmp_path):
    plain = race(
        NOISY, sweep(optax.sgd, learning_rate=[1e-4, 1e-3]), steps=10, seeds=[1, 2], record=[5]
    )
    for rates, steps, seeds, record in [
        (jnp.array([1e-4, 1e-3]), np.int64(10), range(1, 3), jnp.array([5])),
        (pd.Series([1e-4, 1e-3], index=[7, 3]), 1e1, pd.Series([1, 2]), np.int8(2)),
        ([np.float32(1e-4), jnp.array(1e-3)], jnp.array(10), np.array([1.0, 2.0]), (5,)),
    ]:
        other = race(
            NOISY, sweep(optax.sgd, learning_rate=rates), steps=steps, seeds=seeds, record=record
        )
        xr.testing.assert_identical(other.data, plain.data)
    plain.save(tmp_path / "race.nc")
    xr.testing.assert_identical(jaxrace.load(tmp_path / "race.nc").data, plain.data)


def test_data_is_an_argument_and_is_not_copied_for_each_run():
    table = np.random.default_rng(0).normal(size=(20_000, 100)).astype(np.float32)  # 8 MB
    problem = Problem.from_function(
        lambda p: (p * table.mean(0)).sum() + table[0] @ p**2, np.ones(100)
    )
    rates = sweep(optax.sgd, learning_rate=log_grid(1e-4, 1e-2, 256))
    (compiled,) = jaxrace.plan(problem, rates, steps=2).compile()
    assert len(compiled.as_text()) < 500_000
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * table.nbytes


def test_a_black_box_runs_through_a_callback():
    def black_box(p):
        return jax.pure_callback(
            lambda x: np.sum(np.square(x)), jax.ShapeDtypeStruct((), p.dtype), p
        )

    problem = Problem.from_function(
        black_box, (1.0, 2.0), gradient=problems.central_difference(black_box)
    )
    result = race(problem, sweep(optax.sgd, learning_rate=[0.1, 0.25]), steps=2)
    np.testing.assert_allclose(losses(result)[:, 0, -1], [5 * 0.8**4, 5 * 0.5**4], rtol=1e-3)


def test_races_in_several_threads_share_programs_safely():
    results = {}

    def work(rate):
        results[rate] = losses(
            race(SQUARE, sweep(optax.rmsprop, learning_rate=[rate, 1]), steps=11)
        )

    threads = [threading.Thread(target=work, args=(rate,)) for rate in (0.1, 0.2, 0.3, 0.4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for rate in (0.1, 0.2, 0.3, 0.4):
        assert results[rate][0, 0, 1] == pytest.approx((1 - rate / 0.1**0.5) ** 2, rel=1e-4)


def test_importing_and_racing_change_no_global_setting():
    code = """if True:
        import os, sys, jax, optax, matplotlib
        def state():
            return dict(jax.config.values), dict(os.environ), dict(matplotlib.rcParams)
        jax.devices(), matplotlib.pyplot.figure() if __import__("matplotlib.pyplot") else None
        before, loaded = state(), set(sys.modules)
        import jaxrace
        heavy = {"xarray", "pandas", "h5py", "tqdm", "sklearn", "scipy.stats", "chex"}
        assert not heavy & (set(sys.modules) - loaded), heavy & set(sys.modules)
        jaxrace.presets.classic_race().plot.paths()
        assert state() == before
    """
    subprocess.run(
        [sys.executable, "-c", code], check=True, env={**os.environ, "MPLBACKEND": "Agg"}
    )


class TestProgress:
    def test_a_function_hears_the_share_that_is_done(self):
        heard = []
        race(SQUARE, optax.sgd(1e-9), steps=10**8, record=1, progress=heard.append)
        assert heard == sorted(heard)
        assert 0 == heard[0] < heard[-2] <= heard[-1] == 1
        race(SQUARE, optax.sgd(0.1), steps=1, progress=(short := []).append)
        assert short[-1] == 1

    def test_a_bar_appears_when_asked_for_or_after_a_wait_in_a_terminal(self, capsys, monkeypatch):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        race(SQUARE, optax.sgd(0.25), steps=3, progress=True)
        assert "%|" in capsys.readouterr().err
        monkeypatch.setattr("jaxrace._progress._DELAY_SECONDS", 1e9)
        race(SQUARE, optax.sgd(0.25), steps=3)
        assert capsys.readouterr().err == ""
        monkeypatch.setattr("jaxrace._progress._DELAY_SECONDS", 0)
        race(SQUARE, optax.sgd(0.25), steps=3, progress=False)
        assert capsys.readouterr().err == ""
        race(SQUARE, optax.sgd(0.25), steps=3)
        assert "%|" in capsys.readouterr().err


class TestRun:
    def test_it_can_be_jitted_and_vmapped_and_matches_the_race(self):
        def curve(rate, key):
            return jaxrace.run(NOISY, jaxrace.nesterov(rate), key, steps=20).loss

        keys, rates = jax.vmap(jax.random.key)(np.arange(3)), np.float32([1e-4, 2e-4])
        found = jax.jit(jax.vmap(jax.vmap(curve, (None, 0)), (0, None)))(rates, keys)
        expected = race(NOISY, sweep(jaxrace.nesterov, learning_rate=rates), steps=20, seeds=3)
        np.testing.assert_allclose(found, losses(expected), rtol=1e-4)

    def test_an_old_style_key_is_the_same_key(self):
        new, old = (
            jaxrace.run(NOISY, optax.sgd(1e-4), make(3), steps=1)
            for make in (jax.random.key, jax.random.PRNGKey)
        )
        np.testing.assert_array_equal(new.params, old.params)

    @pytest.mark.parametrize("key", [0, None, np.zeros((3, 2), np.uint32)])
    def test_what_is_not_one_key_is_refused(self, key):
        with pytest.raises(TypeError, match="one threefry key"):
            jaxrace.run(NOISY, optax.sgd(0.1), key, steps=1)

    def test_a_race_under_a_transformation_points_to_it(self):
        with pytest.raises(TypeError, match=r"jaxrace\.run"):
            jax.grad(lambda rate: race(SQUARE, optax.sgd(rate), steps=1))(0.1)
