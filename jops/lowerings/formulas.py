"""Formulas from JAX's primitives, and back."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jops.lowerings.arithmetic import exact_quotient
from jops.shapes.formula import OPS, Formula, Operand, Tape

FLOATS = (np.dtype(np.float32), np.dtype(jnp.bfloat16), np.dtype(np.float16))
BYTES = (np.dtype(np.int8), np.dtype(np.uint8))

_RULES: dict[str, Callable[..., Any]] = {
    "select": jnp.where,
    "and": jnp.logical_and,
    "or": jnp.logical_or,
    "round": jnp.rint,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "exact_div": exact_quotient,
}
_OWN_DERIVATIVES = ("relu", "relu6")


def evaluate(formula: Formula, inputs: Sequence[jax.Array], dtype: Any) -> list[jax.Array]:
    """Computes in `dtype`. An output that is an input keeps its own."""

    def typed(rule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *xs: rule(
            *(np.array(x, dtype) if isinstance(x, float) else x for x in xs)
        )

    rules = {op: typed(_RULES.get(op) or getattr(lax, op)) for op in OPS}
    results = formula.evaluate(rules, [x.astype(dtype) for x in inputs])
    each = zip(formula.outputs, results, strict=True)
    return [inputs[i] if i < len(inputs) else jnp.asarray(y, dtype) for i, y in each]


def of_primitive(name: str, params: Mapping[str, Any], count: int) -> Formula | None:
    """For an elementwise primitive with `count` operands, if it is among those listed."""
    tape, x = Tape(count), range(count)
    if params.get("out_dtype") or params.get("accuracy"):
        return None
    if name == "select_n" and count == 3:
        return tape.formula(tape("select", 0, 2, 1))
    if name == "square" or (name == "integer_pow" and params["y"] in (2, 3)):
        square = tape("mul", 0, 0)
        return tape.formula(tape("mul", square, 0) if params.get("y") == 3 else square)
    if name == "round" and params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        return None
    if name in ("copy", "convert_element_type"):
        return tape.formula(0)
    op = "add" if name == "add_any" else name
    return tape.formula(tape(op, *x)) if op in OPS else None


def name_of_custom(debug_info: Any) -> str | None:
    """That of a function with a derivative of its own, if it is one of JAX's that is listed."""
    source = inspect.getsourcefile(inspect.unwrap(jax.nn.relu))
    is_listed = (
        debug_info.func_name in _OWN_DERIVATIVES
        and getattr(debug_info, "func_filename", "") == source
    )
    return debug_info.func_name if is_listed else None


@functools.cache
def of_activation(name: str) -> Formula | None:
    """For a function in `jax.nn`, unless it has steps that are not listed."""
    tape = Tape(1)
    if name in _OWN_DERIVATIVES:
        return tape.formula(tape(name, 0))
    with jax.numpy_dtype_promotion("standard"):
        traced = jax.make_jaxpr(getattr(jax.nn, name))(np.float32(0))
    results = _copy(tape, traced, [0])
    return None if results is None else tape.formula(*results)


def _copy(tape: Tape, jaxpr: Any, inputs: Sequence[Operand]) -> list[Operand] | None:
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Operand]:
        return [
            float(each.val) if isinstance(each, Literal) else values[each] for each in atoms
        ]

    for eqn in jaxpr.eqns:
        name, operands, results = eqn.primitive.name, read(eqn.invars), None
        if name == "jit":
            results = _copy(tape, eqn.params["jaxpr"], operands)
        elif name == "custom_jvp_call":
            if op := name_of_custom(eqn.params["call_jaxpr"].debug_info):
                results = [tape(op, *operands)]
        elif step := of_primitive(name, eqn.params, len(operands)):
            results = [tape.apply(step, *operands)]
        if results is None:
            return None
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)
