"""Parses the arguments of a convolution, once."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct

from jops.shapes import dtypes
from jops.shapes.arguments import integer
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import ConvGeometry
from jops.shapes.kernel import (
    Kind,
    parse_kernel_layout,
    result_channels,
    spatial_letters,
)
from jops.shapes.layout import (
    Frame,
    Layout,
    Shape,
    data_layout,
    default_spatial,
    usual_layouts,
)
from jops.shapes.margins import Margin, repeats, split_off
from jops.shapes.padding import (
    is_named,
    padded_windows,
    transposed_windows,
    unpadded_windows,
)
from jops.shapes.window import Window

_FLAX_HINT = (
    ' Flax stores a transposed kernel as "{}IO" and flipped along its spatial axes, '
    "so flip one that comes from there."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvOptions:
    """The static arguments of a convolution, as the caller gave them."""

    op: str
    kind: Kind = Kind.PLAIN
    strides: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    padding_mode: Any = "zeros"
    output_padding: Any = 0
    output_size: Any = None
    layout: Any = None
    kernel_layout: Any = None
    out_layout: Any = None
    out_dtype: Any = None
    precision: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvCall:
    """A checked convolution. Its geometry describes an array that has its `margins`."""

    kind: Kind
    frame: Frame
    geometry: ConvGeometry
    margins: tuple[Margin, ...]
    out_sizes: Shape
    out_channels: int
    out_dtype: np.dtype

    @property
    def out_shape(self) -> Shape:
        return self.frame.out_shape(self.out_sizes, self.out_channels)


def parse_conv(
    options: ConvOptions,
    x: ShapeDtypeStruct,
    w: ShapeDtypeStruct,
    bias: ShapeDtypeStruct | None = None,
    residual: ShapeDtypeStruct | None = None,
) -> ConvCall:
    """Checks a call. Its errors list the layouts with which it would fit."""
    addends = [each.dtype for each in (bias, residual) if each is not None]
    try:
        call = _parse(options, x, w, addends)
    except ShapeError as error:
        raise error.advising(_fitting_layouts(options, x, w)) from None
    if bias is not None and bias.shape != (call.out_channels,):
        raise ShapeError(
            f"`bias` has shape {bias.shape}, but the result has {call.out_channels} "
            f"channels on axis C. Give it the shape ({call.out_channels},)."
        )
    out_shape = call.out_shape
    if residual is not None and residual.shape != out_shape:
        raise ShapeError(
            f"`residual` has shape {residual.shape}, but it is added to the result, "
            f'which has shape {out_shape} in "{call.frame.out_layout.text}".'
        )
    return call


def _parse(
    options: ConvOptions,
    x: ShapeDtypeStruct,
    w: ShapeDtypeStruct,
    addends: list[np.dtype],
) -> ConvCall:
    kind, transposed = options.kind, options.kind is Kind.TRANSPOSED
    frame, kernel_layout = parse_layouts(options, x.shape, w.shape)
    axes, channels = frame.layout.spatial, frame.channels
    kernel = kernel_layout.sizes(w.shape)
    groups = integer(options.groups, "groups", minimum=1)
    try:
        out_channels = result_channels(kind, kernel, channels, groups)
    except ShapeError as error:
        raise error.advising(
            f" That is for `x` {x.shape} in {frame.layout} and `w` {w.shape} "
            f"in {kernel_layout}."
        ) from None
    if kind is Kind.DEPTHWISE:
        groups = channels

    taps = [kernel[axis] for axis in axes]
    windows = unpadded_windows(taps, options.strides, options.dilation, axes)
    if transposed:
        windows, sizes = transposed_windows(
            windows,
            frame.spatial_shape,
            axes,
            padding=options.padding,
            output_padding=options.output_padding,
            output_size=options.output_size,
            causal=is_named(options.padding, "CAUSAL"),
        )
        terms = math.prod(map(Window.reach, windows, sizes))
    else:
        sizes = frame.spatial_shape
        windows = padded_windows(windows, options.padding, sizes, axes)
        terms = math.prod(taps)

    margins, windows, padded_sizes = split_off(windows, sizes, options.padding_mode, axes)
    if transposed and repeats(margins) and is_named(options.padding, "CAUSAL"):
        raise ShapeError(
            "This `padding_mode` would add later cells to earlier ones, so it does not go "
            'with "CAUSAL" `padding`. Leave it out.'
        )
    if transposed:
        windows = tuple(map(Window.fitted, windows, padded_sizes, frame.spatial_shape))

    types = dtypes.conv_dtypes(
        x.dtype, w.dtype, addends, options.out_dtype, terms * (channels // groups)
    )
    geometry = ConvGeometry(
        op=options.op,
        layout=frame.layout,
        kernel_layout=kernel_layout,
        batch=frame.batch,
        sizes=padded_sizes,
        windows=windows,
        in_channels=out_channels if transposed else channels,
        out_channels=channels if transposed else out_channels,
        groups=groups,
        dtype=types.operands,
        precision=dtypes.parse_precision(options.precision),
    )
    geometry.check()
    return ConvCall(
        kind=kind,
        frame=frame,
        geometry=geometry,
        margins=margins,
        out_sizes=sizes if transposed else geometry.out_sizes,
        out_channels=out_channels,
        out_dtype=types.result,
    )


def parse_layouts(options: ConvOptions, x: Shape, w: Shape) -> tuple[Frame, Layout]:
    implied = None
    if options.layout is None:
        implied = spatial_letters(options.kernel_layout, w)
        if len(implied) >= len(x):
            raise ShapeError(
                f"`w` of shape {w} has {len(implied)} spatial axes, but `x` of shape {x} "
                "has too few axes for those and its channels."
            )
    layout = out_layout = data_layout(options.layout, x, implied)
    if options.out_layout is not None:
        out_layout = Layout.parse(options.out_layout, "out_layout").matching(layout)
    kernel_layout = parse_kernel_layout(options.kernel_layout, layout, options.kind)
    if 0 in w:
        raise ShapeError(f"`w` of shape {w} is empty.")
    return Frame(layout, out_layout, x), kernel_layout.fitted(w, "w")


def _fitting_layouts(options: ConvOptions, x: ShapeDtypeStruct, w: ShapeDtypeStruct) -> str:
    try:
        spatial = default_spatial(w.ndim - 2)
    except ShapeError:
        return ""
    fits = []
    for layout, kernel_layout in itertools.product(
        usual_layouts(x.ndim, spatial), options.kind.layouts(spatial)
    ):
        candidate = dataclasses.replace(
            options, layout=layout, kernel_layout=kernel_layout, out_layout=None
        )
        try:
            _parse(candidate, x, w, [])
        except (ShapeError, TypeError):
            continue
        fits.append(f'layout="{layout}", kernel_layout="{kernel_layout}" would fit')
    if not fits:
        return ""
    from_flax = options.kind is Kind.TRANSPOSED and any(f'"{spatial}IO"' in fit for fit in fits)
    hint = _FLAX_HINT.format(spatial) if from_flax else ""
    return f" With these shapes, {'; '.join(fits)}.{hint}"
