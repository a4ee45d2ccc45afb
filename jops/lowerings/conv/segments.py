"""Rewrites a long first axis as a batch of overlapping segments."""

import dataclasses

import jax
from jax import lax

from jops.lowerings import cells
from jops.lowerings.conv.problem import Algorithm, Problem
from jops.lowerings.edges import resized
from jops.shapes.geometry import ConvPass
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Window


@dataclasses.dataclass(frozen=True)
class Segments:
    """A forward pass or a kernel gradient, cut every so many `outputs`."""

    whole: Problem
    outputs: int

    @property
    def count(self) -> int:
        return ceil_div(self.whole.geometry.out_sizes[0], self.outputs)

    @property
    def problem(self) -> Problem:
        g = self.whole.geometry
        if self.count == 1:
            return self.whole
        first, *others = g.windows
        return self.whole.rewritten(
            self.whole.conv_pass,
            batch=g.batch * self.count,
            sizes=((self.outputs - 1) * first.stride + first.span, *g.sizes[1:]),
            windows=(first.with_padding(0, 0), *others),
        )

    def run(self, algorithm: Algorithm, x: jax.Array, other: jax.Array) -> jax.Array:
        g, cut = self.whole.geometry, self.problem.geometry
        if self.count == 1:
            return algorithm(x, other, self.whole)
        first, spare = g.windows[0], self.count * self.outputs - g.out_sizes[0]
        segment, cell = cells.grid((self.count, cut.sizes[0]))
        # To its cells, a segment is a wide window with a long stride.
        wide = Window(cut.sizes[0], self.outputs * first.stride, 1, first.low, first.high)
        wide = dataclasses.replace(wide, overhang=spare * first.stride)
        index = cells.source(wide, g.sizes[0], segment, cell)
        x = cells.read(lax.collapse(x, 2), [index]).reshape(cut.shape("x"))
        if self.whole.conv_pass is ConvPass.KERNEL_GRAD:
            dy = resized(other, [(0, spare)]).reshape(cut.shape("y"))
            return algorithm(x, dy, self.problem)
        y = algorithm(x, other, self.problem)
        y = y.reshape(g.batch, self.count * self.outputs, *y.shape[2:])
        return resized(y, [(0, -spare)])
