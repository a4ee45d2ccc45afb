"""What all of the primitives share."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import PartitionSpec

from jops.lowerings.target import Target
from jops.primitives.assertions import with_room_for_windows
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static

type Result = tuple[Shape, np.dtype]

_PLATFORMS = (None, "cpu", "tpu")


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """A user's stricter settings are for their code, not for index arithmetic here."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def is_staged() -> bool:
    """Whether primitives go into a program. If not, each runs at once, though it be traced."""
    return isinstance(lax.neg(np.float32(0)), jax.core.Tracer)


def define(
    name: str,
    results: Callable[..., list[Result]],
    lower: Callable[..., list[jax.Array]],
    multiple_results: bool = False,
) -> Primitive:
    """Makes a primitive from a shape rule and a function that takes a `target`."""
    primitive = Primitive(f"jops_{name}")
    primitive.multiple_results = multiple_results
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))

    def abstract(*operands: ShapedArray, **params: Any) -> Any:
        # Updating an operand keeps its mesh and the axes along which it varies.
        first = operands[0]
        sharding = first.sharding.update(spec=PartitionSpec())
        avals = [
            first.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
            for shape, dtype in results(*operands, **params)
        ]
        return avals if multiple_results else avals[0]

    def rule(
        platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any
    ) -> Any:
        def lowered(*arrays: jax.Array) -> list[jax.Array]:
            target = Target.of_rule(platform, ctx)
            with standard_promotion(), target.as_current():
                if "geometry" in params and not are_static(*params["geometry"].sizes):
                    arrays = (with_room_for_windows(arrays[0], params["geometry"]), *arrays[1:])
                outputs = lower(*arrays, target=target, **params)
            # JAX does not check this, and a wrong shape gives wrong numbers.
            for out, declared in zip(outputs, ctx.avals_out, strict=True):
                assert out.dtype == declared.dtype
                assert out.shape == declared.shape or not are_static(*declared.shape[1:])
            return outputs

        # Inside `shard_map`, loops would otherwise have to declare what varies.
        avals: Any = ctx.avals_in
        plain = [ShapedArray(each.shape, each.dtype) for each in avals]
        return mlir.lower_fun(lowered)(ctx.replace(avals_in=plain), *operands)

    primitive.def_abstract_eval(abstract)
    for platform in _PLATFORMS:
        mlir.register_lowering(
            primitive, functools.partial(rule, platform or "gpu"), platform=platform
        )
    return primitive


def define_batching(primitive: Primitive, rule: Callable[..., tuple[Any, Any]]) -> None:
    """`rule(operands, axes, **params)` is called only if some operand is mapped."""

    def batch(_: Any, operands: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
        if all(axis is None for axis in axes):
            results = primitive.bind(*operands, **params)
            return results, [None] * len(results) if primitive.multiple_results else None
        return rule(operands, axes, **params)

    batching.fancy_primitive_batchers[primitive] = batch


def define_as(primitive: Primitive, steps: Callable[..., list[jax.Array]]) -> None:
    """For a primitive that does at once what `steps` does, and is otherwise no different.

    It is differentiated, transposed and mapped as those steps.
    """

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        moving = [not isinstance(t, ad.Zero) for t in tangents]
        partial, chosen = _of_some(functools.partial(steps, **params), primals, moving)
        return jax.jvp(partial, chosen, list(itertools.compress(tangents, moving)))

    def transpose(cotangents: Any, *operands: Any, **params: Any) -> list[Any]:
        linear = list(map(ad.is_undefined_primal, operands))
        partial, chosen = _of_some(functools.partial(steps, **params), operands, linear)
        zeros = [ad.zeros_like_aval(each.aval) for each in chosen]
        results = iter(jax.vjp(partial, *zeros)[1](list(map(ad.instantiate_zeros, cotangents))))
        return [next(results) if is_linear else None for is_linear in linear]

    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    define_batching(primitive, functools.partial(mapped_as, steps))


def mapped_as(steps: Callable[..., Any], operands: Any, axes: Any, **params: Any) -> Any:
    results = jax.vmap(functools.partial(steps, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def define_pruning(primitive: Primitive, rule: Callable[..., tuple[list[int], Any]]) -> None:
    """`rule(used, **params)` gives the operands and parameters for the `used` results."""

    def prune(used: list[bool], *arguments: Any) -> tuple[list[bool], JaxprEqn | None]:
        *_, eqn = arguments  # Newer releases of JAX pass more before it.
        if not any(used):
            return [False] * len(eqn.invars), None
        kept, params = rule(used, **eqn.params)
        smaller = eqn.replace(
            invars=[eqn.invars[i] for i in kept],
            outvars=list(itertools.compress(eqn.outvars, used)),
            params=params,
        )
        return [i in kept for i in range(len(eqn.invars))], smaller

    partial_eval.dce_rules[primitive] = prune


def _of_some(
    function: Callable[..., Any], operands: Any, chosen: list[bool]
) -> tuple[Any, list[Any]]:
    """`function` of the chosen operands alone, and those."""

    def partial(*values: Any) -> Any:
        given = iter(values)
        return function(
            *(next(given) if c else x for x, c in zip(operands, chosen, strict=True))
        )

    return partial, list(itertools.compress(operands, chosen))


def mapped_size(operands: tuple[jax.Array, ...], axes: tuple[int | None, ...]) -> int:
    return next(x.shape[a] for x, a in zip(operands, axes, strict=True) if a is not None)


def merged(x: jax.Array, axis: int | None, size: int, into: int) -> jax.Array:
    """Makes the axis of a `vmap` the major part of axis `into`."""
    x = batching.bdim_at_front(x, axis, size)
    return lax.collapse(jax.numpy.moveaxis(x, 0, into), into, into + 2)


def unmerged(x: jax.Array, axis: int, size: int, rest: int) -> jax.Array:
    return x.reshape(*x.shape[:axis], size, rest, *x.shape[axis + 1 :])
