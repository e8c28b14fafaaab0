"""Taking the random draws of a loss, or of a user's own step, out of the step.

They follow from the key alone, so they are made once for each seed, a slice of time ahead. What is
left of the step is plain arithmetic, which lanes can hold.
"""

import functools
import math

import numpy as np

from jaxrace._compiler.graph import Builder, Graph

_MOST_NUMBERS = 4096  # a step; more would cost as much to store as to draw again


@functools.lru_cache(maxsize=256)
def without_draws(step: Graph) -> tuple[Graph, Graph | None]:
    """The step, taking `drawn` as well, and a graph from `key` to that; or the step as it was."""
    keys = step.inputs["key"]
    others = [x for group, names in step.inputs.items() if group != "key" for x in names]
    others += [
        x for op in step.ops if op.has_effects or op.has({"pure_callback"}) for x in op.outputs
    ]
    early = step.downstream(keys) - step.downstream(others) - set(keys)
    builder = Builder(step)
    builder.ops = [op for op in step.ops if early.isdisjoint(op.outputs)]
    drawn = sorted(early & builder.needed(step.outputs)[0])
    kinds = [step.types[name] for name in drawn]
    are_plain = all(isinstance(kind.dtype, np.dtype) for kind in kinds)  # and not keys again
    if not (are_plain and 0 < sum(math.prod(kind.shape) for kind in kinds) <= _MOST_NUMBERS):
        return step, None
    rest = builder.finish({**step.inputs, "drawn": drawn}, step.outputs)
    builder.ops = [op._replace(has_effects=False) for op in step.ops]
    return rest, builder.finish({"key": keys}, {"drawn": drawn})
