"""Cuts a grid into boxes that fit a cache and that threads can share."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jops.codegen.control import unravel
from jops.codegen.values import Index, minimum, select
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div

CACHE = 2**18
"""The floats in a core's second-level cache, on the processors that kernels are tuned for."""
_ITEMS_PER_WORKER = 12
_CYCLES_PER_ITEM = 8_000


def length(start: Index, size: Index, total: Index) -> Index:
    """That of a piece from `start`, which is a multiple of `size`. It is known if it can be."""
    if isinstance(total, int) and (total % size == 0 or total < size):
        return min(size, total)
    return minimum(size, total - start)


def even_piece(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest nearly equal pieces, in whole units unless there is one piece."""
    count = ceil_div(total, max(most // unit, 1) * unit)
    return min(ceil_div(total, count * unit) * unit, total)


def items_for(cycles: float, workers: int) -> int:
    """Enough that a thread which starts late or runs slowly holds up the others little."""
    if workers == 1:
        return 1
    return workers * int(min(max(cycles / _CYCLES_PER_ITEM / workers, 1), _ITEMS_PER_WORKER))


class Box(NamedTuple):
    starts: Sequence[Index]
    sizes: Sequence[Index]


@dataclasses.dataclass(frozen=True)
class Boxes:
    """A grid of `(samples, *positions)` in boxes of one shape, of which the last may be cut."""

    grid: Shape
    shape: Shape

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.grid, self.shape))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, number: Index) -> Box:
        starts = [i * n for i, n in zip(unravel(number, self.counts), self.shape, strict=True)]
        return Box(starts, list(map(length, starts, self.shape, self.grid)))

    def after(self, number: Index, is_wanted: Index = True) -> Box:
        """The next box. It is empty after the last, or unless it `is_wanted`."""
        starts, (samples, *sizes) = self[minimum(number + 1, self.count - 1)]
        return Box(starts, [select(is_wanted & (number + 1 < self.count), samples, 0), *sizes])

    def cut(self, cost: Callable[[Shape], float], units: Shape | None = None) -> "Boxes":
        """Smaller boxes, cut along the axis that adds least to the `cost` of them all."""
        options = []
        for axis, (n, size) in enumerate(zip(self.grid, self.shape, strict=True)):
            unit = units[axis] if units else 1
            if size > unit:
                piece = even_piece(n, ceil_div(size, unit) * 3 // 4 * unit, unit)
                options.append(
                    Boxes(self.grid, (*self.shape[:axis], piece, *self.shape[axis + 1 :]))
                )
        return min(options, key=lambda each: each.count * cost(each.shape), default=self)

    def until(
        self,
        suits: Callable[["Boxes"], bool],
        cost: Callable[[Shape], float],
        units: Shape | None = None,
    ) -> "Boxes":
        """Cuts until the boxes suit, or are single units."""
        boxes = self
        while not suits(boxes) and (smaller := boxes.cut(cost, units)) != boxes:
            boxes = smaller
        return boxes
