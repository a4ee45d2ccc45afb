"""Which cells each output of an axis reads, when it is resized or unfolded."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim

from jops.shapes.sizes import are_static, ceil_div
from jops.shapes.window import Window

type Table = tuple[Any, Any]
"""`(outputs, taps)` cells, with -1 for none, and their weights or None for ones.

They are NumPy's arrays, unless a size is symbolic.
"""

ALIGNMENTS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_SHORTEST_ROW, _LONGEST_TABLE = 16, 2**20
_RADII = {"linear": 1, "cubic": 2}


def scaled_size(n: int, scale: float) -> int:
    if are_static(n):
        return math.floor(n * scale)
    ratio = Fraction(scale).limit_denominator(1000)
    return n * ratio.numerator // ratio.denominator


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpolation:
    """From `size` cells to `count`. The alignments and roundings are named as in ONNX.

    Attributes:
        step: The cells from one output to the next, if the sizes alone do not give it.
        in_float32: Whether positions round as float32's, which decides a nearest cell.
        excludes_outside: Whether taps beyond the ends lose their weight to the others.
            Otherwise they repeat the last cell.
        region: The part of the axis that "tf_crop_and_resize" reads.
    """

    size: int
    count: int
    method: str
    alignment: str = "half_pixel"
    step: float | None = None
    rounding: str = "floor"
    in_float32: bool = False
    antialias: bool = False
    excludes_outside: bool = False
    cubic_coefficient: float = -0.75
    region: tuple[float, float] = (0.0, 1.0)

    @property
    def _xp(self) -> Any:
        return np if are_static(self.size, self.count) else jnp

    def _numbers(self) -> tuple[Any, Any, Any, Any]:
        """The two sizes, the step and the outputs' indices, as floats."""
        xp = self._xp
        dtype = np.float32 if self.in_float32 else float
        n, m = (xp.asarray(each, dtype) for each in (self.size, self.count))
        step = n / m if self.step is None else xp.asarray(self.step, dtype)
        return n, m, step, xp.arange(self.count, dtype=dtype)

    def positions(self) -> Any:
        """Where each output lies, in cells."""
        xp, (n, m, step, outputs) = self._xp, self._numbers()
        centred, (first, last) = (outputs + 0.5) * step - 0.5, self.region
        corner_to_corner = outputs * (n - 1) / xp.maximum(m - 1, 1)
        return {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (n - m * step) / 2,
            "pytorch_half_pixel": xp.where(m > 1, centred, 0),
            "align_corners": corner_to_corner,
            "asymmetric": outputs * step,
            "tf_half_pixel_for_nn": (outputs + 0.5) * step,
            "tf_crop_and_resize": xp.where(
                m > 1,
                first * (n - 1) + (last - first) * corner_to_corner,
                (first + last) * (n - 1) / 2,
            ),
        }[self.alignment]

    @property
    def taps(self) -> int:
        if self.method == "nearest":
            return 1
        width = 2 * _RADII[self.method]
        if not self.antialias:
            return width
        if self.step is None:
            return max_dim(ceil_div(width * self.size, self.count), width)
        return max(math.ceil(width * self.step), width)

    def table(self) -> Table:
        xp, at, (n, _, step, _) = self._xp, self.positions()[:, None], self._numbers()
        if self.method == "nearest":
            rounded = {
                "round_prefer_floor": xp.ceil(at - 0.5),
                "round_prefer_ceil": xp.floor(at + 0.5),
                "floor": xp.floor(at),
                "ceil": xp.ceil(at),
            }[self.rounding]
            return xp.clip(rounded, 0, n - 1).astype(np.int32), None
        stretch = xp.maximum(step, 1) if self.antialias else 1
        radius = _RADII[self.method] * stretch
        cells = xp.floor(at - radius) + 1 + xp.arange(self.taps, dtype=at.dtype)
        reads = cells - at <= radius
        if self.excludes_outside:
            reads &= (cells >= 0) & (cells < n)
        weights = xp.where(reads, self._filter(abs(cells - at) / stretch), 0)
        totals = weights.sum(1, keepdims=True)
        cells = xp.where(reads, xp.clip(cells, 0, n - 1), -1).astype(np.int32)
        return cells, weights / xp.where(totals == 0, 1, totals)

    def _filter(self, distance: Any) -> Any:
        if self.method == "linear":
            return 1 - distance
        a, d = self.cubic_coefficient, distance
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
        return self._xp.where(d < 1, near, far)


@dataclasses.dataclass(frozen=True)
class Unfolding:
    """From `size` cells to those of all windows, a tap at a time."""

    size: int
    window: Window
    taps = 1

    @property
    def count(self) -> int:
        return self.window.size * self.window.output_size(self.size)

    def table(self) -> Table:
        w, outputs = self.window, self.window.output_size(self.size)
        xp: Any = np if are_static(self.size, outputs, w.low, w.high) else jnp
        starts = xp.arange(outputs) * w.stride - xp.asarray(w.low)
        cells = (xp.arange(w.size)[:, None] * w.dilation + starts).reshape(-1, 1)
        exists = (cells >= 0) & (cells < xp.asarray(self.size))
        return xp.where(exists, cells, -1).astype(np.int32), None


@dataclasses.dataclass(frozen=True)
class Joint:
    """Neighbouring axes that copy cells, as one axis. A window's taps come last."""

    axes: tuple[Interpolation | Unfolding, ...]
    taps = 1

    @classmethod
    def of(
        cls, axes: Mapping[int, Interpolation | Unfolding], shape: Sequence[int]
    ) -> "Joint | None":
        """One pass for them all pays if the rows that it copies far outweigh its table."""
        joint, last = cls(tuple(axes[axis] for axis in sorted(axes))), max(axes, default=0)
        if (
            not axes
            or last - min(axes) >= len(axes)
            or not are_static(*shape[min(axes) :], joint.count)
        ):
            return None
        return (
            joint
            if math.prod(shape[last + 1 :]) >= _SHORTEST_ROW and joint.count <= _LONGEST_TABLE
            else None
        )

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(axis.count for axis in self.axes)

    def table(self) -> Table:
        cells, rank = np.zeros((), np.int32), len(self.axes)
        for axis in self.axes:
            own = axis.table()[0].reshape(
                axis.window.size if isinstance(axis, Unfolding) else 1, -1
            )
            so_far = cells[..., None, None]
            cells = np.where((so_far < 0) | (own < 0), -1, so_far * axis.size + own)
        return cells.transpose(*range(1, 2 * rank, 2), *range(0, 2 * rank, 2)).reshape(
            -1, 1
        ), None


type Resampling = Interpolation | Unfolding | Joint


def adjoint(table: Table, size: int) -> Table | None:
    """For each of `size` cells, the outputs that read it. None if a few have them all."""
    cells, weights = table
    (entries,) = np.nonzero(cells.ravel() >= 0)
    entries = entries[np.argsort(cells.ravel()[entries], kind="stable")]
    read = cells.ravel()[entries]
    slots = np.arange(len(read)) - np.searchsorted(read, read)
    shape = (size, int(slots.max(initial=0)) + 1)
    if math.prod(shape) > 4 * (cells.size + size):
        return None
    readers, shares = np.full(shape, -1, np.int32), np.zeros(shape)
    readers[read, slots] = entries // cells.shape[1]
    if weights is None:
        return readers, None
    shares[read, slots] = weights.ravel()[entries]
    return readers, shares
