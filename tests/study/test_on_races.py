"""Studies of real optimizers, and their files."""

import copy
import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrace
from jaxrace import log_grid, problems, stats, sweep


def test_the_classic_race(classic):
    (warning,) = classic.warnings
    assert warning.startswith("SGD's best learning_rate, 0.002, is a knife edge")
    assert classic.verdict("Momentum", "RMSProp").winner == "Momentum"
    assert classic.verdict("Momentum", "SGD").winner is None
    assert classic.tuning.steps_run <= 5 * 61 * 16 * 400 / 4
    assert max(map(len, repr(classic).splitlines())) <= 100


def test_the_expected_best_of_a_tuning_falls_to_its_winners(classic):
    curves = stats.expected_best(classic.tuning.data)
    assert (curves.diff().iloc[1:] <= 1e-12).all(axis=None)
    assert curves.iloc[-1].to_dict() == pytest.approx(dict(classic.tuning.leaderboard()["loss"]))


def test_winners_are_those_of_the_full_grid(classic):
    full = jaxrace.race(
        problems.rosenbrock(start=(-1.5, 2.0), noise=0.5),
        jaxrace.presets.classic_entries(log_grid(1e-4, 100, 61)),
        steps=400,
        seeds=16,
        record=1,
        keep="none",
    )
    for entry in ("SGD", "Momentum", "AdaGrad"):
        assert classic.best(entry) == full.best(entry)


def test_without_randomness_there_is_no_interval_and_widening_finds_the_known_rate():
    # On x² + 10y², the slower of the two modes shrinks fastest at the rate 2 / (2 + 20).
    entries = {
        "Tuned": sweep(jaxrace.sgd, learning_rate=log_grid(1e-5, 1e-3, 64)),
        "Slow": jaxrace.sgd(0.01),
    }
    study = jaxrace.compare(problems.bowl(start=(1.0, 1.0)), entries, steps=30)
    assert study.best("Tuned")["learning_rate"] == pytest.approx(1 / 11, rel=0.15)
    assert study.leaderboard()[["low", "high"]].isna().all(axis=None)
    verdict = study.verdict("Slow", "Tuned")
    assert verdict.winner == "Tuned"
    assert np.isnan(verdict.low)
    assert "nothing is random" in str(verdict)
    assert study.tuning.data.sizes["seed"] == 1
    assert study.steps_run - study.tuning.steps_run == 2 * 30


def test_two_implementations_of_one_rule_have_no_winner():
    entries = {"ours": jaxrace.adam(0.02), "optax": optax.adam(0.02), "L-BFGS": optax.lbfgs()}
    study = jaxrace.compare(problems.bowl(noise=0.5), entries, steps=200, seeds=1)
    assert study.verdict("ours", "optax").winner is None
    assert [w.split()[0] for w in study.warnings if "gradients a step" in w] == ["L-BFGS"]


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize("shift", [0.0, -1000.0])
def test_a_constant_rounded_another_way_is_no_win(noise, shift):
    problem = jaxrace.Problem.from_function(lambda p: p @ p + shift, (3, 2), noise=noise)
    entries = {"ours": jaxrace.adam(0.02), "optax": optax.adam(0.02 * (1 + 1e-5))}
    study = jaxrace.compare(problem, entries, steps=100, seeds=1)
    assert study.verdict("ours", "optax").winner is None


def test_a_constant_added_to_a_noisy_bowl_changes_nothing():
    def study(shift):
        problem = jaxrace.Problem.from_function(lambda p: p @ p + shift, (3, 2), noise=3.0)
        entries = {
            "tuned": sweep(jaxrace.sgd, learning_rate=log_grid(1e-3, 1, 7)),
            "restless": jaxrace.sgd(0.1),
        }
        return jaxrace.compare(problem, entries, steps=100, report_seeds=32)

    plain = study(0.0)
    assert plain.verdict("tuned", "restless").winner == "tuned"
    for shifted in map(study, (1000.0, -1000.0)):
        assert shifted.best("tuned") == plain.best("tuned")
        assert shifted.warnings == plain.warnings
        assert shifted.verdict("tuned", "restless").winner == "tuned"


def test_an_error_names_the_entry_as_it_was_given():
    def factory(learning_rate, kind):
        if kind == "second":
            raise ValueError("No such kind.")
        return jaxrace.sgd(learning_rate)

    entries = {"mine": sweep(factory, learning_rate=[0.01, 0.1], kind=["first", "second"])}
    with pytest.raises(ValueError, match=r"^Entry 'mine'.*No such kind"):
        jaxrace.tune(problems.bowl(), entries, steps=5)


def test_choices_that_cannot_be_traced_are_tuned_with_a_hundred_trials():
    entry = sweep(jaxrace.sgd, learning_rate=log_grid(1e-3, 1, 50), momentum=[None, 0.5])
    problem = problems.bowl(noise=0.1)
    tuning = jaxrace.tune(problem, entry, steps=20, trials=100, seeds=2)
    assert tuning.best() == jaxrace.race(problem, entry, steps=20, seeds=2).best()
    assert set(tuning.data["momentum_label"].values) == {"None", ""}


@pytest.fixture(scope="module")
def classifier():
    x = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)

    def margins(weights, batch):
        return batch["x"] @ weights * batch["y"]

    return jaxrace.Problem.from_data(
        lambda *given: jnp.logaddexp(0, -margins(*given)).mean(),
        jnp.array([-1.0, 0.5]),
        {"x": x, "y": np.sign(x.sum(axis=1))},
        batch_size=8,
        split=(0.5, 0.25, 0.25),
        metrics={
            "accuracy": lambda *given: (margins(*given) > 0).mean(),
            "size": lambda weights, batch: abs(weights).sum(),
        },
    )


def test_a_metric_where_higher_is_better(classifier):
    entries = {"slow": jaxrace.sgd(0.05), "fast": jaxrace.sgd(0.5)}
    study = jaxrace.compare(classifier, entries, steps=40, seeds=1, metric="val_accuracy")
    board, verdict = study.leaderboard(), study.verdict("slow", "fast")
    finals = study.result.data["test_accuracy"].values[::-1, :, -1]
    assert board["test_accuracy"].tolist() == pytest.approx(np.median(finals, axis=1))
    assert board.eval("low <= val_accuracy <= high").all()
    assert verdict.low < verdict.difference < verdict.high < 0
    assert str(verdict).startswith("fast beats slow: fast's val_accuracy is higher by")
    assert study.verdict("slow", "fast", "test_loss").low > 0
    with pytest.raises(ValueError, match="cannot rank"):
        study.leaderboard("val_size")


@pytest.mark.parametrize(
    ("metric", "needed"),
    [
        ("val_accuracy", {"loss", "accuracy", "val_loss", "val_accuracy"}),
        ("val_loss", {"loss", "val_loss"}),
        ("loss", {"loss"}),
    ],
)
def test_tuning_scores_only_what_it_needs(classifier, monkeypatch, metric, needed):
    scored = []

    def race(*arguments, **options):
        result = jaxrace.race(*arguments, **options)
        scored.append({name for name, x in result.data.items() if "step" in x.dims})
        return result

    monkeypatch.setattr("jaxrace._tuning.races.race", race)
    study = jaxrace.compare(classifier, jaxrace.sgd(0.5), steps=10, seeds=2, metric=metric)
    assert scored == [needed, set(classifier.evaluate(classifier.start))]
    whole = jaxrace.race(classifier, jaxrace.sgd(0.5), steps=10, seeds=2, record=1)
    np.testing.assert_allclose(study.tuning.data[metric], whole.data[metric], rtol=1e-5)


def test_a_fault_in_what_tuning_skips_is_found_first(classifier, race):
    broken = classifier.metrics[1]._replace(function=lambda weights, state, batch: batch["z"])
    with pytest.raises(KeyError, match="z"):
        jaxrace.compare(dataclasses.replace(classifier, metrics=(broken,)), optax.sgd(1), steps=5)
    assert race.options == []


@pytest.mark.parametrize(
    ("eval_size", "basis"),
    [("all", "all 100 validation"), (64, "a sample of 64 of the 100 validation")],
)
def test_a_verdict_says_how_many_examples_it_rests_on(eval_size, basis):
    problem = jaxrace.Problem.from_data(
        lambda w, batch: ((w - batch) ** 2).mean(),
        3.0,
        np.random.default_rng(0).normal(size=400).astype(np.float32),
        batch_size=8,
        split=(0.5, 0.25, 0.25),
        eval_size=eval_size,
    )
    entries = {"slow": jaxrace.sgd(0.02), "fast": jaxrace.sgd(0.1), "twin": optax.sgd(0.1)}
    suite = jaxrace.compare({"mean": problem}, entries, steps=20, seeds=1)
    study = suite["mean"]
    for rival in ("slow", "twin"):
        assert str(study.verdict("fast", rival)).endswith(f"; scored on {basis} examples.")
    assert "100 test examples" in str(study.verdict("fast", "slow", "test_loss"))
    for shown in (suite, study, study.tuning):
        assert ("Scores rest on a sample" in repr(shown)) == (eval_size != "all")


def test_on_data_tuning_sees_the_arrivals_of_a_race_and_equal_ones_tie(classifier):
    entries = {"a": jaxrace.sgd(0.1), "b": jaxrace.sgd(0.1001), "fast": jaxrace.sgd(1.0)}
    options = {"steps": 300, "seeds": 2, "target": 0.5}
    study = jaxrace.compare(classifier, entries, metric="steps_to_target", **options)
    arrivals = jaxrace.race(classifier, entries, **options).data["steps_to_target"]
    np.testing.assert_array_equal(study.tuning.data["steps_to_target"], arrivals)
    assert study.verdict("a", "b").winner is None
    assert study.verdict("a", "fast").winner == "fast"


@pytest.mark.parametrize(
    ("metric", "message"), [("test_loss", "fit the test set"), ("val_size", "cannot rank")]
)
def test_some_metrics_cannot_tune(classifier, metric, message):
    with pytest.raises(ValueError, match=message):
        jaxrace.tune(classifier, jaxrace.sgd(0.1), steps=5, metric=metric)


@pytest.fixture(scope="module")
def suite():
    return jaxrace.compare(
        sweep(problems.bowl, noise=[0.1, 0.2]),
        {"$fast$ <b>": jaxrace.sgd(0.08), "slow/2": jaxrace.sgd(0.04), "_late": jaxrace.sgd(0.005)},
        steps=100,
        seeds=1,
        metric="steps_to_target",
        target=0.05,
    )


def test_runs_that_never_arrive_are_counted(suite):
    study = suite["noise=0.1"]
    assert study.leaderboard()["steps_to_target"]["_late"] == np.inf
    assert "_late never reached the target on 16 of 16 seeds." in study.warnings
    assert study.verdict("_late", "slow/2").winner == "slow/2"
    scores = stats.profile_score(suite.scores())["score"]
    # Half the rate takes about twice the steps, which leaves two thirds of the area.
    assert scores.tolist() == pytest.approx([1, 2 / 3, 0], abs=0.06)


def test_names_stay_text(suite):
    for shown in (suite, suite["noise=0.1"], suite["noise=0.1"].tuning):
        assert "$fast$ &lt;b&gt;" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()
        assert "$fast$ <b>" in repr(shown)


def test_studies_load_as_they_were_saved(classic, suite, tmp_path):
    path = tmp_path / "study.nc"
    for study in (suite, classic.tuning, classic):
        study.save(path)
        loaded = jaxrace.load(path)
        assert (type(loaded), repr(loaded)) == (type(study), repr(study))
        assert loaded.leaderboard().equals(study.leaderboard())
    assert loaded.tuning.data.identical(classic.tuning.data)
    assert loaded.result.data.identical(classic.result.data)
    assert loaded.best("AdaGrad") == classic.best("AdaGrad")
    assert loaded.verdict("Adam", "SGD") == classic.verdict("Adam", "SGD")

    classic.result.save(path)
    assert type(jaxrace.load(path)) is jaxrace.Result
    classic.save(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="truncated"):
        jaxrace.load(path)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_live_study_can_be_copied(clone):
    def factory(learning_rate, shape):
        return jaxrace.sgd(lambda step: learning_rate * shape(step))

    entries = {
        "a": sweep(factory, learning_rate=[0.01, 0.05, 0.2], shape=lambda step: 1.0),
        "b": jaxrace.sgd(0.01),
    }
    suite = jaxrace.compare({"bowl": problems.bowl(noise=0.1)}, entries, steps=20, seeds=2)
    study = suite["bowl"]
    for each in (study.tuning, study, suite):
        copied = clone(each)
        assert (type(copied), repr(copied)) == (type(each), repr(each))
    assert copied["bowl"].verdict("a", "b") == study.verdict("a", "b")
    assert copied["bowl"].best("a")["learning_rate"] == study.best("a")["learning_rate"]


def test_an_interrupted_comparison_resumes_to_the_same_bits(tmp_path):
    def compare(**options):
        entry = sweep(jaxrace.sgd, learning_rate=log_grid(1e-4, 1e-2, 8))
        return jaxrace.compare(problems.bowl(noise=0.1), entry, steps=20, seeds=4, **options)

    def interrupt(share):
        if share > 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(checkpoint=tmp_path, progress=interrupt)
    stored = {path: path.stat().st_mtime_ns for path in (tmp_path / "000").glob("*.npz")}
    resumed, whole = compare(checkpoint=tmp_path), compare()
    assert stored
    assert all(path.stat().st_mtime_ns == written for path, written in stored.items())
    assert resumed.tuning.data.identical(whole.tuning.data)
    assert resumed.result.data.identical(whole.result.data)
    with pytest.raises(ValueError, match="race"):
        compare(checkpoint=tmp_path, trials=4)


def test_a_factory_in_place_of_an_entry_is_refused_before_anything_compiles(compiles):
    problem = problems.bowl()
    compiles.clear()
    with pytest.raises(TypeError, match="is a factory"):
        jaxrace.tune(problem, {"a": jaxrace.adam}, steps=5)
    assert not compiles


def test_a_studys_races_share_one_trace_of_the_problem():
    traces = []

    def f(p):
        traces.append(1)
        return (p[0] - 1) ** 2 + 3 * p[1] ** 2

    problem = jaxrace.Problem.from_function(f, (3.0, 2.0), noise=0.1)
    entry = jaxrace.sweep(optax.sgd, learning_rate=jaxrace.log_grid(1e-3, 0.3, 12))
    jaxrace.race(problem, entry, steps=20)
    in_a_race = len(traces)
    jaxrace.tune(problem, entry, steps=20, seeds=8)
    assert len(traces) == 2 * in_a_race + 1  # and once to find its metrics


def test_a_branch_that_only_a_widened_range_takes_is_raced_faithfully():
    def factory(learning_rate):
        def update(grads, _):
            is_large = isinstance(learning_rate, float) and learning_rate > 0.0101
            return -grads * (0.5 if is_large else learning_rate)

        return optax.stateless(update)

    problem = jaxrace.Problem.from_function(lambda p: (p[0] - 1) ** 2, (3.0,))
    entry = jaxrace.sweep(factory, learning_rate=jaxrace.log_grid(1e-4, 0.01, 6))
    data = jaxrace.tune(problem, entry, steps=1).data
    is_large = data["learning_rate"].values > 0.0101
    assert is_large.any()
    np.testing.assert_array_equal(
        data["loss"].values.reshape(len(is_large), -1)[:, -1] == 0, is_large
    )
