"""ONNX's convolutions."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax

from jops.compat.attributes import axes, check_kernel, padding_for_size
from jops.compat.onnx.values import Fixed
from jops.compat.onnx.windows import sliding
from jops.ops import conv, deform
from jops.ops.quantized_conv import integer_conv, quantized_conv
from jops.shapes.arguments import per_axis
from jops.shapes.errors import ShapeError
from jops.shapes.layout import default_spatial


def with_attributes(
    function: Callable[..., jax.Array], weight: int = 1
) -> Callable[..., jax.Array]:
    """Gives `function` the attributes of Conv. Its kernel is input number `weight`."""

    def run(
        *inputs: Any,
        auto_pad: str = "NOTSET",
        dilations: Any = 1,
        group: int = 1,
        kernel_shape: Any = None,
        pads: Any = 0,
        strides: Any = 1,
    ) -> jax.Array:
        check_kernel("Conv", {"kernel_shape": (kernel_shape, inputs[weight].shape[2:])})
        options = sliding(inputs[0], strides, pads, auto_pad, dilations)
        return function(*inputs, groups=group, **options)

    own, given = (list(inspect.signature(f).parameters.values()) for f in (run, function))
    inputs = [p for p in given if p.kind is p.POSITIONAL_OR_KEYWORD]
    run.__signature__ = inspect.Signature([*inputs, *own[1:]])  # type: ignore[attr-defined]
    return run


def conv_integer(
    x: Any, w: Any, x_zero: Fixed = None, w_zero: Fixed = None, **options: Any
) -> jax.Array:
    return integer_conv(x, w, x_zero, w_zero, **options)


def qlinear_conv(
    x: Any,
    x_scale: Fixed,
    x_zero: Fixed,
    w: Any,
    w_scale: Fixed,
    w_zero: Fixed,
    y_scale: Fixed,
    y_zero: Fixed,
    bias: Any = None,
    **options: Any,
) -> jax.Array:
    return quantized_conv(
        x,
        w,
        bias,
        x_scale=x_scale,
        w_scale=w_scale,
        out_scale=y_scale,
        x_zero_point=x_zero,
        w_zero_point=w_zero,
        out_zero_point=y_zero,
        out_dtype=y_zero.dtype,
        **options,
    )


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = 1,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = 0,
    output_shape: Any = None,
    pads: Any = 0,
    strides: Any = 1,
) -> jax.Array:
    check_kernel("ConvTranspose", {"kernel_shape": (kernel_shape, w.shape[2:])})
    options = sliding(x, strides, pads, auto_pad, dilations)
    options["groups"] = group
    spatial, padding = default_spatial(x.ndim - 2), options["padding"]
    extras = per_axis(axes(output_padding, "output_padding", 0), "output_padding", spatial, 0)
    if not output_shape and padding in ("SAME", "SAME_LOWER"):
        steps = per_axis(options["strides"], "strides", spatial)
        output_shape = tuple(n * step for n, step in zip(x.shape[2:], steps, strict=True))
    if not output_shape:
        return conv.conv_transpose(x, w, bias, output_padding=extras, **options)
    if len(output_shape) == x.ndim:
        output_shape = output_shape[2:]
    target = per_axis(output_shape, "output_shape", spatial)
    options["padding"] = padding_for_size(
        x, w, options, target, extra_cell_low=padding != "SAME", extras=extras
    )
    return conv.conv_transpose(x, w, bias, **options)


def deform_conv(
    x: Any,
    w: Any,
    offset: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    dilations: Any = 1,
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    pads: Any = 0,
    strides: Any = 1,
) -> jax.Array:
    check_kernel("DeformConv", {"kernel_shape": (kernel_shape, w.shape[2:])})
    channels = offset_group * math.prod(w.shape[2:]) * (x.ndim - 2)
    if offset.shape[1:2] != (channels,):
        raise ShapeError(
            f"`offset` has shape {offset.shape}, but `offset_group` calls for {channels} "
            "channels."
        )
    options = sliding(x, strides, pads, "NOTSET", dilations)
    return deform.deform_conv(x, w, offset, bias, mask, groups=group, **options)
