"""Groups too narrow for a matrix product, as one sum over taps and input channels."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jops.lowerings import sliding
from jops.lowerings.conv import boxes, costs, patches, phases
from jops.lowerings.conv.problem import Lowering, Problem, needs_static_sizes, widened
from jops.lowerings.stages import staged
from jops.lowerings.taps import combined
from jops.shapes.geometry import ConvGeometry, Map
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Window

_MOST_TERMS = 64


def _terms(g: ConvGeometry) -> int:
    return math.prod(g.taps) * g.group_in


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    x, w = widened(problem, x, w)
    x = sliding.padded_lines(x, g.windows)
    x = x.reshape(g.batch, *map(Window.padded, g.windows, g.sizes), g.groups, g.group_in)
    w = w.reshape(*g.taps, g.group_in, g.groups, g.group_out)

    def term(indices: Sequence[int]) -> jax.Array:
        *taps, channel = indices
        values = x[:, *sliding.slices(g.windows, g.sizes, taps), :, channel : channel + 1]
        return values * jnp.broadcast_to(w[*indices], (*values.shape[:-1], g.group_out))

    every = itertools.product(*map(range, w.shape[:-2]))
    return staged(lambda: combined(map(term, every))).reshape(g.shape("y"))


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    fits = phases.is_direct(problem) and not refusal(phases.as_forward(problem).geometry)
    return (phases.input_grad_by(forward) if fits else patches.LOWERING)(dy, w, problem)


def kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    """That of a depthwise kernel, with a group's input channels as one more axis."""
    g = problem.geometry
    depthwise = problem.rewritten(
        problem.map,
        sizes=(*g.sizes, g.group_in),
        windows=(*g.windows, Window(g.group_in)),
        in_channels=g.out_channels,
        groups=g.out_channels,
    )

    def per_output_channel() -> jax.Array:
        rows = x.reshape(*x.shape[:-1], g.groups, g.group_in).swapaxes(-1, -2)
        return jnp.broadcast_to(rows[..., None], (*rows.shape, g.group_out))

    repeated = staged(per_output_channel).reshape(depthwise.geometry.shape("x"))
    return boxes.kernel_grad(repeated, dy[..., None, :], depthwise).reshape(g.shape("w"))


def refusal(geometry: ConvGeometry) -> str | None:
    reason = needs_static_sizes(geometry)
    if reason is None and _terms(geometry) > _MOST_TERMS:
        return f"its taps times a group's input channels may be at most {_MOST_TERMS}"
    return reason


def cost(problem: Problem) -> float:
    g = problem.geometry
    if problem.map is Map.INPUT_GRAD:
        if not phases.is_direct(problem):
            return costs.NEVER
        return cost(phases.as_forward(problem)) + phases.cost(problem)
    if 1 in (g.groups, g.group_in) or refusal(g):
        return costs.NEVER
    batch, rows = costs.typical_batch(g), costs.outputs(g)
    if problem.map is Map.KERNEL_GRAD:
        repeated = batch * math.prod(g.sizes) * g.group_in * g.out_channels
        return 47 * repeated + 5.4 * rows * g.group_out * _terms(g) + 3 * costs.STAGE
    padded = batch * math.prod(map(Window.padded, g.windows, g.sizes)) * g.in_channels
    per_row = 26 * ceil_div(g.group_out, 8) * _terms(g)
    return rows * per_row + padded * costs.ELEMENT / 2 + 2 * costs.STAGE


LOWERING = Lowering(
    name="elementwise",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=kernel_grad,
    cost=cost,
    refusal=refusal,
)
