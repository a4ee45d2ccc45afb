"""A formula over a grid, with sums. Its derivatives of every order are chains too.

Each operand and each result has the rank of the grid. An operand repeats along its axes of
size 1, and a result is summed along its own. Its transposition is in `backward`.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jops.lowerings import chain
from jops.lowerings.chain import Results
from jops.primitives.base import define, define_batching, define_pruning, mapped_size
from jops.shapes import derivatives
from jops.shapes.dtypes import is_inexact
from jops.shapes.formula import Formula
from jops.shapes.layout import Shape


def bind(formula: Formula, grid: Shape, results: Results, *operands: Any) -> list[jax.Array]:
    """Operands that the formula does not read may be anything."""
    if not results:
        return []
    formula, used = formula.pruned()
    if not used:
        return chain.in_jax(formula, grid, results, [])
    arrays = (operands[i] for i in used)
    return chain_p.bind(*arrays, formula=formula, grid=grid, results=tuple(results))


def _lower(
    *operands: jax.Array, target: Any, formula: Formula, grid: Shape, results: Results
) -> Any:
    return chain.run(formula, grid, results, target, operands)


class Linear(NamedTuple):
    """What `derivatives.tangents` gives for the output `stored`."""

    formula: Formula
    moves: list[bool]
    stored: int | None


def tangent_formula(
    formula: Formula, moving: Sequence[bool], costs: Sequence[float], are_stored: Sequence[bool]
) -> Linear:
    """The one that reads least. Inputs have their `costs`, and a stored output costs 1."""

    def cost(option: Linear) -> float:
        return sum([*costs, 1][i] for i in option.formula.pruned()[1] if i <= len(costs))

    ways = [*(i for i in reversed(range(len(are_stored))) if are_stored[i]), None]
    options = (Linear(*derivatives.tangents(formula, tuple(moving), i), i) for i in ways)
    return min(options, key=cost)


def of_tangents(
    linear: Linear,
    grid: Shape,
    inputs: Sequence[Any],
    outputs: Sequence[jax.Array],
    moved: Iterable[Any],
) -> list[Any]:
    """The tangent of each of `outputs`, from those of the inputs that have `moved`."""
    formula, moves, stored = linear
    flags = [is_inexact(y.dtype) for y in itertools.compress(outputs, moves)]
    moves = [each and is_inexact(y.dtype) for y, each in zip(outputs, moves, strict=True)]
    results = [(y.shape, y.dtype) for y in itertools.compress(outputs, moves)]
    formula = formula.giving(list(itertools.compress(formula.outputs, flags)))
    tangents = iter(bind(formula, grid, results, *inputs, outputs[stored or 0], *moved))
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs)
    return [next(tangents) if each else zero for zero, each in zip(zeros, moves, strict=True)]


def _jvp(
    primals: Any, tangents: Any, *, formula: Formula, grid: Shape, results: Results
) -> Any:
    outputs = chain_p.bind(*primals, formula=formula, grid=grid, results=results)
    moving = [not isinstance(t, ad.Zero) for t in tangents]
    costs = [float(x.shape == grid) for x in primals]
    are_stored = [shape == grid and is_inexact(dtype) for shape, dtype in results]
    linear = tangent_formula(formula, moving, costs, are_stored)
    return outputs, of_tangents(
        linear, grid, primals, outputs, itertools.compress(tangents, moving)
    )


def _batch(operands: Any, axes: Any, *, formula: Formula, grid: Shape, results: Results) -> Any:
    size = mapped_size(operands, axes)
    arrays = (
        jnp.expand_dims(x, 0) if axis is None else batching.bdim_at_front(x, axis, size)
        for x, axis in zip(operands, axes, strict=True)
    )
    mapped = [((size, *shape), dtype) for shape, dtype in results]
    return bind(formula, (size, *grid), mapped, *arrays), [0] * len(results)


def _prune(used: list[bool], *, formula: Formula, grid: Shape, results: Results) -> Any:
    smaller = formula.giving(list(itertools.compress(formula.outputs, used)))
    # The results take their mesh from an operand.
    formula, kept = smaller.pruned(smaller.pruned()[1] or [0])
    return kept, {
        "formula": formula,
        "grid": grid,
        "results": tuple(itertools.compress(results, used)),
    }


chain_p = define(
    "chain", lambda *_, results, **__: list(results), _lower, multiple_results=True
)
ad.primitive_jvps[chain_p] = _jvp
define_batching(chain_p, _batch)
define_pruning(chain_p, _prune)
