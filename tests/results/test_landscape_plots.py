"""Windows, surfaces and animations."""

import base64
import io
import re

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.animation import PillowWriter
from PIL import Image, ImageSequence
from results.drawing import draw, legend, line
from results.made_up import descent, result, swept

import jaxrace
from jaxrace import Problem, problems, race, sweep
from jaxrace.plot import _window

NO_MINIMA = np.empty((0, 2))


def frames_of(file):
    with Image.open(file) as gif:
        return [np.asarray(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(gif)]


def test_the_window_is_the_problems_own_unless_a_start_lies_outside():
    data, bounds = descent([0.02, 5.0]).data, np.array([[-5.0, -5], [5, 5]])
    assert _window.choose(data, 0, bounds, NO_MINIMA) is bounds
    grown = _window.choose(data, 0, bounds / 5, NO_MINIMA)
    assert _window.inside(np.array([[-4, 3], [1, -1]]), grown).all()
    assert np.abs(grown).max() < 6


def test_without_bounds_the_window_follows_the_runs_that_are_drawn():
    best_only = _window.choose(descent([0.04]).data, 0, None, NO_MINIMA)
    among_wild = _window.choose(descent([[0.04, 0.1001, 0.2], 5.0]).data, 0, None, NO_MINIMA)
    np.testing.assert_array_equal(among_wild, best_only)
    assert _window.inside(np.array([[-4, 3], [-0.4, 0]]), best_only).all()


def test_a_real_function_is_sampled_where_asked():
    tilted = Problem.from_function(lambda p: (p[0] - 30) ** 2 + 2 * p[1] ** 2 - 7, start=(20, 5))
    done = race(tilted, jaxrace.sgd(0.1), steps=20)
    x, y, loss, _ = done._landscape(0)
    assert x[0] < 20 < 30 < x[-1] < 35
    np.testing.assert_allclose(loss, (x - 30) ** 2 + 2 * y[:, None] ** 2 - 7, atol=1e-4)
    ax = done.plot.paths(bounds=[(29, 31), (-1, 1)])
    assert (ax.get_xlim(), ax.get_ylim()) == ((29, 31), (-1, 1))
    assert ax.collections[0].get_paths()[-1].vertices[:, 0].max() == 31
    with pytest.raises(ValueError, match="`bounds` must be"):
        done.plot.paths(bounds=(1, 0))


def test_basins_of_real_races():
    def drawn(key):
        return jax.random.uniform(key, (2,), minval=-4, maxval=4)

    sgd, ticks = {"SGD": jaxrace.sgd(0.01)}, [-3.0, 3.0]
    grid = sweep(lambda y, x: problems.himmelblau(start=(x, y)), y=ticks, x=ticks)
    ax = race(grid, sgd, steps=100, keep="final").plot.basins()
    keys = {key.get_label(): key.get_facecolor() for key in ax.figure.legends[0].legend_handles}
    assert tuple(ax.collections[0].get_array()[0, 1]) == keys["ends at (3.58, -1.85)"]
    seeded = race(problems.himmelblau(start=drawn), sgd, steps=100, seeds=9)
    dots = seeded.plot.basins().collections[0].get_offsets()
    assert sorted(dots.tolist()) == sorted(seeded.data.params.values[0, :, 0].tolist())


@pytest.mark.parametrize("log", [False, True])
def test_paths_lie_on_the_surface(log):
    race = descent([0.02, 5.0], names=["$^$", "_lost"], lift=-50.0)
    ax = draw(race, "surface", log=log, seed=1)
    x, y, z = line(ax, "$^$").get_data_3d()
    loss = race.data.loss.values[0, 1]
    np.testing.assert_array_equal(np.c_[x, y], race.data.params.values[0, 1])
    assert np.array_equal(z, loss) != log
    assert np.array_equal(np.argsort(z), np.argsort(loss))
    assert ax.get_zlim()[0] <= z.min() < z.max() <= ax.get_zlim()[1]
    assert legend(ax)[1].startswith("_lost\ndiverged at step")


def test_a_surface_needs_a_plane_and_axes_in_three_dimensions():
    with pytest.raises(ValueError, match='projection="3d"'):
        descent([0.02]).plot.surface(ax=plt.subplots()[1])
    with pytest.raises(ValueError, match="two real coordinates"):
        result({"a": swept()}, np.ones((1, 1, 2)), params=np.ones((1, 1, 2, 3))).plot.surface()


def test_a_gif_shows_what_matplotlib_would_draw(tmp_path):
    movie = descent([0.02, 5.0], names=["$^$", "_lost"]).plot.animate(frames=3)
    movie.save(tmp_path / "quick.gif", PillowWriter(fps=10), dpi=50)
    movie.save(tmp_path / "plain.gif", "pillow", dpi=50, savefig_kwargs={})
    quick, plain = frames_of(tmp_path / "quick.gif"), frames_of(tmp_path / "plain.gif")
    assert len(quick) == len(plain) == 3
    distances = [[(np.abs(a - b) > 60).mean() for b in plain] for a in quick]
    assert np.argmin(distances, axis=1).tolist() == [0, 1, 2]
    assert quick[0][0, 0].tolist() == [255, 255, 255]
    assert movie.figure.dpi == plt.rcParams["figure.dpi"]


def test_an_animation_moves_paths_and_curves_together():
    race = descent([0.02, 5.0], names=["a", "lost"])
    left, right = plt.subplots(1, 2)[1]
    movie = race.plot.animate(seed=2, ax=(left, right))
    diverged_at = race.data.diverged_at.values[1, 2]
    for step, crosses in [(diverged_at - 1, 0), (diverged_at, 2)]:
        movie._show(step)
        run = race.data.isel(config=0, seed=2, step=slice(step + 1))
        np.testing.assert_array_equal(line(left, "a").get_xydata(), run.params)
        np.testing.assert_array_equal(line(right, "a").get_ydata(), run.loss)
        assert right.get_title() == f"step {step}"
        assert [each.get_marker() for each in [*left.lines, *right.lines]].count("X") == crosses


def test_an_animation_plays_in_a_notebook_with_no_still_beside_it():
    page = descent([0.02], steps=3).plot.animate()._repr_html_()
    gif = base64.b64decode(re.search(r"image/gif;base64,([^\"]+)", page)[1])
    assert len(frames_of(io.BytesIO(gif))) == 4
    assert not plt.get_fignums()


def test_mistakes_are_explained_before_a_figure_opens():
    for kind in ("animate", "surface"):
        with pytest.raises(ValueError, match='keep="path"'):
            getattr(result({"a": swept()}, np.ones((1, 1, 2))).plot, kind)()
    for name, value in {"frames": 0, "fps": 0, "ax": [1, 2]}.items():
        with pytest.raises(ValueError, match=name):
            descent([0.02]).plot.animate(**{name: value})
    assert not plt.get_fignums()
