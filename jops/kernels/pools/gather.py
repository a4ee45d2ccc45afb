"""The gradient of a max pool with small windows. Each cell asks the windows that hold it."""

import math

from jops.codegen import machine
from jops.codegen.control import Variable, grid, loop
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import FLOAT, INT32, Index, as_value, constant, select
from jops.kernels.boxes import Boxes, items_for
from jops.kernels.pools.spans import reads_of
from jops.kernels.rows import runs
from jops.kernels.tile import LONGEST_SUM
from jops.shapes.geometry import PoolGeometry
from jops.shapes.sizes import ceil_div


def cycles(g: PoolGeometry, channels: int) -> float:
    """For one sample."""
    if math.prod(g.reach) > LONGEST_SUM:
        return math.inf
    visits = math.prod(g.out_sizes) * math.prod(g.taps)
    return (visits + 2 * math.prod(g.sizes)) * (ceil_div(channels, machine.current().lanes) + 2)


def write(g: PoolGeometry, batch: int, channels: int) -> Program:
    (*outer, last), work = reads_of(g, transposed=True), batch * cycles(g, channels)
    kernel, rank = Kernel("pool_gather", workers_for(work)), len(g.sizes)
    dy = kernel.input((batch, *g.out_sizes, channels))
    winners = kernel.input(dy.shape, INT32)
    dx = kernel.output((batch, *g.sizes, channels))
    tables = [kernel.table(math.prod(reads.most for reads in outer)) for _ in range(2)]
    items = items_for(work, kernel.workers)
    boxes = Boxes(dx.shape[:-1], dx.shape[:-1]).until(
        lambda boxes: boxes.count >= items,
        lambda shape: math.prod(shape[:-1]) * (shape[-1] + 8),
    )
    zero = constant(0, FLOAT, machine.current().lanes)

    for (number,) in kernel.parallel(boxes.count):
        (*starts, start), (*sizes, size) = boxes[number]
        for offsets in grid(sizes):
            sample, *index = (a + b for a, b in zip(starts, offsets, strict=True))
            lines = [dy[sample], winners[sample]]
            position: Index = 0
            for axis, (reads, cell) in enumerate(zip(outer, index, strict=True)):
                lines = [each.narrow(axis, *reads.of(cell)) for each in lines]
                position = position * reads.targets + cell
            lines = [v.flatten(0, rank - 1, t) for v, t in zip(lines, tables, strict=True)]
            for cell in loop(start, start + size):
                own = as_value(position * last.targets + cell).astype(INT32)
                values, places = (each.narrow(1, *last.of(cell)) for each in lines)
                for run in runs(channels):
                    sums = [Variable(zero) for _ in run]
                    for window in grid(values.shape[:2]):
                        for total, some in zip(sums, run, strict=True):
                            value, place = (
                                v[window].narrow(0, *some).load() for v in (values, places)
                            )
                            total.value = select(
                                place.equals(own), total.value + value, total.value
                            )
                    for total, some in zip(sums, run, strict=True):
                        dx[sample, *index, cell].narrow(0, *some).store(total.value)
    return kernel.finish()
