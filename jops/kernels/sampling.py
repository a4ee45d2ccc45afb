"""Weighted sums of the rows that a table lists."""

import dataclasses
from collections.abc import Sequence

from jops.codegen import machine
from jops.codegen.control import Variable, loop, pieces, when
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import (
    FLOAT,
    INDEX,
    INT32,
    constant,
    maximum,
    multiply_add,
    select,
    transposed,
)
from jops.codegen.views import View
from jops.kernels.boxes import CACHE, even_piece, items_for, length
from jops.kernels.copying import pack
from jops.shapes.sizes import ceil_div

_MOST_UNROLLED = 6
_SHORTEST_ROW = 4


@dataclasses.dataclass(frozen=True)
class Sampling:
    """From `(outer, size, inner)` to `(outer, count, inner)`.

    The cells and the weights are `(tables, count, taps)`, with one table or one for each
    outer index. A cell is below `size`, and a negative one holds zeros.
    """

    outer: int
    size: int
    count: int
    inner: int
    taps: int
    tables: int
    has_weights: bool
    element: str

    @property
    def is_across_rows(self) -> bool:
        """Short rows would waste the lanes, which then hold several outer indices instead."""
        fits = self.size * self.inner * machine.current().lanes <= CACHE
        return self.inner < _SHORTEST_ROW <= self.outer and self.tables == 1 and fits

    def cycles(self) -> float:
        vectors = ceil_div(self.inner, machine.current().lanes)
        rows = self.outer / 4 if self.is_across_rows else self.outer
        return rows * self.count * vectors * (2 + self.taps)


def write(s: Sampling) -> Program:
    kernel = Kernel("sampling", workers_for(s.cycles()))
    source = kernel.input((s.outer, s.size, s.inner), s.element)
    cells = kernel.input((s.tables, s.count, s.taps), INT32)
    weights = kernel.input((s.tables, s.count, s.taps)) if s.has_weights else None
    target = kernel.output((s.outer, s.count, s.inner), s.element)
    if s.is_across_rows:
        _across_rows(kernel, s, source, cells[0], weights and weights[0], target)
        return kernel.finish()
    wanted = ceil_div(items_for(s.cycles(), kernel.workers), s.outer)
    height = even_piece(s.count, ceil_div(s.count, wanted))
    for outer, piece in kernel.parallel(s.outer, ceil_div(s.count, height)):
        for i in loop(length(piece * height, height, s.count)):
            at = (outer if s.tables > 1 else 0, row := piece * height + i)
            _sum_rows(source[outer], cells[at], weights and weights[at], target[outer, row])
    return kernel.finish()


def _sum_rows(rows: View, cells: View, weights: View | None, target: View) -> None:
    lanes, (taps,) = machine.current().lanes, cells.shape

    def entry(tap: int) -> Sequence:
        cell = cells[tap].get().astype(INDEX)
        return cell >= 0, rows[maximum(cell, 0)], weights and weights[tap].broadcast()

    unrolled = list(map(entry, range(taps))) if taps <= _MOST_UNROLLED else None
    for start, count in pieces(target.shape[0], lanes):
        total = Variable(constant(-0.0, FLOAT, lanes))
        for exists, row, weight in unrolled or map(entry, loop(taps)):
            value = select(exists, row.narrow(0, start, count).load(), 0.0)
            total.value = (
                multiply_add(value, weight, total.value) if weights else total.value + value
            )
        target.narrow(0, start, count).store(total.value)


def _across_rows(
    kernel: Kernel, s: Sampling, source: View, cells: View, weights: View | None, target: View
) -> None:
    lanes = machine.current().lanes
    before = kernel.scratch((s.size * s.inner, lanes))
    after = kernel.scratch((lanes * s.inner, lanes))
    rows, sums = (each.split(0, s.inner).merge(1, 3) for each in (before, after))
    for (block,) in kernel.parallel(ceil_div(s.outer, lanes)):
        first, height = block * lanes, length(block * lanes, lanes, s.outer)
        pack(source.merge(1, 3).narrow(0, first, height).transpose(1), before)
        for start, count in pieces(s.count, lanes):
            for i in loop(count):
                _sum_rows(rows, cells[start + i], weights and weights[start + i], sums[i])
            for column in range(0, count * s.inner, lanes):
                filled = min(lanes, count * s.inner - column)
                square = [after[column + min(i, filled - 1)].load() for i in range(lanes)]
                for i, vector in enumerate(transposed(square)):
                    for _ in when(i < height):
                        row = target.merge(1, 3)[first + i]
                        row.narrow(0, start * s.inner + column, filled).store(vector)
