"""The cells of a box of tiles: their transforms, and which tiles are too uneven for those.

A transform spreads the error of a tile's largest cell over the tile. That is harmless while
each window has a cell that is not far smaller.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from jops.codegen import machine
from jops.codegen.control import Variable, grid, loop, pieces, unravel
from jops.codegen.kernel import Kernel
from jops.codegen.values import (
    FLOAT,
    INT32,
    Index,
    Value,
    constant,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    select,
)
from jops.codegen.views import Listing, View
from jops.kernels.boxes import Box
from jops.kernels.copying import fill
from jops.kernels.patch import Patch
from jops.kernels.winograd.matrices import reader, transform, writer
from jops.kernels.winograd.tiling import Tiling
from jops.shapes.layout import Shape

# Sizes are the bits of absolute values, whose order puts infinity and NaN on top.
_ABSOLUTE = 2**31 - 1
# Transforms and squares of values between these neither overflow nor vanish.
_SMALLEST, _LARGEST = 2.0**-60, 2.0**60
_UNROLLED = 9


class Cells:
    """A patch that holds whole tiles."""

    def __init__(self, kernel: Kernel, tiling: Tiling, box: Shape, pitch: int) -> None:
        self._tiling, spare = tiling, [each.spare for each in tiling.axes]
        self.patch = Patch(kernel, tiling.walk.axes, tiling.rounded_up(box), pitch, spare)
        self._between = kernel.scratch((*tiling.points, machine.current().lanes))

    def transform(self, windows: View, tile: Sequence[Index], target: View) -> None:
        """Writes `(*points, folds, chunks, channels of a chunk)` for one tile."""
        tiling, lanes = self._tiling, machine.current().lanes
        windows = tiling.tile(windows, tile)
        for fold in loop(target.shape[2]):
            cells = tiling.cells(windows, fold)
            for start in loop(0, cells.shape[-1], lanes):
                chunk, first = (
                    unravel(start, target.shape[3:]) if target.shape[3] > 1 else (0, start)
                )
                source, points = (
                    cells.narrow(2, start, lanes),
                    target[:, :, fold, chunk].narrow(2, first, lanes),
                )
                transform(
                    tiling.matrices("cells"),
                    reader(source),
                    writer(points),
                    self._between,
                    element=tiling.element,
                )


class MeasuredCells(Cells):
    """With the size of the largest channel in each cell.

    A spread is the largest cell over the largest channel of the weakest window. With
    `by_length`, the first is measured as a vector of channels.
    """

    def __init__(
        self, kernel: Kernel, tiling: Tiling, box: Shape, pitch: int, by_length: bool = False
    ) -> None:
        super().__init__(kernel, tiling, box, pitch)
        self._by_length = by_length
        self._sizes = kernel.scratch((*self.patch.shape, 1 + by_length), INT32)

    def read(self, source: View, box: Box) -> View:
        self._least, self._most = (Variable(constant(n, INT32)) for n in (_ABSOLUTE, 0))
        fill(self._sizes.merge(0, self._sizes.ndim))
        return self.patch.read(source, box, self._copy_and_measure)

    def _copy_and_measure(self, source: View, target: View, first: tuple[Index, ...]) -> None:
        lanes, sizes = machine.current().lanes, self._sizes[first[:-1]][first[-1] :]
        for cell in loop(source.shape[0]):
            largest, square = (Variable(constant(0, each, lanes)) for each in (INT32, FLOAT))
            for start, count in pieces(source.shape[1], lanes):
                vector = source[cell].narrow(0, start, count).load()
                target[cell].narrow(0, start, lanes).store(vector)
                largest.value = maximum(vector.view(INT32) & _ABSOLUTE, largest.value)
                if self._by_length:
                    square.value = multiply_add(vector, vector, square.value)
            size = top = reduce_lanes(largest.value, maximum)
            sizes[cell, 0].set(size)
            if self._by_length:
                length = intrinsic("sqrt", reduce_lanes(square.value, operator.add))
                top = maximum(length.view(INT32), size)
                sizes[cell, 1].set(top)
            self._least.value = minimum(size, self._least.value)
            self._most.value = maximum(top, self._most.value)

    def widest_spread(self) -> Value:
        """No tile of the patch has more."""
        return _spread(self._least.value, self._most.value)

    def spread(
        self, counts: Sequence[Index], phase: Sequence[Index], tile: Sequence[Index]
    ) -> Value:
        tiling, rank = self._tiling, len(counts)
        windows = tiling.tile(self.patch.windows(self._sizes, counts, phase), tile)
        weakest, top = Variable(constant(_ABSOLUTE, INT32)), Variable(constant(0, INT32))
        for output in grid(windows.shape[:rank]):
            weakest.value = minimum(_largest(windows[output][..., 0]), weakest.value)
        for fold in loop(math.prod(tiling.folds)):
            cells = tiling.cells(windows, fold)[..., int(self._by_length)]
            top.value = maximum(_largest(cells), top.value)
        return _spread(weakest.value, top.value)

    def fingerprint(self, windows: View, tile: Sequence[Index]) -> Value:
        """It is the same for equal tiles, and zero for one whose cells are all equal."""
        tiling, lanes = self._tiling, machine.current().lanes
        cells = tiling.cells(tiling.tile(windows, tile), 0).narrow(2, 0, lanes)
        first, total = cells[0, 0].load(), Variable(constant(0, FLOAT, lanes))
        for i in loop(tiling.points[0]):
            row = (cells[i, j].load() - first for j in range(tiling.points[1]))
            total.value = _mixed(total.value, functools.reduce(_mixed, row))
        return reduce_lanes(total.value, _mixed).view(INT32)


def _mixed(a: Value, b: Value) -> Value:
    """With a factor under which no simple pattern cancels."""
    return multiply_add(a, math.pi / 4, b)


def _largest(sizes: View) -> Value:
    """Real data has most tiles measured, so short axes are unrolled."""
    looped, unrolled = list(sizes.shape), list[int]()
    while (
        looped and isinstance(n := looped[-1], int) and 0 < n * math.prod(unrolled) <= _UNROLLED
    ):
        unrolled.insert(0, looped.pop())
    largest = Variable(constant(0, INT32))
    for outer in grid(looped):
        each = (sizes[*outer, *inner].get() for inner in np.ndindex(*unrolled))
        largest.value = maximum(functools.reduce(maximum, each), largest.value)
    return largest.value


def _spread(weakest: Value, top: Value) -> Value:
    """It is infinite for values out of range, and never a NaN."""
    low, high = weakest.view(FLOAT), top.view(FLOAT)
    spread = select((high < _LARGEST) & (low > _SMALLEST), high / low, math.inf)
    return select(high.equals(0), 0.0, spread)


def list_pixels(
    tiling: Tiling, view: View, tile: Sequence[Index], lists: Sequence[Listing]
) -> None:
    """Appends the indices of a tile's targets in `(samples, *positions, ...)`."""
    for output in grid(tiling.tile(view, tile).shape[: len(tiling.axes)]):
        each = zip(tiling.axes, tile[1:], output, strict=True)
        pixel = [tile[0], *(t.start(number) + j * t.gap for t, number, j in each)]
        for listing in lists:
            listing.append(pixel)
