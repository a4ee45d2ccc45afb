"""The ways of sharing a kernel's taps between windows of `x` and windows of `y`.

Along each axis, the taps are a grid of outer by inner ones. The inner taps unfold `x`
and the outer taps unfold `y`, so that a 3x3 kernel can take three copies of each
where plain patches take nine of `x`.
"""

import itertools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jops.lowerings.conv.unfolding import Unfolding
from jops.lowerings.edges import resized
from jops.shapes.geometry import ConvGeometry
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Window


class Split(NamedTuple):
    """Unfoldings of `x` and `y` that have the same positions."""

    x: Unfolding
    y: Unfolding

    @property
    def taps(self) -> Shape:
        """The kernel's, and any zeros that fill the grid."""
        return tuple(map(operator.mul, self.x.taps, self.y.taps))


def _grids(window: Window) -> list[tuple[int, int]]:
    """Counts of outer and inner taps. An outer step must be a whole number of strides."""
    unit = window.period
    units = ceil_div(window.size, unit)
    # A long kernel has many grids, of which a few span the range.
    few = [1, *range(2, math.isqrt(units) + 1, 1 + math.isqrt(units) // 4)]
    grids = {(ceil_div(units, n), n) for n in few}
    grids |= {(inner, outer) for outer, inner in grids}
    return sorted((outer, inner * unit) for outer, inner in grids if outer > 1)


def _axis_splits(window: Window, n: int) -> list[tuple[Window, Window]]:
    splits, outputs = [(window, Window(1))], window.output_size(n)
    for outer_taps, inner_taps in _grids(window):
        inner = Window(inner_taps, window.stride, window.dilation)
        outer = Window(outer_taps, dilation=inner_taps * window.dilation // window.stride)
        # Positions that would read only padding are left out.
        first = max(ceil_div(window.low - inner.span + 1, window.stride), 0)
        end = min(ceil_div(n + window.low, window.stride), outputs + outer.span - 1)
        if first < end:
            inner = inner.with_padding(window.low - first * window.stride, 0)
            outer = outer.with_padding(outer.span - 1 - first, 0)
            splits.append((inner.fitted(n, end - first), outer.fitted(outputs, end - first)))
    return splits


def splits_of(g: ConvGeometry) -> list[Split]:
    """The first has all taps on the side of `x`."""
    options = list(map(_axis_splits, g.windows, g.sizes))
    options[:-3] = [each[:1] for each in options[:-3]]
    splits = []
    for axes in itertools.product(*options):
        inner, outer = zip(*axes, strict=True)
        splits.append(
            Split(
                Unfolding(g.sizes, inner, g.groups, g.group_in),
                Unfolding(g.out_sizes, outer, g.groups, g.group_out),
            )
        )
    return splits


def kernel_matrix(w: jax.Array, split: Split) -> jax.Array:
    """`(G, columns of x, columns of y)`."""
    x, y = split
    rank = len(x.sizes)
    grid = itertools.chain(*zip(y.taps, x.taps, strict=True))
    w = resized(
        w, [(0, k - n) for k, n in zip(split.taps, w.shape, strict=False)], first_axis=0
    )
    w = w.reshape(*grid, x.width, x.groups, y.width)
    w = jnp.flip(w, range(0, 2 * rank, 2)).transpose(_matrix_order(rank))
    return w.reshape(x.groups, x.columns, y.columns)


def kernel_from_matrix(matrix: jax.Array, split: Split, shape: Shape) -> jax.Array:
    x, y = split
    rank = len(x.sizes)
    w = matrix.reshape(x.groups, *x.taps, x.width, *y.taps, y.width)
    w = jnp.moveaxis(w, range(w.ndim), _matrix_order(rank))
    w = jnp.flip(w, range(0, 2 * rank, 2)).reshape(*split.taps, *shape[rank:])
    return w[tuple(map(slice, shape))]


def _matrix_order(rank: int) -> list[int]:
    end = 2 * rank
    return [end + 1, *range(1, end, 2), end, *range(0, end, 2), end + 2]
