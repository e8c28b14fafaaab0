"""What a study concludes from unusual scores, on scripted entries."""

import functools
import itertools

import numpy as np
import pytest
from study.scripted import PROBLEM, REWARDED, START, constant, noise, valley

import jaxrace
from jaxrace import log_grid, sweep

compare = functools.partial(jaxrace.compare, steps=10)
RATES = log_grid(1e-4, 1e-2, 9)


def notes(study):
    return study.leaderboard()["note"].to_dict()


def conclusions(race, scale, shift, **options):
    def entry(final):
        def factory(learning_rate):
            return lambda seed: scale * (final(learning_rate) + 0.01 * noise(seed)) + shift

        return sweep(factory, learning_rate=RATES)

    entries = {
        "content": entry(lambda rate: np.log10(rate / 1e-3) ** 2),
        "close": entry(lambda rate: 0.01 + np.log10(rate / 1e-3) ** 2),
        "cramped": entry(lambda rate: 0.1 * np.log10(rate / 0.1) ** 2),
        "flat": entry(lambda rate: 5 - 1e-3 * np.log10(rate)),
        "knife": entry(lambda rate: 2 if abs(np.log(rate / 1e-3)) < 0.1 else 50),
        "stuck": entry(lambda rate: START - rate if rate < 0.05 else 3),
        "wild": entry(lambda rate: START + 2 if rate > 2e-5 else 4),
    }
    race.start, race.attrs = scale * START + shift, {"dtype": "float64"}
    study = compare(PROBLEM, entries, **options)
    verdicts = {pair: study.verdict(*pair).winner for pair in itertools.combinations(entries, 2)}
    return notes(study), verdicts, list(map(study.best, entries)), study.steps_run


@pytest.mark.parametrize("widen", [False, True])
def test_neither_the_zero_nor_the_unit_of_a_score_matters(race, widen):
    plain = conclusions(race, 1, 0, widen=widen)
    found, verdicts, *_ = plain
    assert verdicts["content", "close"] == "content"
    assert found["knife"] == "knife edge"
    if not widen:
        assert verdicts["content", "cramped"] is None
        assert "never learned" in found["stuck"]
    for scale, shift in [(1, 1000), (1, -1000), (1, -START), (1, 1e8), (2**-30, 0), (2**30, 5)]:
        assert conclusions(race, scale, shift, widen=widen) == plain


@pytest.mark.parametrize(
    ("half", "gap", "winner"),
    [
        (None, 160 * np.spacing(np.float32(1000)), "a"),
        (None, 2 * np.spacing(np.float32(1000)), None),
        ({"params": "bfloat16"}, 4, "a"),
        ({"loss": "bfloat16"}, 4, None),  # one spacing
        ({"loss": "bfloat16"}, 100, "a"),
    ],
)
def test_rounding_is_that_of_the_loss_as_returned(race, half, gap, winner):
    race.start, race.attrs = 2000.0, {"half_precision": half and [half]}
    entries = {"a": constant(lambda seed: 1000.0), "b": constant(lambda seed: 1000.0 + gap)}
    verdict = compare(PROBLEM, entries).verdict("a", "b")
    assert verdict.winner == winner
    assert ("rounding could explain" in str(verdict)) == (winner is None)


def scores(loss, reward, val_reward=None):
    val_reward = reward if val_reward is None else val_reward
    return {"loss": loss, "val_loss": loss, "reward": reward, "val_reward": val_reward}


def test_learning_is_judged_by_the_metric_that_ranks(race):
    def agent(learning_rate):
        return lambda seed: scores(2 * START, 200 - np.log10(learning_rate / 1e-3) ** 2)

    entries = {
        "agent": sweep(agent, learning_rate=RATES),
        "slower": constant(lambda seed: scores(2 * START, 150.0)),
        "idle": constant(lambda seed: scores(1.0, START + 1)),
    }
    study = compare(REWARDED, entries, metric="val_reward")
    assert study.verdict("agent", "slower").winner == "agent"
    assert race.tried("agent") == RATES.tolist()
    assert notes(study)["agent"] == ""
    assert "idle never learned (its val_reward went from 100 to 101)" in study.warnings[0]


@pytest.mark.parametrize("rates", [log_grid(1e-9, 1e-7, 5), log_grid(100, 1e4, 5)])
def test_a_metric_stuck_at_chance_widens_the_right_way(race, rates):
    def factory(learning_rate):
        if 1e-5 < learning_rate < 1:
            return lambda seed: scores(1.0, 200 - np.log10(learning_rate / 0.01) ** 2)
        return lambda seed: scores(START + 50 * (learning_rate >= 1), START)

    entry = sweep(factory, learning_rate=rates)
    best = jaxrace.tune(REWARDED, entry, steps=10, metric="val_reward").best()
    assert 0.005 < best["learning_rate"] < 0.02


def test_overfitting_is_not_a_failure_to_learn(race):
    entries = {
        "sound": constant(lambda seed: {"loss": 20.0, "val_loss": 30.0}),
        "keen": constant(lambda seed: {"loss": 1.0, "val_loss": 150.0}),
    }
    study = compare(REWARDED, entries)
    assert study.verdict("sound", "keen").winner == "sound"
    (warning,) = study.warnings
    assert "keen overfits: its val_loss went from 100 to 150, while its loss went" in warning


def test_an_entry_that_reached_its_target_has_learned(race):
    def entry(loss, steps):
        return constant(lambda seed: {"loss": loss, "steps_to_target": steps})

    entries = {"quick": entry(START, 3.0), "late": entry(1.0, 8.0), "idle": entry(START, np.inf)}
    study = compare(PROBLEM, entries, metric="steps_to_target", target=5)
    assert study.verdict("quick", "late").winner == "quick"
    assert [warning.split(" (")[0] for warning in study.warnings] == ["idle never learned"]


def test_an_overflow_is_named_and_the_rates_are_left_alone(race):
    def factory(learning_rate):
        return lambda seed: {"loss": START - learning_rate, "overflowed": True}

    entries = {
        "frozen": sweep(factory, learning_rate=RATES),
        "sound": constant(lambda seed: {"loss": 1.0, "overflowed": seed % 16 == 0}),
    }
    study = compare(PROBLEM, entries)
    assert race.tried("frozen") == RATES.tolist()
    for each in (study, study.tuning):
        assert notes(each) == {"sound": "untuned, overflow", "frozen": "overflow"}
    assert "float64" in study.warnings[0]
    assert str(study.verdict("sound", "frozen")) == (
        "Cannot tell sound from frozen: frozen's state or squared gradient overflowed on 16 of 16 "
        "seeds."
    )
    assert study.tuning.data["overflowed"].sum("seed").max() == 16


def test_an_overflow_after_running_away_is_the_fault_of_the_rate(race):
    def factory(learning_rate):
        is_wild = learning_rate > 5e-5
        loss = 1e30 if is_wild else 1 + np.log10(learning_rate / 1e-5) ** 2
        return lambda seed: {"loss": loss, "overflowed": is_wild}

    tuning = jaxrace.tune(PROBLEM, sweep(factory, learning_rate=RATES), steps=10)
    assert tuning.best()["learning_rate"] == pytest.approx(1e-5, rel=0.3)
    assert tuning.warnings == []


def test_a_perfect_score_wins_and_is_no_failure(race):
    def exact(learning_rate):
        return lambda seed: -np.inf if learning_rate > 5e-3 else 1.0

    entries = {
        "close": sweep(valley(1e-3), learning_rate=RATES),
        "exact": sweep(exact, learning_rate=RATES),
        "twin": sweep(exact, learning_rate=RATES),
    }
    study = compare(PROBLEM, entries)
    assert study.warnings == study.tuning.warnings == []
    assert study.best("exact")["learning_rate"] > 5e-3
    assert study.leaderboard().index.tolist() == ["exact", "twin", "close"]
    assert study.leaderboard().loc["exact", ["loss", "low", "high"]].tolist() == [-np.inf] * 3
    assert str(study.verdict("close", "exact")) == (
        "exact beats close: exact's loss is perfect on 16 of 16 seeds."
    )
    assert str(study.verdict("exact", "twin")).endswith("both typically have a perfect loss.")
    assert "-inf" in repr(study)
    finalists = study.tuning.data["loss"].isel(step=-1).notnull().all("seed")
    assert finalists.groupby(study.tuning.data["entry"]).sum().values.tolist() == [2, 2, 2]


def test_a_worst_score_without_divergence_is_not_called_one(race):
    entries = {
        "a": constant(lambda seed: scores(1.0, 200.0)),
        "b": constant(lambda seed: scores(1.0, 200.0, -np.inf)),
    }
    verdict = compare(REWARDED, entries, metric="val_reward").verdict("a", "b")
    assert str(verdict) == "a beats b: b's val_reward is the worst possible on 16 of 16 seeds."
