"""C structures and functions, as the runtime reads and calls them. An address is an integer."""

import ctypes
from typing import Any

from jops.codegen.function import writing
from jops.codegen.values import INDEX, INT32, Index, Value, as_value, call, constant

CACHE_LINE = 64
"""In bytes."""


def address_of(symbol: str) -> Value:
    return Value(writing().pure(f"ptrtoint ptr {symbol} to i64"), INDEX)


def pointer(address: Index) -> str:
    return writing().pure(f"inttoptr {as_value(address)} to ptr")


def call_address(address: Value, *arguments: Index, returns: bool = True) -> Value:
    """Calls a function whose arguments and result are addresses or 64-bit integers."""
    call = f"{pointer(address)}({', '.join(str(as_value(each)) for each in arguments)})"
    if returns:
        return Value(writing().fresh(f"call i64 {call}"), INDEX)
    writing().effect(f"call void {call}")
    return constant(0)


class Record:
    """A value of a `ctypes` type in memory: a structure, an array or an integer."""

    def __init__(self, kind: Any, address: Index) -> None:
        self.kind, self.address = kind, address

    @classmethod
    def on_stack(cls, kind: Any) -> "Record":
        """It starts as zeros."""
        layout = f"[{-(-ctypes.sizeof(kind) // 8)} x i64]"
        slot = writing().at_entry(f"alloca {layout}", once=False)
        writing().effect(f"store {layout} zeroinitializer, ptr {slot}")
        return cls(kind, address_of(slot))

    def __getattr__(self, name: str) -> "Record":
        return Record(
            dict(self.kind._fields_)[name], self.address + getattr(self.kind, name).offset
        )

    def __getitem__(self, index: Index) -> "Record":
        return Record(self.kind._type_, self.address + index * ctypes.sizeof(self.kind._type_))

    @property
    def _element(self) -> str:
        return INT32 if ctypes.sizeof(self.kind) == 4 else INDEX

    def get(self) -> Value:
        name = writing().fresh(f"load {self._element}, ptr {pointer(self.address)}")
        return Value(name, self._element).astype(INDEX)

    def set(self, value: Index) -> None:
        narrowed = as_value(value).astype(self._element)
        writing().effect(f"store {narrowed}, ptr {pointer(self.address)}")

    def follow(self, kind: Any) -> "Record":
        """What this pointer points to."""
        return Record(kind, self.get())

    def acquire(self) -> Value:
        """Reads a counter, and sees what was written before it last changed."""
        load = f"load atomic i64, ptr {pointer(self.address)} acquire, align 8"
        return Value(writing().fresh(load), INDEX)

    def fetch_add(self, amount: Index) -> Value:
        return self._fetch("add", amount)

    def fetch_or(self, bits: Index) -> Value:
        return self._fetch("or", bits)

    def _fetch(self, operation: str, operand: Index) -> Value:
        change = (
            f"atomicrmw {operation} ptr {pointer(self.address)}, {as_value(operand)} acq_rel"
        )
        return Value(writing().fresh(change), INDEX)


def prefetch(address: Value, level: int = 1) -> None:
    """Starts to bring a line into that level of the cache. Any address is safe."""
    call(
        "void",
        "llvm.prefetch.p0",
        f"ptr {pointer(address)}",
        "i32 0",
        f"i32 {4 - level}",
        "i32 1",
    )
