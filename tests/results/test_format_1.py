"""What 0.1.0 stored opens for good, and reads as it did then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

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


def datasets(loaded):
    if isinstance(loaded, jaxrace.Suite):
        return [data for name in loaded for data in datasets(loaded[name])]
    if isinstance(loaded, jaxrace.Comparison):
        return [loaded.tuning.data, loaded.result.data]
    return [loaded.data]


@pytest.mark.parametrize("name", READ_THEN)
def test_a_file_saves_again_as_format_2(name, tmp_path):
    old = jaxrace.load(FILES / name)
    old.save(tmp_path / "new.nc")
    new = jaxrace.load(tmp_path / "new.nc")
    assert xr.load_dataset(tmp_path / "new.nc").attrs["jaxrace_format"] == 2
    for before, after in zip(datasets(old), datasets(new), strict=True):
        xr.testing.assert_identical(before, after)
    assert repr(new) == repr(old)
    if name == "paths.nc":
        assert new._landscape(0).loss.shape == (256, 256)
        np.testing.assert_equal(new._landscape(0), old._landscape(0))


def test_scores_on_data_may_rest_on_a_sample():
    assert "may rest on a sample" in repr(jaxrace.load(FILES / "comparison.nc").result)
    assert "sample" not in repr(jaxrace.load(FILES / "paths.nc"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("unfinished", r"finish it with jaxrace 0\.1\.0"),
        ("finished", r"open it with jaxrace\.load"),
    ],
)
def test_a_checkpoint_is_refused_and_left_alone(name, advice, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    with pytest.raises(ValueError, match=advice):
        jaxrace.race(jaxrace.problems.bowl(), jaxrace.sgd(0.01), steps=2, checkpoint=folder)
    if name == "unfinished":
        with pytest.raises(ValueError, match=advice):
            jaxrace.load(folder)
    now, then = ({p.name: p.read_bytes() for p in f.iterdir()} for f in (folder, FILES / name))
    assert now == then
