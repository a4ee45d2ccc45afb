"""Picks a lowering by platform and shape, and runs it."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jops.lowerings.conv import (
    depthwise,
    dft,
    elementwise,
    fft,
    patches,
    planar,
    repair,
    winograd,
    xla,
)
from jops.lowerings.conv.problem import Lowering, Problem
from jops.lowerings.stages import staged
from jops.shapes.arguments import choice
from jops.shapes.dtypes import is_inexact
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import ConvGeometry
from jops.shapes.sizes import are_static

_MOST_ELEMENTS_UNSTAGED = 2**19

LOWERINGS = {
    module.LOWERING.name: module.LOWERING
    for module in (fft, dft, depthwise, winograd, planar, patches, elementwise, xla)
}


def parse_implementation(name: object, geometry: ConvGeometry) -> str | None:
    if name is None:
        return None
    lowering = LOWERINGS[choice(name, "implementation", LOWERINGS)]
    reason = lowering.refusal(geometry)
    if not lowering.direct and geometry.precision is lax.Precision.HIGHEST:
        reason = 'precision="highest" allows direct sums only'
    if reason:
        raise ShapeError(
            f'`implementation` "{lowering.name}" cannot run this call: {reason}. '
            "Leave it out to have one picked."
        )
    return lowering.name


def _definition_fails(problem: Problem) -> bool:
    """Whether an accelerator needs one of the CPU's direct lowerings."""
    g, target = problem.geometry, problem.target
    beyond_cudnn = target.platform != "tpu" and (not is_inexact(g.dtype) or g.rank > 3)
    # XLA's partitioner gathers the whole batch for groups, or miscounts the gradient.
    return beyond_cudnn or (g.groups > 1 and not target.one_device)


def pick(problem: Problem, forced: str | None = None) -> Lowering:
    g = problem.geometry
    if forced is not None:
        return LOWERINGS[forced]
    on_cpu = problem.target.platform == "cpu"
    if not on_cpu and not _definition_fails(problem):
        return xla.LOWERING
    able = [each for each in LOWERINGS.values() if each.direct and each.refusal(g) is None]
    return min(able, key=lambda lowering: lowering.cost(problem))


def run(a: jax.Array, b: jax.Array, problem: Problem, forced: str | None) -> jax.Array:
    if 0 in a.shape:
        return jnp.zeros(problem.geometry.shape(problem.map.result), problem.out_dtype)
    lowering = pick(problem, forced)

    def compute() -> jax.Array:
        result = lowering(a, b, problem)
        return result if lowering.direct else repair.unless_finite(result, a, b, problem)

    # XLA starts all work that it can at once, such as rearranging every layer's kernel,
    # and then holds all of those temporaries together.
    g = problem.geometry
    elements = sum(math.prod(g.shape(operand)) for operand in "xwy")
    is_large = not are_static(elements) or elements > _MOST_ELEMENTS_UNSTAGED
    apart = lowering.has_temporaries and is_large and math.prod(g.taps) != 1
    return (staged(compute) if apart else compute()).astype(problem.out_dtype)
