"""Reads what one tap of a window sees, for all outputs at once."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jops.lowerings import cells
from jops.lowerings.cells import Index
from jops.lowerings.edges import resized
from jops.lowerings.stages import staged
from jops.lowerings.taps import MOST_UNROLLED, Term
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static
from jops.shapes.window import PoolAxis, Window

_LANES = 8
_READS_PER_MASK = 0.2
_READS_PER_COPY = 6
_READS_PER_STAGE = 30_000


def _can_copy(shape: Shape, windows: Sequence[PoolAxis]) -> bool:
    even = [window for window in windows if isinstance(window, Window)]
    taps = math.prod(window.size for window in even)
    if len(even) < len(windows) or not are_static(*shape[1:], taps):
        return False
    return (
        even[-1].stride == 1
        and math.prod(window.stride for window in even) < taps <= MOST_UNROLLED
        and math.prod(map(Window.padded, even, shape[1:])) <= 3 * math.prod(shape[1:-1])
    )


def _repays_copy(shape: Shape, windows: Sequence[Any], saved_per_tap: float) -> bool:
    taps_per_cell = math.prod(window.size / window.stride for window in windows)
    rows = math.prod(shape[:-1]) if are_static(shape[0]) else math.inf
    copy = _READS_PER_COPY * shape[-1] / _LANES + _READS_PER_STAGE / rows
    return saved_per_tap * taps_per_cell > copy


def is_ragged(shape: Shape, windows: Sequence[PoolAxis]) -> bool:
    """Whether channel rows fill vectors so badly that `in_lines` repays its copy."""
    if not _can_copy(shape, windows):
        return False
    # Each tap has to find its row, and ends it with half a vector and single cells.
    spare = shape[-1] % _LANES
    return _repays_copy(shape, windows, 1 + sum(divmod(spare, _LANES // 2)) - spare / _LANES)


def has_many_masks(shape: Shape, windows: Sequence[Window]) -> bool:
    """Whether `in_lines` repays its copy because no tap then tests for padding."""
    return _can_copy(shape, windows) and _repays_copy(
        shape, windows, _READS_PER_MASK * shape[-1] / _LANES
    )


def sources(windows: Sequence[PoolAxis], sizes: Shape, taps: Sequence[Index]) -> list[Index]:
    """The cells that all outputs read at a tap."""
    outputs = cells.grid([v.output_size(n) for v, n in zip(windows, sizes, strict=True)])
    return list(map(cells.source, windows, sizes, outputs, taps))


def in_rows(x: jax.Array, windows: Sequence[PoolAxis], fill: Any = 0) -> Term:
    """Gives `(N, *outputs, C)` for a tap, with no copy of `x`."""
    return lambda taps: cells.read(x, sources(windows, x.shape[1:-1], taps), fill)


def padded_lines(x: jax.Array, windows: Sequence[Window], fill: Any = 0) -> jax.Array:
    """`x` with its padding in place, and its last two axes as one."""
    margins = [(window.low, window.high) for window in windows]
    overhangs = [(0, window.overhang) for window in windows]
    if set(margins + overhangs) == {(0, 0)}:
        return lax.collapse(x, -2)
    return staged(lambda: lax.collapse(resized(resized(x, margins, fill), overhangs, fill), -2))


def line_starts(
    windows: Sequence[Window], outputs: Sequence[Index], taps: Sequence[Index], channels: int
) -> list[Index]:
    """Where `outputs` read `padded_lines` at `taps`."""
    starts = [
        output * window.stride + tap * window.dilation
        for window, output, tap in zip(windows, outputs, taps, strict=True)
    ]
    return [*starts[:-1], starts[-1] * channels]


def slices(windows: Sequence[Window], sizes: Shape, taps: Sequence[int]) -> list[slice]:
    """As `sources`, with the padding in place."""
    starts = [tap * window.dilation for tap, window in zip(taps, windows, strict=True)]
    return [
        slice(start, start + (window.output_size(n) - 1) * window.stride + 1, window.stride)
        for start, window, n in zip(starts, windows, sizes, strict=True)
    ]


def in_lines(x: jax.Array, windows: Sequence[Any], fill: Any = 0) -> Term:
    """As `in_rows`, but from `padded_lines`."""
    lines = padded_lines(x, windows, fill)

    def read(taps: Sequence[int]) -> jax.Array:
        parts = slices(windows, x.shape[1:-1], taps)
        starts, limits = [part.start for part in parts], [part.stop for part in parts]
        starts[-1] *= x.shape[-1]
        limits[-1] *= x.shape[-1]
        strides = [window.stride for window in windows]
        return lax.slice(lines, [0, *starts], [x.shape[0], *limits], [1, *strides])

    return read
