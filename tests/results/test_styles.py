"""Every entry can be seen, and told from the others, in light and dark styles."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from results.drawing import draw
from results.made_up import descent


def contrast(*colours):
    """WCAG's ratio of two colours' luminances, from 1 to 21."""
    rgb = np.array([to_rgb(colour) for colour in colours])
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    luminance = linear @ [0.2126, 0.7152, 0.0722] + 0.05
    return luminance.max() / luminance.min()


def keys(count, kind):
    names = [f"entry {i}" for i in range(count)]
    ax = draw(descent(list(np.linspace(0.001, 0.04, count)), names=names), kind)
    return ax, ax.get_legend().legend_handles[:count]


@pytest.mark.parametrize(("style", "least"), [("default", 2.2), ("dark_background", 3)])
@pytest.mark.parametrize("kind", ["curves", "paths"])
def test_every_entry_stands_out_from_the_background(style, least, kind):
    with plt.style.context(style):
        ax, lines = keys(13, kind)
    assert min(contrast(line.get_color(), ax.get_facecolor()) for line in lines) > least
    # The lowest ground of a landscape is white in every style.
    assert min(contrast(line.get_color(), "white") for line in lines) > 2.2


def test_entries_differ_after_the_colours_run_out():
    _, lines = keys(40, "curves")
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == 40
