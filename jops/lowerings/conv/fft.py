"""Long kernels, as products of Fourier transforms."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp

from jops.lowerings.conv import costs, phases
from jops.lowerings.conv.problem import Lowering, Problem, needs_real_floats
from jops.lowerings.conv.segments import Segments
from jops.lowerings.edges import resized, spread_out
from jops.shapes.geometry import ConvGeometry, Map
from jops.shapes.sizes import ceil_div


@functools.lru_cache(maxsize=1024)
def _smooth(n: int) -> int:
    """The least size from `n` on with no prime factor above 5."""
    bits = range(n.bit_length() + 1)
    odd = (3**threes * 5**fives for threes, fives in itertools.product(bits, bits))
    return min(part << (ceil_div(n, part) - 1).bit_length() for part in odd)


def _periods(g: ConvGeometry) -> list[int]:
    """Lengths at which a window that wraps around meets only zeros."""
    return [
        _smooth(max(n + max(w.low, w.high, 0), w.span, (outputs - 1) * w.stride + 1))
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


def refusal(geometry: ConvGeometry) -> str | None:
    if geometry.rank > 3:
        return "it takes at most three spatial axes"
    return needs_real_floats(geometry)


def _cost(cut: Segments) -> float:
    g, batch = cut.problem.geometry, costs.typical_batch(cut.whole.geometry) * cut.count
    pairs = g.group_in * g.out_channels
    planes = batch * (g.in_channels + g.out_channels) + pairs
    per_frequency = (220 + 60 * g.rank) * planes + 9 * (batch + 16) * pairs
    return math.prod(_periods(g)) * per_frequency + (8 if cut.count == 1 else 10) * costs.STAGE


def _cheapest(problem: Problem) -> Segments:
    """In shorter segments, the kernel's spectrum is shorter too."""
    window, outputs = problem.geometry.windows[0], problem.geometry.out_sizes[0]
    periods = [2 ** (window.span.bit_length() + doublings) for doublings in range(1, 5)]
    lengths = [(period - window.span) // window.stride + 1 for period in periods]
    return min((Segments(problem, n) for n in (outputs, *lengths)), key=_cost)


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    return _cheapest(problem).run(_forward, x, w)


def kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    return _cheapest(problem).run(_kernel_grad, x, dy)


input_grad = phases.input_grad_by(forward)


def cost(problem: Problem) -> float:
    # XLA's partitioner gathers the operand of a Fourier transform.
    if not problem.target.one_device:
        return costs.NEVER
    return _cost(
        _cheapest(phases.as_forward(problem) if problem.map is Map.INPUT_GRAD else problem)
    )


LOWERING = Lowering(
    name="fft",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=kernel_grad,
    cost=cost,
    refusal=refusal,
    direct=False,
)
