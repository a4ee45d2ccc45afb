"""A convolution and its two gradients, whose derivatives are each other."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import Saveable
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, partial_eval

from jops.lowerings.conv import select, xla
from jops.lowerings.conv.problem import Problem
from jops.lowerings.target import Target
from jops.primitives.base import define, define_batching, mapped_size, merged, unmerged
from jops.shapes.geometry import ConvGeometry, Map
from jops.shapes.layout import Shape


def _result(
    map: Map,
    a: ShapedArray,
    b: ShapedArray,
    *,
    geometry: ConvGeometry,
    out_dtype: np.dtype,
    implementation: str | None,
) -> tuple[Shape, np.dtype]:
    return geometry.result_shape(map, a.shape, b.shape), out_dtype


def _lower(
    map: Map,
    a: jax.Array,
    b: jax.Array,
    *,
    target: Target,
    geometry: ConvGeometry,
    out_dtype: np.dtype,
    implementation: str | None,
) -> jax.Array:
    return select.run(a, b, Problem(map, geometry, target, out_dtype), implementation)


def _transpose(
    map: Map, linear: int, cotangent: jax.Array, a: Any, b: Any, **params: Any
) -> jax.Array:
    """The cotangent of one operand is the map that has it as its result."""
    dtype = params["geometry"].dtype
    known = {
        map.result: cotangent.astype(dtype),
        map.operands[1 - linear]: (a, b)[1 - linear],
    }
    other = next(each for each in Map if each.result == map.operands[linear])
    operands = [known[name] for name in other.operands]
    return PRIMITIVES[other].bind(*operands, **{**params, "out_dtype": dtype})


def _batch(
    map: Map,
    operands: tuple[jax.Array, jax.Array],
    axes: tuple[int | None, int | None],
    *,
    geometry: ConvGeometry,
    **params: Any,
) -> tuple[jax.Array, int]:
    g, size, bind = geometry, mapped_size(operands, axes), PRIMITIVES[map].bind
    if size == 0:
        shape = (0, *g.shape(map.result))
        return jax.lax.full_like(operands[0], 0, params["out_dtype"], shape), 0
    if map is not Map.KERNEL_GRAD and axes[1] is None:
        more = dataclasses.replace(g, batch=size * g.batch)
        data = merged(operands[0], axes[0], size, 0)
        return unmerged(bind(data, operands[1], geometry=more, **params), 0, size, g.batch)
    # Each mapped element has a kernel of its own, as each group does.
    grouped = dataclasses.replace(
        g,
        groups=size * g.groups,
        in_channels=size * g.in_channels,
        out_channels=size * g.out_channels,
    )
    last = g.rank + 1
    a, b = (merged(x, axis, size, last) for x, axis in zip(operands, axes, strict=True))
    result = bind(a, b, geometry=grouped, **params)
    return unmerged(result, last, size, g.shape(map.result)[-1])


def _remat(
    map: Map,
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    available: Sequence[bool],
    eqn: JaxprEqn,
) -> tuple[Any, ...]:
    """Saves the result wherever a policy, such as `dots_saveable`, would save lax's.

    It gives the equations of the forward and the backward pass, whether the result is
    unknown in the first and available in the second, and the operands to save.
    """
    needed = [
        operand
        for operand, there in zip(eqn.invars, available, strict=True)
        if isinstance(operand, Var) and not there
    ]
    if any(unknown):
        return None, eqn, [True], [True], needed
    g = eqn.params["geometry"]
    definition = jax.make_jaxpr(
        functools.partial(xla.LOWERING, problem=Problem(map, g, Target("cpu"), g.sum_dtype))
    )(*(jax.ShapeDtypeStruct(g.shape(name), g.dtype) for name in map.operands))
    stock = next(e for e in definition.eqns if e.primitive is jax.lax.conv_general_dilated_p)
    answers = (
        policy(e.primitive, *(v.aval for v in e.invars), **e.params) for e in (eqn, stock)
    )
    if any(answer is True or answer is Saveable for answer in answers):
        return eqn, None, [False], [False], []
    return eqn, eqn, [False], [True], needed


def _define(map: Map) -> Any:
    name = "conv" if map is Map.FORWARD else f"conv_{map.name.lower()}"
    primitive = define(name, functools.partial(_result, map), functools.partial(_lower, map))
    ad.defbilinear(primitive, *(functools.partial(_transpose, map, i) for i in (0, 1)))
    define_batching(primitive, functools.partial(_batch, map))
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = functools.partial(_remat, map)
    return primitive


PRIMITIVES = {map: _define(map) for map in Map}
