"""The generated kernels, as lowerings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jops.kernels import channelwise, direct, winograd
from jops.kernels.walk import Walk
from jops.lowerings import native
from jops.lowerings.conv.problem import Lowering, Problem, bias_grad
from jops.lowerings.conv.weights import adjoint_kernel, swap_channels
from jops.shapes.geometry import ConvPass

# Cells with fewer differ so much in size that many tiles would get direct sums.
_FEWEST_TRANSFORMED_CHANNELS = 8


def walk_of(problem: Problem) -> Walk:
    return Walk(problem.geometry, transposed=problem.conv_pass is ConvPass.INPUT_GRAD)


def _refusal(problem: Problem) -> str | None:
    g = problem.geometry
    return native.refusal(problem.target, g.dtype, (*g.shape("x"), *g.shape("w")))


def _run(
    algorithm: Any, plan: Any, problem: Problem, a: jax.Array, b: jax.Array, bias: Any
) -> list[jax.Array]:
    """For a kernel gradient, `bias` only says that its gradient is wanted."""
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        return native.run(algorithm.write_kernel_grad, (plan, bias is not None), a, b)
    return native.run(algorithm.write_across, (plan, bias is not None), a, b, bias)


def _adjoint(problem: Problem) -> Walk | None:
    """The walk from `y` to `x`, if its kernel gradient fills vectors far better."""
    if any(window.stride > 1 for window in problem.geometry.windows):
        return None
    walks = walk_of(problem), Walk(problem.as_forward().geometry)
    own, adjoint = (direct.cycles(walk, may_go_along_depth=False) for walk in walks)
    return walks[1] if 1.25 * adjoint < own else None


def _direct(a: jax.Array, b: jax.Array, problem: Problem, bias: Any = None) -> list[jax.Array]:
    if problem.conv_pass is ConvPass.KERNEL_GRAD and (adjoint := _adjoint(problem)):
        (dw,) = _run(direct, adjoint, problem, b, a, None)
        dw = adjoint_kernel(dw, adjoint.groups)
        return [dw] if bias is None else [dw, bias_grad(b, problem.geometry)]
    return _run(direct, walk_of(problem), problem, a, b, bias)


def _winograd(
    a: jax.Array, b: jax.Array, problem: Problem, bias: Any = None
) -> list[jax.Array]:
    tiling = winograd.cheapest(walk_of(problem))
    if tiling is None:
        return _direct(a, b, problem, bias)  # Each phase of this input gradient has one tap.
    return _run(winograd, tiling, problem, a, b, bias)


def _winograd_refusal(problem: Problem) -> str | None:
    if problem.geometry.precision is lax.Precision.HIGHEST:
        return 'precision="highest" allows direct sums only'
    if reason := _refusal(problem):
        return reason
    if winograd.cheapest(Walk(problem.geometry)) is None:
        return "it needs an axis with centred padding, and at most 8192 terms in a sum"
    return None


def _channelwise(
    a: jax.Array, b: jax.Array, problem: Problem, bias: Any = None
) -> list[jax.Array]:
    walk = walk_of(problem)
    if not channelwise.Lanes(walk).groups:
        return _direct(a, b, problem, bias)  # One group fills a vector.
    pack = channelwise.Lanes(walk).pack
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        results = _run(channelwise, walk, problem, a, b, bias)
        return [each.reshape(*each.shape[:-1], pack, -1).sum(-2) for each in results]
    w = jnp.tile(swap_channels(b, walk.groups) if walk.transposed else b, pack)
    return _run(
        channelwise, walk, problem, a, w, None if bias is None else jnp.tile(bias, pack)
    )


def _lowering(
    name: str, run: Callable[..., list[jax.Array]], refusal: Callable[[Problem], str | None]
) -> Lowering:
    def only(*arguments: Any) -> jax.Array:
        return run(*arguments)[0]

    return Lowering(
        name=name,
        forward=only,
        input_grad=only,
        kernel_grad=only,
        refusal=refusal,
        parameter_grads=functools.partial(run, bias=True),
    )


DIRECT = _lowering("direct", _direct, _refusal)
WINOGRAD = _lowering("winograd", _winograd, _winograd_refusal)
CHANNELWISE = _lowering(
    "channelwise", _channelwise, lambda p: _refusal(p) or channelwise.refusal(walk_of(p))
)


def pick(problem: Problem) -> Lowering:
    """The kernel that has the least to do."""
    walk = walk_of(problem)
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        options = [(direct.cycles(_adjoint(problem) or walk, may_go_along_depth=False), DIRECT)]
    else:
        options = [(direct.cycles(walk), DIRECT)]
    # A channelwise kernel loads each weight for few products, so they must be in the cache.
    terms = math.prod(problem.geometry.taps) * walk.depth
    is_shallow = walk.depth == 1 or (walk.depth * walk.axes[-1].spacing <= 32 and terms <= 1024)
    if is_shallow and channelwise.Lanes(walk).groups and not CHANNELWISE.refusal(problem):
        options.append((channelwise.Lanes(walk).cycles(), CHANNELWISE))
    is_deep = walk.depth >= _FEWEST_TRANSFORMED_CHANNELS
    if is_deep and not WINOGRAD.refusal(problem) and (tiling := winograd.cheapest(walk)):
        # The others compile sooner and round less, so they win a close race.
        options.append((1.15 * tiling.cycles(), WINOGRAD))
    return min(options, key=lambda option: option[0])[1]
