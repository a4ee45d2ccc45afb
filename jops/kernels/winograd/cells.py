"""The cells of a box of tiles: their transforms, and which tiles are too uneven for those.

A transform spreads the error of a tile's largest cell over the tile. That is harmless while
each window has a cell that is not far smaller.
"""

import math
from collections.abc import Sequence

from jops.codegen import machine
from jops.codegen.control import Variable, grid, loop, pieces, unravel
from jops.codegen.kernel import Kernel
from jops.codegen.values import (
    FLOAT,
    INT32,
    Index,
    Value,
    constant,
    maximum,
    minimum,
    reduce_lanes,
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
# Transforms of values between these neither overflow nor vanish.
_SMALLEST, _LARGEST = 2.0**-80, 2.0**60


class Cells:
    """A patch, and the size of the largest channel in each of its cells."""

    def __init__(self, kernel: Kernel, tiling: Tiling, box: Shape, pitch: int) -> None:
        self._tiling, spare = tiling, [each.spare for each in tiling.axes]
        self.patch = Patch(kernel, tiling.walk.axes, tiling.rounded_up(box), pitch, spare)
        self._sizes = kernel.scratch((*self.patch.shape, 1), INT32)
        self._between = kernel.scratch((*tiling.points, machine.current().lanes))

    def read(self, source: View, box: Box) -> View:
        self._least, self._most = (Variable(constant(n, INT32)) for n in (_ABSOLUTE, 0))
        fill(self._sizes.merge(0, self._sizes.ndim))
        return self.patch.read(source, box, self._copy_and_measure)

    def _copy_and_measure(self, source: View, target: View, first: tuple[Index, ...]) -> None:
        lanes, sizes = machine.current().lanes, self._sizes[first[:-1]][first[-1] :]
        for cell in loop(source.shape[0]):
            largest = Variable(constant(0, INT32, lanes))
            for start, count in pieces(source.shape[1], lanes):
                vector = source[cell].narrow(0, start, count).load()
                target[cell].narrow(0, start, lanes).store(vector)
                largest.value = maximum(vector.view(INT32) & _ABSOLUTE, largest.value)
            size = reduce_lanes(largest.value, maximum)
            sizes[cell].set(size)
            self._least.value = minimum(size, self._least.value)
            self._most.value = maximum(size, self._most.value)

    def may_be_uneven(self, tolerance: Value | float) -> Value:
        """If not, every tile of the patch is even."""
        return ~_is_even(self._least.value, self._most.value, tolerance)

    def is_even(
        self,
        counts: Sequence[Index],
        phase: Sequence[Index],
        tile: Sequence[Index],
        tolerance: Value | float,
    ) -> Value:
        """Whether no cell is more than `tolerance` times the largest in any one window."""
        tiling, rank = self._tiling, len(counts)
        windows = tiling.tile(self.patch.windows(self._sizes, counts, phase), tile)
        weakest, top = Variable(constant(_ABSOLUTE, INT32)), Variable(constant(0, INT32))
        for output in grid(windows.shape[:rank]):
            weakest.value = minimum(_largest(windows[output]), weakest.value)
        for fold in loop(math.prod(tiling.folds)):
            top.value = maximum(_largest(tiling.cells(windows, fold)), top.value)
        return _is_even(weakest.value, top.value, tolerance)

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
                    tiling.matrices("cells"), reader(source), writer(points), self._between
                )


def _largest(sizes: View) -> Value:
    largest = Variable(constant(0, INT32))
    for index in grid(sizes.shape):
        largest.value = maximum(sizes[index].get(), largest.value)
    return largest.value


def _is_even(weakest: Value, top: Value, tolerance: Value | float) -> Value:
    low, high = weakest.view(FLOAT), top.view(FLOAT)
    is_in_range = (high < _LARGEST) & ((low > _SMALLEST) | high.equals(0))
    return is_in_range & (high <= low * tolerance) & (low.like(tolerance) > 0)


def list_pixels(
    tiling: Tiling, view: View, tile: Sequence[Index], lists: Sequence[Listing]
) -> None:
    """Appends the indices of a tile's targets in `(samples, *positions, ...)`."""
    for output in grid(tiling.tile(view, tile).shape[: len(tiling.axes)]):
        each = zip(tiling.axes, tile[1:], output, strict=True)
        pixel = [tile[0], *(t.start(number) + j * t.gap for t, number, j in each)]
        for listing in lists:
            listing.append(pixel)
