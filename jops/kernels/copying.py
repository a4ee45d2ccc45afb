"""Copies between views."""

from typing import Any

from jops.codegen import machine
from jops.codegen.control import grid, loop, pieces, when
from jops.codegen.values import select, transposed
from jops.codegen.views import View
from jops.kernels.boxes import length


def fill(target: View, value: Any = 0) -> None:
    for index in grid(target.shape[:-1]):
        for start, count in pieces(target.shape[-1], machine.current().lanes):
            target[index].narrow(0, start, count).store(value)


def copy_row(source: View, target: View, spare: bool = False) -> None:
    """With `spare`, `target` has room for a whole last vector, which ends in zeros."""
    lanes = machine.current().lanes
    for start, count in pieces(source.shape[0], lanes):
        vector = source.narrow(0, start, count).load()
        target.narrow(0, start, lanes if spare else count).store(vector)


def pack(source: View, target: View) -> None:
    """Copies a matrix whose rows or columns are contiguous, with room for whole vectors."""
    if target.strides[1] != 1:
        source, target = source.transpose(1), target.transpose(1)
    (rows, columns), lanes = source.shape, machine.current().lanes
    if source.strides[1] == 1:
        for row in loop(rows):
            copy_row(source[row], target[row], spare=True)
        return
    for column in loop(0, columns, lanes):
        width = length(column, lanes, columns)
        for row in loop(0, rows, lanes):
            height = length(row, lanes, rows)
            square = [
                source[:, column + j].narrow(0, row, select(j < width, height, 0)).load()
                for j in range(lanes)
            ]
            for i, vector in enumerate(transposed(square)):
                for _ in when(i < height):
                    target[row + i].narrow(0, column, lanes).store(vector)
