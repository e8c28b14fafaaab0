import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.contour import ContourSet
from results.drawing import draw, legend, line
from results.made_up import Source, descent, result, swept

from jaxrace import load

both = pytest.mark.parametrize("kind", ["curves", "paths"])


def has_contours(ax):
    return any(isinstance(artist, ContourSet) for artist in ax.collections)


def test_curves_show_the_best_configurations_median_and_band():
    race = descent([[0.001, 0.04]], names=["a"], seeds=11, noise=1.0)
    loss = race.data.loss.values[1].astype(float)
    ax = draw(race, "curves")
    np.testing.assert_allclose(line(ax, "a").get_ydata(), np.median(loss, axis=0))
    corners = ax.collections[0].get_paths()[0].vertices
    at_end = np.unique(corners[corners[:, 0] == 30, 1])
    np.testing.assert_allclose(at_end, np.quantile(loss[:, -1], [0.1, 0.9]))
    assert (legend(ax), ax.get_yscale()) == (["a\nrate=0.04"], "log")


def test_paths_show_the_run_its_start_its_end_and_the_minimum():
    race = descent([[0.001, 0.04]], names=["a"])
    path = race.data.params.values[1, 2]
    ax = draw(race, "paths", seed=2)
    np.testing.assert_array_equal(line(ax, "a").get_xydata(), path)
    assert line(ax, "start").get_xydata().tolist() == [[-4, 3]]
    assert line(ax, "minimum").get_xydata().tolist() == [[0, 0]]
    assert ax.lines[-1].get_xydata().tolist() == [path[-1].tolist()]
    assert has_contours(ax)


@both
def test_other_configurations_on_request(kind):
    race = descent([[0.001, 0.01, 0.04], 0.02], names=["a", "b"])
    assert legend(getattr(race.plot, kind)(config={"rate": 0.01}))[:2] == ["a\nrate=0.01", "b"]
    ax = getattr(race.plot, kind)(config=[0, 2])
    assert legend(ax)[:2] == ["a\nrate=0.001", "a\nrate=0.04"]
    assert len({line.get_linestyle() for line in ax.lines if line.get_label() == "a"}) == 2


def test_twelve_entries_differ_and_keep_their_colours_everywhere():
    names = list("abcdefghijkl")
    race = descent(list(np.linspace(0.001, 0.04, 12)), names=names)
    ax = race.plot.curves()
    colours = {name: line(ax, name).get_color() for name in names}
    assert len(set(colours.values())) == 12
    assert len({handle.get_marker() for handle in ax.get_legend().legend_handles}) == 12
    assert line(race.plot.paths(["k", "c"]), "k").get_color() == colours["k"]


@both
@pytest.mark.parametrize("source", [Source(), None])
def test_runaway_runs_do_not_stretch_the_picture(kind, source):
    race = descent([0.02, 5.0, 0.2], names=["sound", "lost", "growing"], source=source)
    ax = draw(race, kind)
    assert np.abs(ax.get_ylim()).max() < (1000 if kind == "curves" else 6)
    assert legend(ax)[1] == f"lost\ndiverged at step {race.data.diverged_at.values[1, 0]}"
    assert legend(ax)[2].startswith("growing\nends o")
    (cross,) = [line for line in ax.lines if line.get_marker() == "X"]
    assert np.isclose(cross.get_ydata()[0], ax.get_ylim()).any()


@both
def test_a_race_in_which_everything_diverged(kind):
    assert "diverged at step" in legend(draw(descent([5.0], source=None), kind))[0]


def test_a_curve_that_leaves_the_picture_is_marked_where_it_does():
    loss = np.array([[[1, 0.1, 0.01]], [[1, 1e10, 1e20]]])
    ax = draw(result({"a": swept(), "b": swept()}, loss), "curves")
    top = ax.get_ylim()[1]
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[np.log10(top) / 10, top]])


def test_seeds_that_diverged_are_counted_and_widen_the_band():
    loss = np.tile(np.geomspace(10, 0.1, 6), (1, 5, 1))
    loss[0, 0, 2:] = loss[0, 1, 4:] = np.inf
    ax = draw(result({"a": swept()}, loss), "curves")
    assert legend(ax) == ["a\n2 of 5 seeds diverged from step 2"]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == ax.get_ylim()[1]


@pytest.mark.parametrize(
    ("curve", "scale"),
    [
        ([10, 1e-3, 0], "symlog"),
        ([1, 1e-150, 1e-300], "symlog"),
        ([10, -1, -39], "linear"),
        ([-1, -1e3, -1e30], "linear"),
        ([0, 0, 0], "linear"),
        ([0, 0.1, 0.2], "linear"),
        ([2.3, 2.2, 2.1], "linear"),
        ([1, 1e308, 0.01], "log"),
    ],
)
def test_every_kind_of_loss_ends_in_view(curve, scale):
    ax = draw(result({"a": swept()}, np.array([[curve]], float)), "curves")
    bottom, top = ax.get_ylim()
    assert bottom < curve[0] < top
    assert bottom < curve[-1] < top
    assert (ax.get_yscale(), len(ax.collections)) == (scale, 0)


def test_a_metric_for_which_higher_is_better():
    loss = np.array([[[3, 2, 1.0]] * 2, [[3, 2, 1.0], [3, np.inf, np.inf]]])
    accuracy = np.where(np.isinf(loss), -np.inf, 1 - loss / 4)
    entries, metrics = {"a": swept(), "b": swept()}, {"accuracy": accuracy}
    race = result(entries, loss, metrics=metrics, better={"accuracy": "higher"})
    ax = draw(race, "curves", metric="accuracy")
    assert line(ax, "a").get_ydata().tolist() == [0.25, 0.5, 0.75]
    assert 0 < ax.get_ylim()[0] < 0.25 < 0.75 < ax.get_ylim()[1] < 1


def test_a_metric_with_no_direction_may_rise_far_and_stay_in_view():
    metrics, better = {"norm": [[[1e-3, 1, 1e4]]]}, {"norm": None}
    race = result({"a": swept()}, np.ones((1, 1, 3)), metrics=metrics, better=better)
    ax = draw(race, "curves", metric="norm")
    assert (legend(ax), ax.get_ylim()[1] > 1e4) == (["a"], True)


@pytest.mark.parametrize(
    "change",
    [lambda z: z - 100, np.zeros_like, lambda z: np.where(z > 50, np.inf, z), lambda z: z * np.nan],
)
def test_contours_of_negative_flat_and_undefined_losses(change):
    plain = Source().landscape(0)
    source = Source()
    source.landscape = lambda problem, frame: plain._replace(loss=change(plain.loss))
    ax = draw(descent([0.02], source=source), "paths")
    assert has_contours(ax) == (len(np.unique(change(plain.loss))) > 1)


@both
@pytest.mark.parametrize("panels", [False, True])
def test_names_are_drawn_as_they_are(kind, panels):
    names = ["_private", r"$\notmath{ for $5", "a < b"]
    race = descent([0.01, 0.02, 0.03], names=names, attrs={"problem": "$^$"})
    axes = draw(race, kind, panels=panels)
    assert ([ax.get_title() for ax in axes] if panels else legend(axes)[:3]) == names


@both
def test_the_users_axes_and_settings_are_respected(kind):
    race, before = descent([0.01, 0.02]), matplotlib.rcParams.copy()
    figure, axes = plt.subplots(1, 3, figsize=(9, 3))
    assert draw(race, kind, ax=axes[0]) is axes[0]
    assert draw(race, kind, panels=True, ax=axes[1:]).tolist() == axes[1:].tolist()
    assert plt.get_fignums() == [figure.number]
    assert figure.get_size_inches().tolist() == [9, 3]
    assert matplotlib.rcParams == before
    with pytest.raises(ValueError, match="must hold 2"):
        draw(race, kind, panels=True, ax=axes[0])


@both
def test_a_loaded_result_gives_the_same_pixels(kind, tmp_path):
    race = descent([[0.01, 0.04], 5.0])
    race.save(tmp_path / "race.nc")
    fresh, loaded = (draw(r, kind).figure.canvas for r in (race, load(tmp_path / "race.nc")))
    np.testing.assert_array_equal(fresh.buffer_rgba(), loaded.buffer_rgba())


def test_a_legend_stays_on_our_page_and_small_on_the_users_axes():
    race = descent([[0.01, 0.02]] * 6, names=["a rather long name " * 2 + n for n in "abcdef"])
    for kind in ("paths", "surface"):
        ax = draw(race, kind, bounds=[(-6, 6), (-4, 4)])
        assert ax.get_legend().get_window_extent().x1 <= ax.figure.bbox.x1
    assert "rate=" in legend(ax)[0]
    assert "rate=" not in legend(race.plot.paths(ax=plt.subplots(figsize=(4, 3))[1]))[0]


def test_the_title_names_the_problem():
    problems = {"bowl": swept(start=[[1.0, 2.0], [3.0, 4.5]], mode=(None, 0.5)), "other": swept()}
    race = result({"a": swept()}, np.ones((5, 1, 1, 2)), problems=problems)
    assert race.plot.curves(problem="bowl[2]").get_title() == "bowl (start=[3, 4.5], mode=None)"
    assert race.plot.curves(problem="other").get_title() == "other"


def test_paths_in_other_than_two_real_dimensions():
    def race(params):
        return result({"a": swept()}, np.ones((1, 1, 2)), params=[[params]], source=Source())

    ax = draw(race([[1.0, 2, 3], [4, 5, 6]]), "paths", coordinates=(2, 0))
    assert line(ax, "a").get_xydata().tolist() == [[3, 1], [6, 4]]
    assert not has_contours(ax)
    ax = draw(race([[3 + 4j], [1 + 2j]]), "paths")
    assert line(ax, "a").get_xydata().tolist() == [[3, 4], [1, 2]]


def test_mistakes_are_explained_before_a_figure_opens():
    with pytest.raises(ValueError, match='keep="path"'):
        result({"a": swept()}, np.ones((1, 1, 2))).plot.paths()
    with pytest.raises(ValueError, match="from 0 to 1"):
        descent([0.01]).plot.paths(coordinates=(0, 2))
    with pytest.raises(ValueError, match="two quantiles"):
        descent([0.01]).plot.curves(band=(10, 90))
    assert not plt.get_fignums()


def test_many_seeds_add_no_artists():
    few, many = (descent([0.01], seeds=seeds).plot.paths() for seeds in (12, 2000))
    assert len(few.get_children()) == len(many.get_children())
    assert len(many.collections[-1].get_segments()) == 11
