"""Lp pooling, in steps whose powers stay within the range of floats."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax

from jops.lowerings import cells
from jops.lowerings.arithmetic import power
from jops.lowerings.pool.select import parse_implementation
from jops.ops import pool_plan
from jops.ops.dispatch import Plan
from jops.shapes import dtypes
from jops.shapes.arguments import positive_number
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import PoolGeometry
from jops.shapes.sizes import are_static, ceil_div

# Nested loops add up a long window as a tree, which keeps rounding errors small.
_LONGEST_LOOP = 64
_MOST_UNROLLED = 9


def plan(op: str, x: ShapeDtypeStruct, p: Any, *, implementation: Any, **options: Any) -> Plan:
    call, forced = pool_plan.parse(op, x, options), parse_implementation(implementation)
    if not isinstance(p, ShapeDtypeStruct):
        norms = functools.partial(_norms, call.geometry, forced, positive_number(p, "p"))
        return pool_plan.pool_plan(call, forced, norms)
    if p.size != 1 or dtypes.is_complex(p.dtype):
        raise ShapeError(f"`p` must be one real number, but it is {p.dtype} {p.shape}.")

    def given(p: Any) -> Plan:
        return pool_plan.pool_plan(
            call, forced, functools.partial(_norms, call.geometry, forced, p)
        )

    cuts = {axis: {0: cut[0]} for axis, cut in given(None).cuts.items()}
    return dataclasses.replace(given(None), run=lambda x, p: given(p).run(x), cuts=cuts)


def _norms(g: PoolGeometry, forced: str | None, exponent: Any, x: jax.Array) -> jax.Array:
    is_traced = isinstance(exponent, jax.Array)

    def plain(size: jax.Array) -> jax.Array:
        return power(pool_plan.total(power(size, exponent), g, forced), 1 / exponent)

    def norm(size: jax.Array) -> jax.Array:
        if not is_traced and exponent <= 2:
            return plain(size) if exponent <= 1 else _in_bands(plain, size, exponent)
        peak = pool_plan.maximum(size, g, forced)
        peak = jnp.where(peak < 0, 0, peak)
        if is_traced:
            p = exponent.reshape(()).astype(size.dtype)
            return jnp.where(p > 0, _by_taps(size, peak, g, p), jnp.nan)
        return peak if math.isinf(exponent) else _by_taps(size, peak, g, exponent)

    result = jnp.finfo(dtypes.float_dtype(x.dtype)).dtype
    x = x.astype(dtypes.sum_dtype(dtypes.float_dtype(x.dtype)))
    # JAX gives |x| a slope of 1 at zero.
    return norm(jnp.where(x == 0, 0, jnp.abs(x))).astype(result)


def _scale(peak: jax.Array) -> jax.Array:
    return lax.stop_gradient(jnp.where((peak == 0) | jnp.isinf(peak), 1, peak))


def _in_bands(norm: Callable[[jax.Array], jax.Array], size: jax.Array, p: float) -> jax.Array:
    """The norm of three norms: of the tiny, the ordinary and the huge cells, each rescaled."""
    bits = jnp.finfo(size.dtype).maxexp
    edge, shift = 2.0 ** (3 * bits // 8), 2.0 ** (bits // 2)
    tiny, huge = size < 1 / edge, size > edge
    bands = ((tiny, 1 / shift), (~(tiny | huge), 1.0), (huge, shift))
    norms = [norm(jnp.where(band, size, 0) / unit) * unit for band, unit in bands]
    scale = _scale(functools.reduce(jnp.maximum, norms))
    return scale * power(functools.reduce(jnp.add, (power(n / scale, p) for n in norms)), 1 / p)


def _by_taps(size: jax.Array, peak: jax.Array, g: PoolGeometry, p: Any) -> jax.Array:
    """Each window is scaled by its own peak."""
    scale, taps = _scale(peak), math.prod(g.taps)

    def total(first: jax.Array, count: int) -> jax.Array:
        if count == 1:
            cell = cells.read(
                size, cells.sources(g.windows, g.sizes, jnp.unravel_index(first, g.taps))
            )
            return power(jnp.where(first < jnp.asarray(taps), cell, 0) / scale, p)
        step = 1
        while are_static(count) and step * _LONGEST_LOOP < count:
            step *= _LONGEST_LOOP
        part = jax.checkpoint(functools.partial(total, count=step), prevent_cse=False)
        starts = first + step * jnp.arange(ceil_div(count, step), dtype=np.int32)
        is_short = are_static(taps) and taps <= _MOST_UNROLLED
        zeros = jnp.zeros_like(scale)
        return lax.scan(lambda s, i: (s + part(i), None), zeros, starts, unroll=is_short)[0]

    return scale * power(total(jnp.int32(0), taps), 1 / p)
