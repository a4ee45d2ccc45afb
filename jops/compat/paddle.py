"""Paddle's oneDNN operators: fused convolution and 8-bit conversions.

Scales multiply here: `q = real * scale`. The capitalised names of legacy programs
(`Input`, `Filter`, `Bias`, `ResidualData`, `Scale_in`, `Shift`...) work too, as does
`onednn_data_type`. `use_mkldnn`, `use_onednn`, `use_cudnn` and `output_format` are accepted
and have no effect.

Examples:
    >>> from jops.compat import paddle
    >>> x = jnp.array([1, 3, -9], jnp.int8).reshape(1, 1, 1, 3)
    >>> y = paddle.fused_conv2d(x, jnp.full((1, 1, 1, 1), 0.5), jnp.ones(1),
    ...                         Scale_in=2, Scale_weights=[4], Scale_out=2)
    >>> y.ravel().tolist()
    [2, 4, -2]
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jops.compat.attributes import axes, channels_first, frontend
from jops.ops import conv
from jops.ops.dispatch import as_array
from jops.ops.quantize import saturated
from jops.ops.quantized_conv import quantized_conv
from jops.shapes.arguments import PerAxis, choice, flag, frozen, real
from jops.shapes.errors import ShapeError
from jops.shapes.layout import default_spatial

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_LEGACY_NAMES = {
    "ResidualData": "residual_param",
    "onednn_data_type": "mkldnn_data_type",
    **{
        name.capitalize(): name
        for name in (
            *("input", "filter", "bias", "scale", "shift", "shift_in", "shift_out"),
            *("scale_in", "scale_out", "scale_in_eltwise", "scale_weights"),
        )
    },
}
# Functions of (x, fuse_alpha, fuse_beta). oneDNN supplies no defaults for those.
_ACTIVATIONS: dict[str, Callable[[jax.Array, float, float], jax.Array]] = {
    "": lambda x, a, b: x,
    **dict.fromkeys(("relu", "leaky_relu"), lambda x, a, b: jnp.where(x > 0, x, a * x)),
    **dict.fromkeys(("relu6", "clip"), jnp.clip),
    "hard_sigmoid": lambda x, a, b: jnp.clip(a * x + b, 0, 1),
    "hard_swish": lambda x, a, b: x * jnp.clip(a * x + b, 0, 1),
    "swish": lambda x, a, b: x * jax.nn.sigmoid(a * x),
    **dict.fromkeys(("gelu", "gelu_erf"), lambda x, a, b: jax.nn.gelu(x, approximate=False)),
    "gelu_tanh": lambda x, a, b: jax.nn.gelu(x, approximate=True),
    "mish": lambda x, a, b: jax.nn.mish(x),
    "abs": lambda x, a, b: jnp.abs(x),
    "sigmoid": lambda x, a, b: jax.nn.sigmoid(x),
    "sqrt": lambda x, a, b: jnp.sqrt(x),
    "tanh": lambda x, a, b: jnp.tanh(x),
}


def _with_legacy_names[**P](function: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
    @functools.wraps(function)
    def renamed(*args: Any, **attributes: Any) -> jax.Array:
        current: dict[str, Any] = {}
        # Of the two names for the data type, an empty one is unset.
        attributes = {
            k: v for k, v in attributes.items() if not (k.endswith("data_type") and v == "")
        }
        for name, value in attributes.items():
            if _LEGACY_NAMES.get(name) in attributes:
                raise TypeError(
                    f"`{name}` and `{_LEGACY_NAMES[name]}` are one attribute. Give one."
                )
            if name not in ("use_mkldnn", "use_onednn", "use_cudnn", "output_format"):
                current[_LEGACY_NAMES.get(name, name)] = value
        return function(*args, **current)

    return renamed


def _number(value: Any, name: str) -> float:
    return real(frozen(value, name), name)


def _scale(value: Any, name: str) -> np.float32:
    if _number(value, name) == 0:
        raise ShapeError(f"`{name}` must not be zero.")
    return np.float32(value)


def _sliding(
    rank: int, strides: Any, paddings: Any, algorithm: str, dilations: Any, data_format: str
) -> dict[str, Any]:
    padding, dilation = axes(paddings, "paddings", 0), axes(dilations, "dilations", 1)
    if isinstance(padding, tuple) and len(padding) == 2 * rank:
        padding = tuple(zip(padding[::2], padding[1::2], strict=True))
    algorithm = choice(algorithm, "padding_algorithm", ("EXPLICIT", "VALID", "SAME"))
    formats = ("NCHW", "NCDHW", "AnyLayout", "NHWC", "NDHWC")
    last = choice(data_format, "data_format", formats).endswith("C")
    spatial = default_spatial(rank)
    return {
        "strides": axes(strides, "strides", 1),
        "padding": padding if algorithm == "EXPLICIT" else algorithm,
        "dilation": 1 if algorithm == "SAME" else dilation,
        "layout": f"N{spatial}C" if last else channels_first(rank),
        "kernel_layout": f"OI{spatial}",
    }


def _fused_conv(
    rank: int,
    input: ArrayLike,
    filter: ArrayLike,
    bias: ArrayLike | None = None,
    residual_param: ArrayLike | None = None,
    strides: PerAxis = 1,
    paddings: PerAxis = 0,
    padding_algorithm: str = "EXPLICIT",
    dilations: PerAxis = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    mkldnn_data_type: str = "float32",
    fuse_activation: str = "",
    fuse_residual_connection: bool = False,
    force_fp32_output: bool = False,
    *,
    fuse_alpha: float = 0.0,
    fuse_beta: float = 0.0,
    scale_in: float = 1.0,
    scale_out: float = 1.0,
    scale_in_eltwise: float = 1.0,
    scale_weights: ArrayLike | list[float] | tuple[float, ...] = (1.0,),
) -> jax.Array:
    """`activation(conv + bias + residual)`. An int8 or uint8 `input` selects int8."""
    x, w = as_array(input, "input"), as_array(filter, "filter")
    options = _sliding(rank, strides, paddings, padding_algorithm, dilations, data_format)
    name = choice(fuse_activation, "fuse_activation", _ACTIVATIONS)
    alpha, beta = _number(fuse_alpha, "fuse_alpha"), _number(fuse_beta, "fuse_beta")
    options |= {"groups": groups, "activation": lambda y: _ACTIVATIONS[name](y, alpha, beta)}
    data_type = choice(mkldnn_data_type, "mkldnn_data_type", ("float32", "bfloat16", "int8"))
    in_float32, residual = flag(force_fp32_output, "force_fp32_output"), None
    if flag(fuse_residual_connection, "fuse_residual_connection"):
        residual = as_array(residual_param, "residual_param")

    if x.dtype not in (_INT8, _UINT8):
        if data_type != "bfloat16" and x.dtype != jnp.bfloat16:
            return conv.fused_conv(x, w, bias, residual, **options)
        dtype = (
            np.float32 if in_float32 else jnp.bfloat16 if residual is None else residual.dtype
        )
        x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
        return conv.fused_conv(x, w, bias, residual, out_dtype=np.float32, **options).astype(
            dtype
        )

    if in_float32 and residual is not None:
        raise ShapeError("In int8, `force_fp32_output` does not go with a residual.")
    factors = as_array(scale_weights, "scale_weights").astype(np.float32).reshape(-1)
    if factors.size not in (1, w.shape[0]):
        raise ShapeError(
            f"`scale_weights` has {factors.size} entries, but `filter` has "
            f"{w.shape[0]} output channels."
        )
    if w.dtype != _INT8:
        w = saturated(w * factors.reshape(-1, *[1] * (w.ndim - 1)), 0, _INT8)
    y = quantized_conv(
        x,
        w,
        None if bias is None else as_array(bias, "bias").astype(np.float32),
        residual,
        x_scale=1 / _scale(scale_in, "scale_in"),
        # Paddle gives a channel of zeros the scale 0.
        w_scale=jnp.where(factors == 0, 1, 1 / factors),
        residual_scale=None
        if residual is None
        else 1 / _scale(scale_in_eltwise, "scale_in_eltwise"),
        **options,
    )
    if in_float32:
        return y
    y, unsigned = y * _scale(scale_out, "scale_out"), name in ("relu", "relu6")
    if residual is None:
        return saturated(y, 0, _UINT8 if unsigned else _INT8)
    if residual.dtype not in (_INT8, _UINT8):
        return y.astype(residual.dtype)
    return saturated(y, 0, residual.dtype).astype(_UINT8 if unsigned else residual.dtype)


_NAMES: dict[str, Any] = {
    **{"x": "input", "w": "filter", "residual": "residual_param"},
    **{"padding": "paddings", "dilation": "dilations"},
}
fused_conv2d = _with_legacy_names(frontend("fused_conv2d", _fused_conv, 2, **_NAMES))
fused_conv3d = _with_legacy_names(frontend("fused_conv3d", _fused_conv, 3, **_NAMES))


def _shift(value: Any, name: str) -> int:
    if not 0 <= _number(value, name) < 256:
        raise ShapeError(f"`{name}` must be from 0 to 255, but got {value}.")
    return int(value)


@_with_legacy_names
def quantize(
    input: ArrayLike,
    is_negative_input: bool = False,
    scale: float = 1.0,
    shift: float = 0.0,
    output_format: str = "NHWC",
    bfloat16: bool = False,
) -> jax.Array:
    """`round(input * scale + shift)`: int8 if `is_negative_input` with no shift, else uint8."""
    offset = _shift(shift, "shift")
    steps = as_array(input, "input").astype(np.float32) * _scale(scale, "scale") + offset
    if flag(bfloat16, "bfloat16"):
        return steps.astype(jnp.bfloat16)
    signed = flag(is_negative_input, "is_negative_input") and offset == 0
    return saturated(steps, 0, _INT8 if signed else _UINT8)


@_with_legacy_names
def dequantize(input: ArrayLike, scale: float = 1.0, shift: float = 0.0) -> jax.Array:
    """`(input - shift) / scale`, in float32."""
    x = as_array(input, "input").astype(np.float32)
    return (x - _shift(shift, "shift")) / _scale(scale, "scale")


@_with_legacy_names
def requantize(
    input: ArrayLike,
    scale_in: float = 1.0,
    scale_out: float = 1.0,
    shift_in: float = 1.0,
    shift_out: float = 1.0,
) -> jax.Array:
    """Moves 8-bit values to another scale and shift. Any shift makes the result uint8."""
    x = as_array(input, "input")
    old, new = _number(shift_in, "shift_in"), _number(shift_out, "shift_out")
    if x.dtype not in (_INT8, _UINT8):
        raise TypeError(f"requantize: `input` must be int8 or uint8, but got {x.dtype}.")
    if old and x.dtype != _UINT8:
        raise TypeError(f"requantize: `shift_in` is {old}, which needs a uint8 `input`.")
    ratio = _scale(scale_out, "scale_out") / _scale(scale_in, "scale_in")
    offset = min(max(math.floor(new - ratio * old + 0.5), 0), 255)
    return saturated(
        x.astype(np.float32) * ratio + offset, 0, _UINT8 if old or new else x.dtype
    )
