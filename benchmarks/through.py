"""The models of race.py through every interface, against the expert's loop. Prints Markdown.

    python benchmarks/through.py [part of a row's name ...]

Each figure is the loop's time over ours, in a later call. The loop runs the whole grid.
`tune` gets that grid and those seeds, and `compare` also races the winners on as many fresh ones.
`from_step` is the same training as a user would write it, drawing each batch from the step's key.
"""

import functools
import sys

import jax
import optax
import timing
from race import ROWS

import jaxrace


def as_own_step(workload):
    model, data = workload.model, workload.data

    def init(optimizer, key):
        params = model.initial(key)[0]
        return params, optimizer.init(params)

    def step(optimizer, state, key):
        rows = jax.random.randint(key, (model.batch_size,), 0, workload.examples)
        updates, own = optimizer.update(workload.gradient(state[0], rows, data)[1], *state[::-1])
        return optax.apply_updates(state[0], updates), own

    def score(state, key):
        return {f"score {i}": x for i, x in enumerate(workload.score(state[0], data))}

    better = {"score 0": "lower"}
    return jaxrace.Problem.from_step(init, step, score, better=better, params=lambda x: x[0])


def calls(workload):
    entries, common = workload.entries(), {"steps": workload.steps, "seeds": workload.seeds}
    racing = {**common, "record": workload.records, "keep": "none", "progress": False}
    tuning = {**common, "trials": workload.rates, "widen": False, "progress": False}
    return [
        workload.baseline,
        workload.race,
        functools.partial(jaxrace.race, as_own_step(workload), entries, **racing),
        functools.partial(jaxrace.tune, workload.model, entries, **tuning),
        functools.partial(
            jaxrace.compare, workload.model, entries, report_seeds=workload.seeds, **tuning
        ),
    ]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    print(f"jax {jax.__version__}\n\n| Model | `race` | `from_step` | `tune` | `compare` |")
    print("|---|---|---|---|---|")
    for name, row in ROWS.items():
        is_wanted = not sys.argv[1:] or any(part.lower() in name.lower() for part in sys.argv[1:])
        if name.startswith("Model: ") and is_wanted:
            loop, *ours = (min(timing.seconds(x) for _ in range(3)) for x in calls(row.make()))
            print(f"| {name[7:]} |", *(f"{loop / each:.1f}× |" for each in ours), flush=True)
