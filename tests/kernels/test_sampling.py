"""The kernel that sums listed rows, against NumPy, with each access checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jops.lowerings import sampling
from jops.lowerings.target import Target
from tests import oracle
from tests.kernels import cases
from tests.samples import normal


@pytest.mark.parametrize("sample", range(16))
def test_random_tables(rng, sample):
    outer, inner = cases.pick(rng, 1, 5, 16, 37), cases.pick(rng, 1, 1, 3, 4, 16, 37)
    size, count, taps = rng.integers(1, 50), rng.integers(1, 50), cases.pick(rng, 1, 2, 4, 9)
    dtype, shape = (
        cases.pick(rng, np.float32, np.float32, jnp.bfloat16),
        (outer, count, taps)[sample % 4 > 0 :],
    )
    x, cells = normal(rng, outer, size, inner, dtype=dtype), rng.integers(-1, size, shape)
    weights = normal(rng, *shape) if sample % 3 else None
    with cases.checked(rng):
        compiled = (
            jax.jit(lambda x: sampling.run(x, (cells, weights), 1, Target("cpu")))
            .lower(x)
            .compile()
        )
    assert "jops_sampling" in compiled.as_text()
    rows = np.pad(oracle.wide(x), [(0, 0), (0, 1), (0, 0)])[
        np.arange(outer)[:, None, None], cells
    ]
    expected = (rows if weights is None else rows * weights[..., None]).sum(2)
    oracle.assert_close(compiled(x), expected, 1e-5 if dtype == np.float32 else 1e-2)
