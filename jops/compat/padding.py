"""Padding of any axes, as an op of its own."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jops.ops.margins import extended
from jops.shapes.arguments import integer
from jops.shapes.errors import ShapeError
from jops.shapes.margins import Margin
from jops.shapes.sizes import surely_less


def padded(x: Any, pairs: Mapping[int, Any], mode: str, value: Any) -> jax.Array:
    """With the mode "zeros", the cells hold `value` if there is one."""
    margins = {
        axis: Margin(integer(low, "padding"), integer(high, "padding"), mode)
        for axis, (low, high) in pairs.items()
        if (low, high) != (0, 0)
    }
    for axis, margin in margins.items():
        if mode != "zeros":
            margin.check(x.shape[axis], str(axis))
        elif surely_less(x.shape[axis] + margin.low + margin.high, 0):
            raise ShapeError(
                f"`padding` crops more than the {x.shape[axis]} cells of axis {axis}."
            )
    fill = 0 if value is None else jnp.asarray(value, x.dtype).reshape(())
    return extended(jnp.asarray(x), list(margins.values()), list(margins), fill)
