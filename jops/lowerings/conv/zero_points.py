"""What the zero point of `x` takes from the sums of a convolution of bytes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.lowerings import cells
from jops.shapes.geometry import ConvGeometry


def as_bytes(values: jax.Array, zero_point: Any, dtype: Any) -> tuple[jax.Array, Any]:
    """The same real values as int8 or as uint8. A zero point of None is 0."""
    zero = None if zero_point is None else zero_point.astype(np.int32)
    if values.dtype == dtype:
        return values, zero
    shift = 128 if dtype == np.uint8 else -128
    flipped = (values.astype(np.uint8) ^ np.uint8(128)).astype(dtype)
    return flipped, jnp.int32(shift) if zero is None else zero + shift


def sums_of_taps(w: Any) -> Any:
    """`(*taps, I, O) -> (*taps, O)`."""
    if isinstance(w, np.ndarray):
        return w.sum(-2, np.int32)
    # As a product: XLA takes seconds to fold a sum of constant weights.
    ones = jnp.ones((1, w.shape[-2]), np.int8)
    return jnp.matmul(ones, w, preferred_element_type=np.int32)[..., 0, :]


def over_taps_in_data(weights: jax.Array, g: ConvGeometry) -> jax.Array:
    """`(*taps, O) -> (1, *outputs, O)`, without the taps that fall on padding."""
    for axis, (window, n) in enumerate(zip(g.windows, g.sizes, strict=True)):
        if window.low == window.high == 0:
            weights = weights.sum(axis, np.int32, keepdims=True)
            continue
        outputs, taps = cells.grid((window.output_size(n), window.size))
        in_data = jnp.asarray(cells.source(window, n, outputs, taps) >= 0, np.int32)
        weights = jnp.moveaxis(jnp.tensordot(in_data, weights, (1, axis)), 0, axis)
    return weights[None]
