"""The kernel gradient. An item is a block of the gradient, and a share of the tiles."""

import functools
import math
from collections.abc import Sequence

from jops.codegen import machine
from jops.codegen.control import Variable, apart, loop, numbered, when
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import INDEX, INT32, Index, Value, every, select
from jops.codegen.views import Listing, View
from jops.kernels.boxes import Box, Boxes, even_piece, length
from jops.kernels.copying import fill
from jops.kernels.direct.kernel_grad import Products
from jops.kernels.epilogue import Signature
from jops.kernels.gradient_items import Shares, each_box
from jops.kernels.lookahead import Lookahead
from jops.kernels.patch import copying_cost, pitch_for
from jops.kernels.tile import following, panel_for, panel_widths, product, rows_for, vectors_of
from jops.kernels.winograd.cells import MeasuredCells, list_pixels
from jops.kernels.winograd.matrices import reader, transform, writer
from jops.kernels.winograd.tiling import Tiling
from jops.shapes.sizes import ceil_div

_TILES = 64
_ROWS = 32
_FINGERPRINTS = 256
_TOLERANCE = 300
"""For a transform under which errors do not grow, and a sum of one tile."""


class _KernelGrad:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, walk, lanes = tiling, tiling.walk, machine.current().lanes
        self.kernel = kernel = Kernel("winograd_kernel_grad", workers_for(tiling.cycles()))

        def tiles(boxes: Boxes) -> int:
            return math.prod(tiling.counts(tiling.rounded_up(boxes.shape)))

        most = _TILES * (2 if math.prod(tiling.points) <= 16 else 1)
        self.boxes = Boxes(walk.grid, walk.grid).until(
            lambda boxes: tiles(boxes) <= most,
            lambda shape: copying_cost(walk.axes, tiling.rounded_up(shape)),
            tiling.units,
        )
        # Transforms count for more here, since the products are fewer.
        self.shares = Shares.of(walk, kernel.workers, self.boxes.count, 30 / lanes, widest=128)
        self.panel, pitch = panel_for(walk.width, is_tall=True), pitch_for(self.shares.depth)
        self.height = rows_for(self.panel // lanes)
        self.rows = even_piece(self.shares.depth, _ROWS, self.height)
        self.cells = MeasuredCells(
            kernel, tiling, self.boxes.shape, ceil_div(self.shares.depth, lanes) * lanes
        )
        slots, folds = tiles(self.boxes) + ceil_div(self.height, pitch), math.prod(tiling.folds)
        self.inputs = kernel.scratch((*tiling.points, folds, slots, pitch))
        self.outputs = kernel.scratch((*tiling.points, slots, self.panel))
        self.sums = kernel.scratch((*tiling.points, self.rows + self.height + 1, self.panel))
        self.between = kernel.scratch((*tiling.points, lanes))
        self.direct = Products(kernel, self.shares, self.boxes.size)
        self.tables = [kernel.table(self.boxes.size) for _ in range(2)]
        self.lookahead = Lookahead(kernel, ("box",), slots)
        self.even = kernel.table(slots)
        self.fingerprints = kernel.scratch((_FINGERPRINTS,), INT32)

    def write(self, signature: Signature) -> Program:
        walk, phase = self.tiling.walk, [0] * self.tiling.walk.rank
        patch = self.cells.patch
        for arrays, box, column, coming in each_box(
            self.kernel, self.shares, self.boxes, signature
        ):
            self.lookahead.ask(
                "box", patch.region(arrays.source, coming), arrays.targets_of(coming, phase)
            )
            cells, dy = self.cells.read(arrays.source, box), arrays.targets_of(box, phase)
            windows = patch.windows(cells, box.sizes[1:], phase)
            views = zip((windows, dy), self.tables, strict=True)
            uneven = [Listing(view, 0, walk.rank + 1, table) for view, table in views]
            count = self._transform_cells(windows, box, uneven)
            for start in loop(0, dy.shape[-1], self.panel):
                channels = start, length(start, self.panel, dy.shape[-1])
                self._transform_outputs(dy.narrow(-1, *channels))
                self._add(arrays.weights.narrow(-1, *channels), column + start, count)
            windows, dy = (each.view() for each in uneven)
            for _ in when(dy.shape[0] > 0):
                self.direct.add(windows, dy, arrays.weights, column)
        return self.kernel.finish()

    def _transform_cells(self, windows: View, box: Box, uneven: list[Listing]) -> Value:
        """Those of the even tiles, which it counts. The pixels of the others are listed."""
        tiling, tiles = self.tiling, self.even.shape[0]
        tolerance = _TOLERANCE / tiling.error_growth / math.sqrt(tiles)
        is_doubtful, count = self.cells.widest_spread() > tolerance, Variable(0)
        fill(self.fingerprints)
        for slot, tile in numbered(tiling.counts(box.sizes)):
            is_even = Variable(~self._repeats(windows, tile))
            for _ in when(is_doubtful & is_even.value):
                spread = self.cells.spread(box.sizes[1:], [0] * tiling.walk.rank, tile)
                is_even.value = spread <= tolerance
            self.even[slot].set(is_even.value)
            for _ in when(is_even.value):
                self.cells.transform(
                    windows,
                    tile,
                    self.inputs[:, :, :, count.value].unfold(
                        3, (1, 0), (self.inputs.shape[-1], 1)
                    ),
                )
                count.value += 1
            for _ in when(~is_even.value):
                list_pixels(tiling, windows, tile, uneven)
        return count.value

    def _repeats(self, windows: View, tile: Sequence[Index]) -> Value:
        """A pattern that repeats rounds the same way in each tile, so its errors add up."""
        mark = self.cells.fingerprint(windows, tile)
        seen = self.fingerprints[(mark ^ (mark >> 15)).astype(INDEX) & (_FINGERPRINTS - 1)]
        repeats = seen.get().equals(mark) & ~mark.equals(0)
        seen.set(mark)
        return repeats

    def _transform_outputs(self, dy: View) -> None:
        """Those of the even tiles, for one panel."""
        tiling, lanes, count = self.tiling, machine.current().lanes, Variable(0)
        whole = [matrix.shape[1] for matrix in tiling.matrices("outputs")]
        for slot, tile in numbered(tiling.counts(dy.shape[:-1])):
            for _ in when(self.even[slot].get() > 0):
                outputs = tiling.square(tiling.tile(dy, tile))
                for start in loop(0, dy.shape[-1], lanes):
                    some = outputs.narrow(2, start, self._lanes_from(start, dy.shape[-1]))
                    points = writer(self.outputs[:, :, count.value].narrow(2, start, lanes))
                    transform(
                        tiling.matrices("outputs"),
                        functools.partial(_or_zero, some, whole),
                        points,
                        self.between,
                    )
                count.value += 1

    def _lanes_from(self, start: Index, width: Index) -> Index:
        lanes = machine.current().lanes
        return lanes if self.tiling.walk.width % lanes == 0 else length(start, lanes, width)

    def _add(self, dw: View, first_channel: Index, tiles: Index) -> None:
        """A product over the tiles for each point, and the transform of a few rows of them."""
        tiling, lanes, depth = self.tiling, machine.current().lanes, dw.shape[-2]
        for fold in loop(self.inputs.shape[2]):
            live = tiling.live_points(fold, [0] * tiling.walk.rank)
            for first in loop(0, depth, self.rows):
                rows = length(first, self.rows, depth)
                inputs = self.inputs[:, :, fold, :tiles].narrow(-1, first, rows)
                for width in panel_widths(first_channel, self.panel, tiling.walk.width):
                    for _ in apart():
                        self._multiply(inputs.merge(0, 2), width, live)
                taps = tiling.square(tiling.fold(dw, fold))
                matrices = [matrix.T for matrix in tiling.matrices("taps")]
                for row in loop(rows):
                    for start, count in vectors_of(
                        first_channel, dw.shape[-1], tiling.walk.width
                    ):
                        points = reader(self.sums[:, :, row].narrow(2, start, lanes))
                        some = taps[:, :, first + row].narrow(2, start, count)
                        transform(
                            matrices,
                            points,
                            functools.partial(_add_row, some),
                            self.between,
                            taps.shape[0],
                        )

    def _multiply(self, inputs: View, width: int, live: list[Index]) -> None:
        outputs, sums = self.outputs.merge(0, 2), self.sums.merge(0, 2)
        for point in loop(inputs.shape[0]):
            tiles = select(self.tiling.is_live(point, live), inputs.shape[1], 0)
            for row in loop(0, inputs.shape[2], self.height):
                x = inputs[point, :tiles, row:].transpose(1)
                rows = [x[i][None] for i in range(self.height)]
                matrix, passes = outputs[point][None], ceil_div(self.rows, self.height)
                ahead = [
                    self.lookahead.take(rows[0]),
                    *following(matrix, row // self.height, passes, rows[0]),
                    inputs[point + 1, :tiles, row + self.height - 1][None],
                ]
                tile = product(rows, matrix, width, ahead=ahead)
                tile.add_to(sums[point].narrow(0, row, self.height), restart=True)


def _or_zero(outputs: View, whole: list[int], i: Index, j: Index) -> Value:
    """A tile at the end has fewer outputs than a `whole` one."""
    *counts, lanes = outputs.shape
    each = zip((i, j), counts, whole, strict=True)
    exists = every(k < n for k, n, most in each if not (isinstance(n, int) and n == most))
    return outputs[i, j, : select(exists, lanes, 0)].load()


def _add_row(taps: View, row: Index, vectors: list[Value]) -> None:
    for j, vector in enumerate(vectors):
        for _ in when((row < taps.shape[0]) & (j < taps.shape[1])):
            taps[row, j].add(vector)


def write_kernel_grad(tiling: Tiling, signature: Signature) -> Program:
    return _KernelGrad(tiling).write(signature)
