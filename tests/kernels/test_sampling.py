"""The kernels that move rows, against NumPy, with each access checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.lowerings import sampling, transposition
from jops.lowerings.target import Target
from tests import oracle
from tests.kernels import cases
from tests.samples import normal

CPU = Target("cpu")


def run(rng, name, function, x):
    with cases.checked(rng):
        compiled = jax.jit(function).lower(x).compile()
    assert f"jops_{name}" in compiled.as_text()
    return compiled(x)


@pytest.mark.parametrize("sample", range(12))
def test_a_table_along_an_axis(rng, sample):
    outer, inner = cases.pick(rng, 1, 5, 16, 37), cases.pick(rng, 1, 1, 3, 4, 16, 37)
    size, shape = rng.integers(1, 50), (rng.integers(1, 50), cases.pick(rng, 1, 2, 4, 9))
    dtype = cases.pick(rng, np.float32, np.float32, jnp.bfloat16)
    x, cells = normal(rng, outer, size, inner, dtype=dtype), rng.integers(-1, size, shape)
    weights = normal(rng, *shape) if sample % 3 else None
    y = run(rng, "sampling", lambda x: sampling.along_axis(x, (cells, weights), 1, CPU), x)
    rows = np.pad(oracle.wide(x), [(0, 0), (0, 1), (0, 0)])[:, cells]
    expected = (rows if weights is None else rows * weights[..., None]).sum(2)
    oracle.assert_close(y, expected, 1e-5 if dtype == np.float32 else 1e-2)


@pytest.mark.parametrize(("sizes", "channels"), [((37,), 40), ((5, 19), 6), ((3, 4, 5), 2)])
def test_deformed_taps(rng, sizes, channels):
    rank = len(sizes)
    x, w = normal(rng, 2, *sizes, channels), normal(rng, *[3] * rank, channels, 4)
    mask, offsets = (normal(rng, 2, *sizes, 2 * 3**rank * n) for n in (1, rank))
    offsets *= rng.choice([1, 1, 1, 5, 2**29, 2**31, 1e30], offsets.shape).astype("f")
    options = {
        "strides": [1] * rank,
        "padding": [(1, 1)] * rank,
        "dilation": [1] * rank,
        "groups": 1,
    }
    y = run(rng, "deform", lambda x: jops.deform_conv(x, w, offsets, None, mask, **options), x)
    oracle.assert_close(y, oracle.deform_conv(x, w, offsets, mask, **options))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 3, 70, 31),
        (7, 37, 5, 5),
        (2, 130, 9, 17),
        (40, 64, 1, 3),
        (2, 4, 71, 61),
        (9, 2, 15, 17),
    ],
)
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 3, 1, 2)])
def test_transposition(rng, shape, order):
    x = normal(rng, *shape, dtype=cases.pick(rng, np.float32, np.float16, jnp.bfloat16))
    y = run(rng, "transposition", lambda x: transposition.run(x, order, CPU, True), x)
    np.testing.assert_array_equal(y, x.transpose(order))
