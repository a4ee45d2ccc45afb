"""The cells that a box of positions reads, copied with their padding where that is needed.

The loops over a patch then have no edges, so they are short to write and to compile.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from jops.codegen import machine
from jops.codegen.control import grid, loop, when
from jops.codegen.kernel import Kernel
from jops.codegen.values import Index, clip, every, select
from jops.codegen.views import View
from jops.kernels.boxes import Box
from jops.kernels.copying import copy_row, fill
from jops.kernels.walk import Axis
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div

_CELLS_PER_LINE = 4
"""Starting a line costs about as much as copying this many cells."""


@dataclasses.dataclass(frozen=True)
class Span:
    """How a patch holds the cells of `positions` along one axis.

    They are in order, unless long steps make a run for each tap shorter.
    """

    axis: Axis
    positions: int
    copied: bool = True
    spare: int | None = None
    """Cells past the last window that are wanted too. Any number keeps cells in order."""

    @property
    def _in_order(self) -> int:
        least, greatest = self.axis.shifts
        return (
            (self.positions - 1) * self.axis.stride + greatest - least + 1 + (self.spare or 0)
        )

    @property
    def by_tap(self) -> bool:
        runs = self.axis.window.size * self.positions
        return self.copied and self.spare is None and 3 * runs < 2 * self._in_order

    @property
    def size(self) -> int:
        return self.axis.window.size * self.positions if self.by_tap else self._in_order

    @property
    def position_step(self) -> int:
        return 1 if self.by_tap else self.axis.stride

    @property
    def tap_step(self) -> int:
        return self.axis.tap_step * self.positions if self.by_tap else self.axis.cell_step

    def index(self, position: Index, tap: Index) -> Index:
        if self.by_tap:
            return tap * self.positions + position
        return position * self.axis.stride + self.axis.shift(tap) - self.axis.shifts[0]

    def runs(self, start: Index) -> Iterator[tuple[Index, Index, int, int]]:
        """Each run's first index in the patch, its first cell, its count and its step."""
        axis = self.axis
        if not self.by_tap:
            yield 0, start * axis.stride + axis.shifts[0], self.size, 1
            return
        for tap in loop(axis.window.size):
            first = start * axis.stride + axis.shift(tap)
            yield tap * self.positions, first, self.positions, axis.stride

    def cell(self, start: Index, index: Index) -> Index:
        axis = self.axis
        if not self.by_tap:
            return start * axis.stride + axis.shifts[0] + index
        return (start + index % self.positions) * axis.stride + axis.shift(
            index // self.positions
        )


def cells_in(axes: Sequence[Axis], box: Shape) -> int:
    """The size of the patch of a box of `(samples, *positions)`."""
    return box[0] * math.prod(Span(*each).size for each in zip(axes, box[1:], strict=True))


def copying_cost(axes: Sequence[Axis], box: Shape) -> int:
    return cells_in(axes[:-1], box[:-1]) * (Span(axes[-1], box[-1]).size + _CELLS_PER_LINE)


def pitch_for(channels: int) -> int:
    """Whole vectors, but not so round a number that cells share a few sets of a cache."""
    lanes = machine.current().lanes
    pitch = ceil_div(channels, lanes) * lanes
    return pitch + 16 * (pitch % 64 == 0)


CopyLine = Callable[[View, View, tuple[Index, ...]], None]
"""Takes `(cells, channels)` of the source and of the patch, and the index of the latter."""


def copy_line(source: View, target: View, _: object = None) -> None:
    if source.strides == target.strides and _is(source.shape[1], source.strides[0]):
        copy_row(source.merge(0, 2), target.merge(0, 2))
        return
    spare = target.shape[1] % machine.current().lanes == 0
    for cell in loop(source.shape[0]):
        copy_row(source[cell], target[cell], spare)


def _is(size: Index, number: object) -> bool:
    return isinstance(size, int) and size == number


class Patch:
    """With no `pitch`, the floats from one cell to the next, it reads the source in place."""

    def __init__(
        self,
        kernel: Kernel,
        axes: Sequence[Axis],
        box: Shape,
        pitch: int | None,
        spare: Sequence[int | None] | None = None,
    ) -> None:
        each = zip(axes, box[1:], spare or [None] * len(axes), strict=True)
        self.spans = [Span(axis, n, pitch is not None, more) for axis, n, more in each]
        self.shape = (box[0], *(span.size for span in self.spans))
        self._memory = None if pitch is None else kernel.scratch((*self.shape, pitch))

    def read(
        self, source: View, box: Box, copy: CopyLine = copy_line, padding: Index = 0
    ) -> View:
        """`(samples, *cells, channels)` of the source gives the same of the patch."""
        source = source.narrow(0, box.starts[0], box.sizes[0])
        starts = list(zip(self.spans, box.starts[1:], strict=True))
        if self._memory is None:
            for i, (span, start) in enumerate(starts, 1):
                source = source.narrow(i, span.cell(start, 0), span.size)
            return source
        *outer, (last, last_start) = starts
        for sample, *index in grid((box.sizes[0], *self.shape[1:-1])):
            cells = [span.cell(start, i) for (span, start), i in zip(outer, index, strict=True)]
            inside = every(
                (c >= 0) & (c < s.axis.cells) for c, (s, _) in zip(cells, outer, strict=True)
            )
            line = self._memory[sample, *index]
            for place, first, count, step in last.runs(last_start):
                low = select(inside, clip(ceil_div(-first, step), 0, count), count)
                high = clip(ceil_div(last.axis.cells - first, step), low, count)
                for _ in when(high > low):
                    copy(
                        source[sample, *cells].narrow(0, first + low * step, high - low, step),
                        line[place + low : place + high],
                        (sample, *index, place + low),
                    )
                for side in loop(2):
                    start, stop = select(side < 1, 0, high), select(side < 1, low, count)
                    fill(line[place + start : place + stop].merge(0, 2), padding)
        return self._memory[: box.sizes[0], ..., : source.shape[-1]]

    def region(self, source: View, box: Box) -> View:
        """The cells of the source that `read` reads, or none if they are scattered."""
        source = source.narrow(0, box.starts[0], box.sizes[0])
        for i, (span, start) in enumerate(zip(self.spans, box.starts[1:], strict=True), 1):
            axis = span.axis
            step = axis.stride if axis.window.size == 1 else 1
            first = span.cell(start, 0)
            count = span.positions if axis.window.size == 1 else span.size * (not span.by_tap)
            low = clip(ceil_div(-first, step), 0, count)
            high = clip(ceil_div(axis.cells - first, step), low, count)
            source = source.narrow(i, first + low * step, high - low, step)
        return source

    def windows(self, cells: View, counts: Sequence[Index], phase: Sequence[Index]) -> View:
        """`(samples, *positions, *taps, channels)`, with the taps of one phase."""
        for i in reversed(range(len(self.spans))):
            span = self.spans[i]
            taps = span.axis.taps(phase[i])
            cells = cells.narrow(1 + i, span.index(0, taps.first), span.size)
            cells = cells.unfold(
                1 + i, (counts[i], span.position_step), (taps.count, span.tap_step)
            )
        return cells.transpose(0, *range(1, cells.ndim - 1, 2))
