"""Runs a traced function with all that does not depend on its inputs evaluated at once."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jops.programs.in_numpy import in_numpy
from jops.programs.interception import intercepted, mark_as_shared, unfused
from jops.programs.jaxprs import is_variable, live
from jops.shapes.sizes import are_static

Override = Callable[[JaxprEqn, list[Any]], list[Any] | None]
"""Gives the results of an equation from its operands, or None to leave it as it is."""

# A larger constant than this is not made of smaller ones, as a broadcast would make it.
_MOST_GROWN = 2**14


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: Jaxpr
    structure: Any
    """Of the function's result."""

    @classmethod
    def of(cls, function: Callable[..., Any], arrays: Sequence[Any]) -> "Program":
        with unfused(True):
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
        return cls(jaxpr, jax.tree.structure(shapes))

    def run(self, arrays: Sequence[Any], override: Override | None = None) -> Any:
        """Under `accelerate`, with known scales folded into known weights."""
        run = intercepted(_evaluate, changes_weights=True)
        return self.structure.unflatten(run(self.jaxpr, list(arrays), override))

    def folded(self, arrays: Sequence[Any]) -> "Program":
        """What `run` makes of it."""
        return dataclasses.replace(
            self, jaxpr=jax.make_jaxpr(lambda *xs: self.run(xs))(*arrays)
        )


def _evaluate(jaxpr: Jaxpr, arrays: Sequence[Any], override: Override | None) -> list[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *arrays), strict=True))
    eqns = live(jaxpr)
    readers = (set(filter(is_variable, eqn.invars)) for eqn in eqns)
    counts = collections.Counter(v for each in readers for v in each)
    counts.update(filter(is_variable, jaxpr.outvars))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in atoms]

    def mark(variables: Sequence[Any]) -> None:
        for variable in (each for each in variables if counts[each] > 1):
            mark_as_shared(values[variable])

    mark(jaxpr.invars)
    for eqn in eqns:
        operands, info = read(eqn.invars), eqn.source_info
        scopes = source_info_util.current_name_stack() + info.name_stack
        with source_info_util.user_context(info.traceback, name_stack=scopes):
            results = override and override(eqn, operands)
            results = results or _results(eqn, operands, override)
        for variable, result in zip(eqn.outvars, results, strict=True):
            values[variable] = result
        mark(eqn.outvars)
    return read(jaxpr.outvars)


def _results(eqn: JaxprEqn, operands: list[Any], override: Override | None) -> list[Any]:
    is_known = not any(isinstance(x, jax.core.Tracer) for x in operands)
    if is_known and not eqn.effects and _stays_small(eqn):
        if result := in_numpy(eqn, operands):
            return result
        with jax.core.eval_context():
            return bound(eqn, operands)
    if eqn.primitive.name in ("jit", "checkpoint", "remat2"):
        return _evaluate(eqn.params["jaxpr"], operands, override)
    return bound(eqn, operands)


def _stays_small(eqn: JaxprEqn) -> bool:
    shapes = [
        [getattr(v.aval, "shape", ()) for v in side] for side in (eqn.invars, eqn.outvars)
    ]
    before, after = (sum(map(math.prod, side)) for side in shapes)
    is_static = are_static(after) and eqn.primitive.name != "dim_as_value"
    return is_static and after <= max(4 * before, _MOST_GROWN)


def bound(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]
