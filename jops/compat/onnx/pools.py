"""ONNX's pools."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import max_dim

from jops.compat.attributes import axes, channels_first
from jops.compat.onnx.values import Known
from jops.compat.onnx.windows import sliding
from jops.ops import pool, unpool
from jops.shapes.arguments import per_axis
from jops.shapes.errors import ShapeError
from jops.shapes.layout import default_spatial
from jops.shapes.padding import unpadded_windows
from jops.shapes.sizes import ceil_div, check_indexable


def _pool_options(x: Any, given: dict[str, Any]) -> dict[str, Any]:
    options = sliding(x, given["strides"], given["pads"], given["auto_pad"], given["dilations"])
    options |= {"window": axes(given["kernel_shape"], "kernel_shape")}
    if options["padding"] not in ("SAME", "SAME_LOWER"):
        return options | {"ceil_mode": given["ceil_mode"]}
    return options | {"padding": _same_padding(x.shape[2:], options)}


def _same_padding(sizes: tuple[int, ...], options: dict[str, Any]) -> list[tuple[int, int]]:
    """A pool's total may be negative, and ONNX Runtime halves it towards zero."""
    spatial = default_spatial(len(sizes))
    taps = per_axis(options["window"], "kernel_shape", spatial)
    windows = unpadded_windows(taps, options["strides"], options["dilation"], spatial)
    pairs = []
    for window, n in zip(windows, sizes, strict=True):
        total = window.input_size(ceil_div(n, window.stride)) - n
        twice = total + (options["padding"] == "SAME_LOWER")
        low = max_dim(twice, 0) // 2 - max_dim(-twice, 0) // 2
        pairs.append((low, total - low))
    return pairs


def max_pool(
    x: Any,
    *,
    outputs: int,
    kernel_shape: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = 1,
    pads: Any = 0,
    storage_order: int = 0,
    strides: Any = 1,
) -> Any:
    options = _pool_options(x, locals())
    if outputs == 1:
        return pool.max_pool(x, **options)
    y, indices = pool.max_pool(x, return_indices=True, **options)
    sizes = x.shape[2:]
    if storage_order:
        cells = jnp.unravel_index(indices, sizes)
        indices = jnp.ravel_multi_index(cells[::-1], sizes[::-1], "clip")
    return y, indices + _plane_starts(x.shape)


def _plane_starts(shape: tuple[int, ...]) -> jax.Array:
    """ONNX's indices count through the whole tensor."""
    check_indexable(math.prod(shape), "The tensor that ONNX's indices count through")
    planes = jnp.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * (len(shape) - 2))
    return planes * math.prod(shape[2:])


def average_pool(
    x: Any,
    *,
    kernel_shape: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: Any = 0,
    dilations: Any = 1,
    pads: Any = 0,
    strides: Any = 1,
) -> jax.Array:
    return pool.avg_pool(x, count_include_pad=count_include_pad, **_pool_options(x, locals()))


def lp_pool(
    x: Any,
    *,
    kernel_shape: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = 1,
    p: float = 2,
    pads: Any = 0,
    strides: Any = 1,
) -> jax.Array:
    return pool.lp_pool(x, p=p, **_pool_options(x, locals()))


def global_pool(function: Callable[..., jax.Array], x: Any) -> jax.Array:
    return function(x, layout=channels_first(x.ndim - 2), keepdims=True)


def global_lp_pool(x: Any, *, p: float = 2) -> jax.Array:
    return pool.lp_pool(x, x.shape[2:], p=p, layout=channels_first(x.ndim - 2))


def max_unpool(
    x: Any,
    indices: Any,
    output_shape: Known = None,
    *,
    kernel_shape: Any = None,
    pads: Any = 0,
    strides: Any = 1,
) -> jax.Array:
    shape = output_shape
    if shape is None:
        options = sliding(x, strides, pads, "NOTSET") | {
            "window": axes(kernel_shape, "kernel_shape")
        }
        del options["dilation"]
        shape = jax.eval_shape(
            functools.partial(unpool.max_unpool, **options), x, indices
        ).shape
    elif not isinstance(shape, tuple) or len(shape) != x.ndim:
        raise ShapeError(
            f"MaxUnpool: `output_shape` is {shape}, but the input has {x.ndim} axes."
        )
    # The indices count through the whole tensor, so it is one long plane.
    y = unpool.unpool_or_refuse(
        x.reshape(-1, 1), indices.reshape(-1, 1), window=(1,), output_size=math.prod(shape)
    )
    return y.reshape(shape)
