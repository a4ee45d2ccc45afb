"""Runs a lowering a block at a time, so that its temporaries stay in cache."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.lowerings import cells
from jops.lowerings.cells import Index, along, count_to
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static, ceil_div


@dataclasses.dataclass(frozen=True)
class Block:
    """A box in a grid of `(batch, *positions)`. One that `overhangs` may pass its end."""

    starts: Sequence[Index]
    shape: Shape
    overhangs: bool = False

    def read(self, x: jax.Array, indices: Sequence[Index], **options: Any) -> jax.Array:
        """`cells.read`, for this block's examples."""
        return cells.read(x, indices, examples=self.examples(x), **options)

    def numbers(self, batch: int) -> Index:
        """Those of its examples, with -1 past the end of the batch."""
        numbers = count_to(self.shape[0]) + self.starts[0]
        return cells.within(batch, numbers) if self.overhangs else numbers

    def examples(self, x: jax.Array) -> Index:
        if self.shape[0] == x.shape[0]:
            return None
        return self.numbers(x.shape[0])

    def positions(self, rank: int | None = None) -> list[Index]:
        """Its positions along each spatial axis, laid along the first of `rank` axes."""
        rank = rank or len(self.shape) - 1
        return [
            along(count_to(size) + start, axis, rank)
            for axis, (start, size) in enumerate(
                zip(self.starts[1:], self.shape[1:], strict=True)
            )
        ]


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A grid of `(batch, *positions)`, cut into boxes of one shape."""

    grid: Shape
    box: Shape

    @classmethod
    def of_at_most(cls, limit: int, grid: Shape) -> "Blocks":
        """Cuts leading axes first."""
        box = list(grid)
        for axis, n in enumerate(grid):
            room = max(limit // math.prod(grid[axis + 1 :]), 1)
            box[axis] = _piece(n, room) if are_static(n) else 1
            if math.prod(box) <= limit:
                break
        return cls(grid, tuple(box))

    @property
    def count(self) -> int:
        return math.prod(self._counts())

    def _counts(self) -> list[int]:
        return list(map(ceil_div, self.grid, self.box))

    def _starts(self, number: Index) -> list[Index]:
        starts: list[Index] = []
        for count, size in zip(self._counts()[::-1], self.box[::-1], strict=True):
            if count == 1:
                starts.append(0)
            else:
                divisor = jnp.asarray(count, np.int32)
                starts.append(lax.rem(number, divisor) * size)
                number = lax.div(number, divisor)
        return starts[::-1]

    def _loop(self, step: Callable[[list[Index], Any], Any], initial: Any) -> Any:
        return lax.fori_loop(
            np.int32(0),
            jnp.asarray(self.count, np.int32),
            lambda number, so_far: step(self._starts(number), so_far),
            initial,
        )

    def map(
        self, part: Callable[[Block], jax.Array], shape: Shape, dtype: np.dtype
    ) -> jax.Array:
        """Assembles an array of `shape`, whose leading axes are multiples of the grid."""
        if self.box == self.grid:
            return part(Block([0] * len(self.box), self.box))

        def write(starts: list[Index], out: jax.Array) -> jax.Array:
            # A last block that would not fit overlaps the one before it.
            starts = [
                start if n % size == 0 else jnp.minimum(start, n - size)
                for start, n, size in zip(starts, self.grid, self.box, strict=True)
            ]
            corner = [
                start * (extent // n)
                for start, extent, n in zip(starts, shape, self.grid, strict=False)
            ]
            corner += [0] * (len(shape) - len(corner))
            return lax.dynamic_update_slice(
                out,
                part(Block(starts, self.box)),
                [jnp.asarray(start, np.int32) for start in corner],
                allow_negative_indices=False,
            )

        return self._loop(write, jnp.zeros(shape, dtype))

    def sum(
        self, part: Callable[[Block], jax.Array], shape: Shape, dtype: np.dtype
    ) -> jax.Array:
        """Adds up the parts. Positions beyond the grid must add nothing."""
        if self.box == self.grid:
            return part(Block([0] * len(self.box), self.box))
        overhangs = any(n % size != 0 for n, size in zip(self.grid, self.box, strict=True))

        def add(starts: list[Index], sums: Any) -> Any:
            # Kahan's compensation, so that the sum of many blocks does not drift.
            total, lost = sums
            term = part(Block(starts, self.box, overhangs)) + lost
            return total + term, jnp.nan_to_num(
                term - (total + term - total), posinf=0, neginf=0
            )

        return self._loop(add, (jnp.zeros(shape, dtype),) * 2)[0]


def _piece(n: int, room: int) -> int:
    """A piece of at most `room` that divides `n`, or nearly does."""
    even = ceil_div(n, ceil_div(n, room))
    for size in range(min(room, n), even * 2 // 3, -1):
        if n % size == 0:
            return size
    return even
