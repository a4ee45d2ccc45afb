"""Convolution and pooling as NumPy loops in double precision. Shares no code with jops.

Data is `(N, *spatial, C)`, and a kernel is `(*taps, C // groups, O)`.
"""

import itertools
import math

import numpy as np


def wide(x):
    x = np.asarray(x)
    kind = {"c": np.complex128, "i": np.int64, "u": np.int64, "b": np.int64}
    return x.astype(kind.get(x.dtype.kind, np.float64))


def assert_close(actual, expected, tolerance=1e-5):
    """Compares relative to the largest finite expected value."""
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def _line(n, low, high, mode="zeros"):
    """The cell at each position of a padded axis, or -1."""
    if mode == "zeros":
        return [i if 0 <= i < n else -1 for i in range(-low, n + high)]
    kept = np.arange(max(-low, 0), n + min(high, 0))
    name = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return np.pad(kept, (max(low, 0), max(high, 0)), name).tolist()


def _pairs(sizes, taps, strides, padding, dilation, mode):
    """The output sizes, and for each tap an index of its outputs and of their cells."""
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    lines = [
        np.array(_line(n, *p, m.lower())) for n, p, m in zip(sizes, padding, modes, strict=True)
    ]
    starts = [
        np.arange(0, len(line) - d * (k - 1), s)
        for line, k, s, d in zip(lines, taps, strides, dilation, strict=True)
    ]
    pairs = []
    for tap in np.ndindex(*taps):
        read = [v[a + t * d] for v, a, t, d in zip(lines, starts, tap, dilation, strict=True)]
        outputs = np.ix_(*[np.flatnonzero(each >= 0) for each in read])
        cells = np.ix_(*[each[each >= 0] for each in read])
        pairs.append((tap, (slice(None), *outputs), (slice(None), *cells)))
    return [len(each) for each in starts], pairs


def _split(x, groups):
    return wide(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


def _join(x):
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def conv(x, w, *, strides, padding, dilation, groups=1, padding_mode="zeros"):
    geometry = (w.shape[:-2], strides, padding, dilation, padding_mode)
    sizes, pairs = _pairs(x.shape[1:-1], *geometry)
    x, w = _split(x, groups), _split(w, groups)
    y = np.zeros((len(x), *sizes, *w.shape[-2:]), np.result_type(x, w))
    for tap, outputs, cells in pairs:
        y[outputs] += np.einsum("...gi,igo->...go", x[cells], w[tap])
    return _join(y)


def conv_grads(x, w, dy, *, strides, padding, dilation, groups=1, padding_mode="zeros"):
    geometry = (w.shape[:-2], strides, padding, dilation, padding_mode)
    _, pairs = _pairs(x.shape[1:-1], *geometry)
    x, w, dy = (_split(each, groups) for each in (x, w, dy))
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    for tap, outputs, cells in pairs:
        np.add.at(dx, cells, np.einsum("...go,igo->...gi", dy[outputs], w[tap]))
        rows = [a.reshape(-1, *a.shape[-2:]) for a in (x[cells], dy[outputs])]
        dw[tap] = np.einsum("ngi,ngo->igo", *rows)
    return _join(dx), _join(dw)


def deform_conv(x, w, offsets, mask, *, strides, padding, dilation, groups):
    """Each tap weighs every cell by a tent around its point."""
    taps, rank = w.shape[:-2], x.ndim - 2
    offsets = wide(offsets).reshape(*offsets.shape[:-1], -1, math.prod(taps), rank)
    mask, count = mask.reshape(offsets.shape[:-1]), offsets.shape[-3]
    cells = np.stack(np.indices(x.shape[1:-1]), -1).reshape(-1, rank)
    outputs = np.stack(np.indices(offsets.shape[1:-3]), -1)[..., None, :]
    starts, planes, y = (
        outputs * strides - np.array(padding)[:, 0],
        _split(_planes(x), count),
        0,
    )
    for i, tap in enumerate(np.ndindex(*taps)):
        points = starts + np.multiply(tap, dilation) + offsets[..., i, :]
        tents = (1 - abs(points[..., None, :] - cells)).clip(0).prod(-1) * mask[..., i, None]
        read = _join(np.einsum("n...gk,nkgc->n...gc", tents, planes))
        y = y + np.einsum("...gi,igo->...go", _split(read, groups), _split(w[tap], groups))
    return _join(y)


def conv_bounds(x, w, dy, *, strides, padding, dilation, groups=1):
    """What the errors of a result and of its two gradients are relative to.

    For an output or a cell, that is the largest value that it reads, times the sum of the
    sizes of its weights. For a weight, it is the sum over windows of their largest cell
    times the size of their cotangent.
    """
    sizes, pairs = _pairs(x.shape[1:-1], w.shape[:-2], strides, padding, dilation, "zeros")
    x, w, dy = (abs(_split(each, groups)) for each in (x, w, dy))
    cells, cotangents = x.max(-1), dy.max(-1)
    per_output, per_cell = np.zeros((len(x), *sizes, groups)), np.zeros(x.shape[:-1])
    for _, outputs, read in pairs:
        per_output[outputs] = np.maximum(per_output[outputs], cells[read])
        per_cell[read] = np.maximum(per_cell[read], cotangents[outputs])
    weights = w.reshape(-1, *w.shape[-3:]).sum(0)
    per_weight = (per_output[..., None] * dy).reshape(-1, *dy.shape[-2:]).sum(0)
    return (
        _join(per_output[..., None] * weights.sum(0)),
        _join(per_cell[..., None] * weights.sum(-1).T),
        _join(per_weight),
    )


def sliding(sizes, *, window, strides, padding, dilation, ceil_mode=False):
    """For each axis, each window's positions: cells, or -1 for padding."""
    axes = []
    for n, k, s, (low, high), d in zip(sizes, window, strides, padding, dilation, strict=True):
        line, span = _line(n, low, high), d * (k - 1) + 1
        starts = list(range(0, len(line) - span + 1, s))
        last = len(starts) * s
        leftover = not starts or starts[-1] + span < len(line)
        if ceil_mode and leftover and last < low + n + min(high, 0):
            starts.append(last)
        axes.append([line[start : start + span : d] for start in starts])
    return axes


def bins(sizes, counts):
    return [
        [list(range(i * n // m, -(-(i + 1) * n // m))) for i in range(m)]
        for n, m in zip(sizes, counts, strict=True)
    ]


def _windows(x, axes):
    """Each output's index, its cells' flat positions, and its size with padding."""
    for at in np.ndindex(*map(len, axes)):
        box = list(itertools.product(*(axis[i] for axis, i in zip(axes, at, strict=True))))
        cells = [np.ravel_multi_index(c, x.shape[1:-1]) for c in box if -1 not in c]
        yield (slice(None), *at), np.array(cells, int), len(box)


def _planes(x):
    return wide(x).reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])


def pool(x, axes, reduce):
    """`reduce(values, size)` sees the `(N, cells, C)` values of one window."""
    planes = _planes(x)
    results = [reduce(planes[:, cells], size) for _, cells, size in _windows(x, axes)]
    return np.stack(results, 1).reshape(len(x), *map(len, axes), x.shape[-1])


def pool_grad(x, axes, dy, slopes):
    """`slopes(values, size)` is the derivative of `reduce` at each value."""
    planes = _planes(x)
    dx = np.zeros_like(planes)
    for at, cells, size in _windows(x, axes):
        dx[:, cells] += wide(dy)[at][:, None] * slopes(planes[:, cells], size)
    return dx.reshape(x.shape)


def argmax(x, axes):
    """The first maximum of each window, or its last NaN, or -1."""
    planes = _planes(x)
    indices = np.full((len(x), *map(len, axes), x.shape[-1]), -1)
    for at, cells, _ in _windows(x, axes):
        if len(cells):
            values = planes[:, cells]
            last_nan = len(cells) - 1 - np.isnan(values)[:, ::-1].argmax(1)
            indices[at] = cells[np.where(np.isnan(values).any(1), last_nan, values.argmax(1))]
    return indices


def _first_maximum(values, _):
    return (
        np.cumsum(values == values.max(1, keepdims=True, initial=-np.inf), 1)
        * (values == values.max(1, keepdims=True, initial=-np.inf))
        == 1
    )


def _norm(p):
    def reduce(values, _):
        return (abs(values) ** p).sum(1) ** (1 / p)

    def slopes(values, _):
        with np.errstate(all="ignore"):
            slope = np.sign(values) * (abs(values) / reduce(values, _)[:, None]) ** (p - 1)
        return np.where(values == 0, 0, slope)

    return reduce, slopes


MAX = (lambda values, _: values.astype(float).max(1, initial=-np.inf), _first_maximum)
SUM = (lambda values, _: values.sum(1), lambda values, _: 1)
MEAN = (lambda values, size: values.sum(1) / size, lambda values, size: 1 / size)
MEAN_OF_CELLS = (
    lambda values, _: values.sum(1) / max(values.shape[1], 1),
    lambda values, _: 1 / max(values.shape[1], 1),
)
NORM = _norm
