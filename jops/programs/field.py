"""Receptive fields, followed along each axis of each array."""

import enum
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jops.programs.jaxprs import shape_of
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static, ceil_div
from jops.shapes.window import Bins, PoolAxis


class Extent(NamedTuple):
    """A cell spans `span` cells of the input, and its neighbour starts `step` further on."""

    span: Fraction
    step: Fraction


class Mark(enum.Enum):
    UNTOUCHED = "no window has slid along the axis"
    UNKNOWN = "an op that is no window has moved or mixed its cells"


type AxisField = Extent | Mark
type Field = tuple[AxisField, ...]

_MOVE_ANY_AXIS = ("gather", "scatter", "dynamic_update_slice", "fft")


def filled(variable: object, mark: Mark = Mark.UNTOUCHED) -> Field:
    return (mark,) * len(shape_of(variable))


def cells_spanned(axes: Sequence[AxisField]) -> Shape | None:
    spans = [math.ceil(axis.span) for axis in axes if isinstance(axis, Extent)]
    return tuple(spans) if spans and len(spans) == len(axes) else None


def widest(fields: Iterable[Field]) -> Field:
    """The field of an array that is made, cell by cell, from arrays with these."""

    def merged(*axes: AxisField) -> AxisField:
        if Mark.UNKNOWN in axes:
            return Mark.UNKNOWN
        return max((a for a in axes if isinstance(a, Extent)), default=Mark.UNTOUCHED)

    return tuple(map(merged, *fields))


def through_window(axis: AxisField, window: PoolAxis, n: int, transposed: bool) -> AxisField:
    if axis is Mark.UNKNOWN or not are_static(window.size):
        return Mark.UNKNOWN
    span, step = axis if isinstance(axis, Extent) else (Fraction(1), Fraction(1))
    if isinstance(window, Bins):
        cells, stride = window.size, Fraction(n, window.count)
    elif transposed:
        cells, stride = ceil_div(window.span, window.stride), Fraction(1, window.stride)
    else:
        cells, stride = window.span, Fraction(window.stride)
    return Extent(span + (cells - 1) * step, step * stride)


def through_equation(eqn: JaxprEqn, operands: Sequence[Field], result: object) -> Field:
    """The field of a result of a primitive that has no windows."""
    name, p, shape = eqn.primitive.name, eqn.params, shape_of(result)
    if not any(len(field) > 1 for field in operands):
        return filled(result)  # It is made of constants, keys or vectors of parameters.
    first, before = operands[0], shape_of(eqn.invars[0])
    if name in ("transpose", "jops_reorder"):
        return tuple(first[axis] for axis in p["permutation"])
    if name == "broadcast_in_dim":
        kept = dict(zip(p["broadcast_dimensions"], first, strict=True))
        return tuple(kept.get(axis, Mark.UNTOUCHED) for axis in range(len(shape)))
    if name in ("reshape", "squeeze") and not (name == "reshape" and p["dimensions"]):
        return _reshaped(first, before, shape)
    if name == "dot_general":
        return _multiplied(operands, *p["dimension_numbers"])
    if name.startswith(("reduce_", "arg")) and "axes" in p:
        return tuple(field for axis, field in enumerate(first) if axis not in p["axes"])
    alike = [field for field in operands if field]
    if name.startswith(_MOVE_ANY_AXIS) or any(len(field) != len(shape) for field in alike):
        return filled(result, Mark.UNKNOWN)
    moved = _moved_axes(eqn, shape)
    return tuple(Mark.UNKNOWN if i in moved else a for i, a in enumerate(widest(alike)))


def _moved_axes(eqn: JaxprEqn, after: Shape) -> Sequence[int]:
    name, p = eqn.primitive.name, eqn.params
    if name == "pad":
        return [axis for axis, (*_, interior) in enumerate(p["padding_config"]) if interior]
    if name == "rev":
        return p["dimensions"]
    if name in ("concatenate", "sort"):
        return [p["dimension"]]
    if name.startswith("cum"):
        return [p["axis"]]
    shapes = [shape_of(each) for each in eqn.invars if shape_of(each)]
    return [axis for axis, n in enumerate(after) if all(s[axis] != n for s in shapes)]


def _reshaped(field: Field, before: Shape, after: Shape) -> Field:
    """An axis survives if it keeps its size and the count of cells before it."""

    def places(shape: Shape) -> list[tuple[int, int]]:
        return [(math.prod(shape[:axis]), n) for axis, n in enumerate(shape)]

    left = list(zip(places(before), field, strict=True))
    result = []
    for place in places(after):
        found = next((each for each in left if each[0] == place), None)
        if found:
            left.remove(found)
        result.append(found[1] if found else Mark.UNTOUCHED if place[1] == 1 else Mark.UNKNOWN)
    return tuple(result)


def _multiplied(operands: Sequence[Field], contracted: Sequence, batch: Sequence) -> Field:
    """The data is the operand with more axes. Those that the other brings are mixtures."""
    result: list[AxisField] = [Mark.UNKNOWN for _ in batch[0]]
    for i, field in enumerate(operands):
        is_data = len(field) > len(operands[1 - i])
        used = (*contracted[i], *batch[i])
        result += [a if is_data else Mark.UNKNOWN for k, a in enumerate(field) if k not in used]
    return tuple(result)
