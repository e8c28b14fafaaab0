"""A stand-in for `race` whose entries say how they end, so that the truth is known.

An entry's factory returns `seed -> final loss`, or `seed -> {metric: final value}`. The dict may
also give a run's `overflowed`, `steps_to_target` and `gradient_evaluations`. A metric whose name
ends in "reward" is better when higher.
"""

import zlib

import numpy as np
from results.made_up import build_dataset

import jaxrace
from jaxrace._result.result import Result

START = 100.0
PROBLEM = jaxrace.Problem.from_function(lambda x: x**2, start=10.0, name="scripted")
REWARDED = jaxrace.Problem.from_data(
    lambda x, batch: x**2,
    10.0,
    np.zeros(4, np.float32),
    split=(0.5, 0.5),
    metrics={"reward": (lambda x, batch: x, "higher")},
)


def noise(*labels):
    """A standard normal draw that depends on its labels alone."""
    return np.random.default_rng(zlib.crc32(repr(labels).encode())).normal()


def valley(best=0.01, floor=1.0, own_noise=0.0):
    """A factory whose loss is least at the rate `best`, and rises by 1 over a decade."""

    def factory(learning_rate, **ignored):
        loss = floor + np.log10(learning_rate / best) ** 2
        return lambda seed: loss + 0.01 * noise(seed) + own_noise * noise(seed, learning_rate)

    return factory


def constant(final):
    """An entry with nothing to tune."""
    return jaxrace.sweep(lambda: final)


class Race:
    def __init__(self):
        self.runs = []  # (entry, arguments, seed, steps)
        self.options = []
        self.start = START
        self.attrs = {}

    def __call__(self, problem, entries, *, steps, seeds, progress, **options):
        self.options.append(options)
        finals, steps = [], steps.shortened(next(iter(steps.by_entry.values())))
        for name, sweep in entries.items():
            for arguments in map(sweep.arguments, range(sweep.size)):
                ends = map(entries[name].factory(**arguments), seeds)
                finals.append([end if isinstance(end, dict) else {"loss": end} for end in ends])
                self.runs += [(name, arguments, seed, steps) for seed in seeds]
        ends = {
            name: np.array([[[end[name] for end in row] for row in finals]])
            for name in finals[0][0]
        }
        overflowed = ends.pop("overflowed", np.False_)
        counts = {n: ends.pop(n, None) for n in ("steps_to_target", "gradient_evaluations")}
        attrs = {"problem": "scripted", "steps": steps, "deterministic": 0, "dtype": "float32"}
        has_diverged = np.isposinf(ends["loss"] if "loss" in ends else -ends["reward"])
        progress(1.0)
        data = build_dataset(
            metrics={n: np.stack(np.broadcast_arrays(self.start, x), -1) for n, x in ends.items()},
            better={name: "higher" if name.endswith("reward") else "lower" for name in ends},
            diverged_at=np.where(has_diverged, 1, -1),
            entries=entries,
            seeds=np.array(seeds),
            steps=np.array([0, steps]),
            attrs=attrs | self.attrs,
            **counts,
            **dict.fromkeys(["params", "final_params", "leaves", "problems"]),
        )
        if overflowed.any():
            data["overflowed"] = ("config", "seed"), overflowed[0]
        return Result(data, entries=entries)

    def tried(self, entry, name="learning_rate"):
        return sorted({arguments[name] for owner, arguments, *_ in self.runs if owner == entry})
