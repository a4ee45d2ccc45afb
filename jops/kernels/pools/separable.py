"""Sums and maxima of windows, in two passes for each line of targets.

The first reduces the lines that it reads to one, in whole vectors whatever the channels.
The second slides along that line, which is then in the nearest cache.
"""

import math
from collections.abc import Sequence
from typing import Literal

from jops.codegen import machine
from jops.codegen.control import grid, loop, numbered
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import FLOAT, INT32, Index, as_value, splat
from jops.codegen.views import View
from jops.kernels.boxes import Boxes, even_piece, items_for
from jops.kernels.copying import fill
from jops.kernels.pools import reductions
from jops.kernels.pools.spans import Reads, reads_of
from jops.shapes.geometry import PoolGeometry

Reduction = Literal["sum", "transposed_sum", "max", "argmax"]
_FLOATS_IN_LINE = 4096


def _slides_as_one(last: Reads) -> bool:
    """At a stride of 1, a line with its padding is one long row, whatever the channels."""
    if not last.axis:
        return False
    w = last.axis.window
    return w.stride == 1 and w.span <= 2 * last.cells + 8 and not (w.overhang and w.high < 0)


class _Pool:
    def __init__(
        self, reduction: Reduction, g: PoolGeometry, batch: int, channels: int, element: str
    ) -> None:
        self.reduction, self.divisor, self.channels = reduction, g.divisor, channels
        *self.outer, self.last = reads = reads_of(g, reduction == "transposed_sum")
        source = (batch, *(each.cells for each in reads), channels)
        target = (batch, *(each.targets for each in reads), channels)
        self.lines = math.prod(each.most for each in self.outer)
        steps = self.lines * self.last.cells / self.last.targets + self.last.most
        cycles = math.prod(target) * steps / 12 + (math.prod(source) + math.prod(target)) / 4
        self.kernel = kernel = Kernel(f"pool_{reduction}", workers_for(cycles))
        self.source = kernel.input(source, element)
        elements = (FLOAT, INT32) if reduction == "argmax" else (FLOAT,)
        self.targets = [kernel.output(target, each) for each in (element, *elements[1:])]

        per_target = max(self.last.cells / self.last.targets, 1) * channels
        most = max(
            int(_FLOATS_IN_LINE / per_target),
            4 * self.last.longest_run(1) * self.last.targets // self.last.cells,
            1,
        )
        whole = Boxes(target[:-1], (*target[:-2], even_piece(target[-2], most)))
        items = items_for(cycles, kernel.workers)
        self.boxes = whole.until(
            lambda boxes: boxes.count >= items,
            lambda shape: math.prod(shape[:-1]) * (shape[-1] + 8),
        )
        self.as_one = _slides_as_one(self.last)
        length = self.last.longest_run(self.boxes.shape[-1])
        length = length if self.as_one else min(length, self.last.cells)
        self.line = [kernel.scratch((length, channels), element) for element in elements]
        self.positions = kernel.scratch((length, channels), INT32)
        self.table, self.starts = kernel.table(self.lines), kernel.scratch((self.lines,), INT32)

    def write(self) -> Program:
        for (number,) in self.kernel.parallel(self.boxes.count):
            (*starts, start), (*sizes, size) = self.boxes[number]
            first, end = self.last.in_data(start, size)
            origin = first
            if self.as_one:
                origin = self.last.of_run(start, size)[0]
                for line, nothing in zip(self.line, self._identities(), strict=False):
                    fill(line.merge(0, 2), nothing)
            if self.reduction == "argmax":
                for cell in loop(first, end):
                    fill(
                        self.positions[cell - first],
                        splat(as_value(cell).astype(INT32), machine.current().lanes),
                    )
            for offsets in grid(sizes):
                index = [a + b for a, b in zip(starts, offsets, strict=True)]
                lines = [each[first - origin : end - origin].merge(0, 2) for each in self.line]
                self._reduce_lines(index, first, end, lines)
                self._slide(
                    [each[*index].narrow(0, start, size) for each in self.targets],
                    start,
                    origin,
                )
        return self.kernel.finish()

    def _identities(self) -> tuple[float, ...]:
        return (0,) if "sum" in self.reduction else (-math.inf, reductions.NO_KEY)

    def _reduce_lines(
        self, index: Sequence[Index], first: Index, end: Index, lines: Sequence[View]
    ) -> None:
        rank, spans = (
            len(self.outer),
            [r.of(i) for r, i in zip(self.outer, index[1:], strict=True)],
        )
        rows = self.source[index[0]][..., first:end, :].merge(rank, rank + 2)
        for axis, cells in enumerate(spans):
            rows = rows.narrow(axis, *cells)
        rows = rows.flatten(0, rank, self.table)
        if "sum" in self.reduction:
            reductions.total(rows, lines[0], self.lines)
        elif self.reduction == "max":
            reductions.maximum(rows, lines[0])
        else:
            for number, taps in numbered([cells.count for cells in spans]):
                position: Index = 0
                for reads, cells, tap in zip(self.outer, spans, taps, strict=True):
                    position = position * reads.cells + cells.first + tap * cells.step
                self.starts[number].set(position * self.last.cells)
            reductions.first_maximum(rows, self.starts, self.positions.merge(0, 2), lines)

    def _slide(self, targets: Sequence[View], start: Index, origin: Index) -> None:
        axis, size = self.last.axis, targets[0].shape[0]
        if self.as_one and axis:
            taps = (axis.window.size, axis.cell_step * self.channels)
            rows = [
                each.merge(0, 2).unfold(0, taps, (size * self.channels, 1))
                for each in self.line
            ]
            self._reduce(rows, [each.merge(0, 2) for each in targets])
            return
        for i in loop(size):
            first, count, step = self.last.of(start + i)
            rows = [each.narrow(0, first - origin, count, step) for each in self.line]
            self._reduce(rows, [each[i] for each in targets])

    def _reduce(self, rows: Sequence[View], targets: Sequence[View]) -> None:
        if "sum" in self.reduction:
            reductions.total(rows[0], targets[0], self.last.most, self.divisor)
        elif self.reduction == "max":
            reductions.maximum(rows[0], targets[0])
        else:
            reductions.winners(rows, targets)


def write(
    reduction: Reduction, g: PoolGeometry, batch: int, channels: int, element: str = FLOAT
) -> Program:
    return _Pool(reduction, g, batch, channels, element).write()
