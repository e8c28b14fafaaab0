"""Tables for papers, read back by a Markdown parser and by LaTeX."""

import shutil
import subprocess
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from study.scripted import PROBLEM, constant, noise, valley

import jaxrace
from jaxrace import log_grid, sweep
from jaxrace._report.paper import rounded

NAMES = [
    "[a](b) | *c* `d` <i>&amp; ~~e~~ _f_ g_h",
    r"* $\beta_1$ 100% #1 {x} ^~ \input{no} --",
    'μP β=0.9 "é"\nsecond line',
]
INF, NAN = np.inf, np.nan


def parsed(markdown):
    """The table's rows as a reader sees them, with bold as <b>, and the text below it."""
    rows, below = [], []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(markdown):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            parts = {"text": None, "strong_open": "<b>", "strong_close": ""}
            text = "".join(x.content + (parts[x.type] or "") for x in token.children)
            (below if token.level == 1 else rows[-1]).append(text)
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]], " ".join(below)


@pytest.fixture
def suite(race):
    finals = [
        lambda seed: 1e-7 * (10 + noise(seed)),
        lambda seed: 20 + noise(seed) if seed % 16 else INF,
        lambda seed: INF,
    ]
    entries = dict(zip(NAMES, map(constant, finals), strict=True))
    entries["tuned"] = sweep(valley(), learning_rate=log_grid(1e-3, 0.1, 3))
    return jaxrace.compare(dict.fromkeys(NAMES[:2], PROBLEM), entries, steps=5, seeds=1)


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        ((-78.33221, -78.33291, -78.33102), "-78.3322 -78.3329 -78.3310"),
        ((1234.5, 1010.0, 2400.0), "1200 1000 2400"),
        ((1.234e-9, 0.98e-9, 2.5e-9), "1.2e-09 9.8e-10 2.5e-09"),
        ((0.00123, 0.0000456, 0.789), "0.0012 0.000046 0.79"),
        ((-0.0001, -0.31, 0.29), "0.00 -0.31 0.29"),
        ((9.996, 9.81, 10.4), "10.00 9.81 10.40"),
        ((3.14159, 3.05, INF), "3.142 3.050 inf"),
        ((INF, 12.345, INF), "inf 12.3 inf"),
        ((0.0, 0.0, 0.0), "0.00 0.00 0.00"),
        ((0.123456, NAN, NAN), "0.123 nan nan"),
    ],
)
def test_rounding_by_hand(estimate, expected):
    assert " ".join(rounded(*estimate, np.array([]))) == expected


def test_with_no_interval_the_digits_tell_entries_apart():
    scores = np.array([-78.33231, -78.33187, 5.0, INF])
    assert [rounded(x, NAN, NAN, scores)[0] for x in scores[:3]] == ["-78.3323", "-78.3319", "5.00"]


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=3, max_size=3))
def test_rounding_moves_nothing_by_more_than_a_twentieth_of_the_width(numbers):
    low, value, high = sorted(numbers)
    texts = rounded(value, low, high, np.array([]))
    for text, number in zip(texts, (value, low, high), strict=True):
        allowed = (high - low) / 20 if high > low else abs(number) / 200
        assert abs(Decimal(text) - Decimal(number)) <= allowed * 1.001


def test_markdown_gives_back_the_names_and_the_leaderboard(suite):
    study = suite[NAMES[0]]
    rows, below = parsed(study.table())
    board = study.leaderboard()
    assert [row["entry"] for row in rows] == [" ".join(name.split()) for name in board.index]
    assert [row["tier"] for row in rows] == ["1", "2", "3", "-"]
    assert [row["diverged"] for row in rows] == ["0%", "0%", "6%", "100%"]
    for row, (_, own) in zip(rows[:3], board.iterrows(), strict=False):
        shown = map(float, [row["loss"], *row["95% interval"].strip("[]").split(", ")])
        assert list(shown) == pytest.approx(own.iloc[:3].tolist(), abs=(own.high - own.low) / 20)
    assert rows[3]["loss"] == "∞"
    assert "A lower loss is better. Scores are medians over 16 fresh seeds." in below


def test_the_tuning_has_the_arguments_and_the_comparison_does_not(suite):
    study = suite[NAMES[0]]
    rows, below = parsed(study.tuning.table())
    assert [row["learning_rate"] for row in rows] == ["", "0.01", "", ""]
    assert "flatter" in below
    assert "learning_rate" not in study.table()


def test_a_suite_has_its_standing_and_a_column_for_each_problem(suite):
    rows, _ = parsed(suite.table())
    assert [float(row["mean_rank"]) for row in rows] == pytest.approx(
        suite.standing()["mean_rank"].tolist(), abs=0.005
    )
    for name, study in suite.items():
        shown = [row[name] for row in rows]
        assert [text.startswith("<b>") for text in shown] == [True, False, False, False]
        assert shown[3] == "∞†"
        assert float(shown[2]) == pytest.approx(study.leaderboard()["loss"].iloc[2], abs=0.05)


def test_another_metric_and_a_target_that_is_never_reached(race):
    def entry(steps):
        return constant(lambda seed: {"loss": 1.0, "steps_to_target": steps + seed % 3})

    study = jaxrace.compare(PROBLEM, {"slow": entry(INF), "quick": entry(3)}, steps=9, target=2)
    rows, _ = parsed(study.table("steps_to_target"))
    assert [row["steps_to_target"] for row in rows] == ["4.0", "never"]


def test_latex_is_escaped_and_its_numbers_are_formulas(suite):
    text = suite[NAMES[0]].table(format="latex")
    assert r"{*} \$\textbackslash{}beta\_1\$ 100\% \#1 \{x\}" in text
    assert r"$\mu$P $\beta$=0.9" in text
    assert r"\times10^{-7}" in text
    assert r"$\infty$" in text
    with pytest.raises(ValueError, match=r"no format 'tex'.*'latex'"):
        suite.table(format="tex")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_latex_compiles(suite, tmp_path):
    study = suite[NAMES[0]]
    tables = "\n\n".join(x.table(format="latex") for x in (suite, study, study.tuning))
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{preamble}\n{tables}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
