"""Dense convolutions of any rank, as the one form that XLA's CPU library runs well.

That form is two-dimensional, with channels last, and gathers no patches in memory.
"""

import math

import jax
import numpy as np

from jops.lowerings import cells
from jops.lowerings.blocks import Block
from jops.lowerings.conv import costs, patches, phases, xla
from jops.lowerings.conv.problem import Lowering, Problem, needs_static_sizes
from jops.lowerings.edges import resized
from jops.lowerings.stages import staged
from jops.shapes.geometry import ConvGeometry, Map
from jops.shapes.window import Window

_BLOCK_ELEMENTS = 2**21
# It is one step with no temporaries, which compiles at once and minds a busy machine least.
_PREFERENCE = 0.88


def _in_two_dimensions(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    windows = (Window(1), *g.windows)[-2:]
    x = x.reshape(x.shape[0], *(1, *x.shape[1:-1])[-2:], x.shape[-1])
    w = w.reshape(*(window.size for window in windows), x.shape[-1], g.out_channels)
    # The library takes no kernel and no result that is larger than its input.
    if any(
        max(v.size, v.output_size(n)) > n for v, n in zip(windows, x.shape[1:3], strict=True)
    ):
        x = resized(x, [(v.low, v.high) for v in windows])
        windows = tuple(v.with_padding(0, 0) for v in windows)
    flat = problem.rewritten(
        Map.FORWARD,
        batch=x.shape[0],
        sizes=x.shape[1:3],
        windows=windows,
        in_channels=x.shape[-1],
    )
    return xla.forward_as_laid_out(x, w, flat)


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    outer = g.rank - 2
    if outer <= 0:
        return _in_two_dimensions(x, w, problem).reshape(g.shape("y"))
    # The taps along the leading axes become channels.
    rank, plane = 2 * outer + 2, g.sizes[outer:]
    taps = cells.grid(g.taps[:outer], rank)
    inner = [cells.along(cells.count_to(n), outer + i, rank) for i, n in enumerate(plane)]
    kernel = w.transpose(outer, outer + 1, *range(outer), g.rank, g.rank + 1)
    depth = math.prod(g.taps[:outer]) * g.in_channels

    def part(block: Block) -> jax.Array:
        def folded() -> jax.Array:
            sources = map(cells.source, g.windows, g.sizes, block.positions(rank), taps)
            return block.read(x, [*sources, *inner])

        y = _in_two_dimensions(staged(folded).reshape(-1, *plane, depth), kernel, problem)
        return y.reshape(*block.shape, *y.shape[1:])

    planes = _BLOCK_ELEMENTS // (math.prod(plane) * depth)
    blocks = problem.blocks((g.batch, *g.out_sizes[:outer]), planes)
    return blocks.map(part, g.shape("y"), g.sum_dtype)


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    algorithm = phases.input_grad_by(forward) if phases.is_direct(problem) else patches.LOWERING
    return algorithm(dy, w, problem)


def refusal(geometry: ConvGeometry) -> str | None:
    return "it takes one group" if geometry.groups > 1 else needs_static_sizes(geometry)


def cost(problem: Problem) -> float:
    g = problem.geometry
    if problem.map is Map.KERNEL_GRAD or problem.target.platform != "cpu":
        return costs.NEVER
    if problem.map is Map.INPUT_GRAD:
        if not phases.is_direct(problem):
            return costs.NEVER
        return cost(phases.as_forward(problem)) + phases.cost(problem)
    depth = math.prod(g.taps[:-2]) * g.in_channels
    in_library = g.sum_dtype.name in ("float32", "float64") or g.dtype == np.int8
    if not in_library or max(depth, g.out_channels) <= costs.NARROW:
        return costs.NEVER
    total = _cost_in_library(g) + costs.STAGE
    if g.rank > 2:
        rows = math.prod((*g.out_sizes[:-2], *g.sizes[-2:], *g.taps[:-2]))
        total += costs.typical_batch(g) * rows * costs.gathered(g.in_channels) + costs.STAGE
    return total * (_PREFERENCE if g.rank <= 2 else 1)


def _cost_in_library(g: ConvGeometry) -> float:
    # It restarts its sums for each line of the window, and reads the kernel for each line
    # of the result.
    lines, depth = math.prod(g.taps[-2:-1]), math.prod(g.taps) * g.in_channels
    per_output = costs.product(depth + 6 * lines, g.out_channels)
    per_output += 3 * depth * g.out_channels / g.out_sizes[-1]
    if costs.LIBRARY_IDLES and g.rank == 1:
        per_output *= 1.35 if g.out_channels % 16 else 1
    elif costs.LIBRARY_IDLES:
        per_output *= 1.8 if g.out_channels <= 64 else 1.35 if g.out_channels <= 128 else 1.15
    plane = g.sizes[-2:]
    padding = math.prod(map(Window.padded, g.windows[-2:], plane)) / math.prod(plane) - 1
    per_output += max(padding, 0) * g.in_channels * costs.ELEMENT
    # An odd number of channels slows it at every tap.
    is_odd = g.in_channels > 1 and math.prod(g.taps[:-2]) * g.in_channels % 2 == 1
    per_output += 500 * (1 + is_odd * math.prod(g.taps[-2:]))
    return costs.outputs(g) * per_output * costs.dtype_share(g)


LOWERING = Lowering(
    name="planar",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=patches.kernel_grad,
    cost=cost,
    refusal=refusal,
    has_temporaries=False,
)
