"""Stock JAX's convolutions and pooling windows, and what replaces each."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import convert_element_type_p

from jops.ops import general
from jops.ops.pool import max_pool, min_pool, sum_pool
from jops.primitives.reorder import inverse, reorder
from jops.shapes.dtypes import is_complex, is_inexact
from jops.shapes.layout import MAX_SPATIAL_RANK
from jops.shapes.sizes import MAX_INDEX, surely_less
from jops.shapes.window import Window


def _sum(x: jax.Array, **options: Any) -> jax.Array:
    # Wide integers wrap as lax's do, with no limit on the window.
    wide = x if is_inexact(x.dtype) or x.dtype.itemsize >= 4 else x.astype(np.int32)
    return sum_pool(wide, **options).astype(x.dtype)


CONVOLUTION = "conv_general_dilated"
_POOLS: dict[str, Any] = {
    "reduce_window_max": max_pool,
    "reduce_window_min": min_pool,
    "reduce_window_sum": _sum,
}
_POOL_DERIVATIVES = ("select_and_scatter_add", "select_and_gather_add")
NAMES = (CONVOLUTION, "reduce_window", *_POOLS, *_POOL_DERIVATIVES)


class Op(NamedTuple):
    """One use of a stock primitive, with the abstract values of its arrays."""

    name: str
    params: Mapping[str, Any]
    operands: tuple[Any, ...]
    result: Any

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Op":
        operands = tuple(each.aval for each in eqn.invars)
        return cls(eqn.primitive.name, eqn.params, operands, eqn.outvars[0].aval)


class Pad(NamedTuple):
    """Zeros put around and between the cells of an array, which it does not keep alive."""

    result: weakref.ref[Any]
    source: weakref.ref[Any]
    config: Sequence[tuple[int, int, int]]

    @classmethod
    def of(cls, result: Any, source: Any, fill: Any, config: Any) -> "Pad | None":
        if not isinstance(source, jax.Array) or isinstance(fill, jax.core.Tracer):
            return None
        is_linear = is_inexact(source.dtype) and 0 not in source.shape and np.asarray(fill) == 0
        return cls(weakref.ref(result), weakref.ref(source), config) if is_linear else None


def windows(op: Op) -> dict[int, Window]:
    """The window along each axis of the first operand that one slides along."""
    p = op.params
    if op.name == CONVOLUTION:
        lhs, rhs, _ = p["dimension_numbers"]
        taps = [op.operands[1].shape[axis] for axis in rhs[2:]]
        each = zip(
            lhs[2:], taps, p["window_strides"], p["rhs_dilation"], p["padding"], strict=True
        )
        return {axis: Window(k, s, d, *pad) for axis, k, s, d, pad in each}
    sizes = p["window_dimensions"]
    dilation = p.get("window_dilation", [1] * len(sizes))
    every = zip(sizes, p["window_strides"], dilation, p["padding"], strict=True)
    every_window = (Window(k, s, d, *pad) for k, s, d, pad in every)
    return {axis: w for axis, w in enumerate(every_window) if w != Window(1)}


def refusal(op: Op) -> str | None:
    """Why an op is left as it is."""
    if op.name == "reduce_window":
        return "it reduces with a function or initial value of its own"
    if op.name == CONVOLUTION:
        return general.refusal(op.operands[0], op.operands[1], op.result)
    if op.name == "select_and_gather_add" and max(op.params["base_dilation"]) > 1:
        return "it is a derivative over a dilated input"
    if any(0 in each.shape for each in (*op.operands, op.result)):
        return "its operand or result is empty"
    if not 1 <= len(windows(op)) <= MAX_SPATIAL_RANK:
        return f"its window slides along {len(windows(op))} axes"
    if op.name != "reduce_window_sum" and is_complex(op.result.dtype):
        return "it orders complex numbers"
    if any(surely_less(MAX_INDEX, math.prod(each.shape)) for each in op.operands):
        return "its cells may not fit int32 indices"
    return None


def replace(op: Op, args: Sequence[Any], pad: Pad | None) -> jax.Array:
    """The op's result, by jops. `pad` is the op just before it, if that was one."""
    result = _replacement(op, args, pad)
    if not op.result.weak_type:
        return result
    return convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=True, sharding=None
    )


def _replacement(op: Op, args: Sequence[Any], pad: Pad | None) -> jax.Array:
    if op.name == CONVOLUTION:
        return general.in_place_of_primitive(args[0], args[1], op.result, **op.params)
    sliding, gaps = windows(op), op.params.get("base_dilation", ())
    x = jnp.asarray(args[-1])
    if max(gaps, default=1) > 1:
        return _over_dilated(_POOLS[op.name], sliding, gaps, x)
    if op.name == "reduce_window_sum":
        source = pad.source() if pad and pad.result() is args[0] else None
        if pad and source is not None and (strided := _before_transposition(pad, sliding)):
            return _transposed(functools.partial(_pooled, _sum, strided), op.result, source)
        return _pooled(_sum, sliding, x)
    smallest = op.name == "reduce_window_min" or op.params.get("select_prim") is lax.le_p
    pool = functools.partial(_pooled, min_pool if smallest else max_pool, sliding)
    if op.name == "select_and_scatter_add":
        return jax.vjp(pool, x)[1](args[0])[0]
    if op.name == "select_and_gather_add":
        return jax.jvp(pool, (x,), (args[0],))[1]
    return pool(x)


def _before_transposition(pad: Pad, sliding: dict[int, Window]) -> dict[int, Window] | None:
    """JAX writes a sum pool's gradient as a sum pool of the cotangent with zeros put in."""
    strided = {}
    for axis, (low, high, interior) in enumerate(pad.config):
        w = sliding.get(axis, Window(1))
        if w != Window(w.size, dilation=w.dilation):
            return None
        original = Window(w.size, interior + 1, w.dilation, low, high).with_opposite_padding()
        if original != Window(1):
            strided[axis] = original
    return strided if len(strided) <= MAX_SPATIAL_RANK else None


def _transposed(function: Callable[..., jax.Array], like: Any, dy: jax.Array) -> jax.Array:
    return jax.linear_transpose(function, like)(dy)[0]


def _over_dilated(
    pool: Callable[..., jax.Array],
    sliding: dict[int, Window],
    gaps: Sequence[int],
    x: jax.Array,
) -> jax.Array:
    """The gaps hold the pool's identity, which is what it gives for padding alone."""
    identity = pool(jnp.zeros((1, 1), x.dtype), window=(1,), padding=[(1, 0)])[0, 0]
    return _pooled(pool, sliding, lax.pad(x, identity, [(0, 0, gap - 1) for gap in gaps]))


def _pooled(
    pool: Callable[..., jax.Array], sliding: dict[int, Window], x: jax.Array
) -> jax.Array:
    """The last axis that no window slides along serves as the channels."""
    if len(sliding) == x.ndim:
        return _pooled(pool, sliding, x[..., None])[..., 0]
    *batch, channels = (axis for axis in range(x.ndim) if axis not in sliding)
    order = (*batch, *sliding, channels)
    y = pool(
        reorder(x, order),
        window=[w.size for w in sliding.values()],
        strides=[w.stride for w in sliding.values()],
        dilation=[w.dilation for w in sliding.values()],
        padding=[(w.low, w.high) for w in sliding.values()],
    )
    return reorder(y, inverse(order))
