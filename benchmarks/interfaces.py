"""The other things that users call, small and large, against the plain way where there is one.

python benchmarks/interfaces.py
"""

import functools
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import workloads
import xarray as xr

import jaxrace
from jaxrace import Problem, log_grid, problems, race, sweep


def best(function, repeat=3):
    function()
    return min(timeit.repeat(lambda: jax.block_until_ready(function()), number=1, repeat=repeat))


def row(name, ours, plain=None, plain_name=""):
    other = "" if plain is None else f"{plain:.3g} s, {plain_name}"
    print(f"| {name} | {ours:.3g} s | {other} |", flush=True)


def final_loss(f, optimizer, start, steps, noise=None):
    def step(carry, added):
        params, state = carry
        loss, grads = jax.value_and_grad(f)(params)
        updates, state = optimizer.update(grads if added is None else grads + added, state, params)
        return (optax.apply_updates(params, updates), state), loss

    (end, _), losses = jax.lax.scan(step, (start, optimizer.init(start)), noise, steps)
    return f(end), losses


def many_starts():
    problem = problems.himmelblau()
    plain = jax.jit(jax.vmap(lambda p: final_loss(problem.loss, optax.adam(0.05), p, 1000)[0]))
    for count in (100, 40_000):
        points = np.random.default_rng(0).uniform(-5, 5, (count, 2)).astype(np.float32)
        starts = sweep(problems.himmelblau, start=jaxrace.axis(points))
        ours = best(lambda s=starts: race(s, optax.adam(0.05), steps=1000, record=1, keep="none"))
        theirs = best(lambda points=points: plain(points))
        row(f"`race`, {count:,} starts, 1,000 steps", ours, theirs, "a jitted vmap")


def throughput():
    for factory in (jaxrace.momentum, jaxrace.adam):
        entry = sweep(factory, learning_rate=log_grid(1e-5, 1e-3, 2048))
        problem = problems.rosenbrock(noise=0.5)
        took = best(lambda p=problem, e=entry: race(p, e, steps=10_000, seeds=128, record=10))
        row(f"`race`, {factory.__name__} alone, 2.6 billion run-steps", took)


def own_step():
    """The same mathematics as a step of one's own, and as a function."""
    f, start = workloads.rosenbrock, np.float32([-1.5, 2])

    def step(optimizer, state, key):
        updates, inner = optimizer.update(jax.grad(f)(state[0]), state[1], state[0])
        return optax.apply_updates(state[0], updates), inner

    own = Problem.from_step(lambda o, key: (start, o.init(start)), step, lambda s, key: f(s[0]))
    for rates, steps in ((7, 400), (50_000, 10_000)):
        entry = sweep(optax.adam, learning_rate=log_grid(1e-4, 1e-2, rates))
        ours, usual = (
            best(functools.partial(race, problem, entry, steps=steps, record=10, keep="none"))
            for problem in (own, Problem.from_function(f, start))
        )
        row(f"`from_step`, {rates:,} rates, {steps:,} steps", ours, usual, "`from_function`")


def cool_downs():
    def cooled(rate, decay):
        return optax.adam(optax.linear_schedule(rate, 0, decay, transition_begin=900))

    rates, call = log_grid(1e-3, 1e-1, 7), {"seeds": 3, "record": 1}
    steady = {"Adam": sweep(lambda rate: optax.adam(optax.constant_schedule(rate)), rate=rates)}
    branches = {"Adam": sweep(cooled, rate=rates, decay=[25, 50, 100])}
    network = problems.digits_mlp()

    def from_a_trunk():
        trunk = race(network, steady, steps=900, keep="state", **call)
        return race(network, branches, steps=1000, resume=trunk, **call)

    whole = best(lambda: race(network, branches, steps=1000, **call))
    row("`resume`, three cool-downs on `digits_mlp`", best(from_a_trunk), whole, "three whole runs")


def linear_algebra():
    x = np.linspace(0, 10, 60, dtype=np.float32)

    def evidence(p):  # of a Gaussian process
        kernel = jnp.exp(p[0] - (x[:, None] - x) ** 2 / jnp.exp(2 * p[1]) / 2)
        root = jnp.linalg.cholesky(kernel + (0.01 + jnp.exp(p[2])) * np.eye(60))
        fit = np.sin(x) @ jax.scipy.linalg.cho_solve((root, True), np.sin(x))
        return fit / 2 + jnp.log(jnp.diag(root)).sum()

    start, rates = np.zeros(3, np.float32), log_grid(0.01, 0.3, 27)
    plain = jax.jit(jax.vmap(lambda rate: final_loss(evidence, optax.adam(rate), start, 200)[0]))
    problem, entry = Problem.from_function(evidence, start), sweep(optax.adam, learning_rate=rates)
    ours = best(lambda: race(problem, entry, steps=200, record=1))
    row("`race`, 27 rates, a 60 × 60 Cholesky", ours, best(lambda: plain(rates)), "a jitted vmap")


def many_entries():
    def entries(count):
        return {f"Adam {i}": optax.adam(rate) for i, rate in enumerate(log_grid(1e-4, 1, count))}

    def one_by_one(count):
        start = np.float32([-1.5, 2])
        return [
            final_loss(workloads.rosenbrock, each, start, 400) for each in entries(count).values()
        ]

    for count in (5, 100):
        ours = best(lambda n=count: race(problems.rosenbrock(), entries(n), steps=400))
        row(
            f"`race`, {count} separate entries",
            ours,
            best(lambda n=count: one_by_one(n), 1),
            "a scan each",
        )


def single_run():
    problem, start = problems.rosenbrock(noise=0.5), np.float32([-1.5, 2])
    for steps in (400, 1_000_000):

        def ours(key, steps=steps):
            return jaxrace.run(problem, optax.adam(1e-3), key, steps=steps).loss

        def plain(key, steps=steps):
            noise = 0.5 * jax.random.normal(key, (steps, 2))
            return final_loss(workloads.rosenbrock, optax.adam(1e-3), start, steps, noise)

        ours, plain = (best(lambda f=jax.jit(f): f(jax.random.key(0))) for f in (ours, plain))  # noqa: B008
        row(f"`jit(run)`, {steps:,} steps", ours, plain, "a jitted scan")


def recording():
    problem, entry = (
        problems.digits_mlp(),
        sweep(optax.adam, learning_rate=log_grid(1e-4, 1e-2, 16)),
    )
    few, many = (
        best(lambda n=n: race(problem, entry, steps=300, seeds=4, record=n)) for n in (1, 100)
    )
    row("Recording 100 points on `digits_mlp`", many - few, few, "its 300 steps of training")


def a_million_runs(folder):
    def million():
        return sweep(
            optax.sgd, learning_rate=log_grid(1e-6, 1e-3, 1000), momentum=jaxrace.grid(0, 0.9, 1000)
        )

    row("`sweep`, a million-point grid", best(million))
    sampled = sweep(
        optax.sgd, learning_rate=jaxrace.log_uniform(1e-6, 1), momentum=jaxrace.uniform(0, 1)
    )
    row("`sample(1_000_000)`", best(lambda: sampled.sample(10**6)))
    result = race(problems.rosenbrock(), million(), steps=100, record=10)
    data, path = result.data, folder / "race.nc"
    plain = best(lambda: data["loss"].isel(step=-1).median("seed").argmin("config"))
    row(
        "`leaderboard`, a million runs",
        best(result.leaderboard),
        plain,
        "xarray's median and argmin",
    )
    plain = best(lambda: data.set_index(config=["learning_rate", "momentum"]).unstack("config"), 1)
    row("`grid`, a million runs", best(result.grid), plain, "xarray's unstack")
    plain = best(lambda: data.to_netcdf(folder / "plain.nc", engine="h5netcdf"), 1)
    row("`save`, a million runs", best(lambda: result.save(path)), plain, "`to_netcdf`")
    plain = best(lambda: xr.load_dataset(folder / "plain.nc", engine="h5netcdf"), 1)
    row("`load`, a million runs", best(lambda: jaxrace.load(path)), plain, "`load_dataset`")


def start_up():
    def command(*arguments, repeat=7):
        return best(lambda: subprocess.check_output([sys.executable, *arguments]), repeat)

    row(
        "`import jaxrace`",
        command("-c", "import jaxrace"),
        command("-c", "import optax"),
        "`import optax`",
    )
    row("`jaxrace --help`", command("-m", "jaxrace", "--help", repeat=3))
    row("`jaxrace`", command("-m", "jaxrace", repeat=1))


def main():
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Call | Time | Beside |\n|---|---|---|")
    throughput()
    many_starts()
    own_step()
    cool_downs()
    linear_algebra()
    many_entries()
    single_run()
    recording()
    with tempfile.TemporaryDirectory() as folder:
        a_million_runs(Path(folder))
    start_up()


if __name__ == "__main__":
    main()
