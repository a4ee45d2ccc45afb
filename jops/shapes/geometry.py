"""A call's geometry, in the canonical axis order, and the rules that it obeys.

Data is `(batch, *spatial, channels)`. A kernel is
`(*taps, in_channels / groups, out_channels)`.
"""

import dataclasses
import enum
import math

import numpy as np
from jax import lax

from jops.shapes.dtypes import sum_dtype
from jops.shapes.errors import ShapeError
from jops.shapes.layout import Layout, Shape
from jops.shapes.sizes import check_indexable
from jops.shapes.window import Bins, PoolAxis, Window


class ConvPass(enum.Enum):
    """The three bilinear passes of a convolution, by their operands and result."""

    FORWARD = "xwy"
    INPUT_GRAD = "ywx"
    KERNEL_GRAD = "xyw"

    @property
    def operands(self) -> str:
        return self.value[:2]

    @property
    def result(self) -> str:
        return self.value[2]


def check_groups(channels: int, groups: int, owner: str) -> None:
    if channels % groups != 0:
        raise ShapeError(
            f"{owner} has {channels} channels, which `groups`={groups} does not "
            f"divide. Choose a divisor of {channels}."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvGeometry:
    """A convolution from `x` to `y`. A transposed one is its input gradient."""

    op: str = dataclasses.field(compare=False)
    layout: Layout = dataclasses.field(repr=False, compare=False)
    kernel_layout: Layout = dataclasses.field(repr=False, compare=False)
    batch: int
    sizes: Shape
    windows: tuple[Window, ...]
    in_channels: int
    out_channels: int
    groups: int
    dtype: np.dtype
    precision: lax.Precision

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def out_sizes(self) -> Shape:
        return tuple(map(Window.output_size, self.windows, self.sizes))

    @property
    def taps(self) -> Shape:
        return tuple(window.size for window in self.windows)

    @property
    def group_in(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out(self) -> int:
        return self.out_channels // self.groups

    @property
    def strided(self) -> bool:
        return any(window.stride > 1 for window in self.windows)

    @property
    def sum_dtype(self) -> np.dtype:
        return sum_dtype(self.dtype)

    @property
    def products(self) -> int:
        """The multiplications in each of the three passes, done directly."""
        return math.prod((self.batch, *self.out_sizes, *self.shape("w")))

    def shape(self, operand: str) -> Shape:
        if operand == "x":
            return (self.batch, *self.sizes, self.in_channels)
        if operand == "w":
            return (*self.taps, self.group_in, self.out_channels)
        return (self.batch, *self.out_sizes, self.out_channels)

    def check(self) -> None:
        check_groups(self.in_channels, self.groups, "Axis C of `x`")
        check_groups(self.out_channels, self.groups, "Axis O of `w`")
        for window, n, axis in zip(self.windows, self.sizes, self.layout.spatial, strict=True):
            window.check(n, axis, "w")
        _check_planes(self.sizes, self.out_sizes)

    def result_shape(self, conv_pass: ConvPass, *shapes: Shape) -> Shape:
        """The shape rule of all three passes."""
        self.check()
        expected = tuple(self.shape(operand) for operand in conv_pass.operands)
        if shapes != expected:
            raise ShapeError(
                f"{self.op}: {self.layout} and {self.kernel_layout} call for "
                f"operands of shapes {expected} in canonical order, but got {shapes}."
            )
        return self.shape(conv_pass.result)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolGeometry:
    """A pooling window over each `(batch, channel)` plane, and what divides its sum."""

    op: str = dataclasses.field(compare=False)
    layout: Layout = dataclasses.field(repr=False, compare=False)
    sizes: Shape
    windows: tuple[PoolAxis, ...]
    divisor: float = 1

    @property
    def out_sizes(self) -> Shape:
        return tuple(w.output_size(n) for w, n in zip(self.windows, self.sizes, strict=True))

    @property
    def taps(self) -> Shape:
        return tuple(window.size for window in self.windows)

    @property
    def reach(self) -> Shape:
        return tuple(w.reach(n) for w, n in zip(self.windows, self.sizes, strict=True))

    @property
    def is_global(self) -> bool:
        return all(
            w in (Window(n, stride=n), Bins(1, n))
            for w, n in zip(self.windows, self.sizes, strict=True)
        )

    def check(self) -> None:
        for window, n, axis in zip(self.windows, self.sizes, self.layout.spatial, strict=True):
            if isinstance(window, Window):
                window.check(n, axis, "window")
        _check_planes(self.sizes, self.out_sizes)


def _check_planes(*planes: Shape) -> None:
    for plane in planes:
        check_indexable(math.prod(plane), "One channel of `x` or of the result")
