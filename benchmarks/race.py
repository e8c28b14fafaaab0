"""A whole `race` call against the expert's loop, on a CPU. Prints a Markdown table.

    python benchmarks/race.py [part of a row's name ...]

For a GPU or TPU, see accelerator.py.
"""

import functools
import sys

import jax
import models
import timing
import workloads
from workloads import Landscape, Network, sliced

import jaxrace

WIDE = functools.partial(Landscape, rates=2048, seeds=32, steps=10_000, records=10)
CLASSIC = functools.partial(Landscape, rates=1, seeds=1, steps=400, records=400)
NETWORK = functools.partial(Network, rates=16, seeds=4, steps=300, records=10)


def large(size, rates, steps):
    return functools.partial(sliced(workloads.sliced_rosenbrock, size, steps), rates=rates, seeds=4)


# name: workload, how it is timed, target
ROWS = {
    "Wide": (WIDE, "warm", "2×; 4× on 0.12"),
    "Wide, our optimizers": (functools.partial(WIDE, library=jaxrace), "warm", "2×; 4× on 0.12"),
    "Slices and sums: Rosenbrock, 3-D": (sliced(workloads.sliced_rosenbrock, 3), "warm", "8×"),
    "Slices and sums: Dixon-Price, 5-D": (sliced(workloads.dixon_price, 5), "warm", "8×"),
    "Slices and sums: springs, 7-D": (sliced(workloads.springs, 7), "warm", "8×"),
    "Slices and sums: Rosenbrock, 10-D": (sliced(workloads.sliced_rosenbrock, 10), "warm", "8×"),
    "Long": (
        functools.partial(Landscape, rates=64, seeds=4, steps=10**6, records=100),
        "warm",
        "2×",
    ),
    "Classic race, cold": (CLASSIC, "cold", "2×"),
    "Classic race, cell run again": (CLASSIC, "again", "5×"),
    "Network, cold": (NETWORK, "cold", "3×"),
    "Network": (NETWORK, "warm", "2×"),
    "Convolutional network": (
        functools.partial(NETWORK, rates=4, steps=200, factory=jaxrace.problems.digits_cnn),
        "warm",
        "1×",
    ),
    "L-BFGS": (functools.partial(workloads.Searches, starts=3000, steps=40), "warm", "2×"),
    "Rosenbrock, 100-D": (large(100, 256, 2000), "warm", "1×"),
    "Rosenbrock, 10,000-D": (large(10_000, 16, 500), "warm", "1×"),
}
for rates, seeds in (64, 4), (50, 6), (20, 5), (3, 3):
    long = functools.partial(Landscape, rates=rates, seeds=seeds, steps=300_000, records=100)
    ROWS[f"Long, {rates} × {seeds}"] = long, "warm", "3×"
for kind, table in ("Model", models.FITTED), ("Unseen", models.UNSEEN):
    for name, (factory, rates, seeds, steps, target) in table.items():
        sizes = {"rates": rates, "seeds": seeds, "steps": steps, "records": 5}
        ROWS[f"{kind}: {name}"] = (
            functools.partial(Network, factory=factory, **sizes),
            "warm",
            target,
        )
PROCESS = functools.partial(
    workloads.Exact, function=workloads.likelihood, size=3, only="Adam", rates=8, seeds=4
)
SHORT_PROCESS = functools.partial(PROCESS, steps=50, records=50, rate_range=(0.01, 1))
ROWS["Gaussian process"] = SHORT_PROCESS, "warm", "1×"
ROWS["Gaussian process, long"] = functools.partial(PROCESS, steps=1000, records=1000), "warm", "1×"
ONE = {"only": "Adam", "rates": 7, "seeds": 3, "steps": 1000, "records": 10}
for name, make in {
    "Rosenbrock": functools.partial(Landscape, **ONE),
    "springs, 7-D": functools.partial(sliced(workloads.springs, 7), **ONE),
    "Dixon-Price, 30-D": functools.partial(sliced(workloads.dixon_price, 30), **ONE),
    "springs, one run without noise": functools.partial(
        workloads.Exact,
        **{**ONE, "rates": 1, "seeds": 1, "records": 1000},
        function=workloads.springs,
        size=12,
        point=(-0.7, 0.8, 0.3) * 4,
    ),
    "Gaussian process": SHORT_PROCESS,
    "L-BFGS": ROWS["L-BFGS"][0],
    "logistic regression": functools.partial(
        Network, factory=jaxrace.problems.logistic_regression, **ONE
    ),
    "network 2-16-16-3": functools.partial(
        Network, factory=models.FITTED["Network 2-16-16-3"][0], **ONE
    ),
    "digits_mlp": functools.partial(Network, **ONE),
}.items():
    ROWS[f"One entry, cold: {name}"] = make, "cold", "1×"
ROWS = {name: timing.Row(*row) for name, row in ROWS.items()}

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    timing.first_call(ROWS)
    print(f"jax {jax.__version__}\n\n{timing.HEADER}")
    for name, row in ROWS.items():
        if not sys.argv[1:] or any(part.lower() in name.lower() for part in sys.argv[1:]):
            timing.print_row(name, row)
