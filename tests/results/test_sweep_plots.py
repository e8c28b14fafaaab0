import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.collections import QuadMesh
from matplotlib.colors import to_hex
from results.drawing import draw, legend, line
from results.made_up import Source, curve_to, ending_in, swept

from jaxrace import load
from jaxrace._sweep import Sweep
from jaxrace.plot._scales import Ruler

INF = np.inf


def mesh(ax):
    (found,) = [artist for artist in ax.collections if isinstance(artist, QuadMesh)]
    return found


def meanings(ax):
    """What the legend calls each cell's colour, "" for the colour scale and None for a blank."""
    keys = ax.figure.legends[0] if ax.figure.legends else None
    names = {to_hex(k.get_facecolor()): k.get_label() for k in keys.legend_handles} if keys else {}
    cells = mesh(ax).get_array().data
    return [[names.get(to_hex(cell), "") if cell[3] else None for cell in row] for row in cells]


def marks(ax, marker):
    return [x for line in ax.lines if line.get_marker() == marker for x in line.get_xdata()]


def two_arguments(**arguments):
    entries = {"a": swept(b1=[0.5, 0.9], learning_rate=[0.001, 0.01, 0.1, 1.0])}
    return ending_in(entries, np.c_[[8, 2, 500, INF, 4, 3, 0.1, INF]], **arguments)


def test_sensitivity_takes_the_best_of_the_other_arguments_or_holds_them():
    race = two_arguments()
    ax = draw(race, "sensitivity")
    np.testing.assert_array_equal(line(ax, "a").get_ydata(), [4, 2, 0.1, np.nan])
    assert (ax.get_xlabel(), ax.get_xscale(), marks(ax, "x")) == ("learning_rate", "log", [1.0])
    assert legend(ax) == ["a\nb1=0.9, learning_rate=0.1", "diverged"]
    held = race.plot.sensitivity(config={"b1": 0.5})
    assert line(held, "a").get_ydata()[:3].tolist() == [8, 2, 500]
    assert line(race.plot.sensitivity(x="b1"), "a").get_xydata().tolist() == [[0.5, 2], [0.9, 0.1]]


def test_sensitivity_with_seeds_rivals_and_a_best_value_on_the_edge():
    final = np.array([[5, 6, 7, 100], [3, 4, 5, INF], [-2, -1, 0, 1], [2, 2, 2, 2.0]])
    ax = draw(ending_in({"a": swept(rate=[1, 2, 3]), "_b$": swept()}, final), "sensitivity")
    assert line(ax, "a").get_ydata().tolist() == [6.5, 4.5, -0.5]
    assert line(ax, "_b$").get_ydata() == [2, 2]
    assert legend(ax) == ["a\nrate=3\nbest at the edge of the range", "_b$\nrate not swept"]
    assert (ax.get_yscale(), len(ax.collections)) == ("linear", 1)


def test_a_blown_up_score_does_not_stretch_the_axis():
    ax = ending_in({"a": swept(rate=[1, 2, 3])}, [[9], [0.1], [1e30]]).plot.sensitivity()
    assert ax.get_ylim()[1] < 100


def test_missing_the_target_is_not_divergence():
    race = two_arguments(steps_to_target=np.c_[[INF, 7, INF, 2, INF, 9, 3, 1]])
    ax = draw(race, "sensitivity", metric="steps_to_target")
    assert (marks(ax, "_"), marks(ax, "x")) == ([0.001], [1.0])
    rows = meanings(race.plot.heatmap(metric="steps_to_target"))
    assert rows[1] == ["target not reached", "", "", "diverged"]


def test_a_random_sample_is_a_cloud_under_a_line_through_its_best():
    p, q, final = np.random.default_rng(0).random((3, 60))
    race = ending_in({"a": Sweep(dict, ({"p": p, "q": q},))}, np.c_[final])
    ax = draw(race, "sensitivity")
    assert sorted(marks(ax, ".")) == sorted(p)
    fives = final[np.argsort(p)].reshape(-1, 5)
    assert line(ax, "a").get_ydata().tolist() == fives.min(axis=1).tolist()
    assert len(draw(race, "heatmap").collections[0].get_offsets()) == 60


def test_a_heat_map_has_true_edges_and_marks_what_failed():
    ax = draw(two_arguments(), "heatmap")
    corners = mesh(ax).get_coordinates()
    np.testing.assert_allclose(corners[0, :, 0], 10 ** np.arange(-3.5, 1))
    np.testing.assert_allclose(corners[:, 0, 1], [0.3, 0.7, 1.1])
    assert meanings(ax) == [["", "", "worse than the start", "diverged"], ["", "", "", "diverged"]]
    assert ax.lines[0].get_xydata().tolist() == [[0.1, 0.9]]
    assert ax.figure.axes[1].get_ylim() == pytest.approx((0.1, 8))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_cell_is_the_brightest_whichever_way_is_better(sign):
    entries, score = {"a": swept(p=[2.0, 1.0], q=[1.0, 2.0])}, np.c_[[0.0, -3, -1, -2]]
    metrics, better = {"m": curve_to(sign * score, sign)}, {"m": "lower" if sign > 0 else "higher"}
    race = ending_in(entries, np.ones((4, 1)), metrics=metrics, better=better)
    green = mesh(draw(race, "heatmap", metric="m")).get_array()[..., 1]
    assert np.argsort(green, axis=None).tolist() == [1, 0, 2, 3]


def test_cells_that_were_not_raced_stay_blank():
    listed = Sweep(dict, ({"p": np.array([1.0, 1, 2]), "q": ("$a^$", "_b", "_b")},))
    ax = draw(ending_in({"a": listed}, np.ones((3, 1))), "heatmap")
    assert meanings(ax) == [["", None], ["", ""]]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a^$", "_b"]


def test_a_heat_map_has_a_panel_for_each_entry_with_two_arguments():
    cube = swept(p=[1, 2], q=[1, 2], r=[1, 2])
    entries = {"a": cube, "b": swept(), "c": swept(u=[1, 2], v=[1, 2])}
    race = ending_in(entries, np.c_[[INF, 1] * 4 + [1] * 5])
    left, right = race.plot.heatmap()
    assert (left.get_xlabel(), right.get_xlabel()) == ("p", "u")
    assert left.get_title().endswith("each cell at its best r")
    assert meanings(left) == [["", ""]] * 2
    assert meanings(race.plot.heatmap("a", config={"r": 1})) == [["diverged"] * 2] * 2


@pytest.mark.parametrize("kind", ["sensitivity", "heatmap"])
@pytest.mark.parametrize("final", [INF, 0.0, -5.0])
def test_sweeps_in_which_all_end_alike(kind, final):
    race = ending_in({"$^$": swept(**{"$_$": [1, 2], "q": [1, 2]})}, np.full((4, 1), final))
    given = plt.subplots()[1]
    assert draw(race, kind, ax=given) is given
    assert np.isfinite(given.get_ylim()).all()


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        (np.geomspace(1e-4, 1, 9), "log"),
        (np.linspace(0.01, 1, 9), "linear"),
        ([0.9, 0.99, 0.999, 0.9999], "logit"),
        ([0, 1e-4, 1e-3, 1e-2], "symlog"),
        ([-1, 0, 5], "linear"),
    ],
)
def test_values_get_the_scale_that_spaces_them_evenly(values, scale):
    ruler, ax = Ruler(np.array(values, float)), plt.subplots()[1]
    ruler.apply(ax, "x")
    edges = ruler.edges()
    assert ax.get_xscale() == scale
    assert ((edges[:-1] < values) & (values < edges[1:])).all()


def starts(ends, points=((0, 0), (1, 0), (0, 1), (1, 1)), entries=None, **arguments):
    """Runs from four starts. `ends` is (start, config, 2), with NaN for divergence."""
    ends = np.array(ends, float).reshape(len(points), -1, 1, 2)
    final = np.nan_to_num(np.hypot(ends[..., 0], ends[..., 1]), nan=INF)
    arguments = {"problems": {"": swept(start=np.array(points, float))}, **arguments}
    return ending_in(entries or {"a": swept()}, final, final_params=ends, **arguments)


def test_basins_tell_arrival_from_wandering_and_divergence():
    race = starts([(0.01, 0), (3, 3), (1, 1), (np.nan, np.nan)])
    ax = draw(race, "basins", minima=[(0, 0), (3, 3)])
    assert meanings(ax) == [["ends at (0, 0)", "ends at (3, 3)"], ["not arrived", "diverged"]]
    assert ax.get_title() == "a\n25% not arrived, 25% diverged"
    generous = race.plot.basins(minima=[(0, 0), (3, 3)], within=5)
    assert meanings(generous)[1] == ["ends at (0, 0)", "diverged"]


@pytest.mark.parametrize("count", [50, 3000, 60_000])
def test_basins_of_scattered_starts_fill_the_picture(count):
    points = np.random.default_rng(0).uniform(5, 9, (count, 2))
    ax = starts(np.zeros((count, 2)), points).plot.basins(minima=[(0, 0)])
    np.testing.assert_allclose([ax.get_xlim(), ax.get_ylim()], [[5, 9]] * 2, atol=0.3)


def test_basins_of_a_loaded_sweep_show_the_best_over_all_starts(tmp_path):
    ends = [[(0, 0), (0.01, 0)], *[[(5, 5), (0.01, 0)]] * 3]
    starts(ends, entries={"a": swept(rate=[1, 2])}, source=Source()).save(tmp_path / "race.nc")
    loaded = load(tmp_path / "race.nc")
    assert loaded.plot.basins().get_title() == "a\nrate=2"
    assert loaded.plot.basins(config={"rate": 1}).get_title() == "a\nrate=1\n75% not arrived"


def test_mistakes_are_explained_before_a_figure_opens():
    lone, ends = ending_in({"a": swept(rate=[1, 2])}, [[1], [2]]), np.zeros((4, 2))
    noises = {"": swept(noise=[1, 2, 3, 4])}
    for call, message in [
        (ending_in({"a": swept()}, [[1]]).plot.sensitivity, "Race a sweep"),
        (lambda: lone.plot.sensitivity("rate"), "x='rate'"),
        (lambda: lone.plot.sensitivity(x="rat"), "Did you mean 'rate'"),
        (lambda: lone.plot.sensitivity(config=0), "dict of values"),
        (lone.plot.heatmap, "'a' sweeps 'rate'.*sensitivity"),
        (lambda: two_arguments().plot.heatmap(x="b1", y="b1"), "both 'b1'"),
        (lone.plot.basins, 'keep="final"'),
        (starts(ends).plot.basins, "minima="),
        (lambda: starts(ends).plot.basins(minima=[0, 0], within=0), "above 0"),
        (starts(ends, problems=noises).plot.basins, "varies 'noise'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not plt.get_fignums()


@pytest.mark.parametrize("decays", [[0, 0.7, 1.0], [0, 1e-4, 1e-3, 0.01], [0.1, 0.8, 1.0, 1.1]])
def test_a_heat_map_shows_no_negative_amounts(decays):
    sweep = swept(rate=[1.0, 2.0], decay=decays)
    ax = draw(ending_in({"a": sweep}, np.ones((sweep.size, 1))), "heatmap")
    assert ax.get_ylim()[0] == 0
    assert ax.get_ylim()[1] > decays[-1]


@pytest.mark.parametrize("others", [30.0, np.inf])
@pytest.mark.parametrize(("better", "sign"), [("higher", 1), ("lower", -1)])
def test_a_perfect_score_is_drawn_as_the_best(better, sign, others):
    score = sign * curve_to([[others], [others], [np.inf], [others]], start=5.0)
    race = ending_in(
        {"a": swept(rate=[1.0, 2.0], decay=[1.0, 2.0])},
        [[1], [1], [0], [1]],
        metrics={"score": score},
        better={"score": better},
    )
    ax = draw(race, "curves", metric="score")
    edge = ax.get_ylim()[sign > 0]
    assert line(ax, "a").get_ydata()[-1] == edge
    assert (ax.lines[-1].get_marker(), *ax.lines[-1].get_xydata()[0]) == ("o", 1, edge)

    ax = draw(race, "sensitivity", metric="score")
    assert line(ax, "a").get_ydata()[-1] == ax.get_ylim()[sign > 0]

    ax = draw(race, "heatmap", metric="score")
    np.testing.assert_allclose(ax.collections[0].get_array()[0, 1], plt.get_cmap("viridis")(1.0))
    assert len(ax.lines) == 1


def test_hue_takes_its_values_from_the_entries_that_are_drawn():
    entries = {n: swept(rate=[1.0, 2.0], b1=b1) for n, b1 in {"a": [0.5, 0.6], "b": [0.9]}.items()}
    race = ending_in({**entries, "c": swept(rate=[1.0, 2.0])}, np.arange(1.0, 9)[:, None])
    assert legend(race.plot.sensitivity("a", "rate", hue="b1")) == ["b1=0.5", "b1=0.6"]
    with pytest.raises(ValueError, match="not swept by 'c'"):
        race.plot.sensitivity("c", hue="b1")
