"""Transposes axes, by a kernel where they amount to a stack of matrices."""

import math

import jax

from jops.codegen.storage import element_of
from jops.kernels import transposition
from jops.lowerings import native
from jops.lowerings.target import Target
from jops.shapes.layout import Shape

_FEWEST_FLOATS = 2**12
_COLOURS = 4


def _as_matrices(shape: Shape, permutation: Shape) -> Shape | None:
    """The count, rows and columns, if the last axes only change places with those before."""
    axes = [axis for axis, n in enumerate(shape) if n != 1]
    moved = [axis for axis in permutation if shape[axis] != 1]
    first = next((i for i, (a, b) in enumerate(zip(axes, moved, strict=True)) if a != b), None)
    if first is None:
        return None
    middle = axes.index(moved[first])
    parts = axes[:first], axes[first:middle], axes[middle:]
    sizes = tuple(math.prod(shape[axis] for axis in part) for part in parts)
    return sizes if moved == parts[0] + parts[2] + parts[1] else None


def run(x: jax.Array, permutation: Shape, target: Target, is_alone: bool) -> jax.Array:
    """Unless it `is_alone` or is of an image, XLA may cancel it against another."""
    if native.refusal(target, x.dtype, x.shape) or x.size < _FEWEST_FLOATS:
        return x.transpose(permutation)
    sizes = _as_matrices(x.shape, permutation)
    if not sizes or not (is_alone or sizes[1] <= _COLOURS):
        return x.transpose(permutation)
    (y,) = native.run(transposition.write, (*sizes, element_of(x.dtype)), x)
    return y.reshape([x.shape[axis] for axis in permutation])
