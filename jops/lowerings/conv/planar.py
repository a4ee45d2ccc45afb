"""Dense convolutions of any rank, as the one form that XLA gives to YNNPACK on a CPU.

That form is two-dimensional, with channels last, and gathers no patches in memory.
"""

import math

import jax
import numpy as np
from jax import lax

from jops.lowerings import cells
from jops.lowerings.blocks import Block
from jops.lowerings.conv import patches, xla
from jops.lowerings.conv.problem import Lowering, Problem, by_forward, needs_fixed_kernel
from jops.lowerings.conv.weights import adjoint_kernel
from jops.lowerings.edges import resized
from jops.lowerings.fusion import unfused
from jops.shapes.geometry import ConvPass
from jops.shapes.sizes import are_static, surely_less
from jops.shapes.window import Window

_BLOCK_ELEMENTS = 2**21
_NARROW, _THIN, _FEWEST_TERMS = 64, 8, 40
_DEEP, _SMALL_MAP = 128, 64


def suits(problem: Problem) -> bool:
    g = problem.geometry
    if problem.conv_pass is ConvPass.KERNEL_GRAD or g.groups > 1 or math.prod(g.taps) == 1:
        return False
    is_thin = math.prod(g.taps) * g.in_channels < _FEWEST_TERMS and (
        g.rank == 1 or (g.rank == 2 and g.out_channels <= _THIN)
    )
    if is_thin if problem.conv_pass is ConvPass.FORWARD else g.strided:
        return False
    # YNNPACK's convolution is slow where few pixels share many weights. But the patches of a
    # symbolic batch take a sample at a time, and would pack other than fixed weights for each.
    is_small = surely_less(math.prod(g.out_sizes), _SMALL_MAP + 1)
    is_packed_once = are_static(g.batch) or problem.has_fixed_weights
    if g.rank == 2 and g.in_channels >= _DEEP and is_small and is_packed_once:
        return False
    return g.sum_dtype in (np.float32, np.float64) or g.dtype == np.int8


def _in_two_dimensions(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    windows = (Window(1), *g.windows)[-2:]
    x = x.reshape(x.shape[0], *(1, *x.shape[1:-1])[-2:], x.shape[-1])
    w = w.reshape(*(window.size for window in windows), x.shape[-1], g.out_channels)
    # YNNPACK takes no kernel and no result that is larger than its input.
    each = zip(windows, x.shape[1:3], strict=True)
    if any(surely_less(n, v.size) or surely_less(n, v.output_size(n)) for v, n in each):
        x = resized(x, [(v.low, v.high) for v in windows])
        windows = tuple(v.with_padding(0, 0) for v in windows)
    flat = problem.rewritten(
        ConvPass.FORWARD,
        batch=x.shape[0],
        sizes=x.shape[1:3],
        windows=windows,
        in_channels=x.shape[-1],
    )
    if not g.strided and x.shape[-1] > 2 * g.out_channels and g.out_channels <= _NARROW:
        # YNNPACK's convolution is slow for few outputs. One wide product gives every tap's.
        return patches.input_grad(x, adjoint_kernel(w, 1), flat.as_forward())
    # XLA would fold transposes into the convolution, and in loops never take them out.
    x, w = lax.optimization_barrier((x, w))
    return xla.forward(x, w, flat)


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    outer = g.rank - 2
    if outer <= 0:
        return _in_two_dimensions(x, w, problem).reshape(g.shape("y"))
    if set(g.windows[1:]) == {Window(1)}:
        sizes = g.sizes[0], math.prod(g.sizes[1:])
        flat = problem.rewritten(ConvPass.FORWARD, sizes=sizes, windows=g.windows[:2])
        x = x.reshape(flat.geometry.shape("x"))
        return _in_two_dimensions(x, w, flat).reshape(g.shape("y"))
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

        planes = unfused(folded).reshape(math.prod(block.shape), *plane, depth)
        y = _in_two_dimensions(planes, kernel, problem)
        return y.reshape(*block.shape, *y.shape[1:])

    count = _BLOCK_ELEMENTS // (math.prod(plane) * depth)
    return problem.blocks((g.batch, *g.out_sizes[:outer]), count).map(
        part, g.shape("y"), g.sum_dtype
    )


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    if problem.geometry.strided:
        return patches.input_grad(dy, w, problem)
    return by_forward(forward, dy, w, problem)


LOWERING = Lowering(
    name="planar",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=patches.kernel_grad,
    refusal=lambda p: "it takes one group" if p.geometry.groups > 1 else needs_fixed_kernel(p),
)
