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

CACHE_BYTES = 1 << 20  # a core's own

# In nanoseconds.
PRICES: dict[str, dict[str, float]] = {
    "lanes": {"work": 0.0024, "latency": 0.035},
    "vmap": {
        "calls": 14.0,
        "operations": 5.8,
        "plain": 0.0091,
        "products": 0.13,
        "awkward": 0.011,
        "narrow": 0.017,
        "matrices": 200.0,
    },
    "runs last": {
        "calls": 8.4,
        "operations": 0.84,
        "plain": 0.0099,
        "products": 0.068,
        "unrolled": 0.013,
        "spilled": 0.0018,
        "spilled terms": 0.029,
        "mixed": 0.018,
    },
}


def amounts(layout: Layout, step: Cost, tile: Shape, cached_bytes: int) -> dict[str, float]:
    """For one step of a tile, whose runs each go through so many bytes."""
    if layout == "lanes":
        return {"work": step.work * tile.runs, "latency": step.work}
    found = {"plain": step.work - step.by_seed - step.products, "products": step.products}
    if layout == "vmap":
        runs = tile.runs
        found["plain"] -= step.awkward
        found |= {"awkward": step.awkward, "narrow": step.narrow, "matrices": step.matrices}
    else:
        runs = width(*tile.axes)
        found["unrolled"] = step.elements * (runs == VECTOR)
        # With one seed, data is the same for all, and its products are left to a library.
        written = step.products - step.on_data * (tile.seeds == 1)
        overflow = math.log2(1 + runs * cached_bytes / CACHE_BYTES)
        found |= {"spilled": step.elements * overflow, "spilled terms": written * overflow}
        found["mixed"] = step.taken * tile.seeds * (tile.seeds > 1)
    # XLA makes one function of a step without products, and else calls each operation.
    calls = step.operations * (step.matrices > 0)
    each_tile = {"calls": calls, "operations": step.operations}
    return each_tile | {name: runs * amount for name, amount in found.items()}


def seconds(layout: Layout, step: Cost, tile: Shape, cached_bytes: int) -> tuple[float, float]:
    """For each run of the tile, and for the tile besides."""
    prices = PRICES[layout]
    times = {k: x * prices[k] * 1e-9 for k, x in amounts(layout, step, tile, cached_bytes).items()}
    fixed = sum(times.pop(name, 0) for name in ("latency", "calls", "operations"))
    return sum(times.values()) / tile.runs, fixed
