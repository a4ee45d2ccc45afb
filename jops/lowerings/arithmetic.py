"""Elementwise steps that need more care than their operators take."""

from typing import Any

import jax
import jax.numpy as jnp


def exact_quotient(x: jax.Array, divisor: Any) -> jax.Array:
    """`x / divisor`, which XLA may not turn into a product with the reciprocal."""
    # That product can land on the other side of a tie. XLA looks for a divisor that
    # is a broadcast, and one that depends on `x` is not.
    return x / jnp.where(jnp.isnan(x), x, divisor)


def power(x: jax.Array, exponent: Any) -> jax.Array:
    """`x ** exponent`, with a gradient of zero at zero."""
    known = None if isinstance(exponent, jax.Array) else exponent
    if known in (1, 2):
        return x ** int(exponent)
    base = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(base) if known == 0.5 else base**exponent)
