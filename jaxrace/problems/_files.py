"""A problem from a user's Python file, for the command's `--function`."""

import contextlib
import dataclasses
import functools
import inspect
import math
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrace._arguments import suggestion
from jaxrace._values import counted, listing
from jaxrace.problems._calls import extras_of, real_scalar
from jaxrace.problems._noise import as_noise
from jaxrace.problems._problem import Problem

# Not "__main__", so that a main guard holds, and not the file's name, which a library may have.
_MODULE = "_jaxrace_function"


class Found(NamedTuple):
    """A function or a Problem, and the globals of the file that it came from."""

    name: str
    thing: Any
    namespace: dict[str, Any]


@contextlib.contextmanager
def opened(typed: str) -> Iterator[Found]:
    """Run the file of `file.py:name`. Within the block, it can import its neighbours."""
    path, name = split(typed)
    if not path.is_file():
        neighbours = sorted(each.name for each in path.parent.glob("*.py"))
        hint = suggestion(path.name, neighbours, most=8) if neighbours else ""
        raise FileNotFoundError(f"There is no file {path}. {hint}".strip())
    if path.suffix == ".ipynb":
        raise ValueError(f"{path} is a notebook. Put the function in a .py file.")
    module, path = ModuleType(_MODULE), path.resolve()
    module.__file__, arguments = str(path), sys.argv
    sys.modules[_MODULE], sys.argv = module, [str(path)]  # It may parse its own arguments.
    sys.path.insert(0, str(path.parent))
    try:
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except SystemExit as error:
            raise ValueError(
                f'{path.name} exited as it ran. Put that part under if __name__ == "__main__".'
            ) from error
        yield _find(module, name, path.name)
    finally:
        sys.path.remove(str(path.parent))
        sys.argv = arguments
        del sys.modules[_MODULE]


def split(typed: str) -> tuple[Path, str]:
    """The file and the name, which may be missing. A drive's colon is no separator."""
    file, _, name = typed.rpartition(":")
    if not (file and (name.isidentifier() or not name)):
        file, name = typed, ""
    path = Path(file.rstrip(":")).expanduser()
    return (path if path.suffix or path.exists() else path.with_suffix(".py")), name


def _find(module: ModuleType, name: str, file: str) -> Found:
    namespace = vars(module)
    own = [
        key
        for key, thing in namespace.items()
        if not key.startswith("_")
        and (isinstance(thing, Problem) or (callable(thing) and _is_own(thing)))
    ]
    if not name and len(own) != 1:
        choice = f"Choose from {listing(own)}." if own else "It defines none."
        raise ValueError(f"Name the function, as in {file}:f. {choice}")
    name = name or own[0]
    if name not in namespace:
        hint = suggestion(name, own) if own else "It defines no function outside a main guard."
        raise ValueError(f"{file} has no {name!r}. {hint}")
    thing = namespace[name]
    if callable(thing) and _coordinates_of(thing) == 0:  # a factory, like those of the library
        thing = thing()
    if not (isinstance(thing, Problem) or callable(thing)):
        raise TypeError(
            f"{name} must be a function of the coordinates, or a Problem, not "
            f"{type(thing).__name__}."
        )
    return Found(name, thing, namespace)


def _is_own(function: Any) -> bool:
    return getattr(function, "__module__", None) == _MODULE


def _coordinates_of(function: Callable[..., Any]) -> int | None:
    """How many arguments it needs besides `key` and `step`; None if it takes any number."""
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None
    needed = (x for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL)
    return len({each.name for each in needed} - extras_of(function))


def changed(problem: Problem, start: list[float] | None, noise: float | None) -> Problem:
    """With another start or other noise, where those are given."""
    if (start, noise) != (None, None) and (problem._is_on_data or problem.own_step):
        raise ValueError(f"--start and --noise apply to functions, and {problem.name} is not one.")
    if noise is not None:
        problem = dataclasses.replace(problem, noise=as_noise(noise))
    if start is not None:
        flat, unravel = ravel_pytree(problem.initial(jax.random.key(0))[0])
        if flat.size != len(start):
            raise _miscounted(f"{problem.name} has", flat.size, start)
        problem = dataclasses.replace(
            problem, init=None, start=unravel(jnp.array(start, flat.dtype))
        )
    return problem


def _miscounted(subject: str, count: int, start: list[float]) -> ValueError:
    return ValueError(f"{subject} {counted(count, 'coordinate')}, but --start gives {len(start)}.")


def as_problem(found: Found, start: list[float], noise: float) -> tuple[Problem, bool]:
    """The problem of a function, and whether it had to be given jax.numpy in place of NumPy."""
    name, function, _ = found
    count = _coordinates_of(function)
    if count not in (None, 1, len(start)):
        raise _miscounted(f"{name} takes", count or 0, start)

    drawn = {"key": jax.random.key(0), "step": 0}
    extras = {key: drawn[key] for key in extras_of(function)}
    takes_vector = count == 1 and (len(start) > 1 or not _takes_number(function, start[0], extras))

    @functools.wraps(function, assigned=(), updated=())  # so that it asks for the same key or step
    def loss(point: Any, **extras: Any) -> Any:
        return function(point, **extras) if takes_vector else function(*point, **extras)

    def at(point: Any) -> Any:
        return loss(point, **extras)

    value = _value_at_start(at, name, start)
    problem = Problem.from_function(loss, start, noise=noise, name=name)
    try:
        jax.eval_shape(at, jnp.array(start))
        return problem, False
    except (TypeError, ValueError, IndexError):  # It runs, but cannot be traced.
        if not _use_jax_numpy(found.namespace):
            raise
    try:
        traced = jax.jit(at)(jnp.array(start))
    except Exception as error:
        error.add_note("To find its gradient, it was run with jax.numpy in place of NumPy.")
        raise
    if not np.isclose(traced, value, equal_nan=True):
        raise ValueError(f"{name} has another value with jax.numpy in place of NumPy. Use that.")
    return problem, True


def _takes_number(function: Callable[..., Any], x: float, extras: dict[str, Any]) -> bool:
    """Whether a function of one coordinate wants that alone, and not a vector that holds it."""
    try:
        function(jnp.array(x), **extras)
    except (TypeError, ValueError, IndexError):
        return False
    return True


def _value_at_start(loss: Callable[[Any], Any], name: str, start: list[float]) -> jax.Array:
    """Also refuses two mistakes that tracing would hide."""
    what = f"The value of {name}"
    first, second = (real_scalar(what, loss(jnp.array(start))) for _ in range(2))
    if not np.array_equal(first, second, equal_nan=True):
        raise ValueError(
            f"{name} gave two values at the same point, and a race would freeze its random draws. "
            "Give it a parameter `key` and draw with jax.random, or use --noise."
        )
    try:
        with jax.disable_jit():  # JAX reads the last element in place of one beyond the end.
            loss(np.array(start))
    except IndexError as error:
        error.add_note(f"--start gives {counted(len(start), 'coordinate')}.")
        raise
    except (AttributeError, TypeError):  # It needs JAX's arrays.
        pass
    return first


def _use_jax_numpy(namespace: dict[str, Any]) -> bool:
    """Replace NumPy, math and their functions among a file's globals. Says whether any were."""
    twins: dict[int, Any] = {id(np): jnp, id(math): jnp}
    for name in dir(jnp):
        for library in (np, math):
            if callable(function := vars(library).get(name)) and not inspect.isclass(function):
                twins[id(function)] = getattr(jnp, name)
    replaced = {key: twins[id(x)] for key, x in namespace.items() if id(x) in twins}
    namespace.update(replaced)
    return bool(replaced)


def place_of(error: BaseException) -> str:
    """The user's own lines of a traceback, and the error. It is "" if the error is not theirs."""
    folders = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<")
        and not {"site-packages", "dist-packages"} & set(Path(frame.filename).parts)
        and not any(Path(frame.filename).is_relative_to(folder) for folder in folders)
    ]
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        said = (
            f"{type(error).__name__}: JAX cannot trace this. Use jax.numpy in place of NumPy, "
            "SciPy and math, jnp.where in place of `if`, `min` and `max`, and no float().\n"
        )
    elif frames or isinstance(error, SyntaxError):
        # JAX adds a note on its own traceback, which is not shown.
        lines = traceback.format_exception_only(error)
        said = "".join(x for x in lines if "JAX_TRACEBACK" not in x and x.strip("-\n"))
    else:
        return ""
    return "".join(traceback.format_list(frames)) + said
