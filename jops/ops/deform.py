"""Deformable convolution."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jops.lowerings import cells
from jops.lowerings.conv.epilogue import Operands, with_bias
from jops.ops import conv_plan
from jops.ops.arrange import cuts_along, from_canonical, to_canonical, transpose_for
from jops.ops.dispatch import Plan, dispatch
from jops.primitives.sampling import sample
from jops.shapes import dtypes
from jops.shapes.arguments import PerAxis
from jops.shapes.conv_call import ConvCall
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.padding import Padding
from jops.shapes.sizes import check_indexable
from jops.shapes.window import Window

# It is outside any array, and still leaves room in an int32.
_FARTHEST = 2.0**30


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
    pointwise = dataclasses.replace(g, sizes=g.out_sizes, windows=(Window(1),) * g.rank)
    real = jnp.finfo(g.sum_dtype).dtype

    def by_tap(array: jax.Array, parts: int) -> jax.Array:
        """`(taps, parts, N, *out, groups)`."""
        array = to_canonical(array, frame.layout, frame).astype(real)
        array = array.reshape(*array.shape[:-1], groups, taps, parts)
        return jnp.moveaxis(array, (-2, -1), (0, 1))

    def run(x: Any, w: Any, offsets: Any, bias: Any, mask: Any) -> jax.Array:
        x = to_canonical(x, frame.layout, frame, transpose).astype(g.sum_dtype)
        rows = x.reshape(g.batch, math.prod(g.sizes) * groups, g.in_channels // groups)
        weights = conv_plan.canonical_kernel(w, call).reshape(taps, *pointwise.shape("w"))
        places = np.array(list(np.ndindex(*g.taps)), np.int32)

        # The samples of one tap are as large as `x`, so those of all taps are never stored.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def product(tap: jax.Array, kernel: jax.Array, moves: jax.Array, factors: Any) -> Any:
            read = sample(rows, *_corners(g, tap, moves, factors)).reshape(pointwise.shape("x"))
            operands = Operands(read, kernel)
            return conv_plan.bind(ConvPass.FORWARD, operands, pointwise, g.sum_dtype, None)

        each = (
            places,
            weights,
            by_tap(offsets, g.rank),
            None if mask is None else by_tap(mask, 1),
        )
        start = with_bias(lax.full_like(x, 0, shape=g.shape("y")), bias)
        y, _ = lax.scan(lambda total, tap: (total + product(*tap), None), start, each)
        return from_canonical(y.astype(call.out_dtype), frame, transpose)

    batched = dict.fromkeys((0, 2, 4), frame.layout)
    cuts = cuts_along(frame.layout.batch, frame.out_layout, batched)
    return dataclasses.replace(conv_plan.conv_plan(call, run), cuts=cuts)


def _corners(
    g: ConvGeometry, tap: jax.Array, moves: jax.Array, factors: Any
) -> Sequence[jax.Array]:
    """The table of one tap: for each output and offset group, the rows around its point."""
    groups, sides = moves.shape[-1], []
    for axis, (window, n) in enumerate(zip(g.windows, g.sizes, strict=True)):
        move = jnp.clip(moves[axis], -_FARTHEST, _FARTHEST)
        whole = jnp.floor(move)
        outputs = cells.along(cells.count_to(g.out_sizes[axis]), axis + 1, move.ndim)
        start = (
            outputs * window.stride + tap[axis] * window.dilation - cells.as_index(window.low)
        )
        first, part = start + jnp.nan_to_num(whole).astype(np.int32), move - whole
        sides.append([(cells.within(n, first), 1 - part), (cells.within(n, first + 1), part)])
    rows, shares = [], []
    for corner in itertools.product(*sides):
        indices, parts = zip(*corner, strict=True)
        row = cells.flat_index(indices, g.sizes) * groups + np.arange(groups, dtype=np.int32)
        rows.append(jnp.where(cells.missing(indices), -1, row))
        shares.append(math.prod(parts) * (1 if factors is None else factors[0]))
    shape = (g.batch, math.prod(g.out_sizes) * groups, len(rows))
    return [jnp.stack(each, -1).reshape(shape) for each in (rows, shares)]
