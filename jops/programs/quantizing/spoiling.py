"""Carries a model's NaNs and infinities past its bytes, which hold neither."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jops.programs.constants import Program
from jops.programs.jaxprs import inner_programs, is_variable, live
from jops.programs.quantizing.layers import is_layer
from jops.shapes.dtypes import is_inexact
from jops.shapes.formula import IDENTITY

_UNSAFE = {
    *("sqrt", "rsqrt", "log", "log1p", "pow", "exp", "exp2", "expm1", "sinh", "cosh", "rem"),
    *("asin", "acos", "acosh", "atanh", "erf_inv", "lgamma", "digamma"),
}
_QUOTIENTS = ("div", "exact_div")


def _may_spoil(eqn: JaxprEqn) -> bool:
    """Whether it has a pole, a limited domain or exponential growth."""
    name, p = eqn.primitive.name, eqn.params
    if name in _QUOTIENTS:
        return is_variable(eqn.invars[1])
    formula = p["epilogue"].formula if "epilogue" in p else p.get("formula", IDENTITY)
    constants = {i for i, s in enumerate(formula.steps, formula.inputs) if not s.operands}
    return (
        name in _UNSAFE
        or (name == "integer_pow" and p["y"] < 0)
        or any(
            s.op in _UNSAFE or (s.op in _QUOTIENTS and s.operands[1] not in constants)
            for s in formula.steps
        )
        or any(_may_spoil(each) for inner in inner_programs(eqn) for each in inner.eqns)
    )


class Spoiling:
    """It looks at the first layer after an input, or after a step that can make such values.

    The model may clean them before that layer.
    """

    def __init__(self, program: Program) -> None:
        jaxpr = program.jaxpr
        inputs = zip(jaxpr.invars, jaxpr.in_avals, strict=True)
        raw = {v for v, aval in inputs if is_inexact(aval.dtype)}
        entries: dict[Any, set[Var]] = collections.defaultdict(set)
        for eqn in live(jaxpr):
            read = list(filter(is_variable, eqn.invars))
            entered, passed = (read[:1], read[1:]) if is_layer(eqn) else ([], read)
            for v in eqn.outvars:
                entries[v].update(raw.intersection(entered), *map(entries.__getitem__, read))
            if not raw.isdisjoint(passed) or _may_spoil(eqn):
                raw.update(eqn.outvars)
        self._of_outputs = [entries[v] if is_variable(v) else set() for v in jaxpr.outvars]
        self._entries = set().union(*self._of_outputs)
        self._spoilt: dict[Any, jax.Array] = {}
        self._batches: set[Any] = set()

    def watch(self, eqn: JaxprEqn, x: jax.Array) -> None:
        """`x` is the input of the convolution `eqn`."""
        self._batches.add(x.shape[0])
        if eqn.invars[0] in self._entries:
            sums = x.sum(range(1, x.ndim), np.float32)
            self._spoilt[eqn.invars[0]] = ~jnp.isfinite(sums)

    def applied(self, outputs: Any) -> Any:
        """With NaNs for each spoilt example, or everywhere if the examples cannot be told."""
        leaves, structure = jax.tree.flatten(outputs)
        return jax.tree.unflatten(structure, map(self._output, leaves, self._of_outputs))

    def _output(self, y: Any, entries: set[Var]) -> Any:
        if not is_inexact(jax.typeof(y).dtype):
            return y
        for flags in (each for v, each in self._spoilt.items() if v in entries):
            has_examples = self._batches == set(y.shape[:1])
            where = flags.reshape(-1, *[1] * (y.ndim - 1)) if has_examples else flags.any()
            y = jnp.where(where, np.nan, y)
        return y
