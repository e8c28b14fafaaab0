"""What the report of a race, a tuning, a comparison or a suite holds."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

import pandas as pd
import xarray as xr

from jaxrace._report import page, pictures, settings
from jaxrace._report.page import Content, tag
from jaxrace._report.pictures import Picture
from jaxrace._result import lookup, schema
from jaxrace._result.display import Summary, readable
from jaxrace._result.files import PathLike
from jaxrace._values import cell, counted

if TYPE_CHECKING:
    from jaxrace._result.result import Result
    from jaxrace._tuning.studies import Comparison, Suite, Tuning

# These keep a report to a few seconds and megabytes. The page says what they leave out.
_MOST_PROBLEMS, _MOST_PICTURES, _MOST_VERDICTS, _MOST_DRAWN = 20, 20, 2500, 20
_MOST_OF_A_KIND = 3

_NO_VERDICT = (
    "A race ranks these configurations, and does not say whether a gap is more than chance. "
    "jaxrace.compare does."
)


def of_race(result: "Result", path: PathLike) -> None:
    data, count = result.data, result.data.sizes.get("problem", 1)
    summary = result._summary(_MOST_PROBLEMS)
    summary = summary._replace(remarks=[*summary.remarks, _NO_VERDICT])
    if count == 1:
        drawn = _pictures([*_of_runs(result), *_of_sweeps(result), *_of_starts(result)])
        body = [_player(result), drawn, _over_steps(result)]
        body = [_section("h2", "Pictures", body[:2]), body[2]]
    else:
        labels = data.indexes["problem"][:_MOST_PROBLEMS]
        basins = _pictures(_of_starts(result))
        # The basins sum up a sweep over starts, of which the first few are then examples enough.
        labels = labels if basins is None else labels[:_MOST_OF_A_KIND]
        sections = [_problem_of_race(result, x, _MOST_PICTURES // len(labels)) for x in labels]
        body = [
            _section("h2", "Pictures", [basins]),
            _section("h2", "On each problem", [*sections, *_left_out(count, len(labels))]),
        ]
    how = _settings("h2", settings.of_runs(data), settings.of_entries(data, None))
    page.write(path, summary.headline, [_summary(summary), body, how])


def of_tuning(tuning: "Tuning", path: PathLike) -> None:
    summary = tuning._summary()
    drawn = _section("h2", "Pictures", [_pictures(_of_trials(tuning))])
    entries = settings.of_entries(tuning.data, tuning._best)
    how = _settings("h2", settings.of_runs(tuning.data), entries)
    page.write(path, summary.headline, [_summary(summary), drawn, how])


def of_comparison(study: "Comparison", path: PathLike) -> None:
    content = _comparison(study, "h2", _MOST_PICTURES, _MOST_VERDICTS, _player(study.result))
    page.write(path, study._summary().headline, content)


def of_suite(suite: "Suite", path: PathLike) -> None:
    summary, names = suite._summary(), list(suite)[:_MOST_PROBLEMS]
    profiles = _pictures([Picture("Performance profiles", suite.plot.profiles)])
    shares = (_MOST_PICTURES // len(names), _MOST_VERDICTS // len(names))
    sections = []
    for name in names:
        found = suite[name].warnings
        title = [name, tag("small", counted(len(found), "warning")) if found else None]
        own = tag("p", suite[name]._summary().headline)
        sections.append(page.folded(title, own, _comparison(suite[name], "h3", *shares)))
    overall = summary._replace(warnings=()) if summary.details else None
    content = [
        overall and _summary(overall),
        profiles,
        _section("h2", "On each problem", [*sections, *_left_out(len(suite), len(names))]),
    ]
    page.write(path, summary.headline, content)


def _comparison(
    study: "Comparison", level: str, most_pictures: int, most_verdicts: int, player: Content = None
) -> Content:
    result, tuning, summary = study.result, study.tuning, study._summary()
    entries = list(study.leaderboard().index)
    board = Picture("Leaderboard", functools.partial(_board, study), 1.3 + 0.33 * len(entries))
    curves, *paths = _of_runs(result)
    wanted = [board, curves, *paths, *_of_trials(tuning)][len(entries) > 2 * _MOST_DRAWN :]
    return [
        _summary(summary),
        _section(level, "Verdicts", _verdicts(study, entries, most_verdicts)),
        _section(level, "Pictures", [player, _pictures(wanted, most_pictures)]),
        _over_steps(result),
        _settings(
            level,
            settings.of_runs(result.data, tuning.data),
            settings.of_entries(tuning.data, tuning._best),
        ),
    ]


def _problem_of_race(result: "Result", problem: Any, most_pictures: int) -> Element:
    wanted = itertools.chain(_of_runs(result, problem), _of_sweeps(result, problem))
    title = problem if isinstance(problem, str) else f"Problem {problem}"
    return page.folded(title, _pictures(wanted, most_pictures), _over_steps(result, problem))


def _section(level: str, title: str, content: Sequence[Content]) -> Content:
    return [tag(level, title), content] if any(x is not None for x in content) else None


def _left_out(problems: int, shown: int) -> list[Element]:
    return page.notes(
        [f"These are the first {shown} of {problems:,} problems."] * (problems > shown)
    )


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
    return page.table(cells[sorted(cells, key=lambda name: name != "tier")], "Leaderboard")


def _verdicts(study: "Comparison", entries: list[str], most: int) -> list[Content]:
    """Who beats whom at a glance, and then each pair's sentence."""
    if len(entries) < 2:
        return []
    verdicts, pairs = study._standing().verdicts, list(itertools.combinations(entries, 2))

    def mark(a: str, b: str) -> Content:
        if a == b:
            return ""
        marks = {a: ("won", "▲"), b: ("lost", "▼"), None: ("open", "·")}
        kind, sign = marks[verdicts[a, b].winner]
        return tag("span", sign, class_=kind)

    def sentences(pairs: Iterable[tuple[str, str]]) -> Element:
        return page.bullets(str(study_verdict) for study_verdict in map(verdicts.get, pairs))

    if len(entries) == 2:
        return [sentences(pairs)]
    neighbours = page.folded("Each against the next", sentences(itertools.pairwise(entries)))
    if len(pairs) > most:
        return [*page.notes([f"The {len(pairs):,} pairs are too many to list."]), neighbours]
    grid = pd.DataFrame(
        {place: pd.Series({a: [mark(a, b)] for a in entries}) for place, b in enumerate(entries, 1)}
    )
    grid.index = pd.Index([f"{i}. {entry}" for i, entry in enumerate(entries, 1)], name="entry")
    return [
        page.table(grid, "Verdicts", "pairs"),
        page.notes(["▲ The row beats the column. ▼ It loses. · Cannot tell."]),
        page.folded(f"All {len(pairs):,} verdicts, with their reasons", sentences(pairs)),
    ]


def _over_steps(result: "Result", problem: Any = None) -> Content:
    data = lookup.one_problem(result.data, problem)
    if schema.unfinished(data).any():
        return None
    title = f"{schema.default_metric(data)} by step"
    table = result.table(problem=problem).T.map(cell).rename(columns="{:,}".format)
    remark = "Each entry's best configuration: the interquartile mean over its seeds."
    return page.folded(title, page.table(table, title), page.notes([remark]))


def _settings(level: str, runs: Mapping[str, str], entries: Mapping[str, list[str]]) -> Content:
    lists = [{name: [value] for name, value in runs.items()}, entries]
    return _section(level, "Settings and versions", [page.definitions(x) for x in lists if x])


def _pictures(wanted: Iterable[Picture], most: int = _MOST_PICTURES) -> Element | None:
    """The first so many of these that apply."""
    drawn = (figure for figure in map(pictures.still, wanted) if figure is not None)
    figures = list(itertools.islice(drawn, most))
    return tag("div", figures, class_="pictures") if figures else None


def _board(study: "Comparison", ax: Any) -> None:
    """Without the settings and notes, for which the table has room and a phone has not."""
    study.plot.leaderboard(ax=ax)
    ax.set_yticks(ax.get_yticks(), study.leaderboard().index, parse_math=False)
    for beside in list(ax.child_axes):
        beside.remove()


def _is_plane(data: xr.Dataset) -> bool:
    return "params" in data and data.sizes["coordinate"] == 2


def _player(result: "Result") -> Content:
    return pictures.player(result.plot.animate) if _is_plane(result.data) else None


def _of_runs(result: "Result", problem: Any = None) -> Iterator[Picture]:
    plot, data = result.plot, lookup.one_problem(result.data, problem)
    first = schema.default_metric(data)
    curves = functools.partial(plot.curves, problem=problem)
    yield Picture(f"Curves of {first}", curves)
    if _is_plane(data):
        yield Picture("Paths", functools.partial(plot.paths, problem=problem))
    others = [x for x in schema.curve_names(data) if x != first and data[x].ndim == 3]
    for metric in others[: 2 * _MOST_OF_A_KIND]:
        yield Picture(f"Curves of {metric}", functools.partial(curves, metric=metric))


def _of_sweeps(result: "Result", problem: Any = None) -> Iterator[Picture]:
    plot, swept = result.plot, schema.swept_arguments(result.data)
    for name in _commonest(swept):
        draw = functools.partial(plot.sensitivity, x=name, problem=problem)
        yield Picture(f"Sensitivity to {name}", draw)
    for entry in [entry for entry, names in swept.items() if len(names) > 1][:_MOST_OF_A_KIND]:
        yield Picture(
            f"Heat map of {entry}", functools.partial(plot.heatmap, entry, problem=problem)
        )


def _of_starts(result: "Result") -> Iterator[Picture]:
    for entry in list(schema.swept_arguments(result.data))[: 2 * _MOST_OF_A_KIND]:
        yield Picture(f"Basins of {entry}", functools.partial(result.plot.basins, entry))


def _of_trials(tuning: "Tuning") -> Iterator[Picture]:
    if names := _commonest(schema.swept_arguments(tuning.data)):
        yield Picture("Tuning curves", tuning.plot.tuning_curves)
    for name in names:
        yield Picture(f"Trials by {name}", functools.partial(tuning.plot.trials, name))


def _commonest(swept: Mapping[str, list[str]]) -> list[str]:
    """The arguments that the most entries sweep."""
    counts = collections.Counter(name for names in swept.values() for name in names)
    return [name for name, _ in counts.most_common(_MOST_OF_A_KIND)]
