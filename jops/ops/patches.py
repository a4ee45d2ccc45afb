"""Moves cells between the spatial axes and the channels."""

import math
from typing import Any

import jax
from jax import ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jops.ops.arrange import in_own_order, spatial_axes
from jops.ops.dispatch import Plan, dispatch
from jops.ops.margins import extended, folded
from jops.ops.pool import run_pool
from jops.primitives.reorder import inverse, reorder
from jops.primitives.sampling import resample
from jops.shapes import dtypes
from jops.shapes.arguments import PerAxis, frozen, per_axis
from jops.shapes.errors import ShapeError, in_terms_of
from jops.shapes.layout import Frame, Shape, default_spatial
from jops.shapes.margins import PaddingMode
from jops.shapes.padding import Padding
from jops.shapes.pool_call import PoolCall, parse_frame, parse_pool
from jops.shapes.resampling import Joint, Unfolding


def unfold(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
) -> jax.Array:
    """The cells of each window as channels: `c * taps + tap`, as in PyTorch.

    The spatial axes stay. The arguments are those of `max_pool`, but strides default to 1.

    Examples:
        >>> jops.unfold(jnp.array([[1], [2], [3]]), (2,)).tolist()
        [[1, 2], [2, 3]]
    """
    return run_pool(_plan_unfold, "unfold", locals())


def fold(
    patches: ArrayLike,
    output_size: PerAxis,
    window: PerAxis,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
) -> jax.Array:
    """The adjoint of `unfold`: adds each patch to the cells of its window.

    Args:
        patches: What `unfold` gives with the same arguments. Integers give at least int32.
        output_size: The spatial size of what was unfolded.
        window: The window's size.

    Examples:
        >>> jops.fold(jnp.array([[1, 2], [2, 3]]), (3,), (2,)).ravel().tolist()
        [1, 4, 3]
    """
    options = dict(locals())
    return dispatch(_plan_fold, "fold", {"patches": options.pop("patches")}, **options)


def fold_flat(patches: jax.Array, output_size: Any, window: Any, **options: Any) -> jax.Array:
    """`fold` for `(N, C * taps, windows)`, as PyTorch and ONNX have it."""
    if patches.ndim != 3:
        raise ShapeError(f"`x` must have 3 axes, but its shape is {patches.shape}.")
    sizes, window = frozen(output_size, "output_size"), frozen(window, "window")
    layout = f"NC{default_spatial(len(sizes))}"
    like = ShapeDtypeStruct((1, 1, *per_axis(sizes, "output_size", layout[2:])), patches.dtype)
    with in_terms_of(None, x="output_size"):
        counts = jax.eval_shape(
            lambda x: unfold(x, window, layout=layout, **options), like
        ).shape[2:]
    if patches.shape[2] != math.prod(counts):
        raise ShapeError(
            f"`x` has {patches.shape[2]} windows, but `output_size` {sizes} holds "
            f"{math.prod(counts)} with these `window`, `strides`, `padding` and `dilation`."
        )
    with in_terms_of(None, patches="x"):
        return fold(
            patches.reshape(*patches.shape[:2], *counts),
            sizes,
            window,
            layout=layout,
            **options,
        )


def pixel_shuffle(x: ArrayLike, factor: PerAxis, *, layout: str | None = None) -> jax.Array:
    """Spreads channels over blocks of `factor` cells, in PyTorch's order.

    Examples:
        >>> jops.pixel_shuffle(jnp.arange(4).reshape(1, 1, 1, 4), 2)[0, :, :, 0].tolist()
        [[0, 1], [2, 3]]
    """
    return run_pool(_plan_shuffle, "pixel_shuffle", locals())


def pixel_unshuffle(x: ArrayLike, factor: PerAxis, *, layout: str | None = None) -> jax.Array:
    """The inverse of `pixel_shuffle`.

    Examples:
        >>> jops.pixel_unshuffle(jnp.ones((1, 4, 6, 3)), 2).shape
        (1, 2, 3, 12)
    """
    return run_pool(_plan_unshuffle, "pixel_unshuffle", locals())


class _Regrouping:
    """Moves a part of each spatial axis, of `taps`, to the channels or back."""

    def __init__(
        self, frame: Frame, taps: Shape, sizes: Shape, channels: int, is_minor: bool
    ) -> None:
        """With `is_minor`, a tap's cell is next to the following tap's."""
        names, spatial = frame.layout.names, frame.layout.spatial
        counts = frame.layout.sizes(frame.shape) | dict(zip(spatial, sizes, strict=True))
        counts |= {"C": channels} | {a.lower(): k for a, k in zip(spatial, taps, strict=True)}
        step = 1 if is_minor else -1
        spread = [[a, a.lower()][::step] if a in spatial else [a] for a in names]
        stacked = [[a, *map(str.lower, spatial)] if a == "C" else [a] for a in names]
        self._shapes = [
            [math.prod(map(counts.__getitem__, p)) for p in side] for side in (spread, stacked)
        ]
        before, after = ([a for parts in side for a in parts] for side in (spread, stacked))
        self._parts = [[counts[a] for a in side] for side in (before, after)]
        self._order = tuple(map(before.index, after))

    def to_channels(self, x: jax.Array) -> jax.Array:
        return reorder(x.reshape(self._parts[0]), self._order).reshape(self._shapes[1])

    def to_cells(self, x: jax.Array) -> jax.Array:
        return reorder(x.reshape(self._parts[1]), inverse(self._order)).reshape(self._shapes[0])


class _Patches:
    """From an array that has its margins to its patches, and the transpose of that."""

    def __init__(self, call: PoolCall, channels: int) -> None:
        frame, g = call.frame, call.geometry
        each: Any = zip(spatial_axes(frame), g.sizes, g.windows, strict=True)
        self._axes = {axis: Unfolding(n, window) for axis, n, window in each}
        self._regrouping = _Regrouping(frame, g.taps, g.out_sizes, channels, is_minor=False)
        self._joint, self._geometry, self._channels = None, g, channels
        if frame.layout.names[-1 - len(g.sizes) :] == frame.order[-1 - len(g.sizes) :]:
            self._joint = Joint.of(self._axes, (*frame.batch_shape, *g.sizes, channels))

    def of(self, x: jax.Array) -> jax.Array:
        if not self._joint:
            for axis, unfolding in reversed(self._axes.items()):
                x = resample(x, unfolding, axis)
            return self._regrouping.to_channels(x)
        g, first = self._geometry, min(self._axes)
        rows = resample(lax.collapse(x, first, -1), self._joint, first)
        rows = rows.reshape(*x.shape[:first], *g.out_sizes, math.prod(g.taps), self._channels)
        return lax.collapse(_last_two_swapped(rows), -2)

    def added_up(self, patches: jax.Array) -> jax.Array:
        if not self._joint:
            x = self._regrouping.to_cells(patches)
            for axis, unfolding in self._axes.items():
                x = resample(x, unfolding, axis, transposed=True)
            return x
        g, first = self._geometry, min(self._axes)
        rows = _last_two_swapped(
            patches.reshape(*patches.shape[:-1], self._channels, math.prod(g.taps))
        )
        x = resample(lax.collapse(rows, first, -1), self._joint, first, transposed=True)
        return x.reshape(*x.shape[:first], *g.sizes, self._channels)


def _last_two_swapped(x: jax.Array) -> jax.Array:
    return reorder(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2), is_alone=True)


def _plan_unfold(op: str, x: ShapeDtypeStruct, **options: Any) -> Plan:
    call = parse_pool(op, x.shape, ceil_mode=False, **options)
    frame, g = call.frame, call.geometry
    patches = _Patches(call, frame.channels)

    def run(x: jax.Array) -> jax.Array:
        return patches.of(extended(x, call.margins, spatial_axes(frame)))

    return in_own_order(frame, g.out_sizes, frame.channels * math.prod(g.taps), run)


def _divided(frame: Frame, taps: Shape, name: str) -> int:
    count = math.prod(taps)
    if frame.channels % count != 0:
        raise ShapeError(
            f"`x` has {frame.channels} channels in {frame.layout}, which is no multiple of "
            f"the {count} cells of `{name}`."
        )
    return frame.channels // count


@in_terms_of(None, keep_layouts=True, x="patches")
def _plan_fold(
    op: str, x: ShapeDtypeStruct, *, output_size: Any, layout: Any, **options: Any
) -> Plan:
    given = "window" if isinstance(options["window"], tuple) else "output_size"
    frame = parse_frame(x.shape, layout, options.get(given, output_size), given)
    axes = frame.layout.spatial
    sizes = per_axis(output_size, "output_size", axes)
    channels = _divided(frame, per_axis(options["window"], "window", axes), "window")
    shape = frame.out_shape(sizes, channels)
    with in_terms_of(None, x="output_size"):
        call = parse_pool(op, shape, ceil_mode=False, layout=frame.layout.text, **options)
    for axis, n, m in zip(axes, frame.spatial_shape, call.geometry.out_sizes, strict=True):
        if n != m:
            raise ShapeError(
                f"`x` has {n} windows along axis {axis}, but `output_size` {sizes} holds {m} "
                "with these `window`, `strides`, `padding` and `dilation`."
            )
    patches, wide = _Patches(call, channels), dtypes.sum_dtype(x.dtype)

    def run(x: jax.Array) -> jax.Array:
        y = folded(patches.added_up(x.astype(wide)), call.margins, spatial_axes(frame))
        return y.astype(x.dtype) if dtypes.is_inexact(x.dtype) else y

    return in_own_order(frame, sizes, channels, run)


def _plan_shuffle(op: str, x: ShapeDtypeStruct, *, factor: Any, layout: Any) -> Plan:
    frame = parse_frame(x.shape, layout, factor, "factor")
    taps = per_axis(factor, "factor", frame.layout.spatial)
    channels = _divided(frame, taps, "factor")
    regrouping = _Regrouping(frame, taps, frame.spatial_shape, channels, is_minor=True)
    sizes = tuple(n * k for n, k in zip(frame.spatial_shape, taps, strict=True))
    return in_own_order(frame, sizes, channels, regrouping.to_cells)


def _plan_unshuffle(op: str, x: ShapeDtypeStruct, *, factor: Any, layout: Any) -> Plan:
    frame = parse_frame(x.shape, layout, factor, "factor")
    taps = per_axis(factor, "factor", frame.layout.spatial)
    for axis, n, k in zip(frame.layout.spatial, frame.spatial_shape, taps, strict=True):
        if n % k != 0:
            raise ShapeError(
                f"`x` has {n} cells along axis {axis} of {frame.layout}, which `factor` {k} "
                f"does not divide. Pad or crop it to a multiple of {k}."
            )
    sizes = tuple(n // k for n, k in zip(frame.spatial_shape, taps, strict=True))
    regrouping = _Regrouping(frame, taps, sizes, frame.channels, is_minor=True)
    return in_own_order(frame, sizes, frame.channels * math.prod(taps), regrouping.to_channels)
