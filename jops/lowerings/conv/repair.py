"""Computes a result again if a NaN or an infinity may have spread too far in it.

That seldom runs but is always compiled, so it is the smallest program that will do: XLA's
own convolution where that is fast, and else a loop with one matrix product for each tap.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.lowerings import cells
from jops.lowerings.cells import Index
from jops.lowerings.conv import phases, xla
from jops.lowerings.conv.problem import Algorithm, Problem
from jops.lowerings.conv.products import by_group, from_groups, product
from jops.lowerings.sliding import in_rows
from jops.lowerings.stages import staged
from jops.lowerings.taps import loop_over_taps
from jops.shapes.dtypes import is_inexact
from jops.shapes.geometry import Map


def unless_finite(result: jax.Array, a: jax.Array, b: jax.Array, problem: Problem) -> jax.Array:
    if not is_inexact(result.dtype):
        return result
    directly = _smallest(problem)
    # A loop that runs at most once updates in place; a conditional would copy.
    return lax.while_loop(
        lambda state: state[1],
        lambda _: (directly(a, b, problem), jnp.asarray(False)),
        (result, ~jnp.isfinite(staged(lambda: jnp.sum(result)))),
    )[0]


def _smallest(problem: Problem) -> Algorithm:
    g = problem.geometry
    if problem.map is Map.KERNEL_GRAD:
        return _kernel_grad
    if g.groups > 1 or g.rank > 3 or g.dtype != np.float32:
        return _across
    if problem.map is Map.FORWARD:
        return xla.forward_as_laid_out
    is_direct = phases.is_direct(problem)
    return phases.input_grad_by(xla.forward_as_laid_out) if is_direct else _across


def _across(a: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry

    def term(taps: Sequence[Index]) -> jax.Array:
        weights = by_group(jnp.where(taps[0] < g.taps[0], w[tuple(taps)], 0), g.groups)
        if problem.map is Map.FORWARD:
            rows = by_group(in_rows(a, g.windows)(taps), g.groups)
            return from_groups(product(rows, weights, (-1, -2), g)).reshape(g.shape("y"))
        rows = from_groups(product(by_group(a, g.groups), weights, (-1, -1), g))
        readers = map(cells.reader_at, g.windows, g.sizes, cells.grid(g.sizes), taps)
        return cells.read(rows.reshape(*a.shape[:-1], g.in_channels), list(readers))

    return loop_over_taps(term, g.taps, jnp.zeros(g.shape(problem.map.result), g.sum_dtype))


def _kernel_grad(x: jax.Array, dy: jax.Array, problem: Problem) -> jax.Array:
    g = problem.geometry

    def term(taps: jax.Array) -> jax.Array:
        rows = by_group(in_rows(x, g.windows)(list(taps)), g.groups)
        return from_groups(product(rows, by_group(dy, g.groups), (-2, -2), g))

    every_tap = np.indices(g.taps, np.int32).reshape(g.rank, -1).T
    return lax.map(term, every_tap).reshape(g.shape("w"))
