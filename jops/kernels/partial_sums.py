"""Sums that several items contribute to.

Each part belongs to an item and not to a thread, and parts are added in their own order.
So a result does not depend on which thread ran what.
"""

import math

from jops.codegen import machine
from jops.codegen.control import Variable, loop, pieces
from jops.codegen.kernel import Kernel
from jops.codegen.values import DOUBLE, FLOAT, Index
from jops.codegen.views import View
from jops.kernels.boxes import even_piece, length

_MOST_FLOAT_STEPS = 64
_FLOATS_PER_ITEM = 2**15


def element_for(steps: int) -> str:
    """The type in which this many sums of blocks add up without drifting."""
    return FLOAT if steps <= _MOST_FLOAT_STEPS else DOUBLE


class PartialSums:
    """Shares `boxes` among `parts`. Each box adds to a part's sums `steps` times."""

    def __init__(
        self, kernel: Kernel, total: View, parts: int, boxes: int, steps: int = 1
    ) -> None:
        self.count, self._boxes, self._kernel, self._total = parts, boxes, kernel, total
        element = element_for(steps * math.ceil(boxes / parts))
        self._parts = None
        if parts > 1 or element != total.element:
            self._parts = kernel.shared((parts, *total.shape), element)

    def __getitem__(self, part: Index) -> View:
        return self._total if self._parts is None else self._parts[part]

    def boxes(self, part: Index) -> tuple[Index, Index]:
        """The first, and the end."""
        return part * self._boxes // self.count, (part + 1) * self._boxes // self.count

    def add_up(self) -> None:
        """A last phase, unless the one part is the total."""
        if self._parts is None:
            return
        total, parts = (
            self._total.merge(0, self._total.ndim),
            self._parts.merge(1, self._parts.ndim),
        )
        lanes, (size,) = machine.current().lanes, total.shape
        piece = even_piece(size, _FLOATS_PER_ITEM // self.count, lanes)
        for (item,) in self._kernel.parallel(math.ceil(size / piece)):
            for start, count in pieces(length(item * piece, piece, size), lanes):
                column = parts.narrow(1, item * piece + start, count)
                so_far = Variable(column[0].load().astype(element_for(self.count)))
                for part in loop(1, self.count):
                    so_far.value += column[part].load().astype(so_far.value.element)
                total.narrow(0, item * piece + start, count).store(so_far.value)
