"""Timing a whole `race` call against the expert's loop, as rows of a Markdown table.

"Warm" is the fastest of the later calls. "Cold" is the first call in a new process, with imports
and JAX's start-up left out.
"""

import importlib
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

HEADER = "| Workload | Baseline | Race | Ratio | Target |\n|---|---|---|---|---|"


class Row(NamedTuple):
    make: object  # gives the workload
    how: str  # "warm", "cold" or "again"
    target: str
    unrolls: tuple = (1,)  # The baseline takes whichever is fastest.


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def print_row(name, row, processes=3):
    """A cold row is the median of so many new processes, each of which calls `first_call`."""
    theirs, ours = (
        _cold(name, row, processes)
        if row.how == "cold"
        else {"warm": _warm, "again": _again}[row.how](row)
    )
    ratio = f"{theirs / ours:.1f}×"
    print(f"| {name} | {theirs:.3g} s | {ours:.3g} s | {ratio} | {row.target} |", flush=True)


def first_call(rows):
    """If this process was started to time a cold row, do that and exit."""
    if sys.argv[1:2] != ["--first-call"]:
        return
    name, side, unroll = sys.argv[2:]
    for module in ("_race", "_result.result", "_result.outputs", "_result.comparable"):
        importlib.import_module(f"jaxrace.{module}")  # A race loads these as it goes.
    jax.numpy.zeros(3).block_until_ready()
    print(seconds(getattr(rows[name].make(unroll=int(unroll)), side)))
    sys.exit()


def _warm(row):
    ours, theirs = row.make(), [row.make(unroll=unroll) for unroll in row.unrolls]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda workload: workload.baseline(), theirs))
    theirs[0].check(ours.race())
    turns = [(min(seconds(each.baseline) for each in theirs), seconds(ours.race)) for _ in range(3)]
    return map(min, zip(*turns, strict=True))


def _again(row):
    """Each turn has new function objects and new rates, as a cell that is run again does."""
    row.make().check(row.make().race())
    cells = [row.make(rate_range=(rate, rate)) for rate in (2e-4, 3e-4, 4e-4)]
    return min(seconds(cell.baseline) for cell in cells), min(seconds(cell.race) for cell in cells)


def _cold(name, row, processes):
    # This process already holds most of a card's memory.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def in_new_process(side, unroll):
        command = [sys.executable, sys.argv[0], "--first-call", name, side, str(unroll)]
        times = (subprocess.check_output(command, env=environment) for _ in range(processes))
        return statistics.median(map(float, times))

    return min(in_new_process("baseline", x) for x in row.unrolls), in_new_process("race", 1)
