"""Narrow types in memory, which are float32 in registers, and products of packed ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jops.codegen import machine
from jops.codegen.values import (
    DOUBLE,
    FLOAT,
    HALF,
    INDEX,
    INT8,
    INT16,
    INT32,
    Value,
    call,
    maximum,
    minimum,
    multiply_add,
    select,
)

BFLOAT, UINT8 = "bfloat", "u8"
DTYPES: dict[str, Any] = {
    FLOAT: np.float32,
    DOUBLE: np.float64,
    HALF: np.float16,
    BFLOAT: jnp.bfloat16,
    INT8: np.int8,
    UINT8: np.uint8,
    INT32: np.int32,
    INDEX: np.int64,
}
BYTES = (INT8, UINT8)
NARROW = (HALF, BFLOAT, *BYTES)


def element_of(dtype: Any) -> str:
    return next(name for name, each in DTYPES.items() if each == dtype)


def itemsize(element: str) -> int:
    return np.dtype(DTYPES[element]).itemsize


def in_memory(element: str) -> str:
    """LLVM's type for its bits."""
    return {BFLOAT: INT16, UINT8: INT8}.get(element, element)


def decoded(bits: Value, element: str) -> Value:
    if element == BFLOAT:
        return (bits.unsigned() << 16).view(FLOAT)
    if element in BYTES:
        bits = bits.unsigned() if element == UINT8 else bits.astype(INT32)
    return bits.astype(FLOAT) if element in NARROW else bits


def encoded(value: Value, element: str) -> Value:
    """Floats round to even. Bytes drop any fraction, and saturate."""
    if element in BYTES:
        return (
            value
            if value.element == INT8
            else _saturated(value, element).astype(INT32).astype(INT8)
        )
    if element == BFLOAT:
        bits = (value := value.astype(FLOAT)).view(INT32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return select(value.is_nan(), 0x7FC0, rounded).astype(INT16)
    return (value.astype(FLOAT) if element == HALF else value).astype(element)


def _saturated(value: Value, element: str) -> Value:
    limits = np.iinfo(DTYPES[element])
    return minimum(maximum(value.astype(FLOAT), float(limits.min)), float(limits.max))


def rounded_bytes(value: Value, element: str) -> Value:
    """To even. A float this large has no fraction, and its last bits are the number's."""
    return (_saturated(value, element) + 1.5 * 2**23).view(INT32).astype(INT8)


def has_dot(element: str) -> bool:
    """Whether words of it multiply faster than floats. Intel's bfloat16 words do not."""
    m = machine.current()
    features = set(m.features.split(","))
    if element == BFLOAT:
        return "+avx512bf16" in features and m.cpu.startswith("znver")
    return element in BYTES and bool(features & {"+avx512vnni", "+avxvnni", "+i8mm"})


def add_products(a: Value, b: Value, total: Value, words: str | None) -> Value:
    """With `words`, each lane of `a` and `b` holds the bits of several of that element.

    Bytes are unsigned in `a` and signed in `b`, and their `total` is an int32.
    """
    if words is None:
        return multiply_add(a, b, total)
    bits = 32 * total.lanes
    if words == BFLOAT:
        name, a, b = (
            f"llvm.x86.avx512bf16.dpbf16ps.{bits}",
            a.split(BFLOAT, 2),
            b.split(BFLOAT, 2),
        )
    elif machine.current().is_x86:
        name, a, b = f"llvm.x86.avx512.vpdpbusd.{bits}", a.view(INT32), b.view(INT32)
    else:
        name, a, b = "llvm.aarch64.neon.usdot.v4i32.v16i8", a.split(INT8, 4), b.split(INT8, 4)
    return Value(call(total.type, name, total, a, b, pure=True), total.element, total.lanes)
