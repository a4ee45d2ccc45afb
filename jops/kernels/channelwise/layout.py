"""How a channelwise kernel cuts its work into blocks of channels, boxes and tiles."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jops.codegen import machine
from jops.codegen.control import grid, loop
from jops.codegen.kernel import Kernel, workers_for
from jops.codegen.records import prefetch
from jops.codegen.values import Index, maximum, minimum, select
from jops.codegen.views import View
from jops.kernels.boxes import CACHE, Box, Boxes, even_piece, items_for
from jops.kernels.channelwise.lanes import Lanes
from jops.kernels.channelwise.lines import Lines, LineTile, longest_spacing
from jops.kernels.patch import Patch, cells_in, copying_cost
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div

_MOST_TILES = 256
_LONGEST_PREFETCHED_STRIDE = 2


def refusal(walk: Walk) -> str | None:
    if walk.axes[-1].spacing > longest_spacing():
        return "its last stride is too long"
    return None


class Row(NamedTuple):
    """One line of targets, and the lines that it reads."""

    target: View
    """`(targets, channels)`."""
    cells: View
    """`(lines, cells, channels)`."""
    weights: View
    """`(lines, taps, channels)`."""


class Layout:
    def __init__(self, name: str, walk: Walk, further_cycles: float = 0) -> None:
        self.walk, self.lanes, self.channels = walk, Lanes(walk), walk.target_shape[-1]
        self.lines, step = Lines(walk.axes[-1], self.lanes.pack), self.lanes.channels
        self.terms = math.prod(walk.geometry.taps) * walk.depth
        cycles = self.lanes.cycles() + further_cycles
        self.kernel = Kernel(name, workers_for(cycles))

        is_packed = self.lines.pack > 1
        self.in_place = self.lines.can_read_in_place and not is_packed
        # The weights of a block, and the cells of a tile, stay in the nearest cache.
        most = CACHE // 32 // self.terms if not self.in_place else CACHE // 8 // self.terms
        self._block = even_piece(self.channels, most, step)
        self.blocks = max((self.channels - step) // self._block + 1, 1)
        self.widest = max(self._block, self.channels - (self.blocks - 1) * self._block)
        self._deepest = self.widest // walk.width * walk.depth
        self.boxes = self._boxes(ceil_div(items_for(cycles, self.kernel.workers), self.blocks))

        unit = 1 if is_packed else machine.current().lanes
        pitch = None if self.in_place else ceil_div(self._deepest, unit) * unit
        spare = [*[None] * (walk.rank - 1), self.lines.pack - 1 or None]
        self._patch = Patch(self.kernel, walk.axes, self.boxes.shape, pitch, spare)
        self.span = self._patch.spans[-1]
        self._tables = [
            self.kernel.table(self.terms // walk.geometry.taps[-1]) for _ in range(2)
        ]

    def _boxes(self, items: int) -> Boxes:
        walk, tile = self.walk, self.lines.positions
        phases = math.prod(walk.phases[:-1])

        def suits(boxes: Boxes) -> bool:
            floats = cells_in(walk.axes, boxes.shape) * self._deepest
            fits = self.in_place or floats <= CACHE // 4 or boxes.size <= 16 * tile
            return fits and boxes.count >= items and boxes.size * phases <= _MOST_TILES * tile

        cost = functools.partial(copying_cost, walk.axes)
        return Boxes(walk.grid, walk.grid).until(suits, cost, (*[1] * walk.rank, tile))

    def block(self, number: Index) -> tuple[Index, Index]:
        """The first channel and the count. The last block takes what is left over."""
        start = number * self._block
        if self.blocks == 1 or self.channels == self.blocks * self._block:
            return start, self.channels // self.blocks
        return start, select(number < self.blocks - 1, self._block, self.channels - start)

    def rows(
        self, source: View, weights: View, target: View, box: Box, channels: tuple[Index, Index]
    ) -> Iterator[tuple[Row, LineTile]]:
        """Each tile of a box. `weights` has only the block's channels, and the others all."""
        walk, (first, count) = self.walk, channels
        source = source.narrow(
            -1, first // walk.width * walk.depth, count // walk.width * walk.depth
        )
        cells = self._patch.read(source, box).unfold(-1, (walk.depth, 1), (source.shape[-1], 1))
        cells = cells.transpose(*range(walk.rank), -2)
        weights = weights.transpose(*range(walk.rank - 1), -2)
        target = target.narrow(0, box.starts[0], box.sizes[0]).narrow(-1, first, count)
        outer, starts = walk.axes[:-1], box.starts[1:-1]
        sizes = [
            minimum(n * a.spacing, a.targets - start * a.spacing) if a.spacing > 1 else n
            for a, start, n in zip(outer, starts, box.sizes[1:], strict=False)
        ]
        for sample, *index in grid((box.sizes[0], *sizes)):
            at = [
                start * a.spacing + i for a, start, i in zip(outer, starts, index, strict=True)
            ]
            row = Row(target[sample, *at], *self._lines_read(cells[sample], weights, at, index))
            for tile in self.lines.tiles(box.starts[-1], box.sizes[-1], self.in_place):
                offset = (tile.start - box.starts[-1]) * self.span.position_step
                here = row._replace(
                    target=row.target[tile.start * self.span.axis.spacing :],
                    cells=row.cells[:, offset:],
                )
                yield here, tile

    def _lines_read(
        self, cells: View, weights: View, targets: Sequence[Index], index: Sequence[Index]
    ) -> tuple[View, View]:
        """Lines of padding are left out."""
        for i, span in enumerate(self._patch.spans[:-1]):
            taps, _ = span.axis.in_data(targets[i])
            first = span.index(index[i] // span.axis.spacing, taps.first)
            cells = cells.narrow(i, first, taps.count, span.tap_step)
            weights = weights.narrow(i, *taps, span.axis.tap_step)
        rank = self.walk.rank
        return cells.flatten(0, rank, self._tables[0]), weights.flatten(
            0, rank, self._tables[1]
        )

    def prefetch(self, row: Row, tile: LineTile) -> None:
        """What the same tile of the next row is the first to read and to write."""
        walk = self.walk
        if walk.rank == 1:
            return
        outer, last = walk.axes[-2:]
        for i, _ in self.lines.slots(tile):
            prefetch(row.target[last.targets + i].address(), level=2)
        if self.in_place and max(outer.stride, last.stride) <= _LONGEST_PREFETCHED_STRIDE:
            cells = row.cells[maximum(row.cells.shape[0] - 1, 0)]
            count = ceil_div(tile.targets * last.stride, last.spacing)
            for line, i in itertools.product(range(outer.stride), range(count)):
                prefetch(cells[(line + 1) * last.cells + i].address(), level=2)

    def vectors(self, count: Index) -> Iterator[tuple[Index, Index]]:
        """Each one's first channel, and how many of its channels the one before had."""
        step = self.lanes.channels
        if self.channels == step:
            yield 0, 0
            return
        for start in loop(0, count, step):
            repeated = 0 if self.channels % step == 0 else maximum(start + step - count, 0)
            yield start - repeated, repeated

    def from_channel(self, row: Row, start: Index) -> Row:
        """Only the vector of channels from `start`."""
        count, walk = self.lanes.pack * self.lanes.channels, self.walk
        return Row(
            row.target.narrow(-1, start, count),
            row.cells[..., start // walk.width * walk.depth :],
            row.weights.narrow(-1, start, count),
        )
