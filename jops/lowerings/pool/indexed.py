"""Reads and writes the cells at flat positions in each plane."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jops.lowerings.edges import with_spare_cell
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static


def _addresses(winners: jax.Array, sizes: Shape) -> tuple[Shape, jax.Array, Any]:
    """The spatial sizes to index, index vectors, and the axes that they index."""
    parts = [winners]
    if are_static(*sizes):
        sizes = (math.prod(sizes),)
    # JAX cannot always prove that a product of symbolic sizes is a size.
    for n in sizes[:0:-1]:
        parts[:1] = jnp.divmod(parts[0], n)
    axes = tuple(range(1, 1 + len(sizes)))
    planes = ((0, len(sizes) + 1), (0, winners.ndim - 1))
    return sizes, jnp.stack(parts, -1), ((), axes, axes, *planes)


def gather_argmax(x: jax.Array, winners: jax.Array) -> jax.Array:
    """The cell of `x` at each winner, and zero where there is none."""
    sizes, indices, axes = _addresses(winners, x.shape[1:-1])
    x = with_spare_cell(x.reshape(x.shape[0], *sizes, x.shape[-1]))
    numbers = lax.GatherDimensionNumbers(*axes)
    return lax.gather(x, indices, numbers, (1,) * x.ndim, mode="fill", fill_value=0)


def scatter(
    values: jax.Array,
    winners: jax.Array,
    sizes: Shape,
    combine: Callable[..., jax.Array] = lax.scatter_add,
) -> jax.Array:
    """The transpose of `gather_argmax`, in time that does not depend on the window."""
    batch, channels = values.shape[0], values.shape[-1]
    flat, indices, axes = _addresses(winners, sizes)
    zeros = lax.full_like(values, 0, shape=(batch, *flat, channels))
    result = combine(zeros, indices, values, lax.ScatterDimensionNumbers(*axes), mode="drop")
    return result.reshape(batch, *sizes, channels)
