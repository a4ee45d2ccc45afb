"""How a channelwise kernel lays channels in lanes, and reads its source.

A lane holds one channel of the target. If a group has several, the patch has a copy of each
of the group's source channels for each of them, and those copies count as further taps.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jops.codegen import machine
from jops.codegen.control import grid, loop
from jops.codegen.kernel import Kernel, workers_for
from jops.codegen.values import Index, maximum, minimum, select, splat
from jops.codegen.views import View
from jops.kernels.boxes import CACHE, Box, Boxes, even_piece, items_for
from jops.kernels.channelwise.lines import Lines, LineTile, longest_spacing
from jops.kernels.patch import Patch, cells_in, copy_line, copying_cost
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div

_MOST_TILES = 256


def refusal(walk: Walk) -> str | None:
    if walk.axes[-1].spacing > longest_spacing():
        return "its last stride is too long"
    return None


def pack_for(walk: Walk) -> int:
    """How many neighbouring targets one vector holds."""
    last = walk.axes[-1]
    if last.window.stride > 1 or last.window.dilation > 64:
        return 1
    return max(min(machine.current().lanes // walk.target_shape[-1], last.targets), 1)


class Row(NamedTuple):
    """One line of targets, and the lines that it reads."""

    target: View
    """`(targets, channels)`."""
    cells: View
    """`(lines, cells, channels)`."""
    weights: View
    """`(lines, taps, channels)`."""


class Layout:
    def __init__(self, name: str, walk: Walk) -> None:
        self.walk, lanes = walk, machine.current().lanes
        self.lines, self.channels = Lines(walk.axes[-1], pack_for(walk)), walk.target_shape[-1]
        self.terms = math.prod(walk.geometry.taps) * walk.depth
        vectors = math.prod(walk.grid) * ceil_div(self.channels, lanes) / self.lines.pack
        floats = math.prod(walk.source_shape) + math.prod(walk.target_shape)
        cycles = vectors * self.terms / 2 + floats / 4
        self.kernel = Kernel(name, workers_for(cycles))

        self._repeats = walk.depth * walk.width > 1
        is_packed = self.lines.pack > 1
        self.in_place = self.lines.can_read_in_place and not self._repeats and not is_packed
        # The weights of a block, and the cells of a tile, stay in the nearest cache.
        most = CACHE // 32 // self.terms if not self.in_place else CACHE // 8 // self.terms
        unit = (
            math.lcm(lanes, walk.width)
            if walk.width <= 4 or lanes % walk.width == 0
            else walk.width * ceil_div(2 * lanes, walk.width)
        )
        self._block = even_piece(self.channels, most, unit)
        self.blocks = max((self.channels - lanes) // self._block + 1, 1)
        self.widest = max(self._block, self.channels - (self.blocks - 1) * self._block)
        self.boxes = self._boxes(ceil_div(items_for(cycles, self.kernel.workers), self.blocks))

        pitch = self.channels if is_packed else ceil_div(self.widest, lanes) * lanes
        spare = [*[None] * (walk.rank - 1), self.lines.pack - 1 or None]
        self._patch = Patch(
            self.kernel,
            walk.axes,
            self.boxes.shape,
            None if self.in_place else pitch,
            spare,
            walk.depth,
        )
        self.span = self._patch.spans[-1]
        self._tables = [
            self.kernel.table(self.terms // walk.geometry.taps[-1]) for _ in range(2)
        ]

    def _boxes(self, items: int) -> Boxes:
        walk, tile = self.walk, self.lines.positions
        phases = math.prod(walk.phases[:-1])

        def suits(boxes: Boxes) -> bool:
            floats = cells_in(walk.axes, boxes.shape) * self.widest * walk.depth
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
        copy = functools.partial(_copy_repeating, walk) if self._repeats else copy_line
        cells = self._patch.read(source, box, copy)
        if walk.depth == 1:
            cells = cells.unfold(-2, (1, 0), (cells.shape[-2], 1))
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

    def vectors(self, count: Index) -> Iterator[tuple[Index, int, Index]]:
        """Each one's first channel, its channels, and how many of those the one before had."""
        lanes = machine.current().lanes
        if self.channels <= lanes:
            yield 0, self.channels, 0
            return
        is_whole = self.channels % lanes == 0 and self._block % lanes == 0
        for start in loop(0, count, lanes):
            repeated = 0 if is_whole else maximum(start + lanes - count, 0)
            yield start - repeated, lanes, repeated


def _copy_repeating(walk: Walk, source: View, target: View, _: object) -> None:
    """`(cells, groups * depth) -> (depth, cells, groups * width)`.

    Each store may run on into the next group, which then overwrites it.
    """
    target = target if walk.depth > 1 else target[None]
    lanes = min(1 << (walk.width - 1).bit_length(), machine.current().lanes)
    source = source.split(1, walk.depth)
    for cell in loop(source.shape[0]):
        for group in loop(source.shape[1]):
            values, places = source[cell, group], target[:, cell, group * walk.width :]
            for i in range(walk.depth) if walk.depth <= lanes + 4 else loop(walk.depth):
                for start in loop(0, walk.width, lanes):
                    places[i].narrow(0, start, lanes).store(splat(values[i].get(), lanes))
