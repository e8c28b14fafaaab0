"""How often verdicts and intervals are right, by seeded simulation.

python benchmarks/calibration.py           # made-up scores, whose truth is known
python benchmarks/calibration.py --races   # whole calls of `compare` on copies of one optimizer
python benchmarks/calibration.py --twins   # the same, where copies differ in their luck in tuning
"""

import argparse
import itertools

import numpy as np
import optax

import jaxrace
from jaxrace import log_uniform, problems, stats, sweep

SEEDS = (5, 6, 8, 12, 16, 32, 64)
REPEATS, SUITE_REPEATS, RACE_REPEATS = 4000, 400, 500
TWIN_REPEATS = 100
HUGE = 400_000


def diverging(share):
    return lambda rng, size: np.where(rng.random(size) < share, np.inf, rng.normal(size=size))


NOISES = {
    "Normal": lambda rng, size: rng.normal(size=size),
    "Cauchy": lambda rng, size: rng.standard_cauchy(size),
    "Log-normal, sigma 2": lambda rng, size: rng.lognormal(0, 2, size),
    "Two basins": lambda rng, size: rng.normal(size=size) + 20 * (rng.random(size) < 0.4),
    "Five tied values": lambda rng, size: rng.integers(5, size=size).astype(float),
    "10% diverge": diverging(0.1),
    "25% diverge": diverging(0.25),
    "40% diverge": diverging(0.4),
}


def table(title, rows, share, columns=SEEDS):
    print(f"\n| {title} | {' | '.join(map(str, columns))} |\n|{'---|' * (len(columns) + 1)}")
    rng = np.random.default_rng(0)
    for name, row in rows.items():
        cells = (f"{100 * share(rng, row, column):.1f}" for column in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def covers(estimates, truth):
    return np.mean([each.low <= truth <= each.high for each in estimates])


def false_winners(rng, noise, seeds):
    return 1 - covers(map(stats.paired_difference, *noise(rng, (2, REPEATS, seeds))), 0)


def any_false_winner(rng, noise, seeds):
    def names_one(five):
        pairs = itertools.combinations(five, 2)
        return covers((stats.paired_difference(a, b, 1 - 0.05 / 10) for a, b in pairs), 0) < 1

    return np.mean([names_one(five) for five in noise(rng, (REPEATS // 4, 5, seeds))])


def median_coverage(rng, noise, seeds):
    truth = stats.quantile(noise(rng, HUGE), 0.5)
    return covers(map(stats.median_interval, noise(rng, (REPEATS, seeds))), truth)


def difference_coverage(rng, noise, seeds):
    """Against a normal rival, so that the differences are as lopsided as the noise."""
    truth = stats.quantile((noise(rng, (2, HUGE)) - rng.normal(size=(2, HUGE))).mean(axis=0), 0.5)
    size = (REPEATS, seeds)
    return covers(map(stats.paired_difference, noise(rng, size), rng.normal(size=size)), truth)


def power(rng, case, seeds):
    noise, shift, pairs = case
    a, b = noise(rng, (2, REPEATS // 2, seeds))
    confidence = 1 - 0.05 / pairs
    found = (stats.paired_difference(*pair, confidence) for pair in zip(a, b + shift, strict=True))
    return np.mean([each.high < 0 for each in found])


def suite_coverage(rng, statistic, seeds):
    """Six problems and three entries; costs are log-normal, and a twentieth of the runs fail."""
    typical = np.random.default_rng(1).lognormal(0, 0.5, (6, 3, 1))

    def runs(count):
        size = (6, 3, count)
        return np.where(rng.random(size) < 0.05, np.inf, typical * rng.lognormal(0, 0.3, size))

    truth = np.mean([statistic(runs(400))[0] for _ in range(4)])
    return covers((stats.Estimate(*statistic(runs(seeds))) for _ in range(SUITE_REPEATS)), truth)


def simulate():
    table("False winners, 2 entries", NOISES, false_winners)
    some = {name: NOISES[name] for name in ("Normal", "Cauchy", "10% diverge")}
    table("Any false winner, 5 entries", some, any_false_winner, (9, 16, 32))
    table("Coverage of the median", NOISES, median_coverage)
    table("Coverage of the difference", NOISES, difference_coverage)
    cases = {
        f"{name}, {shift} apart, {entries} entries": (some[name], shift, pairs)
        for name, shift in [("Normal", 0.5), ("Normal", 1), ("Normal", 2), *((n, 2) for n in some)]
        for entries, pairs in ((2, 1), (5, 10))
    }
    table("Power", cases, power)
    suite = {
        "`profile_score`": lambda runs: stats.profile_score(runs).loc[0],
        "`suite_iqm`": lambda runs: stats.suite_iqm(runs).loc[0],
        "`probability_of_improvement`": lambda runs: stats.probability_of_improvement(runs, 0, 1),
    }
    listed = {name: lambda runs, f=f: list(f(runs)) for name, f in suite.items()}
    table("Coverage over a suite", listed, suite_coverage, (5, 8, 16))


def race_copies():
    """Two copies of noisy SGD, each with its own noise."""

    def share(rng, case, seeds):
        rates, variance, repeats = case

        def entry(key, variance):
            return sweep(
                lambda learning_rate: optax.chain(
                    optax.add_noise(variance, 0.0, key=key), jaxrace.sgd(learning_rate)
                ),
                learning_rate=rates,
            )

        entries, named = {"a": entry(0, 1.0), "b": entry(1, variance)}, []
        for _ in range(repeats):
            labels = rng.choice(10**9, 16 + seeds, replace=False)
            study = jaxrace.compare(
                problems.bowl(),
                entries,
                steps=100,
                trials=32,
                seeds=labels[:16],
                report_seeds=labels[16:],
                progress=False,
            )
            named.append(study.verdict("a", "b").winner is not None)
        return np.mean(named)

    tuned = log_uniform(1e-3, 1)
    rows = {
        "Equal, one rate": (0.02, 1.0, RACE_REPEATS),
        "Equal, each tuned": (tuned, 1.0, RACE_REPEATS),
        "One has 3 times the noise, each tuned": (tuned, 9.0, RACE_REPEATS // 5),
    }
    table("`compare` names a winner", rows, share, (16,))


def twins():
    """One optimizer twice. Its arguments come in another order, and so meet other trials."""

    def adam(learning_rate, fast, slow, eps):
        return jaxrace.adam(jaxrace.schedules.cosine(learning_rate, 100), 1 - fast, 1 - slow, eps)

    def noisier(**arguments):
        return optax.chain(optax.add_noise(2.0, 0.0, key=0), adam(**arguments))

    def studies(rival=adam, rates=(1e-3, 100), **options):
        ends = {"learning_rate": rates, "fast": (0.01, 1), "slow": (1e-3, 1), "eps": (1e-8, 10)}
        ranges = {name: log_uniform(*pair) for name, pair in ends.items()}
        entries = {"a": sweep(adam, **ranges), "b": sweep(rival, **dict(reversed(ranges.items())))}
        limits = {name: pair for name, pair in ends.items() if name != "learning_rate"}
        for repeat in range(TWIN_REPEATS):
            given = {"seeds": range(100 * repeat, 100 * repeat + 16), "sample_seed": repeat}
            yield jaxrace.compare(
                problems.bowl(noise=0.5), entries, steps=100, limits=limits, **given, **options
            )

    rows = {
        "Twins, Sobol": {"search": "sobol"},
        "Twins, adaptive": {},
        "The same, with 64 fresh seeds": {"report_seeds": 64},
        "The same, with 8": {"report_seeds": 8},
        "One has three times the noise": {"rival": noisier},
        "The same, Sobol": {"rival": noisier, "search": "sobol"},
        "Rates too low, `widen=False`": {"rates": (1e-4, 0.03), "widen": False},
        "Rates too low": {"rates": (1e-4, 0.03)},
    }
    print("| Study | Names a winner | Warns of a rate on an edge |\n|---|---|---|")
    for name, options in rows.items():
        found = [
            (
                x.verdict("a", "b").winner is not None,
                any("still improving" in w for w in x.warnings),
            )
            for x in studies(**options)
        ]
        print("| {} | {:.0f} | {:.0f} |".format(name, *100 * np.mean(found, axis=0)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--races", action="store_true", help="run whole comparisons")
    parser.add_argument("--twins", action="store_true", help="run comparisons with tuning's luck")
    arguments = parser.parse_args()
    (twins if arguments.twins else race_copies if arguments.races else simulate)()
