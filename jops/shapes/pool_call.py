"""Parses the arguments of a pool, once."""

import dataclasses
from typing import Any

from jops.shapes.arguments import flag, integer, per_axis
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import PoolGeometry
from jops.shapes.layout import (
    Frame,
    Shape,
    data_layout,
    default_spatial,
    usual_layouts,
)
from jops.shapes.margins import Margin, split_off
from jops.shapes.padding import padded_windows, transposed_windows, unpadded_windows
from jops.shapes.window import Ceil, Window, adaptive_axis


@dataclasses.dataclass(frozen=True)
class PoolCall:
    """A checked pool. Its geometry describes an array that has its `margins`."""

    frame: Frame
    geometry: PoolGeometry
    margins: tuple[Margin, ...] = ()


def parse_frame(
    shape: Shape, layout: Any, per_axis_argument: Any, name: str = "window"
) -> Frame:
    spatial = None
    if layout is None and isinstance(per_axis_argument, tuple):
        if len(per_axis_argument) >= len(shape) > 1:
            raise ShapeError(
                f"`{name}` has {len(per_axis_argument)} entries, but `x` of shape {shape} has "
                f"at most {len(shape) - 1} spatial axes. Give no entry for the batch or the "
                "channels."
            )
        spatial = default_spatial(len(per_axis_argument))
    parsed = data_layout(layout, shape, spatial)
    return Frame(parsed, parsed, shape)


def _unpadded(frame: Frame, window: Any, strides: Any, dilation: Any) -> tuple[Window, ...]:
    axes = frame.layout.spatial
    sizes = per_axis(window, "window", axes)
    return unpadded_windows(sizes, sizes if strides is None else strides, dilation, axes)


def _checked(op: str, frame: Frame, sizes: Shape, windows: Any) -> PoolCall:
    geometry = PoolGeometry(op=op, layout=frame.layout, sizes=sizes, windows=tuple(windows))
    geometry.check()
    frame.out_shape(geometry.out_sizes, frame.channels)
    return PoolCall(frame, geometry)


def parse_pool(
    op: str,
    shape: Shape,
    *,
    window: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    layout: Any,
    padding_mode: Any = "zeros",
) -> PoolCall:
    """Checks a call. If another layout would fit, its error says so."""

    def parse(frame: Frame) -> PoolCall:
        sizes = frame.spatial_shape
        windows = _unpadded(frame, window, strides, dilation)
        windows = padded_windows(windows, padding, sizes, frame.layout.spatial)
        if isinstance(ceil_mode, Ceil) or flag(ceil_mode, "ceil_mode"):
            rule = ceil_mode if isinstance(ceil_mode, Ceil) else Ceil.COVER_DATA
            windows = tuple(
                each.rounded_up(n, rule) for each, n in zip(windows, sizes, strict=True)
            )
        margins, windows, sizes = split_off(windows, sizes, padding_mode, frame.layout.spatial)
        return dataclasses.replace(_checked(op, frame, sizes, windows), margins=margins)

    frame = parse_frame(shape, layout, window)
    try:
        return parse(frame)
    except ShapeError as error:
        for other in usual_layouts(len(shape), frame.layout.spatial):
            try:
                parse(parse_frame(shape, other, window))
            except (ShapeError, TypeError):
                continue
            raise error.advising(
                f" That is for {frame.layout}; with `x` of shape {shape}, "
                f'layout="{other}" would fit.'
            ) from None
        raise


def parse_adaptive(op: str, shape: Shape, output_size: Any, layout: Any) -> PoolCall:
    """An entry of `output_size` that is None keeps that axis's size."""
    frame = parse_frame(shape, layout, output_size, "output_size")
    sizes, counts = frame.spatial_shape, output_size
    if isinstance(counts, tuple) and len(counts) == len(sizes):
        counts = tuple(
            n if count is None else integer(count, "output_size", minimum=1)
            for n, count in zip(sizes, counts, strict=True)
        )
    counts = per_axis(counts, "output_size", frame.layout.spatial)
    return _checked(op, frame, sizes, map(adaptive_axis, sizes, counts))


def parse_unpool(
    shape: Shape, *, window: Any, strides: Any, padding: Any, output_size: Any, layout: Any
) -> PoolCall:
    """The geometry is that of the pool which gave an array of `shape`."""
    if isinstance(window, tuple):
        frame = parse_frame(shape, layout, window)
    else:
        frame = parse_frame(shape, layout, output_size, "output_size")
    axes, pooled = frame.layout.spatial, frame.spatial_shape
    windows = _unpadded(frame, window, strides, 1)
    if output_size is None:
        windows, sizes = transposed_windows(
            windows, pooled, axes, padding=padding, output_padding=0, output_size=None
        )
    else:
        # Any size is legal: the pool may have used ceil mode or dilation.
        sizes = per_axis(output_size, "output_size", axes)
        windows = padded_windows(windows, padding, sizes, axes)
    frame.out_shape(sizes, frame.channels)
    return _checked("max_unpool", frame, sizes, map(Window.fitted, windows, sizes, pooled))
