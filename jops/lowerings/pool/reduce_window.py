"""Pools as `lax.reduce_window`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import min_dim
from jax.extend.core.primitives import select_and_scatter_add_p

from jops.lowerings import cells
from jops.lowerings.edges import resized, spread_out
from jops.lowerings.fusion import unfused
from jops.lowerings.pool.indexed import scatter
from jops.lowerings.pool.problem import Lowering, divided
from jops.lowerings.taps import combined
from jops.lowerings.target import Target
from jops.shapes.dtypes import is_inexact, lowest
from jops.shapes.geometry import PoolGeometry
from jops.shapes.sizes import are_static
from jops.shapes.window import Window

_MOST_PLACED_TAPS = 64


def sliding_windows(g: PoolGeometry) -> tuple[Window, ...]:
    return cast(tuple[Window, ...], g.windows)


def cropped(x: jax.Array, g: PoolGeometry, fill: Any) -> tuple[jax.Array, list[Window]]:
    """Applies negative padding, and gives windows that have only the rest."""
    windows = []
    for axis, w in enumerate(sliding_windows(g), start=1):
        if are_static(w.low, w.high) and min(w.low, w.high) < 0:
            x = resized(x, [(w.low, w.high)], fill, first_axis=axis)
            w = Window(w.size, w.stride, w.dilation, high=w.overhang)
        windows.append(Window(w.size, w.stride, w.dilation, w.low, w.high + w.overhang))
    return x, windows


def _reduce(operands: Any, fills: Any, combine: Callable, g: PoolGeometry) -> Any:
    if g.is_global and Target.current().platform != "cpu":
        # One thread of a GPU would walk a whole window.
        axes = range(1, 1 + len(g.sizes))
        reduced = lax.reduce(operands, fills, combine, axes)
        return jax.tree.map(lambda y: lax.expand_dims(y, axes), reduced)

    def prepared(x: jax.Array, fill: Any) -> tuple[jax.Array, list[Window]]:
        x, windows = cropped(x, g, fill)
        margins = [(w.low, w.high) for w in windows]
        thin = any(n == 1 and m != (0, 0) for n, m in zip(x.shape[1:], margins, strict=False))
        if thin and combine is lax.add and Target.current().platform == "cpu":
            # XLA's CPU sums repeat an axis of size 1 instead of padding it. That does
            # not change a maximum.
            x = unfused(functools.partial(resized, x, margins, fill))
            windows = [w.with_padding(0, 0) for w in windows]
        return x, windows

    flat, tree = jax.tree.flatten(operands)
    arrays, (windows, *_) = zip(*map(prepared, flat, jax.tree.leaves(fills)), strict=True)
    every_axis = [Window(1), *windows, Window(1)]
    return lax.reduce_window(
        jax.tree.unflatten(tree, arrays),
        fills,
        combine,
        [w.size for w in every_axis],
        [w.stride for w in every_axis],
        [(w.low, w.high) for w in every_axis],
        window_dilation=[w.dilation for w in every_axis],
    )


def sum_pool(x: jax.Array, g: PoolGeometry) -> jax.Array:
    return divided(_reduce(x, np.zeros((), x.dtype), lax.add, g), g)


def max_pool(x: jax.Array, g: PoolGeometry) -> jax.Array:
    return _reduce(x, lowest(x.dtype), lax.max, g)


def max_with_nans(x: jax.Array, g: PoolGeometry) -> jax.Array:
    """XLA's CPU reductions can drop a NaN, unless their windows overlap."""
    if not is_inexact(x.dtype):
        return max_pool(x, g)
    y = max_pool(x, g)
    return y + jnp.where(max_pool(jnp.isnan(x).astype(np.int8), g) > 0, np.nan, -0.0)


def _uncropped(dx: jax.Array, g: PoolGeometry, starts: list[int]) -> jax.Array:
    """Fits values that begin at cells `starts` to `x`, with zeros in cropped cells."""
    crops = [(min_dim(w.low, 0), min_dim(w.high, 0)) for w in sliding_windows(g)]
    margins = [
        (start, n + high - start - have)
        for start, n, (_, high), have in zip(starts, g.sizes, crops, dx.shape[1:], strict=False)
    ]
    return resized(resized(dx, margins), [(0, -high) for _, high in crops])


def sum_pool_transpose(dy: jax.Array, g: PoolGeometry) -> jax.Array:
    windows = sliding_windows(g)
    dy = spread_out(dy, [w.stride for w in windows])
    full = [Window(w.size, 1, w.dilation, w.span - 1, w.span - 1) for w in windows]
    dx = sum_pool(dy, dataclasses.replace(g, sizes=dy.shape[1:-1], windows=tuple(full)))
    return _uncropped(dx, g, [-w.low for w in windows])


def argmax_pool(x: jax.Array, g: PoolGeometry) -> tuple[jax.Array, ...]:
    def better(a: Any, b: Any) -> Any:
        (u, i), (v, j) = a, b
        # Jitted helpers, such as `jnp.where`, fail in here when sizes are symbolic.
        nothing = np.int32(0)
        earlier = lax.bitwise_or(
            lax.lt(j, nothing), lax.bitwise_and(lax.ge(i, nothing), lax.lt(i, j))
        )
        larger = lax.select(lax.eq(u, v), earlier, lax.gt(u, v))
        later_nan = lax.bitwise_or(lax.eq(v, v), lax.gt(i, j))
        first = lax.select(lax.ne(u, u), later_nan, larger)
        return lax.select(first, u, v), lax.select(first, i, j)

    pairs = (x, jnp.broadcast_to(_positions(g), x.shape))
    return _reduce(pairs, (lowest(x.dtype), np.array(-1, np.int32)), better, g)


def _positions(g: PoolGeometry) -> jax.Array:
    return cells.flat_index(cells.grid(g.sizes), g.sizes)[None, ..., None]


def select_and_scatter(dy: jax.Array, x: jax.Array, g: PoolGeometry) -> jax.Array:
    """JAX's own gradient of a max pool."""
    every_axis = [Window(1), *cropped(x, g, 0)[1], Window(1)]
    x, uncrop = jax.vjp(lambda x: cropped(x, g, lowest(x.dtype))[0], x.astype(dy.dtype))
    dx = select_and_scatter_add_p.bind(
        dy,
        x,
        select_prim=lax.ge_p,
        window_dimensions=tuple(w.size for w in every_axis),
        window_strides=tuple(w.stride for w in every_axis),
        padding=tuple((w.low, w.high) for w in every_axis),
    )
    return uncrop(dx)[0]


def scatter_argmax(dy: jax.Array, winners: jax.Array, g: PoolGeometry) -> jax.Array:
    if g.is_global:
        return jnp.where(winners == _positions(g), dy, np.zeros((), dy.dtype))
    if math.prod(g.taps) > _MOST_PLACED_TAPS or not are_static(*g.sizes):
        return scatter(dy, winners, g.sizes)
    windows = sliding_windows(g)

    def term(taps: tuple[int, ...]) -> jax.Array:
        sources = cells.sources(windows, g.sizes, taps)
        own = jnp.where(cells.missing(sources), -2, cells.flat_index(sources, g.sizes))
        won = jnp.where(winners == own[None, ..., None], dy, np.zeros((), dy.dtype))
        starts = [t * w.dilation - w.low for t, w in zip(taps, windows, strict=True)]
        return _uncropped(spread_out(won, [w.stride for w in windows]), g, starts)

    return combined(map(term, itertools.product(*map(range, g.taps))))


LOWERING = Lowering(
    name="reduce_window",
    sum_pool=sum_pool,
    sum_pool_transpose=sum_pool_transpose,
    max_pool=max_pool,
    argmax_pool=argmax_pool,
    scatter_argmax=scatter_argmax,
)
