"""How jaxrace 0.1.0 (commit 9c6cd9d) wrote the files in this folder. Never write them again.

`read_by_0.1.0.json` holds what that release read back from each.
"""

import contextlib
import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import jaxrace
from jaxrace import Problem, problems, sweep

assert jaxrace.__version__ == "0.1.0"
HERE = Path(__file__).parent

x = np.random.default_rng(0).normal(size=(200, 3))
fit = Problem.from_data(
    lambda w, batch: jnp.mean((batch[0] @ w - batch[1]) ** 2),
    np.zeros(3),
    (x, x @ [1.0, -2.0, 0.5]),
    batch_size=8,
    split=(0.6, 0.2, 0.2),
    metrics={"mae": lambda w, batch: jnp.mean(jnp.abs(batch[0] @ w - batch[1]))},
    name="fit",
)
bowl, booth = problems.bowl(noise=0.5), problems.booth(noise=0.5)
entries = {
    "SGD": sweep(optax.sgd, learning_rate=[0.003, 0.03, 30.0], momentum=[None, 0.5]),
    "Adam": sweep(optax.adam, learning_rate=[0.03, 0.1, 0.3]),
}
study = {"steps": 20, "seeds": 4, "widen": False}

rivals = {**entries, "L-BFGS": optax.lbfgs()}
jaxrace.race(bowl, rivals, steps=20, seeds=3, target=1.0).save(HERE / "paths.nc")
jaxrace.tune(fit, entries, **study).save(HERE / "tuning.nc")
jaxrace.compare(fit, entries, report_seeds=8, **study).save(HERE / "comparison.nc")
suite = jaxrace.compare({"bowl": bowl, "booth": booth}, entries, report_seeds=6, **study)
suite.save(HERE / "suite.nc")
# A result larger than `memory` stays in its folder.
jaxrace.race(bowl, entries, steps=60, seeds=4, checkpoint=HERE / "finished", memory=20_000)


def stop_when_stored(share):
    if list((HERE / "unfinished").glob("*running*")):
        raise KeyboardInterrupt


shutil.rmtree(HERE / "unfinished", ignore_errors=True)
with contextlib.suppress(KeyboardInterrupt):
    long = {"steps": 10**9, "record": 2, "progress": stop_when_stored}
    jaxrace.race(bowl, optax.sgd(0.01), checkpoint=HERE / "unfinished", **long)

read = {}
for name in ("paths.nc", "tuning.nc", "comparison.nc", "suite.nc", "finished"):
    loaded = jaxrace.load(HERE / name)
    board = loaded.leaderboard()
    single = loaded["booth"] if name == "suite.nc" else loaded
    read[name] = {
        "order": [str(label) for label in board.index],
        "scores": board.iloc[:, 0].tolist(),
        "best": {entry: single.best(entry) for entry in entries},
    }
    if hasattr(single, "verdict"):
        verdict = single.verdict("SGD", "Adam")
        read[name]["verdict"] = [verdict.winner, verdict.difference, verdict.low, verdict.high]
(HERE / "read_by_0.1.0.json").write_text(json.dumps(read, indent=1) + "\n")
