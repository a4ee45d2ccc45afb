"""Pools as elementwise sums and maxima of gathered channel rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.lowerings import cells
from jops.lowerings.cells import Index
from jops.lowerings.fusion import unfused
from jops.lowerings.pool.indexed import scatter
from jops.lowerings.pool.problem import Lowering, divided
from jops.lowerings.taps import over_taps
from jops.shapes.dtypes import lowest
from jops.shapes.geometry import PoolGeometry
from jops.shapes.sizes import MAX_INDEX, are_static
from jops.shapes.window import Window

_MOST_TAPS_IN_ONE_PASS = 27
_MOST_CANDIDATES = 27
_READS_PER_STORE = 6


def _at_most(counts: Sequence[int], limit: int) -> bool:
    return are_static(*counts) and math.prod(counts) <= limit


def _passes(g: PoolGeometry) -> list[PoolGeometry]:
    """A window is the same as one thin window along each axis in turn."""
    thin = [
        dataclasses.replace(
            g,
            sizes=g.out_sizes[:axis] + g.sizes[axis:],
            windows=tuple(window if i == axis else Window(1) for i in range(len(g.sizes))),
            divisor=g.divisor if axis == len(g.sizes) - 1 else 1,
        )
        for axis, window in enumerate(g.windows)
    ]
    if not _at_most(g.taps, _MOST_TAPS_IN_ONE_PASS):
        return thin
    return min([g], thin, key=_reads)


def _reads(passes: Sequence[PoolGeometry]) -> float:
    """For each cell of the input."""
    outputs, total = 1.0, 0.0
    for g in passes:
        for window, n in zip(g.windows, g.sizes, strict=True):
            is_fixed = are_static(n, window.output_size(n))
            outputs *= (
                window.output_size(n) / n if is_fixed else 1 / getattr(window, "stride", 1)
            )
        total += outputs * (math.prod(g.taps) + _READS_PER_STORE)
    return total


def _readers(g: PoolGeometry, slots: Sequence[Index]) -> list[Index]:
    readers = map(cells.output_index, g.windows, g.sizes, cells.grid(g.sizes), slots)
    return [output for output, _ in readers]


def _reduced(x: jax.Array, g: PoolGeometry, combine: Callable, fill: Any) -> jax.Array:
    def one_pass(x: jax.Array, g: PoolGeometry) -> jax.Array:
        def read(taps: Sequence[Index]) -> jax.Array:
            return cells.read(x, cells.sources(g.windows, g.sizes, taps), fill)

        return unfused(lambda: divided(over_taps(read, g.taps, combine), g))

    return functools.reduce(one_pass, _passes(g), x)


def sum_pool(x: jax.Array, g: PoolGeometry) -> jax.Array:
    return _reduced(x, g, lax.add, 0)


def max_pool(x: jax.Array, g: PoolGeometry) -> jax.Array:
    return _reduced(x, g, lax.max, lowest(x.dtype))


def sum_pool_transpose(dy: jax.Array, g: PoolGeometry) -> jax.Array:
    def one_pass(dy: jax.Array, g: PoolGeometry) -> jax.Array:
        return divided(over_taps(lambda slots: cells.read(dy, _readers(g, slots)), g.reach), g)

    for step in reversed(_passes(g)):
        dy = unfused(functools.partial(one_pass, dy, step))
    return dy


def argmax_pool(x: jax.Array, g: PoolGeometry) -> tuple[jax.Array, ...]:
    # The least key among a window's maxima wins. A cell's key is its position,
    # and a NaN's is below zero and falls with its position.
    def one_pass(
        x: jax.Array, keys: jax.Array | None, y: jax.Array, g: PoolGeometry, last: bool
    ) -> jax.Array:
        def candidate(taps: Sequence[Index]) -> jax.Array:
            sources = cells.sources(g.windows, g.sizes, taps)
            value = cells.read(x, sources, lowest(x.dtype))
            if keys is not None:
                key = cells.read(keys, sources, MAX_INDEX)
                return jnp.where((value == y) | jnp.isnan(value), key, MAX_INDEX)
            key = jnp.where(
                cells.missing(sources), MAX_INDEX, cells.flat_index(sources, g.sizes)
            )[None, ..., None]
            return jnp.where(value == y, key, jnp.where(jnp.isnan(value), ~key, MAX_INDEX))

        best = over_taps(candidate, g.taps, lax.min)
        if last:
            return jnp.where(best == MAX_INDEX, -1, jnp.where(best < 0, ~best, best))
        return best

    keys: Any = None
    passes = _passes(g)
    for step in passes:
        maxima = max_pool(x, step)
        keys = unfused(functools.partial(one_pass, x, keys, maxima, step, step is passes[-1]))
        x = maxima
    return x, keys


def _unmasked(x: jax.Array, indices: Sequence[Index]) -> jax.Array:
    """Gathers by flat position: XLA would store indices that two gathers share."""
    sizes = x.shape[1:-1]
    if not are_static(*sizes):
        return cells.gather(x, indices)
    return cells.gather(lax.collapse(x, 1, -1), [cells.flat_index(indices, sizes)])


def scatter_argmax(dy: jax.Array, winners: jax.Array, g: PoolGeometry) -> jax.Array:
    if not _at_most(g.reach, _MOST_CANDIDATES):
        return scatter(dy, winners, g.sizes)

    def claimed() -> jax.Array:
        own = cells.flat_index(cells.grid(g.sizes), g.sizes)[None, ..., None]

        def term(slots: Sequence[Index]) -> jax.Array:
            outputs = _readers(g, slots)
            won = cells.read(winners, outputs, -1) == own
            return jnp.where(won, _unmasked(dy, outputs), np.zeros((), dy.dtype))

        return over_taps(term, g.reach)

    return unfused(claimed)


LOWERING = Lowering(
    name="gathered",
    sum_pool=sum_pool,
    sum_pool_transpose=sum_pool_transpose,
    max_pool=max_pool,
    argmax_pool=argmax_pool,
    scatter_argmax=scatter_argmax,
)
