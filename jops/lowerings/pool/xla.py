"""The definition of a sum pool: a depthwise convolution with a window of ones."""

import jax
import jax.numpy as jnp
from jax import lax

from jops.lowerings.conv import xla
from jops.lowerings.conv.problem import Problem
from jops.lowerings.pool.reduce_window import cropped
from jops.lowerings.target import Target
from jops.shapes.geometry import ConvGeometry, ConvPass, PoolGeometry


def total(x: jax.Array, g: PoolGeometry, target: Target) -> jax.Array:
    x, windows = cropped(x, g, 0)
    batch, *sizes, channels = x.shape
    geometry = ConvGeometry(
        op=g.op,
        layout=g.layout,
        kernel_layout=g.layout,
        batch=batch,
        sizes=tuple(sizes),
        windows=tuple(windows),
        in_channels=channels,
        out_channels=channels,
        groups=channels,
        dtype=x.dtype,
        precision=lax.Precision.HIGHEST,
    )
    ones = jnp.ones(geometry.shape("w"), x.dtype)
    return xla.definition(x, ones, Problem(ConvPass.FORWARD, geometry, target, x.dtype))
