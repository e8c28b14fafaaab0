"""Models of Flax and Equinox as parameters, recognised without importing either.

A race trains every leaf of its parameters, each by itself. What the model's own library would
not train that way is refused.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.tree_util import Partial, keystr

RECIPES = (
    "Give only a model's trainable arrays, as nnx.split(model, nnx.Param, ...) and "
    "eqx.partition(model, eqx.is_inexact_array) do."
)
_NNX_RECIPE = (
    "Split the model, as `graph, params, rest = nnx.split(model, nnx.Param, ...)`, pass "
    "(params, rest) to Problem.from_model, and call `nnx.merge(graph, params, rest, copy=True)` "
    "in the loss."
)


class _Function(Partial):
    """A function in an Equinox module: still callable, but no longer a leaf."""


jax.tree_util.register_pytree_node(
    _Function, lambda hidden: ((), hidden.func), lambda function, _: _Function(function)
)


def refuse_blueprint(model: Any, name: str) -> None:
    """Some models are callable and hold no leaves, so they would be taken for `key -> params`."""
    if all(callable(getattr(model, method, None)) for method in ("init", "apply")):
        raise TypeError(
            f"{name} is a model that holds no parameters. Pass `lambda key: model.init(key, x)`, "
            "with an example input x, and call `model.apply(params, ...)` in the loss."
        )
    if _is(model, "flax.Pytree") and jax.tree_util.all_leaves([model]):
        raise TypeError(f"{name} is an NNX model that is not a pytree. {_NNX_RECIPE}")


def refuse_ties(tree: Any, name: str) -> None:
    """In NNX one variable may be in two places. As a pytree it would become two."""
    places: dict[int, str] = {}
    # The list keeps every variable alive, so that no id is used twice.
    for where, variable in list(_find(tree, name, "flax.Variable")):
        first = places.setdefault(id(variable), where)
        if first != where:
            raise TypeError(
                f"{where} is tied to {first}, and a race would untie them. {_NNX_RECIPE}"
            )


def hide_functions(model: Any, name: str) -> Any:
    """`model` with its functions, such as activations, still callable but no longer leaves."""
    _refuse_nnx_state(model, name)
    _refuse_linen_state(model, name)
    refuse_ties(model, name)
    for where, _ in _find(model, name, "equinox.State"):
        raise TypeError(
            f"{where} is an eqx.nn.State, which no optimizer should train. Keep it in the state "
            "of Problem.from_model."
        )

    def visit(path: Any, node: Any) -> Any:
        if not _is(node, "equinox.Module"):
            return node
        return jax.tree.map_with_path(
            lambda inner, leaf: _module_leaf(name + keystr(path + inner), leaf), node
        )

    return jax.tree.map_with_path(visit, model, is_leaf=lambda node: _is(node, "equinox.Module"))


def without_functions(params: Any) -> Any:
    """`params` with None for each hidden function, as `eqx.filter` gives them.

    That is what an optimizer sees in Equinox's own loop, so it is what users' masks match. The
    leaves stay the same, in the same order.
    """
    return jax.tree.map(
        lambda node: None if isinstance(node, _Function) else node,
        params,
        is_leaf=lambda node: isinstance(node, _Function),
    )


@contextlib.contextmanager
def explaining_masks() -> Iterator[None]:
    """Add the way out to JAX's error about a mask of another form than the parameters."""
    try:
        yield
    except ValueError as error:
        if f"{__name__}.{_Function.__name__}" in str(error):
            error.add_note(
                "A mask or labels were made from `problem.start` or `final_params()`. Make them "
                "from the module as you built it, or pass a function of the parameters."
            )
        elif "flax.nnx" in str(error) and "type" in str(error):
            error.add_note(
                "A mask or labels must have the form of `init`: make them from the NNX model if "
                "you gave the model, and from its State if you gave that."
            )
        raise


def _module_leaf(name: str, leaf: Any) -> Any:
    if hasattr(leaf, "dtype"):
        return leaf
    if callable(leaf):
        return _Function(leaf)
    if _is(leaf, "equinox.SharedNode"):
        # It only marks the place that eqx.nn.Shared fills, so any node but None will do.
        return _Function(type(leaf))
    raise TypeError(f"{name} is the setting {leaf!r}, not an array. {RECIPES}")


def _refuse_nnx_state(model: Any, name: str) -> None:
    """NNX trains only `nnx.Param`. A model or State with no variables at all is plain arrays."""
    for root, part in _find(model, name, "flax.Pytree", "flax.State", "flax.Variable"):
        leaves = jax.tree.leaves_with_path(part, is_leaf=lambda node: _is(node, "flax.Variable"))
        if not any(_is(leaf, "flax.Variable") for _, leaf in leaves):
            continue
        for path, leaf in leaves:
            if not _is(leaf, "flax.Param"):
                kind = type(leaf).__name__ if _is(leaf, "flax.Variable") else "bare value"
                raise TypeError(
                    f"{root}{keystr(path)} is a {kind}, not an nnx.Param, so Flax would not train "
                    f"it. {_NNX_RECIPE} To train it all the same, pass nnx.as_pure of its State."
                )


def _refuse_linen_state(model: Any, name: str) -> None:
    """Linen's variables are a plain dict of collections, of which only "params" is trained."""

    def is_variables(node: Any) -> bool:
        return isinstance(node, Mapping) and isinstance(node.get("params"), Mapping)

    if "flax.linen" not in sys.modules:  # Then such a dict is the user's own.
        return
    for path, node in jax.tree.leaves_with_path(model, is_leaf=is_variables):
        for key, held in node.items() if is_variables(node) else ():
            if key != "params" and isinstance(held, Mapping) and jax.tree.leaves(held):
                raise TypeError(
                    f"{name}{keystr(path)} holds the collection {key!r} beside 'params', and Flax "
                    "trains only 'params'. Split them, as `rest, params = flax.core.pop(variables, "
                    "'params')`, and pass (params, rest) to Problem.from_model. If this dict is "
                    "your own and all of it should be trained, rename its key 'params'."
                )


def _find(tree: Any, name: str, *classes: str) -> Iterator[tuple[str, Any]]:
    """The outermost nodes of these classes, each after its name."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: _is(node, *classes)):
        if _is(node, *classes):
            yield name + keystr(path), node


def _is(value: Any, *classes: str) -> bool:
    """`isinstance`, for classes given as "package.Name"."""
    kind: type = type(value)
    return not _ancestors(kind).isdisjoint(classes)


@functools.lru_cache
def _ancestors(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.split('.')[0]}.{base.__name__}" for base in kind.__mro__)
