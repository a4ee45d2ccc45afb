"""What a pooling lowering provides."""

import dataclasses
from collections.abc import Callable

import jax

from jops.shapes.geometry import PoolGeometry

Unary = Callable[[jax.Array, PoolGeometry], jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lowering:
    """An algorithm for pools and their gradients.

    Attributes:
        sum_pool: The sum of each window of `x`, over the divisor.
        sum_pool_transpose: The transpose of that.
        max_pool: The maximum of each window of `x`.
        argmax_pool: The maxima, and where in its plane each is: the first of equal cells,
            the last NaN, or -1 for a window with no cell.
        scatter_argmax: Given values and such positions, adds each value to its cell.
    """

    name: str
    sum_pool: Unary
    sum_pool_transpose: Unary
    max_pool: Unary
    argmax_pool: Callable[[jax.Array, PoolGeometry], tuple[jax.Array, ...]]
    scatter_argmax: Callable[[jax.Array, jax.Array, PoolGeometry], jax.Array]


def divided(sums: jax.Array, g: PoolGeometry) -> jax.Array:
    return sums if g.divisor == 1 else sums / g.divisor
