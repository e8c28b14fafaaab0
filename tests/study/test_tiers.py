"""The order and tiers of leaderboards against `verdict`, and a suite's standing."""

import functools
import itertools
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from study.scripted import PROBLEM, REWARDED, START, constant, noise

import jaxrace
from jaxrace._tuning.tiers import in_order

compare = functools.partial(jaxrace.compare, PROBLEM, steps=10, seeds=1)


def around(level, label, spread=1.0):
    return constant(lambda seed: level + spread * noise(label, seed))


def cycling(values):
    return constant(lambda seed: values[seed % len(values)])


def check(study, metric=None):
    """Every promise of the leaderboard, against the verdicts one by one."""
    board = study.leaderboard(metric)
    pairs = list(itertools.combinations(board.index, 2))
    winners = {pair: study.verdict(*pair, metric).winner for pair in pairs}
    assert all(winner != later for (_, later), winner in winners.items())
    spans = board[["tier", "last_tier"]].dropna()
    ranked = list(spans.index)
    # The longest runs of entries whose first does not beat its last.
    places = list(itertools.combinations_with_replacement(range(len(ranked)), 2))
    runs = [set(ranked[i : j + 1]) for i, j in places if not winners.get((ranked[i], ranked[j]))]
    tiers = [run for run in runs if not any(run < other for other in runs)]
    for entry, (first, last) in spans.iterrows():
        assert [i for i, x in enumerate(tiers, 1) if entry in x] == [*range(first, last + 1)]
    for entry in board.index:
        own = [winner for pair, winner in winners.items() if entry in pair and winner]
        if entry in ranked:
            assert board.at[entry, "beaten_by"] == len(own) - own.count(entry)
        else:
            assert own == []
    return board


def test_clear_gaps_part_tiers_and_chance_does_not(race):
    levels = {"d": 40, "b": 10, "c": 20, "a": 10, "e": 40}
    study = compare({name: around(level, name) for name, level in levels.items()})
    assert check(study)["tier"].to_dict() == {"a": 1, "b": 1, "c": 2, "d": 3, "e": 3}
    assert " tier " in repr(study)
    assert "share a tier" in repr(study)
    assert "overlap" not in repr(study)


def test_an_entry_that_cannot_be_told_from_either_side_is_in_both_tiers(race):
    study = compare({"c": cycling([11]), "b": cycling([5, 16]), "a": cycling([10])})
    board = check(study)
    assert study.verdict("a", "c").winner == "a"
    assert board[["tier", "last_tier"]].values.tolist() == [[1, 1], [1, 2], [2, 2]]
    assert board["beaten_by"].to_dict() == {"a": 0, "b": 0, "c": 1}
    assert " 1-2 " in repr(study)
    assert "| 1-2 " in " ".join(study.table().split())


@pytest.mark.parametrize(("seeds", "winner"), [(5, None), (60, "steady")])
def test_the_order_follows_the_paired_difference_and_not_the_medians(race, seeds, winner):
    entries = {"lucky": cycling([2, 4, 5, 10, 12]), "steady": cycling([1, 3, 5.5, 9, 11])}
    study = compare(entries, report_seeds=seeds)
    assert study.verdict("lucky", "steady").winner == winner
    assert check(study)["loss"].to_dict() == {"steady": 5.5, "lucky": 5}
    assert study.leaderboard().index[0] == "steady"
    assert "medians do not show" in " ".join(repr(study).split())


@pytest.mark.parametrize("repeat", range(4))
def test_a_ragged_field_never_contradicts_its_verdicts(race, repeat):
    def entry(level, spread, risk, label):
        def final(seed):
            own = level + spread * noise(label, repeat, seed) + 2 * noise(seed)
            return np.inf if noise("fails", label, repeat, seed) > risk else own

        return constant(final)

    rng = np.random.default_rng(repeat)
    traits = rng.uniform(10, 40, 7), rng.lognormal(0, 1, 7), rng.choice([0.4, 1.5, 9, 9], 7)
    check(compare({str(i): entry(*own, i) for i, own in enumerate(zip(*traits, strict=True))}))


def test_any_verdicts_without_a_circle_are_put_in_order():
    rng = np.random.default_rng(0)
    for _ in range(200):
        truth, upper = rng.permutation(7), np.triu(rng.random((7, 7)) < 0.5, 1)
        beats = (truth[:, None] < truth) & (rng.random((7, 7)) < 0.4)
        leads = beats | ((upper | np.tril(~upper.T, -1)) & ~beats.T)
        order = in_order(beats, leads, list(range(7)))
        assert sorted(order) == list(range(7))
        assert not np.tril(beats[np.ix_(order, order)]).any()
        assert all(leads[pair] for pair in itertools.pairwise(order))


def test_wins_that_go_round_in_a_circle_share_a_tier(race):
    entries = {name: cycling(np.roll(np.arange(1, 7), i)) for i, name in enumerate("abcdef")}
    study = compare({"last": cycling([20]), **entries}, report_seeds=120)
    assert [study.verdict(*pair).winner for pair in itertools.pairwise("abcdefa")] == list("bcdefa")
    assert study.leaderboard()["tier"].tolist() == [1] * 6 + [2]


@pytest.mark.parametrize("final", [START, np.inf])
def test_an_entry_with_no_verdict_has_no_tier_and_joins_none(race, final):
    study = compare({"lost": cycling([final]), "b": around(20, "b"), "a": around(10, "a")})
    assert check(study)["tier"].fillna(0).to_dict() == {"a": 1, "b": 2, "lost": 0}
    assert "has no tier" in " ".join(repr(study).split())


def test_too_few_seeds_leave_one_tier(race):
    study = compare({name: around(10 * ord(name) - 960, name) for name in "cab"}, report_seeds=6)
    assert list(check(study)["tier"].items()) == [("a", 1), ("b", 1), ("c", 1)]


def test_with_nothing_random_only_rounding_shares_a_tier(race):
    race.attrs = {"deterministic": 1}
    entries = {"c": cycling([2.0]), "b": cycling([1 + 1e-7]), "a": cycling([1.0])}
    assert check(compare(entries, report_seeds=1))["tier"].to_dict() == {"a": 1, "b": 1, "c": 2}
    suite = jaxrace.compare({"p": PROBLEM, "q": PROBLEM}, entries, steps=5, report_seeds=1)
    standing = suite.standing()
    assert standing[["mean_rank", "tier"]].values.tolist() == [[1, 1], [2, 1], [3, 2]]
    assert standing[["low", "high"]].isna().all(axis=None)


def scoring(loss, reward):
    def final(seed):
        own = {"loss": loss + noise(loss, seed), "reward": 200 + reward + noise(reward, seed)}
        return own | {f"val_{name}": value for name, value in own.items()}

    return constant(final)


def test_each_metric_has_its_own_tiers_whichever_way_is_better(race):
    entries = {"a": scoring(10, 10), "b": scoring(20, 30)}
    suite = jaxrace.compare({"p": REWARDED, "q": REWARDED}, entries, steps=5, seeds=1)
    assert check(suite["p"])["tier"].to_dict() == {"a": 1, "b": 2}
    assert check(suite["p"], "val_reward")["tier"].to_dict() == {"b": 1, "a": 2}
    assert suite.standing()["tier"].to_dict() == {"a": 1, "b": 2}
    assert suite.standing("val_reward")["tier"].to_dict() == {"b": 1, "a": 2}


def suite_of(levels, spread=1.0, **options):
    """Each entry has a level on each problem, which is known by its block of 16 fresh seeds."""

    def entry(name, own):
        return constant(lambda seed: own[max(seed - 1, 0) // 16] + spread * noise(name, seed))

    problems = dict.fromkeys("pqrs"[: len(next(iter(levels.values())))], PROBLEM)
    entries = {name: entry(name, own) for name, own in levels.items()}
    return jaxrace.compare(problems, entries, steps=5, seeds=1, **options)


def test_the_standing_is_the_mean_rank_with_scipys_interval(race):
    suite = suite_of({"c": [30, 30, 12], "a": [10, 11, 10], "b": [11, 10, 10]})
    standing, scores = suite.standing(), suite.scores()
    ranks = (scores.rename(entry="other") <= scores).sum("other")
    for entry, own in standing.iterrows():
        sample = ranks.sel(entry=entry).mean("problem").values
        ends = scipy.stats.ttest_1samp(sample, 0).confidence_interval()
        assert own.iloc[:3].tolist() == pytest.approx([sample.mean(), *np.clip(ends, 1, 3)])
    assert standing["tier"].to_dict() == {"a": 1, "b": 1, "c": 2}
    assert repr(suite).index("mean_rank") < repr(suite).index("On each problem")
    assert "mean_rank" in suite._repr_html_()


def test_a_suite_parts_no_entries_that_no_verdict_parts(race):
    entries = {"a": around(10, "shared"), "twin": around(10.0001, "shared"), "b": around(30, "b")}
    standing = jaxrace.compare(dict.fromkeys("pqr", PROBLEM), entries, steps=5, seeds=1).standing()
    assert standing[["mean_rank", "tier"]].values.tolist() == [[1, 1], [2, 1], [3, 2]]


def test_one_verdict_among_many_problems_is_not_enough(race):
    suite = suite_of({"a": [10, 10.6, 10.6, 10.6], "b": [20, 10, 10, 10]})
    assert [each.verdict("a", "b").winner for each in suite.values()].count("a") == 1
    assert suite.standing()["tier"].tolist() == [1, 1]


def test_failing_on_one_problem_costs_ranks_and_failing_on_all_the_tier(race):
    levels = {"lost": [np.inf] * 3, "a": [10] * 3, "b": [20] * 3, "c": [30, np.inf, 30]}
    standing = suite_of(levels).standing()
    assert standing["mean_rank"].tolist() == pytest.approx([1, 2, 9.5 / 3, 11.5 / 3])
    assert standing["tier"].fillna(0).to_dict() == {"a": 1, "b": 2, "c": 3, "lost": 0}


def test_comparisons_made_apart_stand_on_what_they_share(race):
    entries = {name: around(10 * ord(name) - 960, name) for name in "abc"}
    fewer = compare({name: entries[name] for name in "ca"}, report_seeds=9)
    suite = jaxrace.Suite({"all": compare(entries), "fewer": fewer})
    assert suite.standing()["tier"].to_dict() == {"a": 1, "c": 2}


def test_an_argument_may_be_called_tier(race):
    entry = jaxrace.sweep(lambda tier: lambda seed: 10 - tier, tier=[5, 7])
    board = compare(entry, limits={"tier": (5, 7)}).leaderboard()
    assert board[["tier", "tier (argument)"]].values.tolist() == [[1, 7]]


def test_files_of_the_first_release_get_tiers():
    folder = Path(__file__).parents[1] / "results" / "format_1"
    assert check(jaxrace.load(folder / "comparison.nc"))["tier"].tolist() == [1, 2]
    suite = jaxrace.load(folder / "suite.nc")
    assert check(suite["booth"])["tier"].fillna(0).tolist() == [1, 0]
    assert suite.standing()["tier"].to_dict() == {"SGD": 1, "Adam": 2}
