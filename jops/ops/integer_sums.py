"""The exact sums of a convolution of 8-bit integers less their zero points."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.lowerings.conv import zero_points
from jops.lowerings.conv.epilogue import Operands
from jops.ops.conv_plan import bind
from jops.ops.margins import extended
from jops.shapes import dtypes
from jops.shapes.conv_call import ConvCall
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.sizes import MAX_INDEX, are_static

_INT32 = np.dtype(np.int32)


def integer_sums(
    x: jax.Array, w: jax.Array, x_zero: Any, w_zero: Any, call: ConvCall, forced: str | None
) -> list[jax.Array]:
    """One int32 sum for each run of input channels that is too short to overflow."""
    g = call.geometry
    x_reach, w_reach = (
        dtypes.magnitude(each.dtype) if zero is None else 255
        for each, zero in ((x, x_zero), (w, w_zero))
    )
    taps = math.prod(g.taps)
    dtypes.check_int32_sum(taps, x_reach * w_reach, "Split the window of `w`.")
    x, x_zero = zero_points.as_bytes(extended(x, call.margins), x_zero, np.int8)
    w, w_zero = zero_points.as_bytes(w, w_zero, np.int8)
    run = MAX_INDEX // (x_reach * w_reach * taps)
    if not are_static(run, g.group_in) or g.group_in <= run:
        return [_sums(x, w, x_zero, w_zero, g, forced)]
    by_group, parts = x.reshape(*x.shape[:-1], g.groups, g.group_in), []
    for start in range(0, g.group_in, run):
        some = jax.lax.collapse(by_group[..., start : start + run], -2)
        narrower = dataclasses.replace(g, in_channels=some.shape[-1])
        kernel = w[..., start : start + run, :]
        parts.append(_sums(some, kernel, x_zero, w_zero, narrower, forced))
    return parts


def real_total(parts: list[jax.Array]) -> jax.Array:
    """The sum of integers as a float32, rounded once if int32 can hold it."""
    rough = functools.reduce(jnp.add, (part.astype(np.float32) for part in parts))
    if len(parts) == 1:
        return rough
    # A sum that has wrapped on its way is still right in the end.
    exact = functools.reduce(jnp.add, (part.astype(np.int32) for part in parts))
    return jnp.where(jnp.abs(rough) < 2.0**30, exact.astype(np.float32), rough)


def _sums(
    x: jax.Array, w: jax.Array, x_zero: Any, w_zero: Any, g: ConvGeometry, forced: str | None
) -> jax.Array:
    """`sum((x - a) * (w - b)) = sum(x * w) - b * sum(x) - a * sum(w - b)`, over the data."""
    y = bind(ConvPass.FORWARD, Operands(x, w), g, _INT32, forced)
    if w_zero is not None:
        per_group = dataclasses.replace(g, out_channels=g.groups)
        ones = jnp.ones_like(w, shape=per_group.shape("w"))
        totals = bind(ConvPass.FORWARD, Operands(x, ones), per_group, _INT32, forced)
        y -= w_zero * jnp.repeat(totals, g.group_out, -1)
    if x_zero is not None:
        weights = zero_points.sums_of_taps(w)
        if w_zero is not None:
            weights -= g.group_in * w_zero.reshape(-1)
        y -= x_zero * zero_points.over_taps_in_data(weights, g)
    return y
