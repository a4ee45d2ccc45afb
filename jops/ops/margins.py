"""Padding that repeats the data, and its transpose."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import max_dim, min_dim

from jops.lowerings.edges import resized
from jops.shapes.margins import Margin, repeats
from jops.shapes.sizes import are_static

_NUMPY_MODES = {"replicate": "edge", "circular": "wrap"}


def _along(
    axes: Sequence[int] | None, margins: Sequence[Margin]
) -> Iterator[tuple[int, Margin]]:
    """The default axes are canonical."""
    return enumerate(margins, 1) if axes is None else zip(axes, margins, strict=False)


def extended(
    x: jax.Array, margins: Sequence[Margin], axes: Sequence[int] | None = None, fill: Any = 0
) -> jax.Array:
    """Crops the negative margins, and fills the others."""
    for axis, (low, high, mode) in _along(axes, margins):
        if mode == "zeros":
            x = resized(x, [(low, high)], fill, first_axis=axis)
            continue
        if are_static(low, high):
            x = resized(x, [(min_dim(low, 0), min_dim(high, 0))], first_axis=axis)
            low, high = max(low, 0), max(high, 0)
        if are_static(x.shape[axis], low, high):
            pads = [(low, high) if i == axis else (0, 0) for i in range(x.ndim)]
            x = jnp.pad(x, pads, _NUMPY_MODES.get(mode, mode))
        else:
            x = jnp.take(x, _symbolic_cells(x.shape[axis], low, high, mode), axis)
    return x


def _symbolic_cells(n: int, low: int, high: int, mode: str) -> jax.Array:
    cells = jnp.arange(n + low + high) - low
    if mode == "replicate":
        return jnp.clip(cells, 0, n - 1)
    if mode == "circular":
        return cells % n
    if mode == "symmetric":
        return jnp.minimum(cells % (2 * n), (-1 - cells) % (2 * n))
    period = max_dim(2 * n - 2, 1)
    return jnp.minimum(cells % period, -cells % period)


def folded(
    padded: jax.Array, margins: Sequence[Margin], axes: Sequence[int] | None = None
) -> jax.Array:
    """The transpose of `extended`: adds each margin to the cells it would repeat."""
    if not repeats(margins):
        return padded
    shape = list(padded.shape)
    for axis, margin in _along(axes, margins):
        shape[axis] -= margin.low + margin.high
    like = jax.lax.full_like(padded, 0, shape=shape)
    return jax.linear_transpose(lambda x: extended(x, margins, axes), like)(padded)[0]


def before_extending(indices: jax.Array, margins: Sequence[Margin], sizes: Any) -> jax.Array:
    """Flat indices into an extended plane, as those of the cells that they repeat."""
    if not repeats(margins):
        return indices
    cells = jax.lax.iota(indices.dtype, math.prod(sizes)).reshape(1, *sizes)
    return jnp.where(indices < 0, indices, extended(cells, margins).reshape(-1)[indices])
