"""How a dense kernel gradient is shared among items, and what each does with any algorithm."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import cast

from jops.codegen import machine
from jops.codegen.control import loop, when
from jops.codegen.kernel import Kernel
from jops.codegen.storage import per_word
from jops.codegen.values import Index, equal, minimum
from jops.codegen.views import View
from jops.kernels.boxes import CACHE, Box, Boxes, even_piece, length
from jops.kernels.copying import fill
from jops.kernels.epilogue import Epilogue, Signature
from jops.kernels.operands import Operands
from jops.kernels.partial_sums import PartialSums
from jops.kernels.rows import row_sums
from jops.kernels.tile import LONGEST_SUM, panel_for
from jops.kernels.walk import Walk
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div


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
        lanes, panel = machine.current().lanes, panel_for(walk.width, is_tall=True)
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


def each_box(
    kernel: Kernel, shares: Shares, boxes: Boxes, signature: Signature
) -> Iterator[tuple[Operands, Box, Index, Box]]:
    """The whole kernel, around a body that adds one box to one block of the gradient.

    The body gets the block's channels of each array, the box, the block's first column
    and the next box. The bias's gradient is summed here, while the box is in the cache.
    """
    walk, phase, has_bias = shares.walk, [0] * shares.walk.rank, signature.has_bias
    x, dy = (_data(kernel, each, signature) for each in (walk.source_shape, walk.target_shape))
    shapes = [walk.geometry.shape("w"), *[walk.target_shape[-1:]] * has_bias]
    steps = ceil_div(boxes.size, LONGEST_SUM)
    sums = [
        PartialSums(kernel, kernel.output(s), shares.parts, boxes.count, steps) for s in shapes
    ]
    table = kernel.table(boxes.size)

    for part, group, row, column in kernel.parallel(*shares.counts):
        whole = Operands(
            walk, x, sums[0][part], dy, Epilogue(sums[1][part] if has_bias else None)
        )
        rows = row * shares.depth, length(row * shares.depth, shares.depth, walk.depth)
        columns = column * shares.width, length(column * shares.width, shares.width, walk.width)
        arrays = whole.group(group).channels(rows, columns)
        bias, is_first = arrays.epilogue.bias, has_bias and equal(row, 0)
        fill(arrays.weights)
        for _ in when(is_first):
            fill(cast(View, bias))
        for number in loop(*sums[0].boxes(part)):
            yield arrays, boxes[number], columns[0], boxes.after(number)
            for _ in when(is_first):
                pixels = arrays.targets_of(boxes[number], phase).flatten(
                    0, walk.rank + 1, table
                )
                _add_rows(pixels, cast(View, bias))
    for each in sums:
        each.add_up()


def _data(kernel: Kernel, shape: Shape, signature: Signature) -> View:
    """A word holds the same cell of neighbouring samples."""
    if not signature.words:
        return kernel.input(shape, signature.source)
    samples = shape[0] * per_word(signature.words)
    return kernel.input((samples, *shape[1:]), signature.source).in_words(0)


def _add_rows(rows: View, total: View) -> None:
    for first in loop(0, rows.shape[0], LONGEST_SUM):
        some = rows.narrow(0, first, minimum(LONGEST_SUM, rows.shape[0] - first))
        for floats, vector in row_sums(some):
            total.narrow(0, *floats).add(vector)
