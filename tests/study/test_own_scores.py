"""Studies of a problem that has a reward and no loss."""

import dataclasses

import pytest
from study import scripted

import jaxrace
from jaxrace import log_grid, sweep


@pytest.fixture
def agent(race):
    race.start, race.attrs = -scripted.START, {"default_metrics": ["reward"]}
    problem = dataclasses.replace(scripted.PROBLEM)
    object.__setattr__(problem, "better", (("reward", "higher"),))
    return problem


def rewarded(factory):
    return lambda learning_rate: lambda seed: {"reward": -factory(learning_rate)(seed)}


def test_a_reward_is_tuned_and_judged_as_its_negative_would_be(race, agent, tmp_path):
    rates = log_grid(1e-4, 1e-3, 8)
    valleys = {
        "a": scripted.valley(floor=3.0),
        "b": scripted.valley(),
        "c": lambda learning_rate: lambda seed: 100.0,
    }
    own = jaxrace.compare(
        agent, {k: sweep(rewarded(v), learning_rate=rates) for k, v in valleys.items()}, steps=9
    )
    race.start, race.attrs = scripted.START, {}
    plain = jaxrace.compare(
        scripted.PROBLEM, {k: sweep(v, learning_rate=rates) for k, v in valleys.items()}, steps=9
    )

    board, expected = own.leaderboard(), plain.leaderboard()
    assert board.reward.to_dict() == (-expected.loss).to_dict()
    assert board.note.tolist() == expected.note.tolist()
    assert "c never learned (its reward went from -100 to -100)" in " ".join(own.warnings)
    assert own.best("b") == plain.best("b")
    assert own.verdict("a", "b").winner == "b"
    assert "b's reward is higher by 2" in repr(own)
    assert list(own.tuning.data) == ["reward", "diverged_at"]
    own.save(tmp_path / "study.nc")
    assert repr(jaxrace.load(tmp_path / "study.nc")) == repr(own)
    assert jaxrace.stats.expected_best(own.tuning.data)["b"].is_monotonic_increasing


def test_a_target_is_a_reward_to_reach(agent):
    def factory(k):
        return lambda seed: {"reward": float(k), "steps_to_target": 5.0}

    tuning = jaxrace.tune(
        agent, sweep(factory, k=[1, 3, 2]), steps=9, metric="steps_to_target", target=0
    )
    assert tuning.best() == {"k": 3}
    with pytest.raises(ValueError, match=r"no metric 'loss'.*'reward'"):
        jaxrace.tune(agent, sweep(factory, k=[1]), steps=9, metric="loss")
