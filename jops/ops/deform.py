"""Deformable convolution."""

import dataclasses
import functools
import math
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jops.lowerings.conv.epilogue import Operands, with_bias
from jops.ops import conv_plan
from jops.ops.arrange import cuts_along, from_canonical, to_canonical, transpose_for, unpack
from jops.ops.dispatch import Plan, dispatch
from jops.primitives.sampling import deform_p
from jops.shapes import dtypes
from jops.shapes.arguments import PerAxis
from jops.shapes.conv_call import ConvCall
from jops.shapes.errors import ShapeError
from jops.shapes.formula import SUM
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.padding import Padding
from jops.shapes.sizes import check_indexable
from jops.shapes.window import Window


def deform_conv(
    x: ArrayLike,
    w: ArrayLike,
    offsets: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
) -> jax.Array:
    """`conv` with each tap moved by an offset, and read between cells linearly.

    Outside `x` there are zeros, however far. An offset that is NaN gives a NaN. Arguments
    not listed here are those of `conv`.

    Args:
        x: The input.
        w: The kernel.
        offsets: In `layout`, with the spatial size of the result. As in ONNX and
            torchvision, channel `(group * taps + tap) * rank + axis` holds the cells by
            which a tap moves along a spatial axis. The count of channels gives the offset
            groups, among which the channels of `x` are split.
        bias: One value per output channel.
        mask: Like `offsets`, with a factor for each tap in channel `group * taps + tap`.

    Examples:
        >>> x, w = jnp.array([[0.0], [10.0], [20.0]]), jnp.ones((1, 1, 1))
        >>> jops.deform_conv(x, w, jnp.full((3, 1), 0.5)).ravel().tolist()
        [5.0, 15.0, 10.0]
    """
    options = dict(locals())
    arrays = {name: options.pop(name) for name in ("x", "w", "offsets", "bias", "mask")}
    return dispatch(_plan, "deform_conv", arrays, **options)


def _offset_groups(call: ConvCall, offsets: Any, mask: Any) -> int:
    g, frame, taps = call.geometry, call.frame, math.prod(call.geometry.taps)
    if offsets is None:
        raise TypeError("`offsets` must be an array of numbers, but got None.")
    channels = frame.layout.fitted(offsets.shape, "offsets").sizes(offsets.shape)["C"]
    groups = channels // (taps * g.rank)
    if not groups or channels % (taps * g.rank) != 0 or g.in_channels % groups != 0:
        raise ShapeError(
            f"`offsets` has {channels} channels in {frame.layout}. It needs {taps * g.rank} "
            f"({taps} taps times {g.rank} axes) for each offset group, and the groups must "
            f"divide the {g.in_channels} channels of `x`."
        )
    same = dataclasses.replace(frame, out_layout=frame.layout)
    for name, given, count in (("offsets", offsets, channels), ("mask", mask, groups * taps)):
        if given is not None and dtypes.is_complex(given.dtype):
            raise TypeError(f"`{name}` must be real, but got {given.dtype}.")
        if given is not None and given.shape != (shape := same.out_shape(g.out_sizes, count)):
            raise ShapeError(
                f"`{name}` has shape {given.shape}, but it needs {count} channels at each cell "
                f"of the result: {shape} in {frame.layout}."
            )
    check_indexable(math.prod(g.sizes) * groups, "One channel of each offset group of `x`")
    return groups


def _plan(
    op: str, x: ShapeDtypeStruct, w: Any, offsets: Any, bias: Any, mask: Any, **options: Any
) -> Plan:
    call = conv_plan.parse(op, x.update(dtype=dtypes.float_dtype(x.dtype)), w, bias, **options)
    g, frame, transpose = call.geometry, call.frame, transpose_for(None)
    groups, taps = _offset_groups(call, offsets, mask), math.prod(g.taps)
    real, together = jnp.finfo(g.sum_dtype).dtype, _taps_together(g, groups)
    pointwise = dataclasses.replace(
        g,
        sizes=g.out_sizes,
        windows=(Window(1),) * g.rank,
        in_channels=together * g.in_channels,
    )
    steps = taps // together

    def by_step(array: jax.Array, parts: int) -> jax.Array:
        """`(steps, parts, N, taps of a step, groups, *out)`."""
        order = (*frame.layout.batch, "C", *frame.layout.spatial)
        array = (
            unpack(array, frame.layout, order, transpose)
            .astype(real)
            .reshape(g.batch, groups, steps, together, parts, *g.out_sizes)
        )
        return jnp.moveaxis(array, (2, 4, 3), (0, 1, 3))

    def run(x: Any, w: Any, offsets: Any, bias: Any, mask: Any) -> jax.Array:
        x = to_canonical(x, frame.layout, frame, transpose).astype(g.sum_dtype)
        weights = conv_plan.canonical_kernel(w, call).reshape(steps, *pointwise.shape("w"))
        places = np.array(list(np.ndindex(*g.taps)), np.int32).reshape(steps, together, g.rank)

        # The samples of one tap are as large as `x`, so those of all taps are never stored.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def added(total: jax.Array, kernel: jax.Array, *points: jax.Array) -> jax.Array:
            operands = Operands(deform_p.bind(x, *points, geometry=g)[0], kernel)
            product = functools.partial(
                conv_plan.bind,
                ConvPass.FORWARD,
                geometry=pointwise,
                out_dtype=g.sum_dtype,
                implementation=None,
            )
            if conv_plan.can_fuse(g):
                return product(operands._replace(extras=[total]), formula=SUM)
            return total + product(operands)

        factors = [] if mask is None else [by_step(mask, 1)[:, 0]]
        each = (weights, places, by_step(offsets, g.rank), *factors)
        start = with_bias(lax.full_like(x, 0, shape=g.shape("y")), bias)
        y, _ = lax.scan(lambda total, step: (added(total, *step), None), start, each)
        return from_canonical(y.astype(call.out_dtype), frame, transpose)

    batched = dict.fromkeys((0, 2, 4), frame.layout)
    cuts = cuts_along(frame.layout.batch, frame.out_layout, batched)
    return dataclasses.replace(conv_plan.conv_plan(call, run), cuts=cuts)


def _taps_together(g: ConvGeometry, groups: int) -> int:
    """As many as keep their samples within the size of the operands and the result."""
    taps = math.prod(g.taps)
    room = g.in_channels + g.out_channels + g.rank * taps * groups
    # The channels of a group would not lie together.
    most = 1 if g.groups > 1 else min(room // g.in_channels, taps)
    return max(n for n in range(1, most + 1) if taps % n == 0)
