"""How the targets are cut into tiles, and whether that takes fewer steps than direct sums.

At most two axes are transformed. Taps that one transform cannot take, because of the axis,
the stride or their number, fold into the channels.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jops.codegen import machine
from jops.codegen.control import unravel
from jops.codegen.values import FLOAT, INT16, Index, every, minimum, select
from jops.codegen.views import View
from jops.kernels.walk import Axis, Walk
from jops.kernels.winograd.matrices import POINT_COUNTS, WHOLE_POINT_COUNTS, Matrices, matrices
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div

_MOST_POINTS = 36
_MOST_DEPTH = 8192
_FLOATS_PER_CYCLE = 3
_CYCLES_PER_POINT = 7
"""To transform one vector of one point, with its share of copying."""


@dataclasses.dataclass(frozen=True)
class AxisTiling:
    """A tile has `outputs` positions, `gap` apart. A fold has `taps` taps, `period` apart."""

    axis: Axis
    outputs: int = 1
    taps: int = 1
    is_exact: bool = False

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def matrices(self) -> Matrices:
        return matrices(self.outputs, self.taps, self.is_exact)

    @property
    def _common(self) -> int:
        return math.gcd(self.axis.cell_step, self.axis.stride)

    @functools.cached_property
    def gap(self) -> int:
        return self.axis.cell_step // self._common if self.points > 1 else 1

    @functools.cached_property
    def period(self) -> int:
        return self.axis.stride // self._common if self.points > 1 else 1

    @functools.cached_property
    def run(self) -> int:
        """The positions that `gap` interleaved tiles cover."""
        return self.outputs * self.gap

    @functools.cached_property
    def folds(self) -> int:
        return self.period * ceil_div(self.axis.most_taps, self.period * self.taps)

    @property
    def spare(self) -> int | None:
        """The cells under the zeros that fill the last folds."""
        if self.points == 1 and self.axis.window.size % abs(self.axis.tap_step) == 0:
            return None
        fewest = self.axis.window.size // abs(self.axis.tap_step)
        return (self.folds * self.taps - fewest) * self.axis.cell_step

    def live_points(self, fold: Index, phase: Index) -> Index:
        """Weights are zero at the last point if their fold lacks its last tap."""
        if (
            self.points == 1
            or self.folds * self.axis.spacing * self.taps == self.axis.window.size
        ):
            return self.points
        last = self.first_tap(fold) + (self.taps - 1) * self.period
        return select(last < self.axis.taps(phase).count, self.points, self.points - 1)

    def count(self, positions: Index) -> Index:
        return positions // self.run * self.gap + minimum(positions % self.run, self.gap)

    def start(self, tile: Index) -> Index:
        return tile // self.gap * self.run + tile % self.gap

    def first_tap(self, fold: Index) -> Index:
        return fold // self.period * self.period * self.taps + fold % self.period


def is_centred(axis: Axis) -> bool:
    """Any other padding may be causal, and so may none, or more than half of the window."""
    w = axis.window
    return w.low == w.high > 0 and w.span - w.stride <= 2 * w.low < w.span


def _options(axis: Axis, is_exact: bool) -> Iterator[AxisTiling]:
    yield AxisTiling(axis)
    # The cells under a long dilation would not fit a cache.
    if (is_exact or is_centred(axis)) and axis.window.dilation <= 32 and axis.stride <= 4:
        for points in WHOLE_POINT_COUNTS if is_exact else POINT_COUNTS:
            for taps in range(2, min(points, axis.most_taps + 1)):
                yield AxisTiling(axis, points - taps + 1, taps, is_exact)


@dataclasses.dataclass(frozen=True)
class Tiling:
    walk: Walk
    axes: tuple[AxisTiling, ...]
    has_fixed_weights: bool = False

    @functools.cached_property
    def pair(self) -> tuple[int | None, int]:
        """The transformed axes. If there is only one, it is the second."""
        *others, last = (i for i, each in enumerate(self.axes) if each.points > 1)
        return (others[0] if others else None), last

    def _paired(self) -> list[AxisTiling]:
        return [AxisTiling(self.axes[0].axis) if i is None else self.axes[i] for i in self.pair]

    def matrices(self, name: str) -> list[np.ndarray]:
        return [getattr(each.matrices, name) for each in self._paired()]

    @property
    def points(self) -> Shape:
        return tuple(each.points for each in self._paired())

    @property
    def folds(self) -> Shape:
        return tuple(each.folds for each in self.axes)

    @property
    def units(self) -> Shape:
        """What the sides of a box are multiples of."""
        return (1, *(each.run for each in self.axes))

    @property
    def error_growth(self) -> float:
        return math.prod(each.matrices.error_growth for each in self.axes)

    @property
    def is_exact(self) -> bool:
        """Whether its channels are words of two bytes, which are transformed as int16."""
        return self.axes[self.pair[1]].is_exact

    @property
    def element(self) -> str:
        """That of transformed cells and weights."""
        return INT16 if self.is_exact else FLOAT

    @property
    def scale(self) -> int:
        return math.prod(each.matrices.scale for each in self.axes)

    @property
    def overflows(self) -> bool:
        """Whether some bytes would give a wrong sum. Sums wrap, and then lose some low bits."""
        cells, taps = (
            math.prod(abs(each).sum(1).max() for each in self.matrices(name))
            for name in ("cells", "taps")
        )
        largest = 255 * 128 * 2 * self.walk.depth * self.walk.most_taps
        bits = self.scale & -self.scale
        return max(255 * cells, 128 * taps) >= 2**15 or largest * bits >= 2**31

    def counts(self, sizes: Sequence[Index]) -> list[Index]:
        """The tiles along each axis of `(samples, *positions)`."""
        return [sizes[0], *(t.count(n) for t, n in zip(self.axes, sizes[1:], strict=True))]

    def rounded_up(self, box: Shape) -> Shape:
        return tuple(ceil_div(n, unit) * unit for n, unit in zip(box, self.units, strict=True))

    def tile(self, view: View, index: Sequence[Index]) -> View:
        """`(samples, *positions, ...) -> (*outputs, ...)`, less the positions past the end."""
        view = view[index[0]]
        for i, (t, number) in enumerate(zip(self.axes, index[1:], strict=True)):
            start, n = t.start(number), view.shape[i]
            is_whole = t.outputs == 1 or (isinstance(n, int) and n % t.run == 0)
            count = t.outputs if is_whole else minimum(ceil_div(n - start, t.gap), t.outputs)
            view = view.narrow(i, start, count, t.gap)
        return view

    def fold(self, view: View, number: Index, axis: int = 0) -> View:
        """Keeps one fold's taps, of the axes from `axis` on. There may be none."""
        for i, (t, fold) in enumerate(
            zip(self.axes, unravel(number, self.folds), strict=True), axis
        ):
            first, n = t.first_tap(fold), view.shape[i]
            is_whole = isinstance(n, int) and n == t.folds * t.taps
            count = t.taps if is_whole else minimum(ceil_div(n - first, t.period), t.taps)
            view = view.narrow(i, first, count, t.period)
        return view

    def live_points(self, fold: Index, phase: Sequence[Index]) -> list[Index]:
        """Along each transformed axis."""
        folds = unravel(fold, self.folds)
        return [
            1 if i is None else self.axes[i].live_points(folds[i], phase[i]) for i in self.pair
        ]

    def is_live(self, point: Index, counts: Sequence[Index]) -> Index:
        """For a point's number, and what `live_points` gave."""
        each = zip(unravel(point, self.points), counts, self.points, strict=True)
        return every(i < n for i, n, most in each if not (isinstance(n, int) and n == most))

    def cells(self, windows: View, fold: Index) -> View:
        """From a tile's `(*outputs, *taps, depth)`, the `(*points, depth)` of one fold."""
        rank = len(self.axes)
        cells = self.fold(windows, fold, rank)[*[slice(None)] * rank, *[0] * rank]
        for i, t in enumerate(self.axes):
            cells = cells.narrow(i, 0, t.points)
        return self.square(cells)

    def square(self, view: View) -> View:
        """Keeps two of the leading spatial axes: the transformed ones."""
        first, _ = self.pair
        view = view[tuple(slice(None) if i in self.pair else 0 for i in range(len(self.axes)))]
        return view if first is not None else view[None]

    def cycles(self) -> float:
        """For products, and for transforming cells, outputs and weights."""
        walk, lanes = self.walk, machine.current().lanes
        tiles, folds = math.prod(self.counts(walk.grid)), math.prod(self.folds)
        depth, width = ceil_div(walk.depth, lanes), ceil_div(walk.width, lanes)
        weights, points = (
            folds * walk.depth * width,
            math.prod((*self.points, *walk.phases, walk.groups)),
        )
        vectors = tiles * (folds * depth + width) + (
            0 if self.has_fixed_weights else 2 * weights
        )
        # Skipped points count too, since their cells are still transformed and stored.
        per_point = tiles * weights / 2 + _CYCLES_PER_POINT * vectors
        return per_point * points + self.has_fixed_weights * streaming(weights * points * lanes)


def streaming(floats: int) -> float:
    """The cycles to read packed weights, which a network's other layers have evicted."""
    return floats / _FLOATS_PER_CYCLE


@functools.lru_cache(maxsize=256)
def _cheapest(walk: Walk, has_fixed_weights: bool, _: machine.Machine) -> Tiling | None:
    is_exact = walk.geometry.dtype == np.int8
    options = [list(_options(axis, is_exact)) for axis in walk.axes]
    # More than three axes with a choice would give too many tilings to try.
    for choices in [each for each in options if len(each) > 1][:-3]:
        del choices[1:]
    tilings = []
    for axes in itertools.product(*options):
        points = [each.points for each in axes if each.points > 1]
        depth = math.prod(each.folds for each in axes) * walk.depth
        # Errors grow with the points along each axis, so only a single axis may have eight.
        is_small = len(points) == 1 or (len(points) == 2 and max(points) ** 2 <= _MOST_POINTS)
        if is_small and depth <= _MOST_DEPTH:
            tilings.append(Tiling(walk, axes, has_fixed_weights))
    fitting = (each for each in tilings if not (is_exact and each.overflows))
    return min(fitting, key=Tiling.cycles, default=None)


def cheapest(walk: Walk, has_fixed_weights: bool = False) -> Tiling | None:
    """The channels of a walk over bytes are counted in words of two."""
    return _cheapest(walk, has_fixed_weights, machine.current())
