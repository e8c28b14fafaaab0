"""The manual is true: its code runs, its links lead somewhere, and its reference is current."""

import doctest
import functools
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxrace
from jaxrace.plot._plots import Plots
from jaxrace.plot._studies import ComparisonPlots, SuitePlots, TuningPlots

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read(path):
    if path.suffix == ".ipynb":
        cells = json.loads(path.read_bytes())["cells"]
        return "\n\n".join("".join(x["source"]) for x in cells if x["cell_type"] == "markdown")
    return path.read_text(encoding="utf-8")


def python_blocks(page):
    """Each block, after enough blank lines that a traceback points into the page."""
    text = read(page)
    found = (match for match in FENCE.finditer(text) if match[1] == "python")
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


PAGES_WITH_CODE = [page for page in PAGES if python_blocks(page)]


@functools.cache
def has_flax():
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError):  # Flax lags behind the newest JAX.
        return False
    return True


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    skipped = 0
    try:
        for block in python_blocks(page):
            if re.search(r"\b(flax|nnx|linen)\b", block) and not has_flax():
                skipped += 1
            else:
                exec(compile(block, page, "exec"), namespace)
    finally:
        plt.close("all")
    if skipped:
        pytest.skip(
            f"Flax cannot be imported: skipped {skipped} of {page.name}'s blocks, ran the rest"
        )


def test_a_block_that_needs_flax_is_a_skip_and_later_blocks_run(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("```python\nnnx.no\n```\n```python\nopen('ran', 'w').close()\n```\n")
    monkeypatch.setitem(globals(), "has_flax", lambda: False)
    with pytest.raises(pytest.skip.Exception, match="skipped 1 of"):
        test_the_code_on_a_page_runs(page, tmp_path, monkeypatch)
    assert (tmp_path / "ran").exists()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r"""(?:\]\(|(?:src|href)=")([^)"\s]+)""", prose):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_links_and_images_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[x](#a-b-c) [x](page.md) [x](#d) ![x](no.png) `[x](code)`")
    assert list(broken_links(page)) == ["#d", "no.png"]


def docstring_examples():
    names = (module.name for module in pkgutil.walk_packages(jaxrace.__path__, "jaxrace."))
    for module in [jaxrace, *map(importlib.import_module, names)]:
        yield from (test for test in doctest.DocTestFinder().find(module) if test.examples)


@pytest.mark.parametrize("example", list(docstring_examples()), ids=lambda example: example.name)
def test_a_docstring_example_is_right(example):
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


@pytest.mark.parametrize("module", [jaxrace.optimizers, jaxrace.schedules])
def test_every_optimizer_and_schedule_has_an_example(module):
    functions = filter(inspect.isfunction, (getattr(module, name) for name in module.__all__))
    assert [function.__name__ for function in functions if ">>>" not in function.__doc__] == []


PICTURES = {
    jaxrace.Result: Plots,
    jaxrace.Tuning: TuningPlots,
    jaxrace.Comparison: ComparisonPlots,
    jaxrace.Suite: SuitePlots,
}


def call(name, function):
    signature = inspect.signature(function)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"


def members(prefix, cls):
    """The methods and properties that jaxrace itself gives a class."""
    ours = (base for base in cls.__mro__ if base.__module__.startswith("jaxrace"))
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
        member = getattr(cls, name)
        if name == "plot":
            yield from members(f"{prefix}.plot", PICTURES[cls])
        elif isinstance(member, property | functools.cached_property):
            yield f"{prefix}.{name}"
        elif inspect.isfunction(member) or inspect.ismethod(member):
            yield call(f"{prefix}.{name}", member)


def public_names(module=jaxrace, prefix=""):
    """Each as the reference writes it. One that is also at the top level is listed only there."""
    for name in module.__all__:
        thing = getattr(module, name)
        if prefix and getattr(jaxrace, name, None) is thing:
            continue
        if inspect.ismodule(thing):
            yield from public_names(thing, f"{name}.")
        elif inspect.isclass(thing) and not issubclass(thing, tuple):
            yield prefix + name
            yield from members(prefix + name, thing)
        else:
            yield call(prefix + name, thing)


def test_the_reference_lists_exactly_the_public_names_and_their_signatures():
    listed = re.findall(r"^\| `(.*?)` \|", read(ROOT / "docs/api.md"), re.MULTILINE)
    assert sorted(listed) == sorted(public_names())
