"""Narrow types in memory, which are float32 in registers, and products of packed ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jops.codegen import machine
from jops.codegen.values import (
    BFLOAT,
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
    shuffle,
)

UINT8 = "u8"
PAIR = "u8x2"
"""Two unsigned bytes, which are a word of two int16 in registers."""
DTYPES: dict[str, Any] = {
    FLOAT: np.float32,
    DOUBLE: np.float64,
    HALF: np.float16,
    BFLOAT: jnp.bfloat16,
    INT8: np.int8,
    UINT8: np.uint8,
    PAIR: np.uint16,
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
    return {BFLOAT: INT16, PAIR: INT16, UINT8: INT8}.get(element, element)


def decoded(bits: Value, element: str) -> Value:
    if element == BFLOAT:
        return (bits.unsigned() << 16).view(FLOAT)
    if element == PAIR:
        return (((bits := bits.unsigned()) | (bits << 8)) & 0x00FF00FF).view(FLOAT)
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


def per_word(element: str) -> int:
    """How many of it are in a word of the fastest product. Intel's bfloat16 words are slow."""
    m = machine.current()
    features = set(m.features.split(","))
    if element == BFLOAT:
        return 2 if "+avx512bf16" in features and m.cpu.startswith("znver") else 1
    if element not in BYTES:
        return 1
    if features & {"+avx512vnni", "+avxvnni", "+i8mm"}:
        return 4
    # An older x86 saturates its products of bytes, but those of int16 are exact.
    return 2 if m.is_x86 else 1


def word_of(element: str) -> str:
    """The element as which a word of them is loaded. It moves about as the bits of a float."""
    return FLOAT if per_word(element) * itemsize(element) == 4 else PAIR


def add_products(a: Value, b: Value, total: Value, words: str | None) -> Value:
    """With `words`, each lane of `a` and `b` holds the bits of several of that element.

    Bytes are unsigned in `a` and signed in `b`, and their `total` is an int32.
    """
    if words is None:
        return multiply_add(a, b, total)
    if word_of(words) == PAIR:
        # LLVM makes one instruction of these steps.
        products = a.view(INT16).astype(INT32) * b.view(INT16).astype(INT32)
        even, odd = (shuffle(products, products, range(i, products.lanes, 2)) for i in (0, 1))
        return total + (even + odd)
    bits = 32 * total.lanes
    if words == BFLOAT:
        name, a, b = (
            f"llvm.x86.avx512bf16.dpbf16ps.{bits}",
            a.view(BFLOAT),
            b.view(BFLOAT),
        )
    elif machine.current().is_x86:
        name, a, b = f"llvm.x86.avx512.vpdpbusd.{bits}", a.view(INT32), b.view(INT32)
    else:
        name, a, b = "llvm.aarch64.neon.usdot.v4i32.v16i8", a.view(INT8), b.view(INT8)
    return Value(call(total.type, name, total, a, b, pure=True), total.element, total.lanes)
