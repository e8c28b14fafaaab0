"""Which Python code an optimizer, a problem or a factory holds, found through its closures."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_LIBRARIES = {"jax", "jaxlib", "jaxrace", "optax"}
_DATA = type(None), int, float, complex, str, type, np.dtype, np.generic, np.ndarray, jax.Array


def is_library_code(thing: Any) -> bool:
    """Whether all of it is JAX's, optax's or ours, and so reads none of the user's globals."""
    return all(package in _LIBRARIES for package, _ in code_in(thing))


def code_in(thing: Any) -> Iterator[tuple[str, Any]]:
    """The package, and the code or the class, of each function and object within `thing`."""
    pending, seen = [thing], set()
    while pending:
        item = pending.pop()
        if isinstance(item, _DATA) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, types.FunctionType):
            yield item.__globals__.get("__name__", "").partition(".")[0], item.__code__
            pending += [item.__defaults__, item.__kwdefaults__]
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    pending.append(cell.cell_contents)
        elif isinstance(item, functools.partial):
            pending += [item.func, item.args, item.keywords]
        elif isinstance(item, types.MethodType):
            pending += [item.__func__, item.__self__]
        elif type(item) in (tuple, list, dict):
            pending += item.values() if isinstance(item, dict) else item
        else:
            yield (package := type(item).__module__.partition(".")[0]), type(item)
            if package in _LIBRARIES:
                pending += (
                    item if isinstance(item, tuple) else getattr(item, "__dict__", {}).values()
                )
