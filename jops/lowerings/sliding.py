"""Reads what one tap of a window sees, for all outputs at once."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jops.lowerings import cells
from jops.lowerings.edges import resized
from jops.lowerings.stages import staged
from jops.lowerings.taps import MOST_UNROLLED, Term
from jops.shapes.sizes import are_static
from jops.shapes.window import PoolAxis, Window

_LANES = 8
_READS_PER_COPY = 6
_READS_PER_STAGE = 30_000


def is_ragged(x: jax.Array, windows: Sequence[PoolAxis]) -> bool:
    """Whether channel rows fill vectors so badly that `in_lines` repays its copy."""
    even = [window for window in windows if isinstance(window, Window)]
    taps, channels = math.prod(window.size for window in even), x.shape[-1]
    if len(even) < len(windows) or not are_static(*x.shape[1:], taps):
        return False
    strides = math.prod(window.stride for window in even)
    padded = math.prod(map(Window.padded, even, x.shape[1:]))
    # Each tap has to find its row, and ends it with half a vector and single cells.
    halves, singles = divmod(channels % _LANES, _LANES // 2)
    wasted = 1 + halves + singles - channels % _LANES / _LANES
    rows = math.prod(x.shape[:-1]) if are_static(x.shape[0]) else math.inf
    return (
        wasted * taps / strides > _READS_PER_COPY * channels / _LANES + _READS_PER_STAGE / rows
        and even[-1].stride == 1
        and strides < taps <= MOST_UNROLLED
        and padded <= 3 * math.prod(x.shape[1:-1])
    )


def in_rows(x: jax.Array, windows: Sequence[PoolAxis], fill: Any = 0) -> Term:
    """Gives `(N, *outputs, C)` for a tap, with no copy of `x`."""
    sizes = x.shape[1:-1]
    outputs = cells.grid([v.output_size(n) for v, n in zip(windows, sizes, strict=True)])
    return lambda taps: cells.read(
        x, list(map(cells.source, windows, sizes, outputs, taps)), fill
    )


def padded_lines(x: jax.Array, windows: Sequence[Window], fill: Any = 0) -> jax.Array:
    """`x` with its padding in place, and its last two axes as one."""
    margins = [(window.low, window.high) for window in windows]
    overhangs = [(0, window.overhang) for window in windows]
    if set(margins + overhangs) == {(0, 0)}:
        return lax.collapse(x, -2)
    return staged(lambda: lax.collapse(resized(resized(x, margins, fill), overhangs, fill), -2))


def in_lines(x: jax.Array, windows: Sequence[Any], fill: Any = 0) -> Term:
    """As `in_rows`, but from `padded_lines`."""
    lines = padded_lines(x, windows, fill)

    def read(taps: Sequence[int]) -> jax.Array:
        starts = [tap * window.dilation for tap, window in zip(taps, windows, strict=True)]
        limits = [
            start + (window.output_size(n) - 1) * window.stride + 1
            for start, window, n in zip(starts, windows, x.shape[1:], strict=False)
        ]
        starts[-1] *= x.shape[-1]
        limits[-1] *= x.shape[-1]
        strides = [window.stride for window in windows]
        return lax.slice(lines, [0, *starts], [x.shape[0], *limits], [1, *strides])

    return read
