"""Reads JAX's traced programs."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, jaxprs_in_params

from jops.ops.dispatch import PREFIX
from jops.shapes.layout import Shape

HIGH_LEVEL = "call_hi_primitive"
"""It holds an object whose methods are its rules, as the coming `remat` and `scan` do."""


def is_jops_call(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    return primitive.name == "jit" and params["name"].startswith(PREFIX)


def inner_programs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    if eqn.primitive.name != HIGH_LEVEL:
        yield from jaxprs_in_params(eqn.params)
        return
    rules = eqn.params["_prim"]
    expanded = jax.make_jaxpr(lambda *args: rules.expand(*rules.in_tree.unflatten(args)))
    yield expanded(*(each.aval for each in eqn.invars))


def shape_of(variable: Any) -> Shape:
    return getattr(variable.aval, "shape", ())


def is_variable(atom: Any) -> bool:
    return isinstance(atom, Var)


def live(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that its results or effects need."""
    needed, kept = set(filter(is_variable, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(filter(is_variable, eqn.invars))
            kept.append(eqn)
    return kept[::-1]
