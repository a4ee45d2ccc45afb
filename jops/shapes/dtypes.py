"""Which dtype an op computes in, and which it returns."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.shapes.errors import ShapeError
from jops.shapes.sizes import surely_less


def is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def parse_dtype(value: Any, name: str) -> np.dtype:
    try:
        dtype = jnp.dtype(value.lower() if isinstance(value, str) else value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    # NumPy counts time spans, of kind "m", as numbers.
    if (
        value is None
        or dtype is None
        or dtype.kind == "m"
        or not jnp.issubdtype(dtype, jnp.number)
    ):
        raise TypeError(f"`{name}` must be a numeric dtype, but got {value!r}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """Narrow types are summed in 32 bits, so that they neither stall nor wrap."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype("float32" if is_inexact(dtype) else "int32")


def float_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a mean of values of `dtype`."""
    if is_inexact(dtype):
        return dtype
    return np.dtype("float64" if dtype.itemsize == 8 else "float32")


def lowest(dtype: np.dtype) -> np.ndarray:
    """The value that never wins a maximum."""
    if not is_inexact(dtype):
        return np.array(jnp.iinfo(dtype).min, dtype)
    least = np.array(-np.inf, dtype)  # Some 8-bit floats have no infinity.
    return least if np.isinf(least) else np.array(jnp.finfo(dtype).min, dtype)


def magnitude(dtype: np.dtype) -> int:
    """The largest absolute value of a boolean or integer dtype."""
    if dtype == np.bool_:
        return 1
    return max(-jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def check_int32_sum(terms: int, largest_term: int, fix: str) -> None:
    limit = np.iinfo(np.int32).max // largest_term
    if surely_less(limit, terms):
        raise ShapeError(
            f"Each output sums {terms} terms of `x`, but more than {limit} of "
            f"this dtype can overflow int32. {fix}"
        )


class ConvDtypes(NamedTuple):
    operands: np.dtype
    result: np.dtype


def conv_dtypes(
    x: np.dtype, w: np.dtype, addends: list[np.dtype], out_dtype: Any, terms: int
) -> ConvDtypes:
    """The dtypes of a convolution whose outputs each sum `terms` products."""
    given = [x, w, *addends]
    if out_dtype is not None:
        # JAX promotes no 8-bit float, but `out_dtype` leaves no doubt.
        given = [sum_dtype(d) if is_inexact(d) and d.itemsize == 1 else d for d in given]
    common = functools.reduce(_promote, given)
    if out_dtype is None:
        result = common if is_inexact(common) else sum_dtype(common)
    else:
        result = parse_dtype(out_dtype, "out_dtype")
        if any(kind(common) and not kind(result) for kind in (is_inexact, is_complex)):
            raise TypeError(
                f"`out_dtype` {result} cannot hold sums of {common}. Convert the "
                "result yourself."
            )
    if is_inexact(result):
        # Integers are widened first, so that a 16-bit result rounds only once.
        inputs = common if is_inexact(common) else sum_dtype(float_dtype(common))
        wider = result.itemsize > inputs.itemsize or is_complex(result)
        return ConvDtypes(_promote(inputs, result) if wider else inputs, result)
    total = result if result.itemsize >= max(4, common.itemsize) else sum_dtype(common)
    if result == np.int32 and x.itemsize == w.itemsize == 1:
        check_int32_sum(
            terms, magnitude(x) * magnitude(w), "Pass a float or 64-bit `out_dtype`."
        )
    native = x == w == np.int8 and total == np.int32
    return ConvDtypes(x if native else total, result)


def _promote(a: np.dtype, b: np.dtype) -> np.dtype:
    try:
        return jax.dtypes.canonicalize_dtype(jnp.promote_types(a, b))
    except ValueError:
        raise TypeError(
            f"JAX does not promote {a} with {b}. Give `x`, `w` and `bias` one dtype."
        ) from None


def parse_precision(value: Any) -> lax.Precision:
    """Reads `precision`. Of a pair, the higher holds for both operands."""
    if isinstance(value, tuple) and len(value) == 2:
        return max(map(parse_precision, value), key=lambda each: each.value)
    if value is None:
        value = jax.default_matmul_precision.value or "default"
    # lax applies these algorithms to matrix products only.
    algorithms = lax.DotAlgorithm | lax.DotAlgorithmPreset
    if (
        isinstance(value, algorithms)
        or str(value).upper() in lax.DotAlgorithmPreset.__members__
    ):
        return lax.Precision.DEFAULT
    if isinstance(value, str | lax.Precision):
        with contextlib.suppress(ValueError):
            return lax.Precision(value.lower() if isinstance(value, str) else value)
    error = ShapeError if isinstance(value, str) else TypeError
    raise error(f'`precision` must be "default", "high" or "highest", but got {value!r}.')
