"""Arrays in a kernel's memory. A view holds the strides, so that kernels have no offsets."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jops.codegen import machine, storage
from jops.codegen.control import Variable, grid
from jops.codegen.function import writing
from jops.codegen.records import address_of
from jops.codegen.storage import itemsize
from jops.codegen.values import (
    BOOL,
    FLOAT,
    INDEX,
    INT16,
    INT32,
    Index,
    Value,
    as_value,
    call,
    constant,
    minimum,
    select,
    shuffle,
    splat,
)

type Stride = int | Callable[[Index], Index]
"""The elements from one index to the next, or a function from an index to its offset."""

CHECK = "checked_address"
"""The function that a checked kernel passes each address through."""


@dataclasses.dataclass(frozen=True)
class Buffer:
    """
    Attributes:
        address: Writes the code that finds it, in whichever function is being written.
        zero_point: What is taken from each value that is loaded.
        word: The offsets of the narrow values whose bits are loaded into one lane.
    """

    address: Callable[[], str]
    element: str
    size: int
    zero_point: "View | None" = None
    word: range | None = None


@dataclasses.dataclass(frozen=True)
class View:
    """Indexed as in NumPy, by integers and by slices that need not be known until it runs."""

    buffer: Buffer
    shape: tuple[Index, ...]
    strides: tuple[Stride, ...]
    _pointer: str | None = None
    _offset: int = 0

    @classmethod
    def of(cls, address: Callable[[], str], shape: Sequence[int], element: str) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(Buffer(address, element, math.prod(shape)), tuple(shape), strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def element(self) -> str:
        return self.buffer.element

    def _with(self, axes: Sequence[tuple[Index, Stride]], offset: Index = 0) -> "View":
        shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
        if isinstance(offset, int):
            return View(self.buffer, shape, strides, self._pointer, self._offset + offset)
        return View(self.buffer, shape, strides, self._advanced(offset), self._offset)

    @property
    def _axes(self) -> list[tuple[Index, Stride]]:
        return list(zip(self.shape, self.strides, strict=True))

    def _advanced(self, offset: Index) -> str:
        base = self._pointer or self.buffer.address()
        if isinstance(offset, int) and offset == 0:
            return base
        element = storage.in_memory(self.element)
        return writing().pure(f"getelementptr {element}, ptr {base}, {as_value(offset)}")

    def less(self, zero_point: "View | None") -> "View":
        """What it loads is less `zero_point`, also past the end of a row."""
        return dataclasses.replace(
            self, buffer=dataclasses.replace(self.buffer, zero_point=zero_point)
        )

    def in_words(self, axis: int) -> "View":
        """Each lane that it loads has the bits of several neighbours along `axis`."""
        count, stride = storage.per_word(self.element), self.strides[axis]
        assert isinstance(stride, int)
        buffer = dataclasses.replace(self.buffer, word=range(0, count * stride, stride))
        view = self.narrow(axis, 0, self.shape[axis] // count, count)
        return dataclasses.replace(view, buffer=buffer)

    def within(self, other: "View") -> "View":
        """The same cells of another array that has the shape of this one's."""
        pointer = None
        if self._pointer:
            here, base = map(address_of, (self._pointer, self.buffer.address()))
            pointer = other._advanced((here - base) // itemsize(self.element))
        return View(other.buffer, self.shape, self.strides, pointer, self._offset)

    def __getitem__(self, index: Any) -> "View":
        if index is None:
            return self._with([(1, 0), *self._axes])
        parts = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        given = [part for part in parts if part is not ...]
        parts = [*given[:at], *[slice(None)] * (self.ndim - len(given)), *given[at:]]
        view, axes = self, []
        for part, (n, stride) in zip(parts, self._axes, strict=True):
            if not isinstance(part, slice):
                view = view._with([], _offset(stride, part))
            elif part.start is None:
                axes.append((n if part.stop is None else part.stop, stride))
            else:
                assert isinstance(stride, int)
                axes.append(((n if part.stop is None else part.stop) - part.start, stride))
                view = view._with([], part.start * stride)
        return view._with(axes)

    def narrow(self, axis: int, start: Index, count: Index, step: int = 1) -> "View":
        """`count` indices along `axis`, `step` apart."""
        axes, stride = self._axes, self.strides[axis]
        if isinstance(stride, int):
            axes[axis] = (count, stride * step)
            return self._with(axes, start * stride)
        axes[axis] = (count, lambda i: stride(start + i * step))
        return self._with(axes)

    def unfold(self, axis: int, *parts: tuple[Index, Stride]) -> "View":
        """Replaces `axis` by several `(size, step)`, whose steps add up to its index."""
        axis %= self.ndim
        axes, stride = self._axes, self.strides[axis]
        assert isinstance(stride, int)

        def scaled(step: Stride) -> Stride:
            return step * stride if isinstance(step, int) else lambda i: step(i) * stride

        axes[axis : axis + 1] = [(n, scaled(step)) for n, step in parts]
        return self._with(axes)

    def split(self, axis: int, size: int) -> "View":
        """Replaces `axis` by its pieces of `size`, and an axis within a piece."""
        return self.unfold(axis, ((self.shape[axis] + size - 1) // size, size), (size, 1))

    def transpose(self, *order: int) -> "View":
        """The axes that are not listed follow in their own order."""
        first = [axis % self.ndim for axis in order]
        rest = [axis for axis in range(self.ndim) if axis not in first]
        return self._with([self._axes[axis] for axis in first + rest])

    def merge(self, start: int, stop: int) -> "View":
        """Joins axes that lie one within the other in memory."""
        axes = self._axes
        axes[start:stop] = [(math.prod(self.shape[start:stop]), self.strides[start:stop][-1])]
        return self._with(axes)

    def flatten(self, start: int, stop: int, table: "View") -> "View":
        """Joins any axes, by writing their offsets to `table`."""
        if start == stop:
            return self._with([*self._axes[:start], (1, 0), *self._axes[start:]])
        listing = Listing(self, start, stop, table)
        for index in grid(self.shape[start:stop]):
            listing.append(index)
        return listing.view()

    def _address(self, count: Index = 1) -> str:
        address = self._advanced(self._offset)
        if not machine.current().checked:
            return address
        size = itemsize(self.element)
        limits = f"ptr {self.buffer.address()}, i64 {self.buffer.size * size}"
        return writing().fresh(
            f"call ptr @{CHECK}(ptr {address}, {as_value(count * size)}, {limits})"
        )

    def _decoded(self, bits: Value) -> Value:
        value, zero_point = storage.decoded(bits, self.element), self.buffer.zero_point
        return value - zero_point.get() if zero_point else value

    def _read(self, load: Callable[["View"], Value]) -> Value:
        if not self.buffer.word:
            return self._decoded(load(self))
        bits = 32 // len(self.buffer.word)
        loaded = (load(self._with(self._axes, offset)) for offset in self.buffer.word)
        is_widened = bits > 8 * itemsize(self.element)
        parts = (x.astype(INT16).unsigned() if is_widened else x.unsigned() for x in loaded)
        shifted = (part << i * bits for i, part in enumerate(parts))
        return functools.reduce(operator.or_, shifted).view(FLOAT)

    def get(self) -> Value:
        """The first element."""
        element = storage.in_memory(self.element)
        return self._read(
            lambda view: Value(
                writing().fresh(f"load {element}, ptr {view._address()}"), element
            )
        )

    def set(self, value: Any) -> None:
        scalar = value if isinstance(value, Value) else constant(value, self._in_registers)
        writing().effect(
            f"store {storage.encoded(scalar, self.element)}, ptr {self._address()}"
        )

    @property
    def _in_registers(self) -> str:
        return FLOAT if self.element in storage.NARROW else self.element

    def broadcast(self) -> Value:
        """The first element in every lane."""
        return splat(self.get(), machine.current().lanes)

    def address(self) -> Value:
        """That of the first element."""
        return address_of(self._advanced(self._offset))

    def onward(self, start: Index, *axes: tuple[Index, int]) -> "View":
        """The memory from `start` elements on, with these sizes and strides, to prefetch."""
        return self._with(axes, start)

    def _mask(self, lanes: int) -> tuple[Index, Value | None]:
        (count,), (stride,) = self.shape, self.strides
        assert stride == 1 or (isinstance(count, int) and count == 1)
        if not isinstance(count, int):
            count = minimum(count, lanes)
            return count, constant(tuple(range(lanes)), INT32, lanes) < count.astype(INT32)
        if count >= lanes:
            return lanes, None
        return count, constant(tuple(i < count for i in range(lanes)), BOOL, lanes)

    def load(self, lanes: int | None = None) -> Value:
        """The first vector of a contiguous row, with zeros past the row's end."""
        return self._read(lambda view: view._load_bits(lanes or machine.current().lanes))

    def bytes(self) -> Value:
        """The same for a row of bytes, each as the low bits of an int32."""
        return self._load_bits(machine.current().lanes).unsigned()

    def _load_bits(self, lanes: int) -> Value:
        zeros = Value("zeroinitializer", storage.in_memory(self.element), lanes)
        (count, mask), alignment = self._mask(lanes), min(itemsize(self.element), 4)
        pointer = f"ptr {self._address(count)}"
        if mask is None:
            name = writing().fresh(f"load {zeros.type}, {pointer}, align {alignment}")
        else:
            masked = f"llvm.masked.load.{zeros.mangled}.p0"
            name = call(zeros.type, masked, pointer, f"i32 {alignment}", mask, zeros)
        return Value(name, zeros.element, lanes)

    def store(self, vector: Any) -> None:
        """Writes as much of a vector as fits a contiguous row."""
        if not isinstance(vector, Value):
            vector = constant(vector, self._in_registers, machine.current().lanes)
        vector = storage.encoded(vector, self.element)
        (count, mask), alignment = self._mask(vector.lanes), min(itemsize(self.element), 4)
        pointer = f"ptr {self._address(count)}"
        if mask is not None and isinstance(count, int) and count > 0 and alignment < 4:
            # LLVM writes four bytes for a masked store of one lane that it has narrowed.
            vector, mask = shuffle(vector, vector, range(count)), None
        if mask is None:
            writing().effect(f"store {vector}, {pointer}, align {alignment}")
        else:
            masked = f"llvm.masked.store.{vector.mangled}.p0"
            call("void", masked, vector, pointer, f"i32 {alignment}", mask)

    def add(self, vector: Value, restart: Any = False) -> None:
        """Adds in the view's own precision. With `restart`, it overwrites."""
        vector = vector.astype(self.element)
        self.store(vector if restart is True else select(restart, vector, self.load() + vector))

    def vectors(self) -> list["View"]:
        """A row cut into vectors. One of unknown length must fit a single vector."""
        lanes, (count,) = machine.current().lanes, self.shape
        if not isinstance(count, int):
            return [self]
        return [self.narrow(0, i, min(lanes, count - i)) for i in range(0, count, lanes)]


def _offset(stride: Stride, index: Index) -> Index:
    return index * stride if isinstance(stride, int) else stride(index)


class Listing:
    """Some indices along the axes `start:stop` of a view, chosen while the kernel runs."""

    def __init__(self, view: View, start: int, stop: int, table: View) -> None:
        self._view, self._axes, self._table = view, slice(start, stop), table
        self._count = Variable(0)

    def append(self, index: Sequence[Index]) -> None:
        strides = self._view.strides[self._axes]
        self._table[self._count.value].set(sum(map(_offset, strides, index)))
        self._count.value += 1

    def view(self) -> View:
        """The view, with one axis for the listed indices in place of those axes."""
        axes, table, identity = self._view._axes, self._table, writing().name("; table ")

        def look_up(index: Index) -> Value:
            # An entry does not change until the table is written again, so one load serves.
            load = f"load i64, ptr {table[index]._address()} {identity}"
            return Value(writing().pure(load), INDEX)

        axes[self._axes] = [(self._count.value, look_up)]
        return self._view._with(axes)
