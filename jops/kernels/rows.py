"""Combines the rows of a `(count, floats)` view, a few vectors of columns at a time."""

from collections.abc import Callable, Iterator, Sequence

from jops.codegen import machine
from jops.codegen.control import Variable, loop, pieces
from jops.codegen.values import FLOAT, Index, Value, constant
from jops.codegen.views import View

_VECTORS = 4


def runs(floats: Index, vectors: int = _VECTORS) -> Iterator[list[tuple[Index, Index]]]:
    """Starts and counts of a few vectors, whose sums then overlap in time."""
    lanes = machine.current().lanes
    for start, count in pieces(floats, vectors * lanes):
        if isinstance(count, int):
            yield [(start + i, min(lanes, count - i)) for i in range(0, count, lanes)]
        else:
            for first, rest in pieces(count, lanes):
                yield [(start + first, rest)]


def fold(
    rows: View,
    run: Sequence[tuple[Index, Index]],
    initial: Value,
    combine: Callable[[Value, Value], Value],
) -> list[Value]:
    results = [Variable(initial) for _ in run]
    columns = [rows.narrow(1, *each) for each in run]
    for row in loop(rows.shape[0]):
        for result, column in zip(results, columns, strict=True):
            result.value = combine(result.value, column[row].load().astype(initial.element))
    return [result.value for result in results]


def row_sums(rows: View, element: str = FLOAT) -> Iterator[tuple[tuple[Index, Index], Value]]:
    """The start and count of each vector of columns, and its sum."""
    zero = constant(0, element, machine.current().lanes)
    for run in runs(rows.shape[1]):
        yield from zip(run, fold(rows, run, zero, Value.__add__), strict=True)
