"""Depthwise convolution, as a sum over taps of whole channel rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jops.lowerings import cells
from jops.lowerings.cells import Index
from jops.lowerings.conv import depthwise_kernel_grad
from jops.lowerings.conv.problem import Lowering, Problem, needs_fixed_kernel, widened
from jops.lowerings.fusion import unfused
from jops.lowerings.taps import over_taps
from jops.shapes.geometry import ConvGeometry
from jops.shapes.window import Window


def refusal(problem: Problem) -> str | None:
    if problem.geometry.group_in != 1:
        return "each group must have one input channel"
    return needs_fixed_kernel(problem)


def _per_output_channel(x: jax.Array, g: ConvGeometry) -> jax.Array:
    return x if g.group_out == 1 else jnp.repeat(x, g.group_out, axis=-1)


def _weighted(
    values: jax.Array, w: jax.Array, taps: Sequence[Index], problem: Problem
) -> jax.Array:
    """Multiplies by the kernel's rows at `taps`, and by zero where it has none."""
    if all(isinstance(tap, int) for tap in taps):
        weights = w[(*taps, 0)]
    else:
        varies = any(np.ndim(tap) for tap in taps)
        taps = list(map(cells.within, w.shape, taps))
        shape = values.shape[:-1] if varies else ()
        weights = cells.read(w[None, ..., 0, :], taps, shape=shape)[0]
    values, weights = widened(problem, values, weights)
    return values * jnp.broadcast_to(weights, values.shape)


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    x, w = _per_output_channel(x, g), w.astype(g.sum_dtype)

    def term(taps: Sequence[Index]) -> jax.Array:
        return _weighted(
            cells.read(x, cells.sources(g.windows, g.sizes, taps)), w, taps, problem
        )

    return unfused(lambda: over_taps(term, g.taps).astype(problem.out_dtype))


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g, w = problem.geometry, w.astype(problem.geometry.sum_dtype)

    def term(slots: Sequence[Index]) -> jax.Array:
        readers = map(cells.output_index, g.windows, g.sizes, cells.grid(g.sizes), slots)
        outputs, taps = zip(*readers, strict=True)
        return _weighted(cells.read(dy, outputs), w, taps if g.strided else slots, problem)

    dx = unfused(lambda: over_taps(term, list(map(Window.reach, g.windows, g.sizes))))
    return dx.reshape(*g.shape("x"), g.group_out).sum(-1, dtype=dx.dtype)


def kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    return depthwise_kernel_grad.run(_per_output_channel(x, problem.geometry), dy, problem)


LOWERING = Lowering(
    name="depthwise",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=kernel_grad,
    refusal=refusal,
)
