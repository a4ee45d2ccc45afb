"""The arrays of a convolution, as its kernels see them."""

import dataclasses
from collections.abc import Iterator, Sequence

from jops.codegen.kernel import Kernel
from jops.codegen.storage import per_word, word_of
from jops.codegen.values import FLOAT, Index, minimum
from jops.codegen.views import View
from jops.kernels.boxes import Box, Boxes, length
from jops.kernels.epilogue import Epilogue, Signature
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div


@dataclasses.dataclass(frozen=True)
class Operands:
    """
    Attributes:
        source: `(samples, *cells, depth)`.
        weights: `(*taps, depth, width)`.
        target: `(samples, *targets, width)`.
    """

    walk: Walk
    source: View
    weights: View
    target: View
    epilogue: Epilogue

    @classmethod
    def across(cls, kernel: Kernel, walk: Walk, signature: Signature) -> "Operands":
        """Those of the forward pass or the input gradient."""
        s, shape = signature, walk.geometry.shape("w")
        source = kernel.input(walk.source_shape, word_of(s.words) if s.words else s.source)
        if s.words and not walk.transposed:
            depth = walk.depth * per_word(s.words)
            weights = kernel.weights((*shape[:-2], depth, shape[-1]), s.weights).in_words(-2)
        else:
            weights = kernel.weights(shape, FLOAT if s.words else s.weights)
        epilogue = Epilogue.of(kernel, s, walk.target_shape, walk.target_shape[-1])
        source = source if s.words else source.less(epilogue.zero_point)
        return cls(walk, source, weights, epilogue.results[0], epilogue)

    def items(
        self, kernel: Kernel, boxes: Boxes, panels: int, share: int
    ) -> Iterator[tuple["Operands", Box, Index, tuple[Index, Index], Box]]:
        """A phase whose items are a box, a group and a `share` of the panels.

        Each gets the group's arrays, the box, the group, its first panel and their end, and
        the box that the next item will be the first to read, if it is of the same channels.
        """
        for number, group, first in kernel.parallel(
            boxes.count, self.walk.groups, ceil_div(panels, share)
        ):
            some = first * share, minimum((first + 1) * share, panels)
            is_last = self.walk.groups == 1 and some[1] >= panels
            yield self.group(group), boxes[number], group, some, boxes.after(number, is_last)

    def group(self, number: Index) -> "Operands":
        walk, outputs = self.walk, self.walk.geometry.group_out
        weights = self.weights.narrow(-1, number * outputs, outputs)
        return Operands(
            walk,
            self.source.narrow(-1, number * walk.depth, walk.depth),
            weights.transpose(*range(walk.rank), -1) if walk.transposed else weights,
            self.target.narrow(-1, number * walk.width, walk.width),
            self.epilogue.narrow(number * walk.width, walk.width),
        )

    def channels(self, depth: tuple[Index, Index], width: tuple[Index, Index]) -> "Operands":
        """Some of one group's, each given by a start and a count."""
        weights = self.weights.narrow(-2, *depth).narrow(-1, *width)
        source, target = self.source.narrow(-1, *depth), self.target.narrow(-1, *width)
        return Operands(self.walk, source, weights, target, self.epilogue.narrow(*width))

    def taps_of(self, phase: Sequence[Index]) -> View:
        """The weights of one phase, in the order of the cells that they meet."""
        weights = self.weights
        for i, axis in enumerate(self.walk.axes):
            weights = weights.narrow(i, *axis.taps(phase[i]), axis.tap_step)
        return weights

    def targets_of(self, box: Box, phase: Sequence[Index]) -> View:
        """`(samples, *positions, width)`, for one phase of a box."""
        target = self.target.narrow(0, box.starts[0], box.sizes[0])
        for i, axis in enumerate(self.walk.axes, 1):
            start, count, total = box.starts[i], box.sizes[i], axis.positions_in(phase[i - 1])
            if not isinstance(total, int):
                count = length(start, count, total)
            target = target.narrow(i, start * axis.spacing + phase[i - 1], count, axis.spacing)
        return target
