"""A hash of Python code and all that it reads.

Equal fingerprints show that JAX's old traces of some code still hold, and that Adam with one `b1`
and Adam with another came from one factory. Unequal ones show nothing, since one function can be
written in many ways.
"""

import dis
import hashlib
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax

# Their functions keep no settings in globals, so a name and a version say all about one.
_LIBRARIES = {"jax", "jaxlib", "jaxrace", "numpy", "optax", "scipy"}
_LOOK_UPS = {"eval", "exec", "globals"}
# Either takes some tens of milliseconds. An optimizer of optax has a few hundred objects.
_MOST_OBJECTS, _MOST_BYTES = 20_000, 16 << 20


def fingerprint(value: Any, effort: float = 1.0) -> str | None:
    """The same in every process; None if the value is too large, or cannot all be seen.

    Args:
        effort: The share of the usual limits on size.
    """
    sink = _Sink()
    try:
        _Describer(sink, effort).dump(value)
    except Exception:  # An object may refuse to be pickled with any error.
        return None
    return sink.hashed.hexdigest()[:32]


class _Sink:
    def __init__(self) -> None:
        self.hashed = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.hashed.update(data)


class _Describer(pickle.Pickler):
    """Pickles data as usual, and code by its contents. Nothing ever reads this pickle."""

    def __init__(self, sink: _Sink, effort: float) -> None:
        super().__init__(sink, protocol=4)
        self.fast = True  # The memo would tell equal strings apart by their addresses.
        self._seen: dict[Any, int] = {}
        self._objects_left, self._bytes_left = effort * _MOST_OBJECTS, effort * _MOST_BYTES

    def persistent_id(self, value: Any) -> Any:
        """What to pickle in the place of `value`, if anything."""
        self._objects_left -= 1
        if isinstance(value, jax.core.Tracer):  # It is new in every trace.
            return "traced"
        if type(size := getattr(value, "nbytes", None)) is int:
            self._bytes_left -= size
        if min(self._objects_left, self._bytes_left) < 0:
            raise pickle.PicklingError("too large")
        if isinstance(value, types.ModuleType) and value.__name__.split(".")[0] in _LIBRARIES:
            return _with_version(value.__name__)
        if callable(value) and (name := _library_name(value)):
            return name
        if isinstance(value, types.FunctionType | type):
            if value in self._seen:
                return ["again", self._seen[value]]
            self._seen[value] = len(self._seen)
        return _contents(value)


def _contents(value: Any) -> list[Any] | None:
    match value:
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            names = sorted(set(_names(value.__code__)))
            is_users = value.__globals__["__name__"].split(".")[0] not in _LIBRARIES
            read = _read(value.__globals__, names) if is_users else _with_version(value.__module__)
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, defaults, vars(value), [_opened(x, names) for x in cells], read]
        case types.CodeType():
            arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return [value.co_code, value.co_consts, value.co_names, arguments]
        case type():
            members = {k: v for k, v in vars(value).items() if callable(v) or _is_users_name(k)}
            members.pop("__annotate_func__", None)  # Python 3.14's, which holds the whole class
            return [value.__name__, value.__bases__, members]
        case staticmethod() | classmethod():
            return [type(value), value.__func__]
        case property():
            return [property, value.fget]
        case set() | frozenset():
            return [set, sorted(value, key=repr)]
    # Under `jax.jit` or `functools.cache`, a function may be pickled as its name alone.
    if type(value).__name__ in ("PjitFunction", "_lru_cache_wrapper"):
        return [value.__wrapped__]
    return None


def _names(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that some code may read."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2] or _LOOK_UPS & set(code.co_names):
        raise pickle.PicklingError("what it reads is not among its named globals")
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _read(namespace: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {
        name: _opened(namespace[name], [other for other in names if other != name])
        for name in names
        if name in namespace
    }


def _opened(value: Any, names: list[str]) -> Any:
    """A module that may hold settings, as those of its attributes that could be read."""
    if isinstance(value, types.ModuleType) and value.__name__.split(".")[0] not in _LIBRARIES:
        return _read(vars(value), names)
    return value


def _library_name(value: Any) -> str | None:
    """The name under which a library, or Python itself, offers this very function or class."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    package = module.split(".")[0]
    is_known = package in _LIBRARIES or package in sys.stdlib_module_names
    if is_known and getattr(sys.modules.get(module), name, None) is value:
        return f"{name} of {_with_version(module)}"
    return None


def _with_version(module: str) -> str:
    return f"{module} {getattr(sys.modules.get(module.split('.')[0]), '__version__', '')}"


def _is_users_name(name: str) -> bool:
    return not name.startswith(("__", "_abc_"))
