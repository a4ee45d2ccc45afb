"""Resizing."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import ShapeDtypeStruct
from jax.typing import ArrayLike

from jops.ops import pool_plan
from jops.ops.arrange import in_own_order, spatial_axes
from jops.ops.dispatch import Plan
from jops.ops.pool import run_pool
from jops.primitives.sampling import resample
from jops.shapes import dtypes
from jops.shapes.arguments import PerAxis, choice, flag, per_axis, positive_number
from jops.shapes.errors import ShapeError
from jops.shapes.layout import Frame
from jops.shapes.pool_call import parse_frame
from jops.shapes.resampling import Interpolation, Joint, scaled_size
from jops.shapes.sizes import MAX_INDEX, are_static, check_indexable, surely_less

_SYNONYMS = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
_METHODS = ("nearest", "nearest-exact", "linear", "cubic", "area", *_SYNONYMS)


def resize(
    x: ArrayLike,
    output_size: PerAxis | None = None,
    *,
    scale: ArrayLike | Sequence[float] | None = None,
    method: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    layout: str | None = None,
) -> jax.Array:
    """Resamples the spatial axes, with the numbers of PyTorch's `interpolate`.

    Args:
        x: The input, `(*batch, *spatial, C)` by default. Integers give floats, except
            by the nearest methods.
        output_size: One integer, or one per spatial axis.
        scale: In its place, one factor or one per axis. Sizes round down, and the cells
            are placed by the factor, not by the rounded size.
        method: `"nearest"`, which leans to the low end, `"nearest-exact"`, `"linear"`,
            `"cubic"`, or `"area"`, which is `adaptive_avg_pool`.
        align_corners: The centres of the first and last cells stay where they are.
            Otherwise their outer edges do. For `"linear"` and `"cubic"`.
        antialias: Widens the filter of a shrinking axis, as Pillow does. For `"linear"`
            and `"cubic"`.
        layout: The axes of `x` and of the result.

    Examples:
        >>> x = jnp.array([0.0, 4.0]).reshape(2, 1)
        >>> jops.resize(x, (4,), method="linear").ravel().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """
    return run_pool(_plan, "resize", locals())


def _sizes(frame: Frame, output_size: Any, scale: Any) -> tuple[Any, Any]:
    """The size of each axis, and any step between its outputs."""
    axes = frame.layout.spatial
    if (output_size is None) == (scale is None):
        raise ShapeError("Give either `output_size` or `scale`.")
    if scale is None:
        return per_axis(output_size, "output_size", axes), [None] * len(axes)
    scales = scale if isinstance(scale, tuple) else (scale,) * len(axes)
    if len(scales) != len(axes):
        raise ShapeError(
            f"`scale` has {len(scales)} entries, but there are {len(axes)} spatial axes "
            f"({', '.join(axes)}). Give one number, or one per axis."
        )
    factors = [min(positive_number(each, "scale"), MAX_INDEX + 1) for each in scales]
    sizes = tuple(map(scaled_size, frame.spatial_shape, factors))
    for axis, n, m in zip(axes, frame.spatial_shape, sizes, strict=True):
        if surely_less(m, 1):
            raise ShapeError(f"`scale` leaves none of the {n} cells of axis {axis}. Raise it.")
    return sizes, [1 / each for each in factors]


def _plan(
    op: str,
    x: ShapeDtypeStruct,
    *,
    output_size: Any,
    scale: Any,
    method: Any,
    align_corners: Any,
    antialias: Any,
    layout: Any,
) -> Plan:
    name = "output_size" if scale is None else "scale"
    frame = parse_frame(x.shape, layout, output_size if scale is None else scale, name)
    sizes, steps = _sizes(frame, output_size, scale)
    check_indexable(math.prod(sizes), f"With this `{name}`, one channel of the result")
    method = choice(method, "method", _METHODS)
    method = _SYNONYMS.get(method, method)
    corners, smooths = flag(align_corners, "align_corners"), flag(antialias, "antialias")
    if (corners or smooths) and method not in ("linear", "cubic"):
        given = "align_corners" if corners else "antialias"
        raise ShapeError(f'`{given}` needs a `method` of "linear" or "cubic", not "{method}".')
    if method == "area":
        return pool_plan.plan_average(op, x, output_size=sizes, layout=frame.layout.text)
    each = zip(spatial_axes(frame), frame.spatial_shape, sizes, steps, strict=True)
    axes = {
        axis: _as_in_torch(n, m, step, method, corners, smooths) for axis, n, m, step in each
    }
    return in_own_order(
        frame, sizes, frame.channels, functools.partial(interpolated, axes=axes)
    )


def _as_in_torch(
    n: int, m: int, step: float | None, method: str, corners: bool, antialias: bool
) -> Interpolation:
    rule = functools.partial(Interpolation, size=n, count=m, step=step)
    if method.startswith("nearest"):
        alignment = "asymmetric" if method == "nearest" else "tf_half_pixel_for_nn"
        return rule(method="nearest", alignment=alignment, in_float32=True)
    if not antialias:
        step = None if corners or (method == "linear" and n == m) else step
        alignment = "align_corners" if corners else "half_pixel"
        return rule(method=method, alignment=alignment, step=step)
    if corners and not are_static(n, m):
        raise ShapeError("`antialias` with `align_corners` needs fixed sizes.")
    step = (
        1.0 if n == m else (n - 1) / (m - 1) if corners and m > 1 else 0.0 if corners else step
    )
    return rule(
        method=method, step=step, antialias=True, excludes_outside=True, cubic_coefficient=-0.5
    )


def interpolated(x: jax.Array, axes: Mapping[int, Interpolation]) -> jax.Array:
    """One axis at a time. The inner axes cost most per cell, so they get the smallest array."""
    is_copy = all(each.method == "nearest" for each in axes.values())
    dtype = x.dtype if is_copy else dtypes.float_dtype(x.dtype)
    x = x if is_copy else x.astype(dtypes.sum_dtype(dtype))
    changed = [axis for axis, each in axes.items() if not _is_identity(each)]
    if (
        is_copy
        and len(changed) > 1
        and (joint := Joint.of({a: axes[a] for a in changed}, x.shape))
    ):
        first, shape = (
            min(changed),
            [axes[a].count if a in changed else n for a, n in enumerate(x.shape)],
        )
        return resample(jax.lax.collapse(x, first, first + len(changed)), joint, first).reshape(
            shape
        )
    shrinking = [axis for axis in changed if surely_less(axes[axis].count, axes[axis].size)]
    for axis in (*sorted(shrinking), *sorted(set(changed) - set(shrinking), reverse=True)):
        x = resample(x, axes[axis], axis)
    return x.astype(dtype)


def _is_identity(rule: Interpolation) -> bool:
    is_shifted = rule.alignment == "tf_half_pixel_for_nn" or rule.region != (0, 1)
    return rule.size == rule.count and rule.step in (None, 1) and not is_shifted
