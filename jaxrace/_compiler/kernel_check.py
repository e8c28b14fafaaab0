"""Comparing the GPU kernel with XLA, before a race trusts it.

The kernel takes the first block to step 2, and again to step 3. XLA takes the former one step on,
and both must have made the same change. One step from one state cannot amplify rounding, as
several would at a wild learning rate, so the comparison can be tight.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace import _random
from jaxrace._algorithm import Array, RunState
from jaxrace._compiler import loop
from jaxrace._compiler.program import Constants, Draws, Program, Records, Rows, Slice, Stride

_BEFORE, _AFTER = np.int32(2), np.int32(3)
_OF_THE_CHANGE = 1e-3
# Of the value itself. A score sums many terms, which may cancel.
_OF_A_STATE, _OF_A_RECORD = 5e-7, 2e-5
_SHARE_ILL_CONDITIONED = 0.01  # such as a sign, taken of a gradient that is almost 0


def wrong_values(compiled: Any, segments: int, given: tuple[Constants, list[Rows]]) -> list[str]:
    """Which of "state", "status", "scores" and "paths" the kernel gets wrong.

    Args:
        compiled: The Executables of a program that has a kernel.
    """
    program = compiled.bundle.program
    seeds = _random.seed_keys(range(program.block.seeds))
    drawn = compiled.draw(seeds, np.int32(0))

    def by_kernel(last: Any) -> Any:
        start = compiled.begin(
            *given, seeds, np.ones(program.run_like().status.diverged.shape, bool)
        )
        turns = np.arange(segments)
        time = Slice(np.int32(0), np.where(turns, last, _BEFORE), turns <= last - _BEFORE)
        return compiled.loop(*given, start, [], drawn, time)

    before, after = by_kernel(_BEFORE), by_kernel(_AFTER)
    found = compiled.check(
        *given, before.run, after.run, after.records, compiled.draw(seeds, _BEFORE)
    )
    return [name for name, differs in jax.device_get(found).items() if differs]


def differences(
    program: Program,
    constants: Constants,
    rows: list[Rows],
    before: RunState,
    after: RunState,
    records: Records,
    drawn: Draws,
) -> dict[str, Array]:
    """Whether each kind of value differs from what XLA gives, without lanes."""
    plain = program.as_arrays()._replace(stride=Stride(1, True, False, True))
    time = Slice(_BEFORE, np.array([_BEFORE, _AFTER]), np.ones(2, bool))
    run, expected, *_ = loop.advance(plain, constants, rows, before, [], drawn, time)

    def in_records(found: Array, right: Array) -> Array:
        first, second = right[:, :, :, 0], right[:, :, :, 1]
        is_off = _differs(_OF_A_RECORD, found[:, :, :, 0], first)
        return is_off | _differs(_OF_A_RECORD, found[:, :, :, 1], second, first)

    in_states = functools.partial(_differs, _OF_A_STATE)
    found = {
        "state": jax.tree.map(in_states, after.state, run.state, before.state),
        "status": jax.tree.map(in_states, after.status, run.status, before.status),
        "scores": jax.tree.map(in_records, records.scores, expected.scores),
        "paths": jax.tree.map(in_records, records.params, expected.params),
    }
    return {name: jnp.array(jax.tree.leaves(own), bool).any() for name, own in found.items()}


def _differs(rounding: float, found: Array, right: Array, old: Array = None) -> Array:
    """Whether more values are wrong than a small share of those whose change could be seen."""
    if right.dtype.kind != "f":
        return (found != right).sum() > _SHARE_ILL_CONDITIONED * (right != old).sum()
    change = jnp.zeros_like(right) if old is None else abs(right - old)
    allowed = rounding * abs(right) + _OF_THE_CHANGE * change
    is_finite = jnp.isfinite(right)
    # Beyond the largest float, rounding decides between an infinity and NaN.
    is_wrong = jnp.where(is_finite, ~(abs(found - right) <= allowed), jnp.isfinite(found))
    is_seen = is_finite & ((old is None) | (change > allowed))
    return (is_wrong & jnp.isfinite(change)).sum() > _SHARE_ILL_CONDITIONED * is_seen.sum()
