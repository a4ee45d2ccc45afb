"""Picks a lowering by platform and shape, and runs it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jops.lowerings.conv import depthwise, fft, kernels, patches, planar, products, xla
from jops.lowerings.conv.epilogue import Epilogue
from jops.lowerings.conv.problem import Lowering, Problem, bias_grad
from jops.lowerings.target import Target
from jops.shapes.arguments import choice
from jops.shapes.dtypes import is_inexact
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import ConvGeometry, ConvPass

KERNELS = (kernels.DIRECT, kernels.CHANNELWISE, kernels.WINOGRAD)
PORTABLE = tuple(module.LOWERING for module in (depthwise, planar, patches, fft, xla))
LOWERINGS = {lowering.name: lowering for lowering in (*KERNELS, *PORTABLE)}


def parse_implementation(name: object, geometry: ConvGeometry) -> str | None:
    """The target is not known yet, so only the geometry can be refused here."""
    if name is None:
        return None
    problem = Problem(ConvPass.FORWARD, geometry, Target("cpu"), geometry.sum_dtype)
    return pick(problem, choice(name, "implementation", LOWERINGS)).name


def _definition_fails(problem: Problem) -> bool:
    """Whether an accelerator needs a rewrite."""
    g, target = problem.geometry, problem.target
    beyond_cudnn = target.platform != "tpu" and (not is_inexact(g.dtype) or g.rank > 3)
    # XLA's partitioner gathers the whole batch for groups, or miscounts the gradient.
    return beyond_cudnn or (g.groups > 1 and not target.one_device)


def _definition_is_fast(problem: Problem) -> bool:
    """On a CPU, no rewrite beats the forward pass along one axis."""
    g = problem.geometry
    is_plain = problem.conv_pass is ConvPass.FORWARD and g.rank == 1 and g.dtype == np.float32
    is_short = products.is_short(g.taps[0] * g.group_in, g.group_out)
    return is_plain and is_short and problem.target.one_device


def pick(problem: Problem, forced: str | None = None) -> Lowering:
    g = problem.geometry
    if forced is not None:
        if reason := LOWERINGS[forced].refusal(problem):
            raise ShapeError(
                f'`implementation` "{forced}" cannot run this call: {reason}. '
                "Leave it out to have one picked."
            )
        return LOWERINGS[forced]
    if not kernels.DIRECT.refusal(problem):
        return kernels.pick(problem)
    on_cpu = problem.target.platform == "cpu"
    if patches.LOWERING.refusal(problem) or not (on_cpu or _definition_fails(problem)):
        return xla.LOWERING
    if g.group_in == 1 and g.groups > 1 and g.group_out <= 4:
        return depthwise.LOWERING
    if on_cpu and _definition_is_fast(problem):
        return xla.LOWERING
    return planar.LOWERING if on_cpu and planar.suits(problem) else patches.LOWERING


def run(
    problem: Problem, forced: str | None, epilogue: Epilogue, operands: Sequence[jax.Array]
) -> jax.Array:
    g, (a, b, *addends) = problem.geometry, operands
    lowering, bias = pick(problem, forced), []
    if 0 in a.shape:
        return jnp.zeros(g.shape(problem.conv_pass.result), problem.out_dtype)
    if epilogue.bias and lowering.parameter_grads:
        bias, addends = addends[:1], addends[1:]
    unrounded = dataclasses.replace(problem, out_dtype=g.sum_dtype)
    is_last = epilogue == Epilogue()
    sums = lowering(
        a.astype(g.dtype), b.astype(g.dtype), problem if is_last else unrounded, *bias
    )
    return epilogue.apply(sums, addends).astype(problem.out_dtype)


def parameter_grads(
    problem: Problem, forced: str | None, x: jax.Array, dy: jax.Array
) -> list[jax.Array]:
    """Those of the kernel, and of the bias in the dtype of the sums."""
    together = pick(problem, forced).parameter_grads
    if not together or 0 in x.shape:
        return [run(problem, forced, Epilogue(), (x, dy)), bias_grad(dy, problem.geometry)]
    dw, dbias = together(x, dy, problem)
    return [dw.astype(problem.out_dtype), dbias]
