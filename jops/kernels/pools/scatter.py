"""The gradient of a max pool, in a time that does not depend on the window.

An item owns some channels of some slices along the first axis. It clears them, and adds the
cotangents whose winners are there.
"""

import math

from jops.codegen import machine
from jops.codegen.control import loop
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import DOUBLE, INDEX, INT32, select
from jops.kernels.boxes import CACHE, even_piece, items_for, length
from jops.kernels.copying import copy_row, fill
from jops.kernels.pools.spans import reads_of
from jops.kernels.tile import LONGEST_SUM
from jops.shapes.geometry import PoolGeometry
from jops.shapes.sizes import ceil_div


def cycles(g: PoolGeometry, channels: int) -> float:
    """For one sample."""
    return channels * (5 * math.prod(g.out_sizes) + math.prod(g.sizes) / 8)


def write(g: PoolGeometry, batch: int, channels: int) -> Program:
    readers, lanes = reads_of(g, transposed=True), machine.current().lanes
    (slices, *_), cells, outputs = g.sizes, math.prod(g.sizes[1:]), math.prod(g.out_sizes[1:])
    work = batch * cycles(g, channels)
    kernel = Kernel("pool_scatter", workers_for(work))
    dy = kernel.input((batch, g.out_sizes[0], outputs, channels))
    winners = kernel.input(dy.shape, INT32)
    dx = kernel.output((batch, slices, cells, channels))

    # Windows that reach into two items are read by both.
    fewest = 4 * max(readers[0].longest_run(1) - 3, 0) * ceil_div(slices, g.out_sizes[0])
    items = ceil_div(items_for(work, kernel.workers), batch)
    stride = getattr(g.windows[0], "stride", 1)
    height = even_piece(
        slices, max(min(CACHE // 8 // (cells * channels), slices // items), fewest, 1), stride
    )
    width = even_piece(channels, channels * ceil_div(slices, height) // items, 2 * lanes)
    is_long = math.prod(each.most for each in readers) > LONGEST_SUM
    totals = kernel.scratch((height * cells, width), DOUBLE) if is_long else None

    counts = (batch, ceil_div(slices, height), ceil_div(channels, width))
    for sample, band, block in kernel.parallel(*counts):
        start, count = band * height, length(band * height, height, slices)
        some = block * width, length(block * width, width, channels)
        target = dx[sample].narrow(0, start, count).merge(0, 2).narrow(1, *some)
        sums = totals[: count * cells, : some[1]] if totals else target
        fill(sums.merge(0, 2) if width == channels else sums)
        first, end = readers[0].in_data(start, count)
        values, places = (
            v[sample, first:end].merge(0, 2).narrow(1, *some) for v in (dy, winners)
        )
        for output in loop(values.shape[0]):
            for channel in loop(some[1]):
                cell = places[output, channel].get().astype(INDEX) - start * cells
                is_owned = (cell >= 0) & (cell < count * cells)
                place = sums[select(is_owned, cell, 0), channel]
                value = select(is_owned, values[output, channel].get(), 0)
                place.set(place.get() + value.astype(place.element))
        if totals:
            for cell in loop(count * cells):
                copy_row(sums[cell], target[cell])
    return kernel.finish()
