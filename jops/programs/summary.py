"""Lists the convolutions and pools of a function without running it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal

from jops.ops import dispatch
from jops.programs import field, stock, work
from jops.programs.abstract_call import trace
from jops.programs.field import Field, Mark
from jops.programs.interception import ENTERED, LOOPS, unfused
from jops.programs.jaxprs import inner_programs, is_jops_call, live, shape_of
from jops.programs.rows import Place, describe, describe_step
from jops.programs.summary_table import Row, Summary
from jops.shapes.errors import ShapeError


def summary(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Summary:
    """Infers every convolution and pool of `fn(*args, **kwargs)`, without running it.

    Any array may be a `jax.ShapeDtypeStruct`, with symbolic sizes too. Stock JAX's
    convolutions and pools are listed as well. If a shape rule breaks, the error
    says which call it was.

    Examples:
        >>> def model(x, w):
        ...     return jops.max_pool(jops.conv(x, w, padding="SAME"), 2)
        >>> table = jops.summary(model, jnp.ones((1, 8, 8, 3)), jnp.ones((3, 3, 3, 16)))
        >>> [(row.op, row.shapes[-1], row.receptive_field) for row in table.rows]
        [('conv', (1, 8, 8, 16), (3, 3)), ('max_pool', (1, 4, 4, 16), (4, 4))]
    """
    try:
        jaxpr = trace(fn, args, kwargs)
    except ShapeError as error:
        calls = _calls_before_failure(fn, args, kwargs)
        after = f", after {calls[-1]}" if calls else ""
        error.args = (f"In op {len(calls) + 1}{after}: {error}",)
        raise
    rows: list[Row] = []
    with unfused(True):
        _walk(jaxpr, [], Place(), rows)
    return Summary(tuple(rows))


def _calls_before_failure(fn: Any, args: Any, kwargs: Any) -> list[str]:
    calls: list[str] = []
    token = dispatch.trail.set(calls)
    # A jitted block that has been traced before would not make its calls again.
    with jax.disable_jit(), contextlib.suppress(Exception):
        trace(fn, args, kwargs)
    dispatch.trail.reset(token)
    return calls


def _walk(jaxpr: Jaxpr, inputs: Sequence[Field], place: Place, rows: list[Row]) -> list[Field]:
    """Adds the program's rows, and gives the fields of its outputs."""
    # The operands that a call or a branch does not pass on come first.
    given = zip(jaxpr.invars[::-1], inputs[::-1], strict=False)
    fields = {v: each for v, each in given if len(each) == len(shape_of(v))}

    def read(variables: Sequence[Any]) -> list[Field]:
        known = (None if isinstance(v, Literal) else fields.get(v) for v in variables)
        return [each or field.filled(v) for each, v in zip(known, variables, strict=True)]

    # A frozen function has steps outside any call, beside those that they have replaced.
    needed = set(map(id, live(jaxpr)))
    for eqn in jaxpr.eqns:
        name, here, operands = eqn.primitive.name, place.at(eqn), read(eqn.invars)
        results = [field.filled(v, Mark.UNKNOWN) for v in eqn.outvars]
        if is_jops_call(eqn.primitive, eqn.params) or name in stock.NAMES:
            added, seen = describe(eqn, operands, here)
            rows += added
            results = [seen if len(seen) == len(each) else each for each in results]
        elif work.is_step(eqn):
            rows += [describe_step(eqn, here)] * (id(eqn) in needed)
        elif programs := list(inner_programs(eqn)):
            outputs = [_walk(inner, operands, here.inside(eqn), rows) for inner in programs]
            # A loop's result has been through its body an unknown number of times.
            if name in ENTERED and name not in LOOPS:
                results = list(map(field.widest, zip(*outputs, strict=True)))
        else:
            results = [field.through_equation(eqn, operands, v) for v in eqn.outvars]
        fields.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)
