"""Estimates of CPU time, by which the lowerings compete.

The unit is one multiplication in a large matrix product. The constants here and in
each lowering's `cost` are fitted to timings of one map at a time, on two cores.
"""

import math

import jax

from jops.shapes.geometry import ConvGeometry
from jops.shapes.sizes import are_static, ceil_div

LIBRARY_IDLES = jax.__version_info__ < (0, 11)
"""XLA's CPU library shares only a large matrix among threads, and not a batch of them."""
NARROW = 16
"""That library takes no convolution with so few channels, both in and out."""
NEVER = math.inf
STAGE = 6.5e6
"""Starting one stage, and waking the threads for it."""
ELEMENT = 35
"""Writing one element to memory, and reading it back."""
WEIGHT = 60
"""Rearranging one element of a kernel."""


def typical_batch(g: ConvGeometry) -> int:
    return g.batch if are_static(g.batch) else 8


def outputs(g: ConvGeometry) -> int:
    """The rows of the result, counting each group's."""
    return typical_batch(g) * math.prod(g.out_sizes) * g.groups


def gathered(channels: int) -> float:
    """Finding one row of a gather, and copying it within the cache."""
    return 190 + 10 * channels


def product(depth: int, width: int, batched: bool = False) -> float:
    """One row of a matrix product, which is done 16 columns at a time."""
    width = ceil_div(width, 16) * 16
    return (1.5 if batched and LIBRARY_IDLES else 1.15) * depth * width + 9 * (depth + width)


def dtype_share(g: ConvGeometry) -> float:
    """The time of a product of operands as they are, against one in float32."""
    int8 = 0.6 if jax.__version_info__ < (0, 12) else 0.3
    return {"bfloat16": 0.55, "int8": int8}.get(g.dtype.name, 1)
