"""The matrices of minimal filtering, and their products with vectors in registers."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jops.codegen.control import loop
from jops.codegen.values import FLOAT, Index, Value, multiply_add
from jops.codegen.views import View

# Infinity is one more. These round least, and most come in pairs that share their sums.
_POINTS = {
    4: (0, 1, -1),
    5: (0, 0.75, -0.75, 1.75),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
POINT_COUNTS = tuple(_POINTS)
_WHOLE_POINTS = (0, 1, -1, 2, -2)
WHOLE_POINT_COUNTS = (4, 5, 6)


class Matrices(NamedTuple):
    """`scale * y = outputs.T @ ((taps @ w) * (cells @ x))`. Each has a row for each point."""

    outputs: np.ndarray
    taps: np.ndarray
    cells: np.ndarray
    scale: int = 1

    @property
    def error_growth(self) -> float:
        """The worst output's rounding error, as a multiple of that of a direct sum."""
        sizes = np.linalg.norm(self.taps, axis=1) * np.linalg.norm(self.cells, axis=1)
        worst = np.linalg.norm(self.outputs * sizes[:, None], axis=0).max()
        return float(worst / np.sqrt(self.taps.shape[1]))


@functools.cache
def matrices(outputs: int, taps: int, are_whole: bool = False) -> Matrices:
    """By Toom and Cook: evaluate two polynomials at the points, multiply, and interpolate."""
    count = outputs + taps - 1
    if count == 1:
        return Matrices(one := np.ones((1, 1)), one, one)

    def evaluation(terms: int) -> np.ndarray:
        points = _WHOLE_POINTS[: count - 1] if are_whole else _POINTS[count]
        finite = np.vander(np.array(points, float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(count)).T
    # With a leading coefficient of 1, each row for the cells is exact in float32.
    leading = np.array([row[abs(row) > 1e-9][-1] for row in interpolation])[:, None]
    cells = np.round(interpolation / leading * 2**20) / 2**20
    if not are_whole:
        return Matrices(evaluation(outputs), evaluation(taps) * leading, cells)
    scale = math.lcm(*np.rint(1 / leading).astype(int).ravel())
    # The last point's factor is the largest, and would take the weights past 16 bits.
    last = np.where(np.arange(count)[:, None] == count - 1, scale, 1)
    weights = np.rint(evaluation(taps) * leading * scale / last)
    return Matrices(evaluation(outputs) * last, weights, cells, scale)


def divided(multiple: Value, scale: int) -> Value:
    """The quotient, of a `multiple` of `scale` that may have wrapped around."""
    shift = (scale & -scale).bit_length() - 1
    return multiple * pow(scale >> shift, -1, 2**32) >> shift


def _combination(terms: Iterable[tuple[float, Value]]) -> Value:
    (factor, first), *rest = sorted((t for t in terms if t[0]), key=lambda t: t[0] != 1)
    total = first * float(factor)
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = multiply_add(value, float(factor), total)
    return total


def _mirrored(rows: np.ndarray) -> list[int]:
    """The rows that equal the next but for the signs of their odd, or their even, entries."""
    signs = (-1.0) ** np.arange(rows.shape[1])
    return [
        i
        for i, (a, b) in enumerate(itertools.pairwise(rows))
        if rows.shape[1] > 2 and (np.allclose(a * signs, b) or np.allclose(a * signs, -b))
    ]


def _times(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """Opposite points share the sum of their even terms, and that of their odd ones."""
    if len(matrix) < len(values):
        inputs = [list(values), list(values)]
        matrix = matrix.copy()
        for i in _mirrored(matrix.T):
            pair = values[i] + values[i + 1], values[i] - values[i + 1]
            first = int(matrix[0, i] != matrix[0, i + 1])
            inputs[0][i], inputs[1][i], matrix[:, i + 1] = pair[first], pair[1 - first], 0
        return [
            _combination(zip(row, inputs[j % 2], strict=True)) for j, row in enumerate(matrix)
        ]
    results: dict[int, Value] = {}
    for i in _mirrored(matrix):
        same = np.isclose(matrix[i], matrix[i + 1])
        shared, opposite = (
            _combination(zip(matrix[i] * half, values, strict=True)) for half in (same, ~same)
        )
        results[i], results[i + 1] = shared + opposite, shared - opposite
    return [
        results[i] if i in results else _combination(zip(row, values, strict=True))
        for i, row in enumerate(matrix)
    ]


def transform(
    pair: Sequence[np.ndarray],
    read: Callable[[Index, Index], Value],
    write: Callable[[Index, list[Value]], None],
    between: View,
    rows: Index = None,
    element: str = FLOAT,
) -> None:
    """Applies one matrix along each of two axes of vectors, whose bits are those of `element`.

    `read(i, j)` gives a vector, and `write(i, vectors)` takes each of the first `rows` rows.
    Loops through the memory `between` compile far faster than the whole square in registers.
    """

    def times(matrix: np.ndarray, vectors: Iterable[Value]) -> list[Value]:
        return _times(matrix, [each.view(element) for each in vectors])

    first, second = pair
    if first.size == 1:
        write(0, times(second, (read(0, j) for j in range(second.shape[1]))))
        return
    for j in loop(second.shape[1]):
        column = [read(i, j) for i in range(first.shape[1])]
        for i, value in enumerate(times(first, column)):
            between[i, j].store(value.view(FLOAT))
    for i in loop(len(first) if rows is None else rows):
        write(i, times(second, [between[i, j].load() for j in range(second.shape[1])]))


def reader(square: View) -> Callable[[Index, Index], Value]:
    return lambda i, j: square[i, j].load()


def writer(square: View) -> Callable[[Index, list[Value]], None]:
    def write(i: Index, vectors: list[Value]) -> None:
        for j, vector in enumerate(vectors):
            square[i, j].store(vector.view(FLOAT))

    return write
