"""Runs a layer on one chunk, if its first spatial axis is causal."""

from collections.abc import Callable
from typing import Any

import jax

from jops.ops.stream import stream_conv, stream_conv_transpose
from jops.shapes.arguments import frozen, per_axis
from jops.shapes.errors import ShapeError
from jops.shapes.layout import default_spatial
from jops.shapes.margins import parse_modes
from jops.shapes.padding import explicit_padding, is_named
from jops.shapes.window import Window


def convolve(x: Any, kernel: Any, bias: Any, first: Window, options: dict[str, Any]) -> Any:
    """`options` are those of `conv`, and the `state`."""
    return _streamed(stream_conv, x, kernel, bias, first, (first.span - 1, 0), options)


def convolve_transposed(
    x: Any, kernel: Any, bias: Any, first: Window, options: dict[str, Any]
) -> Any:
    causal = (0, first.span - first.stride)
    return _streamed(stream_conv_transpose, x, kernel, bias, first, causal, options)


def _streamed(
    function: Callable[..., Any],
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    first: Window,
    causal: tuple[int, int],
    options: dict[str, Any],
) -> Any:
    options, axes = dict(options), default_spatial(kernel.ndim - 2)
    padding, out_dtype = options["padding"], options.pop("out_dtype")
    mode, *options["padding_mode"] = parse_modes(
        frozen(options["padding_mode"], "padding_mode"), axes
    )
    if isinstance(padding, str):
        is_causal = is_named(padding, "CAUSAL") or (first.span == 1 and causal == (0, 0))
        options["padding"] = padding if len(axes) > 1 else 0
    else:
        pair, *options["padding"] = explicit_padding(padding, axes)
        is_causal = pair == causal
    if "output_padding" in options:
        extras = frozen(options["output_padding"], "output_padding")
        extra, *options["output_padding"] = per_axis(extras, "output_padding", axes, minimum=0)
        is_causal = is_causal and not extra
    if not is_causal or mode != "zeros":
        raise ShapeError(
            "A layer can stream only if its first spatial axis is causal and padded with "
            "zeros. "
            'Give it the `padding` "CAUSAL".'
        )
    if options["state"] is not None:
        options["state"] = options["state"].astype(x.dtype)
    y, state = function(x, kernel, bias, **options)
    return y.astype(out_dtype or y.dtype), state
