"""The kernel gradient. An item is a block of the gradient, and a share of the pixels."""

import functools

from jops.codegen import machine
from jops.codegen.control import apart, loop
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import FLOAT, Index, minimum
from jops.codegen.views import View
from jops.kernels.boxes import CACHE, Boxes, even_piece, length
from jops.kernels.copying import pack
from jops.kernels.direct.across import cycles
from jops.kernels.epilogue import Signature
from jops.kernels.gradient_items import Shares, each_box
from jops.kernels.lookahead import Lookahead
from jops.kernels.patch import Patch, cells_in, copying_cost, pitch_for
from jops.kernels.tile import LONGEST_SUM, panel_for, panel_widths, product, rows_for
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div

_PIXELS = 256


class Products:
    """Direct sums over a list of pixels."""

    def __init__(
        self,
        kernel: Kernel,
        shares: Shares,
        pixels: int,
        words: str | None = None,
        lookahead: Lookahead | None = None,
    ) -> None:
        self._words, self._lookahead = words, lookahead
        self._shares, self._panel = shares, panel_for(shares.walk.width, is_tall=True)
        self._pixels = even_piece(pixels, LONGEST_SUM)
        self._packed = kernel.scratch((self._pixels, self._panel))
        self._tables = [kernel.table(shares.walk.most_taps * shares.depth) for _ in range(2)]

    def add(self, windows: View, dy: View, dw: View, column: Index) -> None:
        """Takes `(pixels, *taps, depth)`, `(pixels, width)` and the block from `column` on."""
        walk, panel = self._shares.walk, self._panel
        windows = windows.flatten(1, walk.rank + 2, self._tables[0])
        dw = dw.flatten(0, walk.rank + 1, self._tables[1])
        for first in loop(0, dy.shape[0], self._pixels):
            pixels = first, minimum(self._pixels, dy.shape[0] - first)
            for start in loop(0, dy.shape[1], panel):
                columns = start, length(start, panel, dy.shape[1])
                pack(dy.narrow(0, *pixels).narrow(1, *columns), self._packed)
                x = windows.narrow(0, *pixels).transpose(1)
                for width in panel_widths(column + start, panel, walk.width):
                    for _ in apart():
                        self._add_panel(x, dw.narrow(1, start, width))

    def _add_panel(self, x: View, dw: View) -> None:
        count, width = dw.shape
        height = rows_for(ceil_div(width, machine.current().lanes))
        for first in loop(0, count, height):
            # The rows of a last tile that are not needed repeat the last.
            rows = [
                x[minimum(first + i, count - 1) if i else first][None] for i in range(height)
            ]
            ahead = [self._lookahead.take(rows[0])] if self._lookahead else []
            product(rows, self._packed[None], width, self._words, ahead).add_to(
                dw.narrow(0, first, count - first)
            )


def write_kernel_grad(walk: Walk, signature: Signature) -> Program:
    kernel, lanes = (
        Kernel("direct_kernel_grad", workers_for(cycles(walk))),
        machine.current().lanes,
    )

    def fits(boxes: Boxes) -> bool:
        floats = cells_in(walk.axes, boxes.shape) * min(walk.depth, 8 * lanes)
        pixels = _PIXELS if min(walk.depth, 512) + min(walk.width, 512) <= 256 else _PIXELS // 2
        return boxes.size <= pixels and (floats <= CACHE // 4 or boxes.size <= _PIXELS // 4)

    boxes = Boxes(walk.grid, walk.grid).until(fits, functools.partial(copying_cost, walk.axes))
    shares = Shares.of(walk, kernel.workers, boxes.count, reading=3 / lanes, widest=512)
    is_copied = any(axis.is_padded for axis in walk.axes) or signature.source != FLOAT
    # In place, the cells of a round number of channels would share a few sets of a cache.
    pitch = pitch_for(shares.depth) if walk.depth >= lanes else walk.depth
    patch = Patch(
        kernel,
        walk.axes,
        boxes.shape,
        pitch if is_copied or walk.source_shape[-1] % 128 == 0 else None,
    )
    lookahead = Lookahead(kernel, ("box",))
    products = Products(kernel, shares, boxes.size, signature.words, lookahead)
    tables, phase = [kernel.table(boxes.size) for _ in range(2)], [0] * walk.rank

    for arrays, box, column, coming in each_box(kernel, shares, boxes, signature):
        lookahead.ask(
            "box", patch.region(arrays.source, coming), arrays.targets_of(coming, phase)
        )
        windows = patch.windows(patch.read(arrays.source, box), box.sizes[1:], phase)
        products.add(
            windows.flatten(0, walk.rank + 1, tables[0]),
            arrays.targets_of(box, phase).flatten(0, walk.rank + 1, tables[1]),
            arrays.weights,
            column,
        )
    return kernel.finish()
