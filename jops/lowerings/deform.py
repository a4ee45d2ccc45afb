"""Reads an array between its cells, at the points to which offsets move some taps.

The operands are canonical `x`, the `(taps, rank)` places of those taps in the window, their
`(rank, N, taps, groups, *out)` moves, and any factors, which lack that first axis. The
result is `(N, *out, taps * C)`.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jops.kernels import deform
from jops.lowerings import cells, native
from jops.lowerings.taps import combined
from jops.lowerings.target import Target
from jops.shapes.geometry import ConvGeometry


def in_jax(
    x: jax.Array,
    places: jax.Array,
    moves: jax.Array,
    *factors: jax.Array,
    geometry: ConvGeometry,
) -> list[jax.Array]:
    g, (_, batch, taps, groups, *_) = geometry, moves.shape
    rows = x.reshape(batch, math.prod(g.sizes) * groups, g.in_channels // groups)
    moves, *masks = (
        jnp.moveaxis(a, (-g.rank - 2, -g.rank - 1), (-2, -1)) for a in (moves, *factors)
    )
    sides, terms = [], []
    for axis, (window, n) in enumerate(zip(g.windows, g.sizes, strict=True)):
        move = jnp.clip(moves[axis], -deform.FARTHEST, deform.FARTHEST)
        outputs = cells.along(cells.count_to(g.out_sizes[axis]), axis + 1, move.ndim)
        start = (
            outputs * window.stride
            + places[:, axis, None] * window.dilation
            - cells.as_index(window.low)
        )
        first, part = start + jnp.floor(move).astype(np.int32), move - jnp.floor(move)
        sides.append([(cells.within(n, first), 1 - part), (cells.within(n, first + 1), part)])
    read = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
    for corner in itertools.product(*sides):
        indices, shares = zip(*corner, strict=True)
        values = read(
            rows,
            cells.flat_index(indices, g.sizes) * groups + np.arange(groups, dtype=np.int32),
        )
        terms.append(
            jnp.where(cells.missing(indices)[..., None], 0, values)
            * functools.reduce(jnp.multiply, (*shares, *masks))[..., None]
        )
    return [combined(terms).reshape(batch, *g.out_sizes, taps * g.in_channels)]


def run(*operands: jax.Array, geometry: ConvGeometry, target: Target) -> list[jax.Array]:
    x, _, moves, *factors = operands
    if native.refusal(target, x.dtype, x.shape) or not x.size:
        return in_jax(*operands, geometry=geometry)
    (y,) = native.run(deform.write, (geometry, *moves.shape[2:4], bool(factors)), *operands)
    return [y.reshape(*y.shape[:-3], -1)]
