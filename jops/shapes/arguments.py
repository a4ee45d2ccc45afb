"""Reads static arguments as people write them."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any, SupportsIndex

import jax
import numpy as np

from jops.shapes.errors import ShapeError
from jops.shapes.sizes import MAX_INDEX, are_static

type PerAxis = SupportsIndex | Sequence[SupportsIndex] | np.ndarray | jax.Array


def frozen(value: Any, name: str) -> Any:
    """Turns lists and arrays into tuples of Python scalars."""
    if value is None or type(value) in (int, str):
        return value
    if isinstance(value, tuple | list | range):
        return tuple([frozen(item, name) for item in value])
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"`{name}` is traced, but it must be known while tracing. Pass "
            "Python or NumPy values, or list it in jit's `static_argnames`."
        )
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return frozen(value.tolist(), name)
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"`{name}` cannot be a {type(value).__name__}.") from None
    return value


def integer(value: Any, name: str, minimum: int = -MAX_INDEX) -> int:
    if not are_static(value):
        return value
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` takes integers, but got {value!r}.")
    number = int(value)
    if number < minimum:
        raise ShapeError(f"`{name}` must be at least {minimum}, but got {number}.")
    if number > MAX_INDEX:
        raise ShapeError(f"`{name}` must be at most {MAX_INDEX}, but got {number}.")
    return number


def per_axis(value: Any, name: str, axes: Sequence[str], minimum: int = 1) -> tuple[int, ...]:
    """Reads one integer for all of `axes`, or one for each."""
    if not isinstance(value, tuple):
        return (integer(value, name, minimum),) * len(axes)
    if len(value) != len(axes):
        raise ShapeError(
            f"`{name}` has {len(value)} entries, but there are {len(axes)} "
            f"spatial axes ({', '.join(axes)}). Give one integer, or one per axis."
        )
    return tuple(integer(item, name, minimum) for item in value)


def real(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, but got {value!r}.")
    return float(value)


def positive_number(value: Any, name: str) -> float:
    if not real(value, name) > 0:
        raise ShapeError(f"`{name}` must be positive, but got {value}.")
    return float(value)


def flag(value: Any, name: str) -> bool:
    if frozen(value, name) not in (False, True):
        raise TypeError(f"`{name}` must be True or False, but got {value!r}.")
    return bool(value)


def choice(value: Any, name: str, choices: Collection[str]) -> str:
    """Finds `value` among `choices`, in any letter case."""
    for candidate in choices:
        if isinstance(value, str) and value.lower() == candidate.lower():
            return candidate
    error = ShapeError if isinstance(value, str) else TypeError
    listed = ", ".join(f'"{candidate}"' for candidate in choices)
    raise error(f"`{name}` must be one of {listed}, but got {value!r}.")
