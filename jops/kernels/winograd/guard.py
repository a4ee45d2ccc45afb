"""Gives direct sums to the tiles of floats that are too uneven for their weights."""

import math
from collections.abc import Sequence

from jops.codegen.control import Variable, numbered, when
from jops.codegen.kernel import Kernel
from jops.codegen.values import Index, Value, maximum
from jops.codegen.views import Listing, View
from jops.kernels.boxes import Boxes
from jops.kernels.direct.products import Blocking, Products
from jops.kernels.operands import Operands
from jops.kernels.winograd.cells import MeasuredCells, list_pixels
from jops.kernels.winograd.tiling import Tiling


class Guard:
    """Tiles are measured one by one only if the whole patch is too uneven."""

    def __init__(
        self,
        kernel: Kernel,
        tiling: Tiling,
        cells: MeasuredCells,
        blocking: Blocking,
        boxes: Boxes,
    ) -> None:
        self.cells, self._tiling = cells, tiling
        tiles = math.prod(tiling.counts(tiling.rounded_up(boxes.shape)))
        self._spreads = kernel.scratch((tiles,))
        self._direct = Products(kernel, blocking, boxes.size)
        self._tables = [kernel.table(boxes.size) for _ in range(2)]

    def start(self) -> None:
        """Comes before the first panel of each phase."""
        self._widest, self._is_measured = Variable(self.cells.widest_spread()), Variable(False)

    def redo(
        self,
        windows: View,
        target: View,
        arrays: Operands,
        place: tuple[Index, Sequence[Index], Index],
        tolerance: Value,
    ) -> None:
        """For the group, the phase and the panel in `place`."""
        (group, phase, panel), widest = place, self._widest
        for _ in when(~(self._is_measured.value | (widest.value < tolerance))):
            widest.value, self._is_measured.value = self._measure(target, phase), True
        for _ in when(~(widest.value < tolerance)):
            uneven, outputs = self._uneven(windows, target, tolerance)
            for _ in when(uneven.shape[0] > 0):
                self._direct.write(uneven, outputs, arrays, (group, phase), iter([panel]))

    def _measure(self, target: View, phase: Index) -> Value:
        """Stores the spread of each tile, and gives the widest."""
        widest = Variable(0.0)
        for slot, tile in numbered(self._tiling.counts(target.shape[:-1])):
            spread = self.cells.spread(target.shape[1:-1], phase, tile)
            self._spreads[slot].set(spread)
            widest.value = maximum(spread, widest.value)
        return widest.value

    def _uneven(self, windows: View, target: View, tolerance: Value) -> list[View]:
        """The windows and the targets of the tiles that need direct sums."""
        axes = self._tiling.walk.rank + 1
        lists = [
            Listing(v, 0, axes, t) for v, t in zip((windows, target), self._tables, strict=True)
        ]
        for slot, tile in numbered(self._tiling.counts(target.shape[:-1])):
            for _ in when(~(self._spreads[slot].get() < tolerance)):
                list_pixels(self._tiling, target, tile, lists)
        return [each.view() for each in lists]
