"""Pooling primitives.

A sum pool and its transpose are linear. The derivative of a max pool gathers the tangent at
its winners, and a scatter is the transpose of that. After the winners, both may take the
pool's input, from which a TPU finds them again.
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
from jops.lowerings.pool import indexed, reduce_window, select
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
    *others: jax.Array,
    target: Target,
    geometry: PoolGeometry,
    implementation: str | None,
    for_gradient: bool = False,
) -> list[jax.Array]:
    """`for_gradient` says that nothing but a gradient reads the winners."""
    declared = _results(step, jax.typeof(x), geometry=geometry)
    if 0 in declared[0][0]:
        return [jnp.zeros(*each) for each in declared]
    if split := select.split_of(step, jax.typeof(x), geometry, target):
        options: Any = {"geometry": geometry, "implementation": implementation}
        on_each = functools.partial(_lower, step, target=split.local, **options)
        return split.run(
            on_each, (x, *others), [True] * (1 + len(others)), [False] * len(declared)
        )
    lowering = select.pick(step, geometry, jax.typeof(x), target, implementation)
    is_native = select.has_native_gradient(geometry, target, lowering)
    if is_native and for_gradient:
        return [lowering.max_pool(x, geometry), jnp.zeros(*declared[1])]
    is_native &= len(others) == 2
    if step == "gather_argmax":
        winners = lowering.argmax_pool(others[1], geometry)[1] if is_native else others[0]
        return [indexed.gather_argmax(x, winners)]
    if lowering.name == "reduce_window":
        x = apart_from_padding(x, target.platform)
    is_exact = _only_moves(step, geometry) or lowering.name == "separable"
    if step in _ADDING and is_inexact(x.dtype) and not is_exact:
        x = x.astype(sum_dtype(x.dtype))
    if is_native:
        results = [reduce_window.select_and_scatter(x, others[1], geometry)]
    else:
        results = jax.tree.leaves(getattr(lowering, step)(x, *others[:1], geometry))
    return [y.astype(dtype) for y, (_, dtype) in zip(results, declared, strict=True)]


def _only_moves(step: str, g: PoolGeometry) -> bool:
    return step == "scatter_argmax" and set(g.reach) == {1}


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
    """Both are linear in their first operand; the others only choose cells."""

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


def _argmax_jvp(
    primals: Any, tangents: Any, for_gradient: bool = False, **params: Any
) -> tuple[list[Any], list[Any]]:
    y, winners = argmax_pool_p.bind(*primals, for_gradient=for_gradient, **params)
    tangent = gather_argmax_p.bind(
        ad.instantiate_zeros(tangents[0]), winners, *primals, **params
    )
    return [y, winners], [tangent, ad.Zero(jax.typeof(winners).to_tangent_aval())]


def _max_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (y, _), (tangent, _) = _argmax_jvp(primals, tangents, for_gradient=True, **params)
    return y, tangent


for _one, _other in ((sum_pool_p, sum_pool_transpose_p), (gather_argmax_p, scatter_argmax_p)):
    _transposes_to(_one, _other)
    _transposes_to(_other, _one)
ad.primitive_jvps[argmax_pool_p] = _argmax_jvp
ad.primitive_jvps[max_pool_p] = _max_jvp
