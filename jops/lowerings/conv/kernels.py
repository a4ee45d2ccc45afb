"""The generated kernels, as lowerings."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jops.codegen import machine
from jops.kernels import channelwise, direct, winograd
from jops.kernels.walk import Walk
from jops.lowerings import native
from jops.lowerings.conv.problem import Lowering, Problem
from jops.lowerings.conv.weights import swap_channels
from jops.shapes.geometry import ConvPass


def walk_of(problem: Problem) -> Walk:
    return Walk(problem.geometry, transposed=problem.conv_pass is ConvPass.INPUT_GRAD)


def _refusal(problem: Problem) -> str | None:
    g = problem.geometry
    return native.refusal(problem.target, g.dtype, (*g.shape("x"), *g.shape("w")))


def _direct(
    a: jax.Array, b: jax.Array, problem: Problem, bias: jax.Array | None = None
) -> jax.Array:
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        return native.run(direct.write_kernel_grad, (walk_of(problem),), a, b)[0]
    return native.run(direct.write_across, (walk_of(problem), bias is not None), a, b, bias)[0]


def _winograd(
    a: jax.Array, b: jax.Array, problem: Problem, bias: jax.Array | None = None
) -> jax.Array:
    tiling = winograd.cheapest(walk_of(problem))
    if tiling is None:
        return _direct(a, b, problem, bias)  # Each phase of this input gradient has one tap.
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        return native.run(winograd.write_kernel_grad, (tiling,), a, b)[0]
    return native.run(winograd.write_across, (tiling, bias is not None), a, b, bias)[0]


def _winograd_refusal(problem: Problem) -> str | None:
    if problem.geometry.precision is lax.Precision.HIGHEST:
        return 'precision="highest" allows direct sums only'
    if reason := _refusal(problem):
        return reason
    if winograd.cheapest(Walk(problem.geometry)) is None:
        return "it needs an axis with centred padding, and at most 8192 terms in a sum"
    return None


def _channelwise(
    a: jax.Array, b: jax.Array, problem: Problem, bias: jax.Array | None = None
) -> jax.Array:
    walk = walk_of(problem)
    pack = channelwise.pack_for(walk)
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        (dw,) = native.run(channelwise.write_kernel_grad, (walk,), a, b)
        return dw.reshape(*dw.shape[:-1], pack, -1).sum(-2)
    w = swap_channels(b, walk.groups) if walk.transposed else b
    repeated = (x if x is None else jnp.tile(x, pack) for x in (w, bias))
    return native.run(channelwise.write_across, (walk, bias is not None), a, *repeated)[0]


def _lowering(
    name: str, run: Callable[..., jax.Array], refusal: Callable[[Problem], str | None]
) -> Lowering:
    return Lowering(
        name=name, forward=run, input_grad=run, kernel_grad=run, refusal=refusal, adds_bias=True
    )


DIRECT = _lowering("direct", _direct, _refusal)
WINOGRAD = _lowering("winograd", _winograd, _winograd_refusal)
CHANNELWISE = _lowering(
    "channelwise", _channelwise, lambda p: _refusal(p) or channelwise.refusal(walk_of(p))
)


def pick(problem: Problem) -> Lowering:
    walk, lanes = walk_of(problem), machine.current().lanes
    is_depthwise = walk.groups > 1 and walk.depth == 1
    # With many source channels, a narrow target is better off with those in the lanes.
    is_narrow = walk.width <= lanes // 2 and walk.depth <= (
        2 * lanes if walk.groups > 1 else lanes // 2
    )
    is_narrow &= walk.most_taps * walk.depth <= 1024
    if (is_depthwise or is_narrow) and not CHANNELWISE.refusal(problem):
        return CHANNELWISE
    if not WINOGRAD.refusal(problem):
        tiling = winograd.cheapest(walk)
        products = problem.geometry.products / walk.width * math.ceil(walk.width / lanes) / 2
        if tiling and 1.15 * tiling.cycles() < products:
            return WINOGRAD
    return DIRECT
