"""A transposition of axes that, in a training step, is a step of its own.

In a forward pass, the transpositions around channels-first layers cancel. In a training
step they do not, and XLA would fuse each into a loop that reads memory across its grain.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad

from jops.lowerings import transposition
from jops.lowerings.target import Target
from jops.primitives.base import Result, define, define_batching
from jops.shapes.layout import Shape


def inverse(permutation: Shape) -> Shape:
    return tuple(np.argsort(permutation).tolist())


def _results(x: ShapedArray, *, permutation: Shape, is_alone: bool) -> list[Result]:
    return [(tuple(x.shape[axis] for axis in permutation), x.dtype)]


def _lower(
    x: jax.Array, *, target: Target, permutation: Shape, is_alone: bool
) -> list[jax.Array]:
    return [transposition.run(x, permutation, target, is_alone)]


def _jvp(primals: Any, tangents: Any, *, permutation: Shape, is_alone: bool) -> tuple[Any, Any]:
    (x,), (tangent,) = primals, tangents
    bind = functools.partial(_primitive.bind, permutation=permutation, is_alone=True)
    return bind(x), bind(ad.instantiate_zeros(tangent))


def _transpose(cotangent: Any, _: Any, *, permutation: Shape, is_alone: bool) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    return [_primitive.bind(cotangent, permutation=inverse(permutation), is_alone=is_alone)]


def _batch(
    operands: Any, mapped: Any, *, permutation: Shape, is_alone: bool
) -> tuple[jax.Array, int]:
    (x,), (at,) = operands, mapped
    shifted = (at, *(axis + (axis >= at) for axis in permutation))
    return _primitive.bind(x, permutation=shifted, is_alone=is_alone), 0


_primitive = define("reorder", _results, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
define_batching(_primitive, _batch)


def reorder(x: jax.Array, permutation: Shape, is_alone: bool = False) -> jax.Array:
    """One that `is_alone` has no other next to it that could cancel it."""
    moves_rows = permutation[-1] == x.ndim - 1 or 1 in (x.shape[-1], x.shape[permutation[-1]])
    # The primitive has no rule for explicit sharding.
    if moves_rows or jax.typeof(x).sharding.mesh.explicit_axes:
        return x.transpose(permutation)
    return _primitive.bind(x, permutation=permutation, is_alone=is_alone)
