"""Each pooling lowering, forced by name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.lowerings.pool.select import NAMES
from tests import oracle
from tests.samples import check_pool, flat, geometry, normal, row

pytestmark = pytest.mark.parametrize("name", NAMES)

POOLS = {
    "max": (jops.max_pool, oracle.MAX),
    "sum": (jops.sum_pool, oracle.SUM),
    "mean": (jops.avg_pool, oracle.MEAN),
    "mean of cells": (
        functools.partial(jops.avg_pool, count_include_pad=False),
        oracle.MEAN_OF_CELLS,
    ),
    "norm 2": (jops.lp_pool, oracle.NORM(2)),
    "norm 1.5": (functools.partial(jops.lp_pool, p=1.5), oracle.NORM(1.5)),
    "norm 7": (functools.partial(jops.lp_pool, p=7), oracle.NORM(7)),
}


def portable(name):
    """For the dtypes that kernels do not take, the default stands in for them."""
    return None if name == "separable" else name


def random_pool(rng, dtype=np.float32, dilated=True):
    sizes, window, options = geometry(rng, rng.integers(1, 4))
    options |= {"window": window, "ceil_mode": bool(rng.integers(2))}
    if not dilated:
        options["dilation"] = (1,) * len(sizes)
    x = normal(rng, rng.choice([1, 2]), *sizes, rng.choice([1, 3, 8]), dtype=dtype)
    return x, options, oracle.sliding(sizes, **options)


def check(rng, kind, name, dtype=np.float32, tolerance=1e-5):
    # JAX has no gradient for its own dilated maximum.
    x, options, axes = random_pool(rng, dtype, dilated=(kind, name) != ("max", "xla"))
    pool, rule = POOLS[kind]
    pool = functools.partial(pool, **options, implementation=name)
    check_pool(rng, pool, x, axes, rule, tolerance)


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("sample", range(6))
def test_random_geometry(rng, name, kind, sample):
    check(rng, kind, name)


@pytest.mark.parametrize("kind", ["max", "mean", "norm 2"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.bfloat16, 2**-8), (jnp.float16, 2**-10), (np.float64, 1e-12)]
)
def test_other_floats(rng, name, kind, dtype, tolerance):
    name = portable(name) if dtype is np.float64 else name
    with jax.enable_x64(dtype is np.float64):
        check(rng, kind, name, dtype, tolerance)


def test_complex(rng, name):
    check(rng, "mean", portable(name), np.complex64)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integers(rng, name, dtype):
    x, options, axes = random_pool(rng, dtype)
    options["implementation"] = portable(name)
    total, peak = jops.sum_pool(x, **options), jops.max_pool(x, **options)
    assert (total.dtype, peak.dtype) == (np.int32, dtype)
    np.testing.assert_array_equal(total, oracle.pool(x, axes, oracle.SUM[0]))
    expected = oracle.pool(x, axes, oracle.MAX[0]).clip(np.iinfo(dtype).min)
    np.testing.assert_array_equal(peak, expected)
    oracle.assert_close(jops.avg_pool(x, **options), oracle.pool(x, axes, oracle.MEAN[0]))


@pytest.mark.parametrize("sample", range(10))
def test_indices_with_ties_infinities_and_nans(rng, name, sample):
    x, options, axes = random_pool(rng)
    x = rng.choice([-np.inf, 0, 1, np.nan], x.shape, p=[0.5, 0.25, 0.2, 0.05]).astype("f")
    y, indices = jops.max_pool(x, **options, return_indices=True, implementation=name)
    np.testing.assert_array_equal(y, oracle.pool(x, axes, oracle.MAX[0]))
    np.testing.assert_array_equal(indices, oracle.argmax(x, axes))


@pytest.mark.parametrize("kind", ["max", "mean of cells"])
@pytest.mark.parametrize(
    ("sizes", "window", "stride"),
    [((13, 12), (9, 7), 1), ((150, 4), (70, 3), 3), ((4300,), (2100,), 700)],
)
def test_windows_that_are_split_or_looped_over(rng, name, kind, sizes, window, stride):
    x = np.round(normal(rng, 2, *sizes, 3) * 2)
    ones = (1,) * len(sizes)
    options = {"window": window, "strides": [stride] * len(sizes), "dilation": ones}
    options["padding"] = [(k // 2, k // 3) for k in window]
    pool, rule = POOLS[kind]
    pool = functools.partial(pool, **options, implementation=name)
    check_pool(rng, pool, x, oracle.sliding(sizes, **options), rule)


def test_empty_batch(name):
    x = jnp.ones((0, 4, 4, 2))
    for pool, _ in POOLS.values():
        y, pullback = jax.vjp(functools.partial(pool, window=2, implementation=name), x)
        assert (y.shape, pullback(y)[0].shape) == ((0, 2, 2, 2), x.shape)


class TestFaultsOfStockXla:
    @pytest.mark.parametrize("size", [17, 32])
    def test_mean_of_bfloat16_ones(self, name, size):
        x = jnp.ones((1, size, size, 1), jnp.bfloat16)
        assert flat(jops.avg_pool(x, size, implementation=name)) == [1]

    def test_mean_of_large_float16(self, name):
        x = row([60000, 60000], np.float16)
        assert flat(jops.avg_pool(x, (2,), implementation=name)) == [60000]

    @pytest.mark.parametrize(("dtype", "value"), [(np.int8, 100), (np.uint8, 200)])
    def test_sums_do_not_wrap(self, name, dtype, value):
        x = row([value, value], dtype)
        assert flat(jops.sum_pool(x, (2,), implementation=portable(name))) == [2 * value]

    def test_gradients_of_overlapping_bfloat16_windows(self, name):
        x = jnp.zeros((1, 601, 1), jnp.bfloat16).at[0, 300].set(1)
        for pool in (jops.max_pool, jops.sum_pool):
            y, pullback = jax.vjp(
                lambda x, f=pool: f(x, (290,), strides=1, implementation=name), x
            )
            assert pullback(jnp.ones_like(y))[0][0, 300, 0] == 290

    @pytest.mark.parametrize("size", [4095, 4096])
    @pytest.mark.parametrize("window", [2, 4095])
    def test_nan_is_kept(self, name, size, window):
        x = jnp.ones((1, size, 1)).at[0, 0].set(np.nan)
        y = flat(jops.max_pool(x, (window,), implementation=name))
        assert np.isnan(y[0])
        assert y[1:] == [1] * (len(y) - 1)

    @pytest.mark.parametrize("size", [4095, 4096])
    def test_padding_an_axis_of_size_one(self, name, size):
        x = jnp.ones((1, 1, size, 1))
        y = jops.sum_pool(x, (2, 1), padding=[(0, 1), 0], implementation=name)
        assert flat(y) == [1] * size

    def test_negative_padding(self, name):
        y = jops.sum_pool(row([1, 2, 3, 4]), (1,), padding=[(-1, 0)], implementation=name)
        assert flat(y) == [2, 3, 4]

    def test_a_pad_that_crops_before_the_pool(self, name):
        def both(x):
            x = jax.lax.pad(x, 0.0, [(0, 0, 1), (-1, 0, 0), (0, 0, 0)])
            options = {"strides": 1, "padding": [(1, 0)], "implementation": name}
            return jops.sum_pool(x, (2,), **options), jops.max_pool(x, (2,), **options)

        assert list(map(flat, jax.jit(both)(row([9, 2, 3, 4])))) == [[2, 5, 7], [2, 3, 4]]
