import io
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

import jaxrace
from jaxrace import Problem, explore, log_uniform, problems, race, sweep


@pytest.fixture(scope="module")
def box():
    entries = {
        "<b>$a$": sweep(jaxrace.momentum, learning_rate=0.01, decay=[0.5, 0.8, 0.9]),
        "SGD": sweep(jaxrace.sgd, learning_rate=log_uniform(1e-3, 10)),
    }
    return explore(problems.bowl(), entries, steps=30, seed=3)


def pixels(box):
    return np.asarray(Image.open(io.BytesIO(box.children[0].value)))


def headings(box):
    return [card.children[0].value for card in box.children[-1].children]


def test_sliders_run_the_race_they_describe_and_compile_nothing(box):
    moves = [
        (None, "start x", 2.0),
        (None, "start y", -1.0),
        (None, "noise level", 0.5),
        ("<b>$a$", "learning_rate", 0.02),
        ("<b>$a$", "decay", 0.5),
    ]
    for owner, name, value in moves:
        before = pixels(box)
        with CountedCompilations() as compiled:
            box.sliders[owner][name].value = value
        assert not compiled
        assert (pixels(box) != before).any()
    problem = problems.bowl(start=(2, -1), noise=0.5)
    with CountedCompilations() as compiled:
        expected = race(problem, jaxrace.momentum(0.02, 0.5), steps=30, seeds=[3])
    assert compiled
    np.testing.assert_allclose(box.result.data.loss[0, 0], expected.data.loss[0], rtol=1e-3)
    assert not plt.get_fignums()


class CountedCompilations(list):
    def __enter__(self):
        jax.monitoring.register_event_duration_secs_listener(self._listen)
        return self

    def __exit__(self, *error):
        jax.monitoring.unregister_event_duration_listener(self._listen)

    def _listen(self, event, duration, **details):
        if event.endswith("backend_compile_duration"):
            self.append(event)


def test_headings_are_text_and_report_divergence(box):
    box.sliders["SGD"]["learning_rate"].value = 10
    assert "&lt;b&gt;$a$" in headings(box)[1]
    assert f"diverged at step {box.result.data.diverged_at.values[0, 1, 0]}" in headings(box)[2]


def test_a_start_with_no_loss_is_explained_and_can_be_left():
    def f(p):
        return jax.numpy.log(p["a"]) ** 2 + p["b"] ** 2

    noise = {"a": 0.1, "b": 0.0}
    problem = Problem.from_function(f, {"a": 2.0, "b": 1.0}, noise=noise, plot_bounds=(-3, 3))
    box = explore(problem, jaxrace.sgd(0.1), steps=5)
    np.testing.assert_allclose(box.result.data.params[0, 0, 0, :, 1], 0.8 ** np.arange(6), 1e-5)
    box.sliders[None]["start x"].value = -1
    assert "not finite" in box.children[1].value
    box.sliders[None]["start x"].value = 1
    assert box.children[1].value == ""
    assert box.result.data.params.values[0, 0, 0, 0].tolist() == [1, 1]


def test_a_problems_own_arguments_redraw_its_contours():
    def stretched(k):
        return Problem.from_function(
            lambda p: p[0] ** 2 + k * p[1] ** 2, (1, 1), plot_bounds=(-2, 2)
        )

    with jax.enable_x64(True):
        box = explore(sweep(stretched, k=[1.0, 30.0]), jaxrace.sgd(0.0), steps=2)
    before = pixels(box)
    box.sliders[None]["k"].value = 30.0
    assert (box.result.data.loss.values == np.float64(31)).all()
    assert box.result.data.loss.dtype == np.float64
    assert (pixels(box) != before)[:, :300].mean() > 0.2


def test_a_function_of_one_coordinate_has_one_slider_for_its_start():
    box = explore(Problem.from_function(lambda x: x**2, 2.0), jaxrace.sgd(0.25), steps=2)
    assert list(box.sliders[None]) == ["start x", "noise level"]
    before = pixels(box)
    box.sliders[None]["start x"].value = 1
    assert box.result.data.params.values.ravel().tolist() == [1, 0.5, 0.25]
    assert (pixels(box) != before)[:, :300].any()


def test_a_model_has_curves_alone_and_a_flag_has_a_menu():
    line = Problem.from_data(lambda w, x: ((w - x) ** 2).mean(), 0.0, np.ones(4))
    entry = sweep(jaxrace.momentum, learning_rate=0.1, ema=[False, True])
    box = explore(line, entry, steps=1)
    assert box.sliders[None] == {}
    box.sliders["momentum"]["ema"].value = "True"
    assert box.result.data.loss.values.ravel()[-1] == pytest.approx(0.98**2)


def test_mistakes(monkeypatch):
    with pytest.raises(TypeError, match="Call a factory"):
        explore(problems.bowl, jaxrace.sgd(0.1))
    with pytest.raises(TypeError, match="one problem at a time"):
        explore({"bowl": problems.bowl()}, jaxrace.sgd(0.1))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ImportError, match="pip install ipywidgets"):
        explore(problems.bowl(), jaxrace.sgd(0.1))
