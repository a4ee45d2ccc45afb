"""Picks a lowering by platform and shape, and runs it."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jops.lowerings.conv import depthwise, fft, kernels, patches, planar, products, xla
from jops.lowerings.conv.epilogue import Epilogue
from jops.lowerings.conv.problem import Lowering, Problem, bias_grad
from jops.lowerings.shards import Split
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
    return beyond_cudnn or (_is_partitioned_badly(problem) and not target.one_device)


def _is_partitioned_badly(problem: Problem) -> bool:
    """XLA's partitioner gathers the whole batch for groups, or miscounts their gradient."""
    g = problem.geometry
    is_depthwise = g.group_in == g.group_out == 1
    return g.groups > 1 and (problem.conv_pass is ConvPass.KERNEL_GRAD or not is_depthwise)


def split_of(problem: Problem) -> Split | None:
    """How the batch is split among devices that each run the problem on their shard."""
    g, target = problem.geometry, problem.target
    if target.platform != "cpu" and _is_partitioned_badly(problem):
        return Split.of(target, g.batch)
    split = Split.for_kernels(target, g.batch)
    return None if split is None or kernels.DIRECT.refusal(on_shard(problem, split)) else split


def on_shard(problem: Problem, split: Split) -> Problem:
    """Shards are summed before they are rounded, but cuDNN keeps its dtype."""
    g, is_summed = problem.geometry, problem.conv_pass is ConvPass.KERNEL_GRAD
    dtype = g.sum_dtype if is_summed and split.target.platform == "cpu" else problem.out_dtype
    shard = dataclasses.replace(g, batch=g.batch // split.shards)
    return Problem(problem.conv_pass, shard, split.local, dtype)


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
    if not on_cpu:
        return patches.LOWERING
    if g.group_in == 1 and g.groups > 1 and g.group_out <= 4:
        return depthwise.LOWERING
    if _definition_is_fast(problem):
        return xla.LOWERING
    return planar.LOWERING if planar.suits(problem) else patches.LOWERING


def run(
    problem: Problem, forced: str | None, epilogue: Epilogue, operands: Sequence[jax.Array]
) -> jax.Array:
    g, (a, b, *addends) = problem.geometry, operands
    if split := split_of(problem):
        has_batch = [name != "w" for name in problem.conv_pass.operands]
        (result,) = split.run(
            lambda *shards: [run(on_shard(problem, split), forced, epilogue, shards)],
            operands,
            has_batch + [addend.ndim > 1 for addend in addends],
            is_summed=problem.conv_pass is ConvPass.KERNEL_GRAD,
        )
        return result.astype(problem.out_dtype)
    lowering, bias = pick(problem, forced), []
    if 0 in a.shape:
        return jnp.zeros(g.shape(problem.conv_pass.result), problem.out_dtype)
    if epilogue.bias and lowering.parameter_grads:
        bias, addends = addends[:1], addends[1:]
    summed = dataclasses.replace(problem, out_dtype=_dtype_of_sums(problem, epilogue))
    sums = lowering(a.astype(g.dtype), b.astype(g.dtype), summed, *bias)
    return epilogue.apply(sums, addends).astype(problem.out_dtype)


def _dtype_of_sums(problem: Problem, epilogue: Epilogue) -> np.dtype:
    """An accelerator rounds first, since wider sums would need wider operands there."""
    g = problem.geometry
    if epilogue == Epilogue():
        return problem.out_dtype
    is_narrow = is_inexact(g.dtype) and (problem.out_dtype == g.dtype or epilogue.is_partial)
    return g.dtype if is_narrow and problem.target.platform != "cpu" else g.sum_dtype


def parameter_grads(
    problem: Problem, forced: str | None, x: jax.Array, dy: jax.Array
) -> list[jax.Array]:
    """Those of the kernel, and of the bias in the dtype of the sums."""
    if problem.target.platform == "cpu" and (split := split_of(problem)):
        on_each = functools.partial(parameter_grads, on_shard(problem, split), forced)
        dw, dbias = split.run(on_each, (x, dy), (True, True), is_summed=True)
        return [dw.astype(problem.out_dtype), dbias]
    together = pick(problem, forced).parameter_grads
    if not together or 0 in x.shape:
        return [run(problem, forced, Epilogue(), (x, dy)), bias_grad(dy, problem.geometry)]
    dw, dbias = together(x, dy, problem)
    return [dw.astype(problem.out_dtype), dbias]
