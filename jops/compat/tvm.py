"""The convolutions and pools of TVM's `relay.nn`, with its attributes.

An empty `out_layout` or `out_dtype` follows the data, so int8 stays int8 and wraps.
Padding of twice the rank lists all low ends and then all high ends.

Examples:
    >>> from jops.compat import tvm
    >>> x, w = jnp.ones((2, 10, 6, 6, 6), "int8"), jnp.ones((10, 12, 3, 3, 3), "int8")
    >>> y = tvm.conv3d_transpose(x, w, out_dtype="int32")
    >>> y.shape, y.dtype.name
    ((2, 12, 8, 8, 8), 'int32')
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jops.compat.attributes import axes, channels_first, check_kernel, frontend, lows_then_highs
from jops.compat.means import truncated_mean
from jops.ops import conv, pool_plan
from jops.ops.dispatch import Plan, as_array
from jops.ops.layout import convert_layout
from jops.ops.pool import run_pool
from jops.shapes.arguments import PerAxis, flag
from jops.shapes.dtypes import is_inexact
from jops.shapes.layout import Layout, default_spatial
from jops.shapes.window import Ceil


def _ordered(value: Any, layout: str, rank: int) -> Any:
    """Relay lists per-axis attributes as depth, height, width, whatever the layout."""
    usual, spatial = default_spatial(rank), Layout.parse(layout, "layout").spatial
    if not isinstance(value, tuple) or len(value) != rank or set(usual) != set(spatial):
        return value
    return tuple(value[usual.index(name)] for name in spatial)


def _sliding(rank: int, layout: str, padding: Any, **others: Any) -> dict[str, Any]:
    options = {name: axes(value, name) for name, value in others.items()}
    options["padding"] = lows_then_highs(padding, "padding", rank)
    return {name: _ordered(value, layout, rank) for name, value in options.items()} | {
        "layout": layout
    }


def _convolve(
    rank: int,
    transposed: bool,
    data: ArrayLike,
    weight: ArrayLike,
    groups: int,
    channels: int | None,
    kernel_size: PerAxis | None,
    data_layout: str | None,
    kernel_layout: str | None,
    out_layout: str,
    out_dtype: Any,
    **sliding: Any,
) -> jax.Array:
    op, spatial = f"conv{rank}d{'_transpose' * transposed}", default_spatial(rank)
    data, weight = as_array(data, "data"), as_array(weight, "weight")
    kernel_layout = kernel_layout or f"{'IO' if transposed else 'OI'}{spatial}"
    sizes = (
        Layout.parse(kernel_layout, "kernel_layout")
        .fitted(weight.shape, "weight")
        .sizes(weight.shape)
    )
    outputs = sizes.get("O", 0) * (groups if transposed else 1)
    if (
        not transposed
        and sizes.get("O") == groups > 1
        and channels == groups * sizes.get("I", 0)
        and kernel_size is not None
    ):
        # A depthwise weight may have the channels on O and the multiplier on I.
        weight = convert_layout(weight, kernel_layout, f"OI{spatial}")
        weight, kernel_layout = weight.reshape(channels, 1, *weight.shape[2:]), f"OI{spatial}"
        outputs = weight.shape[0]
    taps = tuple(sizes.get(name) for name in spatial)
    check_kernel(op, {"channels": (channels, outputs), "kernel_size": (kernel_size, taps)})
    function: Any = conv.conv_transpose if transposed else conv.conv
    return function(
        data,
        weight,
        groups=groups,
        kernel_layout=kernel_layout,
        out_layout=out_layout or None,
        out_dtype=data.dtype if isinstance(out_dtype, str) and not out_dtype else out_dtype,
        **_sliding(rank, data_layout or channels_first(rank), **sliding),
    )


def _conv(
    rank: int,
    data: ArrayLike,
    weight: ArrayLike,
    strides: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels: int | None = None,
    kernel_size: PerAxis | None = None,
    data_layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str = "",
    out_dtype: str = "",
) -> jax.Array:
    return _convolve(transposed=False, **locals())


def _conv_transpose(
    rank: int,
    data: ArrayLike,
    weight: ArrayLike,
    strides: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels: int | None = None,
    kernel_size: PerAxis | None = None,
    data_layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str = "",
    output_padding: PerAxis = 0,
    out_dtype: str = "",
) -> jax.Array:
    return _convolve(transposed=True, **locals())


def _run(
    planner: Callable[..., Plan], op: str, x: jax.Array, options: dict[str, Any], **more: Any
) -> jax.Array:
    return run_pool(planner, op, {"x": x, "implementation": None, **options, **more})


def _pool(
    data: ArrayLike, out_layout: str, options: dict[str, Any], with_padding: bool | None
) -> jax.Array:
    """A maximum if `with_padding` is None, and a mean otherwise."""
    x, name = as_array(data, "data"), "adaptive_" * ("output_size" in options)
    if with_padding is None:
        y = _run(pool_plan.plan_max, f"{name}max_pool", x, options, return_indices=False)
        y = jnp.maximum(y, jnp.finfo(y.dtype).min) if is_inexact(y.dtype) else y
    else:
        y = truncated_mean(f"{name}avg_pool", x, options, count_include_pad=with_padding)
    return convert_layout(y, options["layout"], out_layout) if out_layout else y


def _window(
    rank: int, pool_size: Any, ceil_mode: Any, layout: str | None, **sliding: Any
) -> dict[str, Any]:
    options = _sliding(rank, layout or channels_first(rank), window=pool_size, **sliding)
    return options | {"ceil_mode": Ceil.COVER if flag(ceil_mode, "ceil_mode") else False}


def _max_pool(
    rank: int,
    data: ArrayLike,
    pool_size: PerAxis = 1,
    strides: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    layout: str | None = None,
    out_layout: str = "",
    ceil_mode: bool = False,
) -> jax.Array:
    options = _window(
        rank, pool_size, ceil_mode, layout, strides=strides, dilation=dilation, padding=padding
    )
    return _pool(data, out_layout, options, None)


def _avg_pool(
    rank: int,
    data: ArrayLike,
    pool_size: PerAxis = 1,
    strides: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    layout: str | None = None,
    out_layout: str = "",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> jax.Array:
    options = _window(
        rank, pool_size, ceil_mode, layout, strides=strides, dilation=dilation, padding=padding
    )
    return _pool(data, out_layout, options, flag(count_include_pad, "count_include_pad"))


def _adaptive_pool(
    rank: int,
    is_mean: bool,
    data: ArrayLike,
    output_size: PerAxis | None = None,
    layout: str | None = None,
    out_layout: str = "",
) -> jax.Array:
    layout = layout or channels_first(rank)
    size = _ordered(axes(output_size, "output_size", (None,) * rank), layout, rank)
    return _pool(data, out_layout, {"output_size": size, "layout": layout}, is_mean or None)


def _global_pool(
    rank: int, is_mean: bool, data: ArrayLike, layout: str | None = None, out_layout: str = ""
) -> jax.Array:
    return _adaptive_pool(rank, is_mean, data, 1, layout, out_layout)


_public_conv = partial(frontend, keep_layouts=True, x="data", w="weight", layout="data_layout")
_public_pool = partial(frontend, keep_layouts=True, x="data", window="pool_size")

conv1d = _public_conv("conv1d", _conv, 1)
conv2d = _public_conv("conv2d", _conv, 2)
conv3d = _public_conv("conv3d", _conv, 3)
conv1d_transpose = _public_conv("conv1d_transpose", _conv_transpose, 1)
conv2d_transpose = _public_conv("conv2d_transpose", _conv_transpose, 2)
conv3d_transpose = _public_conv("conv3d_transpose", _conv_transpose, 3)
max_pool1d = _public_pool("max_pool1d", _max_pool, 1)
max_pool2d = _public_pool("max_pool2d", _max_pool, 2)
max_pool3d = _public_pool("max_pool3d", _max_pool, 3)
avg_pool1d = _public_pool("avg_pool1d", _avg_pool, 1)
avg_pool2d = _public_pool("avg_pool2d", _avg_pool, 2)
avg_pool3d = _public_pool("avg_pool3d", _avg_pool, 3)
adaptive_max_pool1d = _public_pool("adaptive_max_pool1d", _adaptive_pool, 1, False)
adaptive_max_pool2d = _public_pool("adaptive_max_pool2d", _adaptive_pool, 2, False)
adaptive_max_pool3d = _public_pool("adaptive_max_pool3d", _adaptive_pool, 3, False)
adaptive_avg_pool1d = _public_pool("adaptive_avg_pool1d", _adaptive_pool, 1, True)
adaptive_avg_pool2d = _public_pool("adaptive_avg_pool2d", _adaptive_pool, 2, True)
adaptive_avg_pool3d = _public_pool("adaptive_avg_pool3d", _adaptive_pool, 3, True)
global_max_pool1d = _public_pool("global_max_pool1d", _global_pool, 1, False)
global_max_pool2d = _public_pool("global_max_pool2d", _global_pool, 2, False)
global_max_pool3d = _public_pool("global_max_pool3d", _global_pool, 3, False)
global_avg_pool1d = _public_pool("global_avg_pool1d", _global_pool, 1, True)
global_avg_pool2d = _public_pool("global_avg_pool2d", _global_pool, 2, True)
global_avg_pool3d = _public_pool("global_avg_pool3d", _global_pool, 3, True)
