"""Drawing pictures, and reading them back."""

import numpy as np


def draw(race, kind, *args, **kwargs):
    """Plot and render, since matplotlib finds many faults only then."""
    axes = getattr(race.plot, kind)(*args, **kwargs)
    np.ravel(axes)[0].figure.canvas.draw()
    return axes


def line(ax, name):
    (found,) = [line for line in ax.lines if line.get_label() == name]
    return found


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]
