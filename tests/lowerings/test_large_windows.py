"""Neither the program nor its temporaries grow with the window."""

import functools
import math

import jax
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import check_conv, normal

SAME = {"padding": "SAME"}
EXACT = SAME | {"precision": "highest"}
CASES = {
    "thousands of taps": (
        functools.partial(jops.depthwise_conv, **SAME),
        (2, 20000, 16),
        (4001, 16, 1),
    ),
    "thousands of taps, direct": (
        functools.partial(jops.depthwise_conv, **EXACT),
        (2, 20000, 16),
        (4001, 16, 1),
    ),
    "31x31": (functools.partial(jops.depthwise_conv, **SAME), (4, 56, 56, 64), (31, 31, 64, 1)),
    "31x31, direct": (
        functools.partial(jops.depthwise_conv, **EXACT),
        (4, 56, 56, 64),
        (31, 31, 64, 1),
    ),
    "dense 31x31, direct": (
        functools.partial(jops.conv, **EXACT),
        (4, 128, 128, 16),
        (31, 31, 16, 16),
    ),
    "stride 256": (
        functools.partial(jops.conv_transpose, strides=256),
        (2, 400, 64),
        (1024, 8, 64),
    ),
    "depthwise stride 300": (
        functools.partial(jops.conv_transpose, strides=300, groups=8),
        (2, 400, 8),
        (700, 1, 8),
    ),
    "2-D stride 100": (
        functools.partial(jops.conv_transpose, strides=100),
        (1, 6, 6, 8),
        (200, 200, 3, 8),
    ),
    "max 100x100": (functools.partial(jops.max_pool, window=100, strides=1), (2, 256, 256, 8)),
    "mean 100x100": (functools.partial(jops.avg_pool, window=100, strides=1), (2, 256, 256, 8)),
    "norm 100x100": (
        functools.partial(jops.lp_pool, window=100, strides=1, p=3),
        (2, 256, 256, 8),
    ),
    "adaptive": (
        functools.partial(jops.adaptive_max_pool, output_size=(3, 700)),
        (2, 500, 50, 8),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_bounded_program_and_memory(name):
    function, *shapes = CASES[name]

    def step(*operands):
        y, pullback = jax.vjp(function, *operands)
        return y, pullback(y)

    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    lowered = jax.jit(step).lower(*specs)
    assert lowered.as_text().count("\n") < 12_000
    operand_bytes = 4 * sum(map(math.prod, [*shapes, jax.eval_shape(function, *specs).shape]))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 6 * operand_bytes


@pytest.mark.parametrize("channels", [1, 32])
@pytest.mark.parametrize("dilation", [1, 3, 10**6 - 1])
def test_a_small_job_with_huge_steps(rng, channels, dilation):
    x, w = normal(rng, 1, 2, 2, channels), normal(rng, 2, 2, channels, channels)
    options = {
        "strides": (10**6,) * 2,
        "padding": [(10**6, 2 * 10**6)] * 2,
        "dilation": (dilation,) * 2,
    }
    y = jops.conv(x, w, **options)
    dx = jops.conv_transpose(y, w, **options, output_size=2)
    # Only the second window along each axis starts in the data.
    taps = 2 if dilation == 1 else 1
    oracle.assert_close(
        y[0, 1, 1], np.einsum("hwi,hwio->o", x[0, :taps, :taps], w[:taps, :taps])
    )
    exact = np.zeros(x.shape)
    for i, j in np.ndindex(2, 2):
        for a, b in np.ndindex(2, 2):
            # Tap `a` of output `o` reads cell `10**6 * (o - 1) + a * dilation`.
            steps = [divmod(cell - tap * dilation, 10**6) for cell, tap in ((i, a), (j, b))]
            if all(rest == 0 and o + 1 >= 0 for o, rest in steps):
                exact[0, i, j] += w[a, b] @ np.asarray(y)[0, steps[0][0] + 1, steps[1][0] + 1]
    oracle.assert_close(dx, exact)


def test_a_small_pool_with_huge_steps(rng):
    # Only the middle tap of each window is in the data.
    x = normal(rng, 1, 4, 4, 2)
    pool = functools.partial(jops.sum_pool, window=3, strides=1, dilation=10**6, padding=10**6)
    y, pullback = jax.vjp(pool, x)
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(pullback(y)[0], x)


@pytest.mark.parametrize("name", [None, "depthwise", "patches"])
@pytest.mark.parametrize(
    ("sizes", "window", "stride"),
    [
        ((2600,), (2100,), 1),
        ((2500,), (700,), 300),
        ((900,), (400,), 3),
        ((33, 35), (31, 31), 1),
    ],
)
def test_values(rng, name, sizes, window, stride):
    x, w, rank = normal(rng, 2, *sizes, 3), normal(rng, *window, 1, 3), len(sizes)
    options = {
        "strides": [stride] * rank,
        "padding": [(k // 2, 1) for k in window],
        "dilation": [1] * rank,
        "groups": 3,
    }
    check_conv(rng, x, w, options, implementation=name)
