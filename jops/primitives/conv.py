"""A convolution and its two gradients, whose derivatives are each other."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import Saveable
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, partial_eval

from jops.lowerings.conv import select, xla
from jops.lowerings.conv.epilogue import Epilogue, Operands
from jops.lowerings.conv.problem import Problem, bias_grad
from jops.lowerings.formulas import FLOATS
from jops.lowerings.target import Target
from jops.primitives import chain, origins
from jops.primitives.base import (
    Result,
    define,
    define_as,
    define_batching,
    mapped_size,
    merged,
    unmerged,
)
from jops.shapes.formula import IDENTITY
from jops.shapes.geometry import ConvGeometry, ConvPass

_NO_EPILOGUE = Epilogue()


def bind(
    conv_pass: ConvPass,
    *operands: jax.Array,
    geometry: ConvGeometry,
    out_dtype: np.dtype,
    implementation: str | None,
    epilogue: Epilogue = _NO_EPILOGUE,
) -> jax.Array:
    """The operands are those of the pass, and then any bias."""
    return PRIMITIVES[conv_pass].bind(
        *operands,
        geometry=geometry,
        out_dtype=out_dtype,
        implementation=implementation,
        epilogue=epilogue,
    )


def _results(
    conv_pass: ConvPass, a: ShapedArray, b: ShapedArray, *_: ShapedArray, **params: Any
) -> list[Result]:
    return [(params["geometry"].result_shape(conv_pass, a.shape, b.shape), params["out_dtype"])]


def _lower(
    conv_pass: ConvPass,
    *operands: jax.Array,
    target: Target,
    geometry: ConvGeometry,
    out_dtype: np.dtype,
    implementation: str | None,
    epilogue: Epilogue,
) -> list[jax.Array]:
    problem = Problem(conv_pass, geometry, target, out_dtype)
    return select.run(problem, implementation, epilogue, epilogue.named(operands))


def tangent(
    conv_pass: ConvPass, primals: Any, tangents: Any, *, epilogue: Epilogue, **params: Any
) -> jax.Array:
    """That of the result, given some that are not zero."""
    (a, b, *_), (da, db, *dbias) = primals, tangents
    dbias = [
        t.astype(params["geometry"].sum_dtype) for t in dbias if not isinstance(t, ad.Zero)
    ]
    linear = functools.partial(
        bind, conv_pass, epilogue=dataclasses.replace(epilogue, bias=False), **params
    )
    terms = [] if isinstance(da, ad.Zero) else [linear(da, b)]
    if not isinstance(db, ad.Zero):
        # As one step, the transpose gives the gradients of the kernel and the bias in one pass.
        terms.append(linear(a, db, *dbias, epilogue=epilogue) if dbias else linear(a, db))
    elif dbias:
        shape = params["geometry"].shape(conv_pass.result)
        terms.append(jnp.broadcast_to(dbias[0], shape).astype(params["out_dtype"]))
    return functools.reduce(lax.add, terms)


def _jvp(conv_pass: ConvPass, primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return bind(conv_pass, *primals, **params), tangent(conv_pass, primals, tangents, **params)


def _transpose(
    conv_pass: ConvPass, cotangent: Any, *operands: Any, epilogue: Epilogue, **params: Any
) -> list[Any]:
    """The cotangent of one operand is the pass that has it as its result."""
    cotangents: list[Any] = [None] * len(operands)
    if isinstance(cotangent, ad.Zero):
        return cotangents
    g, linear = (
        params["geometry"],
        [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)],
    )
    dy, params = cotangent.astype(g.dtype), params | {"out_dtype": g.dtype}
    has_both = conv_pass is ConvPass.FORWARD and epilogue.bias and {1, 2} <= set(linear)
    if has_both and cotangent.dtype == g.dtype:
        cotangents[1:3] = parameter_grads_p.bind(operands[0], dy, **params)
    for i in linear:
        if i < 2 and cotangents[i] is None:
            known = {conv_pass.result: dy, conv_pass.operands[1 - i]: operands[1 - i]}
            other = next(each for each in ConvPass if each.result == conv_pass.operands[i])
            given = list(map(known.__getitem__, other.operands))
            cotangents[i] = bind(other, *given, **params)
            if i == 0 and conv_pass is not ConvPass.KERNEL_GRAD and g.dtype in FLOATS:
                origins.note(cotangents[i], origins.OfConvolution(other, given, params))
        elif cotangents[i] is None:
            cotangents[i] = _bias_grad(cotangent, g)
        cotangents[i] = cotangents[i].astype(operands[i].aval.dtype)
    return cotangents


def _bias_grad(dy: jax.Array, g: ConvGeometry) -> jax.Array:
    if dy.dtype not in FLOATS:
        return bias_grad(dy, g)
    result = ((*[1] * (dy.ndim - 1), dy.shape[-1]), g.sum_dtype)
    return chain.bind(IDENTITY, dy.shape, [result], dy)[0].reshape(-1)


def _batch(
    conv_pass: ConvPass,
    operands: tuple[jax.Array, ...],
    axes: tuple[int | None, ...],
    *,
    geometry: ConvGeometry,
    **params: Any,
) -> tuple[jax.Array, int]:
    g, size = geometry, mapped_size(operands, axes)
    if size == 0:
        shape = (0, *g.shape(conv_pass.result))
        return lax.full_like(operands[0], 0, params["out_dtype"], shape), 0
    parameters = [1, 2] if params["epilogue"].bias else [1]
    if conv_pass is not ConvPass.KERNEL_GRAD and all(axes[i] is None for i in parameters):
        more = dataclasses.replace(g, batch=size * g.batch)
        each = enumerate(zip(operands, axes, strict=True))
        arrays = (x if i in parameters else merged(x, axis, size, 0) for i, (x, axis) in each)
        return unmerged(bind(conv_pass, *arrays, geometry=more, **params), 0, size, g.batch), 0
    # Each mapped element has a kernel of its own, as each group does.
    grouped = dataclasses.replace(
        g,
        groups=size * g.groups,
        in_channels=size * g.in_channels,
        out_channels=size * g.out_channels,
    )
    arrays = (
        merged(x, axis, size, x.ndim - 1 - (axis is not None))
        for x, axis in zip(operands, axes, strict=True)
    )
    result, last = bind(conv_pass, *arrays, geometry=grouped, **params), g.rank + 1
    return unmerged(result, last, size, g.shape(conv_pass.result)[-1]), last


def remat(
    conv_pass: ConvPass,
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
    yes, no = [True] * len(eqn.outvars), [False] * len(eqn.outvars)
    if any(unknown):
        return None, eqn, yes, yes, needed
    g = eqn.params["geometry"]
    definition = jax.make_jaxpr(
        functools.partial(
            xla.LOWERING, problem=Problem(conv_pass, g, Target("cpu"), g.sum_dtype)
        )
    )(*(jax.ShapeDtypeStruct(g.shape(name), g.dtype) for name in conv_pass.operands))
    stock = next(e for e in definition.eqns if e.primitive is jax.lax.conv_general_dilated_p)
    answers = (
        policy(e.primitive, *(v.aval for v in e.invars), **e.params) for e in (eqn, stock)
    )
    if any(answer is True or answer is Saveable for answer in answers):
        return eqn, None, no, no, []
    return eqn, eqn, no, yes, needed


def _define(conv_pass: ConvPass) -> Primitive:
    name = "conv" if conv_pass is ConvPass.FORWARD else f"conv_{conv_pass.name.lower()}"
    rule = functools.partial
    primitive = define(name, rule(_results, conv_pass), rule(_lower, conv_pass))
    ad.primitive_jvps[primitive] = rule(_jvp, conv_pass)
    ad.primitive_transposes[primitive] = rule(_transpose, conv_pass)
    define_batching(primitive, rule(_batch, conv_pass))
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule(remat, conv_pass)
    return primitive


PRIMITIVES = {conv_pass: _define(conv_pass) for conv_pass in ConvPass}


def _parameter_grads(x: jax.Array, dy: jax.Array, **params: Any) -> list[jax.Array]:
    """What `parameter_grads_p` stands for, and what its own rules fall back on."""
    return [
        bind(ConvPass.KERNEL_GRAD, x, dy, **params),
        bias_grad(dy, params["geometry"]),
    ]


def _parameter_results(x: ShapedArray, dy: ShapedArray, **params: Any) -> list[Result]:
    bias = (dy.shape[-1:], params["geometry"].sum_dtype)
    return [*_results(ConvPass.KERNEL_GRAD, x, dy, **params), bias]


def _lower_parameter_grads(
    x: jax.Array,
    dy: jax.Array,
    *,
    target: Target,
    geometry: ConvGeometry,
    out_dtype: np.dtype,
    implementation: str | None,
) -> list[jax.Array]:
    problem = Problem(ConvPass.KERNEL_GRAD, geometry, target, out_dtype)
    return select.run(problem, implementation, Epilogue(bias=True), Operands(x, dy))


parameter_grads_p = define(
    "conv_parameter_grads", _parameter_results, _lower_parameter_grads, multiple_results=True
)
define_as(parameter_grads_p, _parameter_grads)
