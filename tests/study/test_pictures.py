import matplotlib.pyplot as plt
import numpy as np
import pytest
from study.scripted import PROBLEM, constant, noise, valley

import jaxrace
from jaxrace import log_grid, stats, sweep


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def test_the_leaderboard_draws_its_table(classic):
    ax, board = classic.plot.leaderboard(), classic.leaderboard()
    assert [label.get_text().split()[0] for label in ax.get_yticklabels()] == list(board.index)
    bars = [line for line in ax.lines if len(line.get_xdata()) == 2]
    np.testing.assert_array_equal([bar.get_xdata() for bar in bars], board[["low", "high"]])
    curves = lines(classic.result.plot.curves())
    assert [bar.get_color() for bar in bars] == [curves[name].get_color() for name in board.index]


def test_tuning_curves_draw_the_expected_best_on_given_axes(classic):
    ax = plt.figure().add_subplot()
    assert classic.plot.tuning_curves(ax=ax) is ax
    for entry, curve in stats.expected_best(classic.tuning.data).items():
        np.testing.assert_array_equal(lines(ax)[entry].get_ydata(), curve)


def test_trials_need_a_swept_number(classic):
    assert classic.tuning.plot.trials().get_xscale() == "log"
    with pytest.raises(ValueError, match="Choose from 'learning_rate'"):
        classic.plot.trials("eps")


@pytest.mark.parametrize(("level", "seeds"), [(0.0, 1), (-5.0, 6)])
def test_awkward_studies_draw(race, level, seeds):
    entries = {
        r"$\bad$": sweep(valley(), learning_rate=log_grid(1e-3, 0.1, 3)),
        "_level": constant(lambda seed: level),
        "risky": constant(lambda seed: np.inf if seed % 3 == 0 else 50 + noise(seed)),
        "lost": constant(lambda seed: np.inf),
    }
    plot = jaxrace.compare(PROBLEM, entries, steps=5, seeds=seeds, report_seeds=seeds).plot
    board, curves = plot.leaderboard(), plot.tuning_curves()
    for ax in (board, curves, plot.trials()):
        ax.figure.canvas.draw()
    assert board.get_xlim()[0] < level < 50 < board.get_xlim()[1] < 1000
    assert [text.get_text().split()[0] for text in curves.get_legend().texts] == list(entries)


def test_profiles_draw_the_shares(race):
    entries = {"a": constant(lambda seed: 2.0), "b": constant(lambda seed: 5.0)}
    ax = jaxrace.compare({"p": PROBLEM, "q": PROBLEM}, entries, steps=5).plot.profiles()
    assert lines(ax)["b"].get_xydata().tolist() == [[1, 0], [2.5, 1], [4, 1]]
    assert "score 0.50" in ax.get_legend().texts[1].get_text()


def test_the_leaderboard_shows_tiers_and_can_be_typeset(race):
    levels = {"a": 1, "twin": 1, "b": 20, "c": 40, "lost": np.inf}
    entries = {n: constant(lambda seed, x=x: x + 0.1 * noise(seed)) for n, x in levels.items()}
    ax = jaxrace.compare(PROBLEM, entries, steps=5).plot.typeset({"b": "$b$"}).leaderboard()
    notes = [label.get_text().split("\n")[0] for label in ax.child_axes[0].get_yticklabels()]
    assert [note.split(", ")[1] for note in notes[:4]] == ["tier 1", "tier 1", "tier 2", "tier 3"]
    assert [band.get_y() + 0.5 for band in ax.patches] == [0, 1, 3]
    label = ax.get_yticklabels()[2]
    assert (label.get_text(), label.get_parse_math()) == ("$b$", True)


def test_the_rows_of_a_leagues_leaderboard_stay_apart(race):
    others = {"a_long_first_argument": [0.123], "a_long_second_argument": [0.456]}
    entry = sweep(valley(), learning_rate=[0.01], **others)
    ax = jaxrace.compare(
        PROBLEM, dict.fromkeys("abcdefghijklmno", entry), steps=5
    ).plot.leaderboard()
    ax.figure.draw_without_rendering()
    for side in (ax, *ax.child_axes):
        boxes = [label.get_window_extent() for label in side.get_yticklabels()]
        assert [box.count_overlaps(boxes) for box in boxes] == [1] * 15
