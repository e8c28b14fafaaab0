"""Users' functions: checked when they are given, and adapted to the form that a Problem calls."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


@dataclass(frozen=True, eq=False)
class Adapted:
    """`adapter(function, *arguments)`, equal to any other made from the same two.

    A closure would equal only itself, and then two problems that differ only in their arrays
    could neither be stacked nor share a jitted function.
    """

    adapter: Callable[..., Any]
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.adapter(self.function, *arguments)

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Adapted) and self.adapter is other.adapter
        return is_alike and self.function is other.function  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.adapter, id(self.function)))


def extras_of(function: Any, after: int = 1) -> frozenset[str]:
    """Which of `key` and `step` a function asks for after its first arguments, with no default."""

    def passes_keywords_on(wrapper: Any) -> bool:
        code = getattr(wrapper, "__code__", None)
        return code is None or bool(code.co_flags & inspect.CO_VARKEYWORDS)

    try:
        signature = inspect.signature(function, follow_wrapped=passes_keywords_on(function))
    except (TypeError, ValueError):
        return frozenset()
    rest = list(signature.parameters.values())[after:]
    return frozenset(x.name for x in rest if x.default is x.empty) & {"key", "step"}


def call_with_extras(function: Any, params: Any, step: Any, key: Any) -> Any:
    given = {"step": step, "key": key}
    return function(params, **{name: given[name] for name in extras_of(function)})


def require_function_of_params(name: str, function: Any) -> None:
    require_function(name, function, "params", keywords=extras_of(function))


def require_function(
    name: str, function: Any, *arguments: str, keywords: Iterable[str] = ()
) -> None:
    """Refuse anything that cannot be called with these arguments."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Compiled functions may not say what they take.
        return
    try:
        signature.bind(*arguments, **dict.fromkeys(keywords))
    except TypeError:
        raise TypeError(
            f"{name} must take ({', '.join(arguments)}), but it takes "
            f"({', '.join(signature.parameters)})."
        ) from None


def real_scalar(what: str, value: Any) -> jax.Array:
    if not (hasattr(value, "dtype") or isinstance(value, int | float | complex)):
        raise TypeError(f"{what} must be a real scalar, but it is a {type(value).__name__}.")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(
            f"{what} must be a real scalar, but it has shape {value.shape}. "
            "Reduce it to one number. Over examples use .mean(), so that sets of any size compare."
        )
    if jnp.iscomplexobj(value):
        raise ValueError(f"{what} must be a real scalar, but it is complex. Take abs() or .real.")
    return value if value.dtype == jnp.float64 else value.astype(jnp.float32)
