"""The windows of an array as the rows of a matrix, and the transpose of that."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.lowerings import cells
from jops.lowerings.blocks import Block
from jops.lowerings.cells import Index
from jops.lowerings.conv import costs
from jops.lowerings.conv.products import by_group
from jops.lowerings.sliding import line_starts, padded_lines
from jops.lowerings.stages import staged
from jops.lowerings.taps import over_taps
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Window

_WIDE = 32


@dataclasses.dataclass(frozen=True)
class Unfolding:
    """Takes `(N, *sizes, groups * width)` to `(groups, N * positions, taps * width)`."""

    sizes: Shape
    windows: tuple[Window, ...]
    groups: int
    width: int

    @property
    def positions(self) -> Shape:
        return tuple(map(Window.output_size, self.windows, self.sizes))

    @property
    def taps(self) -> Shape:
        return tuple(window.size for window in self.windows)

    @property
    def columns(self) -> int:
        return math.prod(self.taps) * self.width

    @property
    def is_plain(self) -> bool:
        return all(window == Window(1) for window in self.windows)

    @property
    def is_a_view(self) -> bool:
        """Whether the windows lie one after another in memory, and cover the array."""
        *leading, last = self.windows
        return (
            all(window == Window(1) for window in leading)
            and last == Window(last.size, last.size)
            and self.sizes[-1] % last.size == 0
        )

    @property
    def joins_taps(self) -> bool:
        """Whether the taps along the last axis are better copied as one row."""
        padded = math.prod(map(Window.padded, self.windows, self.sizes))
        copied = math.prod((*self.positions, *self.taps))
        *leading, last = self.windows
        narrow = self.width < (_WIDE if any(v.size > 1 for v in leading) else _WIDE // 4)
        adjacent = self.groups == 1 and last.dilation == 1 and last.size > 1
        return narrow and adjacent and padded <= 2 * max(math.prod(self.sizes), copied)

    def cost(self, rows: int, is_read: bool) -> float:
        """Of `reader`, or else of `overlap_add`, for a matrix with this many rows."""
        if self.is_a_view and self.groups == 1:
            return 0
        joined = self.taps[-1] if self.joins_taps and is_read else 1
        copies = rows * math.prod(self.taps) / joined
        return copies * costs.gathered(joined * self.width // 2) + min(joined, 2) * costs.STAGE

    def reader(self, x: jax.Array) -> Callable[[Block], jax.Array]:
        """Gives the matrix for a block of positions."""
        gather = self._joined_rows(x) if self.joins_taps else self._rows(x)

        def matrix(block: Block) -> jax.Array:
            if self.is_a_view and block.shape == (x.shape[0], *self.positions):
                return by_group(x.reshape(-1, self.taps[-1], x.shape[-1]), self.groups, 1)
            return staged(lambda: gather(block)).reshape(self.groups, -1, self.columns)

        return matrix

    def _rows(self, x: jax.Array) -> Callable[[Block], jax.Array]:
        rank = 2 * len(self.sizes)
        taps = cells.grid(self.taps, rank)

        def gather(block: Block) -> jax.Array:
            sources = map(cells.source, self.windows, self.sizes, block.positions(rank), taps)
            rows = block.read(x, list(sources))
            if self.groups == 1:
                return rows
            rows = rows.reshape(*rows.shape[:-1], self.groups, self.width)
            return lax.collapse(jnp.moveaxis(rows, -2, 0), 1, 3)

        return gather

    def _joined_rows(self, x: jax.Array) -> Callable[[Block], jax.Array]:
        # Rows of few channels are slow to copy one by one. With the padding in place,
        # all taps along the last axis are one longer row.
        rank = 2 * len(self.sizes) - 1
        lines = padded_lines(x, self.windows)
        taps = [*cells.grid(self.taps[:-1], rank), 0]

        def gather(block: Block) -> jax.Array:
            positions = block.positions(rank)
            starts = line_starts(self.windows, positions, taps, self.width)
            rows = cells.gather(
                lines, starts, block.examples(x), (), self.taps[-1] * self.width
            )
            if not block.overhangs:
                return rows
            examples = cells.along(block.numbers(x.shape[0]), 0, rank + 1)
            beyond = cells.missing([examples, *map(cells.within, self.positions, positions)])
            return jnp.where(beyond[..., None], np.zeros((), x.dtype), rows)

        return gather

    def reach(self, box: Shape) -> Shape:
        """The most positions whose windows reach a box of `(examples, *cells)`."""
        counts = [
            count if size == n else min(ceil_div(size + window.span - 1, window.stride), count)
            for window, n, count, size in zip(
                self.windows, self.sizes, self.positions, box[1:], strict=True
            )
        ]
        return (box[0], *counts)

    def reaching(self, block: Block) -> Block:
        """The positions whose windows reach a block of cells."""
        starts, shape = list(block.starts[:1]), self.reach(block.shape)
        for window, count, start, size in zip(
            self.windows, self.positions, block.starts[1:], shape[1:], strict=True
        ):
            earliest = ceil_div(start + window.low - window.span + 1, window.stride)
            starts.append(0 if size == count else jnp.clip(earliest, 0, count - size))
        return Block(starts, shape)

    def overlap_add(self, matrix: jax.Array, block: Block) -> jax.Array:
        """A block of cells, each the sum of its entries in the rows that reach it."""
        halo, shape = self.reaching(block), (*block.shape, self.groups * self.width)
        if self.is_a_view and math.prod(halo.shape) * self.taps[-1] == math.prod(block.shape):
            return matrix.reshape(self.groups, -1, self.width).swapaxes(0, 1).reshape(shape)

        def total() -> jax.Array:
            rows = matrix.reshape(self.groups, *halo.shape, *self.taps, self.width)
            rows = lax.collapse(jnp.moveaxis(rows, 0, -2), -2)

            def term(slots: Sequence[Index]) -> jax.Array:
                readers = map(cells.reader, self.windows, self.sizes, block.positions(), slots)
                positions, taps = zip(*readers, strict=True)
                local = [
                    cells.only(position >= 0, position - first)
                    for position, first in zip(positions, halo.starts[1:], strict=True)
                ]
                return cells.read(rows, [*local, *taps])

            sums = over_taps(term, list(map(Window.reach, self.windows, self.sizes)))
            return sums.reshape(*block.shape, self.groups, self.width)

        return staged(total).reshape(shape)
