"""A race that tests start in processes of their own, to kill, interrupt or spread it."""

import jax
import optax

import jaxrace
from jaxrace._runtime.plan import Steering, steering


def sweep_race(steps=300, seeds=7, rates=37, call=jaxrace.race, **options):
    entries = {
        "Adam": jaxrace.sweep(optax.adam, learning_rate=jaxrace.log_grid(1e-3, 1, rates)),
        "SGD": jaxrace.sweep(jaxrace.sgd, learning_rate=jaxrace.log_grid(1e-4, 1, rates)),
    }
    problem = jaxrace.problems.rosenbrock(noise=0.5)
    settings = {"record": 10, "keep": "final", "target": 1.0, **options}
    return call(problem, entries, steps=steps, seeds=seeds, **settings)


def store_often():
    steering.set(Steering(store_seconds=0))


def join_hosts(rank, port):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
