"""The kernel gradient. A tile's sums go to those of its box, and a box's to those of a part."""

from jops.codegen import machine
from jops.codegen.control import grid, loop, pieces
from jops.codegen.kernel import Program
from jops.codegen.values import INT32, Index, constant, select
from jops.kernels.channelwise.layout import Layout, Row
from jops.kernels.channelwise.lines import LineTile
from jops.kernels.copying import fill
from jops.kernels.partial_sums import PartialSums
from jops.kernels.tile import Tile
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div

_PARTS_PER_WORKER = 4


def write_kernel_grad(walk: Walk) -> Program:
    """The result has the channels once for each target in a vector, yet to be added."""
    layout = Layout("channelwise_kernel_grad", walk)
    kernel, pack, lanes = layout.kernel, layout.lines.pack, machine.current().lanes
    x, dy = kernel.input(walk.source_shape), kernel.input(walk.target_shape)
    terms = (*walk.geometry.taps, walk.depth)
    dw = kernel.output((*terms, pack * layout.channels))
    items = 1 if kernel.workers == 1 else _PARTS_PER_WORKER * kernel.workers
    parts = min(ceil_div(items, layout.blocks), layout.boxes.count)
    sums = PartialSums(kernel, dw, parts, layout.boxes.count)
    # Each vector has a place of its own, so that a last one may overlap the one before.
    of_box = kernel.scratch((*terms, ceil_div(layout.widest, lanes) * lanes))

    for part, block in kernel.parallel(parts, layout.blocks):
        first, count = layout.block(block)
        of_part = sums[part].narrow(-1, first, pack * count)
        fill(of_part)
        for number in sums.boxes(part):
            fill(of_box)
            for row, tile in layout.rows(x, of_box, dy, layout.boxes[number], (first, count)):
                for start, width, repeated in layout.vectors(count):
                    outputs, cells = (view.narrow(-1, start, pack * width) for view in row[:2])
                    here = Row(outputs, cells, row.weights.narrow(-1, start + repeated, lanes))
                    _add_tile(layout, here, tile, width)
            for index in grid(terms):
                for start, width, repeated in layout.vectors(count):
                    vector = of_box[index].narrow(0, start + repeated, lanes).load()
                    of_part[index].narrow(0, start, pack * width).add(
                        _without(vector, repeated)
                    )
    sums.add_up()
    return kernel.finish()


def _without(vector: Index, lanes: Index) -> Index:
    """Zeros in the first `lanes`."""
    if isinstance(lanes, int):
        return vector
    numbers = constant(tuple(range(vector.lanes)), INT32, vector.lanes)
    return select(numbers < lanes.astype(INT32), 0, vector)


def _add_tile(layout: Layout, row: Row, tile: LineTile, width: int) -> None:
    lines, span = layout.lines, layout.span
    slots = lines.slots(tile)
    dy = [row.target[target, : count * width].load() for target, count in slots]
    for line in loop(row.cells.shape[0]):
        for first, count in pieces(lines.axis.window.size, lines.taps):
            cells, sums = (
                row.cells[line, span.index(0, first) - span.index(0, 0) :],
                Tile(count),
            )
            for index, readers in lines.reads(span, tile, count).items():
                # A slot that is not full must not meet the cells of targets that are not there.
                sizes = {slots[slot][1] * width for slot, _ in readers}
                loaded = {size: cells[index, :size].load() for size in sorted(sizes)}
                for slot, tap in readers:
                    sums.add_product(tap, 0, loaded[slots[slot][1] * width], dy[slot])
            for tap, (total,) in enumerate(sums.values()):
                row.weights[line, first:][tap].add(total)
