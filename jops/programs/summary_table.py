"""What `summary` returns."""

import dataclasses

import numpy as np

from jops.programs.table import Table, amount, times
from jops.shapes.layout import Shape


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One op of a program.

    Attributes:
        op: The function's name.
        layouts: Those of `shapes`; an unknown one is empty.
        shapes: Those of the input, the kernel if there is one, and the result.
        dtype: The result's.
        flops: Of the direct sums, over all turns of any enclosing `scan`.
        lowering: The one picked on the default backend.
        receptive_field: How many cells of the program's input one output spans on
            each spatial axis, or None where the chain of ops is broken.
        scope: The enclosing named scopes, such as Flax's module names.
        notes: Repetition in loops, and what `accelerate` did.
    """

    op: str
    layouts: tuple[str, ...]
    shapes: tuple[Shape, ...]
    dtype: np.dtype
    flops: int
    lowering: str
    receptive_field: Shape | None
    scope: str
    notes: tuple[str, ...]

    def _cells(self) -> list[str]:
        arrays = [
            f"{layout} {times(shape)}".strip()
            for layout, shape in zip(self.layouts, self.shapes, strict=True)
        ]
        return [
            self.op,
            arrays[0],
            " ".join(arrays[1:-1]),
            arrays[-1],
            str(self.dtype),
            amount(self.flops),
            self.lowering,
            times(self.receptive_field or ()),
            "; ".join(filter(None, (self.scope, *self.notes))),
        ]


@dataclasses.dataclass(frozen=True, repr=False)
class Summary(Table):
    """The ops of a program, in order. It prints as text, and as a table in Jupyter."""

    rows: tuple[Row, ...]

    headings = (
        "op",
        "input",
        "kernel",
        "output",
        "dtype",
        "FLOPs",
        "lowering",
        "field",
        "notes",
    )

    @property
    def flops(self) -> int:
        """The total over all rows."""
        return sum(row.flops for row in self.rows)

    def _cells(self) -> list[list[str]]:
        return [row._cells() for row in self.rows]

    def _total(self) -> str:
        return f"ops: {len(self.rows)}, FLOPs: {amount(self.flops)}"
