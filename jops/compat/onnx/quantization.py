"""ONNX's QuantizeLinear and DequantizeLinear."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.lowerings.arithmetic import exact_quotient
from jops.ops import quantize
from jops.shapes.arguments import integer
from jops.shapes.errors import ShapeError

# By the numbers of `TensorProto.DataType`.
_DTYPES = {
    **{1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"},
    **{2: "uint8", 3: "int8", 4: "uint16", 5: "int16"},
    **{17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"},
    **{21: "uint4", 22: "int4", 23: "float4_e2m1fn", 25: "uint2", 26: "int2"},
    **{27: "float6_e2m3fn", 28: "float6_e3m2fn"},
}


def _dtype(number: int, name: str, default: Any) -> np.dtype:
    if number and number not in _DTYPES:
        raise TypeError(f"The attribute `{name}` is {number}, which is an unsupported type.")
    return jnp.dtype(_DTYPES[number] if number else default)


def _arithmetic_dtype(scale: Any) -> np.dtype:
    """A scale of integers or of bare exponents has no arithmetic of its own."""
    is_plain = jnp.issubdtype(scale.dtype, jnp.floating) and scale.dtype.itemsize > 1
    return scale.dtype if is_plain else np.dtype(np.float32)


def _per_element(parameter: Any, x: Any, axis: int, block_size: int) -> Any:
    """Spreads a scale or zero point, so that it broadcasts to `x`."""
    if parameter is None:
        return 0
    parameter = jnp.asarray(parameter)
    if parameter.size == 1:
        return parameter.reshape(())
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(f"`axis` is {axis}, but the input has {x.ndim} axes.")
    if integer(block_size, "block_size", minimum=0):
        return jnp.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape([-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])


def quantize_linear(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> jax.Array:
    dtype = _dtype(output_dtype, "output_dtype", np.uint8 if zero is None else zero.dtype)
    division = _dtype(precision, "precision", _arithmetic_dtype(scale))
    scale = scale.astype(_arithmetic_dtype(scale))
    scale, zero = (_per_element(each, x, axis, block_size) for each in (scale, zero))
    if jnp.issubdtype(dtype, jnp.integer) and division == np.float32:
        return quantize.quantize(x, scale, zero, dtype=dtype)
    steps = exact_quotient(jnp.asarray(x, division), scale.astype(division)).astype(np.float32)
    if jnp.issubdtype(dtype, jnp.integer):
        return quantize.quantize(steps, 1.0, zero, dtype=dtype)
    steps += jnp.asarray(zero, np.float32)
    largest = float(jnp.finfo(dtype).max)
    # The attribute is for 8-bit floats. Narrower ones have no NaN, and always saturate.
    clips = saturate or jnp.finfo(dtype).bits < 8
    return (jnp.clip(steps, -largest, largest) if clips else steps).astype(dtype)


def dequantize_linear(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> jax.Array:
    dtype = _dtype(output_dtype, "output_dtype", _arithmetic_dtype(scale))
    scale = scale.astype(_arithmetic_dtype(scale))
    scale, zero = (_per_element(each, x, axis, block_size) for each in (scale, zero))
    if jnp.issubdtype(x.dtype, jnp.integer):
        return quantize.dequantize(x, scale, zero).astype(dtype)
    return ((jnp.asarray(x, np.float32) - jnp.asarray(zero, np.float32)) * scale).astype(dtype)
