"""Attribute spellings that several frameworks share."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from jops.ops.conv import conv_transpose
from jops.shapes.arguments import frozen
from jops.shapes.errors import ShapeError, in_terms_of
from jops.shapes.layout import default_spatial


def frontend(
    name: str, function: Callable[..., Any], *fixed: Any, **terms: Any
) -> Callable[..., Any]:
    """`function` after its `fixed` arguments, with errors worded by `in_terms_of`."""
    return functools.partial(in_terms_of(name, **terms)(function), *fixed)


def channels_first(rank: int) -> str:
    return f"NC{default_spatial(rank)}"


def axes(value: Any, name: str, default: Any = None) -> Any:
    """A per-axis attribute, in which one entry serves all axes and none is `default`."""
    value = frozen(value, name)
    if value in (None, ()):
        return default
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def lows_then_highs(padding: Any, name: str, rank: int) -> Any:
    """Padding as one value, one per axis, or all the low ends and then the high ends."""
    padding = axes(padding, name, 0)
    if isinstance(padding, tuple) and len(padding) == 2 * rank:
        return tuple(zip(padding[:rank], padding[rank:], strict=True))
    return padding


def padding_for_size(
    x: jax.Array,
    w: jax.Array,
    options: Mapping[str, Any],
    target: Sequence[int],
    *,
    extra_cell_low: bool,
    extras: Sequence[int] | None = None,
) -> list[tuple[int, int]]:
    """The padding that crops a transposed convolution to `target` at both ends.

    `extras` is output padding, which counts as part of what is cropped. Where the
    result is too small, cells are added at the high end.
    """
    unpadded = functools.partial(conv_transpose, **{**options, "padding": 0})
    shape = jax.eval_shape(unpadded, x, w).shape
    sizes = [n for name, n in zip(options["layout"], shape, strict=True) if name not in "NC"]
    padding = []
    for n, wanted, extra in zip(sizes, target, extras or [0] * len(sizes), strict=True):
        low = max((n + extra - wanted + extra_cell_low) // 2, 0)
        padding.append((low, n - wanted - low))
    return padding


def refuse_unknown(op: str, extra: Collection[str], hints: Collection[str] = ()) -> None:
    """Only back-end hints, which do not change a result, may be left unread."""
    for name in extra:
        if name not in hints:
            raise TypeError(f"{op}: the attribute `{name}` is unknown or unsupported.")


def check_kernel(op: str, declared: Mapping[str, tuple[Any, Any]]) -> None:
    """Compares attributes with what the weight's shape says: `name: (given, actual)`."""
    for name, (given, actual) in declared.items():
        given = axes(given, name)
        if isinstance(actual, tuple) and not isinstance(given, tuple | None):
            given = (given,) * len(actual)
        if given not in (None, actual):
            raise ShapeError(
                f"{op}: `{name}` is {given}, but the weight's shape gives {actual}."
            )
