"""Pools that are given the size of their result."""

from collections.abc import Sequence
from typing import Literal, SupportsIndex, overload

import jax
from jax.typing import ArrayLike

from jops.ops import pool_plan
from jops.ops.pool import run_pool
from jops.shapes.arguments import PerAxis

type OutputSize = PerAxis | Sequence[SupportsIndex | None]


def global_avg_pool(
    x: ArrayLike, *, layout: str | None = None, keepdims: bool = False
) -> jax.Array:
    """The mean over all spatial axes.

    Args:
        x: The input, `(N, *spatial, C)` by default. With three axes it needs a
            `layout`.
        layout: The axes of `x`.
        keepdims: Keeps the spatial axes, with size 1.

    Examples:
        >>> jops.global_avg_pool(jnp.ones((2, 7, 7, 16))).shape
        (2, 16)
    """
    return run_pool(pool_plan.plan_global, "global_avg_pool", locals())


def global_max_pool(
    x: ArrayLike, *, layout: str | None = None, keepdims: bool = False
) -> jax.Array:
    """The maximum over all spatial axes. The arguments are those of `global_avg_pool`.

    Examples:
        >>> jops.global_max_pool(jnp.array([[1, 5], [3, 2]]), layout="WC").tolist()
        [3, 5]
    """
    return run_pool(pool_plan.plan_global, "global_max_pool", locals())


def adaptive_avg_pool(
    x: ArrayLike, output_size: OutputSize, *, layout: str | None = None
) -> jax.Array:
    """The means of `output_size` bins along each spatial axis.

    Of `n` cells, bin `i` of `m` runs from `floor(i * n / m)` up to
    `ceil((i + 1) * n / m)`. So bins may be uneven, overlap, or outnumber the cells.

    Args:
        x: The input, `(*batch, *spatial, C)` by default.
        output_size: One integer, or one per spatial axis; None keeps an axis's size.
        layout: The axes of `x` and of the result.

    Examples:
        >>> x = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(4, 1)
        >>> jops.adaptive_avg_pool(x, (3,)).ravel().tolist()
        [1.5, 2.5, 3.5]
    """
    return run_pool(pool_plan.plan_average, "adaptive_avg_pool", locals())


@overload
def adaptive_max_pool(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    layout: str | None = None,
    return_indices: Literal[False] = False,
) -> jax.Array: ...
@overload
def adaptive_max_pool(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    layout: str | None = None,
    return_indices: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...
def adaptive_max_pool(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    layout: str | None = None,
    return_indices: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The maxima of the bins of `adaptive_avg_pool`, with indices as in `max_pool`.

    Examples:
        >>> x = jnp.array([1, 9, 2, 3, 4]).reshape(5, 1)
        >>> jops.adaptive_max_pool(x, (3,)).ravel().tolist()
        [9, 9, 4]
    """
    return run_pool(pool_plan.plan_max, "adaptive_max_pool", locals())
