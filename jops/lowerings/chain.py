"""Runs a formula over a grid, and sums each output over the axes that it lacks."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.codegen.storage import element_of
from jops.kernels import chain
from jops.lowerings import formulas, native
from jops.lowerings.shards import Split
from jops.lowerings.target import Target
from jops.shapes.formula import Formula
from jops.shapes.layout import Shape

Results = Sequence[tuple[Shape, np.dtype]]

_FEWEST_CHANNELS = 8
_FEWEST_FLOATS = 2**12


def in_jax(
    formula: Formula,
    grid: Shape,
    results: Results,
    operands: Sequence[jax.Array],
    dtype: Any = np.float32,
) -> list[jax.Array]:
    values = formulas.evaluate(formula, operands, dtype)
    return [
        _summed_to(jnp.broadcast_to(value, grid), shape).astype(result)
        for value, (shape, result) in zip(values, results, strict=True)
    ]


def _summed_to(x: jax.Array, shape: Shape) -> jax.Array:
    axes = [axis for axis, n in enumerate(shape) if n != x.shape[axis]]
    return x.sum(axes, np.float32, keepdims=True) if axes else x


def _suits_kernel(grid: Shape, target: Target) -> bool:
    if native.refusal(target, np.dtype(np.float32), grid):
        return False
    return grid[-1] >= _FEWEST_CHANNELS and math.prod(grid) >= _FEWEST_FLOATS


def run(
    formula: Formula,
    grid: Shape,
    results: Results,
    target: Target,
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    split = Split.for_kernels(target, grid[0])
    if split and _suits_kernel(shard := (grid[0] // split.shards, *grid[1:]), split.local):
        is_summed = [shape[0] == 1 for shape, _ in results]
        local = [
            (shape, np.dtype(np.float32)) if summed else ((shard[0], *shape[1:]), dtype)
            for (shape, dtype), summed in zip(results, is_summed, strict=True)
        ]
        values = split.run(
            lambda *arrays: run(formula, shard, local, split.local, arrays),
            operands,
            [x.shape[0] > 1 for x in operands],
            is_summed,
        )
    elif _suits_kernel(grid, target):
        values = _by_kernel(formula, grid, results, operands)
    else:
        # XLA would store an accelerator's wider values for any sum that follows.
        dtypes = {*(x.dtype for x in operands), *(dtype for _, dtype in results)}
        is_narrow = (
            target.platform != "cpu" and len(dtypes) == 1 and dtypes <= set(formulas.FLOATS)
        )
        return in_jax(
            formula, grid, results, operands, dtypes.pop() if is_narrow else np.float32
        )
    return [y.astype(dtype) for y, (_, dtype) in zip(values, results, strict=True)]


def _by_kernel(
    formula: Formula, grid: Shape, results: Results, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    merged = functools.partial(
        _merged, _runs(grid, [*(x.shape for x in operands), *(s for s, _ in results)])
    )
    description = chain.Chain(
        formula,
        merged(grid),
        tuple((merged(x.shape), element_of(x.dtype)) for x in operands),
        tuple((merged(shape), element_of(dtype)) for shape, dtype in results),
    )
    values = native.run(chain.write, (description,), *operands)
    each = zip(values, results, strict=True)
    return [_summed_to(y, merged(shape)).reshape(shape) for y, (shape, _) in each]


def _runs(grid: Shape, shapes: Sequence[Shape]) -> list[list[int]]:
    """Neighbouring axes that every array has or lacks together. The channels stay apart."""
    axes = (axis for axis, n in enumerate(grid[:-1]) if n > 1)
    alike = itertools.groupby(axes, lambda axis: [shape[axis] > 1 for shape in shapes])
    return [*([list(run) for _, run in alike] or [[]]), [len(grid) - 1]]


def _merged(runs: Sequence[Sequence[int]], shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)
