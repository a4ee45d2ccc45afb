"""Layout strings: which axis of an array is which."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jops.shapes.errors import ShapeError

type Shape = tuple[int, ...]

MAX_SPATIAL_RANK = 8
_DEFAULT_SPATIAL = "QRSTUDHW"
_TOKEN = re.compile(r"\.\.\.|[A-Z]|[1-9][0-9]{0,8}[a-z]")


class Axis(NamedTuple):
    """An axis of an array. A packed sub-axis has its extent in `factor`."""

    name: str
    factor: int | None = None


_BATCH_AXES = Axis("...")


@dataclasses.dataclass(frozen=True)
class Layout:
    """A parsed layout string, with the name of the argument that gave it."""

    argument: str
    text: str
    axes: tuple[Axis, ...]

    @classmethod
    def parse(cls, text: Any, argument: str) -> "Layout":
        if not isinstance(text, str):
            raise TypeError(f'`{argument}` must be a string such as "NHWC", but got {text!r}.')
        if text.islower():
            text = re.sub(r"(?<![0-9])[a-z]", lambda match: match[0].upper(), text)
        tokens = _TOKEN.findall(text)
        if not text or "".join(tokens) != text:
            raise ShapeError(
                f'`{argument}` "{text}" is not a layout. Write one capital per '
                'axis ("NHWC"), "..." for any batch axes, and a size before a '
                'packed sub-axis ("NCHW16c").'
            )
        axes = tuple(
            Axis(token[-1].upper(), int(token[:-1])) if token[0].isdigit() else Axis(token)
            for token in tokens
        )
        layout = cls(argument, text, axes)
        layout._check_letters()
        return layout

    def _check_letters(self) -> None:
        for axis in self.axes:
            if self.names.count(axis.name) > 1:
                raise ShapeError(f"{self} repeats {axis.name}. Name each axis once.")
            if axis.name not in self.names:
                raise ShapeError(
                    f"{self} packs axis {axis.name} but has no capital {axis.name}."
                )
        if _BATCH_AXES in self.axes and "N" in self.names:
            raise ShapeError(f'{self} has both "..." and N for the batch. Keep one.')

    def __str__(self) -> str:
        return f'`{self.argument}` "{self.text}"'

    @property
    def names(self) -> tuple[str, ...]:
        """The logical axes, in order."""
        return tuple(axis.name for axis in self.axes if axis.factor is None)

    @property
    def batch(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name[0] in "N.")

    @property
    def spatial(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name[0] not in "N.C")

    @property
    def channels_first(self) -> bool:
        return self.names.index("C") < self.names.index(self.spatial[0])

    @property
    def channels_last(self) -> bool:
        return self.names.index("C") > self.names.index(self.spatial[-1])

    def position(self, name: str) -> int:
        return self.axes.index(Axis(name))

    def with_batch_rank(self, rank: int) -> "Layout":
        """Replaces "..." with `rank` named batch axes."""
        if _BATCH_AXES not in self.axes:
            return self
        names = ["N"] if rank == 1 else [f"N{i}" for i in range(rank)]
        at = self.axes.index(_BATCH_AXES)
        axes = (*self.axes[:at], *map(Axis, names), *self.axes[at + 1 :])
        return dataclasses.replace(self, axes=axes)

    def fitted(self, shape: Shape, operand: str) -> "Layout":
        """Checks that the layout describes `shape`, and resolves "..."."""
        layout = self.with_batch_rank(len(shape) - len(self.axes) + 1)
        if len(layout.axes) != len(shape):
            raise ShapeError(
                f"{self} names {len(layout.axes)} axes, but `{operand}` has "
                f"{len(shape)}: its shape is {shape}."
            )
        for axis, size in zip(layout.axes, shape, strict=True):
            if axis.factor not in (None, size):
                raise ShapeError(
                    f"{self} packs {axis.factor} of axis {axis.name}, but "
                    f"`{operand}` has {size} there: its shape is {shape}."
                )
        return layout

    def matching(self, other: "Layout") -> "Layout":
        """Checks that the layout reorders `other`, and resolves "..."."""
        layout = self.with_batch_rank(len(other.batch))
        if set(layout.names) != set(other.names):
            raise ShapeError(f"{self} must name the same axes as {other}.")
        return layout

    def sizes(self, shape: Shape) -> dict[str, int]:
        """The size of each logical axis of an array of this shape."""
        sizes = dict.fromkeys(self.names, 1)
        for axis, size in zip(self.axes, shape, strict=True):
            sizes[axis.name] *= size
        return sizes

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        """The shape of an array with these logical sizes."""
        return tuple(
            axis.factor or self._outer_size(axis.name, sizes[axis.name]) for axis in self.axes
        )

    def _outer_size(self, name: str, size: int) -> int:
        block = math.prod(a.factor or 1 for a in self.axes if a.name == name)
        if size % block != 0:
            raise ShapeError(
                f"{self} packs axis {name} in blocks of {block}, but its size is "
                f"{size}. Pad that axis to a multiple of {block}."
            )
        return size // block


def default_spatial(rank: int) -> str:
    _check_spatial_rank(rank)
    return _DEFAULT_SPATIAL[-rank:]


def _check_spatial_rank(rank: int) -> None:
    if not 1 <= rank <= MAX_SPATIAL_RANK:
        raise ShapeError(
            f"`x` must have 1 to {MAX_SPATIAL_RANK} spatial axes, but its "
            f"`layout` and the window give it {rank}."
        )


def parse_data_layout(text: Any) -> Layout:
    layout = Layout.parse(text, "layout")
    if "C" not in layout.names:
        raise ShapeError(f"{layout} has no channel axis. Add C.")
    _check_spatial_rank(len(layout.spatial))
    return layout


def data_layout(text: Any, shape: Shape, spatial: str | None) -> Layout:
    """The layout of `x`: `text`, or channels last behind the axes `spatial`."""
    if text is None:
        text = _default_layout(shape, spatial)
    layout = parse_data_layout(text).fitted(shape, "x")
    for name, size in layout.sizes(shape).items():
        if size == 0 and name not in layout.batch:
            raise ShapeError(
                f"`x` of shape {shape} is empty along axis {name} of {layout}. "
                "Only a batch axis may be empty."
            )
    return layout


def _default_layout(shape: Shape, spatial: str | None) -> str:
    if spatial is None:
        if len(shape) < 4:
            options = {3: '"NWC" or "HWC"', 2: '"WC" or "CW"'}.get(len(shape))
            raise ShapeError(
                f"`x` of shape {shape} needs a `layout`, since it could be {options}."
                if options
                else f"`x` of shape {shape} needs a spatial axis and a channel axis."
            )
        spatial = default_spatial(len(shape) - 2)
    return f"{batch_prefix(len(shape) - len(spatial) - 1)}{spatial}C"


def batch_prefix(rank: int) -> str:
    return "" if rank <= 0 else "N" if rank == 1 else "..."


def usual_layouts(ndim: int, spatial: Sequence[str]) -> tuple[str, str]:
    """Channels last and channels first, for an array of `ndim` axes."""
    batch, letters = batch_prefix(ndim - len(spatial) - 1), "".join(spatial)
    return f"{batch}{letters}C", f"{batch}C{letters}"


@dataclasses.dataclass(frozen=True)
class Frame:
    """How a call's data and result relate to `(batch, *spatial, channels)`."""

    layout: Layout
    out_layout: Layout
    shape: Shape

    @property
    def order(self) -> tuple[str, ...]:
        return (*self.layout.batch, *self.layout.spatial, "C")

    def _sizes(self, names: Sequence[str]) -> Shape:
        sizes = self.layout.sizes(self.shape)
        return tuple(sizes[name] for name in names)

    @property
    def batch_shape(self) -> Shape:
        return self._sizes(self.layout.batch)

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def spatial_shape(self) -> Shape:
        return self._sizes(self.layout.spatial)

    @property
    def channels(self) -> int:
        return self._sizes("C")[0]

    def out_shape(self, spatial_shape: Shape, channels: int) -> Shape:
        sizes = (*self.batch_shape, *spatial_shape, channels)
        return self.out_layout.shape(dict(zip(self.order, sizes, strict=True)))
