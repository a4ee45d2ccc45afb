"""The convolutions, pools and resampling of `torch.nn.functional`, with its signatures.

Inputs are channels first, with one batch axis or none. Indices are int32.

Examples:
    >>> from jops.compat import torch as F
    >>> F.conv2d(jnp.ones((3, 8, 8)), jnp.ones((16, 3, 3, 3)), None, 2, 1).shape
    (16, 4, 4)
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jops.compat.attributes import axes, channels_first, frontend
from jops.compat.means import truncated_mean
from jops.compat.padding import padded
from jops.lowerings.arithmetic import power
from jops.ops import adaptive, conv, patches, pool, unpool
from jops.ops.adaptive import OutputSize
from jops.ops.dispatch import as_array
from jops.ops.resize import resize
from jops.shapes.arguments import PerAxis, choice, frozen, per_axis, real
from jops.shapes.errors import ShapeError


def _layout(rank: int, input: ArrayLike) -> str:
    shape = as_array(input, "input").shape
    if len(shape) not in (rank + 1, rank + 2):
        raise ShapeError(
            f"`input` must have {rank + 2} axes, or {rank + 1} without a batch, but its "
            f"shape is {shape}."
        )
    return channels_first(rank)[-len(shape) :]


def _conv(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> jax.Array:
    if isinstance(padding, str):
        same = choice(padding, "padding", ("valid", "same")) == "same"
        if same and max(per_axis(axes(stride, "stride"), "stride", "DHW"[-rank:])) > 1:
            raise ShapeError('`padding` "same" needs a `stride` of 1, as in PyTorch.')
    return conv.conv(
        input,
        weight,
        bias,
        strides=axes(stride, "stride"),
        padding=axes(padding, "padding"),
        dilation=axes(dilation, "dilation"),
        groups=groups,
        layout=_layout(rank, input),
    )


def _conv_transpose(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> jax.Array:
    return conv.conv_transpose(
        input,
        weight,
        bias,
        strides=axes(stride, "stride"),
        padding=axes(padding, "padding"),
        output_padding=axes(output_padding, "output_padding"),
        dilation=axes(dilation, "dilation"),
        groups=groups,
        layout=_layout(rank, input),
    )


def _window(
    rank: int, input: ArrayLike, kernel_size: Any, stride: Any, padding: Any
) -> dict[str, Any]:
    return {
        "window": axes(kernel_size, "kernel_size"),
        "strides": axes(stride, "stride"),
        "padding": axes(padding, "padding"),
        "layout": _layout(rank, input),
    }


def _max_pool(
    rank: int,
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    options = _window(rank, input, kernel_size, stride, padding)
    options |= {"dilation": axes(dilation, "dilation"), "return_indices": return_indices}
    return pool.max_pool(input, ceil_mode=ceil_mode, **options)


def _avg_pool(
    rank: int,
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    options = _window(rank, input, kernel_size, stride, padding)
    return truncated_mean(
        "avg_pool",
        as_array(input, "input"),
        options | {"dilation": 1, "ceil_mode": ceil_mode},
        count_include_pad=count_include_pad,
        divisor=divisor_override,
    )


def _lp_pool(
    rank: int,
    input: ArrayLike,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
) -> jax.Array:
    """PyTorch takes no absolute value, and scales a partial window up to a full one."""
    x, p = as_array(input, "input"), real(frozen(norm_type, "norm_type"), "norm_type")
    options = _window(rank, x, kernel_size, stride, 0)
    options["ceil_mode"] = ceil_mode
    if p == 0:
        raise ShapeError("`norm_type` must not be 0.")
    if math.isinf(p):
        extreme: Any = pool.max_pool if p > 0 else pool.min_pool
        return extreme(jnp.abs(x), **options)
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    cells = math.prod(per_axis(options["window"], "kernel_size", "DHW"[-rank:]))
    sums = pool.avg_pool(wide ** (int(p) if p.is_integer() else p), **options) * cells
    return power(sums, 1 / p).astype(jnp.result_type(x, 0.0))


def _adaptive_avg_pool(rank: int, input: ArrayLike, output_size: OutputSize) -> jax.Array:
    return adaptive.adaptive_avg_pool(input, output_size, layout=_layout(rank, input))


def _adaptive_max_pool(
    rank: int, input: ArrayLike, output_size: OutputSize, return_indices: bool = False
) -> Any:
    options: dict[str, Any] = {"layout": _layout(rank, input), "return_indices": return_indices}
    return adaptive.adaptive_max_pool(input, output_size, **options)


def _max_unpool(
    rank: int,
    input: ArrayLike,
    indices: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: PerAxis | None = None,
) -> jax.Array:
    size = frozen(output_size, "output_size")
    if isinstance(size, tuple) and len(size) in (rank + 1, rank + 2):
        size = size[-rank:]
    options = _window(rank, input, kernel_size, stride, padding)
    return unpool.unpool_or_refuse(input, indices, output_size=size, **options)


_PAD_MODES = {
    "constant": "zeros",
    **{name: name for name in ("reflect", "replicate", "circular")},
}
_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}


def _pad(input: ArrayLike, pad: Any, mode: str = "constant", value: Any = None) -> jax.Array:
    """`pad` has a low and a high count for each axis, from the last one backwards."""
    x, counts = as_array(input, "input"), frozen(pad, "pad")
    mode = choice(mode, "mode", _PAD_MODES)
    if not isinstance(counts, tuple) or len(counts) % 2 or len(counts) > 2 * x.ndim:
        raise ShapeError(f"`pad` is {counts}. Give two counts for each of up to {x.ndim} axes.")
    if mode != "constant" and value:
        raise ShapeError(f'`value` does not go with the `mode` "{mode}".')
    pairs = {x.ndim - 1 - i // 2: counts[i : i + 2] for i in range(0, len(counts), 2)}
    return padded(x, pairs, _PAD_MODES[mode], value)


def _sliding(dilation: Any, padding: Any, stride: Any) -> dict[str, Any]:
    given = {"dilation": dilation, "padding": padding, "strides": stride}
    return {name: axes(value, name) for name, value in given.items()}


def _unfold(
    input: ArrayLike,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> jax.Array:
    options: Any = _sliding(dilation, padding, stride) | {"layout": _layout(2, input)}
    y = patches.unfold(input, axes(kernel_size, "kernel_size"), **options)
    return jax.lax.collapse(y, y.ndim - 2)


def _fold(
    input: ArrayLike,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> jax.Array:
    x, sizes = (
        as_array(input, "input"),
        per_axis(axes(output_size, "output_size"), "output_size", "HW"),
    )
    window, options = axes(kernel_size, "kernel_size"), _sliding(dilation, padding, stride)
    if x.ndim == 2:
        return patches.fold_flat(x[None], sizes, window, **options)[0]
    return patches.fold_flat(x, sizes, window, **options)


def _interpolate(
    input: ArrayLike,
    size: PerAxis | None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> jax.Array:
    x, mode = (
        as_array(input, "input"),
        choice(mode, "mode", ("nearest", "nearest-exact", "area", *_RANKS)),
    )
    if x.ndim - 2 != _RANKS.get(mode, max(x.ndim - 2, 1)):
        raise ShapeError(f'`mode` "{mode}" does not take an `input` of shape {x.shape}.')
    options: Any = {
        "method": mode,
        "antialias": antialias,
        "layout": channels_first(x.ndim - 2),
    }
    run: Any = functools.partial(resize, align_corners=align_corners or False, **options)
    scaled = functools.partial(run, output_size=size, scale=scale_factor)
    y = run(x, jax.eval_shape(scaled, x).shape[2:]) if recompute_scale_factor else scaled(x)
    if y.dtype == x.dtype:
        return y
    limits = jnp.iinfo(x.dtype)
    return jnp.clip(jnp.floor(y + 0.5), float(limits.min), float(limits.max)).astype(x.dtype)


def _pixel_shuffle(input: ArrayLike, upscale_factor: int) -> jax.Array:
    return patches.pixel_shuffle(input, upscale_factor, layout="...CHW")


def _pixel_unshuffle(input: ArrayLike, downscale_factor: int) -> jax.Array:
    return patches.pixel_unshuffle(input, downscale_factor, layout="...CHW")


_public = functools.partial(
    frontend,
    x="input",
    y="input",
    w="weight",
    window="kernel_size",
    strides="stride",
    divisor="divisor_override",
)

conv1d = _public("conv1d", _conv, 1)
conv2d = _public("conv2d", _conv, 2)
conv3d = _public("conv3d", _conv, 3)
conv_transpose1d = _public("conv_transpose1d", _conv_transpose, 1)
conv_transpose2d = _public("conv_transpose2d", _conv_transpose, 2)
conv_transpose3d = _public("conv_transpose3d", _conv_transpose, 3)
max_pool1d = _public("max_pool1d", _max_pool, 1)
max_pool2d = _public("max_pool2d", _max_pool, 2)
max_pool3d = _public("max_pool3d", _max_pool, 3)
avg_pool1d = _public("avg_pool1d", _avg_pool, 1)
avg_pool2d = _public("avg_pool2d", _avg_pool, 2)
avg_pool3d = _public("avg_pool3d", _avg_pool, 3)
lp_pool1d = _public("lp_pool1d", _lp_pool, 1)
lp_pool2d = _public("lp_pool2d", _lp_pool, 2)
lp_pool3d = _public("lp_pool3d", _lp_pool, 3)
adaptive_avg_pool1d = _public("adaptive_avg_pool1d", _adaptive_avg_pool, 1)
adaptive_avg_pool2d = _public("adaptive_avg_pool2d", _adaptive_avg_pool, 2)
adaptive_avg_pool3d = _public("adaptive_avg_pool3d", _adaptive_avg_pool, 3)
adaptive_max_pool1d = _public("adaptive_max_pool1d", _adaptive_max_pool, 1)
adaptive_max_pool2d = _public("adaptive_max_pool2d", _adaptive_max_pool, 2)
adaptive_max_pool3d = _public("adaptive_max_pool3d", _adaptive_max_pool, 3)
max_unpool1d = _public("max_unpool1d", _max_unpool, 1)
max_unpool2d = _public("max_unpool2d", _max_unpool, 2)
max_unpool3d = _public("max_unpool3d", _max_unpool, 3)
pad = _public("pad", _pad, padding="pad", padding_mode="mode")
unfold = _public("unfold", _unfold)
fold = _public("fold", _fold)
interpolate = _public(
    "interpolate", _interpolate, output_size="size", scale="scale_factor", method="mode"
)
pixel_shuffle = _public("pixel_shuffle", _pixel_shuffle, factor="upscale_factor")
pixel_unshuffle = _public("pixel_unshuffle", _pixel_unshuffle, factor="downscale_factor")
