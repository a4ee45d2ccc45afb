"""ONNX's quantized operators, and those that ONNX Runtime's quantizer adds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.compat.onnx.values import Fixed, axis_of, dtype_of
from jops.lowerings.arithmetic import exact_quotient
from jops.ops import quantize
from jops.shapes.arguments import integer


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
    axis = axis_of(axis, x.ndim)
    if integer(block_size, "block_size", minimum=0):
        return jnp.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape([-1 if i == axis else 1 for i in range(x.ndim)])


def quantize_linear(
    x: Any,
    scale: Fixed,
    zero: Fixed = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> jax.Array:
    dtype = dtype_of(output_dtype, "output_dtype", np.uint8 if zero is None else zero.dtype)
    division = dtype_of(precision, "precision", _arithmetic_dtype(scale))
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
    scale: Fixed,
    zero: Fixed = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> jax.Array:
    dtype = dtype_of(output_dtype, "output_dtype", _arithmetic_dtype(scale))
    scale = scale.astype(_arithmetic_dtype(scale))
    scale, zero = (_per_element(each, x, axis, block_size) for each in (scale, zero))
    if jnp.issubdtype(x.dtype, jnp.integer):
        return quantize.dequantize(x, scale, zero).astype(dtype)
    return ((jnp.asarray(x, np.float32) - jnp.asarray(zero, np.float32)) * scale).astype(dtype)


def _dynamic_quantize_linear(x: Any) -> Any:
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = jnp.where(high == low, 1, exact_quotient(high - low, 255))
    zero = jnp.clip(jnp.rint(-low / scale), 0, 255).astype(np.uint8)
    return quantize.quantize(x, scale, zero, dtype=np.uint8), scale, zero


def _per_row(values: Any) -> Any:
    return values[:, None] if values is not None and values.ndim == 1 else values


def _mat_mul_integer(a: Any, b: Any, a_zero: Fixed = None, b_zero: Fixed = None) -> Any:
    pairs = ((a, _per_row(a_zero)), (b, b_zero))
    return jnp.matmul(
        *(x.astype(np.int32) - (0 if zero is None else zero) for x, zero in pairs)
    )


def _requantized(sums: Any, step: Any, scale: Any, zero: Any) -> Any:
    multiplier = exact_quotient(jnp.asarray(step, np.float32), scale.astype(np.float32))
    return quantize.saturated(sums * multiplier, zero, zero.dtype)


def _qlinear_mat_mul(
    a: Any,
    a_scale: Fixed,
    a_zero: Fixed,
    b: Any,
    b_scale: Fixed,
    b_zero: Fixed,
    scale: Fixed,
    zero: Fixed,
) -> Any:
    step = _per_row(a_scale).astype(np.float32) * b_scale.astype(np.float32)
    return _requantized(_mat_mul_integer(a, b, a_zero, b_zero), step, scale, zero)


def _qgemm(
    a: Any,
    a_scale: Fixed,
    a_zero: Fixed,
    b: Any,
    b_scale: Fixed,
    b_zero: Fixed,
    c: Any = None,
    scale: Fixed = None,
    zero: Fixed = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    sums = _mat_mul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    sums, step = sums if c is None else sums + c, alpha * a_scale * b_scale
    return sums * step if scale is None else _requantized(sums, step, scale, zero)


def _on_real_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """Each input comes with its scale and zero point, and those of the result come last."""

    def run(x: Any, *others: Fixed, **attributes: Any) -> Any:
        inputs = (x, *others)
        *given, scale, zero = inputs if len(inputs) % 3 == 2 else (*inputs, None)
        real = (dequantize_linear(*given[i : i + 3]) for i in range(0, len(given), 3))
        zero = np.zeros((), x.dtype) if zero is None else zero
        return quantize_linear(function(*real, **attributes), scale, zero)

    return run


def _global_mean(x: Any, *, channels_last: int = 0) -> Any:
    return x.mean(tuple(range(2 - channels_last, x.ndim - channels_last)), keepdims=True)


QUANTIZED: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    "MatMulInteger": _mat_mul_integer,
    "QLinearMatMul": _qlinear_mat_mul,
    "com.microsoft.QGemm": _qgemm,
    "com.microsoft.QLinearAdd": _on_real_values(jnp.add),
    "com.microsoft.QLinearMul": _on_real_values(jnp.multiply),
    "com.microsoft.QLinearSigmoid": _on_real_values(jax.nn.sigmoid),
    "com.microsoft.QLinearGlobalAveragePool": _on_real_values(_global_mean),
}
