"""Convolutions."""

from typing import Any, SupportsIndex

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jops.ops import conv_plan
from jops.ops.activations import Activation, by_name
from jops.ops.dispatch import as_array, dispatch
from jops.ops.sharding import OutSharding
from jops.shapes.arguments import PerAxis
from jops.shapes.dtypes import conv_dtypes
from jops.shapes.margins import PaddingMode
from jops.shapes.padding import Padding

_ARRAYS = ("x", "w", "bias", "residual")


def _convolve(op: str, arguments: dict[str, Any]) -> jax.Array:
    """Runs `op` on the arguments of a public function, by name."""
    arrays = {name: arguments[name] for name in _ARRAYS if name in arguments}
    options = {name: value for name, value in arguments.items() if name not in arrays}
    return dispatch(conv_plan.plan, op, arrays, **options)


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Cross-correlates `x` with `w` (the kernel is not flipped), and adds `bias`.

    Args:
        x: The input, `(*batch, *spatial, C)` by default.
        w: The kernel, `(*window, C // groups, O)` for channels-last data and
            `(O, C // groups, *window)` for channels-first data.
        bias: One value per output channel, `(O,)`.
        strides: The step between windows. Like every per-axis argument, it is one
            integer, or one per spatial axis in the order of `layout`.
        padding: An integer, an integer or a `(low, high)` pair per axis, or
            `"VALID"`, `"SAME"`, `"SAME_LOWER"` or `"CAUSAL"`. Negative values crop.
        dilation: The step between the taps of the kernel.
        groups: Splits the input and output channels into this many convolutions.
        padding_mode: `"zeros"`, `"reflect"`, `"symmetric"`, `"replicate"` or
            `"circular"`: one for all axes, or one per axis.
        layout: The axes of `x`, such as `"NCHW"`. The default is channels last.
        kernel_layout: The axes of `w`, such as `"OIHW"`. `I` faces `x` and `O` the
            result.
        out_layout: The axes of the result. The default is `layout`.
        out_dtype: The dtype of the result. By default floats promote as in
            `jax.numpy`, and integers give at least int32.
        precision: As in `jax.lax`. `"highest"` also rules out the lowerings that
            transform their input.
        implementation: None picks a lowering. `"xla"` is ordinary JAX, and a
            lowering's name forces it.
        out_sharding: The result's sharding. By default it follows `x`, and `w` for
            the channels.

    Returns:
        `(*batch, *out_spatial, O)`, ordered as `out_layout`.

    Raises:
        ShapeError: The shapes and arguments do not fit together.

    Examples:
        >>> x = jnp.array([1.0, 2.0, 4.0]).reshape(1, 3, 1)
        >>> w = jnp.array([-1.0, 1.0]).reshape(2, 1, 1)
        >>> jops.conv(x, w).ravel().tolist()
        [1.0, 2.0]
    """
    return _convolve("conv", locals())


def depthwise_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Convolves each of the `C` channels with `M` kernels of its own.

    The kernel is `(*window, C, M)` for channels-last data and `(C, M, *window)`
    for channels-first data; `kernel_layout` names those axes `C` and `M`. Output
    channel `c * M + m` comes from `w[..., c, m]`, so Flax's `(*window, 1, C * M)`
    and PyTorch's `(C * M, 1, *window)` work too. The other arguments are those of
    `conv`.

    Examples:
        >>> jops.depthwise_conv(jnp.ones((1, 4, 4, 3)), jnp.ones((2, 2, 3, 2))).shape
        (1, 3, 3, 6)
    """
    return _convolve("depthwise_conv", locals())


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The exact adjoint of `conv` with the same arguments, plus `bias`.

    So `padding` crops the result, the kernel is not flipped, and `"SAME"` gives
    `size * stride`. So does `"CAUSAL"`, which is no adjoint: it crops the high end only,
    so that no output depends on a later input. Arguments not listed here are those of
    `conv`.

    Args:
        x: The input, with `C` channels.
        w: The kernel as Keras and PyTorch store it: `(*window, O // groups, C)` for
            channels-last data and `(C, O // groups, *window)` for channels-first
            data. Flax stores it as `(*window, C, O)` and flipped: flip its spatial
            axes and pass `kernel_layout="HWIO"`, or use `jops.nnx.ConvTranspose`.
        bias: One value per output channel, `(O,)`.
        output_padding: Extra cells at the high end of each axis, fewer than the
            stride or the dilation.
        output_size: The spatial size of the result, in place of `output_padding`.

    Examples:
        >>> x = jnp.array([1.0, 2.0]).reshape(1, 2, 1)
        >>> w = jnp.array([1.0, 10.0, 100.0]).reshape(3, 1, 1)
        >>> jops.conv_transpose(x, w, strides=2).ravel().tolist()
        [1.0, 10.0, 102.0, 20.0, 200.0]
    """
    return _convolve("conv_transpose", locals())


def fused_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    *,
    activation: Activation = None,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`activation(conv(x, w) + bias + residual)`, rounded once at the end.

    Arguments not listed here are those of `conv`.

    Args:
        x: The input.
        w: The kernel.
        bias: One value per output channel.
        residual: An array with the shape and layout of the result.
        activation: Any function, or the name of one in `jax.nn`: `"relu"`,
            `"relu6"`, `"leaky_relu"`, `"elu"`, `"selu"`, `"gelu"`, `"silu"`,
            `"swish"`, `"mish"`, `"sigmoid"`, `"hard_sigmoid"`, `"hard_swish"`,
            `"softplus"`, `"tanh"` or `"identity"`.

    Examples:
        >>> x = jnp.array([1.0, 4.0, 2.0]).reshape(1, 3, 1)
        >>> w = jnp.array([-1.0, 1.0]).reshape(2, 1, 1)
        >>> jops.fused_conv(x, w, activation="relu").ravel().tolist()
        [3.0, 0.0]
    """
    activation = by_name(activation)
    arguments = dict(locals())
    if not callable(activation):
        return _convolve("fused_conv", arguments)
    # A function may close over traced values, so it stays out of the cached plan.
    sums = _convolve("fused_conv", arguments | {"activation": None, "unrounded": True})
    given = [name for name in _ARRAYS if arguments[name] is not None]
    first, second, *addends = (as_array(arguments[name], name).dtype for name in given)
    dtype = conv_dtypes(first, second, addends, out_dtype, terms=1).result
    return conv_plan.rounded(activation(sums), dtype, out_dtype)
