"""Depthwise sums of bytes by dot instructions. A lane holds four neighbouring cells."""

from jops.codegen import machine
from jops.codegen.control import loop
from jops.codegen.storage import UINT8, per_word
from jops.codegen.values import INT32, Value, constant, intrinsic, splat
from jops.codegen.views import View
from jops.kernels.channelwise.lanes import Lanes
from jops.kernels.channelwise.layout import Layout, Row
from jops.kernels.channelwise.lines import Lines, LineTile
from jops.kernels.tile import Tile
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div


def takes_words(walk: Walk) -> bool:
    """Whether its bytes can be summed so."""
    last, lines = walk.axes[-1], Lines(walk.axes[-1], Lanes(walk).pack)
    is_plain = walk.depth == walk.width == lines.pack == last.window.dilation == 1
    is_short = last.stride < last.window.size == lines.taps
    return (
        per_word(UINT8) == 4
        and not walk.transposed
        and is_plain
        and is_short
        and lines.can_read_in_place
    )


def sums_in_words(
    layout: Layout, row: Row, tile: LineTile, zero_point: View | None
) -> list[Value]:
    """The taps of a line are in words, with any spare bytes before the first."""
    axis, lanes = layout.lines.axis, machine.current().lanes
    slots, words = len(layout.lines.slots(tile)), ceil_div(axis.window.size, 4)
    zero = (
        splat(zero_point.get().view(INT32), lanes) if zero_point else constant(0, INT32, lanes)
    )
    # One more sum is that of a window of zero points, which every other then loses.
    sums = Tile(slots + 1, words=UINT8)
    in_data = layout.lines.reads(layout.span, tile, axis.window.size)
    for line in loop(row.cells.shape[0]):
        weights, word = [row.weights[line, i].load() for i in range(words)], zero
        for cell in range((slots - 1) * axis.stride + axis.window.size):
            new = (
                row.cells[line, cell][: layout.lanes.channels].bytes()
                if cell in in_data
                else zero
            )
            word = intrinsic("fshr", new, word, 8)
            for i, each in enumerate(weights):
                slot, between = divmod(
                    cell + 1 - axis.window.size + 4 * (words - 1 - i), axis.stride
                )
                if not between and 0 <= slot < slots:
                    sums.add_product(slot, 0, word, each)
        for each in weights if zero_point else ():
            sums.add_product(slots, 0, zero, each)
    *totals, of_zeros = (value for (value,) in sums.values())
    return [total - of_zeros if zero_point else total for total in totals]
