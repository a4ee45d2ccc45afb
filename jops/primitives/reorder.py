"""A transposition of axes that, in a training step, XLA runs as a step of its own.

In a forward pass, the transpositions around channels-first layers cancel. In a training
step they do not, and XLA fuses each into a loop that reads memory across its grain. Alone,
it goes to a routine that is several times faster.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad

from jops.lowerings.target import Target
from jops.primitives.base import Result, define, define_batching
from jops.shapes.layout import Shape


def inverse(permutation: Shape) -> Shape:
    return tuple(np.argsort(permutation).tolist())


def _results(x: ShapedArray, *, permutation: Shape, pin_layout: bool) -> list[Result]:
    return [(tuple(x.shape[axis] for axis in permutation), x.dtype)]


def _lower(
    x: jax.Array, *, target: Target, permutation: Shape, pin_layout: bool
) -> list[jax.Array]:
    # A constraint cannot be exported, and older partitioners gather its operand.
    if not pin_layout or target.refusal_of_native_code:
        return [x.transpose(permutation)]
    # Imported here, so that only this path breaks if JAX moves it.
    from jax.experimental.layout import Layout, with_layout_constraint

    row_major = Layout(tuple(range(x.ndim)))
    moved = with_layout_constraint(x, row_major).transpose(permutation)
    return [with_layout_constraint(moved, row_major)]


def _jvp(
    primals: Any, tangents: Any, *, permutation: Shape, pin_layout: bool
) -> tuple[Any, Any]:
    (x,), (tangent,) = primals, tangents
    bind = functools.partial(_primitive.bind, permutation=permutation, pin_layout=True)
    return bind(x), bind(ad.instantiate_zeros(tangent))


def _transpose(cotangent: Any, _: Any, *, permutation: Shape, pin_layout: bool) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    return [_primitive.bind(cotangent, permutation=inverse(permutation), pin_layout=pin_layout)]


def _batch(
    operands: Any, mapped: Any, *, permutation: Shape, pin_layout: bool
) -> tuple[jax.Array, int]:
    (x,), (at,) = operands, mapped
    shifted = (at, *(axis + (axis >= at) for axis in permutation))
    return _primitive.bind(x, permutation=shifted, pin_layout=pin_layout), 0


_primitive = define("reorder", _results, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
define_batching(_primitive, _batch)


def reorder(x: jax.Array, permutation: Shape) -> jax.Array:
    moves_rows = permutation[-1] == x.ndim - 1 or 1 in (x.shape[-1], x.shape[permutation[-1]])
    # The primitive has no rule for explicit sharding.
    if moves_rows or jax.typeof(x).sharding.mesh.explicit_axes:
        return x.transpose(permutation)
    return _primitive.bind(x, permutation=permutation, pin_layout=False)
