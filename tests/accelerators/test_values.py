"""What accelerators are given, run on CPU devices and compared with the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jops
from jops.lowerings.target import Target
from tests import oracle
from tests.kernels.cases import pick
from tests.samples import check_pool, conv_case, geometry, normal, value_and_grads


@pytest.fixture(params=["gpu", "tpu"])
def _as_accelerator(request, monkeypatch):
    of_rule = Target.of_rule
    monkeypatch.setattr(Target, "of_rule", lambda _, ctx: of_rule(request.param, ctx))
    jax.clear_caches()
    yield
    jax.clear_caches()


pytestmark = pytest.mark.usefixtures("_as_accelerator")


def scattered(rng, *arrays):
    """Each mesh axis splits any axis of each array that it divides, or none."""
    shape = pick(rng, (4,), (2, 2))
    names = ("a", "b")[: len(shape)]
    mesh = jax.make_mesh(
        shape, names, (AxisType.Auto,) * len(shape), devices=jax.devices("cpu")
    )
    for x in arrays:
        entries = dict(zip(rng.permutation(x.ndim + 1).tolist(), names, strict=False))
        spec = (None if n % shape[0] else entries.get(i) for i, n in enumerate(x.shape))
        yield jax.device_put(x, NamedSharding(mesh, P(*spec)))


def sharded_geometry(rng):
    k, stride, dilation = pick(rng, 1, 2, 3, 5), pick(rng, 1, 2, 3), pick(rng, 1, 1, 2)
    padding = tuple(rng.integers(0, dilation * (k - 1) + 1, 2).tolist())
    return k, {"strides": (stride,), "padding": [padding], "dilation": (dilation,)}


@pytest.mark.parametrize("sample", range(16))
def test_convolutions_in_any_sharding(rng, sample):
    k, options = sharded_geometry(rng)
    groups, outputs = ((1, 8), (8, 8), (8, 16), (2, 4))[sample % 4]
    x, w = normal(rng, pick(rng, 2, 4, 3), 12, 8), normal(rng, k, 8 // groups, outputs)
    y = oracle.conv(x, w, **options, groups=groups)
    dy = normal(rng, *y.shape)
    *operands, cotangent = scattered(rng, x, w, dy)
    conv = functools.partial(jops.conv, **options, groups=groups)
    expected = (y, *oracle.conv_grads(x, w, dy, **options, groups=groups))
    jax.tree.map(oracle.assert_close, value_and_grads(conv, operands, cotangent), expected)


@pytest.mark.parametrize("sample", range(8))
def test_pools_in_any_sharding(rng, sample):
    k, options = sharded_geometry(rng)
    x, axes = normal(rng, 4, 12, 8), oracle.sliding((12,), window=(k,), **options)
    pool, (reduce, slopes) = ((jops.max_pool, oracle.MAX), (jops.sum_pool, oracle.SUM))[
        sample % 2
    ]
    y = oracle.pool(x, axes, reduce)
    dy = normal(rng, *y.shape)
    operand, cotangent = scattered(rng, x, dy)
    actual = value_and_grads(
        functools.partial(pool, window=(k,), **options), [operand], cotangent
    )
    jax.tree.map(oracle.assert_close, actual, (y, oracle.pool_grad(x, axes, dy, slopes)))


@pytest.mark.parametrize("sample", range(6))
def test_max_pools_with_ties(rng, sample):
    sizes, window, options = geometry(rng, 2)
    x = rng.integers(0, 3, (2, *sizes, 3)).astype("f")
    pool = functools.partial(jops.max_pool, window=window, **options)
    check_pool(rng, pool, x, oracle.sliding(sizes, window=window, **options), oracle.MAX)


def test_the_first_of_equal_cells_wins_a_global_maximum():
    x = jnp.array([1.0, 5, 5, 2]).reshape(1, 2, 2, 1)
    y, dx = jax.jit(jax.value_and_grad(lambda x: jops.global_max_pool(x).sum()))(x)
    assert (y, dx.ravel().tolist()) == (5, [0, 1, 0, 0])


@pytest.mark.parametrize("sample", range(6))
def test_int8_is_exact(rng, sample):
    x, w, options = conv_case(rng, depthwise=sample % 2, dtype=np.int8)
    np.testing.assert_array_equal(jops.conv(x, w, **options), oracle.conv(x, w, **options))
