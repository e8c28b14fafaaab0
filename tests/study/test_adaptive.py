"""Adaptive search, on scripted scores whose optimum is known, and on real races."""

import jax
import numpy as np
import optax
import pytest
from study.scripted import PROBLEM, noise

import jaxrace
from jaxrace import log_grid, log_uniform, stats, sweep, tune, uniform

RANGES = {
    "learning_rate": log_uniform(1e-5, 1),
    "a": uniform(0, 1),
    "b": uniform(0, 1),
    "idle": uniform(0, 1),
}


def loss_of(learning_rate, a, b, idle=0, best=1e-2):
    return 1 + np.log10(learning_rate / best) ** 2 + 9 * (a - 0.3) ** 2 + 9 * (b - 0.6) ** 2


def entry(change=lambda loss, seed, given: loss, **ranges):
    def factory(**given):
        own = {name: x for name, x in given.items() if name in (*RANGES, "best")}
        return lambda seed: change(loss_of(**own), seed, given)

    return sweep(factory, **RANGES | ranges)


def regret(tuning, **known):
    return loss_of(**{name: tuning.best()[name] for name in RANGES}, **known) - 1


def test_it_is_the_default_from_three_distributions_and_beats_sobol_with_fewer_steps(race):
    options = {"steps": 9, "widen": False}
    adaptive, sobol = (tune(PROBLEM, entry(), search=x, **options) for x in (None, "sobol"))
    assert regret(adaptive) < 0.02 < 0.1 < regret(sobol)
    assert adaptive.steps_run < sobol.steps_run
    assert adaptive.data.sizes["config"] == 64
    assert adaptive.data.identical(tune(PROBLEM, entry(), **options).data)
    assert "adaptive" not in tune(PROBLEM, entry(a=0.3, b=0.6), **options).data.attrs


@pytest.mark.parametrize(
    "change",
    [
        lambda loss, seed, given: (
            np.inf if given["learning_rate"] > 0.02 or given["a"] > 0.5 else loss
        ),
        lambda loss, seed, given: loss + 0.05 * noise(seed, given["a"]),
    ],
    ids=["divergence", "noise"],
)
def test_it_is_robust(race, change):
    assert regret(tune(PROBLEM, entry(change), steps=9, widen=False)) < 0.1


def test_a_scores_unit_and_zero_change_no_trial(race):
    plain, shifted = entry(), entry(lambda loss, *_: loss / 4 - 8)
    found = (tune(PROBLEM, x, steps=9, trials=32, widen=False).data["a"] for x in (plain, shifted))
    np.testing.assert_array_equal(*found)


def test_grids_and_categories_keep_to_their_values(race):
    def change(loss, seed, given):
        return (
            loss
            + (given["kind"] != "good")
            + abs(given["count"] - 4) / 4
            + (given["clip"] < np.inf)
        )

    rates = log_grid(1e-5, 1, 11)
    mixed = entry(
        change,
        learning_rate=rates,
        kind=["bad", None, "good"],
        count=[1, 2, 4, 8],
        clip=[1.0, 2.0, np.inf],
    )
    best = tune(PROBLEM, mixed, steps=9, trials=96, widen=False).best()
    assert (best["learning_rate"], best["kind"], best["count"], best["clip"]) == (
        0.01,
        "good",
        4,
        np.inf,
    )
    assert set(race.tried("factory")) <= set(rates)
    assert {type(x) for x in race.tried("factory", "count")} == {int}


def test_it_follows_a_widened_range_and_all_entries_get_the_same_budget(race):
    field = {
        "narrow": entry(learning_rate=log_uniform(1e-6, 1e-3)),
        "plain": entry(a=0.3, b=0.6, idle=0),
    }
    tuning = tune(PROBLEM, field, steps=9)
    assert tuning.best("narrow")["learning_rate"] == pytest.approx(0.01, rel=0.3)
    assert tuning.leaderboard()["trials"].nunique() == 1
    edged = tune(PROBLEM, field, steps=9, widen=False)
    assert any("upper edge" in text and "still improving" in text for text in edged.warnings)


def test_its_tuning_curve_is_the_best_so_far(race):
    tuning = tune(PROBLEM, entry(), steps=9, trials=24, widen=False)
    losses = tuning.data["loss"].values[:, 0, -1]
    np.testing.assert_allclose(
        stats.expected_best(tuning.data)["factory"], np.minimum.accumulate(losses)
    )
    assert "adaptive" in tuning.plot.tuning_curves().get_legend().get_texts()[0].get_text()


def test_on_a_network_all_batches_and_rungs_share_one_program(compiles, cpu):
    model = jaxrace.problems.digits_mlp(hidden=33)
    adam = sweep(
        optax.adam, learning_rate=log_uniform(1e-3, 0.1), b1=uniform(0, 0.9), b2=uniform(0.5, 0.99)
    )
    tune(model, adam, steps=40, trials=8, seeds=1, widen=False)
    compiles.clear()
    tune(model, adam, steps=40, trials=40, seeds=9, widen=False)
    assert not compiles


def test_widening_one_entry_takes_the_program_of_all_and_changes_no_score(compiles, cpu):
    model, rates = jaxrace.problems.digits_mlp(hidden=34), log_grid(1e-3, 100, 6)
    entries = {
        "SGD": sweep(optax.sgd, learning_rate=rates),
        "Adam": sweep(optax.adam, learning_rate=log_grid(1e-6, 1e-4, 6)),
    }
    compiles.clear()
    widened = tune(model, entries, steps=40, seeds=2)
    assert len(compiles) <= 3  # the start, the draws and the loop
    best = widened.best("Adam")
    assert best["learning_rate"] > 1e-4
    alone = jaxrace.run(model, optax.adam(**best), jax.random.key(0), steps=40)
    is_best = widened.data["learning_rate"] == best["learning_rate"]
    found = widened.data["val_loss"][is_best & (widened.data["entry"] == "Adam"), 0, -1]
    np.testing.assert_allclose(found, model.evaluate(alone.params)["val_loss"], rtol=1e-3)


def test_a_checkpoint_or_a_study_resumes_it(tmp_path):
    adam = sweep(
        optax.adam, learning_rate=log_uniform(0.01, 9), b1=uniform(0, 0.9), b2=uniform(0.5, 0.99)
    )
    bowl, options = jaxrace.problems.bowl(noise=0.3), {"steps": 40, "seeds": 4, "widen": False}
    whole = tune(bowl, adam, trials=48, **options)

    def interrupt(share):
        if (tmp_path / "003").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(bowl, adam, trials=48, **options, checkpoint=tmp_path, progress=interrupt)
    assert tune(bowl, adam, trials=48, **options, checkpoint=tmp_path).data.identical(whole.data)
    again = tune(bowl, adam, trials=48, **options, resume=whole)
    assert again.best() == whole.best()
    assert again.steps_run < whole.steps_run / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": "tpe"}, "search must be"),
        ({"search": "adaptive", "cut_short": True}, "whole runs"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tune(PROBLEM, entry(), steps=9, **options)


def test_twins_that_differ_in_their_luck_get_no_verdict_and_a_real_gap_does(race):
    def chance(loss, seed, given):
        """Each seed has an optimum of its own, which a search on one seed finds."""
        return loss + 0.5 * noise(seed) * given["idle"] + 0.1 * noise(seed, "level")

    field = {
        "one": entry(chance),
        "twin": sweep(entry(chance).factory, **dict(reversed(RANGES.items()))),
        "worse": entry(lambda *ends: chance(*ends) + 3),
    }
    for seed in range(3):
        options = {"report_seeds": 64, "sample_seed": seed, "limits": {"idle": (0, 1)}}
        study = jaxrace.compare(PROBLEM, field, steps=9, **options)
        assert study.verdict("one", "twin").winner is None
        assert study.verdict("one", "worse").winner == "one"
