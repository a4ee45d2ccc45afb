"""Weighted sums of the rows that a table lists."""

import dataclasses
from collections.abc import Sequence

from jops.codegen import machine
from jops.codegen.control import Variable, loop, pieces, when
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import (
    DOUBLE,
    FLOAT,
    INDEX,
    INT32,
    constant,
    maximum,
    multiply_add,
    select,
    splat,
    transposed,
)
from jops.codegen.views import View
from jops.kernels.boxes import CACHE, even_piece, items_for, length
from jops.kernels.copying import pack
from jops.kernels.tile import LONGEST_SUM
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div

_MOST_UNROLLED = 6
_SHORTEST_ROW = 4


@dataclasses.dataclass(frozen=True)
class Sampling:
    """From a `source` of `(outer, size, inner)` to `(outer, count, inner)`.

    The cells and the weights are a `table` of `(count, taps)`.
    """

    source: Shape
    table: Shape
    has_weights: bool
    element: str

    @property
    def is_across_rows(self) -> bool:
        """Short rows would waste the lanes, which then hold several outer indices instead."""
        outer, size, inner = self.source
        fits = size * inner * machine.current().lanes <= CACHE
        return inner < _SHORTEST_ROW <= outer and fits

    def cycles(self) -> float:
        (outer, _, inner), (count, taps) = self.source, self.table
        rows = count * (outer / 4 if self.is_across_rows else outer)
        return rows * ceil_div(inner, machine.current().lanes) * (2 + taps)


def write(s: Sampling) -> Program:
    kernel, (outer, _, inner), count = (
        Kernel("sampling", workers_for(s.cycles())),
        s.source,
        s.table[0],
    )
    source, cells = kernel.input(s.source, s.element), kernel.input(s.table, INT32)
    weights = kernel.input(s.table) if s.has_weights else None
    target = kernel.output((outer, count, inner), s.element)
    if s.is_across_rows:
        _across_rows(kernel, source, cells, weights, target)
        return kernel.finish()
    height = even_piece(
        count, ceil_div(count, ceil_div(items_for(s.cycles(), kernel.workers), outer))
    )
    for index, piece in kernel.parallel(outer, ceil_div(count, height)):
        for i in loop(length(piece * height, height, count)):
            row = piece * height + i
            sum_rows(source[index], cells[row], weights and weights[row], target[index, row])
    return kernel.finish()


def sum_rows(rows: View, cells: View, weights: View | None, target: View) -> None:
    """A cell is the index of a row, and a negative one stands for zeros."""
    (width,), (taps,) = target.shape, cells.shape
    # A wide vector would reach into a second cache line, though its lanes there are off.
    lanes = min(machine.current().lanes, max(2 ** (width - 1).bit_length(), _SHORTEST_ROW))

    element = DOUBLE if taps > LONGEST_SUM else FLOAT

    def entry(tap: int) -> Sequence:
        cell = cells[tap].get().astype(INDEX)
        return (
            cell >= 0,
            rows[maximum(cell, 0)],
            weights and splat(weights[tap].get().astype(element), lanes),
        )

    unrolled = list(map(entry, range(taps))) if taps <= _MOST_UNROLLED else None
    for start, count in pieces(width, lanes):
        total = Variable(constant(-0.0, element, lanes))
        for exists, row, weight in unrolled or map(entry, loop(taps)):
            value = select(exists, row.narrow(0, start, count).load(lanes), 0.0).astype(element)
            total.value = (
                multiply_add(value, weight, total.value) if weights else total.value + value
            )
        target.narrow(0, start, count).store(total.value)


def _across_rows(
    kernel: Kernel, source: View, cells: View, weights: View | None, target: View
) -> None:
    lanes, (outer, size, inner), outputs = (
        machine.current().lanes,
        source.shape,
        target.shape[1],
    )
    before = kernel.scratch((size * inner, lanes))
    after = kernel.scratch((lanes * inner, lanes))
    rows, sums = (each.split(0, inner).merge(1, 3) for each in (before, after))
    for (block,) in kernel.parallel(ceil_div(outer, lanes)):
        first, height = block * lanes, length(block * lanes, lanes, outer)
        pack(source.merge(1, 3).narrow(0, first, height).transpose(1), before)
        for start, count in pieces(outputs, lanes):
            for i in loop(count):
                sum_rows(rows, cells[start + i], weights and weights[start + i], sums[i])
            for column in range(0, count * inner, lanes):
                filled = min(lanes, count * inner - column)
                square = [after[column + min(i, filled - 1)].load() for i in range(lanes)]
                for i, vector in enumerate(transposed(square)):
                    for _ in when(i < height):
                        row = target.merge(1, 3)[first + i]
                        row.narrow(0, start * inner + column, filled).store(vector)
