"""The cells that each target of a pool reads, along one axis."""

import dataclasses
from typing import NamedTuple

from jops.codegen.values import Index, clip
from jops.kernels.walk import Axis
from jops.shapes.geometry import PoolGeometry
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Bins, PoolAxis


class Cells(NamedTuple):
    first: Index
    count: Index
    step: int


@dataclasses.dataclass(frozen=True)
class Reads:
    """A transposed one goes from the pool's result to its input."""

    window: PoolAxis
    cells: int
    targets: int
    transposed: bool

    @property
    def axis(self) -> Axis | None:
        if isinstance(self.window, Bins):
            return None
        return Axis(self.window, self.cells, self.targets, self.transposed)

    @property
    def most(self) -> int:
        """The cells of one target."""
        return min(
            self.axis.most_taps if self.axis else ceil_div(self.cells, self.targets) + 1,
            self.cells,
        )

    def of(self, target: Index) -> Cells:
        """Without padding. Adaptive bins and their transposes have the same formula."""
        if self.axis:
            taps, first = self.axis.in_data(target)
            return Cells(first, taps.count, self.axis.cell_step)
        first = target * self.cells // self.targets
        return Cells(first, ceil_div((target + 1) * self.cells, self.targets) - first, 1)

    def of_run(self, start: Index, count: Index) -> tuple[Index, Index]:
        """The first cell that `count` targets may read, and the end. Padding counts."""
        if not self.axis:
            return start * self.cells // self.targets, ceil_div(
                (start + count) * self.cells, self.targets
            )
        axis, (least, greatest) = self.axis, self.axis.shifts
        first, last = (t // axis.spacing * axis.stride for t in (start, start + count - 1))
        return first + least, last + greatest + 1

    def in_data(self, start: Index, count: Index) -> tuple[Index, Index]:
        first, end = self.of_run(start, count)
        first = clip(first, 0, self.cells)
        return first, clip(end, first, self.cells)

    def longest_run(self, count: int) -> int:
        first, end = self.of_run(0, count)
        return end - first + 2


def reads_of(g: PoolGeometry, transposed: bool = False) -> list[Reads]:
    sizes = (g.out_sizes, g.sizes) if transposed else (g.sizes, g.out_sizes)
    return [Reads(*each, transposed) for each in zip(g.windows, *sizes, strict=True)]
