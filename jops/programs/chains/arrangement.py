"""How an array that has been reshaped and transposed holds the cells of a canonical grid."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jops.primitives.reorder import inverse, reorder
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static


class Run(NamedTuple):
    """The fewest axes of an array and of its grid that hold the same cells."""

    own: tuple[int, ...]
    canonical: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """An array of `shape` is the grid with its axes in `order`, reshaped.

    Axes of size 1 are in no order and no run.
    """

    grid: Shape
    order: tuple[int, ...]
    shape: Shape

    @classmethod
    def canonical(cls, grid: Shape) -> "Arrangement":
        return cls(grid, tuple(axis for axis, n in enumerate(grid) if n != 1), grid)

    @functools.cached_property
    def runs(self) -> list[Run]:
        own = [axis for axis, n in enumerate(self.shape) if n != 1]
        sides = ((own, self.shape), (self.order, self.grid))
        ends = [
            list(itertools.accumulate((s[a] for a in axes), operator.mul)) for axes, s in sides
        ]
        cuts = [
            [0, *(i + 1 for i, end in enumerate(each) if end in other)]
            for each, other in (ends, ends[::-1])
        ]
        mine, canonical = (
            [tuple(axes[a:b]) for a, b in itertools.pairwise(each)]
            for (axes, _), each in zip(sides, cuts, strict=True)
        )
        return list(map(Run, mine, canonical))

    @property
    def permutation(self) -> tuple[int, ...] | None:
        """The grid's axis for each of its own, if it is the grid transposed."""
        if len(self.shape) != len(self.grid) or any(len(a + b) > 2 for a, b in self.runs):
            return None
        sized, ones = iter(self.order), (i for i, n in enumerate(self.grid) if n == 1)
        return tuple(next(ones if n == 1 else sized) for n in self.shape)

    def reshaped(self, shape: Shape) -> "Arrangement":
        return dataclasses.replace(self, shape=shape)

    def transposed(self, permutation: Sequence[int]) -> "Arrangement | None":
        """None if that would tear a run apart."""
        moved = [axis for axis in permutation if self.shape[axis] != 1]
        runs = sorted(self.runs, key=lambda run: moved.index(run.own[0]))
        if moved != [axis for run in runs for axis in run.own]:
            return None
        order = tuple(axis for run in runs for axis in run.canonical)
        return Arrangement(self.grid, order, tuple(self.shape[axis] for axis in permutation))

    def to_canonical(self, x: Any) -> Any:
        """For an array that broadcasts to `shape`. It keeps the ones that it can."""
        x = x.reshape(x.shape or [1] * len(self.shape))
        varying = [run for run in self.runs if any(x.shape[axis] != 1 for axis in run.own)]
        own, canonical = self._sizes(varying)
        x = (x.__array_namespace__() if are_static(*own) else jax.numpy).broadcast_to(x, own)
        order = [axis for axis in self.order if canonical[axis] != 1]
        x = _moved(x.reshape([canonical[axis] for axis in order]), np.argsort(order).tolist())
        return x.reshape(canonical)

    def from_canonical(self, x: jax.Array) -> jax.Array:
        """For an array that has ones in place of whole runs, if anywhere."""
        own, _ = self._sizes([run for run in self.runs if x.shape[run.canonical[0]] != 1])
        order = [axis for axis in self.order if x.shape[axis] != 1]
        if order != sorted(order):
            x = _moved(
                x.reshape([n for n in x.shape if n != 1]), inverse(tuple(np.argsort(order)))
            )
        return x.reshape(own)

    def after_summing(self, axes: Sequence[int]) -> Shape:
        """The canonical shape with ones for the runs that lie wholly in `axes`."""
        return self._sizes([run for run in self.runs if not set(run.own) <= set(axes)])[1]

    def _sizes(self, runs: Sequence[Run]) -> tuple[Shape, Shape]:
        own, canonical = ({axis for run in runs for axis in run[side]} for side in range(2))
        return (
            tuple(n if axis in own else 1 for axis, n in enumerate(self.shape)),
            tuple(n if axis in canonical else 1 for axis, n in enumerate(self.grid)),
        )

    @property
    def size(self) -> int:
        return math.prod(self.grid)


def _moved(x: Any, permutation: Sequence[int]) -> Any:
    if list(permutation) == sorted(permutation):
        return x
    return (
        x.transpose(permutation)
        if isinstance(x, np.ndarray)
        else reorder(x, tuple(permutation))
    )
