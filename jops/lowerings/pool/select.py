"""Picks a pooling lowering by platform and shape."""

import dataclasses
import math

from jops.lowerings.pool import gathered, reduce_window
from jops.lowerings.pool.problem import Lowering
from jops.lowerings.target import Target
from jops.shapes.arguments import choice
from jops.shapes.geometry import PoolGeometry
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static
from jops.shapes.window import Bins

NAMES = ("gathered", "reduce_window", "xla")
_MOST_ELEMENTS_ALONG_ONE_AXIS = 2**17
_MOST_READS_IN_ANY_FORM = 2**16
_MOST_TAPS = 9


def parse_implementation(name: object) -> str | None:
    return None if name is None else choice(name, "implementation", NAMES)


def _suits_reduce_window(g: PoolGeometry, shape: Shape) -> bool:
    """Whether it beats gathers on a CPU, where it is one loop that wakes fewer threads."""
    if not are_static(*shape, *g.taps):
        return False
    windows, taps, channels = reduce_window.sliding_windows(g), math.prod(g.taps), shape[-1]
    # Other windows go to a library that can drop a NaN.
    overlaps = any(
        w.stride < w.size and n > 1 for w, n in zip(windows, g.out_sizes, strict=True)
    )
    # Its gradient stores the padding.
    padded = math.prod(
        n + max(w.low, 0) + max(w.high, 0) for w, n in zip(windows, g.sizes, strict=True)
    )
    if not overlaps or taps > _MOST_TAPS or padded > 3 * math.prod(g.sizes):
        return False
    if taps not in g.taps or channels < 4:
        return math.prod(shape) * taps <= _MOST_READS_IN_ANY_FORM
    # Rows shorter than a vector are slow to gather, and only a stride of 1 joins them.
    is_narrow = channels < 8 and windows[-1].stride > 1
    return is_narrow or math.prod(shape) <= _MOST_ELEMENTS_ALONG_ONE_AXIS


def pick(
    algorithm: str, geometry: PoolGeometry, shape: Shape, target: Target, forced: str | None
) -> Lowering:
    """The lowering to take `algorithm` from, for a first operand of `shape`."""
    uneven = any(isinstance(window, Bins) for window in geometry.windows)
    if forced == "gathered" or (forced is None and uneven):
        return gathered.LOWERING
    if target.platform != "cpu":
        return reduce_window.LOWERING
    if forced is not None:
        return dataclasses.replace(
            reduce_window.LOWERING, maximum=reduce_window.maximum_with_nans
        )
    reduces = algorithm in ("total", "spread", "maximum")
    suits = reduces and _suits_reduce_window(geometry, shape)
    return reduce_window.LOWERING if suits else gathered.LOWERING
