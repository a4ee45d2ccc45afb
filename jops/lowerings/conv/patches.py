"""Convolution as a matrix product with the windows of `x`, a block of them at a time."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jops.lowerings import cells
from jops.lowerings.blocks import Block, Blocks
from jops.lowerings.cells import Index
from jops.lowerings.conv.problem import Lowering, Problem, by_forward
from jops.lowerings.conv.products import product, transposed_product
from jops.lowerings.fusion import unfused
from jops.lowerings.taps import over_taps
from jops.shapes.geometry import ConvGeometry
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static, ceil_div
from jops.shapes.window import Window

_BLOCK_ELEMENTS = 2**21


def _blocks(problem: Problem, sizes: Shape, cells_per_output: int = 1) -> Blocks:
    g, grid = problem.geometry, (problem.geometry.batch, *sizes)
    # Windows that do not overlap are no larger than their array.
    is_small = all(window.size <= window.stride for window in g.windows)
    # A loop over a symbolic batch takes a sample at a time, which makes thin products.
    is_small |= not are_static(g.batch) and all(w.size <= 2 * w.stride for w in g.windows)
    if is_small:
        return Blocks(grid, grid)
    return problem.blocks(
        grid, cells_per_output * _BLOCK_ELEMENTS // (math.prod(g.taps) * g.in_channels)
    )


def _by_group(x: jax.Array, groups: int, inner: int = 0) -> jax.Array:
    """`(*rows, *inner axes, G * C) -> (G, *rows, inner * C)`."""
    split = x.ndim - 1 - inner
    x = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups), -2, 0)
    return lax.collapse(x, 1 + split)


def _matrix(w: jax.Array, groups: int) -> jax.Array:
    """`(G, taps * I, O)`."""
    return _by_group(lax.collapse(w, 0, -1), groups)


def _rows(x: jax.Array, windows: Sequence[Window], block: Block, groups: int) -> jax.Array:
    """`(G, *block.shape, taps * C)`."""
    rank = len(windows)
    if set(windows) == {Window(1)} and block.shape == x.shape[:-1]:
        return _by_group(x, groups)

    def gather() -> jax.Array:
        taps = cells.grid([window.size for window in windows], 2 * rank)
        sources = map(cells.source, windows, x.shape[1:-1], block.positions(2 * rank), taps)
        return _by_group(block.read(x, list(sources)), groups, rank)

    return unfused(gather)


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g, matrix = problem.geometry, _matrix(w, problem.geometry.groups)

    def part(block: Block) -> jax.Array:
        y = product(_rows(x, g.windows, block, g.groups), matrix, g)
        return lax.collapse(jnp.moveaxis(y, 0, -2), -2)

    return _blocks(problem, g.out_sizes).map(part, g.shape("y"), g.sum_dtype)


def _reaching(block: Block, g: ConvGeometry) -> Block:
    """The outputs whose windows reach a block of cells."""
    starts, shape = list(block.starts[:1]), list(block.shape[:1])
    for i, (window, n, outputs) in enumerate(
        zip(g.windows, g.sizes, g.out_sizes, strict=True), 1
    ):
        size = block.shape[i]
        count = (
            outputs
            if size == n
            else min(ceil_div(size + window.span - 1, window.stride), outputs)
        )
        earliest = ceil_div(block.starts[i] + window.low - window.span + 1, window.stride)
        starts.append(0 if count == outputs else jnp.clip(earliest, 0, outputs - count))
        shape.append(count)
    return Block(starts, tuple(shape))


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    """Each output gives a window of values, and each cell adds up those that fall on it."""
    g, matrix = problem.geometry, _matrix(w, problem.geometry.groups)
    if not g.strided and g.group_out <= 2 * g.group_in:
        return by_forward(forward, dy, w, problem)

    def part(block: Block) -> jax.Array:
        halo = _reaching(block, g)
        values = product(
            _rows(dy, [Window(1)] * g.rank, halo, g.groups), matrix.swapaxes(1, 2), g
        )

        def total() -> jax.Array:
            windows = values.reshape(g.groups, *halo.shape, *g.taps, g.group_in)
            windows = lax.collapse(jnp.moveaxis(windows, 0, -2), -2)

            def term(slots: Sequence[Index]) -> jax.Array:
                readers = map(cells.output_index, g.windows, g.sizes, block.positions(), slots)
                outputs, taps = zip(*readers, strict=True)
                each = zip(outputs, halo.starts[1:], strict=True)
                return cells.read(
                    windows, [*(cells.masked_index(o >= 0, o - a) for o, a in each), *taps]
                )

            return over_taps(term, list(map(Window.reach, g.windows, g.sizes)))

        return unfused(total)

    blocks = _blocks(problem, g.sizes, math.prod(window.stride for window in g.windows))
    return blocks.map(part, g.shape("x"), g.sum_dtype)


def kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry

    def part(block: Block) -> jax.Array:
        outputs = _rows(dy, [Window(1)] * g.rank, block, g.groups)
        return transposed_product(_rows(x, g.windows, block, g.groups), outputs, problem)

    shape = (g.groups, math.prod(g.taps) * g.group_in, g.group_out)
    return (
        _blocks(problem, g.out_sizes)
        .sum(part, shape, g.sum_dtype)
        .swapaxes(0, 1)
        .reshape(g.shape("w"))
    )


LOWERING = Lowering(
    name="patches", forward=forward, input_grad=input_grad, kernel_grad=kernel_grad
)
