"""Races of a user's own step, against NumPy loops, closed forms and `from_function`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from race.helpers import lanes_path, plain_path, rosenbrock

import jaxrace
from jaxrace import Problem, race, sweep

START = np.array([3.0, -4.0], np.float32)
RATES = [0.1, 0.3, 0.6]
SHRINK = {"shrink": sweep(dict, rate=RATES)}


def start(entry, key):
    return jnp.asarray(START)


def shrink(entry, x, key):
    return x - entry["rate"] * x


def square(x, key):
    return jnp.sum(x * x)


def whole(state):
    return state


def bowl(curvature=1.0, params=whole):
    def step(entry, x, key):
        return x - entry["rate"] * curvature * x

    return Problem.from_step(start, step, square, params=params)


def squares(rates, steps):
    """The closed form of `bowl`, by rate and step."""
    return 25 * (1 - np.asarray(rates))[..., None] ** (2 * np.asarray(steps))


def game(noise=0.0):
    """Its reward is minus `bowl`'s loss, and it has no score called loss."""

    def step(entry, x, key):
        moved = shrink(entry, x, key)
        return moved + noise * jax.random.normal(key, (2,)) if noise else moved

    def score(x, key):
        return {"across": x[0], "reward": -square(x, key), "size": jnp.abs(x).max()}

    better = {"reward": "higher", "size": "lower"}
    return Problem.from_step(start, step, score, better=better, params=whole)


def descent():
    def init(optimizer, key):
        x = jnp.array([-1.0, 1.5])
        return x, optimizer.init(x)

    def step(optimizer, state, key):
        x, inner = state
        updates, inner = optimizer.update(jax.grad(rosenbrock)(x), inner, x)
        return optax.apply_updates(x, updates), inner

    return Problem.from_step(init, step, lambda s, key: rosenbrock(s[0]), params=lambda s: s[0])


def close(actual, wanted, rtol=1e-4):
    np.testing.assert_allclose(actual, wanted, rtol=rtol, atol=1e-6)


@pytest.fixture(params=[lanes_path, plain_path])
def path(request):
    with request.param():
        yield


@pytest.fixture(scope="module")
def played():
    return race(game(), SHRINK, steps=8, target=-1.0)


def test_a_sweep_of_dicts_follows_a_numpy_loop(path):
    def step(entry, state, key):
        velocity = entry["beta"] * state["v"] - entry["rate"] * state["x"]
        return {"x": state["x"] + velocity, "v": velocity}

    problem = Problem.from_step(
        lambda entry, key: {"x": START, "v": np.zeros(2, np.float32)},
        step,
        lambda state, key: square(state["x"], key),
        params=lambda state: state["x"],
    )
    grid = race(problem, sweep(dict, rate=RATES, beta=[0.0, 0.5]), steps=6).grid()
    for rate in RATES:
        for beta in 0.0, 0.5:
            x, v, walk = START, 0.0, [START]
            for _ in range(6):
                v = beta * v - rate * x
                walk.append(x := x + v)
            run = grid.sel(rate=rate, beta=beta, seed=0)
            close(run["params"], walk)
            close(run["loss"], np.square(walk).sum(axis=1))


def test_optax_entries_race_as_on_the_same_function(path):
    entries = {"Adam": sweep(optax.adam, learning_rate=[0.01, 0.1]), "SGD": optax.sgd(1e-3, 0.9)}
    ours = race(descent(), entries, steps=20)
    theirs = race(Problem.from_function(rosenbrock, (-1.0, 1.5)), entries, steps=20)
    close(ours.data["loss"], theirs.data["loss"], 1e-3)
    close(ours.data["params"], theirs.data["params"], 1e-3)


def test_an_entry_may_be_a_number_a_function_or_hold_text():
    def step(entry, x, key):
        if isinstance(entry, dict):
            return x * (entry["rate"] if entry["rule"] == "keep" else 1 - entry["rate"])
        return entry(x) if callable(entry) else entry * x

    rules = sweep(dict, rule=["keep", "drop"], rate=0.25)
    entries = {"number": 0.5, "function": lambda x: 0.1 * x, "text": rules}
    result = race(Problem.from_step(start, step, square), entries, steps=2)
    close(result.data["loss"][:, 0], squares([0.5, 0.9, 0.75, 0.25], range(3)))


def test_a_sweep_of_problems_follows_the_closed_form(path):
    result = race(sweep(bowl, curvature=[0.5, 1.0, 1.5]), SHRINK, steps=4)
    close(result.data["loss"][:, :, 0], squares(np.outer([0.5, 1.0, 1.5], RATES), range(5)))


def test_a_swept_argument_may_need_its_value_only_beside_some_configurations():
    def make(curvature):
        def step(entry, x, key):
            scale = max(curvature, 1.0) if entry["rule"] == "clipped" else curvature
            return x - 0.1 * scale * x

        return Problem.from_step(start, step, square)

    rules = sweep(dict, rule=["plain", "clipped"])
    result = race(sweep(make, curvature=[0.5, 2.0]), rules, steps=2)
    close(result.data["loss"][:, :, 0], squares([[0.05, 0.1], [0.2, 0.2]], range(3)))


def test_each_problem_of_a_dict_is_ranked_by_its_own_score():
    result = race({"bowl": bowl(3.0), "game": game()}, SHRINK, steps=4)
    close(result.data["loss"].sel(problem="bowl")[:, 0], squares(np.multiply(3, RATES), range(5)))
    close(result.data["reward"].sel(problem="game")[:, 0], -squares(RATES, range(5)))
    assert result.best(problem="bowl") == {"rate": 0.3}
    assert result.best(problem="game") == {"rate": 0.6}
    assert "reward" in repr(result)


def test_own_steps_and_ordinary_problems_share_a_race():
    problems = {"own": descent(), "usual": Problem.from_function(rosenbrock, (-1.0, 1.5))}
    result = race(problems, sweep(optax.sgd, learning_rate=[1e-4, 1e-3, 1.0]), steps=10)
    own, usual = (result.data.sel(problem=name) for name in problems)
    close(own["loss"][:2], usual["loss"][:2], 1e-3)
    np.testing.assert_array_equal(own["diverged_at"], usual["diverged_at"])
    assert result.best(problem="own") == result.best(problem="usual")


def test_the_first_name_in_better_ranks_and_the_rest_are_recorded(played):
    close(played.data["reward"][:, 0], -squares(RATES, range(9)))
    close(played.data["across"][:, 0] ** 2, 9 / 25 * squares(RATES, range(9)))
    assert "loss" not in played.data
    assert played.best() == played.best(metric="size") == {"rate": 0.6}
    close(played.leaderboard()["reward"], -squares(0.6, [8]))
    close(played.table(steps=[2]).to_numpy(), [-squares(0.6, [2])])
    assert {"across", "reward", "size"} <= set(played.to_dataframe())
    with pytest.raises(ValueError, match=r"(?s)across.*better="):
        played.leaderboard("across")


def test_the_target_is_on_the_score_that_ranks(played):
    np.testing.assert_array_equal(played.data["steps_to_target"][:, 0], [np.inf, 5, 2])


@pytest.mark.parametrize(("size", "points"), [(2, 100), (10_000, 5)])
def test_only_a_dear_score_is_recorded_less_often(size, points):
    problem = Problem.from_step(start, shrink, lambda x, key: jnp.sin(x[0] * np.arange(size)).sum())
    assert race(problem, SHRINK, steps=200).data.sizes["step"] == points + 1


def test_a_run_diverges_when_its_ranking_score_stays_bad(path):
    def score(x, key):
        return {"reward": jnp.log(x), "other": jnp.nan}

    problem = Problem.from_step(
        lambda entry, key: 1.0, lambda e, x, key: x - e["rate"], score, better={"reward": "higher"}
    )
    result = race(problem, sweep(dict, rate=[0.1, 0.3]), steps=6)
    np.testing.assert_array_equal(result.data["diverged_at"][:, 0], [-1, 4])
    close(result.data["reward"][1, 0], [*np.log([1, 0.7, 0.4, 0.1]), *[-np.inf] * 3])


@pytest.mark.parametrize(("params", "diverged_at"), [(None, -1), (whole, 2)])
def test_only_the_parameters_must_stay_finite(params, diverged_at):
    problem = Problem.from_step(
        lambda entry, key: 1.0, lambda e, x, key: x * e, lambda x, key: 1 / x, params=params
    )
    assert race(problem, {"huge": 1e30}, steps=4).data["diverged_at"].item() == diverged_at


def test_keys_are_shared_by_entries_fresh_each_step_and_those_of_run(path):
    def score(x, key):
        return {"loss": x, "judge": jax.random.uniform(key)}

    problem = Problem.from_step(
        lambda entry, key: jax.random.uniform(key),
        lambda entry, x, key: jax.random.uniform(key) + entry["shift"],
        score,
    )
    data = race(problem, sweep(dict, shift=[0.0, 1.0]), steps=5, seeds=[0, 7]).data
    drawn, judge = data["loss"].values, data["judge"].values
    close(drawn[1] - [0, 1, 1, 1, 1, 1], drawn[0])
    assert (judge == judge[:1, :, :1]).all()
    assert len({*drawn[0].ravel(), *judge.ravel()}) == 2 * (6 + 1)
    alone = jaxrace.run(problem, {"shift": 0.0}, jax.random.key(7), steps=5)
    np.testing.assert_array_equal(alone.loss, drawn[0, 1])
    np.testing.assert_array_equal(alone.metrics["judge"], judge[0, 1])


def test_run_gives_the_ranking_score_and_can_be_differentiated():
    def reward(rate):
        return jaxrace.run(game(), {"rate": rate}, jax.random.key(0), steps=2).loss[-1]

    close(jax.grad(reward)(0.5), 100 * 0.5**3)


@pytest.mark.parametrize("keep", ["path", "final", "state", "none"])
def test_final_params_are_the_users_tree(keep, tmp_path):
    problem = bowl(params=lambda x: {"a": x[0], "b": x[1:]})
    result = race(problem, SHRINK, steps=3, keep=keep)
    result.save(tmp_path / "race.nc")
    for each in [result] if keep == "none" else [result, jaxrace.load(tmp_path / "race.nc")]:
        final = each.final_params(config={"rate": 0.3})
        close(final["a"], 3 * 0.7**3)
        close(final["b"], [-4 * 0.7**3])


def test_parameters_need_params():
    with pytest.raises(ValueError, match="params="):
        race(bowl(params=None), SHRINK, steps=3, keep="path")
    with pytest.raises(ValueError, match="params="):
        race(bowl(params=None), SHRINK, steps=3).final_params()


def test_entries_may_have_parameters_of_different_shapes():
    problem = Problem.from_step(
        lambda entry, key: jnp.ones(entry["width"]), shrink, square, params=whole
    )
    result = race(problem, sweep(dict, width=[2, 3], rate=0.5), steps=2)
    close(result.data["loss"][:, 0, -1], [2 / 16, 3 / 16])
    close(result.final_params(config={"width": 3}), [0.25] * 3)


def test_kept_parameters_come_back_in_their_own_entrys_tree():
    problem = Problem.from_step(
        lambda kind, key: kind([1.0, 2.0]), lambda e, s, key: s, lambda s, key: s[0], params=whole
    )
    result = race(problem, {"list": list, "tuple": tuple}, steps=1)
    assert result.final_params("list") == [1.0, 2.0]
    assert result.final_params("tuple") == (1.0, 2.0)


def test_a_saved_result_keeps_its_ranking(played, tmp_path):
    played.save(tmp_path / "race.nc")
    loaded = jaxrace.load(tmp_path / "race.nc")
    assert loaded.data.equals(played.data)
    assert loaded.leaderboard().equals(played.leaderboard())


def test_merged_races_equal_one_race():
    def run(rates, seeds, noise=0.1):
        return race(game(noise), {"shrink": sweep(dict, rate=rates)}, steps=4, seeds=seeds)

    together, first = run(RATES, [0, 1]), run(RATES, [0])
    for parts in (first, run(RATES, [1])), (run(RATES[:2], [0, 1]), run(RATES[2:], [0, 1])):
        merged = jaxrace.merge(parts)
        close(merged.data["reward"], together.data["reward"])
        assert merged.best() == together.best()
    other = race(game(0.2), {"other": {"rate": 0.5}}, steps=4)
    with pytest.raises(ValueError, match="problems"):
        jaxrace.merge([first, other])


def test_a_checkpoint_opens_resumes_and_refuses_another_step(tmp_path):
    first = race(bowl(), SHRINK, steps=4, checkpoint=tmp_path)
    again = race(bowl(), SHRINK, steps=4, checkpoint=tmp_path)
    for result in first, again, jaxrace.load(tmp_path):
        close(result.data["loss"][:, 0], squares(RATES, range(5)))
    with pytest.raises(ValueError, match="differ"):
        race(bowl(2.0), SHRINK, steps=4, checkpoint=tmp_path)


def test_a_resumed_race_equals_an_unbroken_one():
    trunk = race(game(0.1), SHRINK, steps=3, seeds=2, keep="state")
    resumed = race(game(0.1), SHRINK, steps=6, seeds=2, resume=trunk)
    close(resumed.data["reward"], race(game(0.1), SHRINK, steps=6, seeds=2).data["reward"])


def test_a_state_may_hold_keys_counts_none_and_functions(path):
    def init(entry, key):
        return {"key": jax.random.key(5), "count": 0, "sum": 0, "no": None, "f": jnp.abs}

    def step(entry, state, key):
        own, draw = jax.random.split(state["key"])
        total = state["sum"] + entry["rate"] * state["f"](jax.random.normal(draw))
        return {**state, "key": own, "count": state["count"] + 1, "sum": total}

    def score(state, key):
        return {"loss": state["sum"], "count": state["count"]}

    state = init(None, None)
    for _ in range(3):
        state = step({"rate": 0.3}, state, None)
    result = race(Problem.from_step(init, step, score, params=whole), SHRINK, steps=3)
    close(result.data["loss"][1, 0, -1], state["sum"])
    np.testing.assert_array_equal(result.data["count"][1, 0], range(4))
    final = result.final_params(config={"rate": 0.3})
    assert (final["key"], final["count"], final["no"]) == (state["key"], 3, None)


def test_a_state_may_hold_a_size_beside_a_count():
    def step(entry, state, key):
        total = state["sum"] + entry["rate"] * jnp.arange(state["size"]).sum() * state["count"]
        return {**state, "sum": total, "count": state["count"] + 1}

    problem = Problem.from_step(
        lambda entry, key: {"size": 4, "count": 0, "sum": 0}, step, lambda s, key: s["sum"]
    )
    wanted = np.outer(RATES, [0, 0, 6, 18])
    trunk = race(problem, SHRINK, steps=2, keep="state")
    close(race(problem, SHRINK, steps=3, resume=trunk).data["loss"][:, 0], wanted)
    close(jaxrace.run(problem, {"rate": 0.1}, jax.random.key(0), steps=3).loss, wanted[0])


def test_a_python_branch_on_a_count_is_refused_and_not_frozen():
    problem = Problem.from_step(
        lambda entry, key: (0, 5), lambda e, s, key: (s[0] + 1, 6 if s[0] else 5), lambda s, k: s[1]
    )
    with pytest.raises(jax.errors.TracerBoolConversionError):
        race(problem, SHRINK, steps=3)


def test_a_step_may_reset_a_leaf_to_a_python_number():
    problem = Problem.from_step(lambda e, key: np.float16(2.5), lambda e, x, key: 1, square)
    close(race(problem, SHRINK, steps=1).data["loss"][0, 0], [6.25, 1])


def test_x64_has_double_precision(path):
    with jax.enable_x64():
        problem = Problem.from_step(lambda entry, key: START.astype(float), shrink, square)
        loss = race(problem, SHRINK, steps=5).data["loss"][:, 0]
    np.testing.assert_allclose(loss, squares(RATES, range(6)), rtol=1e-13)


@pytest.mark.parametrize(("x64", "dtype"), [(True, jnp.float32), (False, jnp.bfloat16)])
def test_a_swept_number_leaves_a_narrow_state_narrow(x64, dtype):
    with jax.enable_x64(x64):
        problem = Problem.from_step(
            lambda e, key: START.astype(dtype), shrink, square, params=whole
        )
        final = race(problem, sweep(dict, rate=[0.25, 0.5]), steps=2).final_params()
    assert final.dtype == dtype
    close(final.astype(np.float32), START / 4)


@pytest.mark.parametrize("cut_short", [False, True])
def test_tune_finds_the_highest_reward(cut_short):
    rates = sweep(dict, rate=[0.1, 0.4, 0.9, 1.5, 3.0])
    tuning = jaxrace.tune(game(), rates, steps=9, cut_short=cut_short)
    assert tuning.best() == {"rate": 0.9}


def test_tuning_for_a_target_sees_every_arrival():
    """The second rate arrives at step 3 and leaves, and the first arrives at step 9."""
    problem = Problem.from_step(
        lambda entry, key: 0.9, lambda e, x, key: x - e["rate"], lambda x, key: abs(x)
    )
    study = jaxrace.compare(
        problem, sweep(dict, rate=[0.1, 0.3]), steps=9, metric="steps_to_target", target=0.01
    )
    assert study.best() == {"rate": 0.3}
    assert study.leaderboard()["steps_to_target"].item() == 3


def test_tuning_for_a_score_without_a_direction_says_how_to_give_one():
    with pytest.raises(ValueError, match=r"(?s)across.*better="):
        jaxrace.tune(game(), SHRINK, steps=2, metric="across")


@pytest.mark.parametrize("cut_short", [False, True])
def test_compare_prefers_the_higher_reward(cut_short, tmp_path):
    entries = {"slow": sweep(dict, rate=[0.01, 0.02]), "fast": sweep(dict, rate=[0.1, 0.5])}
    study = jaxrace.compare(
        game(0.01), entries, steps=9, seeds=2, report_seeds=8, widen=False, cut_short=cut_short
    )
    study.save(tmp_path / "study.nc")
    for each in study, jaxrace.load(tmp_path / "study.nc"):
        board = each.leaderboard()
        assert list(board.index) == ["fast", "slow"]
        close(board["reward"]["slow"], -squares(0.02, [9]), 0.02)
        assert each.best("fast") == {"rate": 0.5}
        assert "reward" in repr(each)
    assert study.plot.leaderboard().get_xlabel() == "reward (higher is better)"
    assert study.plot.trials().get_xlabel() == "rate"
    assert study.plot.tuning_curves().get_ylabel() == "reward"
    plt.close("all")


def test_a_suite_may_mix_directions():
    entries = {"slow": {"rate": 0.1}, "fast": sweep(dict, rate=[0.3, 0.5])}
    suite = jaxrace.compare({"bowl": bowl(), "game": game()}, entries, steps=3, widen=False)
    close(suite["bowl"].leaderboard()["loss"], squares([0.5, 0.1], [3])[:, 0])
    close(suite["game"].leaderboard()["reward"], -squares([0.5, 0.1], [3])[:, 0])
    assert list(suite.leaderboard().index.get_level_values("entry")) == ["fast", "slow"] * 2
    with pytest.raises(ValueError, match="a lower 'loss' and a higher 'reward'"):
        suite.scores()


def test_pictures_draw_the_ranking_score_and_the_path(played):
    def line(axes):
        return next(each for each in axes.lines if each.get_label() == "shrink")

    close(line(played.plot.curves()).get_ydata(), -squares(0.6, range(9)))
    close(line(played.plot.paths()).get_xydata(), START * 0.4 ** np.arange(9)[:, None])
    close(line(played.plot.sensitivity()).get_ydata(), -squares(RATES, [8])[:, 0])
    assert played.plot.animate(frames=2).to_jshtml()
    with pytest.raises(ValueError, match="function"):
        played.plot.surface()
    grid = race(game(), sweep(dict, rate=RATES, unused=[1.0, 2.0]), steps=2)
    figure = grid.plot.heatmap().figure
    assert any("reward" in axes.get_ylabel() + axes.get_xlabel() for axes in figure.axes)
    plt.close("all")


def pair(entry, key):
    return {"x": jnp.ones(2), "n": jnp.zeros((), jnp.int32)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: None, "structure.*None"),
        (lambda s: (s, 0.0), "structure"),
        (lambda s: {**s, "extra": 1.0}, "structure.*extra"),
        (lambda s: {**s, "x": s["x"][0]}, r"state\['x'\].*\(2,\) to \(\)"),
        (lambda s: {**s, "n": jnp.ones(2, jnp.int32)}, r"state\['n'\].*\(\) to \(2,\)"),
        (lambda s: {**s, "n": s["n"] + 0.5}, r"state\['n'\].*int32 to float32"),
        (lambda s: {**s, "x": s["x"] > 0}, r"state\['x'\].*float32 to bool"),
        (lambda s: {**s, "x": s["x"].astype(jnp.float16)}, r"state\['x'\].*float32 to float16"),
        (lambda s: {**s, "n": jax.random.key(0)}, r"state\['n'\].*int32 to key"),
    ],
)
def test_a_step_that_changes_its_states_form_is_refused(change, message):
    problem = Problem.from_step(pair, lambda e, s, key: change(s), lambda s, key: s["x"].sum())
    with pytest.raises(ValueError, match=f"Entry 'shrink'.*{message}"):
        race(problem, SHRINK, steps=2)
    with pytest.raises(ValueError, match=message):
        jaxrace.run(problem, None, jax.random.key(0), steps=2)


@pytest.mark.parametrize(
    ("score", "better", "message"),
    [
        (lambda x: x, None, r"score must be a real scalar.*\(2,\)"),
        (lambda x: {"loss": x[0], "each": x}, None, "'each' must be a real scalar"),
        (lambda x: (x[0], x[1]), None, "real scalar.*tuple"),
        (lambda x: x[0] * 1j, None, "complex"),
        (lambda x: {"reward": x[0]}, None, "no score 'loss'.*better="),
        (lambda x: {"reward": x[0]}, {"rewrd": "higher"}, "no score 'rewrd'.*'reward'"),
        (lambda x: x[0], {"reward": "higher"}, "no score 'reward'.*one number"),
        (lambda x: {}, None, "no score 'loss'"),
        (lambda x: {0: x[0], "cost": x[1]}, None, "must be strings"),
        (lambda x: {"loss": x[0], "step": x[1]}, None, "'step' has the same name"),
    ],
)
def test_bad_scores_are_refused(score, better, message):
    problem = Problem.from_step(start, shrink, lambda x, key: score(x), better=better)
    with pytest.raises((TypeError, ValueError), match=message):
        race(problem, SHRINK, steps=2)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"init": lambda key: 0.0}, r"init must take \(entry, key\)"),
        ({"init": START}, "init must be a function"),
        ({"step": lambda x, key: x}, r"step must take \(entry, state, key\)"),
        ({"score": lambda x: x}, r"score must take \(state, key\)"),
        ({"params": lambda x, key: x}, r"params must take \(state\)"),
        ({"better": "higher"}, "better must be a dict"),
        ({"better": {}}, "better must be a dict"),
        ({"better": {"reward": "max"}}, "better must be a dict"),
        ({"better": {"reward": ["higher"]}}, "better must be a dict"),
        ({"better": {0: "higher"}}, "better must be a dict"),
    ],
)
def test_bad_arguments_are_refused_at_once(wrong, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Problem.from_step(**{"init": start, "step": shrink, "score": square, **wrong})


def test_it_has_no_loss_to_evaluate():
    with pytest.raises(TypeError, match="from_step"):
        bowl().loss(START)


def test_a_lineax_operator_that_closes_over_the_parameters():
    import lineax

    def f(p):
        operator = lineax.FunctionLinearOperator(
            lambda v: v * p, jax.ShapeDtypeStruct((2,), p.dtype)
        )
        return lineax.linear_solve(operator, jnp.ones(2)).value.sum()

    for scale in (1.0, 3.0):  # The second must not meet the first one's program.
        problem = Problem.from_function(lambda p, s=scale: f(s * p), (1.0, 2.0))
        result, p = (
            race(problem, sweep(optax.sgd, learning_rate=[0.1, 0.2]), steps=1),
            np.array([1.0, 2]),
        )
        expected = [(1 / (scale * (p + rate / (scale * p**2)))).sum() for rate in (0.1, 0.2)]
        np.testing.assert_allclose(result.data["loss"][:, 0, -1], expected, rtol=1e-5)
