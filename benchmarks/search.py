"""Adaptive search against Optuna's multivariate TPE, which gets twice the runs. Prints Markdown.

python benchmarks/search.py [part of a row's name ...]   # the winners' losses
python benchmarks/search.py --wall                       # wall time on a network

A figure is the median, over 7 searches, of the winner's median loss on 64 fresh seeds. TPE
runs once with a new seed for each trial and once with one seed for all, and keeps the better.
"""

import functools
import sys
import time

import jax
import models
import numpy as np
import optax
import optuna

import jaxrace
from jaxrace import log_uniform, problems, schedules, sweep

STEPS, SEARCHES, TPE_RUNS = 300, 7, 272
FRESH = range(1000, 1064)


def adam(learning_rate, fast, slow, warmup, eps):
    rate = schedules.warmup_cosine(learning_rate, warmup * STEPS, STEPS)
    return jaxrace.adam(rate, 1 - fast, 1 - slow, eps)


def heavy_ball(learning_rate, friction, max_norm, end):
    rate = schedules.cosine(learning_rate, STEPS, end=end * learning_rate)
    return optax.chain(optax.clip_by_global_norm(max_norm), optax.sgd(rate, 1 - friction))


def adamw(learning_rate, fast, slow, weight_decay):
    rate = schedules.wsd(learning_rate, STEPS / 10, STEPS, STEPS / 3)
    return optax.adamw(rate, 1 - fast, 1 - slow, weight_decay=weight_decay)


MOMENTS = {"learning_rate": (1e-4, 10), "fast": (1e-3, 0.9), "slow": (1e-4, 0.5)}
RANGES = {
    adam: {**MOMENTS, "warmup": (0.003, 0.6), "eps": (1e-8, 10)},
    adamw: {**MOMENTS, "weight_decay": (1e-5, 1)},
    heavy_ball: {
        **{"learning_rate": (1e-5, 10), "friction": (1e-3, 1)},
        **{"max_norm": (0.01, 1000), "end": (1e-4, 1)},
    },
}
VALLEY = functools.partial(problems.rosenbrock, start=[-1.2, 1] * 5, noise=0.5)
# The search's constants were chosen on the first six.
SPACES = {
    "Rosenbrock 10-D, Adam": (VALLEY, adam),
    "Rosenbrock 2-D, Adam": (lambda: problems.rosenbrock(noise=0.5), adam),
    "Beale, Adam": (lambda: problems.beale(noise=0.5), adam),
    "Noisy quadratic, Adam": (problems.noisy_quadratic, adam),
    "Rosenbrock 10-D, heavy ball": (VALLEY, heavy_ball),
    "Network 2-16-16-3, AdamW": (lambda: models.classifier((2, 16, 16, 3), 32), adamw),
    "Unseen: Booth, heavy ball": (lambda: problems.booth(noise=1.0), heavy_ball),
    "Unseen: logistic regression, AdamW": (problems.logistic_regression, adamw),
    "Unseen: autoencoder, Adam": (models.autoencoder, adam),
}


def ranked(scores):
    return scores.get("val_loss", scores["loss"])


@functools.cache
def final_loss(problem, factory):
    """A jitted run that is scored once, as an expert would give to Optuna."""

    @jax.jit
    def loss(arguments, seed):
        end = jaxrace.run(problem, factory(**arguments), jax.random.key(seed), steps=STEPS)
        return ranked(problem.evaluate(end.params))

    return loss


def by_tpe(problem, factory, repeat, is_paired=False):
    def objective(trial):
        given = {k: trial.suggest_float(k, *ends, log=True) for k, ends in RANGES[factory].items()}
        loss = final_loss(problem, factory)(
            given, 2000 + TPE_RUNS * repeat + trial.number * (not is_paired)
        )
        return np.nan_to_num(float(loss), nan=np.inf)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=repeat, multivariate=True))
    study.optimize(objective, TPE_RUNS)
    return study.best_params, TPE_RUNS


def by_tune(problem, factory, repeat, **options):
    entry = sweep(factory, **{name: log_uniform(*ends) for name, ends in RANGES[factory].items()})
    options = {"seeds": range(16 * repeat, 16 * repeat + 16), **options}
    found = jaxrace.tune(problem, entry, steps=STEPS, sample_seed=repeat, widen=False, **options)
    return found.best(), found.steps_run / STEPS


def outcome(method, problem, factory):
    """The typical winner's loss, and the mean number of runs."""
    winners, runs = zip(*(method(problem, factory, i) for i in range(SEARCHES)), strict=True)
    entries = {str(i): sweep(factory, **winner) for i, winner in enumerate(winners)}
    data = jaxrace.race(problem, entries, steps=STEPS, seeds=FRESH, record=1, keep="none").data
    return float(ranked(data).isel(step=-1).median("seed").median()), np.mean(runs)


def quality(wanted):
    print(f"| Space | TPE, {TPE_RUNS} runs | Adaptive | Its runs | Over TPE | Sobol, over TPE |")
    print("|---|---|---|---|---|---|")
    sobol, ratios = functools.partial(by_tune, search="sobol"), []
    for name, (make, factory) in SPACES.items():
        if not wanted or any(part.lower() in name.lower() for part in wanted):
            problem = make()
            paired = functools.partial(by_tpe, is_paired=True)
            tpe = min(outcome(method, problem, factory)[0] for method in (by_tpe, paired))
            (ours, runs), (plain, _) = (outcome(x, problem, factory) for x in (by_tune, sobol))
            ratios.append((ours / tpe, plain / tpe))
            cells = f"{tpe:.3g} | {ours:.3g} | {runs:.0f} | {ours / tpe:.2f} | {plain / tpe:.2f}"
            print(f"| {name} | {cells} |", flush=True)
    print("| Geometric mean | | | | {:.2f} | {:.2f} |".format(*np.exp(np.log(ratios).mean(axis=0))))


def wall():
    problem = problems.digits_mlp()
    for call in ("First", "Second"):
        times = []
        for method in (by_tpe, by_tune):
            began = time.perf_counter()
            method(problem, adamw, 0)
            times.append(time.perf_counter() - began)
        print(
            f"{call} call: TPE {times[0]:.1f} s, tune {times[1]:.1f} s, {times[1] / times[0]:.2f}"
        )


optuna.logging.set_verbosity(optuna.logging.ERROR)
if __name__ == "__main__":
    wall() if sys.argv[1:] == ["--wall"] else quality(sys.argv[1:])
