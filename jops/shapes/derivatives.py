"""The derivatives of a formula, as further formulas. The slopes at kinks are JAX's."""

import functools
import math
from collections.abc import Sequence

from jops.shapes.formula import Formula, Tape


def _times_slope(tape: Tape, op: str, x: Sequence[int], y: int, i: int, t: int) -> int | None:
    """`t` times the slope of `y = op(*x)` along `x[i]`, or None if that is zero."""
    match op:
        case "add":
            return t
        case "sub":
            return tape("neg", t) if i else t
        case "neg":
            return tape("neg", t)
        case "mul":
            return tape("mul", t, x[1 - i])
        case "div" | "exact_div":
            quotient = tape("div", t, x[1])
            return tape("neg", tape("mul", quotient, y)) if i else quotient
        case "abs":
            return tape("select", tape("ge", x[0], 0.0), t, tape("neg", t))
        case "max" | "min":
            share = tape("select", tape("eq", x[1 - i], y), 0.5, 1.0)
            return tape("mul", t, tape("select", tape("eq", x[i], y), share, 0.0))
        case "exp":
            return tape("mul", t, y)
        case "expm1":
            return tape("mul", t, tape("add", y, 1.0))
        case "logistic":
            return tape("mul", t, tape("mul", y, tape("sub", 1.0, y)))
        case "tanh":
            return tape("mul", t, tape("mul", tape("add", 1.0, y), tape("sub", 1.0, y)))
        case "erf" | "erfc":
            bell = tape("exp", tape("neg", tape("mul", x[0], x[0])))
            height = (2 if op == "erf" else -2) / math.sqrt(math.pi)
            return tape("mul", t, tape("mul", bell, height))
        case "select" if i:
            return tape("select", x[0], *((t, 0.0) if i == 1 else (0.0, t)))
        # Their results tell their slopes, so their operands need not be stored.
        case "relu":
            return tape("select", tape("gt", y, 0.0), t, 0.0)
        case "relu6":
            return tape("select", tape("and", tape("gt", y, 0.0), tape("lt", y, 6.0)), t, 0.0)
    return None


def _added(tape: Tape, a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else tape("add", a, b)


def _without_zeros(tape: Tape, values: Sequence[int | None]) -> tuple[Formula, list[bool]]:
    given = (each for each in values if each is not None)
    return tape.formula(*given), [each is not None for each in values]


@functools.lru_cache(maxsize=1024)
def tangents(
    formula: Formula, moving: tuple[bool, ...], stored: int | None
) -> tuple[Formula, list[bool]]:
    """The tangents of the outputs that are not zero, and which those are.

    Its inputs are those of `formula`, one more, and a tangent for each input that is
    `moving`. The one more is the output whose number is `stored`, or else is not read.
    """
    count = formula.inputs
    tape, numbers = Tape(count + 1 + sum(moving)), iter(range(count + 1, 2 * count + 1))
    values = tape.copy(
        formula, range(count), {} if stored is None else {formula.outputs[stored]: count}
    )
    slopes: list[int | None] = [next(numbers) if each else None for each in moving]
    for step, y in zip(formula.steps, values[count:], strict=True):
        x, total = [values[each] for each in step.operands], None
        for i, t in enumerate(map(slopes.__getitem__, step.operands)):
            if t is not None:
                total = _added(tape, total, _times_slope(tape, step.op, x, y, i, t))
        slopes.append(total)
    return _without_zeros(tape, [slopes[each] for each in formula.outputs])


def with_slope(formula: Formula) -> Formula:
    """With one more output: the slope of the last one along the first input."""
    last = formula.giving(formula.outputs[-1:])
    linear, _ = tangents(last, (True, *[False] * (formula.inputs - 1)), None)
    tape, inputs = Tape(formula.inputs), range(formula.inputs)
    values = tape.copy(formula, inputs)
    slope = tape.apply(linear, *inputs, 0.0, 1.0)
    return tape.formula(*(values[i] for i in formula.outputs), slope)


@functools.lru_cache(maxsize=1024)
def cotangents(
    formula: Formula, wanted: tuple[bool, ...], given: tuple[bool, ...]
) -> tuple[Formula, list[bool]]:
    """The cotangents of the inputs that are `wanted` and not zero, and which those are.

    Its inputs are those of `formula`, and a cotangent for each output that is `given` one.
    """
    count = formula.inputs
    tape = Tape(count + sum(given))
    values, depends = tape.copy(formula, range(count)), list(wanted)
    for step in formula.steps:
        depends.append(any(map(depends.__getitem__, step.operands)))
    totals: list[int | None] = [None] * len(values)
    outputs = (output for output, has in zip(formula.outputs, given, strict=True) if has)
    for number, output in enumerate(outputs, count):
        totals[output] = _added(tape, totals[output], number)
    for number, step in reversed(list(enumerate(formula.steps, count))):
        x, t = [values[each] for each in step.operands], totals[number]
        for i, operand in enumerate(step.operands):
            if t is not None and depends[operand]:
                part = _times_slope(tape, step.op, x, values[number], i, t)
                totals[operand] = _added(tape, totals[operand], part)
    return _without_zeros(
        tape, [t if w else None for t, w in zip(totals, wanted, strict=False)]
    )
