"""Padding that repeats the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.core import max_dim

from jops.shapes.arguments import choice
from jops.shapes.errors import ShapeError
from jops.shapes.sizes import surely_less
from jops.shapes.window import Window

PaddingMode = str | Sequence[str]

_MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")


class Margin(NamedTuple):
    """Cells before and after an axis. A negative count crops."""

    low: int = 0
    high: int = 0
    mode: str = "zeros"

    def check(self, n: int, axis: str) -> None:
        if surely_less(n - max_dim(-self.low, 0) - max_dim(-self.high, 0), 1):
            raise ShapeError(
                f"`padding` crops all {n} cells of axis {axis}, which leaves nothing "
                "for `padding_mode` to repeat."
            )


def parse_modes(value: Any, axes: Sequence[str]) -> tuple[str, ...]:
    modes = value if isinstance(value, tuple) else (value,) * len(axes)
    if len(modes) != len(axes):
        raise ShapeError(
            f"`padding_mode` has {len(modes)} entries, but there are {len(axes)} spatial "
            f"axes ({', '.join(axes)}). Give one mode, or one per axis."
        )
    return tuple(choice(mode, "padding_mode", _MODES) for mode in modes)


def repeats(margins: Sequence[Margin]) -> bool:
    return any(margin.mode != "zeros" for margin in margins)


def split_off(
    windows: Sequence[Window], sizes: Sequence[int], padding_mode: Any, axes: Sequence[str]
) -> tuple[tuple[Margin, ...], tuple[Window, ...], tuple[int, ...]]:
    """The padding that is not zeros, the windows without it, and the sizes with it."""
    margins, rest, padded = [], [], []
    for window, n, mode, axis in zip(
        windows, sizes, parse_modes(padding_mode, axes), axes, strict=True
    ):
        margin = Margin() if mode == "zeros" else Margin(window.low, window.high, mode)
        margin.check(n, axis)
        margins.append(margin)
        rest.append(window if mode == "zeros" else window.with_padding(0, 0))
        padded.append(n + margin.low + margin.high)
    return tuple(margins), tuple(rest), tuple(padded)
