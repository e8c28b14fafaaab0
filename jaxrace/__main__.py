"""The `jaxrace` command."""

import argparse
import contextlib
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax

import jaxrace
from jaxrace import presets, problems
from jaxrace._arguments import suggestion, whole_number
from jaxrace._options import in_float64

_CLASSIC_NOISE = 0.5
_CLASSIC_STEPS = [0, 1, 5, 25, 100, 200, 400]
_PROBLEMS = {
    name: factory
    for name in problems.__all__
    if inspect.isfunction(factory := getattr(problems, name))
    and factory not in (problems.central_difference, problems.replay)
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        _run(options)
    except (ValueError, TypeError, MemoryError, OSError, ImportError) as error:
        parser.exit(2, f"jaxrace: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxrace",
        description="Race optimizers. With no options: the classic race on noisy Rosenbrock, and "
        "then how its ranking changes once every learning rate is tuned. With a problem, "
        "optimizers or noise of your choice: that tuned comparison alone.",
        epilog="example: jaxrace --problem beale --optimizers adam lion sgd --out beale",
    )
    add = parser.add_argument
    add("--problem", metavar="NAME", help=f"one of {', '.join(_PROBLEMS)} (default: rosenbrock)")
    add(
        "--optimizers",
        nargs="+",
        metavar="NAME",
        help="any in jaxrace, optax or optax.contrib that takes a learning_rate, such as adam, "
        "lion or muon; optax.adam picks optax's (default: the classic race's five)",
    )
    add("--steps", type=float, default=400, metavar="N", help="updates in each run (default: 400)")
    add(
        "--seeds",
        type=float,
        metavar="N",
        help="seeds to tune on, and as many fresh ones to score on (default: 128, or 12 for a "
        "problem with data)",
    )
    add(
        "--noise",
        type=float,
        metavar="SD",
        help="standard deviation of the noise on a landscape's gradient (default: 0.5)",
    )
    add("--out", type=Path, metavar="FOLDER", help="save results and pictures there")
    add("--version", action="version", version=f"jaxrace {jaxrace.__version__}")
    return parser


def _run(options: argparse.Namespace) -> None:
    steps = whole_number("--steps", options.steps)
    problem = _problem(options.problem or "rosenbrock", options.noise)
    is_function = problem.data is None
    default_seeds = 128 if is_function else 12
    seeds = default_seeds if options.seeds is None else whole_number("--seeds", options.seeds)
    rates = jaxrace.log_grid(1e-4, 100, 61) if is_function else jaxrace.log_grid(1e-4, 1, 9)
    entries = presets.classic_entries(rates)
    if options.optimizers:
        names = " ".join(options.optimizers).replace(",", " ").split()
        entries = {name: jaxrace.sweep(_optimizer(name), learning_rate=rates) for name in names}
    folder = options.out and options.out.expanduser()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)

    classic = None
    if (options.problem, options.optimizers, options.noise) == (None, None, None):
        classic = presets.classic_race(steps)
        _print_classic(classic, steps)
    print(f"Tuning the learning rate from {rates[0]:g} to {rates[-1]:g}\n", flush=True)
    with in_float64() if classic else contextlib.nullcontext():
        study = jaxrace.compare(problem, entries, steps=steps, seeds=seeds, report_seeds=seeds)
    print(study)
    if classic:
        print(f"\nWith the article's rates:  {', '.join(classic.leaderboard().index)}")
        print(f"With tuned rates:          {', '.join(study.leaderboard().index)}")
    if folder:
        _save(folder, study, classic)


def _problem(name: str, noise: float | None) -> jaxrace.Problem:
    name = name.lower().replace("-", "_")
    if name not in _PROBLEMS:
        raise ValueError(f"There is no problem {name!r}. {suggestion(name, _PROBLEMS)}")
    factory: Any = _PROBLEMS[name]
    if "noise" in inspect.signature(factory).parameters:
        return factory(noise=_CLASSIC_NOISE if noise is None else noise)
    if noise is not None:
        raise ValueError(f"--noise does not apply to {name}, which has noise of its own.")
    return factory()


def _optimizer(name: str) -> Callable[..., Any]:
    known = {}
    for module in (optax.contrib, optax, jaxrace.optimizers):
        for short, factory in vars(module).items():
            is_whole = inspect.isfunction(factory) and not short.startswith(("_", "scale_by"))
            if is_whole and "learning_rate" in inspect.signature(factory).parameters:
                prefix = module.__name__.removesuffix(".optimizers")
                known[short] = known[f"{prefix}.{short}"] = factory
    if name.lower() not in known:
        short_names = sorted(each for each in known if "." not in each)
        raise ValueError(f"There is no optimizer {name!r}. {suggestion(name.lower(), short_names)}")
    return known[name.lower()]


def _print_classic(result: jaxrace.Result, steps: int) -> None:
    losses = result.table([*(step for step in _CLASSIC_STEPS if step < steps), steps])
    x, y = result.data["params"].isel(seed=0, step=-1).values.T
    ends = losses.iloc[-1].to_frame("final loss").rename_axis("optimizer")
    ends = ends.assign(**{"final x": x, "final y": y, "distance to (1, 1)": np.hypot(x - 1, y - 1)})
    print('"The Optimizer Race": Rosenbrock from (-1.5, 2), gradient noise 0.5, in float64\n')
    for table in (losses, ends[[*ends.columns[1:], "final loss"]]):
        text = table.rename_axis(columns=None).reset_index()
        print(text.to_string(index=False, float_format="{:.4f}".format, col_space=9), end="\n\n")


def _save(folder: Path, study: Any, classic: jaxrace.Result | None) -> None:
    import matplotlib.pyplot as plt

    study.save(folder / "comparison.nc")
    pictures = {"leaderboard": study.plot.leaderboard, "curves": study.result.plot.curves}
    if classic:
        classic.save(folder / "classic-race.nc")
        pictures["classic-race"] = classic.plot.paths
    if study.result.data.sizes.get("coordinate") == 2:
        pictures["paths"] = study.result.plot.paths
    for name, draw in pictures.items():
        figure = draw().figure
        figure.savefig(folder / f"{name}.png", dpi=150)
        plt.close(figure)
    print(f"\nSaved the results and {len(pictures)} pictures in {folder}")


if __name__ == "__main__":
    sys.exit(main())
