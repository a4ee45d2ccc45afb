"""Direct sums for a list of pixels: the forward pass and the input gradient."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jops.codegen import machine
from jops.codegen.control import apart, grid, loop, unravel, when
from jops.codegen.kernel import Kernel
from jops.codegen.values import FLOAT, INT32, Index, equal, lane_sums, maximum, minimum, select
from jops.codegen.views import View
from jops.kernels.boxes import even_piece, length
from jops.kernels.copying import pack
from jops.kernels.epilogue import Epilogue, Signature
from jops.kernels.lookahead import Lookahead
from jops.kernels.operands import Operands
from jops.kernels.partial_sums import element_for
from jops.kernels.tile import (
    LONGEST_SUM,
    Tile,
    following,
    inner_products,
    panel_for,
    panel_of,
    panel_widths,
    product,
    rows_for,
    rows_of,
)
from jops.kernels.walk import Walk
from jops.shapes.layout import Shape
from jops.shapes.sizes import ceil_div

_SHALLOW = 32
# In floats. A larger target has left the caches since its memory was last used.
_CACHED = 2**21


def products_per_target(walk: Walk, along_depth: bool) -> float:
    """The time for one group of one target, in products of vectors."""
    lanes, taps = machine.current().lanes, walk.mean_taps
    if along_depth:
        # Adding up the lanes of a sum takes about as long as five products.
        return 1.2 * walk.width * (taps * ceil_div(walk.depth, lanes) + 5)
    # A tile that is one vector wide waits for its loads.
    return taps * walk.depth * max(ceil_div(walk.width, lanes), 1.2)


@dataclasses.dataclass(frozen=True)
class Blocking:
    """How the sum over taps and channels is cut.

    A sum runs along contiguous floats of the source, and then on to the next run.

    Attributes:
        along_depth: Whether lanes hold the source's channels, for a target with few.
        joined: Whether the taps along the last axis are one run, for a source with few.
        panel: The target's channels in one tile.
    """

    walk: Walk
    along_depth: bool
    joined: bool
    panel: int
    signature: Signature

    @classmethod
    def of(cls, walk: Walk, contiguous: bool, signature: Signature) -> "Blocking":
        """`contiguous` says that the channels of neighbouring cells can lie side by side."""
        m, last = machine.current(), walk.axes[-1]
        is_thin = products_per_target(walk, along_depth=True) < products_per_target(walk, False)
        # The lanes of a float sum of bytes would add up to more than it holds exactly.
        if is_thin and not signature.words and signature.sums == FLOAT:
            return cls(walk, True, False, even_piece(walk.width, m.registers // 8), signature)
        is_short = walk.depth < _SHALLOW and walk.depth * last.most_taps <= LONGEST_SUM
        joined = contiguous and is_short and last.cell_step == 1
        return cls(walk, False, joined, panel_for(walk.width), signature)

    @property
    def panels(self) -> int:
        return ceil_div(self.walk.width, self.panel)

    @property
    def rows(self) -> int:
        return rows_for(
            self.panel if self.along_depth else self.panel // machine.current().lanes
        )

    @property
    def channels(self) -> int:
        """Those of the source in one block."""
        return even_piece(self.walk.depth, LONGEST_SUM, machine.current().lanes)

    @property
    def run(self) -> int:
        """The most floats in one."""
        if self.along_depth:
            return ceil_div(self.channels, machine.current().lanes) * machine.current().lanes
        return self.channels * (self.walk.axes[-1].most_taps if self.joined else 1)

    @property
    def all_runs(self) -> int:
        return self.walk.most_taps // (self.walk.axes[-1].most_taps if self.joined else 1)

    @property
    def runs(self) -> int:
        """The most in one block."""
        terms = self.run // machine.current().lanes if self.along_depth else self.run
        return even_piece(self.all_runs, min(LONGEST_SUM // terms, 4 * LONGEST_SUM // self.run))

    @property
    def blocks(self) -> Shape:
        return ceil_div(self.walk.depth, self.channels), ceil_div(self.all_runs, self.runs)

    @property
    def packed_shape(self) -> Shape:
        """Of the weights of one block and one panel."""
        matrix = (self.run, self.panel)
        return (self.runs, *(matrix[::-1] if self.along_depth else matrix))


class Products:
    """The loops for up to `pixels` targets. Weights are packed as they are needed.

    After `share_weights`, a phase of its own has packed them all instead.
    """

    def __init__(
        self,
        kernel: Kernel,
        blocking: Blocking,
        pixels: int,
        lookahead: Lookahead | None = None,
    ) -> None:
        b = self._blocking = blocking
        self._lookahead = lookahead
        self._kernel, self._is_shared = kernel, False
        self._rows = b.rows if b.along_depth else rows_of(pixels, b.rows)
        self._tiles = ceil_div(pixels, self._rows)
        self._tables = [kernel.table(b.all_runs) for _ in range(2)]
        self._packed = kernel.scratch(b.packed_shape)
        self._sums = None
        if (blocks := math.prod(b.blocks)) > 1 or b.along_depth:
            slots = pixels + b.rows + machine.current().lanes
            element = element_for(blocks) if b.signature.sums == FLOAT else INT32
            self._sums = kernel.scratch((slots, b.panel), element)

    def share_weights(self, operands: Operands) -> None:
        b, walk = self._blocking, self._blocking.walk
        counts = (walk.groups, b.panels, *walk.phases)
        self._packed = self._kernel.prepared((*counts, *b.blocks, *b.packed_shape))
        self._is_shared = True
        for group, panel, *phase, chunk in self._kernel.preparing(*counts, b.blocks[0]):
            weights = self._in_runs(operands.group(group).taps_of(phase), 0, self._tables[0])
            for first in loop(0, weights.shape[0], b.runs):
                place = self._packed[group, panel, *phase, chunk, first // b.runs]
                self._pack(self._block(weights, 0, first, chunk), panel, place)

    def _in_runs(self, view: View, axis: int, table: View) -> View:
        """Makes the taps from `axis` on `(runs, taps in a run)`."""
        end = axis + self._blocking.walk.rank - self._blocking.joined
        if not self._blocking.joined:
            view = view.unfold(end - 1, (view.shape[end - 1], 1), (1, 1))
        return view.flatten(axis, end, table)

    def _block(self, view: View, axis: int, first: Index, chunk: Index) -> View:
        b = self._blocking
        view = view.narrow(axis, first, length(first, b.runs, view.shape[axis]))
        start = chunk * b.channels
        return view.narrow(axis + 2, start, length(start, b.channels, b.walk.depth))

    def _panel_of(self, weights: View, panel: Index) -> View:
        return panel_of(weights, panel, self._blocking.panel, self._blocking.walk.width)

    def _numbered(self, weights: View, number: Index, counts: Sequence[Index]) -> View:
        """A block of a panel. After the last comes the first, for the next item."""
        b = self._blocking
        panel, chunk, part = unravel(number, (b.panels, *counts))
        return self._panel_of(self._block(weights, 0, part * b.runs, chunk), panel % b.panels)

    def _pack(self, weights: View, panel: Index, place: View) -> None:
        b = self._blocking
        weights = self._panel_of(weights, panel)
        place = place.transpose(0, 2) if b.along_depth else place
        for run, tap in grid(weights.shape[:2]):
            pack(weights[run, tap], place[run, tap * b.channels :])

    def write(
        self,
        windows: View,
        target: View,
        operands: Operands,
        place: tuple[Index, Sequence[Index]],
        panels: Iterator[Index],
    ) -> None:
        """`windows` is `(pixels, *taps, depth)` and `target` is `(pixels, width)`.

        `operands` are those of one group, and `place` has that group and the phase.
        """
        b, (group, phase) = self._blocking, place
        windows = self._in_runs(windows, 1, self._tables[1])
        if not self._is_shared:
            weights = self._in_runs(operands.taps_of(phase), 0, self._tables[0])
        # A phase with no taps still stores its zeros.
        parts = 1 if b.blocks[1] == 1 else maximum(ceil_div(windows.shape[1], b.runs), 1)
        counts = (b.blocks[0], parts)
        blocks = math.prod(counts)
        for panel in panels:
            for block in loop(blocks):
                chunk, part = unravel(block, counts)
                if self._is_shared:
                    packed = self._packed[group, panel, *phase, chunk, part]
                else:
                    packed = self._packed
                    self._pack(self._block(weights, 0, part * b.runs, chunk), panel, packed)
                    if self._lookahead:
                        coming = self._numbered(weights, panel * blocks + block + 1, counts)
                        self._lookahead.ask("weights", coming)
                runs = self._block(windows, 1, part * b.runs, chunk).merge(2, 4)
                for width in panel_widths(panel * b.panel, b.panel, b.walk.width):
                    for _ in apart():
                        self._write_block(
                            runs,
                            packed,
                            target.narrow(1, panel * b.panel, width),
                            operands.epilogue.narrow(panel * b.panel, width),
                            (equal(block, 0), equal(block, blocks - 1)),
                        )

    def _ahead(self, row: View, packed: View, first: Index) -> list[View]:
        ahead = (
            following(packed, first // self._rows, self._tiles, row) if self._is_shared else []
        )
        return ahead or ([self._lookahead.take(row)] if self._lookahead else [])

    def _write_block(
        self,
        runs: View,
        packed: View,
        target: View,
        epilogue: Epilogue,
        ends: tuple[Index, Index],
    ) -> None:
        b, (pixels, width), (is_first, is_last) = self._blocking, target.shape, ends
        is_large = math.prod(b.walk.target_shape) > _CACHED and b.panels > 1
        for first in loop(0, pixels, self._rows):
            # The rows of a last tile that are not needed repeat the last pixel.
            rows = [minimum(first + i, pixels - 1) if i else first for i in range(self._rows)]
            operands = [runs[row] for row in rows], packed, width
            for _ in when(epilogue.has_whole_extras and is_last):
                epilogue.prefetch([target[row] for row in rows])
            for _ in when(is_large and is_last):
                epilogue.prefetch_onward([target[row] for row in rows], b.panel)
            sums = (
                inner_products(*operands)
                if b.along_depth
                else product(
                    *operands, b.signature.words, self._ahead(runs[first], packed, first)
                )
            )
            if self._sums is None:
                epilogue.store(sums.values(), [target[row] for row in rows])
                continue
            totals = self._sums.narrow(0, first, self._rows)
            if b.along_depth:
                _add_lanes(sums, totals, width, restart=is_first)
            else:
                sums.add_to(totals, restart=is_first)
            count = minimum(self._rows, pixels - first)
            for i in loop(select(is_last, count, 0)):
                vectors = [each.load() for each in totals[i, :width].vectors()]
                epilogue.store([vectors], [target[first + i]])


def _add_lanes(sums: Tile, totals: View, width: int, restart: Index) -> None:
    # Columns past `width` repeat the first, so that each row keeps its place.
    flat = [v for row in sums.values() for v in row + row[:1] * (totals.shape[1] - width)]
    lanes = machine.current().lanes
    for i, place in enumerate(totals.merge(0, 2).vectors()):
        place.add(lane_sums(flat[i * lanes : (i + 1) * lanes]), restart)
