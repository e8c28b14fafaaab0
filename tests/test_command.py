import subprocess
import sys

import pytest

import jaxrace
from jaxrace.__main__ import main


def test_with_no_arguments_it_prints_both_tables_and_the_tuned_ranking_and_writes_nothing(tmp_path):
    printed = subprocess.check_output([sys.executable, "-m", "jaxrace"], cwd=tmp_path, text=True)
    rows = [line.split() for line in printed.splitlines()]
    assert ["400", "4.7733", "0.0130", "4.3563", "3.1995", "0.3776"] in rows
    assert ["Adam", "0.3858", "0.1468", "1.0513", "0.3776"] in rows
    assert "article's rates:  Momentum, Adam, RMSProp, AdaGrad, SGD" in printed
    assert printed.rstrip().endswith("AdaGrad, RMSProp")
    assert not list(tmp_path.iterdir())


def test_options_choose_the_comparison_and_a_folder_gets_its_files(tmp_path, capsys):
    pytest.importorskip("h5netcdf")
    options = "--problem Booth --optimizers Adam,lion optax.sgd --steps 5e1 --seeds 8 --noise 0.1"
    assert main([*options.split(), "--out", str(tmp_path / "new")]) == 0
    assert "The Optimizer Race" not in capsys.readouterr().out
    study = jaxrace.load(tmp_path / "new" / "comparison.nc")
    assert set(study.leaderboard().index) == {"Adam", "lion", "optax.sgd"}
    assert (study.result.data.sizes["seed"], study.result.data.attrs["steps"]) == (8, 50)
    pictures = {path.stem for path in (tmp_path / "new").glob("*.png")}
    assert pictures == {"leaderboard", "curves", "paths"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--problem rosenbrok", "Did you mean 'rosenbrock'"),
        ("--optimizers adma", "Did you mean 'adam"),
        ("--steps 0", "--steps must be a positive whole number"),
        ("--seeds 2.5", "--seeds must be a positive whole number"),
        ("--noise -1", "standard deviation"),
        ("--problem digits_mlp --noise 1", "does not apply"),
    ],
)
def test_a_mistake_gets_one_line_and_no_output(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(options.split())
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
