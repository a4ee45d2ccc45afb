"""Numbers and vectors of a kernel. Python's own numbers are folded while it is written."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jops.codegen import machine
from jops.codegen.function import writing

BOOL, INT32, INDEX, FLOAT, DOUBLE = "i1", "i32", "i64", "float", "double"
INT8, INT16, HALF, BFLOAT = "i8", "i16", "half", "bfloat"
_MANGLED = {HALF: "f16", FLOAT: "f32", DOUBLE: "f64"}
_BITS = {BOOL: 1, INT8: 8, INT16: 16, INT32: 32, INDEX: 64}
_BITS |= {HALF: 16, BFLOAT: 16, FLOAT: 32, DOUBLE: 64}


class Value:
    """A scalar, or a vector of `lanes` of them. Integers are signed."""

    __slots__ = ("element", "lanes", "name")

    def __init__(self, name: str, element: str, lanes: int = 0) -> None:
        self.name, self.element, self.lanes = name, element, lanes
        if name.startswith("%"):
            writing().module.types[name] = self.type

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in _MANGLED

    @property
    def mangled(self) -> str:
        """The type as the names of intrinsics have it."""
        return f"v{self.lanes}" * bool(self.lanes) + _MANGLED.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while it is written. Use `when`.")

    def like(self, other: Any) -> "Value":
        """`other`, a Python number or a scalar, with this value's type."""
        if not isinstance(other, Value):
            return constant(other, self.element, self.lanes)
        return other if other.lanes == self.lanes else splat(other, self.lanes)

    def computed(self, instruction: str, element: str | None = None) -> "Value":
        return Value(writing().pure(instruction), element or self.element, self.lanes)

    def _binary(self, on_integers: str, on_floats: str, other: Any) -> "Value":
        name = on_floats if self.is_float else on_integers
        return self.computed(f"{name} {self}, {self.like(other).name}")

    def _compared(self, on_integers: str, on_floats: str, other: Any) -> "Value":
        name = f"fcmp {on_floats}" if self.is_float else f"icmp {on_integers}"
        return self.computed(f"{name} {self}, {self.like(other).name}", BOOL)

    def __add__(self, other: Any) -> "Value":
        return self if _is(other, 0) else self._binary("add", "fadd", other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Value":
        return self if _is(other, 0) else self._binary("sub", "fsub", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other)._binary("sub", "fsub", self)

    def __neg__(self) -> "Value":
        return self.computed(f"fneg {self}") if self.is_float else 0 - self

    def __mul__(self, other: Any) -> Any:
        if _is(other, 0) and self.type == INDEX:
            return 0
        return self if _is(other, 1) else self._binary("mul", "fmul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Value":
        return self if _is(other, 1) else self._binary("", "fdiv", other)

    def __floordiv__(self, other: Any) -> "Value":
        """Rounds down, for a positive divisor."""
        if isinstance(other, int) and other & (other - 1) == 0:
            return self >> other.bit_length() - 1
        sign = self >> _BITS[self.element] - 1
        return (self ^ sign)._binary("udiv", "", other) ^ sign

    def __mod__(self, other: Any) -> Any:
        if isinstance(other, int) and other & (other - 1) == 0:
            return self & other - 1 if other > 1 else 0
        return self - self // other * other

    def __rshift__(self, other: int) -> "Value":
        return self._binary("ashr", "", other) if other else self

    def __lshift__(self, other: Any) -> "Value":
        return self if _is(other, 0) else self._binary("shl", "", other)

    def __and__(self, other: Any) -> Any:
        if isinstance(other, bool):
            return other and self
        return self._binary("and", "", other)

    __rand__ = __and__

    def __or__(self, other: Any) -> Any:
        if isinstance(other, bool):
            return other or self
        return self._binary("or", "", other)

    __ror__ = __or__

    def __xor__(self, other: Any) -> "Value":
        return self._binary("xor", "", other)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def __lt__(self, other: Any) -> "Value":
        return self._compared("slt", "olt", other)

    def __le__(self, other: Any) -> "Value":
        return self._compared("sle", "ole", other)

    def __gt__(self, other: Any) -> "Value":
        return self._compared("sgt", "ogt", other)

    def __ge__(self, other: Any) -> "Value":
        return self._compared("sge", "oge", other)

    def equals(self, other: Any, or_nan: bool = False) -> "Value":
        return self._compared("eq", "ueq" if or_nan else "oeq", other)

    def is_nan(self) -> "Value":
        return self._compared("", "uno", self)

    def astype(self, element: str) -> "Value":
        if element == self.element:
            return self
        result, wider = Value("", element, self.lanes), _BITS[element] > _BITS[self.element]
        if self.is_float and result.is_float:
            name = "fpext" if wider else "fptrunc"
        elif self.is_float or result.is_float:
            name = "fptosi" if self.is_float else "uitofp" if self.element == BOOL else "sitofp"
        else:
            name = "zext" if self.element == BOOL else "sext" if wider else "trunc"
        return self.computed(f"{name} {self} to {result.type}", element)

    def unsigned(self) -> "Value":
        """A narrow integer's bits, as the low ones of an int32."""
        return self.computed(f"zext {self} to {Value('', INT32, self.lanes).type}", INT32)

    def view(self, element: str) -> "Value":
        """The same bits as another type, in as many lanes as they fill."""
        if element == self.element:
            return self
        result = Value("", element, self.lanes * _BITS[self.element] // _BITS[element])
        return result.computed(f"bitcast {self} to {result.type}")


type Index = Any
"""An `int`, or a scalar `Value` if it is known only when the kernel runs."""


def _is(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


def _literal(number: Any, element: str) -> str:
    if element not in _MANGLED:
        return f"{element} {int(number)}"
    rounded = float(np.float32(number) if element == FLOAT else number)
    return f"{element} 0x{struct.pack('>d', rounded).hex()}"


@functools.lru_cache(maxsize=1024)
def constant(number: Any, element: str = INDEX, lanes: int = 0) -> Value:
    """`number` may be a tuple with one for each lane."""
    if not lanes:
        return Value(_literal(number, element).split()[1], element)
    numbers = number if isinstance(number, tuple) else (number,) * lanes
    return Value(f"<{', '.join(_literal(n, element) for n in numbers)}>", element, lanes)


def as_value(number: Any) -> Value:
    if isinstance(number, Value):
        return number
    return constant(number, {bool: BOOL, float: FLOAT}.get(type(number), INDEX))


def splat(scalar: Value, lanes: int) -> Value:
    one = Value("poison", scalar.element, 1)
    one = one.computed(f"insertelement {one}, {scalar}, i32 0")
    return shuffle(one, one, (0,) * lanes)


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """Those lanes of `a` followed by `b`."""
    order = constant(tuple(lanes), INT32, len(lanes))
    return Value(writing().pure(f"shufflevector {a}, {b}, {order}"), a.element, len(lanes))


def call(result: str, function: str, *arguments: Any, pure: bool = False) -> str:
    """Calls a function from outside the module. Its arguments print with their types."""
    types = ", ".join(getattr(each, "type", None) or each.split()[0] for each in arguments)
    writing().module.declarations[f"declare {result} @{function}({types})"] = None
    text = f"call {result} @{function}({', '.join(map(str, arguments))})"
    if result == "void":
        writing().effect(text)
        return ""
    return writing().pure(text) if pure else writing().fresh(text)


def intrinsic(name: str, *operands: Any) -> Value:
    first = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
    function, arguments = f"llvm.{name}.{first.mangled}", map(first.like, operands)
    return Value(call(first.type, function, *arguments, pure=True), first.element, first.lanes)


def multiply_add(a: Any, b: Any, c: Any) -> Value:
    if isinstance(a, Value) and not a.is_float:
        return a * b + c
    return intrinsic("fmuladd", a, b, c)


def pinned(vector: Value) -> Value:
    """The same vector, computed before any later load.

    LLVM would otherwise move a tile's loads to the top of its loop, and run out of registers.
    """
    target = machine.current()
    if target.checked or not target.triple.startswith(("x86", "aarch64", "arm64")):
        return vector
    register = "v" if target.is_x86 else "w"
    asm = f'call {vector.type} asm sideeffect "", "={register},0,~{{memory}}"({vector})'
    return Value(writing().pure(asm), vector.element, vector.lanes)


def select(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Value):
        return a if condition else b
    like = next((x for x in (a, b) if isinstance(x, Value)), as_value(a))
    like = Value("", like.element, max(like.lanes, condition.lanes))
    return like.computed(f"select {condition}, {like.like(a)}, {like.like(b)}")


def minimum(a: Any, b: Any) -> Any:
    """Of floats, it is `b` if either is a NaN."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        return min(a, b)
    return select(a < b, a, b)


def maximum(a: Any, b: Any) -> Any:
    """Of floats, it is `b` if either is a NaN."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        return max(a, b)
    return select(a > b, a, b)


def maximum_or_nan(a: Value, b: Value) -> Value:
    return select(b.is_nan(), b, maximum(b, a))


def clip(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


def equal(a: Any, b: Any) -> Any:
    return (
        a.equals(b) if isinstance(a, Value) else b.equals(a) if isinstance(b, Value) else a == b
    )


def every(conditions: Any) -> Any:
    return functools.reduce(lambda a, b: a & b, conditions, True)


def reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combines halves until one lane is left."""
    while vector.lanes > 1:
        lanes = range(vector.lanes)
        halves = lanes[: vector.lanes // 2], lanes[vector.lanes // 2 :]
        vector = combine(*(shuffle(vector, vector, half) for half in halves))
    return Value(writing().pure(f"extractelement {vector}, i32 0"), vector.element)


def _exchanged(a: Value, b: Value, distance: int) -> tuple[Value, Value]:
    """Swaps the odd runs of `distance` lanes in `a` with the even ones in `b`."""
    n = a.lanes
    low = [n + i - distance if i & distance else i for i in range(n)]
    return shuffle(a, b, low), shuffle(a, b, [i + distance for i in low])


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A square of as many vectors as they have lanes."""
    rows, distance = list(rows), 1
    while distance < len(rows):
        for i in (i for i in range(len(rows)) if not i & distance):
            rows[i], rows[i + distance] = _exchanged(rows[i], rows[i + distance], distance)
        distance *= 2
    return rows


def lane_sums(vectors: Sequence[Value]) -> Value:
    """A vector whose lane `i` is the sum of all lanes of `vectors[i]`."""
    vectors, distance = list(vectors), 1
    while distance < vectors[0].lanes:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        halves = (_exchanged(a, b, distance) for a, b in pairs)
        vectors, distance = [low + high for low, high in halves], 2 * distance
    return vectors[0]
