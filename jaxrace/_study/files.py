"""`load`, for everything that has a `save`."""

from pathlib import Path

from jaxrace._result import Result
from jaxrace._results import checkpoint, storage
from jaxrace._study.comparison import Comparison
from jaxrace._study.suite import Suite
from jaxrace._study.tuning import Tuning


def load(path: storage.PathLike) -> Result | Tuning | Comparison | Suite:
    """Read a saved `Result`, `Tuning`, `Comparison` or `Suite`. The file holds no code.

    A checkpoint's folder opens too, lazily, if it holds a result that was too large for memory.

    Raises:
        ValueError: If the file is truncated, is none of those, or comes from a newer jaxrace.
    """
    if Path(path).expanduser().is_dir():
        return Result(checkpoint.load(path))
    kind, parts, names, landscapes = storage.read(path)
    if kind == "race":
        return Result(parts[0], landscapes=landscapes)
    if kind == "tuning":
        return Tuning(parts[0])
    pairs = zip(parts[::2], parts[1::2], strict=True)
    comparisons = [Comparison(Tuning(trials), Result(report)) for trials, report in pairs]
    return Suite(dict(zip(names, comparisons, strict=True))) if kind == "suite" else comparisons[0]
