"""Tiles of neighbouring targets along the last axis, which share the cells that they read."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jops.codegen import machine
from jops.codegen.control import loop
from jops.codegen.values import Index, maximum, minimum
from jops.kernels.boxes import even_piece
from jops.kernels.patch import Span
from jops.kernels.walk import Axis
from jops.shapes.sizes import ceil_div

_MOST_SLOTS = 14
_MOST_TAPS = 9
_MOST_EDGE_TILES = 4


def longest_spacing() -> int:
    """A tile holds every phase of a position."""
    return machine.current().registers // 4


class LineTile(NamedTuple):
    """`start` is a position. `first` is the same, if the tile may touch padding."""

    start: Index
    targets: int
    first: int | None


@dataclasses.dataclass(frozen=True)
class Lines:
    """A slot of a tile is one vector. It holds `pack` targets if their channels are few."""

    axis: Axis
    pack: int

    @property
    def taps(self) -> int:
        """How many are in registers together."""
        most = min(_MOST_TAPS, machine.current().registers // 2 - 1)
        return even_piece(self.axis.window.size, most, self.axis.spacing)

    @property
    def positions(self) -> int:
        """Those of one tile."""
        slots = min(machine.current().registers - self.taps - 2, _MOST_SLOTS)
        count = ceil_div(self.axis.positions, self.pack)
        return even_piece(count, slots // self.axis.spacing) * self.pack

    @property
    def count(self) -> int:
        return ceil_div(self.axis.positions, self.positions)

    def _plain(self, in_place: bool) -> range:
        """The tiles that are whole, and touch no padding."""
        axis, step = self.axis, self.positions * self.axis.stride
        whole = axis.targets // (self.positions * axis.spacing)
        if not in_place:
            return range(whole)
        least, greatest = axis.shifts
        end = min((axis.cells - 1 - greatest + axis.stride) // step, whole)
        first = min(max(ceil_div(-least, step), 0), self.count)
        return range(first, max(end, first))

    @property
    def can_read_in_place(self) -> bool:
        """Each tile that touches padding then gets code of its own."""
        if not self.axis.is_padded:
            return True
        is_simple = self.pack == 1 and self.taps == self.axis.window.size
        return is_simple and self.count - len(self._plain(True)) <= _MOST_EDGE_TILES

    def tiles(self, start: Index, size: Index, in_place: bool) -> Iterator[LineTile]:
        """Those of `size` positions from `start`."""
        plain, step, spacing = self._plain(in_place), self.positions, self.axis.spacing
        edges = itertools.chain(range(plain.start), range(plain.stop, self.count))
        runs = sorted([*(range(i, i + 1) for i in edges), plain], key=lambda run: run.start)
        for run in filter(None, runs):
            targets = min(step * spacing, self.axis.targets - run.start * step * spacing)
            low, high = maximum(run.start * step, start), minimum(run.stop * step, start + size)
            for position in loop(low, high, step):
                is_edge = in_place and run is not plain
                yield LineTile(position, targets, run.start * step if is_edge else None)

    def slots(self, tile: LineTile) -> list[tuple[int, int]]:
        """Each one's first target, and its count of them."""
        return [
            (i, min(self.pack, tile.targets - i)) for i in range(0, tile.targets, self.pack)
        ]

    def reads(self, span: Span, tile: LineTile, taps: int) -> dict[int, list[tuple[int, int]]]:
        """For each cell of a patch that the tile reads, the slots and the taps that do."""
        axis, readers = self.axis, collections.defaultdict(list)
        for (slot, (target, _)), tap in itertools.product(
            enumerate(self.slots(tile)), range(taps)
        ):
            position, phase = divmod(target, axis.spacing)
            if (phase + axis.window.low - tap * axis.window.dilation) % axis.spacing:
                continue
            cell = (position + (tile.first or 0)) * axis.stride + axis.shift(tap)
            if tile.first is None or 0 <= cell < axis.cells:
                readers[span.index(position, tap)].append((slot, tap))
        return dict(sorted(readers.items()))

    @property
    def products(self) -> int:
        """The vectors that one line multiplies, for one vector of channels."""
        return math.ceil(self.axis.positions / self.pack) * self.axis.window.size
