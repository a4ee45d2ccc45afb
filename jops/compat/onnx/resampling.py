"""ONNX's operators that resize, pad and regroup cells."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jops.compat.attributes import lows_then_highs
from jops.compat.onnx.values import Fixed, Known, axis_of
from jops.compat.padding import padded
from jops.lowerings.cells import along
from jops.ops import patches
from jops.ops.dispatch import Plan, dispatch
from jops.ops.resize import interpolated
from jops.shapes.arguments import choice, integer, positive_number
from jops.shapes.dtypes import is_inexact
from jops.shapes.errors import ShapeError
from jops.shapes.resampling import ALIGNMENTS, ROUNDINGS, Interpolation, scaled_size

_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _resize(
    x: Any,
    roi: Known = None,
    scales: Known = None,
    sizes: Known = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> jax.Array:
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(axes):
        raise ShapeError(f"Give either `scales` or `sizes`, with {len(axes)} entries.")
    alignment = choice(
        coordinate_transformation_mode, "coordinate_transformation_mode", ALIGNMENTS
    )
    crops = alignment == "tf_crop_and_resize" and roi
    regions = lows_then_highs(roi, "roi", len(axes)) if crops else [(0.0, 1.0)] * len(axes)
    before = [x.shape[axis] for axis in axes]
    policy = choice(
        keep_aspect_ratio_policy,
        "keep_aspect_ratio_policy",
        ("stretch", "not_larger", "not_smaller"),
    )
    if scales:
        sizes = [
            scaled_size(n, positive_number(s, "scales"))
            for n, s in zip(before, scales, strict=True)
        ]
    elif policy != "stretch":
        ratios = (m / n for m, n in zip(sizes, before, strict=True))
        scales = [(min if policy == "not_larger" else max)(ratios)] * len(axes)
        sizes = [math.floor(n * scales[0] + 0.5) for n in before]
    rule = functools.partial(
        Interpolation,
        method=choice(mode, "mode", ("nearest", "linear", "cubic")),
        alignment=alignment,
        rounding=choice(nearest_mode, "nearest_mode", ROUNDINGS),
        antialias=bool(antialias),
        excludes_outside=bool(exclude_outside),
        cubic_coefficient=cubic_coeff_a,
    )
    steps = [1 / scale for scale in scales] if scales else [None] * len(axes)
    rules = tuple(
        (axis, rule(size=n, count=integer(m, "sizes", minimum=1), step=step, region=region))
        for axis, n, m, step, region in zip(axes, before, sizes, steps, regions, strict=True)
    )
    return dispatch(_plan_resize, "resize", {"x": x}, rules=rules, outside=extrapolation_value)


def _plan_resize(op: str, x: Any, *, rules: Any, outside: float) -> Plan:
    def run(x: jax.Array) -> jax.Array:
        y = interpolated(x, dict(rules))
        for axis, rule in rules:
            if rule.region != (0, 1):
                at = along(rule.positions(), axis, x.ndim)
                y = jnp.where((at < 0) | (at > rule.size - 1), outside, y)
        if is_inexact(x.dtype) or not is_inexact(y.dtype):
            return y
        limits = jnp.iinfo(x.dtype)
        return jnp.clip(y, float(limits.min), float(limits.max)).astype(x.dtype)

    return Plan(run=run, layouts=("", ""), sources=tuple((0, axis) for axis in range(x.ndim)))


def _upsample(x: Any, scales: Known, *, mode: str = "nearest") -> jax.Array:
    rounding = "floor" if min(scales) >= 1 else "ceil"
    return _resize(
        x,
        None,
        scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode=rounding,
    )


def _pad(
    x: Any, pads: Known, value: Fixed = None, axes: Known = None, *, mode: str = "constant"
) -> jax.Array:
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"`pads` has {len(pads)} entries, but {len(axes)} axes need two each.")
    pairs = dict(zip(axes, lows_then_highs(pads, "pads", len(axes)), strict=True))
    return padded(x, pairs, _MODES[choice(mode, "mode", _MODES)], value)


def _col2im(
    x: Any,
    image_shape: Known,
    block_shape: Known,
    *,
    dilations: Any = 1,
    pads: Any = 0,
    strides: Any = 1,
) -> jax.Array:
    padding = lows_then_highs(pads, "pads", len(image_shape))
    options = {"strides": strides, "padding": padding, "dilation": dilations}
    return patches.fold_flat(x, image_shape, block_shape, **options).astype(x.dtype)


def _blocks_first(x: Any, first: int) -> jax.Array:
    """Swaps the two parts of the channels, of which the major one has `first` entries."""
    n, c, *sizes = x.shape
    return x.reshape(n, first, c // first, *sizes).swapaxes(1, 2).reshape(x.shape)


def _depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> jax.Array:
    shuffle = functools.partial(patches.pixel_shuffle, factor=blocksize, layout="NCHW")
    jax.eval_shape(shuffle, x)
    is_shuffle = choice(mode, "mode", ("DCR", "CRD")) == "CRD"
    return shuffle(x if is_shuffle else _blocks_first(x, blocksize**2))


def _space_to_depth(x: Any, *, blocksize: int, mode: str = "DCR") -> jax.Array:
    y = patches.pixel_unshuffle(x, blocksize, layout="NCHW")
    return y if choice(mode, "mode", ("DCR", "CRD")) == "CRD" else _blocks_first(y, x.shape[1])


RESAMPLING: dict[str, Callable[..., Any]] = {
    "Resize": _resize,
    "Upsample": _upsample,
    "Pad": _pad,
    "Col2Im": _col2im,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
OLDER = {"Resize": (11, _upsample)}
