"""Moves arrays between their layouts and the canonical order."""

from collections.abc import Callable, Mapping, Sequence

import jax

from jops.ops.dispatch import Plan
from jops.ops.sharding import Cuts, Sources
from jops.primitives.reorder import inverse, reorder
from jops.shapes.layout import Frame, Layout, Shape

type Transpose = Callable[[jax.Array, Shape], jax.Array]


def transpose_for(implementation: str | None) -> Transpose:
    return transposed if implementation == "xla" else reorder


def transposed(x: jax.Array, permutation: Shape) -> jax.Array:
    """A NumPy array stays one."""
    return x.transpose(permutation)


def _digits(layout: Layout, order: Sequence[str]) -> Shape:
    """The positions of the layout's axes, each logical one before its sub-axes."""
    axes = layout.axes
    return tuple(
        sorted(
            range(len(axes)),
            key=lambda i: (order.index(axes[i].name), axes[i].factor is not None),
        )
    )


def unpack(
    x: jax.Array, layout: Layout, order: Sequence[str], transpose: Transpose = transposed
) -> jax.Array:
    """Gives `x` one axis per name in `order`."""
    sizes = layout.sizes(x.shape)
    return transpose(x, _digits(layout, order)).reshape([sizes[name] for name in order])


def pack(
    x: jax.Array, order: Sequence[str], layout: Layout, transpose: Transpose = transposed
) -> jax.Array:
    """The inverse of `unpack`."""
    shape = layout.shape(dict(zip(order, x.shape, strict=True)))
    digits = _digits(layout, order)
    return transpose(x.reshape([shape[i] for i in digits]), inverse(digits))


def to_canonical(
    x: jax.Array, layout: Layout, frame: Frame, transpose: Transpose = transposed
) -> jax.Array:
    x = unpack(x, layout, frame.order, transpose)
    return x.reshape(frame.batch, *x.shape[len(frame.batch_shape) :])


def from_canonical(y: jax.Array, frame: Frame, transpose: Transpose = transposed) -> jax.Array:
    y = y.reshape(*frame.batch_shape, *y.shape[1:])
    return pack(y, frame.order, frame.out_layout, transpose)


def same_axes(source: Layout, target: Layout) -> Sources:
    """Each logical axis of `target` takes its sharding from the first operand."""
    return tuple(
        None if axis.factor else (0, source.position(axis.name)) for axis in target.axes
    )


def cuts_along(names: Sequence[str], result: Layout, operands: Mapping[int, Layout]) -> Cuts:
    """The cuts along logical axes that `operands`, by their numbers, share with the result."""
    packed = {a.name for each in (result, *operands.values()) for a in each.axes if a.factor}
    return {
        result.position(name): {i: each.position(name) for i, each in operands.items()}
        for name in names
        if name not in packed
    }


def spatial_axes(frame: Frame) -> list[int]:
    """Where they are for a function of `in_own_order`."""
    return list(map(frame.layout.names.index, frame.layout.spatial))


def in_own_order(
    frame: Frame, sizes: Shape, channels: int, function: Callable[[jax.Array], jax.Array]
) -> Plan:
    """For an op that needs no canonical order. `function` gets packed axes whole."""
    layout = frame.layout
    frame.out_shape(sizes, channels)
    return Plan(
        run=lambda x: pack(function(unpack(x, layout, layout.names)), layout.names, layout),
        layouts=(layout.text,) * 2,
        sources=same_axes(layout, layout),
        cuts=cuts_along(layout.batch, layout, {0: layout}),
    )
