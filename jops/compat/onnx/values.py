"""What flows through a graph: JAX's arrays, and NumPy's where values are known while tracing.

Sizes are known, so arithmetic on them stays in NumPy. Symbolic ones are its objects.
"""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.shapes.dtypes import is_inexact, sum_dtype
from jops.shapes.errors import ShapeError

Known = Annotated[Any, "known"]
"""An input that sets a shape or an option. An operator gets Python's numbers and tuples."""
Fixed = Annotated[Any, "fixed"]
"""An input that may be traced, but is no weight to train."""

# By the numbers of `TensorProto.DataType`.
_DTYPES = {
    **{1: "float32", 10: "float16", 11: "float64", 16: "bfloat16", 9: "bool"},
    **{2: "uint8", 3: "int8", 4: "uint16", 5: "int16"},
    **{6: "int32", 7: "int64", 12: "uint32", 13: "uint64"},
    **{17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"},
    **{21: "uint4", 22: "int4", 23: "float4_e2m1fn", 25: "uint2", 26: "int2"},
    **{27: "float6_e2m3fn", 28: "float6_e3m2fn"},
}


def dtype_of(number: int, name: str, default: Any = None) -> np.dtype:
    if number not in _DTYPES and (number or default is None):
        raise TypeError(f"The attribute `{name}` is {number}, which is an unsupported type.")
    return jnp.dtype(_DTYPES[number] if number else default)


def is_known(x: Any) -> bool:
    return x is None or isinstance(x, np.ndarray | np.generic)


def namespace(*arrays: Any) -> Any:
    return np if all(map(is_known, arrays)) else jnp


def in_jax(x: Any) -> jax.Array:
    if is_known(x) and x.dtype == object:
        return jnp.array(x.tolist())
    if is_known(x) and x.dtype == np.int64 and not jax.enable_x64.value:
        # Exporters write the ends of the range for "no limit".
        x = x.clip(np.iinfo(np.int32).min, np.iinfo(np.int32).max)
    return jnp.asarray(x)


def widened(x: Any) -> Any:
    return x.astype(sum_dtype(x.dtype)) if x.dtype != object and is_inexact(x.dtype) else x


def of_sizes(sizes: Any) -> np.ndarray:
    is_fixed = all(isinstance(n, int) for n in sizes)
    return np.array(sizes, np.int64 if is_fixed else object)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"`axis` is {axis}, but the input has {rank} axes.")
    return axis % rank


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
