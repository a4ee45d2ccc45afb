"""Describes one op of a program as rows of a summary."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jops.ops import dispatch
from jops.programs import field, stock, work
from jops.programs.abstract_call import LAYER
from jops.programs.field import Field, Mark
from jops.programs.interception import ENTERED, SCOPE
from jops.programs.jaxprs import is_jops_call, shape_of
from jops.programs.summary_table import Row
from jops.shapes.geometry import ConvGeometry
from jops.shapes.layout import Layout, Shape
from jops.shapes.window import Window

_MOVE_CELLS = ("transpose", "max_unpool", "deform_conv", "pixel_shuffle", "pixel_unshuffle")


@dataclasses.dataclass(frozen=True)
class Place:
    """What encloses an equation."""

    scopes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    turns: int = 1
    backward: bool = False
    closed_by: str | None = None

    def at(self, eqn: JaxprEqn) -> "Place":
        stack = eqn.source_info.name_stack.stack
        scopes = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
        backward = any(e.name == "transpose" and e.name not in scopes for e in stack)
        return dataclasses.replace(
            self, scopes=(*self.scopes, *scopes), backward=self.backward or backward
        )

    @property
    def scope(self) -> str:
        """The path of an NNX layer includes those of the layers around it."""
        layers = [each.removeprefix(LAYER) for each in self.scopes if each.startswith(LAYER)]
        others = [each for each in self.scopes if each != SCOPE and not each.startswith(LAYER)]
        return "/".join(layers[-1:] + others)

    def inside(self, eqn: JaxprEqn) -> "Place":
        name = eqn.primitive.name
        turns = eqn.params["length"] if name == "scan" else 1
        note = {
            "scan": f"{turns} times in a scan",
            "while": "in a while loop",
            "cond": "in a branch",
        }
        return dataclasses.replace(
            self,
            notes=(*self.notes, note[name]) if name in note else self.notes,
            turns=self.turns * turns,
            closed_by=self.closed_by or (None if name in ENTERED else name),
        )


def describe(eqn: JaxprEqn, operands: Sequence[Field], place: Place) -> tuple[list[Row], Field]:
    """The rows of a jops call or a stock op, and the field of its result."""
    op, notes, parts = eqn.primitive.name, place.notes, list(work.within(eqn))
    if is_jops_call(eqn.primitive, eqn.params):
        op, *layouts = eqn.params["name"].removeprefix(dispatch.PREFIX).split(":")
        notes += ("replaced by accelerate",) * (SCOPE in place.scopes)
    else:
        layouts = [""] * (3 if op == stock.CONVOLUTION else 2)
        enclosed = place.closed_by and f"it is inside {place.closed_by}"
        reason = stock.refusal(stock.Op.of(eqn)) or enclosed
        notes += (f"left as stock JAX: {reason or 'it has not been through accelerate'}",)
    place = dataclasses.replace(place, notes=notes)

    if place.backward or not eqn.outvars:
        return [_gradient_row(op, part, place) for part in parts], ()
    if not parts and op.endswith("avg_pool"):
        parts = [_whole_planes(eqn, layouts[0])]
    spatial, seen = _field_after(op, eqn, layouts, parts, operands)
    return [_row(op, eqn, layouts, parts, place, field.cells_spanned(spatial))], seen


def describe_step(eqn: JaxprEqn, place: Place) -> Row:
    """The row of a primitive that no call of jops's encloses. Its arrays are canonical."""
    (part,), g = work.within(eqn), eqn.params.get("geometry")
    row = _row(g.op if g else "resample", eqn, ["", ""], [part], place, None)
    if not isinstance(g, ConvGeometry):
        return row
    (x, y), notes = row.shapes, row.notes + ("in int8",) * (g.dtype == np.int8)
    result: Any = eqn.outvars[-1]
    return dataclasses.replace(
        row,
        layouts=("",) * 3,
        shapes=(x, g.shape("w"), y),
        dtype=result.aval.dtype,
        notes=notes,
    )


def _spatial_axes(layout: str, shape: Shape) -> dict[str, int]:
    """Under `vmap`, the mapped axes lead."""
    parsed = Layout.parse(layout, "layout")
    parsed = parsed.with_batch_rank(len(shape) - len(parsed.axes) + 1)
    mapped = len(shape) - len(parsed.axes)
    return {name: mapped + parsed.position(name) for name in parsed.spatial}


def _field_after(
    op: str,
    eqn: JaxprEqn,
    layouts: Sequence[str],
    parts: Sequence[work.Work],
    operands: Sequence[Field],
) -> tuple[Field, Field]:
    """Along the op's spatial axes, and along all axes of its result."""
    x, y = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    if op in _MOVE_CELLS or (parts and not parts[0].windows):
        return (), ()
    if not parts and not layouts[0]:
        return tuple(a for a in operands[0] if isinstance(a, field.Extent)), operands[0]
    if layouts[0]:
        before, after = _spatial_axes(layouts[0], x), _spatial_axes(layouts[-1], y)
        moves = [(axis, after.get(name)) for name, axis in before.items()]
    else:
        moves = list(parts[0].axes)
    spatial = [operands[0][source] for source, _ in moves]
    if parts:
        first = parts[0]
        each = zip(spatial, first.windows, first.sizes, strict=False)
        spatial = [field.through_window(*axis, first.transposed) for axis in each]
    placed = {target: axis for (_, target), axis in zip(moves, spatial, strict=False)}
    result = tuple(placed.get(axis, Mark.UNTOUCHED) for axis in range(len(y)))
    # Operands after the kernel, such as a residual, are added to the result.
    result = field.widest([result, *(a for a in operands[2:] if len(a) == len(y))])
    kept = [result[target] for _, target in moves if target is not None]
    return tuple(kept or spatial), result


def _gradient_row(op: str, part: work.Work, place: Place) -> Row:
    name = f"{op} (gradient: {part.eqn.primitive.name.removeprefix('jops_')})"
    return _row(name, part.eqn, [""] * (len(part.eqn.invars) + 1), [part], place, None)


def _row(
    op: str,
    eqn: JaxprEqn,
    layouts: Sequence[str],
    parts: Sequence[work.Work],
    place: Place,
    seen: Shape | None,
) -> Row:
    inputs = eqn.invars[: len(layouts) - 1]
    result: Any = eqn.outvars[0]
    return Row(
        op=op,
        layouts=(*layouts[: len(inputs)], layouts[-1]),
        shapes=tuple(map(shape_of, (*inputs, result))),
        dtype=result.aval.dtype,
        flops=place.turns * sum(part.flops for part in parts),
        lowering=parts[0].lowering if parts else "",
        receptive_field=seen,
        scope=place.scope,
        notes=place.notes,
    )


def _whole_planes(eqn: JaxprEqn, layout: str) -> work.Work:
    """A mean over all spatial axes is a plain sum."""
    shape = shape_of(eqn.invars[0])
    sizes = tuple(shape[axis] for axis in _spatial_axes(layout, shape).values())
    return work.Work(
        eqn=eqn,
        flops=math.prod(shape),
        lowering="xla",
        windows=tuple(map(Window, sizes)),
        sizes=sizes,
    )
