"""Depthwise convolution, as a sum over taps of whole channel rows."""

import itertools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.lowerings import cells, sliding
from jops.lowerings.blocks import Block
from jops.lowerings.cells import Index
from jops.lowerings.conv import costs, phases
from jops.lowerings.conv.problem import Lowering, Problem, needs_static_sizes, widened
from jops.lowerings.stages import staged
from jops.lowerings.taps import MOST_UNROLLED, combined, over_taps
from jops.shapes.geometry import ConvGeometry, Map
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Window

_PIXELS_PER_PARTIAL_SUM = 16
_BLOCK_ELEMENTS = 2**18
_LONGEST_RUN = 512


def refusal(geometry: ConvGeometry) -> str | None:
    if geometry.group_in != 1:
        return "each group must have one input channel"
    return needs_static_sizes(geometry)


def _is_ragged(g: ConvGeometry) -> bool:
    return sliding.is_ragged((g.batch, *g.sizes, g.out_channels), g.windows)


def _copies(g: ConvGeometry) -> bool:
    shape = (g.batch, *g.sizes, g.out_channels)
    return _is_ragged(g) or sliding.has_many_masks(shape, g.windows)


def cost(problem: Problem) -> float:
    g = problem.geometry
    taps, cells_in = math.prod(g.taps), costs.typical_batch(g) * math.prod(g.sizes)
    per_tap = (5.5 if taps <= MOST_UNROLLED else 8) * (
        g.out_channels + (2 if _is_ragged(g) else 16)
    )
    total = costs.outputs(g) / g.groups * (taps * per_tap + costs.ELEMENT * g.out_channels)
    if g.group_out > 1:
        total += 9 * cells_in * costs.gathered(g.out_channels)
    return total * (1.4 if problem.map is Map.KERNEL_GRAD else 1) + costs.STAGE


def _per_output_channel(x: jax.Array, g: ConvGeometry) -> jax.Array:
    return x if g.group_out == 1 else jnp.repeat(x, g.group_out, axis=-1)


def _weighted(
    values: jax.Array, w: jax.Array, taps: Sequence[Index], problem: Problem
) -> jax.Array:
    """Multiplies by the kernel's rows at `taps`, and by zero where it has none."""
    if all(isinstance(tap, int) for tap in taps):
        weights = w[(*taps, 0)]
    else:
        varies = any(np.ndim(tap) for tap in taps)
        taps = list(map(cells.within, w.shape, taps))
        shape = values.shape[:-1] if varies else ()
        weights = cells.read(w[None, ..., 0, :], taps, shape=shape)[0]
    values, weights = widened(problem, values, weights)
    return values * jnp.broadcast_to(weights, values.shape)


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    x, w, shape = _per_output_channel(x, g), w.astype(g.sum_dtype), g.shape("y")
    if _copies(g):
        read = sliding.in_lines(x.astype(g.sum_dtype), g.windows)
    else:
        read = sliding.in_rows(x, g.windows)
    # Whole lines need the kernel repeated along a line, which enough lines must repay.
    if _is_ragged(g) and costs.typical_batch(g) * math.prod(shape[1:-2]) >= math.prod(g.taps):
        w = staged(lambda: jnp.tile(w, shape[-2]))
        shape = (*shape[:-2], w.shape[-1])

    def term(taps: Sequence[Index]) -> jax.Array:
        return _weighted(read(taps).reshape(shape), w, taps, problem)

    y = staged(lambda: over_taps(term, g.taps).astype(problem.out_dtype))
    return y.reshape(g.shape("y"))


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    if not g.strided and g.group_out == 1 and _copies(phases.as_forward(problem).geometry):
        return phases.input_grad_by(forward)(dy, w, problem)

    w = w.astype(g.sum_dtype)

    def term(slots: Sequence[Index]) -> jax.Array:
        readers = map(cells.reader, g.windows, g.sizes, cells.grid(g.sizes), slots)
        outputs, taps = zip(*readers, strict=True)
        return _weighted(cells.read(dy, outputs), w, taps if g.strided else slots, problem)

    reach = list(map(Window.reach, g.windows, g.sizes))
    if g.group_out == 1:
        return staged(lambda: over_taps(term, reach).astype(problem.out_dtype))
    dx = staged(lambda: over_taps(term, reach))
    return dx.reshape(*g.shape("x"), g.group_out).sum(-1, dtype=dx.dtype)


def _box(sizes: Sequence[int]) -> tuple[int, ...]:
    """A box of neighbouring outputs whose products one fused loop adds up.

    It is a column where it can be, so that each of its terms moves along a line.
    """

    def cost(box: Sequence[int]) -> float:
        return math.prod(map(ceil_div, sizes, box)) * (math.prod(box) + 4 + 3 * (box[-1] > 1))

    sides = [range(1, min(n, _PIXELS_PER_PARTIAL_SUM) + 1) for n in sizes[-2:]]
    boxes = itertools.product(*[[1]] * (len(sizes) - 2), *sides)
    return min((b for b in boxes if math.prod(b) <= _PIXELS_PER_PARTIAL_SUM), key=cost)


def _run(g: ConvGeometry) -> int:
    """How many neighbouring outputs to take as one row."""
    if not _is_ragged(g):
        return 1
    n, most = g.out_sizes[-1], _LONGEST_RUN // g.out_channels
    return max((run for run in range(2, min(n, most) + 1) if n % run == 0), default=1)


def kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    # XLA vectorizes a reduction only over stored values, so the products are first
    # added up elementwise over small boxes of outputs, for all taps at once.
    g = problem.geometry
    x, channels, rank = _per_output_channel(x, g), g.out_channels, 2 * g.rank
    run = _run(g)
    lines = sliding.padded_lines(x, g.windows) if run > 1 else x
    sizes = (*g.out_sizes[:-1], g.out_sizes[-1] // run)
    dy, box = dy.reshape(g.batch, *sizes, run * channels), _box(sizes)
    taps = cells.grid(g.taps, rank)

    def read(block: Block, outputs: Sequence[Index]) -> jax.Array:
        if run == 1:
            sources = map(cells.source, g.windows, g.sizes, outputs, taps)
            return block.read(x, list(sources))
        starts = sliding.line_starts(
            g.windows, [*outputs[:-1], outputs[-1] * run], taps, channels
        )
        existing = map(cells.only, map(operator.lt, outputs, sizes), starts)
        return block.read(lines, list(existing), length=run * channels)

    def part(block: Block) -> jax.Array:
        corners = block.positions(rank)

        def term(offsets: Sequence[int]) -> jax.Array:
            outputs = [c * b + o for c, b, o in zip(corners, box, offsets, strict=True)]
            values, existing = read(block, outputs), list(map(cells.within, sizes, outputs))
            overhangs = any(0 < n % b <= o for n, b, o in zip(sizes, box, offsets, strict=True))
            fill = 0 if overhangs or block.overhangs else None
            cotangents = block.read(
                dy, existing if fill == 0 else outputs, fill=fill, shape=values.shape[1:-1]
            )
            return lax.mul(*widened(problem, values, cotangents))

        return combined(map(term, itertools.product(*map(range, box))))

    grid = (g.batch, *map(ceil_div, sizes, box))
    blocks = problem.blocks(grid, _BLOCK_ELEMENTS // (run * math.prod(g.shape("w"))))
    shape = (*blocks.box, *g.taps, run * channels)
    sums = staged(lambda: blocks.sum(part, shape, g.sum_dtype))
    sums = sums.reshape(-1, math.prod(g.taps), run, channels).sum((0, 2), dtype=sums.dtype)
    return sums.reshape(g.shape("w"))


LOWERING = Lowering(
    name="depthwise",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=kernel_grad,
    cost=cost,
    refusal=refusal,
    has_temporaries=False,
)
