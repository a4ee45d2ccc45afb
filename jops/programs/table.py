"""What `summary` returns."""

import dataclasses
import html
from typing import Any

import numpy as np

from jops.shapes.layout import Shape

_HEADINGS = (
    "#",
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
            f"{layout} {_times(shape)}".strip()
            for layout, shape in zip(self.layouts, self.shapes, strict=True)
        ]
        return [
            self.op,
            arrays[0],
            " ".join(arrays[1:-1]),
            arrays[-1],
            str(self.dtype),
            _amount(self.flops),
            self.lowering,
            _times(self.receptive_field or ()),
            "; ".join(filter(None, (self.scope, *self.notes))),
        ]


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The ops of a program, in order. It prints as text, and as a table in Jupyter."""

    rows: tuple[Row, ...]

    @property
    def flops(self) -> int:
        """The total over all rows."""
        return sum(row.flops for row in self.rows)

    def _lines(self) -> list[list[str]]:
        return [[str(number), *row._cells()] for number, row in enumerate(self.rows, 1)]

    def _total(self) -> str:
        return f"ops: {len(self.rows)}, FLOPs: {_amount(self.flops)}"

    def __repr__(self) -> str:
        lines = [list(_HEADINGS), *self._lines()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*text, self._total()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Any) -> str:
            items = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(items)}</tr>"

        body = "".join(row("td", line) for line in self._lines())
        return (
            f"<table><caption>{html.escape(self._total())}</caption>"
            f"<thead>{row('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>"
        )


def _times(shape: Shape) -> str:
    return "x".join(str(n) if isinstance(n, int) else f"({n})" for n in shape)


def _amount(count: int) -> str:
    if isinstance(count, int):
        for unit, size in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
            if count >= size:
                return f"{count / size:.1f}{unit}"
    return str(count)
