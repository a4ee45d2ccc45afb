"""Prefetches what a kernel will copy, read or write next, while it multiplies.

A copy has nothing to do while it waits for memory, and a product leaves the memory idle. So a
kernel lists the cache lines that it will want, and each step of a product prefetches one.
"""

from collections.abc import Sequence

from jops.codegen.control import Variable, grid, loop
from jops.codegen.kernel import Kernel
from jops.codegen.records import CACHE_LINE
from jops.codegen.storage import itemsize
from jops.codegen.values import INDEX, Index, constant, minimum, select, splat
from jops.codegen.views import View
from jops.kernels.tile import LONGEST_SUM, steps_per_turn
from jops.shapes.sizes import ceil_div

_TOGETHER = 8
# A third of a second-level cache.
_MOST_LINES = 5120


class Lookahead:
    """Named queues of lines, the most urgent first. No product has more than `steps`."""

    def __init__(self, kernel: Kernel, queues: Sequence[str], steps: int = LONGEST_SUM) -> None:
        self._queues, self._steps = queues, ceil_div(steps, _TOGETHER) * _TOGETHER
        self._lines = kernel.scratch((len(queues), _MOST_LINES + self._steps), INDEX)
        self._ranges = kernel.scratch((len(queues), 2), INDEX)

    def ask(self, name: str, *views: View) -> None:
        """Replaces a queue's lines. Each queue must be asked before an item's first product."""
        queue, count = self._queues.index(name), Variable(0)
        for view in views:
            _append(_rows_last(view), self._lines[queue], count)
        # A product that runs past the end prefetches a line that is there already.
        idle, end = splat(self._ranges.address(), _TOGETHER), count.value
        for i in loop(0, self._steps, _TOGETHER):
            self._lines[queue].narrow(0, end + i, _TOGETHER).store(idle)
        self._ranges[queue, 0].set(0)
        self._ranges[queue, 1].set(end)

    def take(self, row: View) -> View:
        """An address for each turn of a product over one `row`."""
        runs, depth, ranges = row.shape[0], row.shape[1] // steps_per_turn(), self._ranges
        queue: Index = len(self._queues) - 1
        for i in reversed(range(queue)):
            queue = select(ranges[i, 0].get() < ranges[i, 1].get(), i, queue)
        first = ranges[queue, 0].get()
        ranges[queue, 0].set(minimum(first + runs * depth, ranges[queue, 1].get()))
        return self._lines[queue][first:].unfold(0, (runs, lambda i: i * depth), (depth, 1))


def _rows_last(view: View) -> View:
    """With its longest contiguous rows along the last axis."""
    if view.strides[-1] != 1:
        view = view.transpose(*range(view.ndim - 2), -1)
    while view.ndim > 1 and isinstance(n := view.shape[-1], int) and n == view.strides[-2]:
        view = view.merge(view.ndim - 2, view.ndim)
    return view


def _append(view: View, lines: View, count: Variable) -> None:
    total = ceil_div(view.shape[-1] * itemsize(view.element), CACHE_LINE)
    offsets = constant(tuple(range(0, _TOGETHER * CACHE_LINE, CACHE_LINE)), INDEX, _TOGETHER)
    for index in grid(view.shape[:-1]):
        start = view[index].address()
        for line in loop(0, total, _TOGETHER):
            end = count.value
            lines.narrow(0, end, _TOGETHER).store(offsets + (start + line * CACHE_LINE))
            count.value = minimum(end + minimum(total - line, _TOGETHER), _MOST_LINES)
