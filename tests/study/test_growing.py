"""Studies with budgets, targets and watched values, and studies that go on from earlier ones."""

import numpy as np
import optax
import pytest

import jaxrace
from jaxrace import Problem, compare, given, log_grid, log_uniform, problems, sweep, tune

BOWL = problems.bowl(noise=0.5)
SMALL = {"steps": 30, "trials": 12, "seeds": 4, "report_seeds": 6}
SGD = sweep(optax.sgd, learning_rate=log_uniform(1e-3, 1))
ADAM = sweep(optax.adam, learning_rate=log_uniform(1e-2, 30), b1=[0.5, 0.9], nesterov=[False, True])
SQUARE = Problem.from_function(lambda x: x**2, 1.0)


def assert_same(found, expected):
    assert found.leaderboard()["trials"].to_dict() == expected.leaderboard()["trials"].to_dict()
    assert all(found.best(x) == expected.best(x) for x in expected.leaderboard().index)
    np.testing.assert_allclose(found.tuning.data["loss"], expected.tuning.data["loss"], rtol=1e-3)


@pytest.fixture(scope="module")
def first():
    return compare(BOWL, {"SGD": SGD, "Adam": ADAM}, **SMALL)


def test_a_rival_joins_a_saved_study_for_the_cost_of_its_own_trials(first, tmp_path):
    first.save(tmp_path / "study.nc")
    field = {
        "SGD": SGD,
        "Adam": ADAM,
        "Lion": sweep(optax.lion, learning_rate=log_uniform(1e-2, 9)),
    }
    grown = compare(BOWL, field, **SMALL, resume=jaxrace.load(tmp_path / "study.nc"))
    fresh = compare(BOWL, field, **SMALL)
    assert_same(grown, fresh)
    assert fresh.tuning.steps_run - grown.tuning.steps_run == first.tuning.steps_run


def test_a_newcomer_that_widens_tops_everyone_up(first):
    timid = sweep(optax.rmsprop, learning_rate=log_uniform(1e-6, 1e-4))
    field = {"SGD": SGD, "Adam": ADAM, "Timid": timid}
    grown = compare(BOWL, field, **SMALL, resume=first)
    assert grown.leaderboard()["trials"].nunique() == 1
    assert grown.leaderboard()["trials"]["SGD"] > first.leaderboard()["trials"]["SGD"]
    assert_same(grown, compare(BOWL, field, **SMALL))


@pytest.mark.parametrize(
    "changed",
    [
        {"SGD": sweep(optax.sgd, learning_rate=log_uniform(1e-3, 1), momentum=0.5)},
        {
            "SGD": sweep(
                lambda learning_rate: optax.sgd(learning_rate / 2),
                learning_rate=log_uniform(1e-3, 1),
            )
        },
        {
            "Adam": sweep(
                optax.adam,
                learning_rate=log_uniform(1e-2, 30),
                b1=[0.5, 0.9],
                nesterov=[True, False],
            )
        },
    ],
)
def test_an_entry_whose_mathematics_changed_is_tuned_again(first, changed):
    field = {"SGD": SGD, "Adam": ADAM} | changed
    assert_same(compare(BOWL, field, **SMALL, resume=first), compare(BOWL, field, **SMALL))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"problem": problems.bowl(noise=0.4)}, "another problem"),
        ({"steps": 31}, "had steps=30"),
        ({"seeds": [7, 8]}, "other seeds"),
        ({"target": 1.0}, "had target=None"),
        ({"problem": {"bowl": BOWL}}, "takes a Suite"),
    ],
)
def test_a_study_that_does_not_match_is_refused(first, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(**{"problem": BOWL, "entries": {"SGD": SGD}, **SMALL, **options}, resume=first)


def test_a_random_rival_joins_a_study_with_nothing_random():
    field = {"SGD": sweep(optax.sgd, learning_rate=[0.1, 0.5, 0.9])}
    old = compare(SQUARE, field, **SMALL, record=3)
    field["Noisy"] = sweep(optax.noisy_sgd, learning_rate=[0.1, 0.5, 0.9], key=0)
    assert_same(*(compare(SQUARE, field, **SMALL, record=3, resume=x) for x in (old, None)))


@pytest.mark.parametrize("cut_short", [False, True])
def test_budgets_and_given_values_in_a_suite(cut_short):
    def scaled(scale):
        return Problem.from_function(lambda x: scale * x**2, 1.0)

    def entry(learning_rate, scale, total_steps):
        return optax.sgd(learning_rate / scale / total_steps)

    rates = sweep(
        entry, learning_rate=log_grid(0.1, 1, 8), scale=given("scale"), total_steps=given("steps")
    )
    steps = {"short": 10, "long": lambda scale: 45 * scale}
    options = {"steps": steps, "widen": False, "cut_short": cut_short}
    suite = compare(sweep(scaled, scale=[1, 2]), {"short": rates, "long": rates}, **options)
    study = suite["scale=2"]
    assert study.best("long") == {"learning_rate": 1.0, "scale": 2, "total_steps": 90}
    expected = [2 * (1 - 2 / n) ** (2 * n) for n in (10, 90)]
    np.testing.assert_allclose(study.scores()[:, 0], expected, rtol=1e-4)
    np.testing.assert_allclose(
        study.tuning.leaderboard()["loss"][["short", "long"]], expected, 1e-4
    )
    assert study.leaderboard()["step_budget"].to_dict() == {"short": 10, "long": 90}
    again = compare(
        sweep(scaled, scale=[2, 3]), {"short": rates, "long": rates}, **options, resume=suite
    )
    assert again["scale=2"].tuning.steps_run < study.tuning.steps_run


def test_ranking_by_evaluations_with_stopping():
    field = {"SGD": sweep(optax.sgd, learning_rate=[0.05, 0.2, 0.95]), "L-BFGS": optax.lbfgs()}
    options = {"target": ("grad_norm", 1e-3), "stop": True, "metric": "evaluations_to_target"}
    study = compare(SQUARE, field, steps=10_000, **options, widen=False)
    assert study.best("SGD") == {"learning_rate": 0.2}
    assert study.scores().sel(entry="SGD")[0] == np.ceil(np.log(5e-4) / np.log(0.6))
    assert study.verdict("SGD", "L-BFGS").winner == "L-BFGS"
    assert study.steps_run < 500
    assert tune(SQUARE, field["SGD"], steps=99, **options).best()["learning_rate"] == 0.2


@pytest.mark.parametrize("cut_short", [False, True])
def test_every_trial_keeps_what_was_recorded_and_watched(cut_short):
    rates = sweep(optax.sgd, learning_rate=[0.05, 0.1])
    options = {"record": 2, "watch": lambda s: {"x": s.params}, "cut_short": cut_short}
    study = compare(SQUARE, rates, steps=18, **options, widen=False)
    found = study.tuning.data.sel(step=[9, 18], seed=0)
    np.testing.assert_allclose(found["x"], np.array([[0.9], [0.8]]) ** [9, 18], rtol=1e-4)
    np.testing.assert_allclose(found["loss"], found["x"] ** 2, rtol=1e-5)
    np.testing.assert_allclose(study.result.data["x"][0, 0, 1:], found["x"][1], rtol=1e-5)
