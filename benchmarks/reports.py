"""The CPU seconds and megabytes that large reports take. Only `report` itself is timed."""

import tempfile
import time
from pathlib import Path

import numpy as np

import jaxrace
from jaxrace import log_grid, problems, sweep


def suite():
    entries = {
        f"Adam, b1={b1:.2f}": sweep(jaxrace.adam, learning_rate=log_grid(1e-3, 10, 9), b1=[b1])
        for b1 in np.linspace(0, 0.98, 15)
    }
    valleys = sweep(problems.rosenbrock, noise=log_grid(0.1, 10, 10))
    return jaxrace.compare(valleys, entries, steps=400, seeds=2, widen=False)


def race():
    adam = sweep(jaxrace.adam, learning_rate=log_grid(1e-4, 1, 125), b1=np.linspace(0, 0.99, 50))
    valley = problems.rosenbrock(noise=0.5)
    return jaxrace.race(valley, adam, steps=400, seeds=16, keep="path", record=100)


if __name__ == "__main__":
    print("| Report | CPU seconds | MB |\n|---|---|---|")
    cases = {"15 entries on 10 functions": suite, "100,000 runs, with an animation": race}
    for name, make in cases.items():
        outcome = make()
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            outcome.report(path := Path(folder, "report.html"))
            seconds = time.process_time() - began
            print(f"| {name} | {seconds:.1f} | {path.stat().st_size / 1e6:.1f} |", flush=True)
