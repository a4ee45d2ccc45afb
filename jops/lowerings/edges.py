"""Padding and cropping that XLA gets right.

Negative padding gives wrong values or aborts in XLA's convolutions, window
reductions and partitioner, so none is ever passed on.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import max_dim

from jops.shapes.sizes import are_static


def resized(
    x: jax.Array,
    margins: Sequence[tuple[int, int]],
    fill: Any = 0,
    *,
    first_axis: int = 1,
) -> jax.Array:
    """Adds a `(low, high)` margin to consecutive axes. A negative one crops."""
    value = fill if isinstance(fill, jax.Array) else np.array(fill, x.dtype)
    trailing = x.ndim - first_axis - len(margins)
    margins = [(0, 0)] * first_axis + list(margins) + [(0, 0)] * trailing
    starts = [max_dim(-low, 0) for low, _ in margins]
    sizes = [n + low + high for n, (low, high) in zip(x.shape, margins, strict=True)]
    pads = [(max_dim(low, 0), max_dim(high, 0), 0) for low, high in margins]
    if any(pad != (0, 0, 0) for pad in pads):
        x = lax.pad(x, value, pads)
    if tuple(sizes) == x.shape:
        return x
    if are_static(*starts, *sizes):
        return lax.slice(x, starts, [a + n for a, n in zip(starts, sizes, strict=True)])
    # A slice would ask JAX to prove that symbolic bounds are in range.
    crops = [
        (-start, start + size - n, 0)
        for start, size, n in zip(starts, sizes, x.shape, strict=True)
    ]
    return lax.pad(x, value, crops)


def apart_from_padding(x: jax.Array, platform: str) -> jax.Array:
    """XLA would fold a `lax.pad` that crops `x` into the padding of a window over it."""
    return lax.optimization_barrier(x) if platform == "cpu" else x


def with_spare_cell(x: jax.Array) -> jax.Array:
    """JAX indexes an axis only if it can prove that the axis is not empty."""
    return resized(x, [(0, int(not are_static(n))) for n in x.shape[1:-1]])


def spread_out(x: jax.Array, steps: Sequence[int], first_axis: int = 1) -> jax.Array:
    """Puts `step - 1` zeros between the cells of consecutive axes."""
    pads = [(0, 0, 0)] * x.ndim
    pads[first_axis : first_axis + len(steps)] = [(0, 0, step - 1) for step in steps]
    return lax.pad(x, np.array(0, x.dtype), pads)
