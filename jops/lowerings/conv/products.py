"""Matrix products for each group. Rows keep their own axes, whose sizes may be symbolic."""

import math

import jax
from jax import lax

from jops.lowerings.conv.problem import Problem
from jops.lowerings.edges import resized
from jops.shapes.dtypes import is_inexact
from jops.shapes.geometry import ConvGeometry
from jops.shapes.sizes import are_static, ceil_div, surely_less

# Eigen and YNNPACK sum a product with few rows or columns in one chain, which drifts. So a
# long sum is a batch of short ones, which are then added.
_LONGEST_THIN_SUM, _LONGEST_SUM, _THIN = 512, 2**14, 16


def _is_thin(*sides: int) -> bool:
    return any(surely_less(n, _THIN) for n in sides)


def is_short(terms: int, columns: int) -> bool:
    """Whether XLA's own sum of so many terms is accurate."""
    return surely_less(terms, _LONGEST_THIN_SUM if _is_thin(columns) else _LONGEST_SUM)


def _in_pieces(x: jax.Array, axis: int, is_thin: bool, g: ConvGeometry) -> jax.Array:
    """Splits `axis` into pieces, and an axis within them."""
    depth, longest = x.shape[axis], _LONGEST_THIN_SUM if is_thin else _LONGEST_SUM
    pieces = ceil_div(depth, longest) if is_inexact(g.dtype) and are_static(depth) else 1
    size = ceil_div(depth, pieces)
    x = resized(x, [(0, pieces * size - depth)], first_axis=axis)
    return x.reshape(*x.shape[:axis], pieces, size, *x.shape[axis + 1 :])


def _dot(a: jax.Array, b: jax.Array, summed: tuple, batch: tuple, g: ConvGeometry) -> jax.Array:
    return lax.dot_general(a, b, (summed, batch), g.precision, g.sum_dtype)


def product(rows: jax.Array, matrix: jax.Array, g: ConvGeometry) -> jax.Array:
    """`(G, *rows, K), (G, K, N) -> (G, *rows, N)`."""
    is_thin, last = _is_thin(math.prod(rows.shape[1:-1]), matrix.shape[2]), rows.ndim - 1
    rows, matrix = _in_pieces(rows, last, is_thin, g), _in_pieces(matrix, 1, is_thin, g)
    return _dot(rows, matrix, ((last + 1,), (2,)), ((0, last), (0, 1)), g).sum(1, g.sum_dtype)


def transposed_product(a: jax.Array, b: jax.Array, problem: Problem) -> jax.Array:
    """`(G, *rows, K), (G, *rows, N) -> (G, K, N)`."""
    g, is_thin = problem.geometry, _is_thin(a.shape[-1], b.shape[-1])
    # XLA would gather an axis that it has partitioned, to cut it.
    if problem.target.one_device and are_static(*a.shape[1:]):
        a, b = (lax.collapse(x, 1, -1) for x in (a, b))
    elif not is_thin:
        return _dot(a, b, (range(1, a.ndim - 1),) * 2, ((0,), (0,)), g)
    a, b = (_in_pieces(x, x.ndim - 2, is_thin, g) for x in (a, b))
    batch = tuple(range(a.ndim - 2))
    return _dot(a, b, ((a.ndim - 2,),) * 2, (batch, batch), g).sum(batch[1:], g.sum_dtype)
