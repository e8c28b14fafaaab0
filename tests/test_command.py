import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.flatten_util import ravel_pytree

import jaxrace
from jaxrace.__main__ import main
from jaxrace.problems import _files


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
    assert "optax.sgd" in (tmp_path / "new" / "report.html").read_text(encoding="utf-8")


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


FILE = """
import argparse, dataclasses, math
import jax, jax.numpy as jnp, numpy as np
from numpy import cos
import jaxrace
from {neighbour} import square, broken

argparse.ArgumentParser().parse_args()

@dataclasses.dataclass
class Constants:
    weight: "float" = 10.0

def vector(p): return square(p[0]) + Constants().weight * p[1] ** 2
def apart(x, y, weight=10): return x**2 + weight * y**2
def spread(*p): return p[0] ** 2 + 10 * p[1] ** 2
def keyed(x, y, key): return apart(x, y) + 0 * jax.random.normal(key)
def plain(p): return np.dot(np.square(p), np.array([1, 10])) * math.exp(0 * p[0]) * cos(0 * p[1])
def number(x): return math.pow(x, 2)
def short(p): return p[0] ** 2
jitted = jax.jit(vector)
problem = jaxrace.Problem.from_function(lambda p: apart(**p), dict(x=1.0, y=1.0), noise=0.3)
def factory(): return problem

def branching(x): return x if x > 0 else -x
def failing(p): return broken(p)
def unsteady(x): return x + np.random.rand()
def listed(p): return np.dot(p, [1, 10])

if __name__ == "__main__":
    raise SystemExit("the guard did not hold")
"""


@pytest.fixture
def file(tmp_path):
    """Named like a library, in a folder with a colon and a space, with a neighbour of its own."""
    (folder := tmp_path / ("my work" if sys.platform == "win32" else "C:my work")).mkdir()
    neighbour = f"neighbour_{abs(hash(tmp_path))}"
    (folder / f"{neighbour}.py").write_text("square = lambda x: x * x\n\nbroken = lambda p: oops\n")
    (folder / "random.py").write_text(FILE.format(neighbour=neighbour))
    (folder / "typo.py").write_text("\ndef f(x:\n")
    (folder / "script.py").write_text("import sys\nsys.exit()\n")
    (folder / "lone.py").write_text("from math import sin\ndef f(x): return x * x\n")
    return folder / "random.py"


@pytest.fixture
def raced(monkeypatch):
    """Runs the command as far as the comparison. Gives the start, and the gradient and noise."""

    def compare(problem, entries, **options):
        start = problem.initial(jax.random.key(0))[0]
        slope = jax.grad(lambda p: problem.batch_loss(p, None, 0, jax.random.key(0))[0])(start)
        seen[:] = [*(ravel_pytree(x)[0].tolist() for x in (start, slope)), problem.noise]

    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return seen

    seen = []
    monkeypatch.setattr(jaxrace, "compare", compare)
    return run


@pytest.mark.parametrize("name", ["vector", "apart", "spread", "keyed", "plain", "jitted"])
def test_a_function_may_be_written_in_many_ways(name, file, raced, capsys):
    before = list(sys.path), list(sys.argv)
    assert raced("--function", f"{file}:{name}", "--start", -4, 3) == [[-4, 3], [-8, 60], None]
    assert ("jax.numpy in place of NumPy" in capsys.readouterr().out) == (name == "plain")
    assert (sys.path, sys.argv) == before


@pytest.mark.parametrize("name", ["random.py:number", "random:short", "lone.py"])
def test_a_function_of_one_coordinate(name, file, raced):
    typed = ["--function", file.parent / name, "--start", "-1e-3", "--noise", 2]
    assert raced(*typed) == [[-0.001], [-0.002], 2]


@pytest.mark.parametrize("name", ["problem", "factory"])
def test_a_problem_keeps_its_start_and_noise_unless_given_others(name, file, raced):
    assert raced("--function", f"{file}:{name}") == [[1, 1], [2, 20], 0.3]
    typed = ["--function", f"{file}:{name}", "--start", 2, 3, "--noise", 0]
    assert raced(*typed) == [[2, 3], [4, 60], None]


@pytest.mark.parametrize("start", ["-4e0 -.5", "-4,-0.5", "-4, -5E-1", "(-4, -0.5)", "[−4,-.5]"])
def test_a_start_may_be_typed_in_many_ways(start, raced):
    for words in (start.split(), [start]):
        assert raced("--start", *words, "--problem", "bowl") == [[-4, -0.5], [-8, -10], 0.5]


@pytest.mark.parametrize(
    ("typed", "path", "name"),
    [
        (r"C:\work\loss.py:f", r"C:\work\loss.py", "f"),
        (r"C:\work\loss.py", r"C:\work\loss.py", ""),
        ("C:loss.py", "C:loss.py", ""),
        ("loss.py::f", "loss.py", "f"),
    ],
)
def test_a_drives_colon_is_part_of_the_path(typed, path, name):
    assert _files.split(typed) == (Path(path), name)


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("randon.py:f", "1", "There is no file .* Did you mean 'random.py'"),
        ("random.py:vectr", "1", "has no 'vectr'. Did you mean 'vector'"),
        ("random.py", "1", "Name the function"),
        ("random.py:np", "1", "must be a function"),
        ("random.py:vector", "", "Say where vector starts"),
        ("random.py:apart", "1 2 3", "takes 2 coordinates, but --start gives 3"),
        ("random.py:problem", "1", "has 2 coordinates, but --start gives 1"),
        ("random.py:jitted", "1", "in vector.*IndexError.*--start gives 1 coordinate"),
        ("random.py:vector", "1,5 2,5", "ambiguous"),
        ("random.py:vector", "-inf 2", "finite numbers"),
        ("random.py:unsteady", "1", "two values at the same point"),
        ("random.py:branching", "1", "line 25, in branching.*jnp.where"),
        ("random.py:failing", "1", "line 26, in failing.*neighbour_.*line 3.*NameError"),
        ("random.py:listed", "1 2", "in listed.*TypeError.*\nTo find its gradient"),
        ("typo.py:f", "1", 'typo.py", line 2.*SyntaxError'),
        ("script.py:f", "1", "script.py exited as it ran"),
    ],
)
def test_a_mistake_in_a_file_is_shown_where_it_is(name, start, message, file, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--function", str(file.parent / name), *(["--start", start] if start else [])])
    printed = capsys.readouterr()
    assert re.search(message, printed.err, re.DOTALL)
    assert "_files.py" not in printed.err
    assert not printed.out


def test_the_best_rate_for_a_users_function_is_found(file, capsys):
    options = "--start 3 --optimizers sgd --steps 5"
    assert main(["--function", f"{file}:number", *options.split()]) == 0
    (row,) = [x.split() for x in capsys.readouterr().out.splitlines() if x.startswith("sgd")]
    # Each step multiplies x by 1 - 2 * rate, and the grid's nearest to a half is 10 ** -0.3.
    assert float(row[1]) == pytest.approx(9 * (1 - 2 * 10**-0.3) ** 10, rel=1e-3, abs=0)
