"""Reading cells by a fixed table, whose adjoint is another table, or at computed points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jops.lowerings import deform, sampling
from jops.lowerings.target import Target
from jops.primitives.base import Result, define, define_as, define_batching
from jops.shapes.dtypes import is_inexact
from jops.shapes.geometry import ConvGeometry
from jops.shapes.resampling import Resampling, adjoint


def resample(
    x: jax.Array, resampling: Resampling, axis: int, transposed: bool = False
) -> jax.Array:
    return resample_p.bind(x, resampling=resampling, axis=axis, transposed=transposed)


def _results(x: Any, *, resampling: Resampling, axis: int, transposed: bool) -> list[Result]:
    n = resampling.size if transposed else resampling.count
    return [((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype)]


def _lower(x: jax.Array, *, target: Target, **params: Any) -> list[jax.Array]:
    resampling, axis = params["resampling"], params["axis"]
    table = resampling.table()
    if not params["transposed"]:
        return [sampling.along_axis(x, table, axis, target)]
    if not isinstance(table[0], jax.Array) and (readers := adjoint(table, resampling.size)):
        return [sampling.along_axis(x, readers, axis, target)]
    ((shape, dtype),), (cells, weights) = _results(x, **params), table
    total = jnp.zeros(
        shape, jnp.promote_types(dtype, jnp.float32) if is_inexact(dtype) else dtype
    )
    terms = jnp.expand_dims(x, axis + 1).astype(total.dtype)
    if weights is not None:
        terms *= weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1)).astype(total.dtype)
    places = total.at[(*[slice(None)] * axis, cells)]
    return [places.add(terms, mode="drop", wrap_negative_indices=False).astype(dtype)]


def _transpose(cotangent: Any, _: Any, *, transposed: bool, **params: Any) -> list[Any]:
    return [resample(cotangent, transposed=not transposed, **params)]


def _batch(operands: Any, mapped: Any, *, axis: int, **params: Any) -> tuple[jax.Array, int]:
    (x,), (at,) = operands, mapped
    return resample(x, axis=axis + (at <= axis), **params), at


resample_p = define("resample", _results, _lower)
ad.deflinear2(resample_p, _transpose)
define_batching(resample_p, _batch)


def _deformed(x: Any, places: Any, *_: Any, geometry: ConvGeometry) -> list[Result]:
    return [((*geometry.shape("y")[:-1], places.shape[0] * geometry.in_channels), x.dtype)]


deform_p = define("deform", _deformed, deform.run, multiple_results=True)
define_as(deform_p, deform.in_jax)
