"""Matrix products per group, in the arrangements that XLA runs well."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.lowerings.conv.problem import Problem
from jops.lowerings.stages import staged
from jops.shapes.geometry import ConvGeometry
from jops.shapes.sizes import are_static

# From this release on, XLA's faster CPU library takes a transposed first operand. It has
# 16-bit products, which the other lacks, but shares only a result among threads.
_LIBRARY_TRANSPOSES = jax.__version_info__ >= (0, 12, 1)
_WIDE = 64 if _LIBRARY_TRANSPOSES else 256
_NARROWEST_COPIED, _FEWEST_PRODUCTS_COPIED = 128, 2**24
_MOST_PIECES = 32
_SHORTEST_PIECE = 512
_RAGGED_WIDTHS = range(21, 256)
_THIN_DEPTHS, _THIN_WIDTHS = range(2, 32), range(8, 33)
_FEWEST_RAGGED_ROWS = 1500


def product(a: Any, b: jax.Array, axes: tuple[int, int], g: ConvGeometry) -> jax.Array:
    """Contracts one of the last two axes of each operand; the others are batch axes."""
    leading = a.shape[:-2]
    merged = [math.prod(leading)] if math.prod(leading) > 1 else []
    a, b = (each.reshape(*merged, *each.shape[-2:]) for each in (a, b))
    batch = tuple(range(len(merged)))
    result = lax.dot_general(
        a,
        b,
        (((a.ndim + axes[0],), (b.ndim + axes[1],)), (batch, batch)),
        precision=g.precision,
        preferred_element_type=g.sum_dtype,
    )
    return result.reshape(*leading, *result.shape[-2:])


def rows_times(rows: jax.Array, kernel: jax.Array, axis: int, problem: Problem) -> jax.Array:
    """`product` of `(G, rows, depth)` with a kernel that has the depth on `axis`."""
    g, (groups, count, depth), width = problem.geometry, rows.shape, kernel.shape[-3 - axis]
    is_plain = groups == 1 and g.dtype == np.float32 and are_static(count)
    on_one_cpu = problem.target.platform == "cpu" and problem.target.one_device
    is_ragged = width % 16 != 0 and width in _RAGGED_WIDTHS and width <= max(4 * depth, 112)
    is_thin = depth % 8 != 0 and depth in _THIN_DEPTHS and width in _THIN_WIDTHS
    if not (
        is_plain and on_one_cpu and (is_ragged or is_thin) and count >= _FEWEST_RAGGED_ROWS
    ):
        return product(rows, kernel, (-1, axis), g)
    # XLA gives a 1-D convolution to another library, which is faster at these sizes. The
    # barrier keeps it from folding transposes in, which in loops it never takes out.
    rows, kernel = lax.optimization_barrier((rows, jnp.moveaxis(kernel, axis, -2)))
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(
        rows, kernel, (1,), "VALID", dimension_numbers=numbers, precision=g.precision
    )


def transposed_product(a: jax.Array, b: jax.Array, g: ConvGeometry) -> jax.Array:
    """`a.T @ b` over the last two axes, which is faster if a narrow operand is first."""
    *leading, rows, width = a.shape
    if b.shape[-1] < min(width, _WIDE):
        # XLA would fold this transpose into the product, and undo the arrangement.
        return lax.optimization_barrier(transposed_product(b, a, g)).swapaxes(-1, -2)
    is_large = min(width, b.shape[-1]) >= _NARROWEST_COPIED and (
        not are_static(rows) or rows * width * b.shape[-1] >= _FEWEST_PRODUCTS_COPIED
    )
    if not _LIBRARY_TRANSPOSES and (is_large or a.dtype == jnp.bfloat16):
        return product(staged(lambda: a.swapaxes(-1, -2)), b, (-1, -2), g)
    if not _LIBRARY_TRANSPOSES or not are_static(rows):
        return product(a, b, (-2, -2), g)
    most = min(
        _MOST_PIECES // math.prod(leading), rows // max(_SHORTEST_PIECE, 4 * a.shape[-1])
    )
    pieces = max((n for n in range(1, most + 1) if rows % n == 0), default=1)
    a, b = (each.reshape(*leading, pieces, -1, each.shape[-1]) for each in (a, b))
    return product(a, b, (-2, -2), g).sum(-3, dtype=g.sum_dtype)


def by_group(x: jax.Array, groups: int, inner: int = 0) -> jax.Array:
    """`(*rows, *inner axes, G * C) -> (G, rows, inner * C)`."""
    split = x.ndim - 1 - inner
    x = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    x = jnp.moveaxis(x, -2, 0)
    return lax.collapse(lax.collapse(x, 1 + split), 1, 1 + split)


def from_groups(x: jax.Array) -> jax.Array:
    """`(G, rows, C) -> (rows, G * C)`."""
    return lax.collapse(jnp.swapaxes(x, 0, 1), 1)
