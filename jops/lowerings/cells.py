"""Reads the cells under a window by index.

XLA's CPU compiler turns a gather of whole channel rows into a vectorized loop
that fuses with its consumer. So one gather pads, strides and dilates at any rank
without a copy. An index of -1 stands for a cell that does not exist.

Indices are NumPy constants where they can be, which costs no compile time, and
JAX values inside loops or along long axes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import min_dim

from jops.lowerings.edges import with_spare_cell
from jops.shapes.sizes import are_static
from jops.shapes.window import Bins, PoolAxis, Window

type Index = Any

_LONGEST_CONSTANT = 4096


def count_to(n: int) -> Index:
    if are_static(n) and n <= _LONGEST_CONSTANT:
        return np.arange(n)
    return jnp.arange(n, dtype=np.int32)


def along(index: Index, axis: int, rank: int) -> Index:
    """Lays a vector along one of `rank` axes."""
    return index.reshape([index.size if i == axis else 1 for i in range(rank)])


def grid(sizes: Sequence[int], rank: int | None = None) -> list[Index]:
    """A count along each of the last axes of `rank`."""
    rank = rank or len(sizes)
    return [along(count_to(n), axis, rank) for axis, n in enumerate(sizes, rank - len(sizes))]


def masked_index(valid: Index, index: Index) -> Index:
    """`index` where it is valid, and -1 elsewhere."""
    traced = isinstance(valid, jax.Array) or isinstance(index, jax.Array)
    return (jnp if traced else np).where(valid, index, -1)


def bin_edges(bins: Bins, n: int, output: Index) -> tuple[Index, Index]:
    return _scaled(output, n, bins.count), -_scaled(-output - 1, n, bins.count)


def within(n: int, index: Index) -> Index:
    return masked_index((index >= 0) & (index < as_index(n)), index)


def source(window: PoolAxis, n: int, output: Index, tap: Index) -> Index:
    """The cell, of `n`, that `output` reads at `tap`."""
    if isinstance(window, Bins):
        first, end = bin_edges(window, n, output)
        return masked_index(first + tap < end, first + tap)
    cell = output * as_index(window.stride) + tap * window.dilation - as_index(window.low)
    first, end = -min_dim(window.low, 0), n + min_dim(window.high, 0)
    exists = (tap < as_index(window.size)) & (output < as_index(window.output_size(n)))
    return masked_index(exists & (cell >= as_index(first)) & (cell < as_index(end)), cell)


def sources(
    windows: Sequence[PoolAxis], sizes: Sequence[int], taps: Sequence[Index]
) -> list[Index]:
    """The cells that all outputs read at a tap."""
    outputs = grid([v.output_size(n) for v, n in zip(windows, sizes, strict=True)])
    return list(map(source, windows, sizes, outputs, taps))


def output_index(window: PoolAxis, n: int, cell: Index, slot: Index) -> tuple[Index, Index]:
    """One of the `window.reach(n)` outputs that read `cell`, and its tap."""
    if isinstance(window, Bins):
        output = _scaled(cell, window.count, n) + slot
        return masked_index(output < -_scaled(-cell - 1, window.count, n), output), None
    tap = _first_tap(window, cell + as_index(window.low)) + slot * window.period
    output = (cell + as_index(window.low) - tap * window.dilation) // window.stride
    output = masked_index((output >= 0) & (source(window, n, output, tap) == cell), output)
    return output, masked_index(output >= 0, tap)


def _first_tap(window: Window, position: Index) -> Index:
    """The least tap with `tap * dilation = position` modulo the stride."""
    period, common = window.period, window.stride // window.period
    if period == 1:
        return 0
    inverse = pow(window.dilation // common, -1, period)
    phase = position // common % period
    if inverse == 1:
        return phase
    if not isinstance(phase, jax.Array):
        return phase * inverse % period
    # The product may wrap around in int32, but the remainder is small and so exact.
    return phase * inverse - _scaled(phase, inverse, period) * period


def as_index(size: int) -> Index:
    return size if are_static(size) else jnp.asarray(size, np.int32)


def _scaled(index: Index, numerator: int, denominator: int) -> Index:
    """`floor(index * numerator / denominator)`, without overflow in int32."""
    top, bottom = as_index(numerator), as_index(denominator)
    whole, rest = top // bottom, top % bottom
    if not isinstance(index, jax.Array) and are_static(numerator, denominator):
        return index * whole + index * rest // bottom
    # The float quotient is nearly right, and the remainder that corrects it is
    # small, so it is exact even where the products wrap around.
    guess = jnp.floor(index * (rest / bottom)).astype(np.int32)
    return index * whole + guess + (index * rest - guess * bottom) // bottom


def flat_index(indices: Sequence[Index], sizes: Sequence[int]) -> jax.Array:
    """The row-major position of the cells that per-axis `indices` broadcast to."""
    steps = [as_index(math.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
    terms = (i * step for i, step in zip(indices, steps, strict=True))
    return functools.reduce(jnp.add, map(_int32, terms))


def read(
    x: jax.Array,
    indices: Sequence[Index],
    fill: Any = 0,
    *,
    examples: Index = None,
    shape: Sequence[int] = (),
) -> jax.Array:
    """`(N, *spatial, C) -> (N, *broadcast(indices), C)`, with one index per axis.

    Args:
        x: The array to read.
        indices: For each spatial axis, the cells to read along it.
        fill: The value of a cell that does not exist, or None if any will do.
        examples: The examples to read, if not all.
        shape: A shape to broadcast the indices to. XLA stores a gather whose result
            is broadcast, and fuses one whose indices are.
    """
    if x.dtype.name in ("bfloat16", "float16"):
        # XLA would widen the whole array, gather from that, and narrow the result.
        bits = None if fill is None else np.array(fill, x.dtype).view(np.uint16)
        rows = read(x.view(np.uint16), indices, bits, examples=examples, shape=shape)
        return rows.view(x.dtype)
    values = gather(x, indices, examples, shape)
    doubtful = [i for i in indices if isinstance(i, jax.Array) or np.min(i) < 0]
    if examples is not None:
        doubtful.append(along(examples, 0, values.ndim - 1))
    if not doubtful or fill is None:
        return values
    mask = jnp.broadcast_to(missing(doubtful)[..., None], values.shape)
    return lax.select(mask, lax.full_like(values, np.array(fill, x.dtype)), values)


def gather(
    x: jax.Array,
    indices: Sequence[Index],
    examples: Index = None,
    shape: Sequence[int] = (),
) -> jax.Array:
    """`read` without the fill."""
    starts = list(map(_int32, indices))
    count = x.shape[0] if examples is None else examples.size
    # The batch leads the indices. As part of the slice, it would make XLA reorder
    # the result.
    shape = (count, *jnp.broadcast_shapes(tuple(shape), *(each.shape for each in starts)))
    batching = (0,) if examples is None else ()
    rows = tuple(range(len(batching), x.ndim - 1))
    indexed = tuple(range(len(batching), 1 + len(starts)))
    if examples is not None:
        starts.insert(0, along(_int32(examples), 0, len(shape)))
    return lax.gather(
        with_spare_cell(x),
        lax.concatenate(
            [jnp.broadcast_to(i[..., None], (*shape, 1)) for i in starts], len(shape)
        ),
        lax.GatherDimensionNumbers((len(shape),), rows, indexed, batching, batching),
        (*[1] * (x.ndim - 1), x.shape[-1]),
        mode="clip",
    )


def _int32(index: Index) -> Index:
    if isinstance(index, jax.Array):
        return index.astype(np.int32)
    return np.asarray(index, np.int32)


def missing(indices: Sequence[Index]) -> jax.Array:
    """Where any of the per-axis `indices` is -1."""
    return functools.reduce(jnp.bitwise_or, map(_int32, indices)) < 0
