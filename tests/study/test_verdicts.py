"""Leaderboards and verdicts, on scripted entries."""

import functools
import itertools

import numpy as np
import pytest
import scipy.stats
from study.scripted import PROBLEM, START, constant, noise, valley

import jaxrace
from jaxrace import log_grid, log_uniform, sweep

compare = functools.partial(jaxrace.compare, PROBLEM, steps=10)


def around(level, label, spread=1.0):
    return constant(lambda seed: level + spread * noise(label, seed))


def test_winners_are_scored_on_fresh_seeds_that_all_share(race):
    entries = {
        name: sweep(valley(own_noise=0.1), learning_rate=log_uniform(1e-4, 1)) for name in "ab"
    }
    study = compare(entries, seeds=[3, 40, 7], report_seeds=9, trials=16)
    assert study.scores()["seed"].values.tolist() == list(range(41, 50))
    assert study.steps_run == 10 * len(race.runs)
    finals = list(map(entries["a"].factory(**study.best("a")), range(41, 50)))
    interval = scipy.stats.quantile_test(finals).confidence_interval()
    row = study.leaderboard().loc["a"]
    assert row[["loss", "low", "high"]].tolist() == pytest.approx([np.median(finals), *interval])
    assert row["learning_rate"] == study.best("a")["learning_rate"]
    with pytest.raises(ValueError, match="Seed 7 is in both"):
        compare(entries, seeds=8, report_seeds=[7, 8])


def test_pairing_finds_a_gap_far_below_the_spread_of_seeds(race):
    study = compare({"a": around(20, "shared", 5), "b": around(20.5, "shared", 5)})
    forward, backward = study.verdict("a", "b"), study.verdict("b", "a")
    assert forward.winner == backward.winner == "a"
    assert (forward.difference, forward.low, forward.high) == pytest.approx([-0.5] * 3)
    assert backward.difference == pytest.approx(0.5)
    assert str(forward) == str(backward)
    assert str(forward).startswith("a beats b: a's loss is lower by 0.5 (95% interval 0.5 to 0.5")


def test_more_entries_widen_the_interval(race):
    entries = {name: around(10, name) for name in "abcde"}
    five, two = compare(entries), compare({name: entries[name] for name in "ab"})
    wide, narrow = five.verdict("a", "b"), two.verdict("a", "b")
    assert wide.low < narrow.low < narrow.high < wide.high
    assert "corrected for 10 pairs" in str(wide)


def test_equal_entries_seldom_have_a_winner(race):
    def entry(*labels):
        def final(seed):
            return np.inf if noise("fails", *labels, seed) > 1.3 else np.exp(noise(*labels, seed))

        return constant(final)

    named = []
    for repeat in range(40):
        study = compare({name: entry(name, repeat) for name in "abc"}, seeds=1)
        named.append(any(study.verdict(*pair).winner for pair in itertools.combinations("abc", 2)))
    assert scipy.stats.binomtest(sum(named), 40, 0.05, alternative="greater").pvalue > 0.05


@pytest.mark.parametrize(("entries", "needed"), [(2, 6), (5, 9)])
def test_too_few_seeds_is_said_plainly(race, entries, needed):
    field = {str(i): around(10 + 10 * i, i) for i in range(entries)}
    assert compare(field, report_seeds=needed).verdict("0", "1").winner == "0"
    verdict = compare(field, report_seeds=needed - 1).verdict("0", "1")
    assert (verdict.winner, verdict.low, verdict.high) == (None, -np.inf, np.inf)
    assert f"too few for any verdict among {entries} entries" in str(verdict)
    assert f"report_seeds={needed}" in str(verdict)


def test_under_five_seeds_there_is_no_interval(race):
    study = compare(around(10, "a"), report_seeds=4)
    assert study.leaderboard()[["low", "high"]].isna().all(axis=None)
    assert "too few for an interval" in repr(study)


def test_a_cramped_range_withholds_the_verdict_until_it_is_widened(race):
    rates = log_grid(1e-4, 1e-2, 9)
    entries = {
        "cramped": sweep(valley(1.0, floor=1), learning_rate=rates),
        "content": sweep(valley(1e-3, floor=2), learning_rate=rates),
    }
    verdict = compare(entries, widen=False).verdict("content", "cramped")
    assert verdict.winner is None
    assert verdict.high < 0
    assert "cramped's best learning_rate, 0.01, is at the upper edge" in str(verdict)
    assert compare(entries).verdict("content", "cramped").winner == "cramped"


@pytest.mark.parametrize(("rival", "winner"), [(9.0, "rival"), (9.97, None)])
def test_a_flat_edge_withholds_only_a_verdict_that_it_could_overturn(race, rival, winner):
    flat = sweep(lambda size: lambda seed: 10.15 - 0.05 * size, size=[1, 2, 3])
    study = compare({"flat": flat, "rival": constant(lambda seed: rival)})
    assert "hardly changes" in study.warnings[0]
    assert study.verdict("flat", "rival").winner == winner


@pytest.mark.parametrize("final", [START, 0.99 * START, 2 * START, np.inf])
def test_beating_a_baseline_that_never_learned_is_no_verdict(race, final):
    study = compare({"mine": around(10, "a"), "base": constant(lambda seed: final)})
    verdict = study.verdict("mine", "base")
    assert verdict.winner is None
    assert "base never learned" in str(verdict)
    assert study.leaderboard()["note"]["base"] == "untuned, never learned"


def test_an_entry_that_often_diverges_never_wins(race):
    risky = constant(lambda seed: np.inf if seed % 15 < 4 else 1.0)
    safe = constant(lambda seed: np.inf if seed % 15 < 3 else 5.0)
    study = compare({"risky": risky, "safe": safe}, report_seeds=60)
    assert study.leaderboard()["diverged"].to_dict() == {"safe": 0.2, "risky": 4 / 15}
    assert study.leaderboard().index[0] == "safe"
    assert study.verdict("risky", "safe").winner is None
    assert "risky diverged on 16 of 60 seeds." in study.warnings


def test_a_lead_that_luck_in_tuning_could_explain_is_no_win(race):
    def factory(level):
        # The tuning seeds hardly tell the two levels apart, and happen to favour the worse.
        return lambda seed: 9.9 + level * (-1) ** seed if seed < 16 and level == 10 else level

    entries = {"unlucky": sweep(factory, level=[9.95, 10]), "rival": constant(lambda seed: 9.96)}
    study = compare(entries, limits={"level": (9.95, 10)})
    verdict = study.verdict("rival", "unlucky")
    assert study.best("unlucky") == {"level": 10}
    assert verdict.high < 0
    assert verdict.winner is None
    assert "more tuning of unlucky could close that gap" in str(verdict)


def test_rounding_error_is_no_win(race):
    study = compare({"a": around(10, "shared"), "b": around(10.0001, "shared")})
    assert study.verdict("a", "b").winner is None
    assert "rounding" in str(study.verdict("a", "b"))


@pytest.mark.parametrize(
    ("shift", "winner", "words"),
    [(9, "a", "test set agrees"), (0, "a", "cannot tell them"), (-9, None, "test set b is")],
)
def test_the_test_set_can_withhold_a_verdict_but_never_ranks(race, shift, winner, words):
    def entry(loss, test_loss):
        return constant(lambda seed: {"loss": loss, "test_loss": test_loss + noise(loss, seed)})

    study = compare({"b": entry(20, 20 + shift), "a": entry(10, 20)})
    assert study.leaderboard().index.tolist() == ["a", "b"]
    assert study.leaderboard()["test_loss"].tolist() == pytest.approx([20, 20 + shift], abs=1)
    assert study.verdict("a", "b").winner == winner
    assert words in str(study.verdict("a", "b"))


def test_a_win_with_more_trials_says_so(race):
    entries = {"a": sweep(valley(), learning_rate=log_uniform(1e-4, 1)), "b": around(20, "b")}
    assert str(compare(entries, trials=8).verdict("a", "b")).endswith("8 trials to b's 1.")


def test_a_narrow_interval_is_shown_with_enough_digits(race):
    study = compare(constant(lambda seed: -78.3 + 1e-4 * (seed - 16)))
    assert "-78.2997 to -78.2988" in repr(study)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (PROBLEM, {"report_seeds": 10**9}, "at most 1,000,000 seeds. Lower report_seeds="),
        (sweep(lambda a, b: PROBLEM, a=range(10**4), b=range(10**4)), {}, "10,000 problems"),
    ],
)
def test_huge_sizes_are_refused_before_any_race(race, problem, options, message):
    with pytest.raises(ValueError, match=message):
        jaxrace.compare(problem, around(1, "a"), steps=5, **options)
    assert race.runs == []


def test_work_is_that_of_the_whole_run(race):
    def entry(count):
        return constant(
            lambda seed: {
                "loss": 1.0 if seed % 8 else np.inf,
                "steps_to_target": 2.0,
                "gradient_evaluations": count if seed % 8 else np.inf,
            }
        )

    counts = {"plain": 10.0, "easy": 11.0, "search": 25.0, "unknown": np.nan}
    study = compare({name: entry(count) for name, count in counts.items()}, target=2)
    assert [warning.split(" a step")[0] for warning in study.warnings] == [
        "search takes 2.5 gradients",
        "unknown takes more than one gradient",
    ]


def test_verdicts_need_two_known_entries(race):
    study = compare({"Adam": around(1, "a"), "SGD": around(2, "b")})
    with pytest.raises(ValueError, match="Did you mean 'Adam'"):
        study.verdict("adam", "SGD")
    with pytest.raises(ValueError, match="two different"):
        study.verdict("SGD", "SGD")


def test_each_race_has_its_own_folder_and_the_bar_only_rises(race, tmp_path):
    shares = []
    entry = sweep(valley(1.0), learning_rate=log_grid(1e-4, 1e-2, 9))
    problems = {"one": PROBLEM, "two": PROBLEM}
    suite = jaxrace.compare(
        problems, entry, steps=5, checkpoint=tmp_path, memory=123, progress=shares.append
    )
    folders = [options["checkpoint"] for options in race.options]
    assert len(set(folders)) == len(folders)
    assert all(tmp_path in folder.parents for folder in folders)
    assert {options["memory"] for options in race.options} == {123}
    assert shares == sorted(shares)
    assert 0 < shares[0] < 0.5 < shares[-2] <= shares[-1] == 1
    first, second = (set(each.scores()["seed"].values) for each in suite.values())
    assert not first & second
