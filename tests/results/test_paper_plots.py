"""What a figure for a paper needs: gaps, labelled contours, graphs, room, spirals and formulas."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Text
from results.drawing import draw, legend, line
from results.made_up import Source, descent, ending_in, result, swept

from jaxrace import Problem, load, race, sgd
from jaxrace._result.landscape import Landscape
from jaxrace.plot import _window

LEAGUE = [f"Schedule-free AdamW with warmup, no. {i}" for i in range(15)]


def test_the_gap_to_a_number_is_logarithmic_though_rounding_goes_past_it():
    loss = np.float32([[[-39, -39.16, -39.16617]]])
    ax = draw(result({"a": swept()}, loss), "curves", gap=-39.166166)
    np.testing.assert_allclose(line(ax, "a").get_ydata(), [0.166166, 0.006166, 0], rtol=1e-3)
    assert (ax.get_yscale(), ax.get_ylabel()) == ("symlog", "loss + 39.1662")
    beaten = result({"a": swept()}, loss).plot.curves(gap=-39.1)
    assert beaten.get_ylim()[0] < line(beaten, "a").get_ydata()[-1] < 0


def test_the_gap_to_the_best_counts_every_run_and_follows_the_metrics_direction():
    loss = np.array([[[9, 5, 4.0]], [[9, 3, np.inf]]])
    metrics = {"accuracy": np.where(np.isinf(loss), -np.inf, 1 - loss / 10)}
    done = result(
        {"a": swept(), "b": swept()}, loss, metrics=metrics, better={"accuracy": "higher"}
    )
    assert line(done.plot.curves("a", gap="best"), "a").get_ydata().tolist() == [6, 2, 1]
    ax = done.plot.curves(metric="accuracy", gap="best")
    np.testing.assert_allclose(line(ax, "a").get_ydata(), [0.6, 0.2, 0.1])
    assert ax.get_ylabel().endswith("0.7 − accuracy")


def test_the_gap_to_the_minimum_is_exact_or_refused(tmp_path):
    bowl = Problem.from_function(
        lambda p: ((p - 0.3) ** 2).sum() - 7, (1.3, 2.3), minimum=(0.3, 0.3)
    )
    done = race(bowl, {"a": sgd(0.25)}, steps=4)
    gaps = line(done.plot.curves(gap="minimum"), "a").get_ydata()
    np.testing.assert_allclose(gaps, 5 * 0.25 ** np.arange(5), rtol=1e-4)
    done.save(tmp_path / "race.nc")
    with pytest.raises(ValueError, match="Pass the value itself"):
        load(tmp_path / "race.nc").plot.curves(gap="minimum")


@pytest.mark.parametrize("gap", ["least", True, np.nan, [0, 1]])
def test_other_gaps_are_refused(gap):
    with pytest.raises(ValueError, match="`gap` must be"):
        descent([0.02]).plot.curves(gap=gap)
    assert not plt.get_fignums()


@pytest.mark.parametrize("lift", [0, -1000])
def test_a_contours_label_is_the_loss_there_and_clear_of_the_path(lift):
    ax = draw(descent([0.02], names=["a"], lift=lift), "paths")
    places = np.array([text.get_position() for text in ax.texts])
    said = np.array([float(text.get_text().replace("−", "-")) for text in ax.texts])
    assert len(set(said)) == len(said) >= 4
    np.testing.assert_allclose(said - lift, places**2 @ [1, 10], rtol=0.08)
    assert np.linalg.norm(places[:, None] - line(ax, "a").get_xydata(), axis=-1).min() > 0.25


def on_a_line(source):
    x = np.array([[[3, -1.5, 0.75]], [[3, -60, 1200]]])
    return result({"a": swept(), "wild": swept()}, x**2, params=x[..., None], source=source)


def test_paths_on_one_coordinate_hop_along_its_graph():
    x, source = np.linspace(-4, 4, 81), Source()
    source.landscape = lambda *_: Landscape(x, np.zeros(1), x[None] ** 2, np.zeros((1, 1)))
    done = on_a_line(source)
    ax = draw(done, "paths")
    assert line(ax, "a").get_xydata().tolist() == [[3, 9], [-1.5, 2.25], [0.75, 0.5625]]
    np.testing.assert_array_equal(line(ax, "_graph").get_xydata(), np.c_[x, x**2])
    assert line(ax, "minimum").get_xydata().tolist() == [[0, 0]]
    assert -1 < ax.get_ylim()[0] < 0 < 9 < ax.get_ylim()[1] < 16
    near = done.plot.paths(bounds=(-2, 1))
    assert (near.get_xlim(), 2.25 < near.get_ylim()[1] < 4) == ((-2, 1), True)
    assert done.plot.paths(bounds=[(-2, 1), (0, 50)]).get_ylim() == (0, 50)
    with pytest.raises(ValueError, match="two real coordinates"):
        done.plot.surface()


def test_a_real_graph_is_sampled_and_saved(tmp_path):
    race(Problem.from_function(lambda x: x**4 - x, 2.0), sgd(0.05), steps=5).save(tmp_path / "a.nc")
    x, loss = line(load(tmp_path / "a.nc").plot.paths(), "_graph").get_data()
    assert x[0] < 0.4 < 2 < x[-1]
    np.testing.assert_allclose(loss, x**4 - x, atol=1e-4)


def test_without_a_graph_the_points_that_runs_met_stand_in():
    left, _ = on_a_line(None).plot.animate("wild").figure.axes
    x, loss = line(left, "_graph").get_data()
    assert (len(x) > 0, line(left, "_graph").get_linestyle()) == (True, "None")
    np.testing.assert_array_equal(loss, x**2)


def game(*factors, steps=80):
    """Descent-ascent on `x * y` multiplies `x + iy` by `1 + i * rate` at each step."""
    with np.errstate(over="ignore", invalid="ignore"):
        z = (1 + 1j) * np.array(factors)[:, None, None] ** np.arange(steps + 1)
    entries = {str(i): swept() for i in range(len(factors))}
    return result(entries, np.nan_to_num(abs(z), nan=np.inf), params=np.stack([z.real, z.imag], -1))


def window_of(done):
    ax = done.plot.paths()
    return np.c_[ax.get_xlim(), ax.get_ylim()]


OUTWARDS, INWARDS = 1 + 0.15j, 0.955 + 0.15j


@pytest.mark.parametrize("done", [game(OUTWARDS, INWARDS), game(OUTWARDS, steps=300)])
def test_the_window_keeps_an_outward_spiral(done):
    assert _window.inside(done.data.params.values, window_of(done)).all()


@pytest.mark.parametrize("factor", [1 + 3j, -1.05, 1.05], ids=["leaps", "zigzags", "drifts"])
def test_a_run_that_blows_up_leaves_the_window_as_it_was(factor):
    np.testing.assert_array_equal(window_of(game(INWARDS, factor)), window_of(game(INWARDS)))


def test_an_endless_spiral_is_followed_for_some_turns_only():
    assert 5 < np.abs(window_of(game(OUTWARDS, INWARDS, steps=2000))).max() < 10


@pytest.mark.parametrize("kind", ["curves", "paths"])
def test_a_long_legend_leaves_the_plot_its_width_and_covers_nothing(kind):
    done = descent([[0.001, rate] for rate in np.linspace(0.002, 0.04, 15)], names=LEAGUE, steps=3)
    ours = draw(done, kind)
    assert ours.bbox.width > 0.8 * ours.figure.bbox.width
    assert ours.figure.get_figwidth() < 7.5
    assert ours.title.get_window_extent().y1 <= ours.figure.bbox.y1
    for ax in (ours, draw(done, kind, ax=plt.subplots(figsize=(7, 6), layout="constrained")[1])):
        box, page = ax.get_legend().get_window_extent(), ax.figure.bbox
        assert [text.split("\n")[0] for text in legend(ax)[:15]] == LEAGUE
        assert 0 <= box.x0 < box.x1 <= page.x1
        assert 0 <= box.y0 < box.y1 <= ax.xaxis.label.get_window_extent().y0


def test_a_path_that_is_never_in_view_does_not_upset_the_layout():
    axes = plt.subplots(1, 2, layout="constrained")[1]
    draw(descent([0.02], source=None), "paths", bounds=(10, 11), ax=axes[1])
    assert axes[1].get_position().width > 0.35


def formulas(figure):
    texts = (text for text in figure.findobj(Text) if "$" in text.get_text())
    return {text.get_text(): text.get_parse_math() for text in texts}


@pytest.mark.parametrize("kind", ["curves", "sensitivity", "heatmap"])
def test_names_are_typeset_and_relabelled_on_request_only(kind):
    entries = {name: swept(b1=[0.5, 0.9], rate=[1.0, 2.0]) for name in ("Adam", r"Adam, $\mu$P")}
    done = ending_in(entries, np.arange(1.0, 9)[:, None])
    plots = done.plot
    axes = getattr(plots.typeset({"b1": r"$\beta_1$", "Adam": "$A$", "os": "$!$"}), kind)()
    figure = np.ravel(axes)[0].figure
    figure.canvas.draw()
    assert all(formulas(figure).values())
    lines = {each for text in formulas(figure) for each in text.split("\n")}
    assert {"$A$", r"Adam, $\mu$P"} <= lines
    assert any(r"$\beta_1$=0.5" in each for each in lines)
    assert not any(
        "b1" in text.get_text() or "!" in text.get_text() for text in figure.findobj(Text)
    )
    assert set(formulas(np.ravel(getattr(plots, kind)())[0].figure).values()) == {False}


@pytest.mark.parametrize(
    ("labels", "message"),
    [({"b1": r"$\bta$"}, "cannot be typeset"), ({"b1": "$\beta$"}, "raw"), (["b1"], "must map")],
)
def test_a_bad_label_is_refused_at_once(labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        descent([0.02]).plot.typeset(labels)
