"""Weighted sums of the cells that a table lists along one axis."""

import itertools
import math
import operator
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


def _in_jax(x: jax.Array, table: Table, axis: int) -> jax.Array:
    wide = sum_dtype(x.dtype) if is_inexact(x.dtype) else x.dtype

    def term(cells: Any, weights: Any) -> jax.Array:
        values = jnp.take(x, cells, axis, mode="clip").astype(wide)
        if not isinstance(cells, np.ndarray) or cells.min(initial=0) < 0:
            values = jnp.where(along(cells, axis, x.ndim) < 0, jnp.zeros((), wide), values)
        return values if weights is None else values * along(weights, axis, x.ndim).astype(wide)

    if are_static(taps := table[0].shape[1]) and taps <= _MOST_UNROLLED:
        columns = (jax.tree.map(operator.itemgetter((..., i)), table) for i in range(taps))
        return combined(itertools.starmap(term, columns), jnp.add).astype(x.dtype)
    return jax.vmap(term, 1)(*table).sum(0).astype(x.dtype)


def along_axis(x: jax.Array, table: Table, axis: int, target: Target) -> jax.Array:
    cells, weights = table
    if name(x, target) == "gather" or not are_static(*cells.shape):
        return _in_jax(x, table, axis)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = (math.prod(before), size, math.prod(after))
    description = sampling.Sampling(
        shape, cells.shape, weights is not None, element_of(x.dtype)
    )
    shares = None if weights is None else weights.astype(np.float32)
    (y,) = native.run(sampling.write, (description,), x, cells.astype(np.int32), shares)
    return y.reshape(*before, len(cells), *after)
