"""How the text of a picture is written: as it is, or relabelled and with its formulas typeset."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

from matplotlib.mathtext import MathTextParser


class Words:
    """Gives the text to write for any text of a picture.

    Attributes:
        style: Keywords for matplotlib, wherever such text is written.
    """

    def __init__(self, labels: Mapping[str, str], has_math: bool) -> None:
        self._labels = labels
        self.style: dict[str, Any] = {"parse_math": has_math}

    def __call__(self, text: str) -> str:
        if not self._labels:
            return text
        names = "|".join(map(re.escape, sorted(self._labels, key=len, reverse=True)))
        return re.sub(rf"(?<!\w)(?:{names})(?!\w)", lambda name: self._labels[name[0]], text)


AS_WRITTEN = Words({}, has_math=False)


class Typesettable:
    """Pictures whose text can be typeset."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries, self._words = entries, AS_WRITTEN

    def typeset(self, labels: Mapping[str, str] | None = None) -> Self:
        r"""The same pictures, with matplotlib typesetting whatever stands between `$` signs.

        For instance `result.plot.typeset({"b1": r"$\beta_1$"}).heatmap()`.

        Args:
            labels: Text to write in place of a name wherever that stands as a whole word: an
                entry, an argument, a metric, a problem or an axis. Names that a picture lacks are
                ignored, so one dict serves a whole paper. Calls still take the true names.
        """
        labels = {} if labels is None else labels
        if not isinstance(labels, Mapping) or not all(
            name and isinstance(name, str) and isinstance(text, str)
            for name, text in labels.items()
        ):
            raise TypeError(
                rf'`labels` must map names to text, as {{"b1": r"$\beta_1$"}} does, not {labels!r}.'
            )
        for name, text in labels.items():
            _check_formulas(name, text)
        # An entry is one name, so a label for "Adam" leaves "Adam, clipped" alone.
        entries = {str(entry): str(entry) for entry in set(self._entries) if entry}
        plots = copy.copy(self)
        plots._words = Words({**entries, **labels}, has_math=True)
        return plots


def _check_formulas(name: str, text: str) -> None:
    """matplotlib would object only once the figure is rendered."""
    for line in text.split("\n"):
        if re.search(r"[\a\b\f\r\t\v]", line):
            raise ValueError(
                f"The label for {name!r} holds a control character: {text!r}. Write a formula as "
                'a raw string, r"$...$".'
            )
        if line.count("$") > 1:
            try:
                MathTextParser("path").parse(line)
            except ValueError as error:
                raise ValueError(f"The label for {name!r} cannot be typeset:{error}") from None
