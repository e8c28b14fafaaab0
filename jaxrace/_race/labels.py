"""From the engine's arrays to a labelled Result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

import jaxrace
from jaxrace._engine import outputs, plan
from jaxrace._engine.cache import Settings
from jaxrace._engine.execute import Execution
from jaxrace._fingerprint import fingerprint
from jaxrace._race.setup import Setup
from jaxrace._race.source import Source
from jaxrace._result.comparable import entry_fingerprints
from jaxrace._result.outputs import build_dataset
from jaxrace._result.result import Result


def label(
    setup: Setup,
    arrays: Mapping[str, np.ndarray],
    execution: Execution,
    settings: Settings,
    kept: Sequence[np.ndarray] | None = None,
    whole: bool = False,
) -> Result:
    """The Result of a race, or of just the `kept` positions of its problems, configs and seeds.

    Unless `whole`, it leaves out `overflowed` if no run did.
    """
    courses, overflowed = list(setup.courses), arrays[outputs.OVERFLOWED]
    data = build_dataset(
        metrics={name: arrays[name] for name in setup.directions},
        better=setup.directions,
        diverged_at=arrays[outputs.DIVERGED],
        steps_to_target=arrays.get(outputs.REACHED),
        gradient_evaluations=arrays.get(outputs.EVALUATIONS),
        evaluations_to_target=arrays.get(outputs.EVALUATIONS_TO_TARGET),
        overflowed=overflowed if whole or overflowed.any() else None,
        params=arrays.get(outputs.PATH),
        final_params=arrays.get(outputs.FINAL),
        leaves=None if setup.keep == "none" else outputs.leaves(courses[0]),
        entries=setup.entries,
        problems=setup.problems,
        seeds=setup.seeds,
        steps=setup.record,
        attrs={
            "problem": setup.name,
            "steps": int(setup.record[-1]),
            "keep": setup.keep,
            "target": setup.target,
            "deterministic": _is_deterministic(setup, execution, arrays["loss"]),
            "path": "+".join(sorted(execution.paths())),
            "fallbacks": execution.fallbacks() or None,
            "device": settings.device.device_kind,
            "dtype": str(arrays["loss"].dtype),
            "problem_digest": (digest := setup.problem_digest()),
            "problem_fingerprint": None if digest else _problem_fingerprint(setup),
            "entry_digests": (digests := setup.entry_digests()),
            "entry_fingerprints": {
                name: entry_fingerprints(setup.factories[name], space)
                for name, space in setup.entries.items()
                if space.names or not all(digests[name])  # Else the digests say all.
            },
            "examples": _distinct(course.examples for course in courses),
            "half_precision": _distinct(course.half_precision for course in courses),
            **versions(),
        },
    )
    if kept is not None:
        chosen: dict[str, Any] = dict(zip(("problem", "config", "seed"), kept, strict=True))
        data = data.isel(chosen, missing_dims="ignore")
    return Result(data, entries=setup.entries, source=Source(courses, execution, settings, kept))


def _is_deterministic(setup: Setup, execution: Execution, losses: np.ndarray) -> bool:
    if all(job.stands_for_all_seeds for job in execution.jobs):
        return True
    # Only running several seeds can show that a callback draws nothing.
    if any(plan.draws_anything(course, setup.runners(course)) for course in setup.courses):
        return False
    return len(setup.seeds) > 1 and bool((losses == losses[:, :, :1]).all())


def _problem_fingerprint(setup: Setup) -> str | None:
    """What `merge` compares where a callback leaves the problem without a digest."""
    return fingerprint([course.selection.sweep for course in setup.courses])


def _distinct(facts: Iterable[dict[str, Any]]) -> list[dict[str, Any]] | None:
    return list({repr(fact): fact for fact in facts if fact}.values()) or None


def versions() -> dict[str, str]:
    return {"jax": jax.__version__, "optax": optax.__version__, "jaxrace": jaxrace.__version__}
