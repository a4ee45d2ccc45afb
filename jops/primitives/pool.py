"""Pooling primitives.

A sum pool and its transpose are linear. The derivative of a max pool gathers the tangent at
its winners, and a scatter is the transpose of that.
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
from jops.lowerings.pool import indexed, select
from jops.lowerings.target import Target
from jops.primitives.base import Result, define, define_batching, mapped_size, merged, unmerged
from jops.shapes.dtypes import is_inexact, sum_dtype
from jops.shapes.geometry import PoolGeometry

TO_INPUT = ("sum_pool_transpose", "scatter_argmax")
_ADDING = ("sum_pool", *TO_INPUT)


def _results(
    step: str, x: ShapedArray, *_: Any, geometry: PoolGeometry, **__: Any
) -> list[Result]:
    geometry.check()
    sizes = geometry.sizes if step in TO_INPUT else geometry.out_sizes
    dtypes = [x.dtype, np.dtype(np.int32)] if step == "argmax_pool" else [x.dtype]
    return [((x.shape[0], *sizes, x.shape[-1]), dtype) for dtype in dtypes]


def _lower(
    step: str,
    x: jax.Array,
    *indices: jax.Array,
    target: Target,
    geometry: PoolGeometry,
    implementation: str | None,
) -> list[jax.Array]:
    declared = _results(step, jax.typeof(x), geometry=geometry)
    if 0 in declared[0][0]:
        return [jnp.zeros(*each) for each in declared]
    if step == "gather_argmax":
        return [indexed.gather_argmax(x, *indices)]
    lowering = select.pick(step, geometry, jax.typeof(x), target, implementation)
    if lowering.name == "reduce_window":
        x = apart_from_padding(x, target.platform)
    if step in _ADDING and is_inexact(x.dtype):
        x = x.astype(sum_dtype(x.dtype))
    results = jax.tree.leaves(getattr(lowering, step)(x, *indices, geometry))
    return [y.astype(dtype) for y, (_, dtype) in zip(results, declared, strict=True)]


def _batch(
    primitive: Primitive,
    operands: tuple[jax.Array, ...],
    axes: tuple[int | None, ...],
    **params: Any,
) -> tuple[Any, Any]:
    size = mapped_size(operands, axes)
    batch = operands[0].shape[1 if axes[0] == 0 else 0]
    flat = (merged(x, axis, size, 0) for x, axis in zip(operands, axes, strict=True))
    results = jax.tree.map(
        lambda y: unmerged(y, 0, size, batch), primitive.bind(*flat, **params)
    )
    return results, jax.tree.map(lambda _: 0, results)


def _define(step: str) -> Primitive:
    results, lower = functools.partial(_results, step), functools.partial(_lower, step)
    primitive = define(step, results, lower, multiple_results=step == "argmax_pool")
    define_batching(primitive, functools.partial(_batch, primitive))
    STEPS[primitive] = step
    return primitive


STEPS: dict[Primitive, str] = {}
sum_pool_p = _define("sum_pool")
sum_pool_transpose_p = _define("sum_pool_transpose")
max_pool_p = _define("max_pool")
argmax_pool_p = _define("argmax_pool")
gather_argmax_p = _define("gather_argmax")
scatter_argmax_p = _define("scatter_argmax")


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


def _argmax_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    y, winners = argmax_pool_p.bind(*primals, **params)
    tangent = gather_argmax_p.bind(ad.instantiate_zeros(tangents[0]), winners, **params)
    return [y, winners], [tangent, ad.Zero(jax.typeof(winners).to_tangent_aval())]


def _max_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (y, _), (tangent, _) = _argmax_jvp(primals, tangents, **params)
    return y, tangent


for _one, _other in ((sum_pool_p, sum_pool_transpose_p), (gather_argmax_p, scatter_argmax_p)):
    _transposes_to(_one, _other)
    _transposes_to(_other, _one)
ad.primitive_jvps[argmax_pool_p] = _argmax_jvp
ad.primitive_jvps[max_pool_p] = _max_jvp
