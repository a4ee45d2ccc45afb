"""What a convolution's kernel is given, and what happens to a sum before it is stored."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from jops.codegen import machine
from jops.codegen.kernel import Kernel
from jops.codegen.records import CACHE_LINE, prefetch
from jops.codegen.storage import BYTES, itemsize
from jops.codegen.values import DOUBLE, FLOAT, INT32, Index, Value
from jops.codegen.views import View
from jops.kernels import formulas
from jops.shapes.formula import IDENTITY, Formula
from jops.shapes.layout import Shape

_TOGETHER = 4


@dataclasses.dataclass(frozen=True)
class Signature:
    """The operands are the source, the weights, the bias, the zero point and the extras.

    Attributes:
        words: The element of which each product takes a 32-bit word, if it does. The
            kernel then counts the channels of its source in words.
        has_zero_point: What padding holds, and what is taken from a source that is not
            in words.
        formula: Of the sums with their bias, and then the extras.
        extras: Whether each is as large as the target or has a value per channel, and
            its element.
        has_fixed_weights: Whether they are packed once, ahead of all calls.
    """

    source: str = FLOAT
    weights: str = FLOAT
    words: str | None = None
    has_bias: bool = False
    has_zero_point: bool = False
    formula: Formula = IDENTITY
    extras: tuple[tuple[bool, str], ...] = ()
    results: tuple[str, ...] = (FLOAT,)
    has_fixed_weights: bool = False

    @property
    def sums(self) -> str:
        return INT32 if self.source in BYTES else FLOAT

    def cycles(self, target: Shape) -> float:
        """Those of the formula."""
        return math.prod(target) / machine.current().lanes * formulas.cycles(self.formula)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """An extra with one axis has a value per channel. Any other is laid out as the results."""

    bias: View | None
    signature: Signature = Signature()
    zero_point: View | None = None
    extras: tuple[View, ...] = ()
    results: tuple[View, ...] = ()

    @classmethod
    def of(
        cls, kernel: Kernel, signature: Signature, target: Shape, channels: int
    ) -> "Epilogue":
        """Declares the operands that follow the weights, and the results."""
        s = signature
        return cls(
            kernel.input((channels,), s.sums) if s.has_bias else None,
            s,
            kernel.input((1,)) if s.has_zero_point else None,
            tuple(kernel.input(target if whole else (channels,), e) for whole, e in s.extras),
            tuple(kernel.output(target, element) for element in s.results),
        )

    def narrow(self, start: Index, count: Index) -> "Epilogue":
        """For some of the channels."""
        extras = (x.narrow(0, start, count) if x.ndim == 1 else x for x in self.extras)
        bias = self.bias and self.bias.narrow(0, start, count)
        return dataclasses.replace(self, bias=bias, extras=tuple(extras))

    @property
    def padding(self) -> Index:
        """A source that is not in words has had its zero point taken from it."""
        return self.zero_point.broadcast() if self.zero_point and self.signature.words else 0

    @property
    def has_whole_extras(self) -> bool:
        return any(x.ndim > 1 for x in self.extras)

    def touched(self, target: View) -> list[View]:
        """What `store` will load and store, for a part of the first result."""
        others = (*(x for x in self.extras if x.ndim > 1), *self.results[1:])
        return [*map(target.within, others), target]

    def prefetch(self, rows: Sequence[View]) -> None:
        """What `store` will load. It could not otherwise overlap the products before it."""
        for row, extra in itertools.product(rows, (x for x in self.extras if x.ndim > 1)):
            for each in row.within(extra).vectors():
                prefetch(each.address())

    def prefetch_onward(self, rows: Sequence[View], distance: int) -> None:
        """What `store` will touch `distance` channels on, which no processor foresees."""
        for view in itertools.chain(*map(self.touched, rows)):
            size = itemsize(view.element)
            for start in range(distance * size, 2 * distance * size, CACHE_LINE):
                prefetch(view.address() + start, level=2)

    def store(self, sums: Sequence[Sequence[Value]], rows: Sequence[View]) -> None:
        """Each row of the first result gets one list of vectors. A row may be stored twice."""
        places = [
            (v, row, i)
            for each, row in zip(sums, rows, strict=True)
            for i, v in enumerate(each)
        ]
        for start in range(0, len(places), _TOGETHER):
            # LLVM moves no load above a store, so the loads of a few vectors come first.
            some = places[start : start + _TOGETHER]
            inputs = [self._inputs(*each) for each in some]
            results = formulas.evaluate(self.signature.formula, inputs, self.signature.results)
            for (_, row, i), values in zip(some, results, strict=True):
                targets = (row, *map(row.within, self.results[1:]))
                for target, value in zip(targets, values, strict=True):
                    target.vectors()[i].store(value)

    def _inputs(self, vector: Value, row: View, i: int) -> list[Value]:
        total = vector
        if self.bias or vector.element == DOUBLE:
            total = vector.astype(self.signature.sums) + (
                self.bias.vectors()[i].load() if self.bias else 0
            )
        extras = (x if x.ndim == 1 else row.within(x) for x in self.extras)
        return [total, *(x.vectors()[i].load() for x in extras)]
