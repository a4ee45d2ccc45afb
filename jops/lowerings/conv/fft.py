"""Long kernels, as products of Fourier transforms.

Errors and NaNs spread along whole axes, so this runs only when it is asked for by name.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from scipy.fft import next_fast_len

from jops.lowerings.conv.problem import Lowering, Problem, by_forward
from jops.lowerings.conv.segments import Segments
from jops.lowerings.edges import resized, spread_out
from jops.shapes.dtypes import is_complex, is_inexact
from jops.shapes.geometry import ConvGeometry
from jops.shapes.sizes import are_static


def _periods(g: ConvGeometry) -> list[int]:
    """Lengths at which a window that wraps around meets only zeros."""
    return [
        next_fast_len(
            max(n + max(w.low, w.high, 0), w.span, (outputs - 1) * w.stride + 1), real=True
        )
        for w, n, outputs in zip(g.windows, g.sizes, g.out_sizes, strict=True)
    ]


def _axes(g: ConvGeometry) -> tuple[int, ...]:
    return tuple(range(-g.rank, 0))


def _spectrum(x: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    return jnp.fft.rfftn(x.astype(g.sum_dtype), s=_periods(g), axes=_axes(g))


def _data_spectrum(x: jax.Array, problem: Problem) -> jax.Array:
    """`(N, *spatial, G * C) -> (N, G, C, *frequencies)`."""
    batch, *sizes, channels = x.shape
    groups = problem.geometry.groups
    x = jnp.moveaxis(x, -1, 1).reshape(batch, groups, channels // groups, *sizes)
    return _spectrum(x, problem)


def _output_spectrum(dy: jax.Array, problem: Problem) -> jax.Array:
    strides = [window.stride for window in problem.geometry.windows]
    return _data_spectrum(spread_out(dy, strides), problem)


def _kernel_spectrum(w: jax.Array, problem: Problem) -> jax.Array:
    """`(*taps, I, G * O) -> (I, G, O, *frequencies)`, shifted by the low padding."""
    g = problem.geometry
    w = jnp.moveaxis(w.reshape(*w.shape[:-1], g.groups, -1), (-3, -2, -1), (0, 1, 2))
    w = spread_out(w, [window.dilation for window in g.windows], 3)
    margins = [(0, p - v.span) for p, v in zip(_periods(g), g.windows, strict=True)]
    w = resized(w, margins, first_axis=3)
    return _spectrum(jnp.roll(w, [-v.low for v in g.windows], _axes(g)), problem)


def _signal(subscripts: str, a: jax.Array, b: jax.Array, g: ConvGeometry) -> jax.Array:
    spectrum = jnp.einsum(subscripts, a, b, precision="highest")
    return jnp.fft.irfftn(spectrum, s=_periods(g), axes=_axes(g))


def _channels_last(x: jax.Array) -> jax.Array:
    batch, groups, channels, *sizes = x.shape
    return jnp.moveaxis(x.reshape(batch, groups * channels, *sizes), 1, -1)


def _forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    kernel = _kernel_spectrum(w, problem).conj()
    y = _signal("ngi...,igo...->ngo...", _data_spectrum(x, problem), kernel, g)
    kept = [
        slice(0, n * v.stride, v.stride) for n, v in zip(g.out_sizes, g.windows, strict=True)
    ]
    return _channels_last(y[(..., *kept)])


def _kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    outputs = _output_spectrum(dy, problem).conj()
    dw = _signal("ngi...,ngo...->igo...", _data_spectrum(x, problem), outputs, g)
    dw = jnp.roll(dw, [window.low for window in g.windows], _axes(g))
    dw = dw[(..., *(slice(0, v.span, v.dilation) for v in g.windows))]
    return jnp.moveaxis(dw, (0, 1, 2), (-3, -2, -1)).reshape(g.shape("w"))


def refusal(problem: Problem) -> str | None:
    g = problem.geometry
    if g.precision is lax.Precision.HIGHEST:
        return 'precision="highest" allows direct sums only'
    if g.rank > 3 or not is_inexact(g.dtype) or is_complex(g.dtype):
        return "it takes real floats, and at most three spatial axes"
    return None if are_static(*g.sizes, *g.shape("w")) else "only the batch may be symbolic"


def _segments(problem: Problem) -> Segments:
    """Segments of a few windows keep the kernel's spectrum short."""
    window, outputs = problem.geometry.windows[0], problem.geometry.out_sizes[0]
    length = (2 ** (window.span.bit_length() + 2) - window.span) // window.stride + 1
    return Segments(problem, length if outputs > 2 * length else outputs)


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    return _segments(problem).run(_forward, x, w)


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    """With zeros between the cells of `dy`, the strides are 1."""
    g = problem.geometry
    dy = spread_out(dy, [window.stride for window in g.windows])
    each = zip(g.windows, g.sizes, dy.shape[1:], strict=False)
    windows = tuple(
        dataclasses.replace(v, stride=1).fitted(n, outputs) for v, n, outputs in each
    )
    return by_forward(forward, dy, w, problem.rewritten(problem.conv_pass, windows=windows))


LOWERING = Lowering(
    name="fft",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=lambda x, dy, problem: _segments(problem).run(_kernel_grad, x, dy),
    refusal=refusal,
)
