"""The walk over windows, from a source array to a target array.

The forward pass walks from `x` to `y`. A transposed walk goes from `y` to `x`: its targets
fall into `stride` phases, and each phase is a plain correlation with its own share of the
taps. So no zeros are put between cells, and none are multiplied.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from jops.codegen.values import Index, clip, equal, maximum, select
from jops.shapes.geometry import ConvGeometry
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Window


class Taps(NamedTuple):
    """A run of taps, in the order of the cells that they read."""

    first: Index
    count: Index


@dataclasses.dataclass(frozen=True)
class Axis:
    """Target `position * spacing + phase` reads cell `position * stride + shift(tap)`."""

    window: Window
    cells: int
    targets: int
    transposed: bool = False

    @classmethod
    def of(cls, window: Window, n: int, transposed: bool = False) -> "Axis":
        sizes = (n, window.output_size(n))
        return cls(window, *(sizes[::-1] if transposed else sizes), transposed)

    @property
    def stride(self) -> int:
        return 1 if self.transposed else self.window.stride

    @property
    def spacing(self) -> int:
        return self.window.stride if self.transposed else 1

    @property
    def phases(self) -> int:
        return min(self.spacing, self.targets)

    @functools.cached_property
    def positions(self) -> int:
        return ceil_div(self.targets, self.spacing)

    @functools.cached_property
    def most_taps(self) -> int:
        return ceil_div(self.window.size, abs(self.tap_step))

    @property
    def tap_step(self) -> int:
        """From one tap of a phase to the next."""
        return -self.window.period if self.transposed else 1

    @functools.cached_property
    def cell_step(self) -> int:
        """Between the cells that those two read."""
        return abs(self.tap_step) * self.window.dilation // self.spacing

    def shift(self, tap: Index) -> Index:
        ahead = tap * self.window.dilation - self.window.low
        return -(ahead // self.spacing) if self.transposed else ahead

    @property
    def shifts(self) -> tuple[int, int]:
        """The least and the greatest."""
        ends = self.shift(0), self.shift(self.window.size - 1)
        return min(ends), max(ends)

    @property
    def is_padded(self) -> bool:
        least, greatest = self.shifts
        return least < 0 or (self.positions - 1) * self.stride + greatest >= self.cells

    def positions_in(self, phase: Index) -> Index:
        if self.targets % self.spacing == 0:
            return self.positions
        return ceil_div(self.targets - phase, self.spacing)

    def taps(self, phase: Index) -> Taps:
        w = self.window
        if not self.transposed:
            return Taps(0, w.size)
        common = w.stride // w.period
        inverse = pow(w.dilation // common, -1, w.period)
        least = (phase + w.low) // common % w.period * inverse % w.period
        count = (
            w.size // w.period if w.size % w.period == 0 else ceil_div(w.size - least, w.period)
        )
        last = least + (count - 1) * w.period
        return Taps(last, select(equal((phase + w.low) % common, 0), count, 0))

    def in_data(self, target: Index) -> tuple[Taps, Index]:
        """The taps of a target that fall on no padding, and the cell that the first reads."""
        taps, w = self.taps(target % self.spacing), self.window
        cell = target // self.spacing * self.stride + self.shift(taps.first)
        # A pool's last window may overhang cells that negative padding has cropped.
        cropped = min(w.high, 0) if w.overhang else 0
        if not self.is_padded and not cropped:
            return taps, cell
        end = self.cells + (0 if self.transposed else cropped)
        skipped = maximum(ceil_div(-cell, self.cell_step), 0)
        count = maximum(clip(ceil_div(end - cell, self.cell_step), 0, taps.count) - skipped, 0)
        if self.transposed and cropped:
            count = select(target < self.targets + cropped, count, 0)
        return Taps(
            taps.first + skipped * self.tap_step, count
        ), cell + skipped * self.cell_step


@dataclasses.dataclass(frozen=True)
class Walk:
    """A convolution or its input gradient. Channels are counted for one group."""

    geometry: ConvGeometry
    transposed: bool = False

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        g = self.geometry
        return tuple(
            Axis.of(*each, self.transposed) for each in zip(g.windows, g.sizes, strict=True)
        )

    @property
    def rank(self) -> int:
        return self.geometry.rank

    @property
    def groups(self) -> int:
        return self.geometry.groups

    @property
    def depth(self) -> int:
        """The channels of the source."""
        return self.geometry.group_out if self.transposed else self.geometry.group_in

    @property
    def width(self) -> int:
        """The channels of the target."""
        return self.geometry.group_in if self.transposed else self.geometry.group_out

    @property
    def grid(self) -> Shape:
        """The samples, and the positions along each axis."""
        return (self.geometry.batch, *(axis.positions for axis in self.axes))

    @property
    def phases(self) -> Shape:
        return tuple(axis.phases for axis in self.axes)

    @property
    def most_taps(self) -> int:
        return math.prod(axis.most_taps for axis in self.axes)

    @property
    def mean_taps(self) -> float:
        return math.prod(axis.window.size / axis.spacing for axis in self.axes)

    @property
    def traffic(self) -> float:
        """The cycles to read the source and write the target."""
        return (math.prod(self.source_shape) + math.prod(self.target_shape)) / 4

    @property
    def source_shape(self) -> Shape:
        return self.geometry.shape("y" if self.transposed else "x")

    @property
    def target_shape(self) -> Shape:
        return self.geometry.shape("x" if self.transposed else "y")
