"""Conversions between real values and integers with a scale and a zero point."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.typing import ArrayLike, DTypeLike

from jops.lowerings.arithmetic import exact_quotient
from jops.ops.dispatch import Plan, as_array, dispatch
from jops.shapes import dtypes
from jops.shapes.arguments import integer
from jops.shapes.errors import ShapeError


def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    dtype: DTypeLike = np.int8,
    axis: SupportsIndex | None = None,
) -> jax.Array:
    """`round(x / scale) + zero_point`, with ties to even, saturated to `dtype`.

    A NaN gives the zero point.

    Args:
        x: Real values.
        scale: The size of a step, or one per index of `axis`, or an array of the rank
            of `x` that broadcasts to it. It may be 0, as for a channel of zeros.
        zero_point: The integer that stands for zero, shaped like any `scale`.
        dtype: An integer dtype.
        axis: The axis along which a vector `scale` or `zero_point` runs.

    Examples:
        >>> jops.quantize(jnp.array([0.5, 1.5, 2.5, 1000]), 1.0, 1).tolist()
        [1, 3, 3, 127]
    """
    return _convert(_quantized, "quantize", {"x": x}, scale, zero_point, dtype, axis)


def dequantize(
    q: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    axis: SupportsIndex | None = None,
) -> jax.Array:
    """`(q - zero_point) * scale`, in at least float32. See `quantize`.

    Examples:
        >>> jops.dequantize(jnp.array([0, 255], jnp.uint8), 0.5, 128).tolist()
        [-64.0, 63.5]
    """
    q = as_array(q, "q")
    if not jnp.issubdtype(q.dtype, jnp.integer):
        raise TypeError(f"dequantize: `q` must be integers, but got {q.dtype}.")
    return _convert(_dequantized, "dequantize", {"q": q}, scale, zero_point, q.dtype, axis)


def fake_quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    dtype: DTypeLike = np.int8,
    axis: SupportsIndex | None = None,
) -> jax.Array:
    """`dequantize(quantize(x))`, for training. See `quantize`.

    The gradient passes straight through to `x` except where it saturates, and none
    reaches `scale`. A NaN stays a NaN.

    Examples:
        >>> jax.grad(jops.fake_quantize)(0.3, 0.25).item()
        1.0
    """
    return _convert(_faked, "fake_quantize", {"x": x}, scale, zero_point, dtype, axis)


def integer_dtype(value: Any, name: str) -> np.dtype:
    dtype = dtypes.parse_dtype(value, name)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"`{name}` must be an integer dtype, but got {dtype}.")
    return dtype


def known_values(value: Any, name: str) -> np.ndarray | None:
    """The values of an argument that are at hand without waiting for a device."""
    if value is None or any(isinstance(v, jax.Array) for v in jax.tree.leaves(value)):
        return None
    with jax.ensure_compile_time_eval():
        as_array(value, name)
    return np.asarray(value)


def check_scale(scale: Any, name: str) -> None:
    values = known_values(scale, name)
    if values is not None and not (np.isfinite(values) & (values.real >= 0)).all():
        raise ShapeError(f"`{name}` must be finite and not negative, but got {scale}.")


def check_zero_point(zero_point: Any, name: str, dtype: np.dtype) -> None:
    values, limits = known_values(zero_point, name), jnp.iinfo(dtype)
    if values is None:
        return
    is_whole = values == np.round(values.real.astype(float))
    if not (is_whole & (values.real >= limits.min) & (values.real <= limits.max)).all():
        raise ShapeError(
            f"`{name}` must be an integer that {dtype} can hold, but got {zero_point}."
        )


def check_real(**specs: ShapeDtypeStruct | None) -> None:
    for name, spec in specs.items():
        if spec is not None and dtypes.is_complex(spec.dtype):
            raise TypeError(f"`{name}` must be real, but got {spec.dtype}.")


def _convert(
    conversion: Callable[..., jax.Array],
    op: str,
    data: dict[str, Any],
    scale: Any,
    zero_point: Any,
    dtype: Any,
    axis: Any,
) -> jax.Array:
    dtype = integer_dtype(dtype, "dtype")
    check_scale(scale, "scale")
    check_zero_point(zero_point, "zero_point", dtype)
    arrays = data | {"scale": scale, "zero_point": as_array(zero_point, "zero_point")}
    return dispatch(_plan, op, arrays, conversion=conversion, dtype=dtype, axis=axis)


def _plan(
    op: str,
    x: ShapeDtypeStruct,
    scale: ShapeDtypeStruct,
    zero_point: ShapeDtypeStruct,
    *,
    conversion: Callable[..., jax.Array],
    dtype: np.dtype,
    axis: Any,
) -> Plan:
    check_real(x=x, scale=scale, zero_point=zero_point)
    if axis is not None and not -x.ndim <= integer(axis, "axis") < x.ndim:
        raise ShapeError(f"`axis` is {axis}, but the input has {x.ndim} axes.")
    scale_shape = _aligned(scale, "scale", x, axis)
    zero_shape = _aligned(zero_point, "zero_point", x, axis)
    real = dtypes.sum_dtype(dtypes.float_dtype(x.dtype))

    def run(x: jax.Array, scale: jax.Array, zero_point: jax.Array) -> jax.Array:
        scale = scale.astype(real).reshape(scale_shape)
        return conversion(x, scale, whole(zero_point).reshape(zero_shape), dtype)

    return Plan(run=run, layouts=("", ""), sources=tuple((0, i) for i in range(x.ndim)))


def _aligned(
    parameter: ShapeDtypeStruct, name: str, x: ShapeDtypeStruct, axis: int | None
) -> tuple[int, ...]:
    shape = parameter.shape
    if parameter.size == 1:
        return (1,) * x.ndim
    if parameter.ndim == 1 and axis is not None:
        shape = tuple(parameter.size if i == axis % x.ndim else 1 for i in range(x.ndim))
    if len(shape) != x.ndim or any(
        a not in (1, b) for a, b in zip(shape, x.shape, strict=True)
    ):
        raise ShapeError(
            f"`{name}` of shape {parameter.shape} does not fit an input of shape "
            f"{x.shape} with `axis`={axis}. Give one value, or one per index of `axis`."
        )
    return shape


def whole(zero_point: jax.Array) -> jax.Array:
    """A computed zero point may be a float that is nearly an integer."""
    return jnp.rint(zero_point) if dtypes.is_inexact(zero_point.dtype) else zero_point


def saturated(steps: jax.Array, zero_point: Any, dtype: np.dtype) -> jax.Array:
    """Rounds to even, adds the zero point and clips to `dtype`."""
    limits = jnp.iinfo(dtype)
    steps = jnp.where(jnp.isnan(steps), 0, jnp.rint(steps))
    steps += jnp.asarray(zero_point, steps.dtype)
    return jnp.clip(steps, float(limits.min), float(limits.max)).astype(dtype)


def _quantized(x: jax.Array, scale: jax.Array, zero: jax.Array, dtype: np.dtype) -> jax.Array:
    return saturated(exact_quotient(x.astype(scale.dtype), scale), zero, dtype)


def _dequantized(q: jax.Array, scale: jax.Array, zero: jax.Array, _: np.dtype) -> jax.Array:
    return (q.astype(scale.dtype) - zero.astype(scale.dtype)) * scale


def _faked(x: jax.Array, scale: jax.Array, zero: jax.Array, dtype: np.dtype) -> jax.Array:
    wide, limits = x.astype(scale.dtype), jnp.iinfo(dtype)
    fixed, scale, zero = lax.stop_gradient((wide, scale, zero.astype(scale.dtype)))
    steps = jnp.where(fixed == 0, 0, jnp.rint(exact_quotient(fixed, scale))) + zero
    clipped = jnp.clip(steps, float(limits.min), float(limits.max))
    through = jnp.where(steps == clipped, wide - fixed, 0)
    return ((clipped - zero) * scale + through).astype(dtypes.float_dtype(x.dtype))
