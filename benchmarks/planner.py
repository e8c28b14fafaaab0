"""Fits the prices by which a CPU's planner chooses layouts and tiles. About 8 minutes.

    python benchmarks/planner.py measure times.json
    python benchmarks/planner.py fit times.json [more.json ...]

`measure` races Adam on models of many shapes, in every layout and in several tiles. `fit` prints
`PRICES` for jaxrace/_runtime/cpu_speed.py, and how much time its choices lose against the best.
"""

import functools
import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import jax
import models
import numpy as np
import optax
import workloads
from scipy.optimize import least_squares, nnls

import jaxrace
from jaxrace import Problem, problems
from jaxrace._compiler.program import Shape
from jaxrace._runtime import cpu_speed
from jaxrace._runtime.cost import Cost
from jaxrace._runtime.cpu_plan import CpuPlanner
from jaxrace._runtime.machine import Machine
from jaxrace._runtime.plan import steered

SECONDS = 0.25  # of each race, by the present prices
VMAP = [("vmap", 1, 1), ("vmap", 4, 1), ("vmap", 24, 1)]  # each with its rows and seeds
LAST = [("runs last", 16, 1), ("runs last", 32, 1), ("runs last", 4, 4), ("runs last", 16, 2)]
LANES = [("lanes", 16, 1), ("lanes", 256, 1)]


def valley(size, function=workloads.sliced_rosenbrock):
    return Problem.from_function(function, np.resize([-0.7, 0.8, 0.3], size))


# None of these is among `models.UNSEEN`.
MODELS = {
    "3-6-2": (functools.partial(models.classifier, (3, 6, 2), 16), VMAP + LAST),
    "2-16-16-3": (functools.partial(models.classifier, (2, 16, 16, 3), 32), VMAP + LAST),
    "7-12-10-4": (
        functools.partial(models.classifier, (7, 12, 10, 4), 20, jax.nn.softplus),
        VMAP + LAST,
    ),
    "4-20-20-2": (functools.partial(models.classifier, (4, 20, 20, 2), 100), VMAP + LAST),
    "20-40-40-5": (
        functools.partial(models.classifier, (20, 40, 40, 5), 64, jax.nn.relu),
        VMAP + LAST,
    ),
    "8-32-32-8": (
        functools.partial(models.classifier, (8, 32, 32, 8), 8, jax.nn.relu),
        VMAP + LAST,
    ),
    "50-10": (functools.partial(models.classifier, (50, 10), 128), VMAP + LAST),
    "64-64-10": (functools.partial(models.classifier, (64, 64, 10), 64, jax.nn.relu), VMAP + LAST),
    "100-100-10": (functools.partial(models.classifier, (100, 100, 10), 128), VMAP + LAST),
    "500-256-10": (functools.partial(models.classifier, (500, 256, 10), 32), VMAP[:2]),
    "logistic": (problems.logistic_regression, VMAP + LAST),
    "physics 24": (functools.partial(models.physics, (1, 24, 24, 1), 48), VMAP + LAST),
    "physics 10": (functools.partial(models.physics, (3, 10, 1), 25), VMAP + LAST),
    "embeddings 500": (functools.partial(models.embeddings, 500, 8, 64), VMAP + LAST),
    "embeddings 60": (functools.partial(models.embeddings, 60, 4, 32), VMAP + LAST),
    "transformer": (models.FITTED["Transformer, width 32"][0], VMAP[:2] + LAST[:1]),
    "digits_cnn": (problems.digits_cnn, VMAP[:2]),
    "Cholesky": (functools.partial(valley, 3, workloads.likelihood), VMAP[:2]),
    "valley 3": (functools.partial(valley, 3), LANES + VMAP[2:] + LAST[:2]),
    "springs 10": (functools.partial(valley, 10, workloads.springs), LANES + VMAP[2:] + LAST[:2]),
    "valley 30": (functools.partial(valley, 30), LANES + VMAP[2:] + LAST[:2]),
    "valley 1,000": (functools.partial(valley, 1000), VMAP + LAST[:2]),
}


def measure(problem, layout, rows, seeds):
    """The seconds for a step of one tile, and what the planner knows of that step."""
    entry = jaxrace.sweep(optax.adam, learning_rate=jaxrace.log_grid(1e-5, 1e-4, rows))
    settings = {"seeds": seeds, "record": 1, "keep": "none", "progress": False}

    def planned(steps):
        race = jaxrace.plan(problem, entry, steps=steps, **settings)._race
        (request,) = race.setup.requests()
        (each,) = CpuPlanner(*request, Machine("cpu", False, 1, 1, 1 << 30), 1 << 30).estimates()
        return each, race.execution.jobs[0].blocks[0][0].program.tile

    def seconds(function):
        began = time.process_time()
        function(problem, entry, steps=steps, **settings)
        return time.process_time() - began

    with steered(
        path=layout, tile=None if layout == "lanes" else Shape(rows, seeds), light_seconds=0
    ):
        each, tile = planned(1000)
        run, fixed = cpu_speed.seconds(layout, each.step, tile, each.cached_bytes)
        steps = max(20, int(SECONDS / (rows * seeds * run + fixed)))
        each, tile = planned(steps)
        racing, tracing = (min(seconds(x) for _ in range(4)) for x in (jaxrace.race, jaxrace.plan))
    return {
        "layout": layout,
        "runs": tile.runs,
        "seeds": tile.seeds,
        "seconds": (racing - tracing) / steps * tile.runs / (rows * seeds),
        "step": each.step._asdict(),
        "cached_bytes": each.cached_bytes,
        "drawn": each.group.needs.batch_size * seeds,
    }


def fit(rows):
    """Prices that make the logarithms of the times fit."""
    for layout in cpu_speed.PRICES:
        own = [row for row in rows if row["layout"] == layout]
        amounts = [
            cpu_speed.amounts(
                layout,
                Cost(**x["step"]),
                Shape(x["runs"] // x["seeds"], x["seeds"]),
                x["cached_bytes"],
            )
            for x in own
        ]
        # Here one tile pays for drawing the batch, which in a race many share.
        table = np.array([[*x.values(), row["drawn"]] for x, row in zip(amounts, own, strict=True)])
        table = table / np.array([[row["seconds"] * 1e9] for row in own])
        start = nnls(table, np.ones(len(own)))[0] + 1e-4
        prices = least_squares(
            lambda x, a=table: np.log(a @ x), start, bounds=(0, np.inf), x_scale="jac"
        ).x.round(6)
        for row, ratio in zip(own, table @ prices, strict=True):
            row["expected"] = row["seconds"] * ratio
        rounded = {name: float(f"{x:.2g}") for name, x in zip(amounts[0], prices, strict=False)}
        print(f'"{layout}": {json.dumps(rounded)},')

    by_model = defaultdict(list)
    for row in rows:
        by_model[row["model"]].append(row)
    print("\nMicroseconds a run-step, measured (expected):")
    losses = []
    for name, own in by_model.items():
        best, chosen = (
            min(own, key=lambda x, k=k: x[k] / x["runs"]) for k in ("seconds", "expected")
        )
        losses.append(chosen["seconds"] / chosen["runs"] / (best["seconds"] / best["runs"]))
        times = (
            f"{x['layout']} {x['runs'] // x['seeds']} × {x['seeds']}: "
            f"{x['seconds'] / x['runs'] * 1e6:.3g} ({x['expected'] / x['runs'] * 1e6:.3g})"
            for x in own
        )
        print(f"{name}:", "; ".join(times))
    mean = np.exp(np.mean(np.log(losses)))
    print(f"\nThe choices take {mean:.2f} of the best time, and {max(losses):.2f} at worst.")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    command, *paths = sys.argv[1:]
    if command == "measure":
        found = [
            {"model": f"{name}, jax {jax.__version__}", **measure(problem, *option)}
            for name, (make, options) in MODELS.items()
            for problem in [make()]
            for option in options
        ]
        Path(paths[0]).write_text(json.dumps(found))
    else:
        fit([row for path in paths for row in json.loads(Path(path).read_text())])
