"""Picks a lowering by platform and shape, and runs it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jops.lowerings import formulas
from jops.lowerings.conv import (
    depthwise,
    fft,
    kernels,
    patches,
    planar,
    products,
    xla,
    zero_points,
)
from jops.lowerings.conv.epilogue import Epilogue, Operands, is_whole, with_bias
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
    return dataclasses.replace(problem, geometry=shard, target=split.local, out_dtype=dtype)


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
    problem: Problem, forced: str | None, epilogue: Epilogue, given: Operands
) -> list[jax.Array]:
    """A kernel gradient with a bias in its epilogue is followed by the bias's gradient."""
    g, is_summed = problem.geometry, problem.conv_pass is ConvPass.KERNEL_GRAD
    dtypes = epilogue.dtypes or (
        problem.out_dtype,
        *[g.sum_dtype] * (is_summed and epilogue.bias),
    )
    if split := split_of(problem):
        results = _on_shards(problem, forced, epilogue, given, split)
    elif 0 in given.a.shape:
        shapes = [g.shape(problem.conv_pass.result)] * len(dtypes)
        results = list(map(jnp.zeros, [shapes[0], g.out_channels] if is_summed else shapes))
    elif fused := pick(problem, forced).fused:
        results = fused(problem, given, dataclasses.replace(epilogue, dtypes=dtypes))
    else:
        results = _step_by_step(problem, pick(problem, forced), epilogue, given)
    return [y.astype(dtype) for y, dtype in zip(results, dtypes, strict=False)]


def _on_shards(
    problem: Problem, forced: str | None, epilogue: Epilogue, given: Operands, split: Split
) -> list[jax.Array]:
    is_summed, (a, b, *others) = problem.conv_pass is ConvPass.KERNEL_GRAD, given.flat()

    def on_each(a: jax.Array, shard: jax.Array, *others: jax.Array) -> list[jax.Array]:
        operands = (a, b if problem.has_fixed_weights else shard, *others)
        named = Operands(a, shard) if is_summed else epilogue.named(operands)
        return run(on_shard(problem, split), forced, epilogue, named)

    count = 1 + epilogue.bias if is_summed else len(epilogue.formula.outputs)
    has_batch = [True, is_summed, *map(is_whole, others)]
    return split.run(on_each, (a, b, *others), has_batch, [is_summed] * count)


def _step_by_step(
    problem: Problem, lowering: Lowering, epilogue: Epilogue, given: Operands
) -> list[jax.Array]:
    g, (a, b, bias, zero, extras) = problem.geometry, given
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        dw = lowering(a.astype(g.dtype), b.astype(g.dtype), problem)
        return [dw, bias_grad(b, g)] if epilogue.bias else [dw]
    if g.dtype == np.int8:
        a, zero = zero_points.as_bytes(a, zero, np.int8)
    summed = dataclasses.replace(problem, out_dtype=_dtype_of_sums(problem, epilogue))
    sums = lowering(a.astype(g.dtype), jnp.asarray(b, g.dtype), summed)
    if zero is not None:
        sums -= zero.reshape(()) * zero_points.over_taps_in_data(zero_points.sums_of_taps(b), g)
    inputs = [with_bias(sums, bias), *extras]
    is_narrow = all(x.dtype == sums.dtype for x in extras) and is_inexact(sums.dtype)
    results = formulas.evaluate(
        epilogue.formula, inputs, sums.dtype if is_narrow else np.float32
    )
    return [jnp.broadcast_to(y, sums.shape) for y in results]


def _dtype_of_sums(problem: Problem, epilogue: Epilogue) -> np.dtype:
    """An accelerator rounds first, since wider sums would need wider operands there."""
    g = problem.geometry
    if epilogue == Epilogue():
        return problem.out_dtype
    is_narrow = is_inexact(g.dtype) and (problem.out_dtype == g.dtype or epilogue.is_partial)
    return g.dtype if is_narrow and problem.target.platform != "cpu" else g.sum_dtype
