"""How large a difference must be to matter.

Nothing here but rounding error depends on where a score's zero lies, or on its unit.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrace.stats._robust import quantile

_LOSSES = ("loss", "val_loss", "test_loss")


def median(values: np.ndarray) -> float:
    return float(quantile(values, 0.5))


def distance(a: float, b: float) -> float:
    """How far apart two costs are; 0 if that is not finite."""
    return abs(a - b) if np.isfinite(a) and np.isfinite(b) else 0.0


def spread(costs: np.ndarray) -> float:
    """The interquartile range of the finite costs."""
    finite = costs[np.isfinite(costs)]
    return distance(*quantile(finite, [0.25, 0.75]).tolist()) if len(finite) else 0.0


def rounding(attrs: Mapping[Any, Any], metric: str, cost: float, start: float) -> float:
    """The error that rounding may leave in a cost, in a race with these attributes."""
    dtype = attrs["dtype"]
    halves = json.loads(attrs.get("half_precision", "[]")) if metric in _LOSSES else []
    returned = next((half["loss"] for half in halves if "loss" in half), dtype)
    # The score's last operations each round it. And near a minimum the loss is quadratic, so
    # parameters off by eps leave a loss of about eps² of its fall.
    return max(
        4 * float(jnp.finfo(returned).eps) * distance(cost, 0.0),
        100 * float(jnp.finfo(dtype).eps) ** 2 * distance(cost, start),
    )
