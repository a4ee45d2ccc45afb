"""Transposes a stack of matrices, a square of vectors at a time."""

from jops.codegen import machine
from jops.codegen.control import loop
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import minimum, shuffle, transposed
from jops.codegen.views import View
from jops.shapes.sizes import ceil_div

# A block's rows on both sides stay in the first-level cache.
_BLOCK = 64
_FEW = 4


def write(count: int, rows: int, columns: int, element: str) -> Program:
    lanes = machine.current().lanes
    kernel = Kernel("transposition", workers_for(count * rows * columns / 3))
    source = kernel.input((count, rows, columns), element)
    target = kernel.output((count, columns, rows), element)
    if rows <= _FEW and columns >= lanes:
        for matrix, piece in kernel.parallel(count, ceil_div(columns, _BLOCK**2)):
            first = piece * _BLOCK**2
            for column in loop(first, minimum(first + _BLOCK**2, columns), lanes):
                left = minimum(column, columns - lanes)
                _interleave(
                    source[matrix].narrow(1, left, lanes), target[matrix].narrow(0, left, lanes)
                )
        return kernel.finish()
    height, width = min(rows, lanes), min(columns, lanes)
    tall, wide = (_BLOCK**2 // min(n, _BLOCK) // lanes * lanes for n in (columns, rows))
    for matrix, i, j in kernel.parallel(count, ceil_div(rows, tall), ceil_div(columns, wide)):
        for column in loop(j * wide, minimum((j + 1) * wide, columns), width):
            for row in loop(i * tall, minimum((i + 1) * tall, rows), height):
                # A last square overlaps the one before, which stores the same values.
                top, left = minimum(row, rows - height), minimum(column, columns - width)
                lines = [
                    source[matrix, top + k].narrow(0, left, width).load() for k in range(height)
                ]
                for k, vector in enumerate(
                    transposed(lines + lines[:1] * (lanes - height))[:width]
                ):
                    target[matrix, left + k].narrow(0, top, height).store(vector)
    return kernel.finish()


def _interleave(source: View, target: View) -> None:
    """A few rows fill as many whole vectors, where a square would be mostly empty."""
    rows, lanes = source.shape
    lines = [source[min(row, rows - 1)].load() for row in range(_FEW)]
    pairs = [shuffle(lines[i], lines[i + 1], range(2 * lanes)) for i in (0, 2)]
    order = [row * lanes + lane for lane in range(lanes) for row in range(rows)]
    for i, vector in enumerate(target.merge(0, 2).vectors()):
        vector.store(shuffle(pairs[0], pairs[1], order[i * lanes : (i + 1) * lanes]))
