"""Chunk after chunk, against the oracle on the whole signal."""

import functools

import jax
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import normal


def in_chunks(step, x, lengths, axis=1):
    state, results = None, []
    for chunk in np.split(x, np.cumsum(lengths)[:-1], axis):
        y, state = step(chunk, state=state)
        results.append(y)
    return np.concatenate(results, axis)


CASES = [(1, 1, 1, 1), (3, 1, 4, 2), (4, 2, 1, 1), (2, 3, 1, 4), (5, 2, 3, 2)]


@pytest.mark.parametrize(("k", "stride", "dilation", "groups"), CASES)
def test_conv(rng, k, stride, dilation, groups):
    x, w, bias = (
        normal(rng, 2, 7 * stride, 5, 4),
        normal(rng, k, 3, 4 // groups, 8),
        normal(rng, 8),
    )
    options = {"strides": (stride, 2), "dilation": (dilation, 1), "groups": groups}
    pads, modes = [(dilation * (k - 1), 0), (1, 1)], ("zeros", "reflect")
    expected = oracle.conv(x, w, padding=pads, padding_mode=modes, **options) + bias
    step = functools.partial(
        jops.stream_conv, w=w, bias=bias, padding=1, padding_mode="reflect", **options
    )
    oracle.assert_close(in_chunks(step, x, stride * np.array([1, 5, 1])), expected)


@pytest.mark.parametrize(("k", "stride", "dilation", "groups"), CASES)
def test_transposed(rng, k, stride, dilation, groups):
    x, w = normal(rng, 2, 7, 8), normal(rng, k, 4 // groups, 8)
    options = {"strides": [stride], "dilation": [dilation], "groups": groups}
    pads = [(0, dilation * (k - 1) + 1 - stride)]
    expected, _ = oracle.conv_grads(np.zeros((2, 7 * stride, 4)), w, x, padding=pads, **options)
    step = functools.partial(jops.stream_conv_transpose, w=w.T, layout="NCW", **options)
    oracle.assert_close(
        in_chunks(step, x.swapaxes(1, 2), [1, 5, 1], 2).swapaxes(1, 2), expected
    )


def test_scan_carries_the_state_and_its_gradient(rng):
    x, w, dy = normal(rng, 12, 3), normal(rng, 4, 3, 5), normal(rng, 12, 5)

    def scanned(x, w):
        step = lambda state, chunk: jops.stream_conv(chunk, w, state=state)[::-1]  # noqa: E731
        return jax.lax.scan(step, np.zeros((3, 3), "f"), x.reshape(6, 2, 3))[1].reshape(12, 5)

    dx, dw = oracle.conv_grads(
        x[None], w, dy[None], strides=[1], dilation=[1], padding=[(3, 0)]
    )
    jax.tree.map(oracle.assert_close, jax.vjp(scanned, x, w)[1](dy), (dx[0], dw))


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Conv", (4, 6, 3, 2), {"kernel_dilation": 2}),
        ("Conv", (4, 6, 5), {"input_dilation": 2}),
        ("DepthwiseConv", (4, 3), {}),
        ("FusedConv", (4, 6, 3), {"activation": "relu"}),
        ("ConvTranspose", (4, 6, 4, 2), {}),
        ("ConvTranspose", (4, 6, 5, 3), {"convention": "torch"}),
    ],
)
def test_layers(rng, name, arguments, options):
    nnx = pytest.importorskip("flax.nnx")
    make = functools.partial(getattr(jops.nnx, name), *arguments, rngs=nnx.Rngs(0), **options)
    layer, x = make(padding="CAUSAL"), normal(rng, 2, 10, 4)
    oracle.assert_close(in_chunks(layer.stream, x, [2, 6, 2]), layer(x))
    with pytest.raises(jops.ShapeError, match='"CAUSAL"'):
        make().stream(x)
    layer = getattr(jops.linen, name)(*arguments[1:], padding="CAUSAL", **options)
    layer = layer.bind(layer.init(jax.random.key(0), x))
    oracle.assert_close(in_chunks(layer.stream, x, [2, 6, 2]), layer(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strides": 2}, "Keep the last 1 for the next chunk"),
        ({"state": np.ones((1, 3, 2), "f")}, r"`state` is float32 \(1, 3, 2\).*\(1, 2, 2\)"),
        ({"padding": "SAME"}, "`padding` is for the axes after the first"),
    ],
)
def test_errors(options, message):
    with pytest.raises(jops.ShapeError, match=message):
        jops.stream_conv(np.ones((1, 5, 2), "f"), np.ones((3, 2, 2), "f"), **options)
