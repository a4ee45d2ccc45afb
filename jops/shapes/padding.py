"""Every spelling of `padding`."""

from collections.abc import Sequence
from typing import Any

from jax.core import max_dim

from jops.shapes.arguments import PerAxis, choice, integer, per_axis
from jops.shapes.errors import ShapeError
from jops.shapes.sizes import ceil_div
from jops.shapes.window import Window

type Padding = str | PerAxis | Sequence[PerAxis]

_NAMES = ("VALID", "SAME", "SAME_LOWER", "CAUSAL")


def unpadded_windows(
    sizes: Sequence[int], strides: Any, dilation: Any, axes: Sequence[str]
) -> tuple[Window, ...]:
    return tuple(
        map(
            Window,
            sizes,
            per_axis(strides, "strides", axes),
            per_axis(dilation, "dilation", axes),
        )
    )


def is_named(padding: Any, prefix: str) -> bool:
    return isinstance(padding, str) and padding.upper().startswith(prefix)


def padded_windows(
    windows: Sequence[Window], padding: Any, sizes: Sequence[int], axes: Sequence[str]
) -> tuple[Window, ...]:
    """Gives `windows` the `padding` that they take on an input of `sizes`."""
    if isinstance(padding, str):
        name = choice(padding, "padding", _NAMES)
        pairs = [_named(name, *each) for each in zip(windows, sizes, strict=True)]
    else:
        pairs = explicit_padding(padding, axes)
    return tuple(w.with_padding(*pair) for w, pair in zip(windows, pairs, strict=True))


def _named(name: str, window: Window, n: int) -> tuple[int, int]:
    if name == "VALID":
        return 0, 0
    if name == "CAUSAL":
        return window.span - 1, 0
    total = window.input_size(ceil_div(n, window.stride)) - n
    # The test keeps a symbolic total in a form that JAX can simplify.
    if window.span < window.stride:
        total = max_dim(total, 0)
    half = total // 2
    return (half, total - half) if name == "SAME" else (total - half, half)


def upsampling_padding(name: str, window: Window) -> tuple[int, int]:
    """What `lax.conv_transpose` pads its input with, once that is dilated by the stride."""
    span, stride = window.span, window.stride
    if name == "SAME":
        low = span - 1 if stride >= span else ceil_div(span + stride - 2, 2)
        return low, span + stride - 2 - low
    return span - 1, (stride if name == "CAUSAL" else max(span, stride)) - 1


def dilated_padding(
    windows: Sequence[Window], padding: str, sizes: Sequence[int], gaps: Sequence[int]
) -> list[tuple[int, int]]:
    """Named padding of a dilated input. All but "VALID" give `ceil(size * gap / stride)`."""
    name, pairs = choice(padding, "padding", _NAMES), []
    for window, n, gap in zip(windows, sizes, gaps, strict=True):
        if gap == 1 or name == "VALID":
            pairs.append(_named(name, window, n))
        else:
            step = -1 if name == "SAME_LOWER" else 1
            upsampling = Window(window.size, gap, window.dilation)
            low, high = upsampling_padding(name.removesuffix("_LOWER"), upsampling)[::step]
            pairs.append((low, high))
    return pairs


def explicit_padding(padding: Any, axes: Sequence[str]) -> list[tuple[int, int]]:
    """Reads numeric padding as one `(low, high)` pair per axis."""
    rank = len(axes)
    if not isinstance(padding, tuple):
        padding = (padding,) * rank
    if len(padding) == 2 * rank and not any(isinstance(p, tuple) for p in padding):
        raise ShapeError(
            f"`padding` {padding} is a flat list of {2 * rank} integers, and "
            "frameworks disagree on the order of those. Give one (low, high) "
            f"pair per axis, as in {[(0, 1)] * rank}."
        )
    if len(padding) != rank:
        raise ShapeError(
            f"`padding` has {len(padding)} entries, but there are {rank} spatial "
            f"axes ({', '.join(axes)}). Give an integer or a (low, high) pair for each."
        )
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in padding]
    if any(len(pair) != 2 for pair in pairs):
        raise ShapeError(
            f"Each entry of `padding` must be an integer or a (low, high) pair, "
            f"but got {padding}."
        )
    return [(integer(low, "padding"), integer(high, "padding")) for low, high in pairs]


def transposed_windows(
    windows: Sequence[Window],
    sizes: Sequence[int],
    axes: Sequence[str],
    *,
    padding: Any,
    output_padding: Any,
    output_size: Any,
    causal: bool = False,
) -> tuple[tuple[Window, ...], tuple[int, ...]]:
    """The padded windows and output sizes of a transposed op on an input of `sizes`.

    A `causal` one crops the high end only, since the adjoint of causal padding reads ahead.
    """
    extras = per_axis(output_padding, "output_padding", axes, minimum=0)
    same = causal or is_named(padding, "SAME")
    if any(extras) and (same or output_size is not None):
        raise ShapeError(
            '`output_padding` cannot be combined with `output_size`, or with "SAME" or '
            '"CAUSAL" padding, which fix the size themselves. Leave it out.'
        )
    wanted = None
    if output_size is not None:
        wanted = per_axis(output_size, "output_size", axes)
    elif same:
        wanted = tuple(n * w.stride for n, w in zip(sizes, windows, strict=True))
    padded = padded_windows(windows, 0 if causal else padding, wanted or sizes, axes)
    outputs = []
    for i, (window, n) in enumerate(zip(padded, sizes, strict=True)):
        least = (n - 1) * window.stride + 1 if same else window.input_size(n)
        slack = window.stride if same else max(window.stride, window.dilation)
        size = wanted[i] if wanted else least + extras[i]
        _check_transposed_size(size, least, slack, axes[i], output_size is not None)
        outputs.append(size)
    return padded, tuple(outputs)


def _check_transposed_size(
    size: int, least: int, slack: int, axis: str, requested: bool
) -> None:
    extra = size - least
    if isinstance(extra, int) and not 0 <= extra < slack:
        raise ShapeError(
            f"`output_size` is {size} along axis {axis}, but these arguments give "
            f"{least} to {least + slack - 1} there. Change it, or `padding`."
            if requested
            else f"`output_padding` is {extra} along axis {axis}, but it must be "
            f"less than the stride or the dilation, so at most {slack - 1}."
        )
    if isinstance(size, int) and size < 1:
        raise ShapeError(
            f"`padding` crops axis {axis} of the result to {size} cells. Take at "
            f"least {1 - size} from that axis's total `padding`."
        )
