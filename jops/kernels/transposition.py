"""Transposes a stack of matrices, a square of vectors at a time."""

from jops.codegen import machine
from jops.codegen.control import loop
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import minimum, transposed
from jops.shapes.sizes import ceil_div

# A block's rows on both sides stay in the first-level cache.
_BLOCK = 64


def write(count: int, rows: int, columns: int, element: str) -> Program:
    lanes = machine.current().lanes
    kernel = Kernel("transposition", workers_for(count * rows * columns / 3))
    source = kernel.input((count, rows, columns), element)
    target = kernel.output((count, columns, rows), element)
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
