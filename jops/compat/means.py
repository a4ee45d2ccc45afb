"""Means that keep their dtype, as PyTorch and Relay have them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jops.ops import pool_plan
from jops.ops.pool import run_pool
from jops.shapes.dtypes import is_inexact


def truncated_mean(op: str, x: jax.Array, window: dict[str, Any], **counting: Any) -> jax.Array:
    """Integers are divided exactly, rounding towards zero."""

    def mean(x: jax.Array) -> jax.Array:
        return run_pool(pool_plan.plan_average, op, {"x": x, **window, **counting})

    def total(x: jax.Array) -> jax.Array:
        return run_pool(pool_plan.plan_sum, op, {"x": x, "implementation": None, **window})

    if is_inexact(x.dtype):
        return mean(x)
    sums, ones = total(x), jnp.ones_like(x, jnp.float32)
    cells = total(ones)
    divisors = jnp.where(cells > 0, jnp.rint(cells / mean(ones)), 1)
    return lax.div(sums, divisors.astype(sums.dtype)).astype(x.dtype)
