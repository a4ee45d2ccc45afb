"""What `quantize_model` chose."""

import dataclasses
from typing import NamedTuple

from jops.programs.table import Table, amount, times
from jops.shapes.layout import Shape


class Choice(NamedTuple):
    """One convolution.

    Attributes:
        scope: The enclosing named scopes, such as Linen's modules or an ONNX node.
        kernel: Its shape, `(*window, inputs of a group, outputs)`.
        products: The multiplications for the first batch.
        error: That of the model's outputs, if this layer alone is in int8.
    """

    scope: str
    kernel: Shape
    products: int
    is_int8: bool
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Table):
    """It prints as text, and as a table in Jupyter.

    Attributes:
        error: The relative L2 error of the worst output, as estimated for new inputs.
        share: The part of all convolutions' products that is in int8.
    """

    rows: tuple[Choice, ...]
    error: float
    share: float

    headings = ("layer", "kernel", "products", "dtype", "error alone")

    def _cells(self) -> list[list[str]]:
        return [
            [
                r.scope,
                times(r.kernel),
                amount(r.products),
                "int8" if r.is_int8 else "float",
                f"{r.error:.4f}",
            ]
            for r in self.rows
        ]

    def _total(self) -> str:
        count = sum(row.is_int8 for row in self.rows)
        return (
            f"int8: {count} of {len(self.rows)} layers, {self.share:.0%} of products; error: "
            f"{self.error:.4f}"
        )
