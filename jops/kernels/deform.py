"""Reads an array between its cells, at the points to which offsets move some taps."""

import itertools
import math
import operator

from jops.codegen import machine
from jops.codegen.control import grid, loop, pieces
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import (
    INT32,
    Index,
    Value,
    as_value,
    clip,
    constant,
    every,
    intrinsic,
    select,
    splat,
)
from jops.kernels.sampling import sum_rows
from jops.shapes.geometry import ConvGeometry
from jops.shapes.sizes import ceil_div

FARTHEST = 2.0**30
"""An offset this large is outside any array, and still leaves room in an int32."""


def _sides(start: Value, move: Value, n: int) -> list[tuple[Value, Value, Value]]:
    """For the cells before and after a point: the index, whether it exists, and the weight."""
    whole = intrinsic("floor", clip(move, -FARTHEST, FARTHEST))
    first, part = start + whole.astype(INT32), select(abs(move) > FARTHEST, 0.0, move - whole)
    return [
        (i, (i >= 0) & (i < n), share) for i, share in ((first, 1 - part), (first + 1, part))
    ]


def write(g: ConvGeometry, taps: int, groups: int, has_factors: bool) -> Program:
    lanes, depth, (*lines, width) = (
        machine.current().lanes,
        g.in_channels // groups,
        g.out_sizes,
    )
    points = (g.batch, taps, groups, *g.out_sizes)
    kernel = Kernel(
        "deform", workers_for(math.prod(points) * 2**g.rank * (2 + ceil_div(depth, lanes)))
    )
    source, places = (
        kernel.input((g.batch, math.prod(g.sizes), groups, depth)),
        kernel.input((taps, g.rank), INT32),
    )
    moves, factors = (
        kernel.input((g.rank, *points)),
        kernel.input(points) if has_factors else None,
    )
    target = kernel.output((g.batch, *g.out_sizes, taps, groups, depth))
    cells, weights = (
        kernel.scratch((2**g.rank, lanes), INT32),
        kernel.scratch((2**g.rank, lanes)),
    )

    def vector(index: Index) -> Value:
        return splat(as_value(index).astype(INT32), lanes)

    for example, *line in kernel.parallel(g.batch, *lines):
        for start, count in pieces(width, lanes):
            outputs = [
                *map(vector, line),
                vector(start) + constant(tuple(range(lanes)), INT32, lanes),
            ]
            for tap, group in grid((taps, groups)):
                at, sides = (example, tap, group, *line), []
                for axis, (w, n) in enumerate(zip(g.windows, g.sizes, strict=True)):
                    first = (
                        outputs[axis] * w.stride
                        + places[tap, axis].broadcast() * w.dilation
                        - w.low
                    )
                    sides.append(
                        _sides(first, moves[axis, *at].narrow(0, start, count).load(), n)
                    )
                factor = factors[at].narrow(0, start, count).load() if factors else 1
                for i, corner in enumerate(itertools.product(*sides)):
                    indices, exist, shares = zip(*corner, strict=True)
                    steps = (math.prod(g.sizes[axis + 1 :]) for axis in range(g.rank))
                    cells[i].store(
                        select(every(exist), sum(map(operator.mul, indices, steps)), -1)
                    )
                    weights[i].store(math.prod(shares) * factor)
                for i in loop(count):
                    sums = target[example, *line, start + i, tap, group]
                    sum_rows(source[example, :, group], cells[:, i], weights[:, i], sums)
    return kernel.finish()
