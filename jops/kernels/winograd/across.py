"""The forward pass and the input gradient.

An item takes a box of tiles through all three stages, so that they stay in one core's cache.
"""

import functools
import math

from jops.codegen import machine
from jops.codegen.control import apart, grid, loop, numbered, unravel, when
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import Index, Value, equal, select
from jops.codegen.views import View
from jops.kernels.boxes import CACHE, Boxes, even_piece, items_for, length
from jops.kernels.direct.products import Blocking
from jops.kernels.epilogue import Epilogue, Signature
from jops.kernels.lookahead import Lookahead
from jops.kernels.operands import Operands
from jops.kernels.patch import copying_cost
from jops.kernels.tile import (
    LONGEST_SUM,
    following,
    panel_for,
    panel_of,
    panel_widths,
    product,
    rows_for,
    rows_of,
    vectors_of,
)
from jops.kernels.winograd.cells import Cells, MeasuredCells
from jops.kernels.winograd.guard import Guard
from jops.kernels.winograd.matrices import divided, reader, transform
from jops.kernels.winograd.tiling import Tiling
from jops.kernels.winograd.weights import MeasuredWeights, Weights
from jops.shapes.sizes import ceil_div

_TILES = 24
_TILES_AHEAD = 3
_MOST_TILES = 128
_MOST_TRANSFORMS_OF_WEIGHTS = 2


def _shares(tiling: Tiling, workers: int) -> tuple[Boxes, int, bool]:
    """The boxes, the channels in a panel, and whether weights are transformed once for all.

    Where there are few tiles, transformed weights are the largest array. Each item then
    takes many tiles, and transforms the weights of its own panels a block at a time.
    """
    walk, lanes = tiling.walk, machine.current().lanes
    points, depth = math.prod(tiling.points), math.prod(tiling.folds) * walk.depth
    everything = Boxes(walk.grid, walk.grid)
    panel, total = panel_for(walk.width), math.prod(tiling.counts(walk.grid))
    weights = points * depth * walk.width * math.prod(walk.phases)
    is_shared = weights <= CACHE or total > _MOST_TRANSFORMS_OF_WEIGHTS * _MOST_TILES
    if is_shared:
        most = max(_TILES, min(CACHE // 2 // (points * (depth + panel)), _MOST_TILES))
        most = max(most, 2 * _TILES * (weights > 2 * CACHE))
        items = ceil_div(items_for(tiling.cycles(), workers), walk.groups)
    else:
        panel, most, items = (
            panel_for(walk.width, 2),
            min(_MOST_TILES, 4 * CACHE // (points * depth)),
            1,
        )
    rows = rows_for(panel // lanes)

    def tiles(shape: tuple[int, ...]) -> int:
        return math.prod(tiling.counts(tiling.rounded_up(shape)))

    def cost(shape: tuple[int, ...]) -> float:
        products = ceil_div(tiles(shape), rows) * rows * points * walk.width / 2
        return products + 2 * copying_cost(walk.axes, tiling.rounded_up(shape))

    def suits(boxes: Boxes) -> bool:
        count = tiles(boxes.shape)
        return count <= max(most, _TILES) and (boxes.count >= items or count <= _TILES // 2)

    return everything.until(suits, cost, tiling.units), panel, is_shared


class _Across:
    def __init__(self, tiling: Tiling, signature: Signature) -> None:
        self.tiling, walk, lanes = tiling, tiling.walk, machine.current().lanes
        self.kernel = kernel = Kernel(
            "winograd", workers_for(tiling.cycles()), signature.has_fixed_weights
        )
        self.operands = Operands.across(kernel, walk, signature)
        self.boxes, self.panel, is_shared = _shares(tiling, kernel.workers)
        self.panels = ceil_div(walk.width, self.panel)
        channels = even_piece(walk.depth, LONGEST_SUM // 3 if is_shared else 32, lanes)
        self.weights = (Weights if tiling.is_exact else MeasuredWeights)(
            kernel, tiling, channels, self.panel
        )
        self.words, self.guard = signature.words, None
        cells = kernel, tiling, self.boxes.shape, ceil_div(walk.depth, lanes) * lanes
        if not tiling.is_exact:
            blocking = Blocking(walk, False, False, self.panel, signature)
            self.guard = Guard(
                kernel, tiling, MeasuredCells(*cells, by_length=True), blocking, self.boxes
            )
        self.cells = self.guard.cells if self.guard else Cells(*cells)

        tiles = math.prod(tiling.counts(tiling.rounded_up(self.boxes.shape)))
        self.rows = rows_of(tiles, rows_for(self.panel // lanes))
        self.passes = ceil_div(tiles, self.rows)
        """Of a register tile over a block of weights."""
        slots = self.passes * self.rows + 1
        # They are in the order of the products, since they may not fit the cache.
        pitch = ceil_div(channels, lanes) * lanes
        self.inputs = kernel.scratch((*self.weights.blocks, *tiling.points, slots, pitch))
        self.sums = kernel.scratch((*tiling.points, slots, self.panel), signature.sums)
        self.between = kernel.scratch((*tiling.points, lanes))
        self.share = ceil_div(
            self.panels, ceil_div(kernel.workers, self.boxes.count * walk.groups)
        )
        """The panels in one item. Each item transforms its cells anew, so there are few."""
        self.lookahead = Lookahead(kernel, ("weights", "targets", "cells"))
        self.shared: tuple[View, View] | None = None
        if is_shared or signature.has_fixed_weights:
            self._share_weights()
        else:
            self.block = kernel.scratch(self.weights.shape)

    def _panel_of(self, view: View, panel: Index) -> View:
        return panel_of(view, panel, self.panel, self.tiling.walk.width)

    def _share_weights(self) -> None:
        walk, weights = self.tiling.walk, self.weights
        counts = (walk.groups, *walk.phases, self.panels)
        blocks = self.kernel.prepared((*counts, *weights.blocks, *weights.shape))
        self.shared = blocks, self.kernel.prepared(counts)
        for index in self.kernel.preparing(*counts):
            group, *phase, panel = index
            taps = self._panel_of(self.operands.group(group).taps_of(phase), panel)
            weights.start()
            for fold, chunk in grid(weights.blocks):
                weights.transform(taps, fold, chunk, blocks[*index, fold, chunk])
            self.shared[1][index].set(weights.tolerance(taps.shape[-1]))

    def write(self) -> Program:
        tiling, walk, kernel = self.tiling, self.tiling.walk, self.kernel
        items = self.operands.items(kernel, self.boxes, self.panels, self.share)
        for arrays, box, group, panels, coming in items:
            self.lookahead.ask("weights")
            self.lookahead.ask("cells", self.cells.patch.region(arrays.source, coming))
            if self.guard:
                cells = self.guard.cells.read(arrays.source, box)
            else:
                cells = self.cells.patch.read(
                    arrays.source, box, padding=arrays.epilogue.padding
                )
            for phase in grid(walk.phases):
                target = arrays.targets_of(box, phase)
                windows = self.cells.patch.windows(cells, target.shape[1:-1], phase)
                tiles = tiling.counts(target.shape[:-1])
                for slot, tile in numbered(tiles):
                    self.cells.transform(
                        windows, tile, self.inputs[..., slot, :].transpose(2, 3)
                    )
                if self.guard:
                    self.guard.start()
                for panel in loop(*panels):
                    touched = arrays.epilogue.touched(self._panel_of(target, panel))
                    self.lookahead.ask("targets", *touched)
                    tolerance = self._multiply(arrays, (group, *phase, panel), math.prod(tiles))
                    for slot, tile in numbered(tiles):
                        outputs = tiling.square(tiling.tile(target, tile))
                        self._finish(self.sums[:, :, slot], outputs, arrays.epilogue, panel)
                    if self.guard:
                        self.guard.redo(
                            windows, target, arrays, (group, phase, panel), tolerance
                        )
        return kernel.finish()

    def _multiply(self, arrays: Operands, index: tuple[Index, ...], tiles: Index) -> Value:
        """One matrix product for each point. It gives the weights' tolerance."""
        weights, (_, *phase, panel) = self.weights, index
        if not self.shared:
            taps = self._panel_of(arrays.taps_of(phase), panel)
            weights.start()
        for number in loop(count := math.prod(weights.blocks)):
            fold, chunk = unravel(number, weights.blocks)
            if self.shared:
                block = self.shared[0][*index, fold, chunk]
            else:
                block = self.block
                weights.transform(taps, fold, chunk, block)
                later, *place = unravel(
                    panel * count + number + 1, (self.panels, *weights.blocks)
                )
                coming = self._panel_of(arrays.taps_of(phase), later % self.panels)
                self.lookahead.ask("weights", weights.part(coming, *place))
            start = chunk * weights.channels
            channels = length(start, weights.channels, self.tiling.walk.depth)
            inputs = self.inputs[fold, chunk][..., :channels].merge(0, 2)
            live = self.tiling.live_points(fold, phase)
            for width in panel_widths(panel * self.panel, self.panel, self.tiling.walk.width):
                for _ in apart():
                    self._multiply_block(
                        inputs[:, :tiles], block.merge(0, 2), width, equal(number, 0), live
                    )
        return self.shared[1][index].get() if self.shared else weights.tolerance(taps.shape[-1])

    def _multiply_block(
        self, inputs: View, weights: View, width: int, is_first: Index, live: list[Index]
    ) -> None:
        for point in loop(inputs.shape[0]):
            depth = select(self.tiling.is_live(point, live), inputs.shape[2], 0)
            for first in loop(0, inputs.shape[1], self.rows):
                rows = [inputs[point, first:][i, :depth][None] for i in range(self.rows)]
                totals = self.sums.merge(0, 2)[point].narrow(0, first, self.rows)
                matrix, ahead = weights[point][None], [self.lookahead.take(rows[0])]
                if self.shared:
                    ahead += following(matrix, first // self.rows, self.passes, rows[0])
                else:
                    start = _TILES_AHEAD * self.rows * self.inputs.shape[-1]
                    ahead.append(rows[0].onward(start, (1, 0), (depth, self.rows)))
                product(rows, matrix, width, self.words, ahead).add_to(totals, restart=is_first)

    def _finish(self, sums: View, outputs: View, epilogue: Epilogue, panel: Index) -> None:
        lanes, total = machine.current().lanes, self.tiling.walk.width
        first = panel * self.panel
        for start, count in vectors_of(first, length(first, self.panel, total), total):
            channels = first + start, count
            store = functools.partial(
                _store,
                self.tiling.scale,
                outputs.narrow(2, *channels),
                epilogue.narrow(*channels),
            )
            matrices = [matrix.T for matrix in self.tiling.matrices("outputs")]
            points = reader(sums.narrow(2, start, lanes))
            transform(matrices, points, store, self.between, outputs.shape[0], sums.element)


def _store(
    scale: int, outputs: View, epilogue: Epilogue, row: Index, vectors: list[Value]
) -> None:
    for j, vector in enumerate(vectors):
        for _ in when(j == 0 or j < outputs.shape[1]):
            epilogue.store([[divided(vector, scale)]], [outputs[row, j]])


def write_across(tiling: Tiling, signature: Signature) -> Program:
    return _Across(tiling, signature).write()
