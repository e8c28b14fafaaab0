"""How long a step takes on one core of a CPU, in each layout.

A time is a sum of amounts, each at its own price. `benchmarks/planner.py` fits the prices, which
are those of a CPU with AVX-512. They choose among layouts and tiles, and never change a result
beyond rounding.
"""

import math

from jaxrace._compiler.program import Layout, Shape
from jaxrace._compiler.runs_last import width
from jaxrace._compiler.runs_last_rules import VECTOR
from jaxrace._runtime.cost import Cost

_CACHE_BYTES = 1 << 20  # a core's own

# In nanoseconds.
PRICES: dict[str, dict[str, float]] = {
    "lanes": {"work": 0.01, "latency": 0.2},
    "vmap": {
        "operations": 40,
        "by_seed": 0.03,
        "plain": 0.03,
        "products": 0.03,
        "narrow": 0.03,
        "awkward": 0.03,
        "matrices": 0,
        "spilled": 0.01,
    },
    "runs last": {
        "operations": 40,
        "by_seed": 0.03,
        "plain": 0.03,
        "products": 0.03,
        "unrolled": 0.03,
        "awkward": 0.3,
        "spilled": 0.01,
    },
}


def amounts(layout: Layout, step: Cost, tile: Shape, cached_bytes: int) -> dict[str, float]:
    """For one step of a tile, whose runs each go through so many bytes."""
    if layout == "lanes":
        return {"work": step.work * tile.runs, "latency": step.work}
    runs, own = tile.runs if layout == "vmap" else width(*tile.axes), step.work - step.by_seed
    plain = own - step.products - step.awkward
    found = {
        "plain": plain,
        "products": step.products,
        "awkward": step.awkward,
        "spilled": own * math.log2(1 + runs * cached_bytes / _CACHE_BYTES),
    }
    if layout == "vmap":
        found |= {"narrow": step.narrow, "matrices": step.matrices}
    else:
        found["unrolled"] = plain * (runs == VECTOR)
    each_tile = {"operations": step.operations, "by_seed": step.by_seed * tile.seeds}
    return each_tile | {name: runs * amount for name, amount in found.items()}


def seconds(layout: Layout, step: Cost, tile: Shape, cached_bytes: int) -> tuple[float, float]:
    """For each run of the tile, and for the tile besides."""
    prices = PRICES[layout]
    times = {k: x * prices[k] * 1e-9 for k, x in amounts(layout, step, tile, cached_bytes).items()}
    fixed = times.pop("latency" if layout == "lanes" else "operations")
    return sum(times.values()) / tile.runs, fixed
