"""Checks and times jaxrace on a GPU or TPU, in under 8 minutes. Prints Markdown as it goes.

    python benchmarks/accelerator.py [part of a row's name ...]

It runs from a clone, with nothing installed but jaxrace's dependencies and scikit-learn. With no
card it takes an accelerator's plans through small races on the CPU, whose times mean nothing.
"""

import contextlib
import functools
import importlib.util
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing
import workloads
from workloads import Landscape, Network

import jaxrace
from jaxrace import Problem, log_grid, problems, race, sweep
from jaxrace._runtime import machine
from jaxrace._runtime.plan import steered

CARD, CPU = jax.devices()[0], jax.devices("cpu")[0]
HAS_CARD = CARD.platform != "cpu"


def on_card(**choices):
    return steered(platform=None if HAS_CARD else "gpu", **choices)


def entries(*rates):
    factories = workloads.optimizers(optax)
    return {name: sweep(x, learning_rate=log_grid(*rates)) for name, x in factories.items()}


def valley():
    options = {"steps": 300, "seeds": 7, "record": 7, "target": 6.0, "keep": ("path", "state")}
    return problems.rosenbrock(noise=0.5), entries(1e-5, 1e-3, 50), options


def network():
    options = {"steps": 50, "seeds": 3, "record": 3, "keep": "state"}
    return problems.digits_mlp(), entries(1e-4, 1e-3, 3), options


def least_squares():
    """With products in TF32, L-BFGS would stall a million times higher."""
    matrix = np.random.default_rng(0).normal(size=(200, 50)).astype(np.float32)
    problem = Problem.from_function(
        lambda p: jnp.mean((matrix @ (p - 1)) ** 2), lambda key: jax.random.normal(key, (50,))
    )
    field = {"L-BFGS": optax.lbfgs(), "Adam": sweep(optax.adam, learning_rate=[0.01, 0.03])}
    return problem, field, {"steps": 60, "seeds": 33, "record": 1}


def own_step():
    def step(entry, point, key):
        return point - entry["rate"] * (point + jax.random.normal(key, point.shape))

    problem = Problem.from_step(lambda *_: jnp.ones(3), step, lambda point, _: point @ point)
    return problem, sweep(dict, rate=log_grid(1e-3, 0.1, 10)), {"steps": 250, "seeds": 10}


def largest_difference(found, expected, tolerance):
    """Of the losses, relative to their size; or to 1e-6 where they are below that."""
    a, b = found.data["loss"].values, expected.data["loss"].values
    difference = np.max(np.abs(a - b) / np.maximum(np.abs(b), 1e-6))
    if not difference <= tolerance:
        raise AssertionError(f"The losses differ by {difference:.1e}, which is over {tolerance}.")
    return f"{difference:.0e}"


def against_the_cpu(case, tolerance, **choices):
    problem, field, options = case()
    with on_card(light_seconds=0, **choices):
        found, again = (race(problem, field, **options) for _ in range(2))
    if "fallbacks" in found.data.attrs:
        raise AssertionError(found.data.attrs["fallbacks"])
    np.testing.assert_array_equal(found.data["loss"], again.data["loss"])
    difference = largest_difference(found, race(problem, field, **options, devices=CPU), tolerance)
    return f"{found.data.attrs['path']}; within {difference} of the CPU; the same bits twice"


def resumed(case, tolerance):
    problem, field, options = case()
    half = options["steps"] // 2
    options["record"] = [half]
    with on_card(light_seconds=0):
        trunk = race(problem, field, **options | {"steps": half})
        found, whole = (
            race(problem, field, **options, resume=trunk),
            race(problem, field, **options),
        )
    difference = largest_difference(found, whole, tolerance)
    return f"{found.data.attrs['path']}; within {difference} of an unbroken race"


def from_a_checkpoint():
    if not importlib.util.find_spec("h5netcdf"):
        return "skipped, since h5netcdf is missing"

    def interrupt(_):
        if any(Path(folder).glob("*.npz")):
            raise KeyboardInterrupt

    problem, field, options = network()
    options["steps"] = 3000 if HAS_CARD else 300
    with tempfile.TemporaryDirectory() as folder, on_card(call_seconds=1e-3, store_seconds=0):
        with contextlib.suppress(jaxrace.Interrupted):
            race(problem, field, **options, checkpoint=folder, progress=interrupt)
        if "unfinished" not in jaxrace.load(folder).data:
            raise AssertionError("The race ended before it could be interrupted.")
        found = race(problem, field, **options, checkpoint=folder)
        largest_difference(found, race(problem, field, **options), 0)
    return "the bits of an unbroken race"


def near_the_memory_limit():
    """Adam's states alone take twice the memory, and the race may use nine tenths of it."""
    limit = int(0.9 * machine.device_memory(CARD)) if HAS_CARD else 100 << 20
    size, rates = limit // 150, log_grid(1e-3, 0.1, 25)
    problem = Problem.from_function(lambda p: jnp.mean(p**2), lambda _: jnp.ones(size))
    field = sweep(optax.adam, learning_rate=rates, eps=1e-20)
    options = {"steps": 1, "memory": limit}
    with on_card():
        loops = jaxrace.plan(problem, field, **options).loops
        loss = race(problem, field, **options).data["loss"].values[:, 0, -1]
    np.testing.assert_allclose(loss, (1 - np.asarray(rates)) ** 2, rtol=1e-3)  # one sign step
    peak = (CARD.memory_stats() or {}).get("peak_bytes_in_use", 0)
    if peak > limit:
        raise AssertionError(f"It took {peak:,} bytes, and the limit was {limit:,}.")
    used = f"; a peak of {peak / 1e9:.1f} of {limit / 1e9:.1f} GB" if peak else ""
    return f"25 runs of {size:,} parameters in {loops} loops{used}"


def kernel_against_xla(make):
    times = []
    for has_kernel in (None, False):
        with on_card(has_kernel=has_kernel):
            workload = make()
            path = workload.race().data.attrs["path"]
            times.append((path, min(timing.seconds(workload.race) for _ in range(2))))
    (_, fast), (_, slow) = times
    return f"{'; '.join(f'{path} {x:.3g} s' for path, x in times)}; {slow / fast:.1f}×"


def sized(kind, rates, seeds, steps, records):
    if not HAS_CARD:
        rates, seeds, steps = min(rates, 3), min(seeds, 2), records
    return functools.partial(kind, rates=rates, seeds=seeds, steps=steps, records=records)


def row(name, kind, counts, records, how, target):
    # Unrolling speeds the baseline's functions up, and does nothing for its networks.
    unrolls = (1, 8) if HAS_CARD and kind is Landscape else (1,)
    make = sized(kind, *counts, records)
    title = " × ".join(f"{make.keywords[count]:,}" for count in ("rates", "seeds", "steps"))
    return f"{name}, {title}", timing.Row(make, how, target, unrolls)


ROWS = [
    row("Wide", Landscape, (32_768, 32, 10_000), 10, "warm", "5×"),
    row("Wide", Landscape, (30_000, 35, 10_000), 10, "warm", "5×"),
    row("Long", Landscape, (512, 8, 100_000), 100, "warm", "10×"),
    row("Long", Landscape, (50, 6, 100_000), 100, "warm", "10×"),
    row("Network, cold", Network, (16, 4, 2000), 10, "cold", "3×"),
    row("Network, cold", Network, (10, 10, 2000), 10, "cold", "3×"),
    row("Network", Network, (16, 4, 2000), 10, "warm", "2×"),
    row("Network", Network, (10, 10, 2000), 10, "warm", "2×"),
    row("Network", Network, (128, 4, 2000), 10, "warm", "1×"),
]
ROWS = dict(ROWS)
# A card multiplies a network's matrices in TF32 or bfloat16, which keep three digits or two.
CHECKS = {
    "Rosenbrock, fastest path": lambda: against_the_cpu(valley, 1e-3),
    "Rosenbrock, no kernel": lambda: against_the_cpu(valley, 1e-3, has_kernel=False),
    "Rosenbrock, no lanes": lambda: against_the_cpu(valley, 1e-3, path="vmap"),
    "Digits": lambda: against_the_cpu(network, 3e-2),
    "Least squares with L-BFGS": lambda: against_the_cpu(least_squares, 1e-3),
    "An own step": lambda: against_the_cpu(own_step, 1e-3),
    "Resume, Rosenbrock": lambda: resumed(valley, 1e-4),
    "Resume, digits": lambda: resumed(network, 1e-2),
    "Resume, after Ctrl-C": from_a_checkpoint,
    "Near the memory limit": near_the_memory_limit,
    "Kernel against XLA, wide": lambda: kernel_against_xla(
        sized(Landscape, 32_768, 32, 10_000, 10)
    ),
    "Kernel against XLA, long": lambda: kernel_against_xla(sized(Landscape, 512, 8, 100_000, 100)),
}


def print_check(name, check):
    print(f"| {name} | {check()} |", flush=True)


def print_timing(name, row):
    with on_card():
        timing.print_row(name, row, processes=1)


def main(wanted):
    print(f"jax {jax.__version__} on {CARD.device_kind}")
    failures = 0
    tables = (
        ("| Check | Outcome |\n|---|---|", CHECKS, print_check),
        (timing.HEADER, ROWS, print_timing),
    )
    for header, rows, print_one in tables:
        print(f"\n{header}")
        for name, each in rows.items():
            try:
                if not wanted or any(part.lower() in name.lower() for part in wanted):
                    print_one(name, each)
            except Exception as error:  # The rows that follow are still worth having.
                print(f"| {name} | FAILED with {type(error).__name__} |", flush=True)
                traceback.print_exc()
                failures += 1
    return failures


if __name__ == "__main__":
    timing.first_call(ROWS)
    sys.exit(main(sys.argv[1:]))
