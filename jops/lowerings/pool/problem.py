"""What a pooling lowering provides."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jops.lowerings.edges import with_spare_cell
from jops.shapes.geometry import PoolGeometry
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static

Unary = Callable[[jax.Array, PoolGeometry], jax.Array]
Binary = Callable[[jax.Array, jax.Array, PoolGeometry], jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lowering:
    """An algorithm for pools and their gradients.

    Attributes:
        total: The sum of each window of `x`, over the divisor.
        spread: The transpose of `total`.
        maximum: The maximum of each window of `x`.
        winners: Given `x` and its maxima, where in its plane each maximum is:
            the first of equal cells, the last NaN, or -1 for a window with no cell.
        place: Given values and winners, adds each value to its winner's cell.
    """

    name: str
    total: Unary
    spread: Unary
    maximum: Unary
    winners: Binary
    place: Binary


def divided(sums: jax.Array, g: PoolGeometry) -> jax.Array:
    return sums if g.divisor == 1 else sums / g.divisor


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


def pick(x: jax.Array, winners: jax.Array) -> jax.Array:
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
    """The transpose of `pick`, in time that does not depend on the window."""
    batch, channels = values.shape[0], values.shape[-1]
    flat, indices, axes = _addresses(winners, sizes)
    zeros = lax.full_like(values, 0, shape=(batch, *flat, channels))
    result = combine(zeros, indices, values, lax.ScatterDimensionNumbers(*axes), mode="drop")
    return result.reshape(batch, *sizes, channels)
