"""Weighted sums of the cells that a table lists along one axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.codegen.storage import element_of
from jops.kernels import sampling
from jops.lowerings import native
from jops.lowerings.cells import along
from jops.lowerings.taps import combined
from jops.lowerings.target import Target
from jops.shapes.dtypes import is_inexact, sum_dtype
from jops.shapes.resampling import Table
from jops.shapes.sizes import are_static

_MOST_UNROLLED = 8


def name(x: Any, target: Target) -> str:
    return "gather" if native.refusal(target, x.dtype, x.shape) or not x.size else "sampling"


def in_jax(x: jax.Array, table: Table, axis: int) -> jax.Array:
    """The table is `(count, taps)`, or has one of those for each index of the first axis."""
    wide = sum_dtype(x.dtype) if is_inexact(x.dtype) else x.dtype

    def spread(column: Any) -> Any:
        return along(column, axis, x.ndim) if column.ndim == 1 else column[..., None]

    def term(cells: Any, weights: Any) -> jax.Array:
        if cells.ndim == 1:
            values = jnp.take(x, cells, axis, mode="clip")
        else:
            values = jnp.take_along_axis(x, jnp.maximum(cells, 0)[..., None], 1, mode="clip")
        if not isinstance(cells, np.ndarray) or cells.min(initial=0) < 0:
            values = jnp.where(spread(cells) < 0, jnp.zeros((), x.dtype), values)
        values = values.astype(wide)
        return values if weights is None else values * spread(weights).astype(wide)

    cells, weights = table
    taps = cells.shape[-1]
    if are_static(taps) and taps <= _MOST_UNROLLED:
        columns = (
            (cells[..., i], None if weights is None else weights[..., i]) for i in range(taps)
        )
        return combined((term(*each) for each in columns), jnp.add).astype(x.dtype)
    return jax.vmap(term, -1)(cells, weights).sum(0).astype(x.dtype)


def run(x: jax.Array, table: Table, axis: int, target: Target) -> jax.Array:
    """`in_jax`, by a kernel if there is one."""
    cells, weights = table
    if name(x, target) == "gather" or not are_static(*cells.shape):
        return in_jax(x, table, axis)
    (*tables, count, taps), before, after = cells.shape, x.shape[:axis], x.shape[axis + 1 :]
    description = sampling.Sampling(
        outer=math.prod(before),
        size=x.shape[axis],
        count=count,
        inner=math.prod(after),
        taps=taps,
        tables=math.prod(tables),
        has_weights=weights is not None,
        element=element_of(x.dtype),
    )
    table = (cells.astype(np.int32), None if weights is None else weights.astype(np.float32))
    (y,) = native.run(sampling.write, (description,), x, *table)
    return y.reshape(*before, count, *after)
