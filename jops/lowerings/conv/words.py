"""Prepares a convolution for the instructions that multiply 32-bit words of narrow values."""

import jax
import jax.numpy as jnp
import numpy as np

from jops.codegen import storage
from jops.lowerings.conv import zero_points
from jops.lowerings.conv.epilogue import Operands
from jops.lowerings.conv.problem import Problem
from jops.shapes.geometry import ConvPass
from jops.shapes.sizes import ceil_div

_SUMMED_AXES = {
    ConvPass.FORWARD: "in_channels",
    ConvPass.INPUT_GRAD: "out_channels",
    ConvPass.KERNEL_GRAD: "batch",
}


def counted(problem: Problem) -> Problem | None:
    """The problem with an axis that it sums over counted in words, if it can be."""
    g, name = problem.geometry, _SUMMED_AXES[problem.conv_pass]
    size, count = getattr(g, name), storage.per_word(storage.element_of(g.dtype))
    if count == 1:
        return None
    fits = size % (count * (1 if name == "batch" else g.groups)) == 0
    if g.dtype == np.int8:
        fits = problem.conv_pass is ConvPass.FORWARD and (fits or g.groups == 1)
    return (
        problem.rewritten(problem.conv_pass, **{name: ceil_div(size, count)}) if fits else None
    )


def operands(problem: Problem, given: Operands) -> Operands:
    """Bytes of `x` become unsigned, and its padding holds their zero point."""
    if problem.geometry.dtype != np.int8:
        return given
    (x, zero), w, bias = (
        zero_points.as_bytes(given.a, given.zero_point, np.uint8),
        given.b,
        given.bias,
    )
    if spare := -problem.geometry.group_in % storage.per_word(storage.UINT8):
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, spare)])
        w = w.__array_namespace__().pad(w, [*[(0, 0)] * (w.ndim - 2), (0, spare), (0, 0)])
    if zero is None:
        return given._replace(a=x, b=w)
    zero = zero.reshape(1)
    taken = zero * w.sum(tuple(range(w.ndim - 1)), np.int32)
    return Operands(x, w, -taken if bias is None else bias - taken, _word(zero), given.extras)


def along_lines(given: Operands) -> Operands:
    """For a depthwise layer of bytes. A word of weights has neighbours along the last axis."""
    x, zero = zero_points.as_bytes(given.a, given.zero_point, np.uint8)
    (*outer, taps, _, channels), xp = given.b.shape, given.b.__array_namespace__()
    w = xp.pad(given.b, [*[(0, 0)] * len(outer), (-taps % 4, 0), (0, 0), (0, 0)])
    w = w.reshape(-1, 4, channels).swapaxes(1, 2).reshape(-1).view(np.int32)
    return given._replace(
        a=x, b=jnp.asarray(w), zero_point=None if zero is None else _word(zero)
    )


def _word(zero_point: jax.Array) -> jax.Array:
    ones = 0x01010101 if storage.per_word(storage.UINT8) == 4 else 0x00010001
    return (zero_point.reshape(1) * ones).view(np.float32)
