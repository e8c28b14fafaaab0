"""What watching, stopping, budgets and large data cost. Prints Markdown.

python benchmarks/features.py [part of a row's name ...]
"""

import functools
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing
from workloads import Keyed, Landscape, Moving, Network, optimizers

from jaxrace import Problem, log_grid, problems, race, sweep

ROWS_ON_DISK, FEATURES = 640_000, 784  # 2 GB


def fastest(*functions):
    """Later calls, in turns, since the machine's speed drifts."""
    turns = [list(map(timing.seconds, functions)) for _ in range(6)]
    return np.min(turns[1:], axis=0)


def against(ours, other, what):
    ours, other = fastest(ours, other)
    return f"{ours:.3g} s, and {other:.3g} s {what}: {ours / other:.2f}"


def three_scalars(s):
    norm = optax.tree.norm
    return {"gradient": norm(s.grads), "update": norm(s.updates), "size": norm(s.params)}


def watching(workload):
    return against(lambda: workload.race(watch=three_scalars), workload.race, "unwatched")


def by_hand(workload):
    workload.check(result := workload.race())
    ours, theirs = fastest(workload.race, workload.baseline)
    return (
        f"{result.data.attrs['path']}, {ours:.3g} s; by hand {theirs:.3g} s: {theirs / ours:.1f}×"
    )


def stopping(problem, entry, target, **options):
    start = functools.partial(race, problem, entry, target=target, keep="none", **options)
    last = start(stop=True).data["steps_to_target"].max().item() / options["steps"]
    times = against(lambda: start(stop=True), start, "without stopping")
    return f"All arrive by {last:.0%}. {times}"


def budgets():
    rates = log_grid(1e-4, 1e-2, 10)
    field = {name: sweep(x, learning_rate=rates) for name, x in optimizers(optax).items()}
    steps, model = dict(zip(field, (100, 200, 300, 400, 2000), strict=True)), problems.digits_mlp()
    start = functools.partial(race, model, seeds=3, record=1)

    def apart():
        return [start({name: field[name]}, steps=steps[name]) for name in field]

    return against(lambda: start(field, steps=steps), apart, "as five races")


def in_new_process(*arguments):
    """The seconds of a later call, and the process's peak memory in MB."""
    command = [sys.executable, __file__, "--measure", *map(str, arguments)]
    return map(float, subprocess.check_output(command).split())


def measure(kind, argument, mode=None):
    if kind == "text":
        text = np.random.default_rng(0).integers(64, size=int(argument), dtype=np.uint8).tobytes()
        problem = problems.language_model(text, context=64, held_out=2048)
    else:
        data = {"x": np.load(argument, mode), "y": np.arange(ROWS_ON_DISK) % 10}
        problem = Problem.from_data(loss, init, data, batch_size=64, split=(0.99, 0.01))
    entry = sweep(optax.adam, learning_rate=log_grid(1e-4, 1e-2, 5))
    start = functools.partial(race, problem, entry, steps=50 if kind == "text" else 1000, seeds=2)
    seconds = min(timing.seconds(start) for _ in range(3))
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)


def init(key):
    return jax.random.normal(key, (FEATURES, 128)) / 28, jnp.zeros((128, 10))


def loss(w, batch):
    logits = jax.nn.relu(batch["x"] @ w[0]) @ w[1]
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["y"], 10)).mean()


def windows():
    (_, large), (_, small) = (in_new_process("text", size) for size in (2_000_000, 30_000))
    return f"{large:.0f} MB, and {small:.0f} MB for 30 kB"


def memmap():
    with tempfile.TemporaryDirectory() as folder:
        path, chunk = Path(folder, "x.npy"), np.random.default_rng(0).random((1000, FEATURES), "f4")
        header = {"descr": "<f4", "fortran_order": False, "shape": (ROWS_ON_DISK, FEATURES)}
        with path.open("wb") as file:  # A child's peak memory starts from its parent's.
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(ROWS_ON_DISK // len(chunk)):
                chunk.tofile(file)
        (seconds, peak), (held, _) = in_new_process("rows", path, "r"), in_new_process("rows", path)
    return f"{peak:.0f} MB; {seconds:.3g} s, and {held:.3g} s from memory: {seconds / held:.2f}"


ROWS = {
    "Windows of 2 MB of tokens": windows,
    "A memmap of 2 GB, network 784-128-10, 5 × 2 × 1,000": memmap,
    "Watching Rosenbrock, 300 × 30 × 50,000": lambda: watching(
        Landscape(rates=300, seeds=30, steps=50_000, records=100)
    ),
    "Watching `digits_mlp`, 5 × 3 × 2,000": lambda: watching(
        Network(rates=5, seeds=3, steps=2000, records=100)
    ),
    "A function with a key, 1,500 × 10 × 10,000": lambda: by_hand(
        Keyed(rates=1500, seeds=10, steps=10_000, records=10)
    ),
    "A function of the step, 1,500 × 10 × 10,000": lambda: by_hand(
        Moving(rates=1500, seeds=10, steps=10_000, records=10)
    ),
    "Stopping on Rosenbrock, Adam, 3,000 × 10 × 100,000": lambda: stopping(
        problems.rosenbrock(noise=0.5),
        sweep(optax.adam, learning_rate=log_grid(0.004, 0.01, 3000)),
        1e-2,
        steps=100_000,
        seeds=10,
    ),
    "Stopping on `digits_mlp`, Adam, 10 × 3 × 2,000": lambda: stopping(
        problems.digits_mlp(),
        sweep(optax.adam, learning_rate=log_grid(3e-3, 1e-2, 10)),
        0.3,
        steps=2000,
        seeds=3,
    ),
    "Budgets of 100, 200, 300, 400 and 2,000 on `digits_mlp`, 10 × 3": budgets,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        sys.exit(measure(*sys.argv[2:]))
    print(f"jax {jax.__version__}\n\n| Race | Figure |\n|---|---|")
    for name, row in ROWS.items():
        if not sys.argv[1:] or any(part.lower() in name.lower() for part in sys.argv[1:]):
            print(f"| {name} | {row()} |", flush=True)
