"""Reports, as an HTML parser and as a browser see them."""

import base64
import io
import itertools
import os
import shutil
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image
from results import made_up
from study.scripted import PROBLEM, constant, noise, valley

import jaxrace
from jaxrace import log_grid, sweep
from jaxrace._report import pictures
from jaxrace._report.page import tag

OLD_FILES = Path(__file__).parents[1] / "results" / "format_1"
NAMES = ["</script><script>document.title=1</script>", '<img src=x> &amp; "$\\no$" 优化器']


class Page(HTMLParser):
    """The text directly in each kind of element, each table's rows, and every attribute."""

    def __init__(self, path):
        super().__init__()
        self.texts, self.tables, self.elements, self._open = {}, [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(itertools.chain(*self.texts.values()))
        self.captions = [text.strip() for text in self.texts.get("figcaption", [])]

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        self._open += [name] * (name not in ("meta", "img", "input", "wbr"))
        if name == "table":
            self.tables.append([])
        elif name == "tr":
            self.tables[-1].append([])
        elif name in ("th", "td"):
            self.tables[-1][-1].append("")

    def handle_endtag(self, name):
        assert self._open.pop() == name

    def handle_data(self, text):
        self.texts.setdefault(self._open[-1] if self._open else "", []).append(text)
        if "tr" in self._open:
            self.tables[-1][-1][-1] += text

    def column(self, table, title):
        head, *rows = self.tables[table]
        return [row[head.index(title)] for row in rows]


@pytest.fixture
def read(tmp_path):
    def read(thing):
        thing.report(tmp_path / "report.html")
        return Page(tmp_path / "report.html")

    return read


@pytest.fixture
def captions_only(monkeypatch):
    """Drawing takes nearly all of a report's time."""
    monkeypatch.setattr(pictures, "still", lambda picture: [tag("figcaption", picture.caption)])
    monkeypatch.setattr(pictures, "player", lambda animate: [tag("figcaption", "moving")])


@pytest.fixture(scope="module")
def descent(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "descent.html"
    attrs = {"problem": "<b>bowl</b>: wide", "deterministic": False, "jax": "1.2.3"}
    result = made_up.descent([[0.01, 0.04, 3.0], 0.02], names=NAMES, steps=12, attrs=attrs)
    with plt.style.context("dark_background"):
        result.report(path)
        assert plt.get_fignums() == []
        assert plt.rcParams["figure.facecolor"] == "black"
    return result, path


def test_a_race_has_its_tables_pictures_and_settings(descent):
    result, page = descent[0], Page(descent[1])
    board = result.leaderboard()
    assert page.texts["h1"] == ["Race on <b>bowl</b>: wide"]
    assert page.column(0, "entry") == list(board.index)
    assert list(map(float, page.column(0, "loss"))) == pytest.approx(list(board.loss), rel=1e-3)
    assert list(map(float, page.column(1, "12"))) == pytest.approx(
        list(result.table(12).loc[12]), 1e-3
    )
    assert page.captions == ["The race in motion", "Curves of loss", "Paths", "Sensitivity to rate"]
    assert {"1.2.3", "rate: 0.01, 0.04, 3"} <= set(page.texts["div"])


def test_names_stay_text_and_nothing_points_outside(descent):
    page = Page(descent[1])
    assert [name for name, _ in page.elements if name in ("script", "b")] == ["script"]
    links = [x for _, own in page.elements for key, x in own.items() if key in ("src", "href")]
    assert {link.partition(",")[0] for link in links} == {"data:image/webp;base64"}
    assert "url(" not in page.texts["style"][0]
    # Pictures are white, whatever the user's style, since the page darkens them.
    picture = Image.open(io.BytesIO(base64.b64decode(links[-1].partition(",")[2])))
    assert min(picture.getpixel((0, 0))) > 250


def test_changes_add_up_to_the_frames():
    colours = np.random.default_rng(0).choice([0, 255], (4, 6, 8, 3)).astype(np.uint8)
    colours[:, :3] = colours[0, :3]
    first, *rest = map(Image.fromarray, colours)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest)
    canvas = Image.new("RGBA", first.size)
    for change, expected in zip(pictures._changes(Image.open(file)), colours, strict=True):
        canvas.alpha_composite(change)
        np.testing.assert_array_equal(np.asarray(canvas)[..., :3], expected)
    assert not np.asarray(change)[:3].any()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser_it_plays_fits_a_phone_and_turns_dark(descent):
    playwright = pytest.importorskip("playwright.sync_api")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": 360, "height": 700}, offline=True)
        errors, requests = [], []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.clock.install()
        page.goto(descent[1].as_uri())
        page.clock.pause_at("2100-01-01")
        button, scrubber = page.get_by_role("button"), page.get_by_role("slider")

        def frame():
            return page.locator("canvas").evaluate_all("all => all.map(x => x.toDataURL())")

        last = frame()
        button.click()
        first = frame()
        page.clock.run_for(550)
        assert (button.inner_text(), scrubber.input_value()) == ("Pause", "5")
        played = frame()
        assert len({*first, *played, *last}) == 6
        page.clock.run_for(5000)
        assert (button.inner_text(), frame()) == ("Play", last)
        scrubber.fill("5")
        assert frame() == played

        def brightness():
            return np.median(Image.open(io.BytesIO(page.locator("img:visible").first.screenshot())))

        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert brightness() > 240
        page.emulate_media(color_scheme="dark")
        assert brightness() < 40
        assert page.title().startswith("Race on <b>bowl</b>")
        assert NAMES[1] in page.locator(".legend").first.inner_text()
        assert [url for url in requests if not url.startswith("data:")] == [descent[1].as_uri()]
        assert errors == []


@pytest.fixture
def field(race):
    return {
        NAMES[0]: sweep(valley(), learning_rate=log_grid(1e-3, 0.1, 3)),
        NAMES[1]: constant(lambda seed: 5 + noise(seed)),
        "twin": constant(lambda seed: 5 + noise("twin", seed)),
        "lost": constant(lambda seed: np.inf),
    }


def test_a_comparison_has_every_verdict_and_warning(field, read):
    study = jaxrace.compare(PROBLEM, field, steps=5, seeds=2)
    page, entries = read(study), study.leaderboard().index
    verdicts = [study.verdict(*pair) for pair in itertools.combinations(entries, 2)]
    assert {*map(str, verdicts), *study.warnings} <= set(page.texts["li"])
    assert page.column(0, "tier") == ["1", "2", "2", "-"]
    marks = ["".join(cell or " " for cell in row[1:]) for row in page.tables[1][1:]]
    assert marks == [" ▲▲·", "▼ ··", "▼· ·", "··· "]
    expected = ["Curves of loss", "Leaderboard", "Tuning curves", "Trials by learning_rate"]
    assert page.captions == expected
    assert {"0, 1", "2 to 17", "best: learning_rate=0.01"} <= set(page.texts["div"])


def test_a_suite_reads_the_same_when_loaded(field, read, captions_only, tmp_path):
    suite = jaxrace.compare(dict.fromkeys(NAMES, PROBLEM), field, steps=5, seeds=1)
    page = read(suite)
    assert page.column(0, "entry") == list(suite.standing().index)
    assert page.tables[1][0] == ["entry", *NAMES]
    assert set(suite.warnings) <= set(page.texts["li"])
    suite.save(tmp_path / "suite.nc")
    assert read(jaxrace.load(tmp_path / "suite.nc")).texts == page.texts


@pytest.mark.parametrize("name", ["paths", "tuning", "comparison", "suite"])
def test_files_of_the_first_release(name, read, captions_only):
    page = read(jaxrace.load(OLD_FILES / f"{name}.nc"))
    assert page.column(0, "entry")[0] == "SGD"
    assert "0.1.0" in page.texts["div"]


def test_an_unfinished_race_says_so(read):
    page = read(jaxrace.load(OLD_FILES.parents[1] / "large" / "format_2"))
    assert "Unfinished:" in page.text


def test_many_problems_share_the_pictures_and_the_rest_are_counted(read, captions_only):
    problems = {"p": made_up.swept(width=np.arange(1.0, 501))}
    page = read(made_up.ending_in({"a": made_up.swept()}, np.ones((500, 1, 2)), problems=problems))
    assert "of 500 problems" in page.text
    assert "width=2" in page.texts["small"]
    assert 0 < len(page.captions) <= 20


def test_of_many_entries_the_best_are_drawn(read):
    entries = {f"entry {i}": made_up.swept() for i in range(30)}
    page = read(made_up.ending_in(entries, np.arange(30.0, 0, -1)[:, None]))
    assert len(page.tables[0]) == 1 + 30
    assert sum(name == "svg" for name, _ in page.elements) == 24
    assert page.texts["span"].count("entry 5") == page.texts["span"].count("entry 0") == 2
    assert "only the 24 best" in page.text


def test_a_function_that_cannot_be_sampled_costs_only_its_contours(read, monkeypatch):
    monkeypatch.setattr(pictures, "player", lambda animate: [])
    monkeypatch.setattr(made_up.Source, "landscape", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="without contours"):
        assert "Paths" in read(made_up.descent([0.02], steps=3)).captions


def test_a_saved_comparison_keeps_its_contours(race, tmp_path):
    study = jaxrace.compare(PROBLEM, constant(lambda seed: 1.0), steps=5)
    jaxrace.Comparison(study.tuning, result := made_up.descent([0.02])).save(tmp_path / "study.nc")
    np.testing.assert_equal(
        jaxrace.load(tmp_path / "study.nc").result._landscape(0), result._landscape(0)
    )


def test_a_failed_write_leaves_the_older_file_whole(descent, captions_only, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "report.html").write_text("older")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="left unchanged"):
        descent[0].report(path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"report.html": "older"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("race.nc", "must end in .html"), ("no/race.html", "no folder"), (".", "report.html")],
)
def test_a_bad_path_is_refused_before_any_drawing(descent, name, message, tmp_path, monkeypatch):
    monkeypatch.delattr(pictures, "player")
    with pytest.raises((ValueError, OSError), match=message):
        descent[0].report(tmp_path / name)
