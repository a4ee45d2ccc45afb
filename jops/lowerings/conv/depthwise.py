"""Depthwise convolution, as a sum over taps of whole channel rows."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jops.lowerings import cells, sliding
from jops.lowerings.cells import Index
from jops.lowerings.conv import boxes, costs, phases
from jops.lowerings.conv.problem import Lowering, Problem, needs_static_sizes, widened
from jops.lowerings.stages import staged
from jops.lowerings.taps import MOST_UNROLLED, over_taps
from jops.shapes.geometry import ConvGeometry, Map
from jops.shapes.window import Window


def refusal(geometry: ConvGeometry) -> str | None:
    if geometry.group_in != 1:
        return "each group must have one input channel"
    return needs_static_sizes(geometry)


def _is_ragged(g: ConvGeometry) -> bool:
    return sliding.is_ragged((g.batch, *g.sizes, g.out_channels), g.windows)


def _copies(g: ConvGeometry) -> bool:
    shape = (g.batch, *g.sizes, g.out_channels)
    return _is_ragged(g) or sliding.has_many_masks(shape, g.windows)


def cost(problem: Problem) -> float:
    g = problem.geometry
    taps, cells_in = math.prod(g.taps), costs.typical_batch(g) * math.prod(g.sizes)
    per_row = g.out_channels + (2 if _is_ragged(g) else 16)
    per_tap = (5.5 if taps <= MOST_UNROLLED else 8) * per_row
    total = costs.outputs(g) / g.groups * (taps * per_tap + costs.ELEMENT * g.out_channels)
    if g.group_out > 1:
        total += 9 * cells_in * costs.gathered(g.out_channels)
    return total * (1.4 if problem.map is Map.KERNEL_GRAD else 1) + costs.STAGE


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
    x, w, shape = _per_output_channel(x, g), w.astype(g.sum_dtype), g.shape("y")
    if _copies(g):
        read = sliding.in_lines(x.astype(g.sum_dtype), g.windows)
    else:
        read = sliding.in_rows(x, g.windows)
    # Whole lines need the kernel repeated along a line, which enough lines must repay.
    if _is_ragged(g) and costs.typical_batch(g) * math.prod(shape[1:-2]) >= math.prod(g.taps):
        w = staged(lambda: jnp.tile(w, shape[-2]))
        shape = (*shape[:-2], w.shape[-1])

    def term(taps: Sequence[Index]) -> jax.Array:
        return _weighted(read(taps).reshape(shape), w, taps, problem)

    y = staged(lambda: over_taps(term, g.taps).astype(problem.out_dtype))
    return y.reshape(g.shape("y"))


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    if not g.strided and g.group_out == 1 and _copies(phases.as_forward(problem).geometry):
        return phases.input_grad_by(forward)(dy, w, problem)
    w = w.astype(g.sum_dtype)

    def term(slots: Sequence[Index]) -> jax.Array:
        readers = map(cells.reader, g.windows, g.sizes, cells.grid(g.sizes), slots)
        outputs, taps = zip(*readers, strict=True)
        return _weighted(cells.read(dy, outputs), w, taps if g.strided else slots, problem)

    reach = list(map(Window.reach, g.windows, g.sizes))
    if g.group_out == 1:
        return staged(lambda: over_taps(term, reach).astype(problem.out_dtype))
    dx = staged(lambda: over_taps(term, reach))
    return dx.reshape(*g.shape("x"), g.group_out).sum(-1, dtype=dx.dtype)


def kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    return boxes.kernel_grad(_per_output_channel(x, problem.geometry), dy, problem)


LOWERING = Lowering(
    name="depthwise",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=kernel_grad,
    cost=cost,
    refusal=refusal,
    has_temporaries=False,
)
