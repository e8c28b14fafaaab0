"""Hashes of graphs and arrays that are the same in every process."""

import functools
import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxrace._compiler.graph import Graph
from jaxrace._forms import to_leaves

_of_device_arrays: dict[int, bytes] = {}


class _Opaque(Exception):
    pass


def digest(*values: Any) -> str | None:
    """A hash of nested graphs, arrays and plain values; None if they hold code, like a callback."""
    try:
        return _hash(values).hex()[:32]
    except _Opaque:
        return None


def _hash(value: Any) -> bytes:
    return hashlib.sha256(b"".join(_describe(value))).digest()


def _describe(value: Any) -> Iterator[bytes]:
    if isinstance(value, Graph):
        yield _of_graph(value)
    elif isinstance(value, jax.Array):
        # Data sets are large and JAX's arrays never change, so each is read once.
        if id(value) not in _of_device_arrays:
            _of_device_arrays[id(value)] = _hash(np.asarray(to_leaves(value)[0]))
            weakref.finalize(value, _of_device_arrays.pop, id(value), None)
        yield _of_device_arrays[id(value)]
    elif isinstance(value, np.ndarray):
        contents = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        yield f"{value.dtype}{value.shape}{contents.hexdigest()}".encode()
    elif isinstance(value, dict):
        yield from _describe(list(value.items()))
    elif hasattr(value, "tag") and hasattr(value, "random_bits"):  # a kind of PRNG
        yield value.tag.encode()
    elif isinstance(value, tuple | list):
        yield b"("
        for item in value:
            yield from _describe(item)
        yield b")"
    elif isinstance(value, str | type | Primitive):
        yield repr(value).encode()
    elif callable(value) or " at 0x" in repr(value):
        raise _Opaque
    else:
        yield repr(value).encode() + b","


@functools.lru_cache(maxsize=512)
def _of_graph(graph: Graph) -> bytes:
    return _hash((graph.structure, list(graph.literals.values())))
