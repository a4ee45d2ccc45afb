"""A formula over whole arrays, and sums of its outputs, in one pass along their rows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from jops.codegen import machine
from jops.codegen.control import Variable, loop, pieces
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.records import prefetch
from jops.codegen.values import FLOAT, INT32, Index, Value, constant, reduce_lanes, select
from jops.codegen.views import View
from jops.kernels import formulas
from jops.kernels.boxes import even_piece, items_for, length
from jops.kernels.copying import fill
from jops.kernels.partial_sums import PartialSums
from jops.shapes.formula import Formula
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div

_FLOATS_PER_ITEM = 2**16
# In bytes. A processor does not foresee loads that go across several rows.
_AHEAD = 4096
_TOGETHER, _FEWEST_ROWS, _MOST_ROWS = 4, 16, 512


@dataclasses.dataclass(frozen=True)
class Chain:
    """
    Attributes:
        grid: `(*outer, rows, channels)`.
        inputs: The shape of each, which has ones where it repeats, and its element.
        outputs: The same. Ones stand for sums. The kernel adds up either the rows or
            else the channels, and leaves the rest of the sum to its caller.
    """

    formula: Formula
    grid: Shape
    inputs: tuple[tuple[Shape, str], ...]
    outputs: tuple[tuple[Shape, str], ...]

    def cycles(self) -> float:
        whole = sum(shape == self.grid for shape, _ in (*self.inputs, *self.outputs))
        per_float = formulas.cycles(self.formula) / machine.current().lanes
        return math.prod(self.grid) * max(whole / 6, per_float)


def _repeated(view: View, grid: Shape) -> View:
    for axis, (n, size) in enumerate(zip(view.shape[:-1], grid, strict=False)):
        view = view if n == size else view.narrow(axis, 0, size, 0)
    return view


def write(chain: Chain) -> Program:
    kernel, (*outer, rows, channels) = Kernel("chain", workers_for(chain.cycles())), chain.grid
    wanted = ceil_div(items_for(chain.cycles(), kernel.workers), math.prod(outer))
    most = min(_FLOATS_PER_ITEM // channels, ceil_div(rows, wanted), _MOST_ROWS)
    height = even_piece(rows, max(most, _FEWEST_ROWS), _TOGETHER)
    count = ceil_div(rows, height)
    inputs = [_repeated(kernel.input(*each), chain.grid) for each in chain.inputs]
    whole, columns, lines = {}, {}, {}
    for i, (shape, element) in enumerate(chain.outputs):
        if shape[-2] < rows:
            columns[i] = PartialSums(kernel, kernel.output((*outer, 1, channels)), count, count)
        elif shape[-1] < channels:
            lines[i] = kernel.output((*outer, rows, 1))
        else:
            whole[i] = kernel.output(chain.grid, element if shape == chain.grid else FLOAT)

    for *index, piece in kernel.parallel(*outer, count):
        totals = {i: each[piece][*index, 0] for i, each in columns.items()}
        for each in totals.values():
            fill(each)
        for first, n in _row_groups(length(piece * height, height, rows), _TOGETHER):
            at = [(*index, piece * height + first + j) for j in range(n)]
            _write_rows(
                chain,
                [[each[row] for each in inputs] for row in at],
                {i: [each[row] for row in at] for i, each in whole.items()},
                {i: [each[row] for row in at] for i, each in lines.items()},
                totals,
            )
    for sums in columns.values():
        sums.add_up()
    return kernel.finish()


def _row_groups(rows: Index, size: int) -> Iterator[tuple[Index, int]]:
    for first, count in pieces(rows, size):
        if isinstance(count, int) and count == size:
            yield first, size
        else:
            for row in loop(count):
                yield first + row, 1


def _write_rows(
    chain: Chain,
    rows: Sequence[Sequence[View]],
    whole: dict[int, list[View]],
    lines: dict[int, list[View]],
    columns: dict[int, View],
) -> None:
    """A few rows together, which share their loads of what has one value per channel."""
    lanes, (*_, height, channels) = machine.current().lanes, chain.grid
    sums = {i: [Variable(constant(0, FLOAT, lanes)) for _ in rows] for i in lines}
    elements = [whole[i][0].element if i in whole else FLOAT for i in range(len(chain.outputs))]
    repeats = [shape[-2] < height for shape, _ in chain.inputs]
    is_read_once = [shape[-2:] == chain.grid[-2:] for shape, _ in chain.inputs]
    streams = [view for row in rows for view in itertools.compress(row, is_read_once)]
    for start, count in pieces(channels, lanes):

        def read(view: View, start: Index = start, count: int = count) -> Value:
            return (
                view.broadcast()
                if view.shape[0] < channels
                else view.narrow(0, start, count).load()
            )

        for view in streams:
            prefetch(view[start].address() + max(_AHEAD, 4 * channels * len(rows)))
        shared = [
            read(view) if each else None for view, each in zip(rows[0], repeats, strict=True)
        ]
        operands = [
            [
                read(view) if value is None else value
                for view, value in zip(row, shared, strict=True)
            ]
            for row in rows
        ]
        results = list(
            zip(
                *formulas.evaluate(chain.formula, operands, elements),
                strict=True,
            )
        )
        for i, targets in whole.items():
            for target, value in zip(targets, results[i], strict=True):
                target.narrow(0, start, count).store(value)
        for i, total in columns.items():
            total.narrow(0, start, count).add(functools.reduce(Value.__add__, results[i]))
        is_real = count == lanes or constant(tuple(range(lanes)), INT32, lanes) < count
        for i, so_far in sums.items():
            for each, value in zip(so_far, results[i], strict=True):
                each.value += select(is_real, value, 0.0)
    for i, targets in lines.items():
        for target, each in zip(targets, sums[i], strict=True):
            target.set(reduce_lanes(each.value, Value.__add__))
