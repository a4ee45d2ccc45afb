"""What a pool makes of some rows of floats, a few vectors at a time.

`rows` has a `(count, floats)` view for each array, and `targets` a `(floats,)` one.
"""

import math
from collections.abc import Sequence
from typing import Any

from jops.codegen import machine
from jops.codegen.control import Variable, loop
from jops.codegen.values import (
    DOUBLE,
    FLOAT,
    INT32,
    Value,
    constant,
    maximum_or_nan,
    minimum,
    select,
    splat,
)
from jops.codegen.views import View
from jops.kernels.rows import fold, row_sums, runs
from jops.kernels.tile import LONGEST_SUM
from jops.shapes.sizes import MAX_INDEX

NO_KEY = MAX_INDEX
"""A cell's key is its position, or for a NaN its complement. Of maxima, the least wins."""


def _lowest() -> Value:
    return constant(-math.inf, FLOAT, machine.current().lanes)


def total(rows: View, target: View, most: int, divisor: float = 1) -> None:
    """There are at `most` so many rows."""
    for floats, value in row_sums(rows, FLOAT if most <= LONGEST_SUM else DOUBLE):
        target.narrow(0, *floats).store(value / divisor)


def maximum(rows: View, target: View) -> None:
    for run in runs(target.shape[0]):
        for each, value in zip(run, fold(rows, run, _lowest(), maximum_or_nan), strict=True):
            target.narrow(0, *each).store(value)


def first_maximum(rows: View, starts: View, positions: View, targets: Sequence[View]) -> None:
    """Stores maxima and their keys. A cell's position is its row's start plus its own."""
    lanes = machine.current().lanes
    for run in runs(targets[0].shape[0], machine.current().registers // 8):
        columns = [rows.narrow(1, *each) for each in run]
        best = [(Variable(_lowest()), Variable(splat(starts.get(), lanes))) for _ in run]
        for row in loop(rows.shape[0]):
            start = splat(starts[row].get(), lanes)
            for (value, key), column in zip(best, columns, strict=True):
                cell = column[row].load()
                wins = (cell > value.value) | cell.is_nan()
                value.value, key.value = (
                    select(wins, cell, value.value),
                    select(wins, start, key.value),
                )
        for each, (value, key) in zip(run, best, strict=True):
            position = key.value + positions.narrow(0, *each).load()
            position = select(value.value.is_nan(), ~position, position)
            targets[0].narrow(0, *each).store(value.value)
            targets[1].narrow(0, *each).store(select(rows.shape[0] > 0, position, NO_KEY))


def winners(rows: Sequence[View], targets: Sequence[View]) -> None:
    """From values and keys, stores maxima and their positions."""
    values, keys = rows
    for run in runs(targets[0].shape[0]):
        maxima = fold(values, run, _lowest(), maximum_or_nan)
        least: list[Any] = [Variable(constant(NO_KEY, INT32, maxima[0].lanes)) for _ in run]
        for row in loop(values.shape[0]):
            for each, peak, best in zip(run, maxima, least, strict=True):
                value, key = (view[row].narrow(0, *each).load() for view in (values, keys))
                best.value = select(
                    value.equals(peak, or_nan=True), minimum(key, best.value), best.value
                )
        for each, peak, best in zip(run, maxima, least, strict=True):
            targets[0].narrow(0, *each).store(peak)
            position = best.value ^ (best.value >> 31)
            targets[1].narrow(0, *each).store(select(best.value.equals(NO_KEY), -1, position))
