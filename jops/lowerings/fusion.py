"""Controls what XLA fuses."""

from collections.abc import Callable

import jax

from jops.lowerings.target import Target


def unfused(stage: Callable[[], jax.Array]) -> jax.Array:
    """Runs `stage` with the arrays that it closes over, and its result, stored in memory.

    Left alone, XLA's CPU compiler recomputes an operand at each tap that reads
    it, and pulls a sum of taps into a following reduction, which stores every
    tap. Some releases drop `optimization_barrier` before they fuse; none fuses
    across a call that it may not inline. Accelerators fuse well by themselves.
    """
    if Target.current().platform != "cpu":
        return stage()
    # Imported here, so that only this path breaks if JAX moves it.
    from jax.experimental.xla_metadata import set_xla_metadata

    traced = jax.make_jaxpr(stage)()
    (result,) = traced.out_avals

    # At the boundary, XLA may move an axis of size 1 in memory, and copy the array.
    @jax.jit
    def run(*inputs: jax.Array) -> jax.Array:
        given = iter(inputs)
        arrays = [
            next(given).reshape(x.shape) if isinstance(x, jax.Array) else x
            for x in traced.consts
        ]
        return _squeezed(jax.core.eval_jaxpr(traced, arrays)[0])

    inputs = [_squeezed(x) for x in traced.consts if isinstance(x, jax.Array)]
    return set_xla_metadata(run(*inputs), inlineable="false").reshape(result.shape)


def _squeezed(x: jax.Array) -> jax.Array:
    return x.reshape([n for n in x.shape if n != 1])
