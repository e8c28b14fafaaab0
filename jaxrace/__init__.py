"""Optimizers that compose with optax, and a fast race between any of them.

Everything but the optimizers loads at its first use, so `import jaxrace` costs what
`import optax` does.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrace import optimizers, schedules
from jaxrace.optimizers import (
    adagrad,
    adam,
    adamw,
    adapt,
    eval_params,
    momentum,
    nesterov,
    rmsprop,
    sgd,
)

if TYPE_CHECKING:
    from jaxrace import presets, problems, stats
    from jaxrace._explore import explore
    from jaxrace._plan import Plan, plan
    from jaxrace._race import race
    from jaxrace._result.merge import merge
    from jaxrace._result.result import Result
    from jaxrace._run import Run, run
    from jaxrace._runtime.unfinished import Interrupted
    from jaxrace._sweep import (
        Sweep,
        axis,
        fixed,
        given,
        grid,
        log_grid,
        log_uniform,
        sweep,
        uniform,
    )
    from jaxrace._tuning.studies import Comparison, Suite, Tuning, load
    from jaxrace._tuning.tune import compare, tune
    from jaxrace.problems import Problem

__version__ = "0.2.0"

__all__ = [
    "Comparison",
    "Interrupted",
    "Plan",
    "Problem",
    "Result",
    "Run",
    "Suite",
    "Sweep",
    "Tuning",
    "adagrad",
    "adam",
    "adamw",
    "adapt",
    "axis",
    "compare",
    "eval_params",
    "explore",
    "fixed",
    "given",
    "grid",
    "load",
    "log_grid",
    "log_uniform",
    "merge",
    "momentum",
    "nesterov",
    "optimizers",
    "plan",
    "presets",
    "problems",
    "race",
    "rmsprop",
    "run",
    "schedules",
    "sgd",
    "stats",
    "sweep",
    "tune",
    "uniform",
]

_LAZY_MODULES = ("presets", "problems", "stats")
_LAZY_NAMES = {
    "_run": ("Run", "run"),
    "_explore": ("explore",),
    "_race": ("race",),
    "_plan": ("Plan", "plan"),
    "_runtime.unfinished": ("Interrupted",),
    "_result.merge": ("merge",),
    "_result.result": ("Result",),
    "_sweep": (
        "Sweep",
        "axis",
        "fixed",
        "given",
        "grid",
        "log_grid",
        "log_uniform",
        "sweep",
        "uniform",
    ),
    "_tuning.studies": ("Comparison", "Suite", "Tuning", "load"),
    "_tuning.tune": ("compare", "tune"),
    "problems": ("Problem",),
}

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"jaxrace.{name}")
        for module, names in _LAZY_NAMES.items():
            if name in names:
                return getattr(importlib.import_module(f"jaxrace.{module}"), name)
        raise AttributeError(f"module 'jaxrace' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
