"""Evaluates a formula on vectors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jops.codegen import elementary, machine
from jops.codegen.control import interleaved
from jops.codegen.storage import BYTES, DTYPES, rounded_bytes
from jops.codegen.values import (
    FLOAT,
    Value,
    constant,
    intrinsic,
    maximum,
    minimum,
    select,
)
from jops.shapes.formula import Formula, Step


def _vector(x: Any) -> Value:
    return x if isinstance(x, Value) else constant(x, FLOAT, machine.current().lanes)


def _or_nan(extreme: Callable[..., Value]) -> Callable[[Any, Any], Value]:
    def rule(a: Any, b: Any) -> Value:
        if isinstance(a, Value) and isinstance(b, Value):
            return select(a.is_nan(), a, extreme(a, b))
        return extreme(*map(_vector, (b, a) if isinstance(a, Value) else (a, b)))

    return rule


def _divided(a: Any, b: Any) -> Value:
    """XLA also multiplies by the reciprocal of a constant."""
    return _vector(a) / _vector(b) if isinstance(b, Value) or not b else _vector(a) * (1 / b)


def _on_vectors(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: rule(*map(_vector, operands))


_PLAIN: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg abs gt ge lt le".split()},  # noqa: SIM905
    **{name: getattr(elementary, name) for name in "exp expm1 logistic tanh erf erfc".split()},  # noqa: SIM905
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    "and": operator.and_,
    "or": operator.or_,
    "select": select,
    "exact_div": operator.truediv,
    "round": lambda x: intrinsic("roundeven", x),
    "relu": lambda x: maximum(0.0, x),
    "relu6": lambda x: minimum(6.0, maximum(0.0, x)),
}
RULES = {name: _on_vectors(rule) for name, rule in _PLAIN.items()}
RULES |= {"max": _or_nan(maximum), "min": _or_nan(minimum), "div": _divided}
_COSTS = {"div": 4, "exact_div": 4, "exp": 14, "expm1": 16, "logistic": 20, "tanh": 24}
_COSTS |= {"erfc": 34, "erf": 44, "constant": 0}


def evaluate(
    formula: Formula, inputs: Sequence[Sequence[Value]], elements: Sequence[str]
) -> list[list[Value]]:
    """For each list of `inputs`, the outputs that will be stored as `elements`."""
    with interleaved():
        return [_outputs(formula, each, elements) for each in inputs]


def _outputs(formula: Formula, inputs: Sequence[Value], elements: Sequence[str]) -> list[Value]:
    """One that is an input keeps its type, so that integer sums stay exact."""
    last = [
        _before_storing(formula, *each) for each in zip(formula.outputs, elements, strict=True)
    ]
    shorter = formula.giving([output for output, _ in last])
    results = shorter.evaluate(RULES, [x.astype(FLOAT) for x in inputs])
    stored = []
    for (output, is_rounded), y, element in zip(last, results, elements, strict=True):
        y = inputs[output] if output < len(inputs) else _vector(y)
        stored.append(rounded_bytes(y, element) if is_rounded else y)
    return stored


def _before_storing(formula: Formula, output: int, element: str) -> tuple[int, bool]:
    """Leaves out the clipping and rounding that storing a byte does, and says if it rounded."""
    if element not in BYTES:
        return output, False
    steps, limits = dict(enumerate(formula.steps, formula.inputs)), np.iinfo(DTYPES[element])
    bounds = {"min": Step("constant", (), limits.max), "max": Step("constant", (), limits.min)}
    while (
        (step := steps.get(output))
        and step.op in bounds
        and steps.get(step.operands[1]) == bounds[step.op]
    ):
        output = step.operands[0]
    return (step.operands[0], True) if step and step.op == "round" else (output, False)


def cycles(formula: Formula) -> float:
    """For one vector."""
    return sum(_COSTS.get(step.op, 1) for step in formula.steps) / 2
