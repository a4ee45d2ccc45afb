"""The gradient of a depthwise kernel, from partial sums over small boxes of outputs.

XLA vectorizes a reduction only over stored values. So the products are first added up
elementwise over each box, for all taps at once.
"""

import itertools
import math
import operator
from collections.abc import Sequence

import jax
from jax import lax

from jops.lowerings import cells, sliding
from jops.lowerings.blocks import Block
from jops.lowerings.cells import Index
from jops.lowerings.conv.problem import Problem, widened
from jops.lowerings.stages import staged
from jops.lowerings.taps import combined
from jops.shapes.geometry import ConvGeometry
from jops.shapes.sizes import ceil_div

_LARGEST_BOX = 16
_BLOCK_ELEMENTS = 2**18
_LONGEST_ROW = 512


def _box(sizes: Sequence[int]) -> tuple[int, ...]:
    """A column where it can be, so that each of its terms moves along a line in memory."""
    if len(sizes) > 1 and sizes[-1] == 1:
        return (*_box(sizes[:-1]), 1)

    def cost(box: Sequence[int]) -> int:
        overhead = 4 if box[-1] == 1 else 7
        return math.prod(map(ceil_div, sizes, box)) * (math.prod(box) + overhead)

    sides = [range(1, min(n, _LARGEST_BOX) + 1) for n in sizes[-2:]]
    boxes = itertools.product(*[[1]] * (len(sizes) - 2), *sides)
    return min((box for box in boxes if math.prod(box) <= _LARGEST_BOX), key=cost)


def _run(x: jax.Array, g: ConvGeometry) -> int:
    """How many neighbouring outputs to take as one row."""
    if not sliding.is_ragged(x.shape, g.windows):
        return 1
    n, most = g.out_sizes[-1], _LONGEST_ROW // g.out_channels
    return max((run for run in range(2, min(n, most) + 1) if n % run == 0), default=1)


def kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    """`x` has a channel for each of `dy`'s."""
    g = problem.geometry
    run, channels, rank = _run(x, g), g.out_channels, 2 * g.rank
    sizes = (*g.out_sizes[:-1], g.out_sizes[-1] // run)
    dy = dy.reshape(g.batch, *sizes, run * channels)
    box, taps = _box(sizes), cells.grid(g.taps, rank)
    if run > 1:
        x = sliding.padded_lines(x, g.windows)

    def inputs(block: Block, rows: Sequence[Index]) -> jax.Array:
        if run == 1:
            return block.read(x, list(map(cells.source, g.windows, g.sizes, rows, taps)))
        starts = sliding.line_starts(g.windows, [*rows[:-1], rows[-1] * run], taps, channels)
        existing = map(cells.only, map(operator.lt, rows, sizes), starts)
        return block.read(x, list(existing), length=run * channels)

    def part(block: Block) -> jax.Array:
        corners = block.positions(rank)

        def term(offsets: Sequence[int]) -> jax.Array:
            rows = [c * b + o for c, b, o in zip(corners, box, offsets, strict=True)]
            values = inputs(block, rows)
            spare = (0 < n % b <= o for n, b, o in zip(sizes, box, offsets, strict=True))
            cotangents = block.read(
                dy,
                list(map(cells.within, sizes, rows)),
                fill=0 if block.overhangs or any(spare) else None,
                shape=values.shape[1:-1],
            )
            return lax.mul(*widened(problem, values, cotangents))

        return combined(map(term, itertools.product(*map(range, box))))

    grid = (g.batch, *map(ceil_div, sizes, box))
    blocks = problem.blocks(grid, _BLOCK_ELEMENTS // (run * math.prod(g.shape("w"))))
    shape = (*blocks.box, *g.taps, run * channels)
    sums = staged(lambda: blocks.sum(part, shape, g.sum_dtype))
    sums = sums.reshape(-1, math.prod(g.taps), run, channels).sum((0, 2), dtype=sums.dtype)
    return sums.reshape(g.shape("w"))
