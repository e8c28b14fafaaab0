import numpy as np
import pandas as pd
import pytest
from results.made_up import curve_to, ending_in, result, swept
from scipy.stats import trim_mean

import jaxrace
from jaxrace import stats

INF = np.inf


def rates(count):
    return swept(rate=np.arange(1.0, count + 1))


def replicates(final):
    """The leaderboard of one entry, with each problem an independent repeat of the experiment."""
    problems = {"": swept(repeat=np.arange(len(final)))}
    return ending_in({"a": rates(final.shape[1])}, final, problems=problems).leaderboard()


@pytest.mark.parametrize("seeds", [2, 3, 5, 8])
def test_leaderboard_agrees_with_plain_loops(seeds):
    final = np.random.default_rng(seeds).random((8, seeds))
    race = ending_in({"a": rates(4), "b": swept(), "c": rates(3)}, final)
    board = race.leaderboard()

    def best(runs):
        return int(np.argmin([trim_mean(run, 0.25) for run in runs]))

    for entry, runs in {"a": final[:4], "c": final[5:]}.items():
        even, odd = runs[:, ::2], runs[:, 1::2]
        row = board.loc[entry]
        assert row.loss == pytest.approx(trim_mean([*odd[best(even)], *even[best(odd)]], 0.25))
        assert row.rate == race.best(entry)["rate"] == best(runs) + 1
        assert race.data.rate.sel(config=row.config) == row.rate
        assert (row.configurations, row.note) == (len(runs), "scored on held-out seeds")
    assert board.loss["b"] == pytest.approx(trim_mean(final[4], 0.25))
    assert board.loss.is_monotonic_increasing
    np.testing.assert_allclose(stats.score(race.data), trim_mean(final, 0.25, axis=1))


def test_a_large_sweep_of_equals_gains_nothing():
    final = 10 + np.random.default_rng(0).normal(size=(400, 128, 16))
    assert trim_mean(final, 0.25, axis=-1).min(axis=1).mean() < 9.4
    assert replicates(final).loss.mean() == pytest.approx(10, abs=0.05)


@pytest.mark.parametrize("failure", [INF, 1e30])
def test_a_lucky_half_beyond_the_edge_is_not_charged_to_a_stable_winner(failure):
    edge = [0.1, failure] * 4
    row = ending_in({"a": rates(3)}, [[3.0] * 8, [1.0] * 8, edge]).leaderboard().loc["a"]
    assert (row.loss, row.rate, row.diverged) == (1, 2, 0)


def test_winners_that_never_fail_score_finite_beside_a_ragged_edge():
    rng = np.random.default_rng(0)
    final = np.linspace(5, 1, 12)[:, None] + 0.01 * rng.random((1000, 12, 8))
    final[rng.random(final.shape) < np.array([0] * 8 + [0.2, 0.4, 0.6, 0.8])[:, None]] = INF
    board = replicates(final)
    assert np.isfinite(board.loss[board.diverged == 0]).all()


@pytest.mark.parametrize("seeds", [4, 8, 16])
def test_surviving_by_luck_does_not_look_finite(seeds):
    rng = np.random.default_rng(seeds)
    final = np.where(rng.random((500, 128, seeds)) < 0.6, INF, rng.random((500, 128, seeds)))
    board = replicates(final)
    has_survivor = board.diverged <= 0.25
    assert has_survivor.mean() > 0.4
    # Even one configuration with no choice to make looks finite this often, by chance.
    chance = ((final == INF).mean(axis=-1) <= 0.25).mean()
    assert np.isfinite(board.loss).mean() < chance + 0.03
    assert board.note[has_survivor & np.isinf(board.loss)].str.startswith("unstable").all()


@pytest.mark.parametrize(
    ("deterministic", "note"), [(False, "optimistic: one seed both chose and scored"), (True, "")]
)
def test_one_seed(deterministic, note):
    race = ending_in({"a": rates(2)}, [[2.0], [1.0]], attrs={"deterministic": deterministic})
    assert race.leaderboard().loc["a", ["loss", "rate", "note"]].tolist() == [1, 2, note]


def test_divergence_never_wins():
    final = [[0, 0, INF, INF], [5, 5, 5, INF], [INF] * 4, [0, 0, INF, INF], [9] * 4]
    race = ending_in({"mixed": rates(2), "lost": rates(2), "slow": swept()}, final)
    assert race.best("mixed") == {"rate": 2}
    with pytest.raises(ValueError, match="Every configuration of 'lost' diverged"):
        race.best("lost")
    last = race.leaderboard().iloc[-1]
    assert (last.name, last.loss, last.diverged) == ("lost", INF, 0.5)
    assert last.note == "every configuration diverged"


def test_ties_go_to_the_more_stable_then_to_the_lower_loss():
    assert ending_in({"a": rates(2)}, [[1, 1, 1, INF], [1] * 4]).best() == {"rate": 2}
    race = ending_in({"a": rates(2)}, [[2], [1]], steps_to_target=[[1.0], [1.0]])
    assert race.best(metric="steps_to_target") == {"rate": 2}


@pytest.fixture
def validated():
    return ending_in(
        {"a": rates(4), "b": swept()},
        [[1], [2], [3], [INF], [0.5]],
        metrics={
            "val_loss": curve_to([[2], [1], [3], [INF], [1.5]]),
            "test_loss": curve_to([[3], [2], [1], [INF], [0]]),
            "val_accuracy": curve_to([[0.7], [0.8], [0.9], [-INF], [0.95]], start=0.1),
        },
        better={"val_accuracy": "higher"},
    )


def test_the_validation_loss_ranks_unless_another_metric_is_named(validated):
    assert validated.best("a") == {"rate": 2}
    assert validated.best("a", metric="loss") == {"rate": 1}
    assert validated.best("a", metric="val_accuracy") == {"rate": 3}
    assert list(validated.leaderboard().val_loss.items()) == [("a", 1), ("b", 1.5)]
    by_accuracy = validated.leaderboard("val_accuracy").val_accuracy
    assert list(by_accuracy.items()) == [("b", 0.95), ("a", 0.9)]
    assert stats.score(validated.data, "val_accuracy").values[2:].tolist() == [0.9, -INF, 0.95]


def test_the_test_set_is_shown_but_never_chooses(validated):
    with pytest.raises(ValueError, match="test set"):
        validated.best("a", metric="test_loss")
    with pytest.raises(ValueError, match="test set"):
        validated.leaderboard("test_loss")
    assert validated.table(1, metric="test_loss").loc[1, "a"] == 2
    assert validated.table(1, metric="test_loss", by="val_accuracy").loc[1, "a"] == 1


def test_steps_to_target():
    race = ending_in(
        {"a": rates(3), "never": rates(2)},
        [[INF], [2], [1], [50], [40]],
        steps_to_target=[[3.0], [10], [20], [INF], [INF]],
    )
    assert race.leaderboard().steps_to_target.to_dict() == {"a": 20, "never": INF}
    assert race.leaderboard("steps_to_target").steps_to_target["a"] == 10
    with pytest.raises(ValueError, match="finite steps_to_target"):
        race.best("never", metric="steps_to_target")


def test_unequal_work_is_shown_or_marked():
    entries = {"line search": swept(), "opaque": swept()}
    work = [[30.0, 50.0], [np.nan, np.nan]]
    board = ending_in(entries, [[1, 1], [2, 2]], gradient_evaluations=work).leaderboard()
    assert board.gradient_evaluations["line search"] == 40
    assert board.note.tolist() == ["", "does more than one gradient a step"]


def test_work_is_counted_on_the_runs_that_finished():
    entries, final = {"shaky": swept(), "lost": swept()}, [[1, 1, 1, INF], [INF] * 4]
    race = ending_in(entries, final, gradient_evaluations=[[30, 40, 50, INF], [INF] * 4])
    assert race.leaderboard().gradient_evaluations.tolist() == [40, INF]
    assert repr(race).splitlines()[-1].split() == ["lost", "inf", "1", "100%"]


def test_reaching_the_target_and_then_diverging_never_wins():
    race = ending_in(
        {"reckless": swept(), "steady": swept()}, [[INF], [1]], steps_to_target=[[2.0], [90]]
    )
    board = race.leaderboard("steps_to_target")
    assert list(board.steps_to_target.items()) == [("steady", 90), ("reckless", INF)]
    assert race.leaderboard().steps_to_target["reckless"] == INF


def test_a_metric_with_no_direction_is_shown_but_never_ranks():
    metrics, better = {"val_margin": curve_to([[5], [7]])}, {"val_margin": None}
    race = ending_in({"a": rates(2)}, [[2], [1]], metrics=metrics, better=better)
    assert race.data.val_margin.better == "unknown"
    assert race.table(1, metric="val_margin").loc[1, "a"] == 7
    for rank in (
        race.leaderboard,
        lambda metric: race.best("a", metric),
        lambda metric: race.table(by=metric),
        lambda metric: race.plot.curves(by=metric),
        lambda metric: stats.score(race.data, metric),
    ):
        with pytest.raises(ValueError, match=r"""'margin': \(function, "higher"\)"""):
            rank("val_margin")


def test_problems_are_ranked_one_by_one():
    final = np.random.default_rng(1).random((5, 7, 6))
    final[final > 0.8] = INF
    entries = {"a": rates(3), "b": rates(4)}
    race = ending_in(entries, final, problems={name: swept() for name in "vwxyz"})
    for name, runs in zip("vwxyz", final, strict=True):
        alone = ending_in(entries, runs).leaderboard()
        pd.testing.assert_frame_equal(race.leaderboard().loc[name], alone)
        pd.testing.assert_frame_equal(race.leaderboard(problem=name), alone)
    with pytest.raises(ValueError, match=r"5 problems.*problem=.*'v', 'w'"):
        race.best("a")


def test_a_suite_in_which_only_some_problems_validate():
    race = ending_in(
        {"a": rates(2)},
        [[[1], [2]], [[1], [2]]],
        problems={"function": swept(), "model": swept()},
        metrics={"val_loss": np.stack([np.full((2, 1, 2), np.nan), curve_to([[4], [3]])])},
    )
    assert race.best(problem="function") == {"rate": 1}
    assert race.best(problem="model") == {"rate": 2}
    scores = race.leaderboard()[["val_loss", "loss"]]
    np.testing.assert_array_equal(scores, [[np.nan, 1], [3, np.nan]])
    assert race.leaderboard("val_loss").index.tolist() == [("model", "a")]
    with pytest.raises(ValueError, match="no metric 'val_loss'"):
        race.best(metric="val_loss", problem="function")


def test_table():
    loss = np.random.default_rng(0).random((3, 8, 401))
    loss[1] /= 10
    race = result({"z": rates(2), "a": swept()}, loss)
    steps = [0, 1, 5, 25, 100, 200, 400]
    assert race.table().index.tolist() == steps
    assert race.table().columns.tolist() == ["z", "a"]
    np.testing.assert_allclose(race.table(), trim_mean(loss[1:, :, steps], 0.25, axis=1).T)
    for asked in ([2, 4], range(2, 5, 2), np.array([2.0, 4.0]), pd.Series([2, 4])):
        assert race.table(asked).index.tolist() == [2, 4]


RAN_AWAY = "ended far above its start"


@pytest.mark.parametrize("constant", [0, -12, -1000, 1e9])
@pytest.mark.parametrize("others", [{}, {"sound": 0.8}])
def test_a_runaway_is_noted_whatever_is_added_to_the_loss(constant, others):
    factors = {"wild": 1.2, **others}
    loss = 12 * np.array(list(factors.values()))[:, None, None] ** np.arange(41.0) + constant
    board = result(dict.fromkeys(factors, swept()), loss).leaderboard()
    assert board.note.to_dict() == {"wild": RAN_AWAY, **dict.fromkeys(others, "")}


@pytest.mark.parametrize("start", [5.0, 0.0, -5.0])
def test_a_runaway_is_noted_from_its_first_and_last_loss(start):
    race = result({"wild": swept(), "still": swept()}, [[[start, 4e33]], [[start, start + 0.01]]])
    assert race.leaderboard().note.to_dict() == {"wild": RAN_AWAY, "still": ""}


@pytest.mark.parametrize("constant", [0, 1000])
def test_noise_round_the_minimum_is_no_runaway(constant):
    loss = 0.01 * np.random.default_rng(0).chisquare(2, (1, 8, 101)) * (np.arange(101) > 0)
    assert result({"a": swept()}, loss + constant).leaderboard().note["a"] == ""


def test_a_real_runaway_is_noted():
    entries = {"wild": jaxrace.sgd(0.11), "sound": jaxrace.sgd(0.05)}
    board = jaxrace.race(jaxrace.problems.bowl(), entries, steps=200).leaderboard()
    assert board.note.to_dict() == {"sound": "", "wild": RAN_AWAY}


def test_a_perfect_score_wins():
    psnr = curve_to([[30, 30], [INF, INF], [40, 40], [-INF, -INF]], start=5.0)
    race = ending_in(
        {"exact": rates(2), "near": swept(), "lost": swept()},
        [[1, 1], [0, 0], [0.1, 0.1], [INF, INF]],
        metrics={"psnr": psnr},
        better={"psnr": "higher"},
    )
    board = race.leaderboard("psnr")
    assert list(board.psnr.items()) == [("exact", INF), ("near", 40), ("lost", -INF)]
    assert board.note["exact"] == "scored on held-out seeds"
    assert race.best("exact", "psnr") == {"rate": 2}
    assert race.table(1, "psnr").loc[1].tolist() == [INF, 40, -INF]
    near = stats.near_best(race.data, "psnr")
    assert near[["low", "high", "share"]].to_numpy().tolist() == [[2, 2, 0.5]]


def test_the_best_of_perfect_trials_is_perfect():
    race = ending_in({"a": rates(3)}, [[-INF]] * 3)
    assert stats.expected_best(race.data)["a"].tolist() == [-INF] * 3


def test_equal_arrivals_are_a_tie_in_the_order_of_the_loss():
    entries = dict.fromkeys(["slow", "fast", "first", "never", "nor"], swept())
    arrivals = [[100.0], [100], [50], [INF], [INF]]
    race = ending_in(entries, [[0.9], [0.1], [0.5], [3], [2]], steps_to_target=arrivals)
    board = race.leaderboard("steps_to_target")
    assert board.index.tolist() == ["first", "fast", "slow", "nor", "never"]
    assert board.note.tolist() == ["", *["tied on steps_to_target"] * 2, "", ""]


def test_no_work_is_charged_after_arrival():
    race = ending_in(
        dict.fromkeys(["opaque", "search", "plain"], swept()),
        np.ones((2, 3, 2)),
        problems={"p": swept(), "q": swept()},
        steps_to_target=[[[1.0, 1], [10, INF], [60, 60]]] * 2,
        gradient_evaluations=[[[np.nan] * 2, [9000, 500], [100, 100]]] * 2,
        evaluations_to_target=[[[np.nan] * 2, [42, INF], [60, 60]]] * 2,
    )
    work = race.leaderboard(problem="p").gradient_evaluations
    np.testing.assert_array_equal(work, [np.nan, (42 + 500) / 2, 60])
    board = race.leaderboard("evaluations_to_target", problem="p")
    assert board.index.tolist() == ["plain", "opaque", "search"]
    np.testing.assert_array_equal(board.evaluations_to_target, [60, np.nan, INF])


def test_an_overflow_is_noted():
    entries, final = {"frozen": swept(), "sound": swept()}, [[100, 100], [1, 1]]
    race = ending_in(entries, final, overflowed=[[True, False], [False, False]])
    assert race.leaderboard().note.tolist() == ["", "overflowed, so it may be frozen"]
    assert "overflowed" not in ending_in(entries, final, overflowed=np.zeros((2, 2), bool)).data


def test_earlier_steps_rank_as_a_shorter_race_would():
    entries = {"bold": swept(), "slow": swept()}
    loss = np.array([[[9, 1, INF]], [[9, 5, 2]]])
    whole = result(entries, loss, steps_to_target=[[INF], [2]], attrs={"steps": 2})
    short = result(entries, loss[..., :2], steps_to_target=[[INF], [INF]], attrs={"steps": 1})
    early = whole.data.sel(step=slice(0, 1))
    pd.testing.assert_frame_equal(stats.leaderboard(early), short.leaderboard())
    assert stats.score(early).values.tolist() == [1, 5]
    assert jaxrace.Result(early).data.identical(short.data)
