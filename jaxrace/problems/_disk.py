"""A training set that stays on disk, and is read a few batches at a time."""

import hashlib
import mmap
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

# Pages that were read count as the process's memory until it lets go of them, once in so many.
_WINDOW_BYTES = 64 << 20


def is_on_disk(leaf: Any) -> bool:
    """Arithmetic on a memmap gives one that is in memory, and so does mode "c" once written to."""
    return isinstance(leaf, np.memmap) and leaf.filename is not None and leaf.mode != "c"


def windows(leaf: np.ndarray) -> Iterator[slice]:
    """Consecutive stretches of rows, each of which is let go after its turn."""
    rows = max(1, _WINDOW_BYTES // max(abs(leaf.strides[0]), leaf[:1].nbytes, 1))
    for first in range(0, len(leaf), rows):
        yield slice(first, first + rows)
        if is_on_disk(leaf) and hasattr(mmap, "MADV_DONTNEED"):
            _mapping(leaf).madvise(mmap.MADV_DONTNEED)


def take(leaf: Any, rows: np.ndarray, dtype: Any) -> Any:
    """`leaf[rows]`. A file is read in its own order."""
    if not is_on_disk(leaf):
        return leaf[rows].astype(dtype, copy=False)
    flat, plain = rows.ravel(), np.asarray(leaf)
    taken = np.empty((flat.size, *leaf.shape[1:]), dtype)
    ordered = flat[order := flat.argsort()]
    for window in windows(leaf):
        own = slice(*ordered.searchsorted([window.start, window.stop]))
        taken[order[own]] = plain[ordered[own]]
    return taken.reshape(*rows.shape, *leaf.shape[1:])


def dtype_of(leaf: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))


@jax.tree_util.register_static
class OnDisk:
    """Some rows of a pytree of arrays, of which at least one is a memmap."""

    def __init__(self, arrays: Any, rows: np.ndarray) -> None:
        self._arrays, self._rows = arrays, rows
        self._hashed: tuple[Any, str] = None, ""

    def __len__(self) -> int:
        return len(self._rows)

    def like(self, batch_size: int) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), dtype_of(x)), self._arrays
        )

    def read(self, examples: Any, like: Any) -> Any:
        """Some examples, in the structure and dtypes of `like`."""
        rows = self._rows[np.asarray(examples)]
        likes, structure = jax.tree.flatten(like)
        pairs = zip(jax.tree.leaves(self._arrays), likes, strict=True)
        return jax.tree.unflatten(structure, [take(leaf, rows, x.dtype) for leaf, x in pairs])

    @property
    def contents(self) -> str:
        """A hash of the data, which is read again only if a file has changed."""
        leaves = jax.tree.leaves(self._arrays)
        changed = [_modified(leaf.filename) for leaf in leaves if is_on_disk(leaf)]
        if changed != self._hashed[0]:
            hashed = hashlib.sha256(self._rows.data)
            for leaf in leaves:
                for window in windows(leaf):
                    hashed.update(np.ascontiguousarray(leaf[window]).view(np.uint8).data)
            self._hashed = changed, hashed.hexdigest()
        return self._hashed[1]


def _modified(path: Any) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None


def _mapping(array: Any) -> mmap.mmap:
    return array if isinstance(array, mmap.mmap) else _mapping(array.base)
