"""How a window slides along one spatial axis."""

import dataclasses
import enum
import math

from jax.core import max_dim, min_dim

from jops.shapes.errors import ShapeError
from jops.shapes.sizes import ceil_div, check_indexable, surely_less


class Ceil(enum.Enum):
    """Which partial windows a pool keeps. Frontends pass these as `ceil_mode`."""

    COVER = "enough to cover the padded input"
    COVER_DATA = "the same, less one that would start after the data"
    EVERY_START = "all that start in the data"


@dataclasses.dataclass(frozen=True)
class Window:
    """Output `o` reads cell `o * stride + tap * dilation - low` for each tap.

    Negative `low` or `high` padding crops. `overhang` is how far ceil mode lets
    the last window pass the high padding.
    """

    size: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0
    overhang: int = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def period(self) -> int:
        """The taps from one that reads a cell to the next that does."""
        return self.stride // math.gcd(self.stride, self.dilation)

    def padded(self, n: int) -> int:
        return n + self.low + self.high + self.overhang

    def output_size(self, n: int) -> int:
        return max_dim((self.padded(n) - self.span) // self.stride + 1, 0)

    def input_size(self, outputs: int) -> int:
        """The smallest input that gives this many outputs."""
        return (outputs - 1) * self.stride + self.span - self.padded(0)

    def reach(self, n: int) -> int:
        """The most windows that hold any one cell."""
        return ceil_div(self.size, self.period)

    def with_padding(self, low: int, high: int) -> "Window":
        return dataclasses.replace(self, low=low, high=high)

    def with_opposite_padding(self) -> "Window":
        """What a transposed convolution crops, if it pads its dilated input by this much."""
        return self.with_padding(self.span - 1 - self.low, self.span - 1 - self.high)

    def fitted(self, n: int, outputs: int) -> "Window":
        """Changes the high padding so that `n` cells give just `outputs` windows."""
        return self.with_padding(self.low, self.high + self.input_size(outputs) - n)

    def reversed(self, n: int) -> "Window":
        """The window over the outputs that holds the readers of each of `n` cells."""
        return self.with_opposite_padding().fitted(self.output_size(n), n)

    def rounded_up(self, n: int, rule: "Ceil") -> "Window":
        """Adds the overhang that gives partial windows at the high end."""
        covering = ceil_div(self.padded(n) - self.span, self.stride) + 1
        in_data = ceil_div(n + self.low + min_dim(self.high, 0), self.stride)
        outputs = {Ceil.COVER: covering, Ceil.EVERY_START: in_data}.get(
            rule, min_dim(covering, in_data)
        )
        if surely_less(outputs, 1):
            return self
        overhang = max_dim(self.input_size(outputs) - n, 0)
        return dataclasses.replace(self, overhang=overhang)

    def check(self, n: int, axis: str, argument: str) -> None:
        """Refuses a window that gives no output on an input of size `n`."""
        padded = self.padded(n)
        if surely_less(padded, self.span):
            raise ShapeError(
                f"`{argument}` spans {self.span} along axis {axis}, but `x` has "
                f"{padded} there after padding. Shrink `{argument}` or add "
                f"{self.span - padded} to that axis's total `padding`."
            )
        extent = n + max_dim(self.low, 0) + max_dim(self.high, 0) + self.overhang
        check_indexable(extent, f"Axis {axis} of `x` with its `padding`")


@dataclasses.dataclass(frozen=True)
class Bins:
    """Adaptive pooling: output `o` of `m` reads `floor(o n / m) : ceil((o + 1) n / m)`.

    `size` bounds the width of a bin.
    """

    count: int
    size: int

    def output_size(self, n: int) -> int:
        return self.count

    def reach(self, n: int) -> int:
        """The most bins that hold any one cell."""
        return min_dim(ceil_div(self.count, max_dim(n, 1)) + 1, self.count)


type PoolAxis = Window | Bins


def adaptive_axis(n: int, count: int) -> PoolAxis:
    if isinstance(n, int) and n % count == 0:
        return Window(n // count, stride=n // count)
    return Bins(count, size=min_dim(ceil_div(n, count) + 1, n))
