"""Few channels, in arrays large enough that each has its own kind of loop."""

import functools

import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import check_conv, check_pool, normal

channels = pytest.mark.parametrize("channels", [2, 3, 5, 8, 13])
strides = pytest.mark.parametrize("stride", [1, 2])


def sliding(window, stride):
    rank, padding = len(window), [(k // 2, k // 3) for k in window]
    return {"strides": [stride] * rank, "dilation": [1] * rank, "padding": padding}


@channels
@strides
@pytest.mark.parametrize(
    ("pool", "rule"), [(jops.max_pool, oracle.MAX), (jops.avg_pool, oracle.MEAN)]
)
@pytest.mark.parametrize(("sizes", "window"), [((600,), (7,)), ((25, 24), (3, 3))])
def test_pools(rng, pool, rule, sizes, window, stride, channels):
    x, options = normal(rng, 40, *sizes, channels), sliding(window, stride) | {"window": window}
    pool = functools.partial(pool, **options)
    check_pool(rng, pool, x, oracle.sliding(sizes, **options), rule)


@channels
@strides
@pytest.mark.parametrize("kind", ["depthwise", "dense", "grouped"])
def test_convolutions(rng, kind, stride, channels):
    groups, width, outputs = {
        "depthwise": (channels, 1, channels),
        "dense": (1, channels, 12),
        "grouped": (3, channels, 3 * channels),
    }[kind]
    x, w = normal(rng, 24, 25, 24, groups * width), normal(rng, 3, 3, width, outputs)
    check_conv(rng, x, w, sliding((3, 3), stride) | {"groups": groups})


@pytest.mark.parametrize("shape", [(4, 3, 4000), (4, 4, 4000), (4000, 3, 8), (2, 900, 8)])
@strides
def test_a_small_maximum_keeps_its_nans(rng, shape, stride):
    x = np.where(rng.random(shape) < 0.1, np.nan, normal(rng, *shape)).astype("f")
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, axis=1)[:, ::stride]
    np.testing.assert_array_equal(jops.max_pool(x, (3,), strides=stride), windows.max(-1))
