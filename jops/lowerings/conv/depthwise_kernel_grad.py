"""The gradient of a depthwise kernel, from partial sums over short columns of outputs.

XLA vectorizes a reduction only over stored values. So the products are first added up
elementwise down each column, for all taps at once.
"""

import math

import jax
from jax import lax

from jops.lowerings import cells
from jops.lowerings.blocks import Block
from jops.lowerings.conv.problem import Problem, widened
from jops.lowerings.fusion import unfused
from jops.lowerings.taps import combined
from jops.shapes.sizes import are_static, ceil_div

_LONGEST_COLUMN = 16
_BLOCK_ELEMENTS = 2**18


def run(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    """`x` has a channel for each of `dy`'s."""
    g = problem.geometry
    rank, (rows, *others) = 2 * g.rank, g.out_sizes
    height = (
        ceil_div(rows, ceil_div(rows, _LONGEST_COLUMN)) if are_static(rows) else _LONGEST_COLUMN
    )
    taps = cells.grid(g.taps, rank)

    def part(block: Block) -> jax.Array:
        top, *across = block.positions(rank)

        def term(row: int) -> jax.Array:
            outputs = [top * height + row, *across]
            values = block.read(x, list(map(cells.source, g.windows, g.sizes, outputs, taps)))
            existing = list(map(cells.within, g.out_sizes, outputs))
            cotangents = block.read(dy, existing, shape=values.shape[1:-1])
            return lax.mul(*widened(problem, values, cotangents))

        return combined(map(term, range(height)))

    grid = (g.batch, ceil_div(rows, height), *others)
    blocks = problem.blocks(grid, _BLOCK_ELEMENTS // math.prod(g.shape("w")))
    sums = unfused(
        lambda: blocks.sum(part, (*blocks.box, *g.taps, g.out_channels), g.sum_dtype)
    )
    return sums.sum(range(1 + g.rank), dtype=sums.dtype).reshape(g.shape("w"))
