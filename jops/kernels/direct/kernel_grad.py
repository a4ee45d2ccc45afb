"""The kernel gradient. An item is a block of the gradient, and a share of the pixels."""

import dataclasses
import functools
import itertools
import math

from jops.codegen import machine
from jops.codegen.control import loop
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import Index, minimum
from jops.codegen.views import View
from jops.kernels.boxes import CACHE, Boxes, even_piece, length
from jops.kernels.copying import fill, pack
from jops.kernels.direct.across import cycles
from jops.kernels.operands import Operands
from jops.kernels.partial_sums import PartialSums
from jops.kernels.patch import Patch, cells_in, copying_cost, pitch_for
from jops.kernels.tile import LONGEST_SUM, panel_for, panel_widths, product, rows_for
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div

_PIXELS = 256


@dataclasses.dataclass(frozen=True)
class Shares:
    """An item takes `depth` by `width` channels of a group, and one part of the boxes."""

    walk: Walk
    depth: int
    width: int
    parts: int

    @classmethod
    def of(cls, walk: Walk, workers: int, boxes: int, reading: float, widest: int) -> "Shares":
        """Those that end soonest. `reading` is the cycles to prepare a channel of a pixel."""
        lanes, panel = machine.current().lanes, panel_for(walk.width)
        pixels, taps = math.prod(walk.grid), walk.most_taps

        def time(shares: Shares) -> float:
            block = taps * shares.depth * shares.width
            # A block that leaves the cache is read and written again for each box.
            slowness = 1.1 if block > CACHE // 2 and boxes > shares.parts else 1
            per_pixel = slowness * block / (2 * lanes) + reading * (shares.depth + shares.width)
            item = per_pixel * pixels * ceil_div(boxes, shares.parts) / boxes
            item += block / (2 if shares.parts > 1 else 8)
            # A thread may start late, which more items make up for.
            return item * (ceil_div(math.prod(shares.counts), workers) + 0.2 * (workers > 1))

        depths = {even_piece(walk.depth, min(2 * lanes << i, widest), lanes) for i in range(7)}
        padded = ceil_div(walk.width, panel) * panel
        widths = {even_piece(padded, min(panel << i, widest), panel) for i in range(6)}
        parts = {min(ceil_div(workers * n, 8), boxes) for n in (1, 2, 4, 8, 16, 32)} | {1}
        options = itertools.product(sorted(depths), sorted(widths), sorted(parts))
        return min((cls(walk, *each) for each in options), key=time)

    @property
    def counts(self) -> tuple[int, int, int, int]:
        walk = self.walk
        return (
            self.parts,
            walk.groups,
            ceil_div(walk.depth, self.depth),
            ceil_div(walk.width, self.width),
        )

    def block(self, operands: Operands, group: Index, row: Index, column: Index) -> Operands:
        """The channels of one item."""
        arrays, walk = operands.group(group), self.walk
        rows = row * self.depth, length(row * self.depth, self.depth, walk.depth)
        columns = column * self.width, length(column * self.width, self.width, walk.width)
        return dataclasses.replace(
            arrays,
            source=arrays.source.narrow(-1, *rows),
            weights=arrays.weights.narrow(-2, *rows).narrow(-1, *columns),
            target=arrays.target.narrow(-1, *columns),
        )


class Products:
    """Direct sums over a list of pixels."""

    def __init__(self, kernel: Kernel, shares: Shares, pixels: int) -> None:
        self._shares, self._panel = shares, panel_for(shares.walk.width)
        self._pixels = even_piece(pixels, LONGEST_SUM)
        self._packed = kernel.scratch((self._pixels, self._panel))
        self._tables = [kernel.table(shares.walk.most_taps * shares.depth) for _ in range(2)]

    def add(self, windows: View, dy: View, dw: View, column: Index) -> None:
        """Takes `(pixels, *taps, depth)`, `(pixels, width)` and the block in that `column`."""
        shares, panel, axes = self._shares, self._panel, self._shares.walk.rank + 1
        windows = windows.flatten(1, 1 + axes, self._tables[0])
        dw = dw.flatten(0, axes, self._tables[1])
        for first in loop(0, dy.shape[0], self._pixels):
            count = minimum(self._pixels, dy.shape[0] - first)
            for start in loop(0, dy.shape[1], panel):
                some = dy.narrow(0, first, count).narrow(
                    1, start, length(start, panel, dy.shape[1])
                )
                pack(some, self._packed)
                for width in panel_widths(
                    column * shares.width + start, panel, shares.walk.width
                ):
                    x = windows.narrow(0, first, count).transpose(1)
                    _add_panel(x, self._packed, dw.narrow(1, start, width))


def _add_panel(x: View, dy: View, dw: View) -> None:
    """`dw += x @ dy`."""
    count, width = x.shape[0], dw.shape[1]
    height = rows_for(ceil_div(width, machine.current().lanes))
    for first in loop(0, count, height):
        rows = [x[minimum(first + i, count - 1) if i else first] for i in range(height)]
        product([row[None] for row in rows], dy[None], width).add_to(
            dw.narrow(0, first, count - first)
        )


def write_kernel_grad(walk: Walk) -> Program:
    kernel = Kernel("direct_kernel_grad", workers_for(cycles(walk)))
    operands, lanes = Operands.of_kernel_grad(kernel, walk), machine.current().lanes

    def fits(boxes: Boxes) -> bool:
        floats = cells_in(walk.axes, boxes.shape) * min(walk.depth, 8 * lanes)
        return boxes.size <= _PIXELS and (floats <= CACHE // 4 or boxes.size <= _PIXELS // 4)

    boxes = Boxes(walk.grid, walk.grid).until(fits, functools.partial(copying_cost, walk.axes))
    shares = Shares.of(walk, kernel.workers, boxes.count, reading=3 / lanes, widest=512)
    pitch = None
    if walk.depth >= lanes:
        pitch = pitch_for(shares.depth)
    elif any(axis.is_padded for axis in walk.axes):
        pitch = walk.depth
    patch, products = (
        Patch(kernel, walk.axes, boxes.shape, pitch),
        Products(kernel, shares, boxes.size),
    )
    sums = PartialSums(kernel, operands.weights, shares.parts, boxes.count)
    tables, phase = [kernel.table(boxes.size) for _ in range(2)], [0] * walk.rank

    for part, group, row, column in kernel.parallel(*shares.counts):
        arrays = shares.block(
            dataclasses.replace(operands, weights=sums[part]), group, row, column
        )
        fill(arrays.weights)
        for number in sums.boxes(part):
            box = boxes[number]
            windows = patch.windows(patch.read(arrays.source, box), box.sizes[1:], phase)
            products.add(
                windows.flatten(0, walk.rank + 1, tables[0]),
                arrays.targets_of(box, phase).flatten(0, walk.rank + 1, tables[1]),
                arrays.weights,
                column,
            )
    sums.add_up()
    return kernel.finish()
