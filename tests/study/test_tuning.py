"""Trials, rungs, widening and findings, on scripted entries."""

import functools
from collections import Counter

import numpy as np
import pytest
from study.scripted import PROBLEM, START, constant, valley

import jaxrace
from jaxrace import Sweep, log_grid, log_uniform, sweep, uniform

tune = functools.partial(jaxrace.tune, PROBLEM, steps=90)
RATES = log_uniform(1e-4, 1)


def trials_of(tuning, *names):
    return list(zip(*(tuning.data[name].values.tolist() for name in names), strict=True))


def test_distributions_give_the_sweeps_own_sample(race):
    entry = sweep(valley(), learning_rate=RATES, other=uniform(0, 1))
    tuning = tune(entry, trials=20, sample_seed=3, widen=False)
    (expected,) = entry.sample(20, seed=3).axes
    np.testing.assert_allclose(trials_of(tuning, *expected), np.transpose([*expected.values()]))


def test_a_long_grid_is_thinned_evenly_and_says_so(race):
    grid = log_grid(1e-4, 1, 101)
    tuning = tune(
        sweep(valley(), learning_rate=np.random.default_rng(0).permutation(grid)), trials=11
    )
    assert tuning.data["learning_rate"].values.tolist() == grid[::10].tolist()
    assert "grid of 101 configurations was thinned evenly to 11" in tuning.warnings[0]


@pytest.mark.parametrize("rates", [log_grid(1e-4, 1, 16), RATES])
def test_several_axes_share_the_trials_evenly(race, rates):
    entry = sweep(valley(), learning_rate=rates, size=[1, 2, 4, 8], flag=[False, True])
    tuning = tune(entry, trials=32, widen=False)
    assert len(set(trials_of(tuning, "learning_rate", "size", "flag"))) == 32
    assert set(Counter(trials_of(tuning, "size")).values()) == {8}
    assert Counter(trials_of(tuning, "flag")) == {("False",): 16, ("True",): 16}
    assert [type(value) for value in tuning.best().values()] == [float, int, bool]


def test_unequal_budgets_and_untuned_entries_are_marked(race):
    entries = {"a": sweep(valley(), learning_rate=RATES), "b": constant(lambda seed: 2.0)}
    tuning = tune(entries, trials=16)
    assert tuning.leaderboard()[["trials", "note"]].values.tolist() == [[16, ""], [1, "untuned"]]
    assert "unequal: 16 trials for a; no tuning for b" in tuning.warnings[0]
    assert tuning.best("b") == {}


@pytest.mark.parametrize("trials", [16, 24, 64, 100])
def test_it_takes_a_quarter_of_the_steps_and_counts_them(race, trials):
    tuning = tune(sweep(valley(), learning_rate=RATES), trials=trials)
    assert tuning.steps_run == sum(steps for *_, steps in race.runs) <= trials * 16 * 90 / 4
    assert {steps for *_, steps in race.runs} == {90}
    assert len(set(map(repr, race.runs))) == len(race.runs)
    nearest = min(race.tried("factory"), key=lambda rate: abs(np.log(rate / 0.01)))
    assert tuning.best() == {"learning_rate": nearest}


@pytest.mark.parametrize("seeds", [1, 2, 3, 5, 40, [7, 3, 11]])
def test_the_winner_meets_every_seed(race, seeds):
    tuning = tune(sweep(valley(), learning_rate=RATES), trials=16, seeds=seeds)
    met = [seed for _, arguments, seed, _ in race.runs if arguments == tuning.best()]
    assert met == list(range(seeds) if isinstance(seeds, int) else seeds)


def test_noisy_trials_lose_little_to_the_full_grid(race):
    factory, grid = valley(own_noise=0.2), log_grid(1e-4, 1, 64)
    losses = []
    for first in range(0, 160, 16):
        seeds = range(first, first + 16)
        means = [np.mean(list(map(factory(rate), seeds))) for rate in grid]
        ours = tune(sweep(factory, learning_rate=grid), seeds=seeds).best()["learning_rate"]
        losses.append(np.log10(ours / 0.01) ** 2 - np.log10(grid[np.argmin(means)] / 0.01) ** 2)
    assert np.mean(losses) < 0.2 / np.sqrt(16)


@pytest.mark.parametrize("failure", [np.inf, 1e9])
def test_a_sound_trial_is_recalled_when_the_finalists_were_lucky(race, failure):
    def factory(learning_rate):
        return lambda seed: (
            failure if learning_rate > 0.011 and seed >= 8 else -np.log(learning_rate)
        )

    tuning = tune(sweep(factory, learning_rate=log_grid(1e-4, 1, 33)))
    assert tuning.best() == {"learning_rate": 0.01}


def test_cutting_short_is_cheaper_and_says_so(race):
    entry = sweep(valley(), learning_rate=RATES)
    short, full = tune(entry, cut_short=True), tune(entry)
    assert {steps for *_, steps in race.runs} == {10, 30, 90}
    assert short.steps_run < full.steps_run / 2
    assert short.best() == full.best()
    assert "start fast" in short.warnings[0]
    with pytest.raises(ValueError, match="cut_short"):
        jaxrace.stats.expected_best(short.data)


@pytest.mark.parametrize("best", [1e-7, 30.0])
@pytest.mark.parametrize("rates", [log_uniform(1e-4, 1e-2), log_grid(1e-4, 1e-2, 32)])
def test_widening_reaches_the_optimum_with_equal_budgets(race, best, rates):
    entries = {
        "cramped": sweep(valley(best), learning_rate=rates),
        "content": sweep(valley(1e-3), learning_rate=rates),
    }
    tuning = tune(entries, trials=32)
    assert tuning.best("cramped")["learning_rate"] == pytest.approx(best, rel=0.3)
    assert tuning.leaderboard()["trials"].tolist() == [64, 64]
    assert 1e-4 <= race.tried("content")[0] < race.tried("content")[-1] <= 1e-2
    assert tuning.warnings == []


def test_an_edge_is_found_among_idle_arguments(race):
    idle = {"first": uniform(0, 1), "second": uniform(0, 1)}
    tuning = tune(sweep(valley(3.0), learning_rate=log_uniform(1e-4, 1e-1), **idle))
    assert tuning.best()["learning_rate"] == pytest.approx(3, rel=0.3)
    assert not any("improving" in warning for warning in tuning.warnings)


def test_without_widening_an_edge_is_a_finding(race):
    tuning = tune(sweep(valley(1.0), learning_rate=log_grid(1e-4, 1e-2, 9)), widen=False)
    assert race.tried("factory")[-1] == 0.01
    (warning,) = tuning.warnings
    assert "learning_rate, 0.01, is at the upper edge" in warning
    assert "upper edge" in repr(tuning)


def rising(**arguments):
    (value,) = arguments.values()
    return lambda seed: 50 - 10 * value


@pytest.mark.parametrize("given", [[0.1, 0.3, 0.5], uniform(0.1, 0.5), log_uniform(0.01, 0.5)])
def test_an_unknown_argument_widens_only_within_declared_limits(race, given):
    entry = sweep(rising, b1=given)
    assert "limits={'b1': (low, high)}" in tune(entry).warnings[0]
    assert race.tried("rising", "b1")[-1] <= 0.5
    declared = tune(entry, limits={"b1": (0, 0.75)})
    assert 0.73 < declared.best()["b1"] <= race.tried("rising", "b1")[-1] <= 0.75
    assert declared.warnings == []


def test_ints_widen_as_ints_and_an_unknown_grid_gains_no_new_values(race):
    entries = {"a": sweep(rising, size=[1, 2, 3]), "b": sweep(rising, power=[1, 4])}
    tuning = tune(entries, limits={"size": (1, 6)})
    assert race.tried("a", "size") == [1, 2, 3, 4, 5, 6]
    assert type(tuning.best("a")["size"]) is int
    assert race.tried("b", "power") == [1, 4]
    assert "unequal" in tuning.warnings[-1]


@pytest.mark.parametrize("way", [1, -1])
def test_our_own_decays_stay_legal(race, way):
    def factory(b2):
        return lambda seed: 50 + way * np.log(1 - b2)

    factory.__module__ = jaxrace.adam.__module__
    best = tune(sweep(factory, b2=[0.5, 0.8, 0.9])).best()["b2"]
    assert best > 0.999 if way > 0 else best < 0.05
    assert 0 <= race.tried("factory", "b2")[0] < race.tried("factory", "b2")[-1] < 1


def test_a_mix_of_ints_and_floats_is_a_range_whose_values_keep_their_types(race):
    given = (0.1, 1, 10)
    tuning = tune(Sweep(valley(300.0), ({"learning_rate": given},)))
    assert tuning.best()["learning_rate"] == pytest.approx(300, rel=0.3)
    passed = [arguments["learning_rate"] for _, arguments, *_ in race.runs]
    assert {repr(rate) for rate in passed if rate in given} == {"0.1", "1", "10"}

    tuning = tune(Sweep(lambda beta: lambda seed: 1 + 50 * beta, ({"beta": (0, 0.5, 0.9)},)))
    assert repr(tuning.best()) == "{'beta': 0}"
    assert "beta, 0, is at the lower edge" in tuning.warnings[0]
    assert {repr(arguments["beta"]) for _, arguments, *_ in race.runs if "beta" in arguments} == {
        "0",
        "0.5",
        "0.9",
    }


def test_an_int_and_its_float_are_two_choices(race):
    entry = Sweep(lambda share: lambda seed: 1 + isinstance(share, int), ({"share": (1, 1.0)},))
    assert repr(tune(entry).best()) == "{'share': 1.0}"


def test_best_is_what_was_tuned_whatever_is_edited_later(race):
    options = [{"sizes": [1]}, {"sizes": [2]}]
    tuning = tune(sweep(lambda option: lambda seed: option["sizes"][0], option=options))
    options[0]["sizes"].append(5)
    tuning.best()["option"]["sizes"].clear()
    assert tuning.best() == {"option": {"sizes": [1]}}


@pytest.mark.parametrize("trials", [16, 200])
def test_races_know_entries_by_their_own_names(race, trials):
    entry = sweep(valley(), learning_rate=RATES, kind=["x", "y"])
    tuning = tune({"a": entry, "a ": entry}, trials=trials)
    assert {name for name, *_ in race.runs} == {"a", "a "}
    assert len({repr(run[1]) for run in race.runs if run[0] == "a"}) >= trials
    assert tuning.best("a")["learning_rate"] == pytest.approx(0.01, rel=0.3)


def test_no_decay_and_no_clipping_are_no_edges(race):
    def factory(weight_decay, clip):
        return lambda seed: 1 + weight_decay + 1 / clip

    tuning = tune(sweep(factory, weight_decay=[0, 0.1, 1], clip=[1, 2, np.inf]))
    assert tuning.best() == {"weight_decay": 0, "clip": np.inf}
    assert (tuning.warnings, tuning.data.sizes["config"]) == ([], 9)


@pytest.mark.parametrize("rates", [log_grid(1e-9, 1e-7, 5), log_grid(100, 1e4, 5)])
def test_a_range_in_which_nothing_learns_widens_the_right_way(race, rates):
    def factory(learning_rate):
        loss = START if learning_rate < 1e-5 else 1 + np.log10(learning_rate / 0.01) ** 2
        return lambda seed: np.inf if learning_rate > 1 else loss

    entry = sweep(factory, learning_rate=rates)
    assert 0.005 < tune(entry).best()["learning_rate"] < 0.02
    assert any("never learned" in warning for warning in tune(entry, widen=False).warnings)


def test_an_entry_that_always_diverges_has_no_best(race):
    tuning = tune(sweep(lambda size: lambda seed: np.inf, size=[1, 2, 3]))
    assert "diverged on 16 of 16 seeds" in repr(tuning)
    with pytest.raises(ValueError, match="none is best"):
        tuning.best()


def test_a_search_that_missed_a_far_better_neighbour_says_so(race):
    def factory(learning_rate):
        return lambda seed: np.inf if learning_rate > 0.05 else max(1, START - 5000 * learning_rate)

    (warning,) = tune(sweep(factory, learning_rate=[1e-3, 1e-2, 1e-1])).warnings
    assert "0.01, is not its optimum: loss is 50 there, 60 at 0.008 and 37.5 at 0.0125" in warning


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trials": 0}, "trials must be"),
        ({"trials": 10**12}, "at most 1,000,000 trials"),
        ({"seeds": 10**9}, "at most 1,000,000 seeds. Lower seeds="),
        ({"seeds": range(10**30)}, "at most 1,000,000 seeds"),
        ({"seeds": 10**6, "trials": 10**6}, "at most 50,000,000 pairs"),
        ({"metric": "los"}, "Did you mean 'loss'"),
        ({"metric": "steps_to_target"}, "needs target="),
        ({"limits": {"lr": (0, 1)}}, "Did you mean 'learning_rate'"),
        ({"limits": {"learning_rate": (1, 0)}}, r"must be \(low, high\)"),
        ({"limits": {"learning_rate": (0, 0.1)}}, "Entry 'a'.*outside its limits"),
        ({"entries": sweep(rising, high=[1, 2])}, "column of the leaderboard"),
        ({"entries": {}}, "no entries"),
        ({"problem": {"a": PROBLEM}}, "one problem"),
    ],
)
def test_refusals_come_before_any_race(race, arguments, message):
    given = {"problem": PROBLEM, "entries": {"a": sweep(valley(), learning_rate=RATES)}}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrace.tune(**given | arguments, steps=10)
    assert race.runs == []
