"""A whole `race` call against the expert's loop, on the default device. Prints a Markdown table.

    python benchmarks/race.py [part of a row's name ...]

"Warm" is the fastest of the later calls. "Cold" is the first call in a new process, with imports
and JAX's start-up left out: the median of three.
"""

import functools
import importlib
import statistics
import subprocess
import sys
import time

import jax
import workloads
from workloads import Landscape, Network, sliced

import jaxrace

WIDE = functools.partial(Landscape, rates=2048, seeds=32, steps=10_000, records=10)
CLASSIC = functools.partial(Landscape, rates=1, seeds=1, steps=400, records=400)
NETWORK = functools.partial(Network, rates=16, seeds=4, steps=300, records=10)


def large(size, rates, steps):
    return functools.partial(sliced(workloads.sliced_rosenbrock, size, steps), rates=rates, seeds=4)


# name: workload, how it is timed, target
ON_CPU = {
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
    "Rosenbrock, 100-D": (large(100, 256, 2000), "warm", "1×"),
    "Rosenbrock, 10,000-D": (large(10_000, 16, 500), "warm", "1×"),
}
ON_GPU = {
    "Wide": (functools.partial(WIDE, rates=32_768), "warm", "5×"),
    "Long": (
        functools.partial(Landscape, rates=512, seeds=8, steps=100_000, records=100),
        "warm",
        "10×",
    ),
    "Network, cold": (functools.partial(NETWORK, steps=2000), "cold", "3×"),
    "Network": (functools.partial(NETWORK, steps=2000), "warm", "2×"),
    "Network, 128 rates": (functools.partial(NETWORK, rates=128, steps=2000), "warm", "1×"),
}
IS_CPU = jax.default_backend() == "cpu"
ROWS = ON_CPU if IS_CPU else ON_GPU
UNROLLS = (1,) if IS_CPU else (1, 8)


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def warm(name):
    make = ROWS[name][0]
    ours, theirs = make(), [make(unroll=unroll) for unroll in UNROLLS]
    for workload in theirs:
        workload.baseline()
    theirs[0].check(ours.race())
    turns = [(min(seconds(each.baseline) for each in theirs), seconds(ours.race)) for _ in range(3)]
    return map(min, zip(*turns, strict=True))


def again(name):
    """Each turn has new function objects and new rates, as a cell that is run again does."""
    make = ROWS[name][0]
    make().check(make().race())
    cells = [make(rate_range=(rate, rate)) for rate in (2e-4, 3e-4, 4e-4)]
    return min(seconds(cell.baseline) for cell in cells), min(seconds(cell.race) for cell in cells)


def cold(name):
    def in_new_process(side, unroll):
        command = [sys.executable, __file__, "--first-call", name, side, str(unroll)]
        return statistics.median(float(subprocess.check_output(command)) for _ in range(3))

    return min(in_new_process("baseline", unroll) for unroll in UNROLLS), in_new_process("race", 1)


def first_call(name, side, unroll):
    for module in ("_race", "_result.result", "_result.outputs", "_result.comparable"):
        importlib.import_module(f"jaxrace.{module}")  # A race loads these as it goes.
    jax.numpy.zeros(3).block_until_ready()
    print(seconds(getattr(ROWS[name][0](unroll=int(unroll)), side)))


def main(wanted):
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Workload | Baseline | Race | Ratio | Target |\n|---|---|---|---|---|")
    for name, (_, how, target) in ROWS.items():
        if not wanted or any(part.lower() in name.lower() for part in wanted):
            theirs, ours = {"warm": warm, "cold": cold, "again": again}[how](name)
            print(
                f"| {name} | {theirs:.3g} s | {ours:.3g} s | {theirs / ours:.1f}× | {target} |",
                flush=True,
            )


if __name__ == "__main__":
    first_call(*sys.argv[2:]) if sys.argv[1:2] == ["--first-call"] else main(sys.argv[1:])
