"""A convolution together with a formula of its sums, or with weights that never change."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, partial_eval

from jops.lowerings import formulas
from jops.lowerings.conv import select, zero_points
from jops.lowerings.conv.epilogue import Epilogue, Operands, is_whole
from jops.lowerings.conv.problem import Problem
from jops.lowerings.target import Target
from jops.primitives import chain, conv
from jops.primitives.base import (
    Result,
    define,
    define_as,
    define_batching,
    define_pruning,
    mapped_as,
    mapped_size,
    merged,
    unmerged,
)
from jops.shapes import derivatives
from jops.shapes.dtypes import is_inexact
from jops.shapes.formula import PRODUCT, TRANSCENDENTAL, Formula
from jops.shapes.geometry import ConvGeometry, ConvPass


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fixed:
    """Weights as a parameter. As an operand, a later transformation could replace them."""

    array: np.ndarray

    def __call__(self) -> np.ndarray:
        """JAX's caches would keep the weights of dead programs, but let go of a callable."""
        return self.array

    def __repr__(self) -> str:
        return f"Fixed({self.array.dtype}{list(self.array.shape)})"


def known(w: Any) -> np.ndarray | None:
    """The values of an array that is neither traced nor on other devices than one CPU."""
    if isinstance(w, np.ndarray):
        return w
    is_here = not isinstance(w, jax.core.Tracer) and [d.platform for d in w.devices()] == [
        "cpu"
    ]
    return np.asarray(w) if is_here else None


def bind(
    conv_pass: ConvPass,
    given: Operands,
    formula: Formula,
    dtypes: Sequence[np.dtype],
    *,
    is_partial: bool = False,
    **params: Any,
) -> list[jax.Array]:
    """`params` are those of a plain convolution. The weights may be `Fixed`."""
    formula, used = formula.pruned([0])
    given = given._replace(extras=[given.extras[i - 1] for i in used[1:]])
    has = (given.bias is not None, given.zero_point is not None)
    weights = given.b if isinstance(given.b, Fixed) else None
    return fused_p.bind(
        *(x for x in given.flat() if x is not weights),
        conv_pass=conv_pass,
        weights=weights,
        epilogue=Epilogue(*has, formula, tuple(dtypes), is_partial),
        **params,
    )


def named(operands: Sequence[Any], weights: Any, epilogue: Epilogue) -> Operands:
    return epilogue.named(
        operands if weights is None else (operands[0], weights, *operands[1:])
    )


def _results(
    *_: Any, conv_pass: ConvPass, geometry: ConvGeometry, epilogue: Epilogue, **__: Any
) -> list[Result]:
    geometry.check()
    return [(geometry.shape(conv_pass.result), dtype) for dtype in epilogue.dtypes]


def _lower(
    *operands: jax.Array,
    target: Target,
    conv_pass: ConvPass,
    weights: Fixed | None,
    epilogue: Epilogue,
    geometry: ConvGeometry,
    out_dtype: np.dtype,
    implementation: str | None,
) -> list[jax.Array]:
    problem = Problem(conv_pass, geometry, target, out_dtype, weights is not None)
    given = named(operands, weights and weights(), epilogue)
    return select.run(problem, implementation, epilogue, given)


def _steps(
    *operands: jax.Array,
    conv_pass: ConvPass,
    weights: Fixed | None,
    epilogue: Epilogue,
    **params: Any,
) -> list[jax.Array]:
    """What `fused_p` stands for."""
    (a, b, bias, zero, extras), g = (
        named(operands, weights and weights(), epilogue),
        params["geometry"],
    )
    if g.dtype == np.int8:
        a, zero = zero_points.as_bytes(a, zero, np.int8)
    plain = Epilogue(
        epilogue.bias, is_partial=params["out_dtype"] == g.dtype or epilogue.is_partial
    )
    wide = params | {"out_dtype": g.sum_dtype}
    sums = conv.bind(conv_pass, *Operands(a, b, bias).flat(), epilogue=plain, **wide)
    if zero is not None:
        sums -= zero.reshape(()) * zero_points.over_taps_in_data(zero_points.sums_of_taps(b), g)
    values = formulas.evaluate(epilogue.formula, [sums, *extras], np.float32)
    each = zip(values, epilogue.dtypes, strict=True)
    return [jnp.broadcast_to(y, sums.shape).astype(dtype) for y, dtype in each]


def _jvp(
    primals: Any,
    tangents: Any,
    *,
    conv_pass: ConvPass,
    weights: Fixed | None,
    epilogue: Epilogue,
    **params: Any,
) -> Any:
    given, formula, dtypes = (
        named(primals, weights, epilogue),
        epilogue.formula,
        epilogue.dtypes,
    )
    slopes = named(tangents, weights and ad.Zero(jax.typeof(weights.array)), epilogue)
    of_sums = Operands(*slopes[:3]).flat()
    moving = [not all(isinstance(t, ad.Zero) for t in of_sums)]
    moving += [not isinstance(t, ad.Zero) for t in slopes.extras]
    # The sums would have to be stored as well as read.
    costs = [2, *map(is_whole, given.extras)]
    linear = chain.tangent_formula(formula, moving, costs, list(map(is_inexact, dtypes)))
    run: Any = functools.partial(
        bind, conv_pass, given, is_partial=epilogue.is_partial, **params
    )
    moved = list(itertools.compress(slopes.extras, moving[1:]))
    reads_sums = 0 in linear.formula.pruned()[1]
    stores_slope = reads_sums and moving[0] and not moved and _has_costly_slope(epilogue)
    sums = None
    if reads_sums:
        stored = derivatives.with_slope(formula) if stores_slope else formula
        wide = [params["out_dtype"]]
        sums, *outputs = run(
            stored.giving([0, *stored.outputs]), (*wide, *dtypes, *wide * stores_slope)
        )
    else:
        outputs = run(formula, dtypes)
    if moving[0]:
        operands = (given.a, weights.array if weights else given.b)
        plain = Epilogue(epilogue.bias, is_partial=epilogue.is_partial)
        moved.insert(0, conv.tangent(conv_pass, operands, of_sums, epilogue=plain, **params))
    grid, slope = outputs[0].shape, outputs.pop() if stores_slope else None
    results = chain.of_tangents(linear, grid, (sums, *given.extras), outputs, moved)
    if stores_slope:
        # The sums are then pruned, unless another tangent reads them.
        (results[-1],) = chain.bind(PRODUCT, grid, [(grid, dtypes[-1])], slope, *moved)
    return outputs, results


def _has_costly_slope(epilogue: Epilogue) -> bool:
    """Whether the last result's is better stored than computed again from the sums.

    A selection must stay, since it drops a tangent that is not finite.
    """
    formula = epilogue.formula
    last, inputs = formula.giving(formula.outputs[-1:]).pruned()
    ops = {step.op for step in last.steps} - {"constant", "add", "sub", "mul", "div", "neg"}
    is_smooth = ops <= set(TRANSCENDENTAL) and is_inexact(epilogue.dtypes[-1])
    return bool(ops) and is_smooth and 0 in inputs


def _batch(operands: Any, axes: Any, **params: Any) -> Any:
    weights, epilogue, g = params["weights"], params["epilogue"], params["geometry"]
    given, size = named(operands, weights, epilogue), mapped_size(operands, axes)
    shape, first = g.shape(params["conv_pass"].result), len(operands) - len(given.extras)
    sizes = [
        x.shape if a is None else x.shape[:a] + x.shape[a + 1 :]
        for x, a in zip(operands, axes, strict=True)
    ]
    has_batch = [i == 0 or (i >= first and each == shape) for i, each in enumerate(sizes)]
    if size == 0 or any(
        a is not None and not has for a, has in zip(axes, has_batch, strict=True)
    ):
        return mapped_as(_steps, operands, axes, **params)
    each = zip(operands, axes, has_batch, strict=True)
    arrays = (merged(x, axis, size, 0) if has else x for x, axis, has in each)
    results = fused_p.bind(
        *arrays, **params | {"geometry": dataclasses.replace(g, batch=size * g.batch)}
    )
    return [unmerged(y, 0, size, g.batch) for y in results], [0] * len(results)


def _prune(used: list[bool], *, epilogue: Epilogue, **params: Any) -> Any:
    outputs = tuple(itertools.compress(epilogue.formula.outputs, used))
    dtypes = tuple(itertools.compress(epilogue.dtypes, used))
    formula, inputs = epilogue.formula.giving(outputs).pruned([0])
    first = 1 + (params["weights"] is None) + epilogue.bias + epilogue.zero_point
    smaller = dataclasses.replace(epilogue, formula=formula, dtypes=dtypes)
    return [*range(first), *(first + i - 1 for i in inputs[1:])], params | {"epilogue": smaller}


def _remat(policy: Any, unknown: Any, available: Any, eqn: Any) -> Any:
    return conv.remat(eqn.params["conv_pass"], policy, unknown, available, eqn)


fused_p = define("fused_conv", _results, _lower, multiple_results=True)
define_as(fused_p, _steps)
ad.primitive_jvps[fused_p] = _jvp
define_batching(fused_p, _batch)
define_pruning(fused_p, _prune)
partial_eval.partial_eval_jaxpr_custom_rules[fused_p] = _remat
