"""Pooling primitives.

A sum pool and `spread` are each other's transposes. The derivative of a max pool
picks the tangent at its winners, and `place` is the transpose of that.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from jops.lowerings.edges import apart_from_padding
from jops.lowerings.pool import problem, select
from jops.lowerings.target import Target
from jops.primitives.base import define, define_batching, mapped_size, merged, unmerged
from jops.shapes.dtypes import is_inexact, sum_dtype
from jops.shapes.geometry import PoolGeometry
from jops.shapes.layout import Shape


def _define(name: str, *, pools: bool = True, dtype: Any = None) -> Primitive:
    def result(
        x: ShapedArray | jax.Array, *_: Any, geometry: PoolGeometry, **__: Any
    ) -> tuple[Shape, np.dtype]:
        geometry.check()
        sizes = geometry.out_sizes if pools else geometry.sizes
        return (x.shape[0], *sizes, x.shape[-1]), np.dtype(dtype or x.dtype)

    def lower(
        *operands: jax.Array,
        target: Target,
        geometry: PoolGeometry,
        implementation: str | None,
    ) -> jax.Array:
        shape, out_dtype = result(operands[0], geometry=geometry)
        if 0 in shape:
            return jnp.zeros(shape, out_dtype)
        if name == "pick":
            return problem.pick(*operands)
        if name == "place" and is_inexact(out_dtype):
            operands = (operands[0].astype(sum_dtype(out_dtype)), operands[1])
        lowering = select.pick(name, geometry, operands[0].shape, target, implementation)
        if lowering.name == "reduce_window":
            operands = (apart_from_padding(operands[0], target.platform), *operands[1:])
        return getattr(lowering, name)(*operands, geometry).astype(out_dtype)

    primitive = define(f"pool_{name}", result, lower)
    define_batching(primitive, functools.partial(_batch, primitive))
    return primitive


def _batch(
    primitive: Primitive,
    operands: tuple[jax.Array, ...],
    axes: tuple[int | None, ...],
    **params: Any,
) -> tuple[jax.Array, int]:
    size = mapped_size(operands, axes)
    batch = operands[0].shape[1 if axes[0] == 0 else 0]
    flat = (merged(x, axis, size, 0) for x, axis in zip(operands, axes, strict=True))
    return unmerged(primitive.bind(*flat, **params), 0, size, batch)


total_p = _define("total")
spread_p = _define("spread", pools=False)
maximum_p = _define("maximum")
winners_p = _define("winners", dtype=np.int32)
pick_p = _define("pick")
place_p = _define("place", pools=False)


def _transposes_to(primitive: Primitive, other: Primitive) -> None:
    """Both are linear in their first operand; any other holds indices."""

    def transpose(cotangent: Any, _: Any, *indices: Any, **params: Any) -> list[Any]:
        if isinstance(cotangent, ad.Zero):
            return [None] * (1 + len(indices))
        return [other.bind(cotangent, *indices, **params), *[None] * len(indices)]

    def jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
        tangent = ad.instantiate_zeros(tangents[0])
        return primitive.bind(*primals, **params), primitive.bind(
            tangent, *primals[1:], **params
        )

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose


def _maximum_jvp(tangent: jax.Array, y: jax.Array, x: jax.Array, **params: Any) -> Any:
    return pick_p.bind(tangent, winners_p.bind(x, y, **params), **params)


for _one, _other in ((total_p, spread_p), (pick_p, place_p)):
    _transposes_to(_one, _other)
    _transposes_to(_other, _one)
ad.defjvp2(maximum_p, _maximum_jvp)
ad.defjvp(winners_p, None, None)

PRIMITIVES = (total_p, spread_p, maximum_p, winners_p, pick_p, place_p)
