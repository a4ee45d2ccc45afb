"""The kernel gradient. A tile's sums go to those of its box, and a box's to those of a part."""

import functools

from jops.codegen import machine
from jops.codegen.control import grid, loop, pieces
from jops.codegen.kernel import Program
from jops.codegen.values import INT32, Index, Value, constant, select
from jops.codegen.views import View
from jops.kernels.channelwise.layout import Layout, Row
from jops.kernels.channelwise.lines import LineTile
from jops.kernels.copying import fill
from jops.kernels.epilogue import Signature
from jops.kernels.partial_sums import PartialSums
from jops.kernels.tile import Tile
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div

_PARTS_PER_WORKER = 4


def write_kernel_grad(walk: Walk, signature: Signature) -> Program:
    """Each result has the channels once for each target in a vector, yet to be added."""
    layout = Layout("channelwise_kernel_grad", walk)
    kernel, pack, lanes = layout.kernel, layout.lines.pack, machine.current().lanes
    x, dy = (kernel.input(s, signature.source) for s in (walk.source_shape, walk.target_shape))
    items = 1 if kernel.workers == 1 else _PARTS_PER_WORKER * kernel.workers
    parts = min(ceil_div(items, layout.blocks), layout.boxes.count)
    shapes = [(*walk.geometry.taps, walk.depth), *[()] * signature.has_bias]
    outputs = [kernel.output((*terms, pack * layout.channels)) for terms in shapes]
    sums = [PartialSums(kernel, each, parts, layout.boxes.count) for each in outputs]
    # Each vector has a place of its own, so that a last one may overlap the one before.
    step = layout.lanes.channels
    of_box = [
        kernel.scratch((*terms, ceil_div(layout.widest, step), lanes)) for terms in shapes
    ]

    for part, block in kernel.parallel(parts, layout.blocks):
        channels = first, count = layout.block(block)
        of_part = [each[part].narrow(-1, first, pack * count) for each in sums]
        for each in of_part:
            fill(each)
        for number in loop(*sums[0].boxes(part)):
            for each in of_box:
                fill(each)
            dw = of_box[0].merge(walk.rank + 1, walk.rank + 3)
            for row, tile in layout.rows(x, dw, dy, layout.boxes[number], channels):
                for start, repeated in layout.vectors(count):
                    place = (start + repeated) // step
                    here = layout.from_channel(row, start)._replace(
                        weights=row.weights.narrow(-1, place * lanes, lanes)
                    )
                    layout.prefetch(here, tile)
                    _add_tile(layout, here, tile, [bias[place] for bias in of_box[1:]])
            for source, target in zip(of_box, of_part, strict=True):
                for index in grid(target.shape[:-1]):
                    for start, repeated in layout.vectors(count):
                        vector = source[*index, (start + repeated) // step].load()
                        target[index].narrow(0, start, pack * step).add(
                            _without(vector, repeated)
                        )
    for total in sums:
        total.add_up()
    return kernel.finish()


def _without(vector: Index, lanes: Index) -> Index:
    """Zeros in the first `lanes`."""
    if isinstance(lanes, int):
        return vector
    numbers = constant(tuple(range(vector.lanes)), INT32, vector.lanes)
    return select(numbers < lanes.astype(INT32), 0, vector)


def _add_tile(layout: Layout, row: Row, tile: LineTile, biases: list[View]) -> None:
    lines, span = layout.lines, layout.span
    slots, width = lines.slots(tile), layout.lanes.channels
    dy = [row.target[target, : count * width].load() for target, count in slots]
    for bias in biases:
        bias.add(functools.reduce(Value.__add__, dy))
    for line in loop(row.cells.shape[0]):
        for first, count in pieces(lines.axis.window.size, lines.taps):
            cells, sums = (
                row.cells[line, span.index(0, first) - span.index(0, 0) :],
                Tile(count),
            )
            for index, readers in lines.reads(span, tile, count).items():
                # A slot that is not full must not meet the cells of targets that are not there.
                sizes = sorted({slots[slot][1] for slot, _ in readers})
                loaded = {size: layout.lanes.load(cells[index], size) for size in sizes}
                for slot, tap in readers:
                    sums.add_product(tap, 0, loaded[slots[slot][1]], dy[slot])
            for tap, (total,) in enumerate(sums.values()):
                row.weights[line, first:][tap].add(total)
