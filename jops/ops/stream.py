"""Causal convolutions of a signal that arrives in chunks."""

import dataclasses
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jops.ops import conv_plan
from jops.ops.arrange import cuts_along
from jops.ops.dispatch import Plan, dispatch
from jops.shapes.arguments import PerAxis, choice
from jops.shapes.conv_call import ConvOptions, parse_layouts
from jops.shapes.errors import ShapeError
from jops.shapes.layout import Frame
from jops.shapes.margins import PaddingMode, parse_modes
from jops.shapes.padding import (
    Padding,
    is_named,
    padded_windows,
    transposed_windows,
    unpadded_windows,
)
from jops.shapes.window import Window


def stream_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """One chunk of `conv` with `padding="CAUSAL"` along the first spatial axis.

    Arguments not listed here are those of `conv`.

    Args:
        x: The next chunk, of any length that the stride divides.
        w: The kernel.
        bias: One value per output channel.
        state: What the last call returned, or None at the start. It is the last
            `dilation * (taps - 1)` cells of the signal, so zeros are a start too.
        padding: For the other spatial axes.
        padding_mode: For the other spatial axes.

    Returns:
        The chunk of the result, and the next state.

    Examples:
        >>> w = jnp.array([-1.0, 1.0]).reshape(2, 1, 1)
        >>> y, state = jops.stream_conv(jnp.array([[1.0], [3.0]]), w)
        >>> z, state = jops.stream_conv(jnp.array([[7.0]]), w, state=state)
        >>> y.ravel().tolist(), z.ravel().tolist()
        ([1.0, 2.0], [4.0])
    """
    return _stream("stream_conv", locals())


def stream_conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    strides: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`stream_conv` for `conv_transpose`. A chunk of any length gives `stride` times as much.

    The state is the last `dilation * (taps - 1) // stride` cells of the signal.
    `output_padding` is for the other spatial axes.

    Examples:
        >>> w = jnp.array([1.0, 10.0, 100.0]).reshape(3, 1, 1)
        >>> y, state = jops.stream_conv_transpose(jnp.array([[1.0]]), w, strides=2)
        >>> z, _ = jops.stream_conv_transpose(jnp.array([[2.0]]), w, state=state, strides=2)
        >>> y.ravel().tolist(), z.ravel().tolist()
        ([1.0, 10.0], [102.0, 20.0])
    """
    return _stream("stream_conv_transpose", locals())


def _stream(op: str, arguments: dict[str, Any]) -> Any:
    options = dict(arguments)
    arrays = {name: options.pop(name) for name in ("x", "w", "bias", "state")}
    return dispatch(_plan, op, arrays, **options)


def _others(
    frame: Frame, windows: Any, padding: Any, output_padding: Any, is_transposed: bool
) -> list[tuple[int, int]]:
    """The padding of the axes that do not stream."""
    axes, sizes = frame.layout.spatial[1:], frame.spatial_shape[1:]
    if not axes:
        if padding not in (0, ()) and not any(
            is_named(padding, n) for n in ("VALID", "CAUSAL")
        ):
            raise ShapeError(
                "`padding` is for the axes after the first, which is causal. Leave it out."
            )
        if output_padding not in (0, ()):
            raise ShapeError("`output_padding` is for the axes after the first. Leave it out.")
        return []
    if not is_transposed:
        return [(w.low, w.high) for w in padded_windows(windows, padding, sizes, axes)]
    padded, outputs = transposed_windows(
        windows,
        sizes,
        axes,
        padding=padding,
        output_padding=output_padding,
        output_size=None,
        causal=is_named(padding, "CAUSAL"),
    )
    return [(w.low, w.high) for w in map(Window.fitted, padded, outputs, sizes)]


def _plan(
    op: str,
    x: ShapeDtypeStruct,
    w: ShapeDtypeStruct,
    bias: Any,
    state: Any,
    *,
    padding: Any,
    padding_mode: Any,
    implementation: Any,
    output_padding: Any = 0,
    **options: Any,
) -> Plan:
    is_transposed = op == "stream_conv_transpose"
    parsed = ConvOptions(op=op, kind=conv_plan.kind_of(op), **options)
    frame, kernel_layout = parse_layouts(parsed, x.shape, w.shape)
    (time, *axes), kernel = frame.layout.spatial, kernel_layout.sizes(w.shape)
    if any(axis.name == time and axis.factor for axis in frame.layout.axes):
        raise ShapeError(f"{frame.layout} packs axis {time}, which streams. Leave it whole.")
    taps = [kernel[name] for name in (time, *axes)]
    first, *windows = unpadded_windows(taps, parsed.strides, parsed.dilation, (time, *axes))
    at, length, stride = frame.layout.position(time), frame.spatial_shape[0], first.stride
    if is_transposed:
        kept = (first.span - 1) // stride
        causal = (kept * stride, first.span - stride)
    elif length % stride != 0:
        raise ShapeError(
            f"`x` has {length} cells along axis {time}, which `strides` {stride} does not "
            f"divide. Keep the last {length % stride} for the next chunk."
        )
    else:
        kept, causal = first.span - 1, (0, 0)
    shape = (*x.shape[:at], kept, *x.shape[at + 1 :])
    if state is not None and (state.shape, state.dtype) != (shape, x.dtype):
        raise ShapeError(
            f"`state` is {state.dtype} {state.shape}, but `x` and `w` call for {x.dtype} "
            f"{shape}. Pass what the last call returned, or None at the start."
        )
    if not axes and padding_mode != ():
        choice(padding_mode, "padding_mode", ("zeros",))
    whole = conv_plan.plan(
        op,
        x.update(shape=(*x.shape[:at], kept + length, *x.shape[at + 1 :])),
        w,
        bias,
        padding=(causal, *_others(frame, windows, padding, output_padding, is_transposed)),
        padding_mode=("zeros", *parse_modes(padding_mode, axes)),
        implementation=implementation,
        out_dtype=None,
        **options,
    )

    def run(x: jax.Array, w: jax.Array, bias: Any, state: Any) -> Any:
        before = lax.full_like(x, 0, shape=shape) if state is None else state
        signal = jnp.concatenate([before, x], at)
        return whole.run(signal, w, bias), lax.slice_in_dim(signal, length, None, axis=at)

    batch = list(map(frame.layout.position, frame.layout.batch))
    return dataclasses.replace(
        whole,
        run=run,
        sources=tuple((0, axis) if axis in batch else None for axis in range(x.ndim)),
        cuts=cuts_along(frame.layout.batch, frame.layout, dict.fromkeys((0, 3), frame.layout)),
    )
