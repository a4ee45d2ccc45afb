"""Transforms weights, and finds how uneven a tile they can be trusted with."""

import math
from typing import Any

from jops.codegen import machine
from jops.codegen.control import Variable, grid, loop, when
from jops.codegen.kernel import Kernel
from jops.codegen.values import (
    FLOAT,
    Index,
    Value,
    constant,
    every,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    select,
)
from jops.codegen.views import View
from jops.kernels.boxes import length
from jops.kernels.copying import fill, pack
from jops.kernels.winograd.matrices import reader, transform, writer
from jops.kernels.winograd.tiling import Tiling
from jops.shapes.sizes import ceil_div

_TOLERANCE = 1e-5 / 2.0**-24 / 6
"""The error that is allowed, over the most that was seen for each unit of its estimate."""
_TRANSFORM_ROUNDINGS = 3
_MASKED_SHARE = 0.3
_ALIKE = 2.0**-13
_SMALLEST, _LARGEST = 2.0**-60, 2.0**40
_FLOAT16_STEP = 2.0**-24


class Weights:
    """A block is one fold of some `channels` of the source, for one `panel` of the target."""

    def __init__(self, kernel: Kernel, tiling: Tiling, channels: int, panel: int) -> None:
        self._tiling, self.channels, self.panel = tiling, channels, panel
        self.blocks = (math.prod(tiling.folds), ceil_div(tiling.walk.depth, channels))
        self.shape = (*tiling.points, channels + 1, panel)
        """Of a transformed block. The spare row keeps points out of each other's cache sets."""
        taps = [matrix.shape[1] for matrix in tiling.matrices("taps")]
        self._taps = kernel.scratch((*taps, channels, panel))
        self._between = kernel.scratch((*tiling.points, machine.current().lanes))

    def start(self) -> None:
        """Comes before the first block of a panel."""

    def part(self, weights: View, fold: Index, chunk: Index) -> View:
        """Those of one block."""
        first = chunk * self.channels
        channels = length(first, self.channels, self._tiling.walk.depth)
        return self._tiling.fold(weights, fold).narrow(-2, first, channels)

    def transform(self, weights: View, fold: Index, chunk: Index, target: View) -> None:
        """`weights` is `(*taps, depth, width)`, for one phase and one panel."""
        tiling, lanes = self._tiling, machine.current().lanes
        weights = self.part(weights, fold, chunk)
        channels = weights.shape[-2]
        exists = every(n > 0 for n in weights.shape[:-2])
        weights = tiling.square(weights)
        for i, j in grid(self._taps.shape[:2]):
            tap, is_real = (
                self._taps[i, j, :channels],
                exists & (i < weights.shape[0]) & (j < weights.shape[1]),
            )
            for _ in when(is_real):
                pack(weights[i, j], tap)
                self._measure(tap, weights.shape[-1])
            for _ in when(is_real ^ True):
                fill(tap)
        for channel in loop(channels):
            for start in loop(0, weights.shape[-1], lanes):
                taps, points = (
                    v[:, :, channel].narrow(2, start, lanes) for v in (self._taps, target)
                )
                transform(
                    tiling.matrices("taps"),
                    reader(taps),
                    writer(points),
                    self._between,
                    element=tiling.element,
                )

    def _measure(self, tap: View, width: Index) -> None:
        """Sees each tap of a block."""

    def tolerance(self, width: Index) -> Any:
        """Integers are exact however uneven a tile is."""
        return math.inf


class MeasuredWeights(Weights):
    """Those of floats."""

    def __init__(self, kernel: Kernel, tiling: Tiling, channels: int, panel: int) -> None:
        super().__init__(kernel, tiling, channels, panel)
        self._filters = kernel.scratch((6, panel))
        self._roundings = kernel.scratch((panel,))
        """For one block, the squares of the weights so far, summed over its steps."""

    def start(self) -> None:
        fill(self._filters)

    def transform(self, weights: View, fold: Index, chunk: Index, target: View) -> None:
        fill(self._roundings)
        super().transform(weights, fold, chunk, target)

    def _measure(self, tap: View, width: Index) -> None:
        lanes, (channels, _) = machine.current().lanes, tap.shape
        for start in loop(0, width, lanes):
            so_far = self._filters.narrow(1, start, lanes)
            total, size, square, fraction, idle, roundings, last = (
                Variable(constant(0, FLOAT, lanes)) for _ in range(7)
            )
            for channel in loop(channels):
                w = tap[channel].narrow(0, start, lanes).load()
                total.value += w
                size.value += abs(w)
                square.value = multiply_add(w, w, square.value)
                roundings.value += square.value
                fraction.value += abs(w - intrinsic("trunc", w))
                # Terms that repeat or vanish all round the same way, so their errors add up.
                novelty = minimum(abs(w), abs(w - last.value))
                idle.value += select(novelty <= size.value * _ALIKE, 1.0, 0.0)
                last.value = w
            limit = maximum(as_float(channels) * _MASKED_SHARE, 1.5)
            idle.value = select(idle.value >= limit, 1.0, 0.0)
            for i, each in enumerate((total, size, square, fraction, idle)):
                so_far[i].add(each.value)
            block = self._roundings.narrow(0, start, lanes)
            block.add(roundings.value)
            so_far[5].store(maximum(block.load(), so_far[5].load()))

    def tolerance(self, width: Index) -> Value:
        """The most that a tile's longest cell may be, over its weakest window's largest value.

        It is for the blocks since `start`, and is zero if the weights call for direct sums.
        """
        lanes, least = machine.current().lanes, Variable(math.inf)
        for start in loop(0, width, lanes):
            filters = self._filters.narrow(1, start, length(start, lanes, width))
            total, size, square, fraction, masked, worst = (filters[i].load() for i in range(6))
            # A filter that training has switched off gets zeros from being stored in float16.
            steps = size / _FLOAT16_STEP
            is_faded = (square < (16 * _FLOAT16_STEP) * size) & steps.equals(
                intrinsic("trunc", steps)
            )
            is_masked = (masked > 0) & ~is_faded
            is_exact = fraction.equals(0) | (abs(total) >= 0.999 * size) | is_masked
            is_in_range = (size > _SMALLEST) & (size < _LARGEST)
            # Each step rounds a partial sum. Whatever the cells, that is at most their length
            # times the length of the weights so far.
            others = math.prod(self.blocks) / 2 + _TRANSFORM_ROUNDINGS
            error = intrinsic("sqrt", multiply_add(square, others, worst) * self.blocks[0])
            allowed = size / error * (_TOLERANCE / self._tiling.error_growth)
            allowed = select(is_in_range & ~is_exact, allowed, 0)
            allowed = select(size.equals(0), 1e9, allowed)
            least.value = minimum(reduce_lanes(allowed, minimum), least.value)
        return least.value


def as_float(number: Index) -> Value | float:
    return number.astype(FLOAT) if isinstance(number, Value) else float(number)
