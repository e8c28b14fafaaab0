"""Results of races that are still running."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from results.drawing import draw, legend, line
from results.made_up import Source, descent, ending_in, result, swept

import jaxrace
from jaxrace import Result, stats

STEPS = 30


def stopped(race, reached):
    """The race with each run as far as the step in `reached`, which is -1 if it has not begun."""
    data = race.data.assign_attrs(steps=int(race.data.step[-1]))
    reached = data.diverged_at.copy(data=np.broadcast_to(reached, data.diverged_at.shape))
    marks = reached < data.step.values[-1]
    for name, variable in data.data_vars.items():
        known = data.step <= reached if "step" in variable.dims else ~marks
        data[name] = variable.where(known, -1 if name == "diverged_at" else np.nan)
        data[name].attrs = variable.attrs
    return Result(data.assign(unfinished=marks), source=Source())


@pytest.fixture(scope="module")
def whole():
    arrivals, attrs = np.full((5, 4), 3.0), {"problem": "made up", "target": 1.0, "steps": STEPS}
    return descent(
        [[0.001, 0.05, 0.01], 0.02, 0.03],
        seeds=4,
        names="abc",
        steps_to_target=arrivals,
        attrs=attrs,
    )


@pytest.fixture(scope="module")
def partial(whole):
    """The best configuration of "a" has one seed under way, and "c" has not begun."""
    return stopped(whole, [[30] * 4, [30, 30, 30, 10], [30] * 4, [30] * 4, [-1] * 4])


@pytest.fixture(scope="module")
def early(whole):
    return stopped(whole, [[10], [20], [10], [10], [15]])


def test_the_leaderboard_ranks_finished_configurations_and_counts_the_rest(whole, partial):
    board, expected = partial.leaderboard(), stats.leaderboard(whole.data.isel(config=[0, 2, 3]))
    assert board.index.tolist() == [*expected.index, "c"]
    np.testing.assert_array_equal(board.loss, [*expected.loss, np.nan])
    assert board.note.to_dict() == {
        "a": "scored on held-out seeds; 1 unfinished configuration left out",
        "b": "",
        "c": "1 unfinished configuration left out",
    }
    assert "15 of 20 runs ended, 1 under way, 4 not begun" in repr(partial)
    assert "nan" not in repr(partial).lower() + partial._repr_html_().lower()


@pytest.mark.parametrize("statistic", [stats.table, stats.expected_best, stats.near_best])
def test_statistics_say_what_they_leave_out(whole, partial, statistic):
    with pytest.warns(UserWarning, match="2 unfinished configurations left out") as caught:
        found = statistic(partial.data)
    assert caught[0].filename == __file__
    pd.testing.assert_frame_equal(found, statistic(whole.data.isel(config=[0, 2, 3])))


def test_best_and_score_take_no_unfinished_run_for_a_result(whole, partial):
    with pytest.warns(UserWarning, match="1 unfinished configuration left out, of the 3 in 'a'"):
        assert partial.best("a") == {"rate": 0.01}
    with pytest.warns(UserWarning, match="left out"):
        scores = stats.score(partial.data, "steps_to_target")
    np.testing.assert_array_equal(scores, [3, np.nan, 3, 3, np.nan])
    with pytest.raises(ValueError, match="No configuration of 'c' has finished"):
        partial.best("c")


@pytest.mark.parametrize(
    "statistic", [stats.leaderboard, stats.table, stats.score, stats.expected_best]
)
def test_nothing_ranks_until_something_has_finished(early, statistic):
    with pytest.raises(ValueError, match="No configuration of this race has finished"):
        statistic(early.data)


def test_steps_that_all_have_passed_rank_in_full(whole, early):
    then, expected = (Result(race.data.sel(step=slice(0, 10))) for race in (early, whole))
    assert "unfinished" not in then.data
    pd.testing.assert_frame_equal(
        then.leaderboard(), expected.leaderboard().drop(columns="steps_to_target")
    )
    assert "ranking is at step 10" in repr(early)
    with pytest.raises(ValueError, match="only once its runs finish"):
        then.leaderboard("steps_to_target")
    assert Result(early.data.sel(step=slice(0, 15))).data.unfinished.sum() == 12
    assert "Nothing can be ranked yet" in repr(stopped(whole, -1))


def test_a_run_that_has_not_begun_hides_no_metric():
    loss = np.broadcast_to([[[9.0, 1]], [[9, 2]], [[9, 3]]], (3, 3, 1, 2))
    val = 10 - loss
    val[2] = np.nan
    problems = {name: swept() for name in ("model", "waiting", "function")}
    race = result({"a": swept(rate=[1, 2, 3])}, loss, metrics={"val_loss": val}, problems=problems)
    race = stopped(race, [[[-1], [1], [1]], [[-1]] * 3, [[1]] * 3])
    board = race.leaderboard().droplevel("entry")
    assert board.val_loss["model"] == 7
    assert board.loss["function"] == 1
    assert board.note["waiting"] == "3 unfinished configurations left out"
    assert race.leaderboard("val_loss").index.unique("problem").tolist() == ["model", "waiting"]
    assert "nan" not in repr(race).lower()


def test_curves_and_paths_show_what_is_there(whole, early, partial):
    ax = draw(early, "curves")
    np.testing.assert_allclose(
        line(ax, "a").get_ydata(), np.median(whole.data.loss[1, :, :21], axis=0), rtol=1e-6
    )
    assert "4 of 4 runs unfinished" in legend(ax)[0]
    ax = draw(partial, "curves", config=[1, 4])
    assert line(ax, "a").get_ydata()[-1] == np.median(whole.data.loss[1, :3, -1])
    assert not len(line(ax, "c").get_xdata())
    np.testing.assert_array_equal(
        line(draw(early, "paths"), "b").get_xydata()[-1], whole.data.params[3, 0, 10]
    )
    assert not len(line(draw(partial, "paths"), "c").get_xdata())


@pytest.mark.parametrize("kind", ["curves", "paths", "surface"])
def test_a_race_that_has_not_begun_has_an_empty_picture(whole, kind):
    assert "unfinished" in legend(draw(stopped(whole, -1), kind))[0]


def test_pictures_of_sweeps_leave_gaps():
    race = ending_in({"a": swept(p=[1.0, 2.0], q=[1.0, 2.0])}, [[1], [2], [3], [4]])
    race = stopped(race, [[-1], [1], [1], [0]])
    opacity = draw(race, "heatmap").collections[0].get_array()[..., 3]
    np.testing.assert_array_equal(opacity, [[0, 1], [1, 0]])
    ax = draw(race, "sensitivity", config={"q": 1.0})
    np.testing.assert_array_equal(line(ax, "a").get_ydata(), [np.nan, 3])


def test_an_unfinished_run_has_no_final_parameters_and_does_not_merge(whole, partial):
    np.testing.assert_array_equal(
        partial.final_params(config=1)["kept"], whole.data.params[1, 0, -1]
    )
    with pytest.raises(ValueError, match="'a' is unfinished on seed 3"):
        partial.final_params(config=1, seed=3)
    with pytest.raises(ValueError, match="Result 2 has unfinished runs"):
        jaxrace.merge(whole, partial)


def test_files_keep_the_mark(partial, tmp_path):
    partial.save(tmp_path / "race.nc")
    loaded = jaxrace.load(tmp_path / "race.nc")
    xr.testing.assert_identical(loaded.data, partial.data)
    assert loaded.data.unfinished.dtype == bool


def test_basins_leave_gaps():
    problems = {"": swept(start=np.array([(0.0, 0), (1, 0), (0, 1), (1, 1)]))}
    race = ending_in(
        {"a": swept()}, np.ones((4, 1, 1)), problems=problems, final_params=np.zeros((4, 1, 1, 2))
    )
    ax = draw(stopped(race, [[[1]], [[0]], [[-1]], [[1]]]), "basins", minima=[(0, 0)])
    np.testing.assert_array_equal(ax.collections[0].get_array()[..., 3], [[1, 0], [0, 1]])
    assert ax.get_title() == "a\n50% unfinished"


def test_an_animation_plays_what_is_there(partial, tmp_path):
    partial.plot.animate(frames=3).save(tmp_path / "race.gif")
    assert (tmp_path / "race.gif").read_bytes().startswith(b"GIF")
