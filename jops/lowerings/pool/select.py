"""Picks a pooling lowering by platform and shape."""

import dataclasses
import math

import jax
import numpy as np

from jops.lowerings import native
from jops.lowerings.formulas import BYTES
from jops.lowerings.pool import gathered, kernels, reduce_window
from jops.lowerings.pool.problem import Lowering
from jops.lowerings.shards import Split
from jops.lowerings.target import Target
from jops.shapes.arguments import choice
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import PoolGeometry
from jops.shapes.sizes import are_static
from jops.shapes.window import Bins

NAMES = ("separable", "gathered", "reduce_window", "xla")
_MOST_TAPS = 9
_FEWEST_GATHERED_CHANNELS = 16
_FEWEST_GATHERED_READS = 2**18


def parse_implementation(name: object) -> str | None:
    return None if name is None else choice(name, "implementation", NAMES)


def _suits_reduce_window(g: PoolGeometry, shape: tuple[int, ...]) -> bool:
    """On a CPU it is one scalar loop, which beats gathers of few or short rows."""
    if not are_static(*shape, *g.taps) or math.prod(g.taps) > _MOST_TAPS:
        return False
    windows = reduce_window.sliding_windows(g)
    # XLA gives windows that do not overlap to YNNPACK, which can drop a NaN.
    overlaps = any(
        w.stride < w.size and n > 1 for w, n in zip(windows, g.out_sizes, strict=True)
    )
    # Its gradient stores the padding.
    is_compact = all(max(w.low, w.high) <= n for w, n in zip(windows, g.sizes, strict=True))
    is_small = math.prod((*shape, *g.taps)) < _FEWEST_GATHERED_READS
    return overlaps and is_compact and (is_small or shape[-1] < _FEWEST_GATHERED_CHANNELS)


def split_of(
    step: str, x: jax.core.ShapedArray, g: PoolGeometry, target: Target
) -> Split | None:
    """How the batch is split among devices that each run a kernel on their shard."""
    split = Split.for_kernels(target, x.shape[0])
    return None if split is None or _refusal_of_kernels(step, x, g, split.local) else split


def _refusal_of_kernels(
    step: str, x: jax.core.ShapedArray, g: PoolGeometry, target: Target
) -> str | None:
    # A float holds any byte exactly.
    dtype = np.dtype(np.float32) if x.dtype in BYTES and "max_pool" in step else x.dtype
    return native.refusal(target, dtype, (*x.shape, *g.sizes, *g.taps))


def _is_dilated(g: PoolGeometry) -> bool:
    return any(window.dilation > 1 for window in reduce_window.sliding_windows(g))


def has_native_gradient(g: PoolGeometry, target: Target, lowering: Lowering) -> bool:
    """Whether a max pool's gradient is `select_and_scatter`, which is slow on others."""
    is_window = lowering.name == "reduce_window" and not g.is_global
    return (
        target.platform == "tpu" and is_window and not _is_dilated(g) and are_static(*g.sizes)
    )


def pick(
    step: str, g: PoolGeometry, x: jax.core.ShapedArray, target: Target, forced: str | None
) -> Lowering:
    """The lowering to take `step` from, for a first operand `x`."""
    reason = _refusal_of_kernels(step, x, g, target)
    if forced == "separable" and reason:
        raise ShapeError(f'`implementation` "separable" cannot run this call: {reason}.')
    if forced in (None, "separable") and not reason:
        return kernels.LOWERING
    if forced == "gathered" or any(isinstance(window, Bins) for window in g.windows):
        return gathered.LOWERING
    # A TPU has no dilated window over two arrays.
    if target.platform == "tpu" and "argmax" in step and _is_dilated(g):
        return gathered.LOWERING
    if target.platform != "cpu":
        return reduce_window.LOWERING
    if forced is not None:
        return dataclasses.replace(reduce_window.LOWERING, max_pool=reduce_window.max_with_nans)
    suits = "argmax" not in step and _suits_reduce_window(g, x.shape)
    return reduce_window.LOWERING if suits else gathered.LOWERING
