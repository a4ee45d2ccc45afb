"""The definition: each pass as one `lax.conv_general_dilated`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jops.lowerings.conv.problem import Lowering, Problem, widened
from jops.lowerings.conv.weights import adjoint_kernel, flip_taps
from jops.lowerings.edges import apart_from_padding, resized
from jops.shapes.dtypes import is_inexact
from jops.shapes.geometry import ConvPass
from jops.shapes.sizes import are_static
from jops.shapes.window import Window


def _convolve(
    lhs: jax.Array,
    rhs: jax.Array,
    problem: Problem,
    specs: Sequence[tuple[int, int]],
    **options: Any,
) -> jax.Array:
    """`specs` has the two non-spatial axes of each array, as lax orders them."""
    g = problem.geometry
    axes = range(g.rank + 2)
    pairs = [(axes[first], axes[second]) for first, second in specs]
    full = [(*pair, *(axis for axis in axes if axis not in pair)) for pair in pairs]
    return lax.conv_general_dilated(
        apart_from_padding(lhs, problem.target.platform),
        rhs,
        dimension_numbers=lax.ConvDimensionNumbers(*full),
        precision=g.precision,
        preferred_element_type=None if _keeps_dtype(problem) else g.sum_dtype,
        **options,
    )


def _keeps_dtype(problem: Problem) -> bool:
    """Accelerators sum 16-bit operands in float32 by themselves."""
    dtype = problem.geometry.dtype
    return problem.target.platform != "cpu" and problem.out_dtype == dtype and is_inexact(dtype)


def _is_left_to_jax(problem: Problem) -> bool:
    """An accelerator's compiler knows the forms that JAX's own gradients take."""
    g = problem.geometry
    return _keeps_dtype(problem) and are_static(*g.sizes, *g.taps)


def _by_jax(a: jax.Array, b: jax.Array, problem: Problem) -> jax.Array:
    known = dict(zip(problem.conv_pass.operands, (a, b), strict=True))
    wanted, g = problem.conv_pass.result, problem.geometry

    def linear(operand: jax.Array) -> jax.Array:
        x, w = map((known | {wanted: operand}).get, "xw")
        return forward(x, w, problem.rewritten(ConvPass.FORWARD))  # type: ignore[arg-type]

    like = jax.ShapeDtypeStruct(g.shape(wanted), g.dtype)
    return jax.linear_transpose(linear, like)(known["y"])[0]


_DATA, _KERNEL = (0, -1), (-1, -2)


def _safe(margin: int, window: Window) -> int:
    """The part of a margin that XLA may apply: no gradient of it is negative."""
    if are_static(margin, window.span):
        return min(max(margin, 0), window.span - 1)
    return 0


def _pad_outside(
    x: jax.Array, margins: Sequence[tuple[int, int]], windows: Sequence[Window]
) -> tuple[jax.Array, list[tuple[int, int]]]:
    inside, outside = [], []
    for (low, high), window, n in zip(margins, windows, x.shape[1:], strict=False):
        keeps_data = are_static(n, low, high) and n + min(low, 0) + min(high, 0) > 0
        safe = keeps_data or (low == _safe(low, window) and high == _safe(high, window))
        pair = (_safe(low, window), _safe(high, window)) if safe else (0, 0)
        inside.append(pair)
        outside.append((low - pair[0], high - pair[1]))
    return resized(x, outside), inside


def _used_margins(problem: Problem) -> list[tuple[int, int]]:
    """The padding, less the cells at the high end that no window reaches."""
    g = problem.geometry
    return [(w.low, w.high) for w in map(Window.fitted, g.windows, g.sizes, g.out_sizes)]


def _plainest_margins(window: Window, n: int) -> tuple[int, int]:
    """A stride leaves play in the high padding. cuDNN takes only even padding with no copy."""
    highs = (window.low, 0) if are_static(n, window.low, window.high, window.span) else ()
    others = (window.with_padding(window.low, high) for high in highs)
    same = next((w for w in others if w.output_size(n) == window.output_size(n)), window)
    return same.low, same.high


def forward(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry
    margins = list(map(_plainest_margins, g.windows, g.sizes))
    x, padding = _pad_outside(x, margins, g.windows)
    return _convolve(
        x,
        w,
        problem,
        (_DATA, _KERNEL, _DATA),
        window_strides=[window.stride for window in g.windows],
        padding=padding,
        rhs_dilation=[window.dilation for window in g.windows],
        feature_group_count=g.groups,
    )


def input_grad(dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    if _is_left_to_jax(problem):
        return _by_jax(dy, w, problem)
    g, padding, outside = problem.geometry, [], []
    for window, (low, high) in zip(g.windows, _used_margins(problem), strict=True):
        full = window.span - 1
        pair = (full - _safe(low, window), full - _safe(high, window))
        padding.append(pair)
        outside.append((full - low - pair[0], full - high - pair[1]))
    # cuDNN recognises a transposed convolution by a reversed kernel whose
    # channel axes trade places in the dimension numbers.
    kernel = flip_taps(w) if g.groups == 1 else adjoint_kernel(w, g.groups)
    dx = _convolve(
        dy,
        kernel,
        problem,
        (_DATA, _KERNEL[::-1] if g.groups == 1 else _KERNEL, _DATA),
        window_strides=[1] * g.rank,
        padding=padding,
        lhs_dilation=[window.stride for window in g.windows],
        rhs_dilation=[window.dilation for window in g.windows],
        feature_group_count=g.groups,
    )
    # Measured from the actual size, which JAX may spell differently if it is symbolic.
    return resized(
        dx,
        [
            (low, n - low - have)
            for (low, _), n, have in zip(outside, g.sizes, dx.shape[1:], strict=False)
        ],
    )


def kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    if _is_left_to_jax(problem):
        return _by_jax(x, dy, problem)
    g = problem.geometry
    x, padding = _pad_outside(x, _used_margins(problem), g.windows)
    dw = _convolve(
        x,
        dy,
        problem,
        (_DATA[::-1], _DATA[::-1], _KERNEL[::-1]),
        window_strides=[window.dilation for window in g.windows],
        padding=padding,
        rhs_dilation=[window.stride for window in g.windows],
        batch_group_count=g.groups,
    )
    extra = [(0, k - have) for k, have in zip(g.taps, dw.shape, strict=False)]
    return resized(dw, extra, first_axis=0)


LOWERING = Lowering(
    name="xla",
    forward=forward,
    input_grad=input_grad,
    kernel_grad=kernel_grad,
    refusal=lambda problem: None,
)


def definition(a: jax.Array, b: jax.Array, problem: Problem) -> jax.Array:
    """The same as ordinary JAX, which differentiates only operands of the sum's dtype."""
    wide = problem.rewritten(problem.conv_pass, dtype=problem.geometry.sum_dtype)
    a, b = widened(problem, a, b)
    return LOWERING(a, b, wide)
