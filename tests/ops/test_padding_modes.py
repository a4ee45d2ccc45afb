"""Padding that repeats cells, in convolutions, pools and layers."""

import functools

import jax
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import check_conv, conv_case, flat, normal, row

NAMES = {
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


@pytest.mark.parametrize(
    "modes", [("symmetric", "zeros"), ("circular", "REFLECT"), ["zeros", "replicate"]], ids=str
)
def test_a_mode_for_each_axis(rng, modes):
    x, w, options = conv_case(rng, rank=2, crop=False)
    check_conv(rng, x, w, options | {"padding_mode": modes})


@pytest.mark.parametrize("mode", NAMES)
def test_pools(rng, mode):
    x = normal(rng, 2, 6, 7, 3)
    longer = np.pad(x, [(0, 0), (2, 1), (0, 0), (0, 0)], NAMES[mode])
    options = {"window": (3, 2), "strides": (2, 1), "dilation": (1, 2)}
    axes = oracle.sliding((9, 7), padding=[(0, 0), (1, 1)], **options)
    options |= {"padding": [(2, 1), (1, 1)], "padding_mode": (mode, "zeros")}
    mean = jops.avg_pool(x, count_include_pad=False, **options)
    oracle.assert_close(mean, oracle.pool(longer, axes, oracle.MEAN_OF_CELLS[0]))
    y, indices = jops.min_pool(x, return_indices=True, **options)
    np.testing.assert_array_equal(y, -oracle.pool(-longer, axes, oracle.MAX[0]))
    picked = np.take_along_axis(x.reshape(2, -1, 3), np.reshape(indices, (2, -1, 3)), 1)
    np.testing.assert_array_equal(picked.reshape(y.shape), y)


def test_the_minimum_of_integers():
    assert flat(jops.min_pool(row([-128, 127, 5, 7], np.int8), (2,))) == [-128, 5]


@pytest.mark.parametrize("p", [0.5, 2.0, 7.5])
def test_a_trainable_p(rng, p):
    x = normal(rng, 2, 6, 3) * (rng.random((2, 6, 3)) < 0.7)
    axes = oracle.sliding((6,), window=[2], strides=[2], padding=[(0, 0)], dilation=[1])
    below, at, above = (
        oracle.pool(x, axes, oracle.NORM(p + d)[0]).sum() for d in (-1e-5, 0, 1e-5)
    )
    actual = jax.value_and_grad(lambda p: jops.lp_pool(x, (2,), p=p).sum())(p)
    np.testing.assert_allclose(actual, (at, (above - below) / 2e-5), 1e-4)


def test_layers(rng):
    linen, x = pytest.importorskip("flax.linen"), normal(rng, 2, 6, 7, 3)
    ours = jops.linen.Conv(4, (3, 5), padding_mode=["symmetric", "circular"])
    variables = ours.init(jax.random.key(0), x)
    longer = np.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], "symmetric")
    longer = np.pad(longer, [(0, 0), (0, 0), (2, 2), (0, 0)], "wrap")
    oracle.assert_close(
        ours.apply(variables, x),
        linen.Conv(4, (3, 5), padding="VALID").apply(variables, longer),
    )
    pooled = jops.linen.avg_pool(
        x, (3, 5), padding="SAME", padding_mode=("symmetric", "circular")
    )
    oracle.assert_close(pooled, linen.avg_pool(longer, (3, 5)))


@pytest.mark.parametrize("stride", [1, 2])
def test_same_padding_with_input_dilation_is_that_of_a_transposed_layer(rng, stride):
    linen, x = pytest.importorskip("flax.linen"), normal(rng, 2, 5, 4, 3)
    stock = linen.ConvTranspose(4, (3, 4), (2, 3))
    variables = stock.init(jax.random.key(0), x)
    expected = stock.apply(variables, x)[:, ::stride, ::stride]
    hooked = functools.partial(linen.Conv, conv_general_dilated=jops.conv_general_dilated)
    for make in (jops.linen.Conv, hooked):
        oracle.assert_close(
            make(4, (3, 4), stride, input_dilation=(2, 3)).apply(variables, x), expected
        )
