"""What all of the primitives share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import PartitionSpec

from jops.lowerings.target import Target
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static

_PLATFORMS = (None, "cpu", "tpu")


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """A user's stricter settings are for their code, not for index arithmetic here."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _is_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        return axes.num_devices == 1
    return all(name in axes.manual_axes or n == 1 for name, n in axes.mesh.shape.items())


def define(
    name: str,
    result: Callable[..., tuple[Shape, np.dtype]],
    lower: Callable[..., jax.Array],
) -> Primitive:
    """Makes a primitive from a shape rule and a function that takes a `target`."""
    primitive = Primitive(f"jops_{name}")
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))

    def abstract(*operands: ShapedArray, **params: Any) -> ShapedArray:
        shape, dtype = result(*operands, **params)
        # Updating an operand keeps its mesh and the axes along which it varies.
        first = operands[0]
        sharding = first.sharding.update(spec=PartitionSpec())
        return first.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    def rule(
        platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any
    ) -> Any:
        exported = ctx.module_context.lowering_parameters.for_export
        target = Target(platform, _is_one_device(ctx), exported)
        (declared,) = ctx.avals_out

        def lowered(*arrays: jax.Array) -> jax.Array:
            with standard_promotion():
                out = lower(*arrays, target=target, **params)
            # JAX does not check this, and a wrong shape gives wrong numbers.
            assert out.dtype == declared.dtype
            assert out.shape == declared.shape or not are_static(*declared.shape[1:])
            return out

        # Inside `shard_map`, loops would otherwise have to declare what varies.
        avals: Any = ctx.avals_in
        plain = [ShapedArray(each.shape, each.dtype) for each in avals]
        lower_fun = mlir.lower_fun(lowered, multiple_results=False)
        return lower_fun(ctx.replace(avals_in=plain), *operands)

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
            return primitive.bind(*operands, **params), None
        return rule(operands, axes, **params)

    batching.fancy_primitive_batchers[primitive] = batch


def mapped_size(operands: tuple[jax.Array, ...], axes: tuple[int | None, ...]) -> int:
    return next(x.shape[a] for x, a in zip(operands, axes, strict=True) if a is not None)


def merged(x: jax.Array, axis: int | None, size: int, into: int) -> jax.Array:
    """Makes the axis of a `vmap` the major part of axis `into`."""
    x = batching.bdim_at_front(x, axis, size)
    return lax.collapse(jax.numpy.moveaxis(x, 0, into), into, into + 2)


def unmerged(x: jax.Array, axis: int, size: int, rest: int) -> tuple[jax.Array, int]:
    return x.reshape(*x.shape[:axis], size, rest, *x.shape[axis + 1 :]), axis
