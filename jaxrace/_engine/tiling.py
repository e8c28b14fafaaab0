"""Cutting a block of runs into tiles that fit the cache, and joining them again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace._engine.program import (
    Carry,
    Program,
    Records,
    Rows,
    map_carry,
)


class Tiling:
    """Moves arrays between a block's axes and a leading axis of tiles."""

    def __init__(self, program: Program) -> None:
        self._program, self._tile = program, program.tile
        self._grid = program.block.rows // self._tile.rows, program.block.seeds // self._tile.seeds
        self._shared = [part.shared for part in program.parts]
        self.count = self._grid[0] * self._grid[1]

    def cut(self, rows: Rows, carry: Carry) -> tuple[Rows, Carry, Any]:
        rows = Rows(
            [self._cut_rows(x, 1) for x in rows.arguments],
            jax.tree.map(lambda x: self._cut_rows(x, 0), rows.hypers),
        )
        carry = map_carry(self._program, carry, self._cut_runs, self._copy_shared)
        first_seeds = np.tile(np.arange(self._grid[1], dtype=np.int32), self._grid[0])
        return rows, carry, first_seeds * np.int32(self._tile.seeds)

    def join(self, carry: Carry, records: Records) -> tuple[Carry, Records]:
        # A tile whose runs have all diverged stops counting steps, so ask one that has not.
        live = carry.watch.alive.any(axis=(2, 3)).argmax(axis=0)
        states = [
            [
                x[live[i] if self.count > 1 else 0] if same else x
                for x, same in zip(*pair, strict=True)
            ]
            for i, pair in enumerate(zip(carry.states, self._shared, strict=True))
        ]
        carry = map_carry(
            self._program, carry._replace(states=states), self._join_runs, lambda x: x
        )
        return carry, jax.tree.map(lambda x: jnp.moveaxis(self._join_runs(x, 2), 0, 3), records)

    def _order(self, axis: int, ndim: int) -> list[int]:
        """The transposition that brings the two axes of tiles to the front."""
        within = [axis + 3, axis + 1] if self._tile.rows_last else [axis + 1, axis + 3]
        return [axis, axis + 2, *range(axis), *within, *range(axis + 4, ndim)]

    def _cut_runs(self, x: jax.Array, axis: int) -> jax.Array:
        pieces = self._grid[0], self._tile.rows, self._grid[1], self._tile.seeds
        x = x.reshape(*x.shape[:axis], *pieces, *x.shape[axis + 2 :])
        x = x.transpose(self._order(axis, x.ndim))
        return x.reshape(self.count, *x.shape[2:])

    def _join_runs(self, x: jax.Array, axis: int) -> jax.Array:
        x = x.reshape(*self._grid, *x.shape[1:])
        x = x.transpose(np.argsort(self._order(axis, x.ndim)))
        return x.reshape(*x.shape[:axis], *self._program.block.shape, *x.shape[axis + 4 :])

    def _cut_rows(self, x: jax.Array, axis: int) -> jax.Array:
        x = x.reshape(*x.shape[:axis], self._grid[0], self._tile.rows, *x.shape[axis + 1 :])
        return jnp.repeat(jnp.moveaxis(x, axis, 0), self._grid[1], axis=0)

    def _copy_shared(self, x: jax.Array) -> jax.Array:
        return lax.broadcast(x, (self.count,))
