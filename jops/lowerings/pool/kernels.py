"""The generated kernels for pools, as a lowering."""

import jax
import numpy as np

from jops.codegen.storage import element_of
from jops.kernels.pools import gather, scatter, separable
from jops.lowerings import native
from jops.lowerings.pool.problem import Lowering
from jops.shapes.geometry import PoolGeometry


def _reduced(reduction: separable.Reduction, x: jax.Array, g: PoolGeometry) -> list[jax.Array]:
    return native.run(
        separable.write, (reduction, g, x.shape[0], x.shape[-1], element_of(x.dtype)), x
    )


def _scatter_argmax(dy: jax.Array, winners: jax.Array, g: PoolGeometry) -> jax.Array:
    is_small = gather.cycles(g, dy.shape[-1]) < scatter.cycles(g, dy.shape[-1])
    (dx,) = native.run(
        (gather if is_small else scatter).write,
        (g, dy.shape[0], dy.shape[-1]),
        dy.astype(np.float32),
        winners,
    )
    return dx.reshape(dy.shape[0], *g.sizes, dy.shape[-1])


LOWERING = Lowering(
    name="separable",
    sum_pool=lambda x, g: _reduced("sum", x, g)[0],
    sum_pool_transpose=lambda dy, g: _reduced("transposed_sum", dy, g)[0],
    max_pool=lambda x, g: _reduced("max", x, g)[0],
    argmax_pool=lambda x, g: tuple(_reduced("argmax", x, g)),
    scatter_argmax=_scatter_argmax,
)
