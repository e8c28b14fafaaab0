"""What 0.1.0 stored opens for good, and reads as it did then."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxrace

FILES = Path(__file__).with_name("format_1")
READ_THEN = json.loads((FILES / "read_by_0.1.0.json").read_text())


@pytest.mark.parametrize("name", READ_THEN)
def test_a_file_gives_the_same_scores_winners_and_verdict(name):
    loaded, then = jaxrace.load(FILES / name), READ_THEN[name]
    board = loaded.leaderboard()
    assert [str(label) for label in board.index] == then["order"]
    np.testing.assert_allclose(board.iloc[:, 0], then["scores"], rtol=1e-12)
    single = loaded["booth"] if name == "suite.nc" else loaded
    assert {entry: single.best(entry) for entry in then["best"]} == then["best"]
    if "verdict" in then:
        verdict = single.verdict("SGD", "Adam")
        assert [verdict.winner, verdict.difference, verdict.low, verdict.high] == then["verdict"]
    assert "Adam" in repr(loaded)
