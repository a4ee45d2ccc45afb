"""Every kernel against the oracle, with each load and store checked."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jops.codegen import machine
from jops.codegen.kernel import Kernel
from jops.kernels.pools import gather, scatter
from jops.lowerings.conv import select
from jops.lowerings.conv.epilogue import Epilogue, Operands
from jops.lowerings.pool.kernels import LOWERING as POOLS
from jops.shapes.formula import Tape
from jops.shapes.geometry import ConvPass, PoolGeometry
from jops.shapes.window import Ceil, Window, adaptive_axis
from tests import oracle
from tests.kernels import cases
from tests.samples import normal

NAMES = [lowering.name for lowering in select.KERNELS]


def check_passes(rng, name, g):
    arrays = {operand: normal(rng, *g.shape(operand), dtype=g.dtype) for operand in "xwy"}
    if rng.random() < 0.4:
        for operand in "xy":
            sizes = rng.choice([0, 1, 1, 1, 100], (*g.shape(operand)[:-1], 1))
            arrays[operand] *= sizes.astype(g.dtype)
    options = cases.options_of(g.windows) | {"groups": g.groups}
    x, w, dy = arrays.values()
    expected = (oracle.conv(x, w, **options), *oracle.conv_grads(x, w, dy, **options))
    for conv_pass, exact in zip(ConvPass, expected, strict=True):
        task = dataclasses.replace(cases.problem(conv_pass, g), out_dtype=g.sum_dtype)
        a, b = map(arrays.get, conv_pass.operands)
        if conv_pass is ConvPass.KERNEL_GRAD:
            oracle.assert_close(run(rng, name, task, Epilogue(), a, b)[0], exact)
            dw, dbias = run(rng, name, task, Epilogue(bias=True), a, b)
            oracle.assert_close(dw, exact)
            oracle.assert_close(dbias, oracle.wide(dy).reshape(-1, g.out_channels).sum(0))
        else:
            check_epilogue(rng, name, task, a, b, exact)


def run(rng, name, task, epilogue, a, b, bias=None, zero_point=None, extras=(), has_dots=True):
    """Fixed weights stay NumPy's."""

    @jax.jit
    def step(given):
        fixed = given._replace(b=b) if task.has_fixed_weights else given
        return select.run(task, name, epilogue, fixed)

    with cases.checked(rng, has_dots):
        return step(Operands(a, b, bias, zero_point, extras))


def check_epilogue(rng, name, task, a, b, exact):
    bias = normal(rng, exact.shape[-1]) if rng.random() < 0.5 else None
    sums = exact if bias is None else exact + bias
    task = dataclasses.replace(task, has_fixed_weights=rng.random() < 0.3)
    if rng.random() < 0.5:
        oracle.assert_close(
            run(rng, name, task, Epilogue(bias is not None), a, b, bias)[0], sums
        )
        return
    scale = normal(rng, *[1] * (exact.ndim - 1), exact.shape[-1])
    skip, tape = normal(rng, *exact.shape, dtype=a.dtype), Tape(3)
    formula = tape.formula(tape("relu", tape("add", tape("mul", 0, 1), 2)), 0)
    dtypes = (np.dtype(np.float32), a.dtype)
    epilogue = Epilogue(bias is not None, formula=formula, dtypes=dtypes)
    y, raw = run(rng, name, task, epilogue, a, b, bias, extras=[scale, skip])
    oracle.assert_close(y, np.maximum(sums * scale + oracle.wide(skip), 0))
    oracle.assert_close(raw, sums, max(1e-5, float(jnp.finfo(a.dtype).eps)))


@pytest.mark.parametrize("sample", range(8))
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", NAMES)
def test_narrow_floats(rng, name, dtype, sample):
    g = cases.conv_geometry(rng, name)
    batch = g.batch + g.batch % 2 * (sample % 2)
    check_passes(rng, name, dataclasses.replace(g, dtype=jnp.dtype(dtype), batch=batch))


@pytest.mark.parametrize("sample", range(24))
@pytest.mark.parametrize("name", ["direct", "channelwise"])
def test_bytes_are_summed_exactly(rng, name, sample):
    g = dataclasses.replace(cases.conv_geometry(rng, name), dtype=np.dtype(np.int8))
    options = cases.options_of(g.windows) | {"groups": g.groups}
    x = normal(rng, *g.shape("x"), dtype=cases.pick(rng, np.int8, np.uint8))
    w, dy = (normal(rng, *g.shape(each), dtype=np.int8) for each in "wy")
    zero, bias = (
        normal(rng, 1, dtype=x.dtype).astype(np.int32),
        rng.integers(999, size=g.out_channels),
    )
    task = dataclasses.replace(
        cases.problem(ConvPass.FORWARD, g), out_dtype=g.sum_dtype, has_fixed_weights=sample % 2
    )
    (y,) = run(rng, name, task, Epilogue(True, True), x, w, bias.astype(np.int32), zero)
    np.testing.assert_array_equal(y, oracle.conv(x.astype(int) - zero, w, **options) + bias)
    task = dataclasses.replace(task, conv_pass=ConvPass.INPUT_GRAD)
    (dx,) = run(rng, name, task, Epilogue(), dy, w)
    np.testing.assert_array_equal(dx, oracle.conv_grads(x, w, dy, **options)[0])


def check_transformed_bytes(rng, g, x, w, zero, is_fixed):
    if not machine.host().is_x86:
        pytest.skip("Only x86 multiplies bytes as int16.")
    g = dataclasses.replace(g, dtype=np.dtype(np.int8))
    task = dataclasses.replace(
        cases.problem(ConvPass.FORWARD, g), out_dtype=g.sum_dtype, has_fixed_weights=is_fixed
    )
    zeros = None, np.array([zero], np.int32)
    (y,) = run(rng, "winograd", task, Epilogue(zero_point=True), x, w, *zeros, has_dots=False)
    options = cases.options_of(g.windows) | {"groups": g.groups}
    np.testing.assert_array_equal(y, oracle.conv(x.astype(int) - zero, w, **options))


@pytest.mark.parametrize("sample", range(24))
def test_transformed_bytes_are_summed_exactly(rng, sample):
    sizes, sliding = cases.windows(rng, centred=True)
    groups, depth = cases.pick(rng, (1, 7), (1, 32), (1, 70), (3, 10))
    g = cases.geometry_of(2, sizes, sliding, groups, depth, cases.pick(rng, 5, 24, 40))
    # Transforms are largest for bytes at the ends of their range.
    dtype = cases.pick(rng, np.int8, np.uint8)
    x = rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max], g.shape("x")).astype(dtype)
    w = rng.choice([-128, 127], g.shape("w")).astype(np.int8)
    check_transformed_bytes(rng, g, x, w, cases.pick(rng, 0, 3, 127), sample % 2)


@pytest.mark.parametrize(
    "window", [Window(3), Window(3, 1, 2, 4, 0), Window(4, 2, 1, 0, 1), Window(5, 1, 1, -1, 6)]
)
def test_transformed_bytes_take_any_padding(rng, window):
    g = cases.geometry_of(2, (19, 22), (window,) * 2, 1, 32, 24)
    x, w = normal(rng, *g.shape("x"), dtype=np.uint8), normal(rng, *g.shape("w"), dtype=np.int8)
    check_transformed_bytes(rng, g, x, w, 100, True)


@pytest.mark.parametrize("depth", [114, 116, 456, 458, 1826, 1828])
def test_the_largest_sums_of_transformed_bytes(rng, depth):
    g = cases.geometry_of(2, (24, 24), (Window(3, 1, 1, 1, 1),) * 2, 1, depth, 16)
    w = np.broadcast_to(np.int8([-128, 127] * 8), g.shape("w")).copy()
    check_transformed_bytes(rng, g, np.full(g.shape("x"), 255, np.uint8), w, 0, True)


@pytest.mark.parametrize("sample", range(24))
def test_depthwise_bytes_in_words(rng, sample):
    rank = cases.pick(rng, 1, 2, 2, 3)
    taps, sizes = rng.integers(2, 10 if rank < 3 else 4, rank), rng.integers(10, 30, rank)
    sliding = tuple(
        Window(int(k), int(rng.integers(1, k)), 1, *map(int, rng.integers(-1, k, 2)))
        for k in taps
    )
    g = cases.geometry_of(2, tuple(map(int, sizes)), sliding, cases.pick(rng, 9, 16, 37), 1, 1)
    g = dataclasses.replace(g, dtype=np.dtype(np.int8))
    x = normal(rng, *g.shape("x"), dtype=cases.pick(rng, np.int8, np.uint8))
    w, zero = (
        normal(rng, *g.shape("w"), dtype=np.int8),
        x.ravel()[: sample % 2].astype(np.int32),
    )
    task = dataclasses.replace(cases.problem(ConvPass.FORWARD, g), out_dtype=g.sum_dtype)
    epilogue = Epilogue(zero_point=bool(zero.size))
    (y,) = run(rng, "channelwise", task, epilogue, x, w, None, *[zero] * zero.size)
    options = cases.options_of(sliding) | {"groups": g.groups}
    np.testing.assert_array_equal(y, oracle.conv(x.astype(int) - zero.sum(), w, **options))


@pytest.mark.parametrize("sample", range(40))
@pytest.mark.parametrize("name", NAMES)
def test_convolutions(rng, name, sample):
    check_passes(rng, name, cases.conv_geometry(rng, name))


CENTRED = Window(3, 1, 1, 1, 1)
LARGE = {  # name, batch, sizes, windows, groups, depth, width
    "many tiles": ("winograd", 3, (61, 58), (CENTRED,) * 2, 1, 20, 70),
    "long dilation": ("winograd", 2, (97, 90), (Window(3, 1, 24, 24, 24),) * 2, 1, 16, 16),
    "large weights": ("winograd", 2, (7, 6), (CENTRED,) * 2, 1, 150, 200),
    "transposed by phases": ("winograd", 2, (18, 20), (Window(4, 2, 1, 1, 1),) * 2, 2, 24, 40),
    "many boxes": ("direct", 9, (70, 66), (Window(1),) * 2, 1, 5, 70),
    "many blocks": ("direct", 1, (150,), (Window(140, 3, 1, 9, 2),), 1, 200, 20),
    "long strides": (
        "direct",
        2,
        (500, 41),
        (Window(50, 40, 1, 3, 0), Window(3, 20, 9)),
        1,
        3,
        9,
    ),
    "long window": ("channelwise", 2, (900,), (Window(500, 1, 1, 250, 0),), 37, 1, 1),
    "large window": ("channelwise", 1, (30, 33), (Window(23, 2, 1, 11, 11),) * 2, 50, 1, 1),
    "long lines": ("channelwise", 70, (4000,), (CENTRED,), 3, 1, 1),
}


@pytest.mark.parametrize("sample", range(2))
@pytest.mark.parametrize("case", LARGE)
def test_large_convolutions(rng, case, sample):
    name, *sizes = LARGE[case]
    check_passes(rng, name, cases.geometry_of(*sizes))


@pytest.mark.parametrize("sample", range(50))
def test_pools(rng, sample):
    sizes, sliding = cases.windows(rng, centred=False)
    options = cases.options_of(sliding) | {"window": [w.size for w in sliding]}
    if sample % 5 == 0:
        counts = rng.integers(1, 9, len(sizes)).tolist()
        sliding, axes = tuple(map(adaptive_axis, sizes, counts)), oracle.bins(sizes, counts)
    else:
        axes = oracle.sliding(sizes, **options, ceil_mode=sample % 2)
        if sample % 2:
            sliding = tuple(
                w.rounded_up(n, Ceil.COVER_DATA) for w, n in zip(sliding, sizes, strict=True)
            )
    g = PoolGeometry(op="pool", layout=None, sizes=sizes, windows=sliding, divisor=3)
    x = normal(rng, cases.pick(rng, 1, 3), *sizes, cases.pick(rng, 1, 3, 16, 21, 100))
    dy = normal(rng, len(x), *g.out_sizes, x.shape[-1])
    ties = rng.choice([-np.inf, 0, 1, np.nan], x.shape, p=[0.5, 0.25, 0.23, 0.02]).astype("f")

    def run(step, *arrays):
        return jax.jit(functools.partial(getattr(POOLS, step), g=g))(*arrays)

    with cases.checked(rng):
        oracle.assert_close(run("sum_pool", x), oracle.pool(x, axes, oracle.SUM[0]) / 3)
        oracle.assert_close(
            run("sum_pool_transpose", dy), oracle.pool_grad(x, axes, dy, oracle.SUM[1]) / 3
        )
        maxima, winners = run("argmax_pool", ties)
        np.testing.assert_array_equal(winners, oracle.argmax(ties, axes))
        for actual in (maxima, run("max_pool", ties)):
            np.testing.assert_array_equal(actual, oracle.pool(ties, axes, oracle.MAX[0]))
        winners = oracle.argmax(x, axes).astype(np.int32)
        for algorithm in (gather, scatter):
            (dx,) = algorithm.write(g, len(x), x.shape[-1]).load()(dy, winners)
            oracle.assert_close(
                dx.reshape(x.shape), oracle.pool_grad(x, axes, dy, oracle.MAX[1])
            )


@pytest.mark.parametrize(("read", "written"), [(1, 0), (0, -1)])
def test_the_checks_catch_a_stray_access(rng, read, written):
    with cases.checked(rng):
        kernel = Kernel("stray", workers=1)
        x, y = kernel.input((5, 4)), kernel.output((5, 4))
        for (i,) in kernel.parallel(5):
            y[i + written].store(x[i + read].load())
        run = kernel.finish().load()
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside an array"):
        jax.block_until_ready(run(np.ones((5, 4), "f")))
