"""Shapes the loops that XLA's CPU compiler makes of a fused stage."""

import jax
import numpy as np
from jax import lax

from jops.shapes.sizes import are_static

# Fewer do not repay a masked vector, and with more LLVM leaves the loop alone.
_READS_PER_ROW = range(13, 101)
_FEWEST_READS = 2**16
_IDLE_STEPS = 32


def vectorized(y: jax.Array, terms: int) -> jax.Array:
    """`y`, computed in vectors along its last axis even if that is short.

    LLVM unrolls a short innermost loop, and nothing vectorizes it after that. But XLA
    forbids unrolling a loop that has another inside it. So each element gets an idle
    reduction, which LLVM then folds away.
    """
    width = y.shape[-1]
    if not are_static(width) or width < 3 or width * terms not in _READS_PER_ROW:
        return y
    # XLA counts the idle steps as work, and would wake its threads for a small stage.
    if are_static(y.size) and y.size * terms < _FEWEST_READS:
        return y

    def with_idle_loop(y: jax.Array) -> jax.Array:
        # XLA would evaluate a constant here, and move all else out of the loop.
        lanes = lax.optimization_barrier(np.arange(width, 0, -1, dtype=np.int32))
        steps = lax.broadcast_in_dim(lanes, (*y.shape, _IDLE_STEPS), (y.ndim - 1,))
        zero = lax.reduce(steps, np.int32(0), lambda a, b: lax.bitwise_and(a, ~b), (y.ndim,))
        return lax.select(lax.eq(zero, np.int32(0)), y, lax.full_like(y, 0))

    return lax.platform_dependent(y, cpu=with_idle_loop, default=lambda y: y)
