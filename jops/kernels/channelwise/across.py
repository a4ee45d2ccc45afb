"""The forward pass and the input gradient."""

from jops.codegen import machine
from jops.codegen.control import Variable, loop, pieces, when
from jops.codegen.kernel import Program
from jops.codegen.values import DOUBLE, Value
from jops.codegen.views import View
from jops.kernels.channelwise.layout import Layout, Row
from jops.kernels.channelwise.lines import LineTile
from jops.kernels.channelwise.words import sums_in_words
from jops.kernels.copying import fill
from jops.kernels.epilogue import Epilogue, Signature
from jops.kernels.tile import LONGEST_SUM, Tile
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div


def write_across(walk: Walk, signature: Signature) -> Program:
    """The weights are `(*taps, depth, channels)`. What is per channel fills a vector."""
    layout = Layout("channelwise", walk, signature.cycles(walk.target_shape))
    kernel, pack, lanes = layout.kernel, layout.lines.pack, machine.current().lanes
    source = kernel.input(walk.source_shape, signature.source)
    *outer, last = walk.geometry.taps
    taps = (*outer, ceil_div(last, 4) if signature.words else last)
    weights = kernel.input((*taps, walk.depth, pack * layout.channels))
    epilogue = Epilogue.of(kernel, signature, walk.target_shape, pack * layout.channels)
    source, target = source.less(epilogue.zero_point), epilogue.results[0]
    totals = None
    if layout.terms > LONGEST_SUM:
        totals = kernel.scratch((machine.current().registers, lanes), DOUBLE)

    for number, block in kernel.parallel(layout.boxes.count, layout.blocks):
        first, count = layout.block(block)
        some = weights.narrow(-1, first, count)
        for row, tile in layout.rows(
            source, some, target, layout.boxes[number], (first, count)
        ):
            for start, _ in layout.vectors(count):
                here, width = layout.from_channel(row, start), layout.lanes.channels
                layout.prefetch(here, tile)
                if signature.words:
                    sums = sums_in_words(layout, here, tile, epilogue.zero_point)
                else:
                    sums = _sums(layout, here, tile, totals)
                slots = layout.lines.slots(tile)
                for n in sorted({n for _, n in slots}, reverse=True):
                    alike = [i for i, slot in enumerate(slots) if slot[1] == n]
                    epilogue.narrow(first + start, n * width).store(
                        [[sums[i]] for i in alike],
                        [here.target[slots[i][0], : n * width] for i in alike],
                    )
    return kernel.finish()


def _sums(layout: Layout, row: Row, tile: LineTile, totals: View | None) -> list[Value]:
    """Each cell is loaded once for all the slots that read it."""
    lines, span = layout.lines, layout.span
    sums, terms = Tile(len(lines.slots(tile))), Variable(0)
    if totals:
        fill(totals[: len(sums.sums)])
    for line in loop(row.cells.shape[0]):
        for first, count in pieces(lines.axis.window.size, lines.taps):
            cells = row.cells[line, span.index(0, first) - span.index(0, 0) :]
            weights = [row.weights[line, first:][tap].load() for tap in range(count)]
            for index, readers in lines.reads(span, tile, count).items():
                cell = layout.lanes.load(cells[index], lines.pack)
                for slot, tap in readers:
                    sums.add_product(slot, 0, cell, weights[tap])
            if totals:
                terms.value += count
                for _ in when(terms.value > LONGEST_SUM - lines.taps):
                    terms.value = 0
                    for slot, (total,) in enumerate(sums.sums):
                        totals[slot].add(total.value)
                        total.value = 0
    values = [value for (value,) in sums.values()]
    if not totals:
        return values
    return [value.astype(DOUBLE) + totals[slot].load() for slot, value in enumerate(values)]
