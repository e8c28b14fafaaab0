"""What the report of a race, a tuning, a comparison or a suite holds."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

import pandas as pd

from jaxrace._report import gallery, page, paper, settings
from jaxrace._report.markup import Number
from jaxrace._report.page import Content, tag
from jaxrace._result import lookup, schema
from jaxrace._result.display import Summary, readable
from jaxrace._result.files import PathLike
from jaxrace._values import cell, counted

if TYPE_CHECKING:
    from jaxrace._result.result import Result
    from jaxrace._tuning.studies import Comparison, Suite, Tuning

# These keep a report to a few seconds and megabytes. The problems share the last two.
_MOST_PROBLEMS, _MOST_PICTURES, _MOST_VERDICTS = 20, 20, 2500
_STARTS_SHOWN = 3

_OF_RACES = (
    "Scores are interquartile means over seeds. A race does not say whether a gap is more than "
    "chance; jaxrace.compare does."
)


def of_race(result: "Result", path: PathLike) -> None:
    page.check(path)
    data, count = result.data, result.data.sizes.get("problem", 1)
    if count == 1:
        shown, drawn = 1, gallery.of_race(result, None, _MOST_PICTURES)
        body = [_section("h2", "Pictures", drawn), _over_steps(result)]
    else:
        # Basins sum up a sweep over starts, of which the first few are then examples enough.
        basins = gallery.of_starts(result)
        shown = min(count, _STARTS_SHOWN if basins else _MOST_PROBLEMS)
        share = 2 if basins else _MOST_PICTURES // shown
        each = [_problem_of_race(result, x, share) for x in data.indexes["problem"][:shown]]
        body = [_section("h2", "Pictures", basins), _on_each_problem(each, count)]
    summary = result._summary(shown)
    summary = summary._replace(remarks=[*summary.remarks, _OF_RACES])
    how = _settings("h2", settings.of_runs(data), settings.of_entries(data, None))
    page.write(path, summary.headline, [_summary(summary), body, how])


def of_tuning(tuning: "Tuning", path: PathLike) -> None:
    page.check(path)
    summary, entries = tuning._summary(), settings.of_entries(tuning.data, tuning._best)
    content = [
        _summary(summary),
        _section("h2", "Pictures", gallery.of_tuning(tuning)),
        _settings("h2", settings.of_runs(tuning.data), entries),
    ]
    page.write(path, summary.headline, content)


def of_comparison(study: "Comparison", path: PathLike) -> None:
    page.check(path)
    page.write(path, study._headline(), _comparison(study, "h2", 1))


def of_suite(suite: "Suite", path: PathLike) -> None:
    page.check(path)
    summary, shown = suite._summary(), dict(itertools.islice(suite.items(), _MOST_PROBLEMS))
    each = [
        page.folded(
            [name, " ", tag("small", counted(len(x.warnings), "warning")) if x.warnings else None],
            tag("p", x._headline()),
            _comparison(x, "h3", len(shown)),
        )
        for name, x in shown.items()
    ]
    found = page.folded(counted(len(summary.warnings), "warning"), page.bullets(summary.warnings))
    content = [
        _summary(summary._replace(warnings=())),
        tag("aside", found) if summary.warnings else None,
        _side_by_side(shown, suite.standing().index) if summary.details else None,
        gallery.of_suite(suite),
        _on_each_problem(each, len(suite)),
    ]
    page.write(path, summary.headline, content)


def _comparison(study: "Comparison", level: str, among: int) -> Content:
    """One of so many comparisons on a page."""
    result, tuning = study.result, study.tuning
    runs = settings.of_runs(result.data, tuning.data)
    return [
        _summary(study._summary()),
        _section(level, "Verdicts", _verdicts(study, _MOST_VERDICTS // among)),
        _section(level, "Pictures", gallery.of_comparison(study, _MOST_PICTURES // among)),
        _over_steps(result),
        _settings(level, runs, settings.of_entries(tuning.data, tuning._best)),
    ]


def _problem_of_race(result: "Result", problem: Any, most_pictures: int) -> Element:
    title = [problem if isinstance(problem, str) else f"Problem {problem}", " "]
    return page.folded(
        [title, tag("small", settings.of_problem(lookup.one_problem(result.data, problem)))],
        gallery.of_race(result, problem, most_pictures),
        _over_steps(result, problem),
    )


def _on_each_problem(sections: list[Element], problems: int) -> Content:
    left_out = f"These are the first {len(sections)} of {problems:,} problems."
    said = page.notes([left_out] * (problems > len(sections)))
    return _section("h2", "On each problem", [*said, *sections])


def _section(level: str, title: str, content: Sequence[Content]) -> Content:
    return [tag(level, title), content] if content else None


def _summary(summary: Summary) -> Content:
    found = tag("aside", tag("strong", "Warnings"), page.bullets(summary.warnings))
    return [
        None if summary.board is None else _leaderboard(summary.board),
        [tag("p", remark) for remark in summary.remarks],
        found if summary.warnings else None,
    ]


def _leaderboard(board: pd.DataFrame) -> Element:
    cells = readable(board)
    # A phone shows only the first few columns.
    columns = sorted(cells, key=lambda name: name != "tier")
    return page.table(cells[columns], "Leaderboard")


def _side_by_side(studies: Mapping[str, "Comparison"], entries: pd.Index) -> Content:
    def shown(score: str | Number) -> Content:
        if isinstance(score, str):
            return score
        return [tag("strong", score.text) if score.is_bold else score.text, "†" * score.is_marked]

    boards = {name: study.leaderboard() for name, study in studies.items()}
    medians = paper.by_problem(boards, entries)
    ways = dict.fromkeys(study._way(None) for study in studies.values())
    said = page.notes([" ".join([paper.key_to(medians), *ways])])
    return _section("h2", "Scores", [page.table(medians.map(shown), "Scores"), said])


def _verdicts(study: "Comparison", most: int) -> list[Content]:
    """Who beats whom at a glance, and then each pair's sentence."""
    entries, beats = list(study.leaderboard().index), study._standing().beats
    pairs, judge = list(itertools.combinations(entries, 2)), study._judge()

    def sentences(title: str, pairs: Iterable[tuple[str, str]]) -> Element:
        return page.folded(title, page.bullets(str(judge.verdict(*pair)) for pair in pairs))

    def mark(a: str, b: str) -> Content:
        if beats.at[a, b]:
            return [tag("span", "▲", class_="won")]
        return [tag("span", "▼", class_="lost")] if beats.at[b, a] else "·"

    if len(pairs) < 2:  # The one verdict is under the leaderboard.
        return []
    if len(pairs) > most:
        said = page.notes([f"The {len(pairs):,} pairs are too many to list."])
        return [said, sentences("Each entry against the next", itertools.pairwise(entries))]
    grid = pd.DataFrame(
        [["" if a == b else mark(a, b) for b in entries] for a in entries],
        pd.Index([f"{place}. {entry}" for place, entry in enumerate(entries, 1)], name="entry"),
        range(1, len(entries) + 1),
    )
    return [
        page.table(grid, "Verdicts", "pairs"),
        page.notes(["▲: the row beats the column. ▼: it loses. A dot: cannot tell."]),
        sentences(f"All {len(pairs):,} verdicts, with their reasons", pairs),
    ]


def _over_steps(result: "Result", problem: Any = None) -> Content:
    data = lookup.one_problem(result.data, problem)
    if schema.unfinished(data).any():
        return None
    title = f"Table of {schema.default_metric(data)} by step"
    table = result.table(problem=problem).T.map(cell).rename(columns="{:,}".format)
    remark = "Each entry's best configuration: the interquartile mean over its seeds."
    return page.folded(title, page.table(table, title), page.notes([remark]))


def _settings(level: str, runs: Mapping[str, str], entries: Mapping[str, list[str]]) -> Content:
    lists = [{name: [value] for name, value in runs.items()}, entries]
    return _section(level, "Settings and versions", [page.definitions(x) for x in lists if x])
