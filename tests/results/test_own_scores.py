"""Results with no loss: a reward that is the mirror image of a loss must rank as that loss does."""

import json

import numpy as np
import pandas as pd
import pytest
from results.drawing import draw
from results.made_up import descent, ending_in, swept

import jaxrace
from jaxrace import Result, stats


def mirrored(race):
    """The same runs with `reward = -loss`, beside a score that has no direction."""
    reward = (-race.data.loss).assign_attrs(better="higher")
    data = race.data.drop_vars("loss").assign(entropy=reward.assign_attrs(better="unknown"))
    return Result(data.assign(reward=reward).assign_attrs(default_metrics='["reward"]'))


@pytest.fixture(scope="module")
def twins():
    race = descent([[0.001, 0.02, 0.05, 0.12], 0.115, 0.01], seeds=8, names="abc", lift=-50.0)
    return race, mirrored(race)


def test_a_reward_ranks_as_its_negative_would(twins):
    plain, own = twins
    expected = plain.leaderboard().rename(columns={"loss": "reward"})
    expected = expected.assign(
        reward=-expected.reward, note=expected.note.str.replace("above", "below")
    )
    pd.testing.assert_frame_equal(own.leaderboard(), expected)
    assert own.leaderboard().note["b"] == "ended far below its start"
    assert own.best("a") == plain.best("a")
    pd.testing.assert_frame_equal(own.table(), -plain.table())
    pd.testing.assert_frame_equal(stats.expected_best(own.data), -stats.expected_best(plain.data))
    pd.testing.assert_frame_equal(stats.near_best(own.data), stats.near_best(plain.data))
    np.testing.assert_array_equal(stats.score(own.data), -stats.score(plain.data))
    assert "reward" in repr(own)
    assert {"reward", "entropy"} <= set(own.to_dataframe())


def test_ties_go_to_the_higher_reward():
    race = ending_in({"a": swept(rate=[1, 2, 3])}, [[3], [1], [2]], steps_to_target=[[1.0]] * 3)
    assert mirrored(race).best(metric="steps_to_target") == {"rate": 2}


def test_files_keep_the_default_metric(twins, tmp_path):
    twins[1].save(tmp_path / "own.nc")
    assert repr(jaxrace.load(tmp_path / "own.nc")) == repr(twins[1])


@pytest.mark.parametrize("kind", ["curves", "sensitivity"])
def test_pictures_of_a_reward_are_upside_down(twins, kind):
    plain, own = (draw(race, kind) for race in twins)
    assert own.get_ylabel().startswith("reward")
    np.testing.assert_allclose(own.get_ylim(), np.negative(plain.get_ylim())[::-1])


def test_paths_need_no_loss(twins):
    assert {"a", "b", "c"} <= {line.get_label() for line in draw(twins[1], "paths").lines}


def test_each_problem_ranks_by_its_own_metric_in_any_selection():
    final = np.broadcast_to([[1.0], [2.0]], (3, 2, 1))
    plain = ending_in(
        {"a": swept(rate=[1, 2])}, final, problems={"p": swept(), "q": swept(k=[1, 2])}
    )
    data = plain.data.assign(reward=plain.data.loss.assign_attrs(better="higher"))
    race = Result(data.assign_attrs(default_metrics=json.dumps(["loss", "reward", "reward"])))
    assert race.leaderboard().rate.tolist() == [1, 2, 2]
    assert race.leaderboard().reward.tolist()[1:] == [2, 2]
    assert [race.best(problem=name)["rate"] for name in ("p", "q[1]")] == [1, 2]
    assert stats.leaderboard(race.data.isel(problem=[2, 0])).rate.tolist() == [2, 1]
    np.testing.assert_array_equal(stats.score(race.data), final[..., 0])


def test_merging_needs_no_loss_and_the_same_default():
    attrs = {"problem": "made up", "problem_digest": "1"}
    a, b = (
        mirrored(ending_in({name: swept()}, [[x]], attrs=attrs)) for name, x in [("a", 2), ("b", 1)]
    )
    assert jaxrace.merge(a, b).leaderboard().reward.to_dict() == {"b": -1, "a": -2}
    other = Result(b.data.assign_attrs(default_metrics='["entropy"]'))
    with pytest.raises(ValueError, match="the metrics that rank"):
        jaxrace.merge(a, other)
