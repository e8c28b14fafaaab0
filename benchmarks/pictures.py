"""Time the pictures and `explore`, or draw the images in docs/.

python benchmarks/pictures.py           # timings
python benchmarks/pictures.py --images  # rewrite docs/images/
"""

import argparse
import functools
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from PIL import Image

import jaxrace
from jaxrace import axis, grid, log_grid, presets, problems, race, sweep

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def starts(side: int) -> jaxrace.Sweep:
    ticks = grid(-6, 6, side)
    points = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    return sweep(problems.himmelblau, start=axis(points))


def game() -> jaxrace.Result:
    """The two-player game of docs/own-step.md."""

    def field(point: jax.Array) -> jax.Array:
        return jnp.array([point[1], -point[0]])

    def play(entry: Any, state: Any, key: jax.Array) -> Any:
        point, inner = state
        ahead = point - entry["look_ahead"] * field(point)
        updates, inner = entry["optimizer"].update(field(ahead), inner, point)
        return point + updates, inner

    problem = jaxrace.Problem.from_step(
        lambda entry, key: (jnp.ones(2), entry["optimizer"].init(jnp.ones(2))),
        play,
        lambda state, key: jnp.linalg.norm(state[0]),
        params=lambda state: state[0],
        name="x * y",
    )
    entries = {
        "descent-ascent": {"optimizer": optax.sgd(0.15), "look_ahead": 0.0},
        "optimistic": {"optimizer": optax.optimistic_gradient_descent(0.15), "look_ahead": 0.0},
        "extragradient": {"optimizer": optax.sgd(0.15), "look_ahead": 0.3},
    }
    return race(problem, entries, steps=80)


def keep(name: str, axes: Any) -> None:
    file = io.BytesIO()
    np.ravel(axes)[0].figure.savefig(file, dpi=110)
    picture = Image.open(file).convert("RGB")
    picture.quantize(256, Image.Quantize.MEDIANCUT, 1).save(IMAGES / f"{name}.png", optimize=True)
    plt.close("all")


def draw_images() -> None:
    IMAGES.mkdir(exist_ok=True)
    classic = presets.classic_race()
    keep("classic-race", classic.plot.animate().figure.axes)
    keep("surface", classic.plot.surface())
    keep("paths", presets.bowl_race().plot.paths(panels=True))

    tuned = presets.classic_entries(log_grid(1e-4, 100, 61))
    noisy = race(problems.rosenbrock(noise=0.5), tuned, steps=400, seeds=32)
    keep("curves", noisy.plot.curves())
    keep("sensitivity", noisy.plot.sensitivity())

    heavy = sweep(jaxrace.momentum, learning_rate=grid(0.002, 0.24, 120), decay=grid(0, 0.99, 100))
    stability = race(problems.bowl(), heavy, steps=400, record=1, target=1e-6)
    keep("heatmap", stability.plot.heatmap(metric="steps_to_target"))

    keep("game", game().plot.paths(panels=True))

    rivals = {
        "SGD": jaxrace.sgd(0.017),
        "Momentum": jaxrace.momentum(0.005),
        "Adam": jaxrace.adam(0.03),
    }
    keep("basins", race(starts(200), rivals, steps=200, record=1, keep="final").plot.basins())


def seconds(action: Callable[[], Any]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def render(draw: Callable[[], Any]) -> None:
    np.ravel(draw())[0].figure.savefig(io.BytesIO())
    plt.close("all")


def time_stills(title: str, result: jaxrace.Result, *kinds: str) -> None:
    """Each is the first call on its result, so it pays for sampling the loss too."""
    for kind in kinds:
        spent = seconds(functools.partial(render, getattr(result.plot, kind)))
        print(f"{title:<42}{kind:<13}{spent:6.2f} s")


def time_everything() -> None:
    classic = presets.classic_race()
    render(classic.plot.curves)  # Loads matplotlib's fonts.
    run = functools.partial(race, steps=50, record=10, progress=False)
    noisy = problems.rosenbrock(noise=0.5)

    def momentum(side: int) -> jaxrace.Sweep:
        rates, decays = log_grid(1e-5, 1e-2, side), grid(0, 0.99, side)
        return sweep(jaxrace.momentum, learning_rate=rates, decay=decays)

    kinds = "curves", "paths", "surface", "sensitivity", "heatmap"
    time_stills(
        "10,000 configurations, 100 seeds",
        run(noisy, momentum(100), seeds=100, keep="path"),
        *kinds,
    )
    time_stills("1,000,000 configurations", run(noisy, momentum(1000), keep="path"), *kinds)
    sampled = sweep(
        jaxrace.momentum, learning_rate=jaxrace.log_uniform(1e-5, 1e-2), decay=jaxrace.uniform(0, 1)
    )
    time_stills("1,000,000 sampled configurations", run(noisy, sampled.sample(10**6)), *kinds[3:])
    time_stills(
        "1,000,000 seeds", run(noisy, jaxrace.sgd(1e-3), seeds=10**6, keep="path"), *kinds[:3]
    )
    time_stills("1,000,000 starts", run(starts(1000), jaxrace.sgd(0.01), keep="final"), "basins")

    with tempfile.TemporaryDirectory() as folder:
        spent = seconds(lambda: classic.plot.animate(frames=100).save(Path(folder) / "race.gif"))
    print(f"{'The classic race, 100 frames as a GIF':<42}{'animate':<13}{spent:6.2f} s")

    sliders = jaxrace.explore(noisy, presets.classic_entries(), steps=400).sliders
    for owner, name, values in [
        ("Momentum", "learning_rate", log_grid(1e-5, 0.1, 30)),
        (None, "start x", grid(-2, 2, 30)),
    ]:
        slider = sliders[owner][name]
        moves = [1e3 * seconds(functools.partial(setattr, slider, "value", v)) for v in values]
        median = statistics.median(moves)
        print(f"explore, a move of {name:<23}median {median:.0f} ms, worst {max(moves):.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", action="store_true", help="rewrite docs/images/")
    plt.switch_backend("Agg")
    draw_images() if parser.parse_args().images else time_everything()
