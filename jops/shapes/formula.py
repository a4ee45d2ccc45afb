"""Elementwise steps on some arrays, as data that JAX and the kernels can both evaluate.

A formula knows nothing of shapes. Its values are numbered: the inputs, and then each step's.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

type Operand = int | float
"""The number of a value, or a float that stands for itself."""

COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
TRANSCENDENTAL = ("exp", "expm1", "logistic", "tanh", "erf", "erfc")
OPS = (
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "round"),
    *TRANSCENDENTAL,
    *(*COMPARISONS, "and", "or", "select", "relu", "relu6", "exact_div"),
)
"""They are named as in `lax`. `exact_div` may not become a product with a reciprocal."""


class Step(NamedTuple):
    """The op `"constant"` has a float and no operands."""

    op: str
    operands: tuple[int, ...]
    constant: float = 0.0


@dataclasses.dataclass(frozen=True)
class Formula:
    inputs: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def evaluate(
        self, rules: Mapping[str, Callable[..., Any]], inputs: Sequence[Any]
    ) -> list[Any]:
        """Constants reach the rules as Python floats."""
        values = list(inputs)
        for op, operands, constant in self.steps:
            values.append(
                rules[op](*map(values.__getitem__, operands)) if operands else constant
            )
        return [values[i] for i in self.outputs]

    def pruned(self, kept: Sequence[int] = ()) -> tuple["Formula", list[int]]:
        """With only what its outputs need and the inputs `kept`, and which inputs those are."""
        needed = {*self.outputs, *kept}
        for number, step in reversed(list(enumerate(self.steps, self.inputs))):
            needed.update(step.operands if number in needed else ())
        new = {old: i for i, old in enumerate(sorted(needed))}
        inputs = [old for old in new if old < self.inputs]
        steps = (self.steps[old - self.inputs] for old in new if old >= self.inputs)
        renamed = (s._replace(operands=tuple(map(new.__getitem__, s.operands))) for s in steps)
        outputs = tuple(map(new.__getitem__, self.outputs))
        return Formula(len(inputs), tuple(renamed), outputs), inputs

    def giving(self, outputs: Sequence[int]) -> "Formula":
        return dataclasses.replace(self, outputs=tuple(outputs))


IDENTITY = Formula(1, (), (0,))
SUM, PRODUCT = (Formula(2, (Step(op, (0, 1)),), (2,)) for op in ("add", "mul"))


class Tape:
    """Writes a formula a step at a time, and each distinct step once."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._numbers: dict[Step, int] = {}

    def __call__(self, op: str, *operands: Operand) -> int:
        return self._number(Step(op, tuple(map(self.value, operands))))

    def value(self, operand: Operand) -> int:
        if isinstance(operand, int):
            return operand
        return self._number(Step("constant", (), operand))

    def _number(self, step: Step) -> int:
        return self._numbers.setdefault(step, self._inputs + len(self._numbers))

    def copy(
        self,
        formula: Formula,
        inputs: Sequence[Operand],
        known: Mapping[int, int] | None = None,
    ) -> list[int]:
        """Gives every value of `formula`. Those that are `known` are not computed again."""
        values = list(map(self.value, inputs))
        for op, operands, constant in formula.steps:
            if known and len(values) in known:
                values.append(known[len(values)])
            elif operands:
                values.append(self(op, *map(values.__getitem__, operands)))
            else:
                values.append(self.value(constant))
        return values

    def apply(self, formula: Formula, *inputs: Operand) -> int:
        """The one output of `formula`."""
        (output,) = formula.outputs
        return self.copy(formula, inputs)[output]

    def formula(self, *outputs: Operand) -> Formula:
        numbers = tuple(map(self.value, outputs))
        return Formula(self._inputs, tuple(self._numbers), numbers)
