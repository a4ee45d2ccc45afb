"""Turns a checked pool into a function of its input."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.core import min_dim

from jops.lowerings import cells
from jops.lowerings.arithmetic import exact_quotient
from jops.lowerings.edges import apart_from_padding
from jops.lowerings.pool import reduce_window, xla
from jops.lowerings.pool.problem import divided
from jops.lowerings.pool.select import parse_implementation
from jops.lowerings.target import Target
from jops.ops.arrange import cuts_along, from_canonical, same_axes, to_canonical, transpose_for
from jops.ops.dispatch import Plan
from jops.ops.margins import before_extending, extended
from jops.primitives.pool import argmax_pool_p, max_pool_p, sum_pool_p
from jops.shapes import dtypes
from jops.shapes.arguments import flag, real
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import PoolGeometry
from jops.shapes.pool_call import PoolCall, parse_adaptive, parse_pool
from jops.shapes.window import Bins, PoolAxis


def pool_plan(call: PoolCall, forced: str | None, pool: Callable[..., Any]) -> Plan:
    """Wraps a function of canonical arrays."""
    frame = call.frame
    # XLA folds a transposition into the one reduction that a global pool is.
    transpose = lax.transpose if call.geometry.is_global else transpose_for(forced)

    def run(*arrays: jax.Array) -> Any:
        canonical = (to_canonical(x, frame.layout, frame, transpose) for x in arrays)
        result = pool(*(extended(x, call.margins) for x in canonical))
        return jax.tree.map(lambda y: from_canonical(y, frame, transpose), result)

    return Plan(
        run=run,
        layouts=(frame.layout.text,) * 2,
        sources=same_axes(frame.layout, frame.layout),
        cuts=cuts_along(
            (*frame.layout.batch, "C"), frame.layout, dict.fromkeys((0, 1), frame.layout)
        ),
    )


def parse(op: str, x: ShapeDtypeStruct, options: dict[str, Any]) -> PoolCall:
    parser: Any = parse_adaptive if "output_size" in options else parse_pool
    return parser(op, x.shape, **options)


def total(x: jax.Array, g: PoolGeometry, forced: str | None) -> jax.Array:
    """Narrow floats are summed in float32, and rounded once."""
    if forced != "xla" and not (forced is None and g.is_global):
        return sum_pool_p.bind(x, geometry=g, implementation=forced)
    wide = x.astype(dtypes.sum_dtype(x.dtype))
    if forced == "xla":
        sums = xla.total(wide, g, Target.while_tracing(jax.typeof(x)))
    else:
        sums = wide.sum(tuple(range(1, x.ndim - 1)), wide.dtype, keepdims=True)
    return divided(sums, g).astype(x.dtype)


def maximum(x: jax.Array, g: PoolGeometry, forced: str | None) -> jax.Array:
    if forced != "xla":
        return max_pool_p.bind(x, geometry=g, implementation=forced)
    # Widened, so that JAX's gradient sums in float32.
    wide = apart_from_padding(x, Target.while_tracing(jax.typeof(x)).platform).astype(
        dtypes.sum_dtype(x.dtype)
    )
    y = reduce_window.max_with_nans(wide, g)
    if not dtypes.is_inexact(x.dtype):
        y = jnp.maximum(y, dtypes.lowest(x.dtype).astype(y.dtype))
    return y.astype(x.dtype)


def plan_max(
    op: str,
    x: ShapeDtypeStruct,
    *,
    return_indices: Any,
    implementation: Any = None,
    **options: Any,
) -> Plan:
    call, forced = parse(op, x, options), parse_implementation(implementation)
    g, with_indices = call.geometry, flag(return_indices, "return_indices")
    if dtypes.is_complex(x.dtype):
        raise TypeError(f"`x` is {x.dtype}, and complex numbers have no order.")

    def pool(x: jax.Array) -> Any:
        values = x.astype(np.uint8) if x.dtype == np.bool_ else x
        if not with_indices:
            return maximum(values, g, forced).astype(x.dtype)
        if forced == "xla":
            y, (_, indices) = (
                maximum(values, g, forced),
                reduce_window.argmax_pool(lax.stop_gradient(values), g),
            )
        else:
            y, indices = argmax_pool_p.bind(values, geometry=g, implementation=forced)
        return y.astype(x.dtype), before_extending(
            indices, call.margins, call.frame.spatial_shape
        )

    return pool_plan(call, forced, pool)


def plan_min(op: str, x: ShapeDtypeStruct, **options: Any) -> Plan:
    plan = plan_max(op, x, **options)
    reverse = jnp.negative if dtypes.is_inexact(x.dtype) else jnp.invert

    def run(x: jax.Array) -> Any:
        y = plan.run(reverse(x))
        return (reverse(y[0]), y[1]) if isinstance(y, tuple) else reverse(y)

    return dataclasses.replace(plan, run=run)


def plan_sum(op: str, x: ShapeDtypeStruct, *, implementation: Any, **options: Any) -> Plan:
    call, forced = parse(op, x, options), parse_implementation(implementation)
    wide = dtypes.sum_dtype(x.dtype)
    if not dtypes.is_inexact(x.dtype) and x.dtype.itemsize < 4:
        terms = math.prod(map(min_dim, call.geometry.taps, call.geometry.sizes))
        dtypes.check_int32_sum(
            terms, dtypes.magnitude(x.dtype), "Shrink `window`, or convert `x` to floats."
        )
    result = x.dtype if dtypes.is_inexact(x.dtype) else wide
    return pool_plan(call, forced, lambda x: total(x.astype(result), call.geometry, forced))


def _cells_per_window(window: PoolAxis, n: int, with_padding: bool) -> Any:
    outputs = cells.count_to(window.output_size(n))
    if isinstance(window, Bins):
        first, end = cells.bin_edges(window, n, outputs)
        return end - first
    if window.overhang == 0 and (with_padding or window.low == window.high == 0):
        return cells.as_index(window.size)
    first, end = -window.low, n + window.high
    if not with_padding:
        first, end = -min_dim(window.low, 0), n + min_dim(window.high, 0)

    def taps_before(cell: int) -> Any:
        distance = cells.as_index(cell + window.low) - outputs * window.stride
        return (-(-distance // window.dilation)).clip(0, window.size)

    return (taps_before(end) - taps_before(first)).clip(1)


def plan_average(
    op: str,
    x: ShapeDtypeStruct,
    *,
    count_include_pad: Any = True,
    divisor: Any = None,
    implementation: Any = None,
    **options: Any,
) -> Plan:
    call, forced = parse(op, x, options), parse_implementation(implementation)
    g, with_padding = call.geometry, flag(count_include_pad, "count_include_pad")
    fixed = None if divisor is None else real(divisor, "divisor")
    if fixed is not None and not 0 < abs(fixed) < math.inf:
        raise ShapeError(f"`divisor` must be finite and not zero, but got {divisor}.")
    result = dtypes.float_dtype(x.dtype)
    wide = dtypes.sum_dtype(result)

    def pool(x: jax.Array) -> jax.Array:
        is_whole = not dtypes.is_inexact(x.dtype)
        counts = [
            _cells_per_window(window, n, with_padding)
            for window, n in zip(g.windows, g.sizes, strict=True)
        ]
        if not is_whole and (fixed or all(isinstance(count, int) for count in counts)):
            # One divisor for all windows saves a pass over the sums.
            mean = dataclasses.replace(g, divisor=float(fixed or math.prod(counts)))
            return total(x, mean, forced)
        axes = [
            cells.along(jnp.asarray(count, jnp.finfo(wide).dtype), axis, x.ndim)
            for axis, count in enumerate(counts, 1)
        ]
        sums, count = (
            total(x.astype(wide), g, forced),
            fixed or functools.reduce(jnp.multiply, axes),
        )
        return (exact_quotient(sums, count) if is_whole else sums / count).astype(result)

    return pool_plan(call, forced, pool)


def plan_global(op: str, x: ShapeDtypeStruct, *, layout: Any, keepdims: Any) -> Plan:
    options = {"output_size": 1, "layout": layout}
    if op == "global_max_pool":
        plan = plan_max(op, x, return_indices=False, **options)
    else:
        plan = plan_average(op, x, **options)
    if flag(keepdims, "keepdims"):
        return plan
    parsed = parse(op, x, options).frame.layout
    dropped = [parsed.position(name) for name in parsed.spatial]
    kept = parsed.text.translate(dict.fromkeys(map(ord, parsed.spatial)))
    axes = [axis for axis in range(x.ndim) if axis not in dropped]
    return Plan(
        run=lambda x: lax.squeeze(plan.run(x), dropped),
        layouts=(parsed.text, kept),
        sources=tuple(plan.sources[axis] for axis in axes),
        cuts={axes.index(axis): cut for axis, cut in plan.cuts.items()},
    )
