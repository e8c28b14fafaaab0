"""The `jaxrace` command."""

import argparse
import contextlib
import inspect
import math
import re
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
from jaxrace.problems import _files

_CLASSIC_NOISE = 0.5
_STEPS = 400
_CLASSIC_STEPS = [0, 1, 5, 25, 100, 200, 400]
_PROBLEMS = {
    name: factory
    for name in problems.__all__
    if inspect.isfunction(factory := getattr(problems, name))
    and factory not in (problems.central_difference, problems.replay)
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(_shielded(sys.argv[1:] if argv is None else argv))
    try:
        with contextlib.ExitStack() as stack:
            _run(options, stack)
    except Exception as error:
        if options.function and (place := _files.place_of(error)):
            parser.exit(2, f"jaxrace: error in your code:\n{place}")
        if not isinstance(error, ValueError | TypeError | MemoryError | OSError | ImportError):
            raise
        parser.exit(2, f"jaxrace: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    return 0


def _shielded(arguments: Sequence[str]) -> list[str]:
    """argparse takes -1e-3 and -4,3 for options, unless a space comes first."""
    shielded, option = [], ""
    for text in arguments:
        option = text if text.startswith("--") else option
        is_number = option.startswith(("--st", "--n")) and re.match(r"-[^-h]", text)
        shielded.append(f" {text}" if is_number else text)
    return shielded


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxrace",
        description="Race optimizers. With no options: the classic race on noisy Rosenbrock, and "
        "then how its ranking changes once every learning rate is tuned. With a problem, function, "
        "start, optimizers or noise of your choice: that tuned comparison alone.",
        epilog="example: jaxrace --problem beale --optimizers adam lion sgd --out beale",
    )
    add = parser.add_argument
    add_one = parser.add_mutually_exclusive_group().add_argument
    add_one(
        "--problem", metavar="NAME", help=f"one of {', '.join(_PROBLEMS)} (default: rosenbrock)"
    )
    add_one(
        "--function",
        metavar="FILE.py:NAME",
        help="your own: a function of one vector or of each coordinate, or a Problem. This runs "
        "the file",
    )
    add("--start", nargs="+", metavar="X", help="where runs begin, such as -4 3 or -4,3")
    add(
        "--optimizers",
        nargs="+",
        metavar="NAME",
        help="any in jaxrace, optax or optax.contrib that takes a learning_rate, such as adam, "
        "lion or muon; optax.adam picks optax's (default: the classic race's five)",
    )
    add(
        "--steps",
        type=float,
        metavar="N",
        help="updates in each run (default: the problem's own, or 400)",
    )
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
        help="standard deviation of the noise on a function's gradient (default: 0.5, but none "
        "is added to your own)",
    )
    add("--out", type=Path, metavar="FOLDER", help="save results, pictures and a report there")
    add("--version", action="version", version=f"jaxrace {jaxrace.__version__}")
    return parser


def _run(options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    start = options.start and _point(options.start)
    if options.function is None:
        problem, said = _problem(options.problem or "rosenbrock", start, options.noise), ""
    else:
        problem, said = _own_problem(options.function, start, options.noise, stack)
    steps = problem.steps or _STEPS
    steps = steps if options.steps is None else whole_number("--steps", options.steps)
    is_function = not problem._is_on_data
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
    choices = options.problem, options.function, start, options.optimizers, options.noise
    if all(choice is None for choice in choices):
        classic = presets.classic_race(steps)
        _print_classic(classic, steps)
        stack.enter_context(in_float64())
    print(f"{said}Tuning the learning rate from {rates[0]:g} to {rates[-1]:g}\n", flush=True)
    study = jaxrace.compare(problem, entries, steps=steps, seeds=seeds, report_seeds=seeds)
    print(study)
    if classic:
        print(f"\nWith the article's rates:  {', '.join(classic.leaderboard().index)}")
        print(f"With tuned rates:          {', '.join(study.leaderboard().index)}")
    if folder:
        _save(folder, study, classic)


def _point(words: Sequence[str]) -> list[float]:
    """The numbers in `-4 3`, `-4,3` or `"(-4, 3)"`."""
    typed = " ".join(map(str.strip, words))
    if re.search(r"\d,\d", typed) and re.search(r"\d\s+[-+.\d]", typed):
        raise ValueError(f"--start {typed} is ambiguous. Write decimals with a point, as in 1.5.")
    try:
        point = [float(x) for x in re.findall(r"[^\s,()\[\]]+", typed.replace("−", "-"))]
    except ValueError:
        point = []
    if not point or not all(map(math.isfinite, point)):
        raise ValueError(f"--start takes finite numbers, such as -4 3, not {typed!r}.")
    return point


def _problem(name: str, start: list[float] | None, noise: float | None) -> jaxrace.Problem:
    name = name.lower().replace("-", "_")
    if name not in _PROBLEMS:
        raise ValueError(f"There is no problem {name!r}. {suggestion(name, _PROBLEMS)}")
    factory: Any = _PROBLEMS[name]
    takes = inspect.signature(factory).parameters
    if noise is None and "noise" in takes:
        noise = _CLASSIC_NOISE
    given = {key: x for key, x in {"start": start, "noise": noise}.items() if x is not None}
    if unused := sorted(given.keys() - takes):
        raise ValueError(f"--{unused[0]} does not apply to {name}, which has its own.")
    return factory(**given)


def _own_problem(
    typed: str, start: list[float] | None, noise: float | None, stack: contextlib.ExitStack
) -> tuple[jaxrace.Problem, str]:
    """The problem that `--function` names, and what to say of it."""
    found = stack.enter_context(_files.opened(typed))
    if isinstance(found.thing, jaxrace.Problem):
        return _files.changed(found.thing, start, noise), ""
    if start is None:
        raise ValueError(f"Say where {found.name} starts, as in --start -4 3.")
    # Without noise runs get very near a minimum, where float32 would rank them by its rounding.
    stack.enter_context(in_float64())
    problem, is_converted = _files.as_problem(found, start, noise or 0.0)
    said = f"{found.name} from ({', '.join(f'{x:g}' for x in start)}), in float64, "
    said += f"gradient noise {noise:g}\n" if noise else "no gradient noise (--noise adds some)\n"
    return problem, said + "It runs with jax.numpy in place of NumPy and math.\n" * is_converted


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
    if study.result.data.sizes.get("coordinate") in (1, 2) and "params" in study.result.data:
        pictures["paths"] = study.result.plot.paths
    for name, draw in pictures.items():
        figure = draw().figure
        figure.savefig(folder / f"{name}.png", dpi=150)
        plt.close(figure)
    study.report(folder / "report.html")
    print(f"\nSaved the results, {len(pictures)} pictures and report.html in {folder}")


if __name__ == "__main__":
    sys.exit(main())
