"""Remembers how a cotangent was made, so that the step which reads it can make it instead.

JAX transposes one equation at a time. `jit` drops the steps whose results nothing then reads.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jops.shapes.formula import Formula
from jops.shapes.geometry import ConvPass


class OfFormula(NamedTuple):
    formula: Formula
    operands: Sequence[Any]


class OfConvolution(NamedTuple):
    conv_pass: ConvPass
    operands: Sequence[Any]
    params: dict[str, Any]


_origins: dict[int, OfFormula | OfConvolution] = {}


def note(value: Any, origin: OfFormula | OfConvolution) -> None:
    if isinstance(value, jax.core.Tracer):
        _origins[id(value)] = origin
        weakref.finalize(value, _origins.pop, id(value), None)


def of(value: Any) -> OfFormula | OfConvolution | None:
    return _origins.get(id(value))


def forget(value: Any) -> None:
    """For one that will be stored anyway."""
    _origins.pop(id(value), None)
