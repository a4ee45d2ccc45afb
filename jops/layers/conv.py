"""Flax's convolution layers, in terms of jops's functions.

A `layer` is an NNX or a Linen module, whose attributes have the same names.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jops.layers import streaming
from jops.lowerings.conv.weights import adjoint_kernel
from jops.lowerings.edges import resized, spread_out
from jops.ops.conv import conv, conv_transpose, fused_conv
from jops.ops.dispatch import as_array
from jops.ops.layout import convert_layout
from jops.shapes.arguments import choice, frozen, integer, per_axis
from jops.shapes.dtypes import sum_dtype
from jops.shapes.errors import ShapeError, in_terms_of
from jops.shapes.geometry import check_groups
from jops.shapes.layout import (
    Frame,
    Layout,
    Shape,
    data_layout,
    default_spatial,
    parse_data_layout,
    usual_layouts,
)
from jops.shapes.margins import parse_modes
from jops.shapes.padding import (
    dilated_padding,
    explicit_padding,
    unpadded_windows,
    upsampling_padding,
)
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Window

Chunk = tuple[jax.Array, jax.Array]
"""A piece of a stream's result, and the next state."""

_LAYER_NAMES: dict[str, Any] = {
    "x": "inputs",
    "w": "kernel_size",
    "dilation": "kernel_dilation",
    "groups": "feature_group_count",
    "out_dtype": "preferred_element_type",
}
_REPEATING = {"CIRCULAR": "circular", "REFLECT": "reflect"}


def in_layer_terms[R](function: Callable[..., R]) -> Callable[..., R]:
    """Errors of a function of a layer name the layer's own arguments."""

    @functools.wraps(function)
    def reworded(layer: Any, *args: Any, **kwargs: Any) -> R:
        with in_terms_of(type(layer).__name__, **_LAYER_NAMES):
            return function(layer, *args, **kwargs)

    return reworded


def window_shape(kernel_size: Any, layout: str | None) -> Shape:
    """As in Flax, one integer means one spatial axis, unless a layout has more."""
    size = frozen(kernel_size, "kernel_size")
    if layout is None:
        axes = default_spatial(len(size) if isinstance(size, tuple) else 1)
        return per_axis(size, "kernel_size", axes)
    return per_axis(size, "kernel_size", parse_data_layout(layout).spatial)


def count(value: Any, name: str) -> int:
    return integer(frozen(value, name), name, minimum=1)


def channel_shape(inputs: Any, outputs: Any, groups: Any, swapped: bool = False) -> Shape:
    """The last two axes of a kernel."""
    sizes = count(inputs, "in_features"), count(outputs, "features")
    groups = count(groups, "feature_group_count")
    check_groups(sizes[0], groups, "The input")
    check_groups(sizes[1], groups, "The output")
    first, last = sizes[::-1] if swapped else sizes
    return first // groups, last


def is_swapped(transpose_kernel: bool, convention: str) -> bool:
    """Whether a transposed layer stores the kernel of the convolution it transposes."""
    return choice(convention, "convention", ("flax", "torch")) == "torch" or transpose_kernel


def input_layout(layer: Any, x: Any) -> Layout:
    spatial = default_spatial(len(window_shape(layer.kernel_size, layer.layout)))
    return data_layout(layer.layout, as_array(x, "inputs").shape, spatial)


@in_layer_terms
def input_features(layer: Any, x: Any) -> int:
    return input_layout(layer, x).sizes(jnp.shape(x))["C"]


def channels_last(
    layer: Any, x: jax.Array, function: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Runs a function of channels-last data on data in the layer's layout."""
    if layer.layout is None:
        return function(x)
    last = f"...{''.join(input_layout(layer, x).spatial)}C"
    return convert_layout(function(convert_layout(x, layer.layout, last)), last, layer.layout)


def check_input(layer: Any, x: Any, features: int) -> None:
    """Refuses an input whose channels are not the kernel's, and says where they may be."""
    layout, shape = input_layout(layer, x), jnp.shape(x)
    found = layout.sizes(shape)["C"]
    if found == features:
        return
    others = (
        Layout.parse(text, "layout") for text in usual_layouts(len(shape), layout.spatial)
    )
    fits = [
        each.text for each in others if each.fitted(shape, "x").sizes(shape)["C"] == features
    ]
    raise ShapeError(
        f"`inputs` of shape {shape} has {found} channels in {layout}, but the layer's kernel "
        f"takes {features}." + "".join(f' Give the layer layout="{text}".' for text in fits)
    )


def _operands(layer: Any, x: Any, kernel: Any, bias: Any) -> Any:
    if layer.mask is not None:
        if layer.mask.shape != kernel.shape:
            raise ShapeError(
                f"`mask` has shape {layer.mask.shape}, but the kernel has {kernel.shape}."
            )
        kernel = kernel * layer.mask
    operands = (as_array(x, "inputs"), kernel, bias)
    # Linen's function takes the arrays one by one, and NNX's takes a tuple.
    return layer.promote_dtype(
        *(operands if hasattr(layer, "scope") else [operands]), dtype=layer.dtype
    )


def _per_axis(value: Any, name: str) -> Any:
    return 1 if value is None else frozen(value, name)


def _common_options(
    layer: Any, layout: Layout, kernel: jax.Array
) -> tuple[dict[str, Any], tuple[Window, ...]]:
    strides = _per_axis(layer.strides, "strides")
    dilation = _per_axis(layer.kernel_dilation, "kernel_dilation")
    options = {
        "strides": strides,
        "dilation": dilation,
        "layout": layout.text,
        "precision": layer.precision,
        "implementation": layer.implementation,
        "out_dtype": getattr(layer, "preferred_element_type", None),
    }
    return options, unpadded_windows(kernel.shape[:-2], strides, dilation, layout.spatial)


def _padding(layer: Any, windows: tuple[Window, ...], axes: Sequence[str]) -> tuple[Any, Any]:
    """The padding and its modes. Flax has names that stand for both."""
    padding = frozen(layer.padding, "padding")
    modes = parse_modes(frozen(layer.padding_mode, "padding_mode"), axes)
    if not isinstance(padding, str) or padding.upper() not in _REPEATING:
        return padding, modes
    if set(modes) != {"zeros"}:
        raise ShapeError(
            f'`padding` "{padding}" sets the mode. Use "SAME" with `padding_mode`.'
        )
    pairs = tuple(((w.span - 1) // 2, w.span // 2) for w in windows)
    return pairs, (_REPEATING[padding.upper()],) * len(axes)


def refuse_padding_mode(layer: Any) -> None:
    if layer.padding_mode != "zeros":
        raise TypeError("`padding_mode` does not go with a `conv_general_dilated` of your own.")


def _gaps(layer: Any, layout: Layout) -> Shape:
    return per_axis(
        _per_axis(layer.input_dilation, "input_dilation"), "input_dilation", layout.spatial
    )


@in_layer_terms
def convolve(layer: Any, x: Any, kernel: Any, bias: Any, groups: int, **further: Any) -> Any:
    """Flax's `Conv`. `further` has arguments of `fused_conv`, or the `state` of a stream."""
    check_input(layer, x, kernel.shape[-2] * count(groups, "feature_group_count"))
    x, kernel, bias = _operands(layer, x, kernel, bias)
    layout = input_layout(layer, x)
    options, windows = _common_options(layer, layout, kernel)
    (padding, modes), gaps = _padding(layer, windows, layout.spatial), _gaps(layer, layout)
    options |= {"padding_mode": modes, "groups": groups, **further}
    if max(gaps) > 1:
        if set(modes) != {"zeros"}:
            raise ShapeError("`padding` that repeats cells does not go with `input_dilation`.")
        if isinstance(padding, str):
            sizes = Frame(layout, layout, x.shape).spatial_shape
            padding = tuple(dilated_padding(windows, padding, sizes, gaps))
        if "activation" not in further and all(w.stride == 1 for w in windows):
            margins, adjoint = (
                explicit_padding(padding, layout.spatial),
                adjoint_kernel(kernel, groups),
            )
            return _transposed(
                x, adjoint, bias, layout, windows, margins, options | {"strides": gaps}
            )
        if "state" in further:
            raise ShapeError("A layer with both `input_dilation` and `strides` cannot stream.")
        x = channels_last(layer, x, lambda x: spread_out(x, gaps, x.ndim - 1 - len(gaps)))
    options |= {"padding": padding, "kernel_layout": f"{''.join(layout.spatial)}IO"}
    if "state" in further:
        return streaming.convolve(x, kernel, bias, windows[0], options)
    function: Any = fused_conv if "activation" in further else conv
    return function(x, kernel, bias, **options)


def _transposed(
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    layout: Layout,
    windows: tuple[Window, ...],
    margins: list[tuple[int, int]],
    options: dict[str, Any],
) -> Any:
    """Flax pads the dilated input, and full padding is no cropping."""
    padded = (w.with_padding(*pair) for w, pair in zip(windows, margins, strict=True))
    crops = tuple((w.low, w.high) for w in map(Window.with_opposite_padding, padded))
    return _cropped(x, kernel, bias, layout, options | {"padding": crops})


def _cropped(
    x: jax.Array, kernel: jax.Array, bias: Any, layout: Layout, options: dict[str, Any]
) -> Any:
    options = options | {"kernel_layout": f"{''.join(layout.spatial)}OI"}
    if "state" not in options:
        return conv_transpose(x, kernel, bias, **options)
    first, *_ = unpadded_windows(
        kernel.shape[:-2], options["strides"], options["dilation"], layout.spatial
    )
    return streaming.convolve_transposed(x, kernel, bias, first, options)


@in_layer_terms
def convolve_transposed(layer: Any, x: Any, kernel: Any, bias: Any, **further: Any) -> Any:
    """Flax's `ConvTranspose`. `further` may have the `state` of a stream."""
    x, kernel, bias = _operands(layer, x, kernel, bias)
    layout, groups = (
        input_layout(layer, x),
        count(layer.feature_group_count, "feature_group_count"),
    )
    swapped = is_swapped(layer.transpose_kernel, layer.convention)
    check_input(layer, x, kernel.shape[-1] if swapped else kernel.shape[-2] * groups)
    options, windows = _common_options(layer, layout, kernel)
    padding = frozen(layer.padding, "padding")
    options |= {"groups": groups, "padding_mode": layer.padding_mode, **further}
    if layer.convention.lower() == "torch":
        sizing = {"padding": padding, "output_padding": layer.output_padding}
        return _cropped(x, kernel, bias, layout, options | sizing)
    if isinstance(padding, str):
        padding = choice(padding, "padding", ("SAME", "VALID", "CIRCULAR", "CAUSAL"))
        margins = [upsampling_padding(padding, window) for window in windows]
    else:
        margins = explicit_padding(padding, layout.spatial)
    extras = per_axis(
        frozen(layer.output_padding, "output_padding"), "output_padding", layout.spatial, 0
    )
    margins = [(low, high + extra) for (low, high), extra in zip(margins, extras, strict=True)]
    kernel = kernel if layer.transpose_kernel else adjoint_kernel(kernel, groups)
    if padding != "CIRCULAR" or "state" in further:
        return _transposed(x, kernel, bias, layout, windows, margins, options)
    if any(extras):
        raise ShapeError('`output_padding` does not go with "CIRCULAR" padding.')

    dtype = jnp.dtype(options["out_dtype"] or x.dtype)
    y = _transposed(
        x,
        kernel,
        None,
        layout,
        windows,
        margins,
        options | {"out_dtype": sum_dtype(dtype)},
    )
    sizes = layout.sizes(x.shape)
    periods = [sizes[name] * w.stride for name, w in zip(layout.spatial, windows, strict=True)]

    def wrap(y: jax.Array) -> jax.Array:
        for axis, period in enumerate(periods, start=y.ndim - 1 - len(periods)):
            y = _wrapped(y, axis, period, layer.transpose_kernel)
        return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)

    return channels_last(layer, y, wrap).astype(dtype)


def _wrapped(y: jax.Array, axis: int, period: int, transpose_kernel: bool) -> jax.Array:
    """Centres an axis on an odd number of periods, and adds them up."""
    slack = (period - y.shape[axis]) % (2 * period)
    low = slack // 2 if transpose_kernel else ceil_div(slack, 2)
    y = resized(y, [(low, slack - low)], first_axis=axis)
    periods = y.shape[axis] // period
    return y.reshape(*y.shape[:axis], periods, period, *y.shape[axis + 1 :]).sum(axis)
