import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import check_pool, flat, normal, row

CEIL = {"strides": 2, "ceil_mode": True}
CASES = {  # pool, row, window, options, expected, gradient
    "mean of a partial window": (
        "avg",
        [1, 2, 3, 4, 5],
        2,
        CEIL,
        [1.5, 3.5, 5],
        [0.5] * 4 + [1],
    ),
    "window in the padding is dropped": (
        "max",
        [1, 2, 3, 4, 5],
        2,
        CEIL | {"padding": 1},
        [1, 3, 5],
        [1, 0, 1, 0, 1],
    ),
    "window past the end is dropped": ("max", [1, 2, 3, 4], 1, CEIL, [1, 3], [1, 0, 1, 0]),
    "overhang is not counted": ("avg", [1, 2, 3, 4], 3, CEIL | {"padding": 1}, [1, 3, 2], None),
    "nor is padding": (
        "avg",
        [1, 2, 3, 4],
        3,
        CEIL | {"padding": 1, "count_include_pad": False},
        [1.5, 3, 4],
        None,
    ),
    "divisor": ("avg", [1, 2, 3], 2, CEIL | {"divisor": 4}, [0.75, 0.75], [0.25] * 3),
    "dilation": (
        "max",
        [1, 5, 2, 4, 3],
        2,
        {"strides": 1, "dilation": 2},
        [2, 5, 3],
        [0, 1, 1, 0, 1],
    ),
    "ties go to the first": ("max", [7, 7, 7, 7], 2, {}, [7, 7], [1, 0, 1, 0]),
    "plain integers": ("max", [1, 2, 3, 4], 2, {"padding": 1}, [1, 3, 4], [1, 0, 1, 1]),
    "padding never wins": ("max", [-4, -2], 2, {"padding": 1}, [-4, -2], [1, 1]),
    "same": ("max", [1, 2, 3], 2, {"padding": "same"}, [2, 3], [0, 1, 1]),
    "overlapping sums": ("sum", [1, 2, 3], 2, {"strides": 1}, [3, 5], [1, 2, 1]),
    "norm of zeros": ("lp", [0, 0, 3, -4], 2, {}, [0, 5], [0, 0, 0.6, -0.8]),
    "root norm of zeros": ("lp", [0, 0, 0, 4], 2, {"p": 0.5}, [0, 4], [0, 0, 0, 1]),
    "high norm": (
        "lp",
        [0, 0, 1e-3, 0, 0, -50],
        2,
        {"p": 40},
        [0, 1e-3, 50],
        [0, 0, 1, 0, 0, -1],
    ),
    "infinite norm": ("lp", [0, 0, 3, -4], 2, {"p": np.inf}, [0, 4], [0, 0, 0, -1]),
}


@pytest.mark.parametrize("name", CASES)
def test_worked_by_hand(name):
    kind, values, window, options, expected, gradient = CASES[name]
    pool = functools.partial(getattr(jops, f"{kind}_pool"), window=[window], **options)
    np.testing.assert_allclose(flat(pool(row(values))), expected, rtol=1e-6)
    if gradient:
        actual = jax.grad(lambda x: jax.jit(pool)(x).sum())(row(values))
        np.testing.assert_allclose(flat(actual), gradient, rtol=1e-5)


def test_channels_first_volume():
    x, options = jnp.ones((1, 20, 8, 8, 8)), {"strides": 1, "padding": 1, "layout": "NCDHW"}
    mean = jops.avg_pool(x, 3, **options)
    assert mean.shape == jops.max_pool(x, 3, **options).shape == x.shape
    np.testing.assert_allclose(mean[0, 0, 0, 0, 0], 8 / 27, rtol=1e-6)


def test_indices_have_a_gradient_beside_them():
    pool = functools.partial(jops.max_pool, window=(2,), return_indices=True)
    assert flat(pool(row([7, 7, 7, 7]))[1]) == [0, 2]
    assert flat(jax.grad(lambda x: pool(x)[0].sum())(row([1, 3, 2, 0]))) == [0, 1, 1, 0]


def test_narrow_dtypes():
    assert flat(jops.max_pool(row([-4, -2], jnp.float8_e4m3fn), (2,), padding=1)) == [-4, -2]
    assert flat(jops.max_pool(row([-5, -3, -7, -9], np.int8), (2,), padding=1)) == [-5, -3, -9]
    assert flat(jops.max_pool(row([0, 1, 0, 0], bool), (2,))) == [True, False]
    assert flat(jops.lp_pool(row([-128, 0], np.int8), (2,))) == [128]
    assert flat(jops.lp_pool(row([3j, 4], np.complex64), (2,))) == [5]


@pytest.mark.parametrize("layout", ["HWC", "CHWN", "NWCH", "...CHW", "NCHW2c"])
def test_layouts(rng, layout):
    x = normal(rng, 2, 5, 6, 4)
    source = "NHWC" if "N" in layout else "...HWC"
    if layout == "HWC":
        x, source = x[0], "HWC"
    if layout == "NWCH":
        x, source = x, "NWHC"
    axes = oracle.sliding(
        (5, 6), window=(2, 3), strides=(2, 3), padding=[(0, 0)] * 2, dilation=(1, 1)
    )
    results = jops.max_pool(
        jops.convert_layout(x, source, layout), (2, 3), layout=layout, return_indices=True
    )
    y, indices = (
        jops.convert_layout(each, layout, source).reshape(-1, 2, 2, 4) for each in results
    )
    x = x.reshape(-1, 5, 6, 4)
    np.testing.assert_array_equal(y, oracle.pool(x, axes, oracle.MAX[0]))
    np.testing.assert_array_equal(indices, oracle.argmax(x, axes))


def test_the_window_gives_the_spatial_rank():
    assert jops.max_pool(jnp.ones((4, 6, 3)), (2, 2)).shape == (2, 3, 3)
    x = jnp.tile(row([1, 2, 3, 4]), (2, 3, 1, 1))
    assert flat(jops.max_pool(x, (2,), padding=[(1, 1)])) == [1, 3, 4] * 6


@pytest.mark.parametrize(
    ("pool", "values", "expected"),
    [
        (jops.adaptive_avg_pool, [1, 2, 3, 4, 5], [1.5, 3, 4.5]),
        (jops.adaptive_avg_pool, [1, 2], [1, 1.5, 2]),
        (jops.adaptive_max_pool, [1, 9, 2, 3, 4], [9, 9, 4]),
    ],
)
def test_adaptive_by_hand(pool, values, expected):
    np.testing.assert_allclose(flat(pool(row(values), [3])), expected, rtol=1e-6)


@pytest.mark.parametrize("sample", range(10))
def test_adaptive(rng, sample):
    rank = rng.integers(1, 4)
    sizes, counts = rng.integers(1, 24 // rank, (2, rank)).tolist()
    x, axes = np.round(normal(rng, 2, *sizes, 3)), oracle.bins(sizes, counts)
    for pool, rule in (
        (jops.adaptive_avg_pool, oracle.MEAN),
        (jops.adaptive_max_pool, oracle.MAX),
    ):
        check_pool(rng, functools.partial(pool, output_size=counts), x, axes, rule)
    _, indices = jops.adaptive_max_pool(x, counts, return_indices=True)
    np.testing.assert_array_equal(indices, oracle.argmax(x, axes))


def test_adaptive_bins_whose_products_pass_int32():
    n, m = 200_003, 70_001
    first, end = np.arange(m) * n // m, -(-(np.arange(m) + 1) * n // m)
    x = row(np.arange(n))
    np.testing.assert_array_equal(flat(jops.adaptive_max_pool(x, [m])), end - 1)
    np.testing.assert_array_equal(flat(jops.adaptive_max_pool(-x, [m])), -first)


def test_global(rng):
    x = normal(rng, 2, 3, 70, 65)
    oracle.assert_close(jops.global_avg_pool(x, layout="NCHW"), x.mean((2, 3)))
    oracle.assert_close(jops.global_max_pool(x, keepdims=True), x.max((1, 2), keepdims=True))
    x[0, 0, 0, 0] = np.nan
    np.testing.assert_array_equal(jops.global_max_pool(x, layout="NCHW"), x.max((2, 3)))
    assert flat(jops.global_avg_pool(jnp.ones((1, 32, 32, 1), jnp.bfloat16))) == [1]
    ties = jax.grad(lambda x: jops.global_max_pool(x, layout="NWC").sum())(row([7, 7, 7]))
    assert flat(ties) == [1, 0, 0]


def test_a_long_mean_stays_accurate():
    y = jops.avg_pool(jnp.full((1, 300_001, 1), 0.1), (300_000,), strides=1)
    oracle.assert_close(flat(y), [0.1, 0.1])


def test_unpool_counts_a_repeated_index_once():
    def round_trip(x):
        y, indices = jops.max_pool(x, (2,), strides=1, return_indices=True)
        return jops.max_unpool(y, indices, (2,), strides=1)

    assert flat(round_trip(row([1, 5, 2]))) == [0, 5, 0]
    assert flat(jax.grad(lambda x: round_trip(x).sum())(row([1, 5, 2]))) == [0, 1, 0]


@pytest.mark.parametrize(
    ("indices", "expected", "gradient"),
    [
        ([1, 2], [0, 3, 2, 0], [1, 2]),
        ([3, 0], [2, 0, 0, 3], [3, 0]),
        ([2, 2], [0, 0, 2, 0], [0, 2]),
        ([-1, 4], [0] * 4, [0, 0]),
    ],
)
def test_unpool_takes_any_indices(indices, expected, gradient):
    unpool = functools.partial(jops.max_unpool, indices=row(indices, int), window=(2,))
    y, pullback = jax.vjp(functools.partial(unpool, output_size=4), row([3, 2]))
    assert (flat(y), flat(pullback(row([0, 1, 2, 3]))[0])) == (expected, gradient)


@pytest.mark.parametrize(
    ("window", "stride", "pad"), [(2, 2, 0), (2, 2, 1), (3, 2, 1), (2, 3, 0)]
)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_unpool_inverts_the_pool(rng, window, stride, pad, ceil_mode):
    x, options = normal(rng, 2, 7, 8, 3), {"strides": stride, "padding": pad}
    axes = oracle.sliding(
        (7, 8),
        window=[window] * 2,
        strides=[stride] * 2,
        padding=[(pad, pad)] * 2,
        dilation=(1, 1),
        ceil_mode=ceil_mode,
    )
    won = np.zeros((2, 56, 3), bool)
    np.put_along_axis(won, oracle.argmax(x, axes).reshape(2, -1, 3), True, 1)
    pooled = jops.max_pool(x, window, **options, ceil_mode=ceil_mode, return_indices=True)
    y = jops.max_unpool(*pooled, window, **options, output_size=(7, 8))
    np.testing.assert_array_equal(y, x * won.reshape(x.shape))


@pytest.mark.parametrize("shape", [(5, 5), (4, 5)])
@pytest.mark.parametrize("sign", [1, -1])
def test_unpool_does_not_guess_a_size(shape, sign):
    x = sign * np.arange(np.prod(shape), dtype="f").reshape(1, *shape, 1)
    pooled = jops.max_pool(x, 2, return_indices=True)
    with pytest.raises(jops.ShapeError, match="`output_size`"):
        jops.max_unpool(*pooled, 2)
    assert np.isnan(jax.jit(functools.partial(jops.max_unpool, window=2))(*pooled)).all()


@pytest.mark.parametrize("p", [1, 1.5, 2, 3])
@pytest.mark.parametrize("size", [1e20, 1e-19, 1e37, 1e-35, 4e12, 2e-13])
def test_norms_keep_the_range_of_floats(size, p):
    x = row([size, size, size / 2, size / 4, 0, 1])
    axes = oracle.sliding((6,), window=(4,), strides=(1,), padding=[(0, 0)], dilation=(1,))
    reduce, slopes = oracle.NORM(p)
    y, pullback = jax.vjp(functools.partial(jops.lp_pool, window=(4,), strides=1, p=p), x)
    np.testing.assert_allclose(y, oracle.pool(x, axes, reduce), rtol=1e-5)
    ones = np.ones(y.shape, "f")
    oracle.assert_close(pullback(ones)[0], oracle.pool_grad(x, axes, ones, slopes))


def test_means_of_equal_integers_are_exact():
    for n in (41, 47, 55, 61):
        assert flat(jops.avg_pool(row([1] * n, np.int32), (n,))) == [1]
