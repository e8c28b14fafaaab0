"""The league: `presets.rivals()` on `presets.suite()`, and the tables of docs/league.md.

python benchmarks/league.py            # run it, or go on after an interruption
python benchmarks/league.py --saved    # from the saved league: time the steps and write the tables

The folder `--out` gets the checkpoints, the league for `resume=`, and its report.
"""

import argparse
import re
import time
from pathlib import Path

import pandas as pd

import jaxrace
from jaxrace import presets
from jaxrace._report import markup, paper
from jaxrace._report.markup import Number

ROOT = Path(__file__).parents[1]
PAGE, DATA = ROOT / "docs/league.md", ROOT / "docs/league"
# Timing compiles each entry apart, so it takes just the largest model and a small one.
TIMED = "language model", "digits MLP"
ROUNDS = 5  # The fastest counts, since a shared machine can be slow for seconds on end.


def run(out):
    began = time.perf_counter(), time.process_time()
    league = jaxrace.compare(presets.suite(), presets.rivals(), checkpoint=out / "checkpoints")
    league.save(out / "league.nc")
    wall, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
    print(f"{league.steps_run:,} steps. This call took {wall:.0f} s, and {cpu:.0f} s of CPU.")
    return league


def costs(league):
    """By problem and entry. A saved league holds no code, so its winners are built again."""
    problems, found = presets.suite(), {}
    for name in TIMED:
        winners = {
            entry: jaxrace.sweep(rival.factory, **league[name].best(entry))
            for entry, rival in presets.rivals().items()
        }
        rounds = [jaxrace.race(problems[name], winners, record=1).costs() for _ in range(ROUNDS)]
        found[name] = pd.concat(rounds).groupby("entry").min()
    return pd.concat(found, names=["problem"])


def standing_table(league, spent):
    cells = paper.of_standing(league.standing())
    for name in TIMED:
        cells[f"{name}, µs"] = [
            Number(f"{1e6 * spent['seconds'][name, x]:.0f}") for x in cells.index
        ]
    return cells


def leaders_table(league):
    rows = {}
    for name, study in league.items():
        board = study.leaderboard()
        *tuned, steps = study.best(board.index[0]).values()
        rows[name] = {
            "steps": Number(str(steps)),
            "leader": board.index[0],
            "unbeaten": Number(str((board["beaten_by"] == 0).sum())),
            "rate, momentum, decay": ", ".join(f"{x:.2g}" for x in tuned),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("problem")


def publish(league, spent):
    """Each table replaces the one that follows its comment in the page."""
    text = PAGE.read_text(encoding="utf-8")
    tables = {"standing": standing_table(league, spent), "leaders": leaders_table(league)}
    for name, cells in tables.items():
        before, after = re.split(rf"(?<=<!--{name}-->\n)(?:\|.*\n)*", text)
        text = before + markup.table(cells, [], "markdown").rstrip() + "\n" + after
    PAGE.write_text(text, encoding="utf-8")
    DATA.mkdir(exist_ok=True)
    (DATA / "scores.md").write_text(league.table(format="markdown"), encoding="utf-8")
    league.leaderboard().join(spent).to_csv(DATA / "winners.csv", float_format="%.6g")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build/league")
    parser.add_argument("--saved", action="store_true", help="open the league, and do not run it")
    options = parser.parse_args()
    league = jaxrace.load(options.out / "league.nc") if options.saved else run(options.out)
    publish(league, costs(league))
    league.report(options.out / "league.html")
    print(
        league.standing(),
        *league.warnings or ["No warnings: no winner is on an edge that could widen."],
        sep="\n",
    )


if __name__ == "__main__":
    main()
